"""DP-SGD (Abadi et al., 2016) in PyTorch: for any objective and optimiser, and ready for classifiers."""

import copy
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from simeon.aggregation.rules.base import check_count
from simeon.errors import SettingError
from simeon.privacy.dp.accounting import Event
from simeon.privacy.dp.clipping import Clipper
from simeon.privacy.dp.datasets import Records, TensorRecords
from simeon.privacy.dp.gradients import RecordGradients
from simeon.privacy.dp.ledger import Ledger
from simeon.privacy.dp.mixing import check_layers
from simeon.privacy.dp.objective import Objective, add_proximal_gradient
from simeon.privacy.dp.records import RecordPrivacy, steps_per_epoch
from simeon.privacy.dp.snapshot import Snapshot, seed_generators, seeded_generators
from simeon.privacy.settings import Noise
from simeon.types import Array

_SEED_BITS = 63
_IGNORED_LABEL = -100  # the label that torch's cross-entropy skips
_MADE_UP_RECORDS = 4  # in the batch that `check_network` tries
_FLOAT_SCALES = (0.5, 1.9)  # of all records but the first, in its two tries
_INTEGER_SCALES = (0, 1)
_OUTPUT_TOLERANCE = 1e-5


def take_private_steps(
    dp: RecordPrivacy,
    objective: Objective,
    records: Records,
    step: Callable[[], object],
    *,
    batch_size: int,
    steps: int,
) -> None:
    """Charge the ledger, and take the round's steps.

    Each sets every trainable parameter's `grad` to a private mean gradient, and calls `step`. Nothing else
    of the objective changes, since a buffer would carry data out without noise.
    """
    device = next(parameter.device for parameter in objective.parameters() if parameter.requires_grad)
    expected_batch = len(records) / steps_per_epoch(len(records), batch_size)
    # Under torch.compile, one record could bring about new kernels, which round differently for the others.
    with seeded_generators(0, device), torch.compiler.set_stance("force_eager"):
        clipper = Clipper(objective, records, dp.noise.clip, expected_batch)
        parameters = clipper.parameters

        def add_clipped(rows: Array, totals: list[Array], random: np.random.Generator) -> None:
            # Were dropout masks and augmentations known, one more record would shift the other
            # records' draws, and so change all their gradients in a known way.
            seed_generators(secrets.randbits(_SEED_BITS), device)
            on_device = [torch.from_numpy(total).to(device) for total in totals]
            clipper.add(rows.tolist(), on_device, random)
            for total, result in zip(totals, on_device, strict=True):
                torch.from_numpy(total).copy_(result)

        shapes = [tuple(parameter.shape) for parameter in parameters]
        for means in dp.noisy_means(add_clipped, shapes, len(records), batch_size, steps):
            for parameter, mean in zip(parameters, means, strict=True):
                parameter.grad = torch.from_numpy(mean).to(parameter)
            step()


