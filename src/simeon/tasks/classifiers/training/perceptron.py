"""Plain multi-layer perceptrons, many clients at once."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice

import numpy as np
import torch
from torch import nn

from simeon.tasks.classifiers.site_data import Poison
from simeon.tasks.classifiers.training.base import Trainer, Weights
from simeon.tasks.classifiers.training.jobs import Job, lockstep

_GROUP_VALUES = 1 << 19  # parameters trained together; more fall out of cache


class PerceptronTrainer(Trainer):
    def train(self, model: Weights, jobs: Sequence[Job], attack: Poison | None = None) -> Iterator[Weights]:
        layers = perceptron_layers(self.runner.network)
        most = max(1, _GROUP_VALUES // sum(array.size for array in model.values()))
        for _, alike in groupby(jobs, lambda job: job.batches.shape[1]):
            while group := list(islice(alike, most)):
                yield from self._train(layers, model, group, attack)

    @torch.inference_mode()
    def _train(
        self, layers: list[str], model: Weights, jobs: list[Job], attack: Poison | None
    ) -> list[Weights]:
        """Backpropagation by hand over stacked weights: here autograd would cost more than the sums."""
        settings, n, proximal, plan = self.settings, len(jobs), self._proximal(attack), lockstep(jobs)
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


def perceptron_layers(network: nn.Module) -> list[str]:
    """The linear layers' names, if the network is exactly Flatten, Linear, ReLU, …, Linear."""
    kinds = [type(module) for module in network.children()]
    if (
        type(network) is not nn.Sequential
        or kinds != [nn.Flatten, *[nn.Linear, nn.ReLU] * (len(kinds) // 2)][:-1]
    ):
        return []
    layers = [name for name, module in network.named_children() if type(module) is nn.Linear]
    plain = all(p.requires_grad and p.dtype == torch.float32 for p in network.parameters())
    return layers if plain and len(list(network.parameters())) == 2 * len(layers) else []
