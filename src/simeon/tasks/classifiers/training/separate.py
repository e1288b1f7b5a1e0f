"""Any network, one client at a time on each core."""

import copy
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import cached_property

import numpy as np
import torch
from torch import nn

from simeon.tasks.classifiers.networks import load_weights, weights_of
from simeon.tasks.classifiers.site_data import Poison
from simeon.tasks.classifiers.training.base import Trainer, Weights, seeded
from simeon.tasks.classifiers.training.jobs import Job

_LEVELS = 1 << 16
_SMALL = 1 << 22  # parameters × batch size; below it, threads only queue for the interpreter


class _Dropout(nn.Dropout):
    """torch draws a mask one value at a time, which can take longer than the convolutions."""

    bits: np.random.BitGenerator

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        dropped = round(self.p * _LEVELS)
        if not self.training or not 0 < dropped < _LEVELS:
            return super().forward(inputs)
        draws = torch.from_numpy(self.bits.random_raw(inputs.numel() // 4 + 1).view(np.int16))
        kept = (draws >= dropped - _LEVELS // 2).to(inputs.dtype).div_(1 - self.p)
        return inputs * kept.as_strided(inputs.shape, torch.empty_like(inputs).stride())


class SeparateTrainer(Trainer):
    def train(self, model: Weights, jobs: Sequence[Job], attack: Poison | None = None) -> Iterator[Weights]:
        # Having freed one large block, glibc keeps smaller ones, and activations are not paged in anew.
        np.empty(31 << 20, np.uint8)
        threads = torch.get_num_threads()
        size = sum(array.size for array in model.values()) * self.settings.batch_size
        if threads == 1 or len(jobs) < threads or size < _SMALL or self._draws_from_torch:
            network = self._copy()
            yield from (self._train(network, model, job, attack) for job in jobs)
            return
        own = threading.local()

        def start() -> None:
            torch.set_num_threads(1)
            own.network = self._copy()

        pool = ThreadPoolExecutor(threads, initializer=start)
        waiting: deque[Future[Weights]] = deque()
        try:
            for job in jobs:
                waiting.append(pool.submit(lambda job: self._train(own.network, model, job, attack), job))
                if len(waiting) > 2 * threads:  # so that finished models do not pile up
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)

    def _copy(self) -> nn.Module:
        network = copy.deepcopy(self.runner.network).train()
        for module in network.modules():
            if type(module) is nn.Dropout and self.data.inputs.is_cpu:
                module.__class__ = _Dropout
        _seed(network, 0)
        return network

    @cached_property
    def _draws_from_torch(self) -> bool:
        """Threads share torch's generator, so such a network would not train the same way twice."""
        if not self.data.inputs.is_cpu:
            return True
        with torch.random.fork_rng([]), torch.no_grad():
            before = torch.get_rng_state()
            self.runner.scores(self.data.inputs[:2], self._copy())
            return not torch.equal(before, torch.get_rng_state())

    def _train(self, network: nn.Module, model: Weights, job: Job, attack: Poison | None) -> Weights:
        settings, proximal = self.settings, self._proximal(attack)
        load_weights(network, model)
        parameters = [p for p in network.parameters() if p.requires_grad]
        starts = [p.detach().clone() for p in parameters] if proximal else []
        optimiser = torch.optim.SGD(parameters, lr=settings.learning_rate, momentum=settings.momentum)
        _seed(network, job.seed)
        device = self.data.inputs.device
        with seeded(job.seed, device) if self._draws_from_torch else nullcontext():
            for row, length in zip(
                torch.from_numpy(job.batches.clip(0)).to(device), job.lengths, strict=True
            ):
                inputs, labels = self._batch(row[None], attack)
                optimiser.zero_grad()
                scores = self.runner.scores(inputs[0, :length], network)
                loss = nn.functional.cross_entropy(scores, labels[0, :length])
                for parameter, start in zip(parameters, starts, strict=False):
                    loss = loss + proximal / 2 * (parameter - start).square().sum()
                loss.backward()
                optimiser.step()
        return weights_of(network)


def _seed(network: nn.Module, seed: int) -> None:
    bits = np.random.SFC64(seed)
    for module in network.modules():
        if isinstance(module, _Dropout):
            module.bits = bits
