"""Any network on a GPU: many clients at once, since one client's small batches would leave it idle."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from simeon.arrays.tensors import as_array
from simeon.tasks.classifiers.networks import load_weights, weights_of
from simeon.tasks.classifiers.site_data import Poison
from simeon.tasks.classifiers.training.base import Trainer, Weights, seeded
from simeon.tasks.classifiers.training.jobs import Job, lockstep

_GROUP_INPUTS = 1 << 23  # input values in one step of a group, which bounds the activations
_GROUP_WEIGHTS = 1 << 27

Stacks = dict[str, torch.Tensor]


class StackedTrainer(Trainer):
    def works(self) -> bool:
        """Not every network can be vectorised: recurrent layers cannot, nor code that branches on data."""
        job = Job(np.array([[0, 1]]), 0)
        with suppress(RuntimeError):
            return bool(self._train(weights_of(self.runner.network), [job, job], None))
        return False

    def train(self, model: Weights, jobs: Sequence[Job], attack: Poison | None = None) -> Iterator[Weights]:
        inputs = self.settings.batch_size * self.data.inputs[0].numel()
        most = max(1, min(_GROUP_INPUTS // inputs, _GROUP_WEIGHTS // sum(a.size for a in model.values())))
        for start in range(0, len(jobs), most):
            yield from self._train(model, list(jobs[start : start + most]), attack)

    def _train(self, model: Weights, jobs: list[Job], attack: Poison | None) -> list[Weights]:
        network, plan = self.runner.network.train(), lockstep(jobs)
        load_weights(network, model)
        starts: Stacks = dict(network.named_parameters()) | dict(network.named_buffers())
        stacks = {name: t.detach().expand(len(jobs), *t.shape).clone() for name, t in starts.items()}
        velocities = {name: torch.zeros_like(stacks[name]) for name, t in starts.items() if t.requires_grad}
        device = self.data.inputs.device
        with seeded(jobs[0].seed, device):
            for indices, lengths in zip(
                torch.from_numpy(plan.clip(0)).to(device), (plan >= 0).sum(2), strict=True
            ):
                inputs, labels = self._batch(indices, attack)
                # Padding would count in BatchNorm's statistics, so each length of batch steps apart.
                for length in np.unique(lengths[lengths > 0]).tolist():
                    batch = inputs[:, :length], labels[:, :length]
                    if (lengths == length).all():
                        self._step(stacks, velocities, starts, attack, *batch)
                        continue
                    who = torch.from_numpy(np.flatnonzero(lengths == length)).to(device)
                    some = [{name: t[who] for name, t in state.items()} for state in (stacks, velocities)]
                    self._step(some[0], some[1], starts, attack, batch[0][who], batch[1][who])
                    for state, part in zip((stacks, velocities), some, strict=True):
                        for name in state:
                            state[name][who] = part[name]
        trained = {id(starts[name]): as_array(name, stack) for name, stack in stacks.items()}
        names = network.state_dict(keep_vars=True)  # tied weights have two
        stacked = {name: trained[id(t)] for name, t in names.items() if id(t) in trained}
        return [{**model, **{name: t[i, ...] for name, t in stacked.items()}} for i in range(len(jobs))]

    def _step(
        self,
        stacks: Stacks,
        velocities: Stacks,
        starts: Stacks,
        attack: Poison | None,
        inputs: torch.Tensor,
        labels: torch.Tensor,
    ) -> None:
        settings, proximal, runner = self.settings, self._proximal(attack), self.runner
        learnt = {name: stacks[name].detach().requires_grad_() for name in velocities}
        forward = torch.vmap(partial(torch.func.functional_call, runner.network), randomness="different")
        scores = replace(runner, channels_last=False).scores(inputs, partial(forward, stacks | learnt))
        loss = nn.functional.cross_entropy(scores.flatten(0, 1), labels.flatten()) * len(labels)
        gradients = torch.autograd.grad(loss, list(learnt.values()), materialize_grads=True)
        weights, steps = [stacks[name] for name in velocities], list(velocities.values())
        with torch.no_grad():
            torch._foreach_mul_(steps, settings.momentum)
            torch._foreach_add_(steps, gradients)
            if proximal:
                torch._foreach_add_(steps, [stacks[name] - starts[name] for name in learnt], alpha=proximal)
            torch._foreach_sub_(weights, steps, alpha=settings.learning_rate)