class CrossEntropy(Objective):
    """A classifier's loss on a batch of inputs and labels."""

    def forward(self, batch: Any) -> Tensor:
        """Return the mean cross-entropy. Raises a ValueError if the scores have lost the batch's axis."""
        inputs, labels = batch
        scores = self.network(inputs)
        if scores.ndim < 2 or len(scores) != len(inputs):
            raise ValueError(f"a batch of {len(inputs)} gave scores of shape {tuple(scores.shape)}")
        return self.summed_loss(scores, labels) / len(inputs)

    def summed_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the summed cross-entropy."""
        return cross_entropy(outputs, targets, reduction="sum")


def train_classifier(
    dp: RecordPrivacy,
    network: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    *,
    batch_size: int,
    learning_rate: float,
    epochs: int = 1,
    steps: int | None = None,
    momentum: float = 0.0,
    proximal: float = 0.0,
) -> None:
    """Train a classifier's parameters in place for one round of DP-SGD, and leave all else of it alone.

    Raises a SettingError, before the ledger is charged, if the network or the records cannot be trained.
    The weights may be the coordinator's, so only made-up records are run to find that out.
    """
    if len(inputs) != len(labels) or not len(labels):
        raise SettingError("DP-SGD needs some records, with one label each")
    objective = CrossEntropy(copy.deepcopy(network)).train()
    output_shape = _check_in_place(objective.network, tuple(inputs.shape[1:]), inputs.dtype)
    _check_records(network, inputs, labels, output_shape[0] if output_shape else 0)
    records = TensorRecords(inputs, labels)
    made_up = RecordGradients(objective, TensorRecords(*records.blank))
    with seeded_generators(0, inputs.device), _refusing_errors():
        made_up.of_record(0)
    originals = [parameter for parameter in network.parameters() if parameter.requires_grad]
    pairs = list(zip(made_up.parameters, originals, strict=True))
    optimizer = torch.optim.SGD(made_up.parameters, learning_rate, momentum)

    def step() -> None:
        add_proximal_gradient(pairs, proximal)
        optimizer.step()

    steps = steps or epochs * steps_per_epoch(len(records), batch_size)
    take_private_steps(dp, objective, records, step, batch_size=batch_size, steps=steps)
    with torch.no_grad():
        for parameter, original in pairs:
            original.copy_(parameter)


def check_network(network: nn.Module, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> torch.Size:
    """Raise a SettingError unless each record's output depends on that record alone.

    It tries made-up inputs of that shape and dtype, and returns the shape of one output.
    """
    return _check_in_place(copy.deepcopy(network).train(), shape, dtype)


def _check_in_place(network: nn.Module, shape: tuple[int, ...], dtype: torch.dtype | None) -> torch.Size:
    snapshot = Snapshot(network)
    snapshot.check_complete()
    check_layers(network, remedy='set model.norm = "group"')
    first = next((parameter for parameter in network.parameters() if parameter.requires_grad), None)
    if first is None:
        raise SettingError("this network has no parameter to train")
    dtype = dtype or first.dtype
    outputs = []
    for scale in _FLOAT_SCALES if dtype.is_floating_point else _INTEGER_SCALES:
        with seeded_generators(0, first.device), torch.no_grad(), _refusing_errors():
            batch = torch.ones(_MADE_UP_RECORDS, *shape, device=first.device)
            if dtype.is_floating_point:
                batch.uniform_()
            batch[1:] *= scale
            # With copies of the weights, since some layers write to them.
            weights = {name: p.clone() for name, p in network.named_parameters() if p.requires_grad}
            outputs.append(torch.func.functional_call(network, weights, batch.to(dtype))[0])
    snapshot.restore()
    if not torch.allclose(outputs[0], outputs[1], atol=_OUTPUT_TOLERANCE, equal_nan=True):
        raise SettingError(
            "this network's output for one record depends on the others "
            "in its batch, which DP-SGD cannot allow"
        )
    return torch.Size(outputs[0].shape)


def _check_records(network: nn.Module, inputs: Tensor, labels: Tensor, classes: int) -> None:
    """Only shapes of the network are used here, so its weights cannot steer a refusal."""
    known = (labels >= 0) & (labels < classes) | (labels == _IGNORED_LABEL)
    if not labels.is_floating_point() and not known.all():
        raise SettingError(f"labels must be whole numbers from 0 to {classes - 1}")
    tokens = [module.num_embeddings for module in network.modules() if isinstance(module, nn.Embedding)]
    if tokens and inputs.dtype in (torch.int32, torch.int64) and inputs.max() >= max(tokens):
        raise SettingError(f"token ids must be under {max(tokens)}, the size of the largest embedding")


@contextmanager
def _refusing_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise SettingError(
            f"DP-SGD cannot train this network: on made-up records like these it raised {error!r}"
        ) from error


class PrivateSGD:
    """Trains a classifier with DP-SGD, in a loop of your own. For any other loss, use `simeon.TorchTask`.

    Only parameters change: buffers would carry data out without noise.

    Args:
        noise: The budget for all the rounds, and the bound on one record's gradient.
        ledger: Where each round is written down before it is trained.
        rounds: How many times `train` may be called.
        batch_size: About how many records a step takes, each by chance.
        learning_rate: SGD's learning rate.
        epochs: The length of a round, unless `steps` is given.
        steps: The length of a round in steps.
        momentum: SGD's momentum, which starts afresh in each round.
        proximal: The weight of FedProx's pull towards the round's first weights.

    Raises:
        SettingError: If the noise or the ledger is not at the level "record", or a count is not positive.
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
        for name, count in {"rounds": rounds, "batch_size": batch_size, "epochs": epochs}.items():
            check_count(name, count, 1)
        if steps is not None:
            check_count("steps", steps, 1)
        self._noise = noise
        self._ledger = ledger
        self._rounds = rounds
        self._batch_size = batch_size
        self._learning_rate = learning_rate
        self._epochs = epochs
        self._steps = steps
        self._momentum = momentum
        self._proximal = proximal

    def release(self, records: int) -> Event:
        """Return the noise, the rate of sampling and the steps of one round on so many records."""
        steps = self._steps or self._epochs * steps_per_epoch(records, self._batch_size)
        return self._new_round().plan(records, self._batch_size, steps)

    def train(self, network: nn.Module, inputs: Tensor, labels: Tensor) -> None:
        """Train the network in place for one round.

        Args:
            network: A classifier, which returns a score for each class.
            inputs: A row for each record.
            labels: Each record's class.

        Raises:
            SettingError: If the network or the records cannot be trained. Nothing is then spent.
            BudgetError: If the ledger cannot bear the round.
        """
        train_classifier(
            self._new_round(),
            network,
            inputs,
            labels,
            batch_size=self._batch_size,
            learning_rate=self._learning_rate,
            epochs=self._epochs,
            steps=self._steps,
            momentum=self._momentum,
            proximal=self._proximal,
        )

    def _new_round(self) -> RecordPrivacy:
        return RecordPrivacy(self._noise, self._ledger, self._rounds)
