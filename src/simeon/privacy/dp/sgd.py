"""Record-level privacy: DP-SGD (Abadi et al., 2016)."""

import copy
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from simeon.aggregation.rules.base import check_count
from simeon.errors import SettingError
from simeon.privacy.dp.accounting import Event
from simeon.privacy.dp.clipping import Clipper
from simeon.privacy.dp.ledger import Ledger
from simeon.privacy.dp.randomness import secret_random
from simeon.privacy.dp.records import RecordPrivacy
from simeon.privacy.settings import Noise

_IGNORED = -100  # the label that torch's cross-entropy skips


def check_network(network: nn.Module, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> torch.Size:
    """Raise a SettingError unless each record's output depends on that record alone.

    It tries made-up inputs of that shape and dtype, and returns the shape of one output.
    """
    mixing = [
        name
        for name, module in network.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
        or getattr(module, "track_running_stats", False)
    ]
    if mixing:
        raise SettingError(
            "BatchNorm and running statistics mix records, so DP-SGD cannot bound one "
            f"record's effect (layers {', '.join(mixing)}). "
            'The nearest sound choice is GroupNorm: set model.norm = "group"'
        )
    first = next((p for p in network.parameters() if p.requires_grad), None)
    if first is None:
        raise SettingError("this network has no parameter to train")
    network = copy.deepcopy(network).train()
    dtype = dtype or first.dtype
    outputs = []
    for others in (0.5, 1.9) if dtype.is_floating_point else (0, 1):
        with _own_generator(first.device) as generator, torch.no_grad(), _refusing_errors():
            generator.manual_seed(0)
            batch = torch.ones(4, *shape, device=first.device)
            if dtype.is_floating_point:
                batch.uniform_()
            batch[1:] *= others
            outputs.append(network(batch.to(dtype))[0])
    if not torch.allclose(outputs[0], outputs[1], atol=1e-5, equal_nan=True):
        raise SettingError(
            "this network's output for one record depends on the others "
            "in its batch, which DP-SGD cannot allow"
        )
    return torch.Size(outputs[0].shape)


def _check_records(network: nn.Module, inputs: torch.Tensor, labels: torch.Tensor, classes: int) -> None:
    """Only shapes of the network are used here, so its weights cannot steer a refusal."""
    known = (labels >= 0) & (labels < classes) | (labels == _IGNORED)
    if not labels.is_floating_point() and not known.all():
        raise SettingError(f"labels must be whole numbers from 0 to {classes - 1}")
    tokens = [module.num_embeddings for module in network.modules() if isinstance(module, nn.Embedding)]
    if tokens and inputs.dtype in (torch.int32, torch.int64) and inputs.max() >= max(tokens):
        raise SettingError(f"token ids must be under {max(tokens)}, the size of the largest embedding")


@contextmanager
def _own_generator(device: torch.device) -> Iterator[torch.Generator]:
    """The generator that dropout draws from on that device. Its state is put back afterwards."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        yield torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator


@contextmanager
def _refusing_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise SettingError(
            f"DP-SGD cannot train this network: on made-up records like these it raised {error!r}"
        ) from error


class PrivateSGD:
    """Trains a classifier on one site's records for up to `rounds` rounds, within the `noise`'s budget.

    A round is `steps` steps, or else `epochs` epochs. Each step takes every record by chance, about
    `batch_size` in all. Only parameters change: buffers would carry data out without noise.
    """

    def __init__(
        self,
        noise: Noise,
        ledger: Ledger,
        *,
        rounds: int,
        batch_size: int,
        learning_rate: float,
        epochs: int = 1,
        steps: int | None = None,
        momentum: float = 0.0,
        proximal: float = 0.0,
    ) -> None:
        if noise.level != "record" or ledger.budget.level != "record":
            raise SettingError('DP-SGD needs noise and a budget at the level "record"')
        counts = {"rounds": rounds, "batch_size": batch_size, "epochs": epochs}
        for name, count in (counts if steps is None else counts | {"steps": steps}).items():
            check_count(name, count, 1)
        self._noise, self._ledger, self._rounds = noise, ledger, rounds
        self._batch_size, self._epochs, self._steps = batch_size, epochs, steps
        self._rate, self._momentum, self._proximal = learning_rate, momentum, proximal

    def release(self, records: int) -> Event:
        """What one round on so many records costs."""
        steps = self._steps or self._epochs * -(-records // self._batch_size)
        return RecordPrivacy(self._noise, self._ledger, self._rounds).plan(records, self._batch_size, steps)

    def train(self, network: nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> None:
        """Train the network for one round. The ledger is charged first, unless the network is refused."""
        train_classifier(
            RecordPrivacy(self._noise, self._ledger, self._rounds),
            network,
            inputs,
            labels,
            batch_size=self._batch_size,
            learning_rate=self._rate,
            epochs=self._epochs,
            steps=self._steps,
            momentum=self._momentum,
            proximal=self._proximal,
        )


def train_classifier(
    dp: RecordPrivacy,
    network: nn.Module,
    inputs: torch.Tensor,
    labels: torch.Tensor,
    *,
    batch_size: int,
    learning_rate: float,
    epochs: int = 1,
    steps: int | None = None,
    momentum: float = 0.0,
    proximal: float = 0.0,
) -> None:
    """Train a classifier's parameters in place for one round of DP-SGD, and leave its buffers alone.

    Raises a SettingError, before the ledger is charged, if the network or the records cannot be trained.
    """
    if len(inputs) != len(labels) or not len(labels):
        raise SettingError("DP-SGD needs some records, with one label each")
    output = check_network(network, tuple(inputs.shape[1:]), inputs.dtype)
    _check_records(network, inputs, labels, output[0] if output else 0)
    event = dp.plan(len(labels), batch_size, steps or epochs * -(-len(labels) // batch_size))
    expected = event.rate * len(labels)
    clipper = Clipper(copy.deepcopy(network).train(), dp.noise.clip, expected)
    starts = [parameter for parameter in network.parameters() if parameter.requires_grad]
    parameters = clipper.parameters
    optimiser = torch.optim.SGD(parameters, learning_rate, momentum)
    sigma = event.noise * dp.noise.clip
    random = secret_random()
    with _own_generator(starts[0].device) as generator:
        with _refusing_errors():
            clipper.rehearse(inputs.new_zeros(2, *inputs.shape[1:]), labels.new_zeros(2, *labels.shape[1:]))
        dp._charge(event)
        for _ in range(event.count):
            # A record's place in the batch decides its dropout mask. Were either known, one more
            # record would shift the others, and so change all their gradients in a known way.
            generator.manual_seed(secrets.randbits(63))
            sampled = np.flatnonzero(random.random(len(labels)) < event.rate)
            batch = torch.from_numpy(random.permutation(sampled))
            totals = [torch.as_tensor(random.normal(0, sigma, p.shape), device=p.device) for p in parameters]
            clipper.add(inputs[batch], labels[batch], totals, random)
            for parameter, start, total in zip(parameters, starts, totals, strict=True):
                parameter.grad = (total / expected).to(parameter)
                if proximal:
                    parameter.grad += proximal * (parameter - start).detach()
            optimiser.step()
    with torch.no_grad():
        for parameter, start in zip(parameters, starts, strict=True):
            start.copy_(parameter)
