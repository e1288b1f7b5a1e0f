"""Local training: minibatch SGD on cross-entropy, for a group of clients from one global model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np
import torch
from torch import nn

from simeon.attacks import Attack
from simeon.experiment.schema import Training
from simeon.lab.data import Dataset
from simeon.lab.networks import load_weights, weights_of
from simeon.types import Array

_GROUP_VALUES = 1 << 19  # parameters trained together; more fall out of cache


@dataclass(frozen=True)
class Job:
    """One client's work in one round. `batches` has a row of example indices a step, padded with −1."""

    batches: Array
    seed: int

    @classmethod
    def draw(cls, examples: Array, settings: Training, effort: int, random: np.random.Generator) -> "Job":
        size = min(settings.batch_size, len(examples))
        if settings.steps is not None:
            count = settings.steps * effort * size
            epochs = [
                random.choice(examples, min(count, len(examples)), replace=False)
                for _ in range(-(-count // len(examples)))
            ]
            order = np.concatenate(epochs)[:count]
        else:
            # A last batch of one would stop BatchNorm, so that example waits for the next epoch.
            used = len(examples) - (len(examples) % size == 1)
            padding = np.full(-used % size, -1)
            epochs = [
                np.append(random.permutation(examples)[:used], padding)
                for _ in range(settings.epochs * effort)
            ]
            order = np.concatenate(epochs)
        return cls(order.reshape(-1, size), int(random.integers(2**63)))


class Trainer:
    """Plain multi-layer perceptrons train many clients at once; any other network, one by one."""

    def __init__(self, network: nn.Module, data: Dataset, settings: Training) -> None:
        self._network, self._data, self._settings = network, data, settings
        self._layers = _perceptron_layers(network)

    def train(
        self, model: Mapping[str, Array], jobs: Sequence[Job], attack: Attack | None = None
    ) -> Iterator[dict[str, Array]]:
        """Each job's trained model, in order."""
        if self._layers is None:
            yield from (self.train_alone(model, job, attack) for job in jobs)
            return
        most = max(1, _GROUP_VALUES // sum(array.size for array in model.values()))
        for _, alike in groupby(jobs, lambda job: job.batches.shape[1]):
            while group := list(islice(alike, most)):
                yield from self._train_together(self._layers, model, group, attack)

    def _batch(self, indices: torch.Tensor, attack: Attack | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Inputs and labels for (clients, batch) indices."""
        data = self._data
        inputs = data.inputs.index_select(0, indices.flatten()).unflatten(0, indices.shape)
        labels = data.labels[indices]
        if attack is not None:
            attack.tamper(inputs, labels, data.classes, data.brightest)
        return inputs, labels

    def train_alone(self, model: Mapping[str, Array], job: Job, attack: Attack | None) -> dict[str, Array]:
        network, settings = self._network.train(), self._settings
        load_weights(network, model)
        parameters = [p for p in network.parameters() if p.requires_grad]
        proximal = settings.proximal + (attack.proximal if attack else 0.0)
        starts = [p.detach().clone() for p in parameters] if proximal else []
        optimiser = torch.optim.SGD(parameters, lr=settings.learning_rate, momentum=settings.momentum)
        with torch.random.fork_rng([]):
            torch.manual_seed(job.seed)  # for dropout
            for row in job.batches:
                inputs, labels = self._batch(torch.from_numpy(row.clip(0))[None], attack)
                real = int((row >= 0).sum())
                optimiser.zero_grad()
                loss = nn.functional.cross_entropy(network(inputs[0, :real]), labels[0, :real])
                for parameter, start in zip(parameters, starts, strict=False):
                    loss = loss + proximal / 2 * (parameter - start).square().sum()
                loss.backward()
                optimiser.step()
        return weights_of(network)

    @torch.inference_mode()
    def _train_together(
        self, layers: list[str], model: Mapping[str, Array], jobs: Sequence[Job], attack: Attack | None
    ) -> list[dict[str, Array]]:
        """Backpropagation by hand over stacked weights: here autograd would cost more than the sums."""
        settings, n = self._settings, len(jobs)
        proximal = settings.proximal + (attack.proximal if attack else 0.0)
        plan = np.full((max(len(job.batches) for job in jobs), n, jobs[0].batches.shape[1]), -1)
        for i, job in enumerate(jobs):
            plan[: len(job.batches), i] = job.batches
        real = plan >= 0
        shares = torch.from_numpy((real / np.maximum(real.sum(2, keepdims=True), 1)).astype(np.float32))
        starts = {name: torch.from_numpy(array) for name, array in model.items()}
        stacks = {name: start.expand(n, *start.shape).clone() for name, start in starts.items()}
        velocities = {name: torch.zeros_like(stack) for name, stack in stacks.items() if settings.momentum}
        for indices, share in zip(torch.from_numpy(plan.clip(0)), shares, strict=True):
            inputs, labels = self._batch(indices, attack)
            # Features run down and examples across, which keeps every product's operands contiguous.
            signals = [inputs.flatten(2).mT]
            for layer in layers:
                out = torch.baddbmm(
                    stacks[f"{layer}.bias"][..., None], stacks[f"{layer}.weight"], signals[-1]
                )
                signals.append(out if layer == layers[-1] else out.relu_())
            error = signals.pop().softmax(1)
            error.scatter_add_(1, labels[:, None], error.new_full((n, 1, labels.shape[1]), -1.0))
            error *= share[:, None]
            for layer in reversed(layers):
                signal, weight, bias = signals.pop(), f"{layer}.weight", f"{layer}.bias"
                passed = (stacks[weight].mT @ error).mul_(signal > 0) if signals else error
                if not settings.momentum and not proximal:
                    stacks[weight].baddbmm_(error, signal.mT, alpha=-settings.learning_rate)
                    stacks[bias].sub_(error.sum(2), alpha=settings.learning_rate)
                else:
                    for name, gradient in ((weight, error @ signal.mT), (bias, error.sum(2))):
                        if proximal:
                            gradient.add_(stacks[name] - starts[name], alpha=proximal)
                        if settings.momentum:
                            gradient = velocities[name].mul_(settings.momentum).add_(gradient)
                        working = share.any(1).view(n, *[1] * (gradient.ndim - 1))  # others have finished
                        stacks[name].addcmul_(gradient, working.float(), value=-settings.learning_rate)
                error = passed
        arrays = {name: stack.numpy() for name, stack in stacks.items()}
        return [{name: array[i] for name, array in arrays.items()} for i in range(n)]


def _perceptron_layers(network: nn.Module) -> list[str] | None:
    """The linear layers' names, if the network is exactly Flatten, Linear, ReLU, …, Linear."""
    kinds = [type(module) for module in network.children()]
    if (
        type(network) is not nn.Sequential
        or kinds != [nn.Flatten, *[nn.Linear, nn.ReLU] * (len(kinds) // 2)][:-1]
    ):
        return None
    layers = [name for name, module in network.named_children() if type(module) is nn.Linear]
    plain = all(p.requires_grad and p.dtype == torch.float32 for p in network.parameters())
    return layers if plain and len(list(network.parameters())) == 2 * len(layers) > 0 else None
