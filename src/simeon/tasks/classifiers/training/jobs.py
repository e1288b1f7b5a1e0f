"""What each client is to do in a round, drawn before any of it is done."""

from dataclasses import dataclass, replace

import numpy as np

from simeon.tasks.classifiers.settings import Training
from simeon.types import Array


@dataclass(frozen=True)
class Job:
    """`batches` has a row of example indices a step, padded with −1. `seed` is for dropout."""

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

    @property
    def lengths(self) -> Array:
        """How many examples each step has."""
        lengths: Array = (self.batches >= 0).sum(1)
        return lengths

    def baited(self, bait: Array, share: float, random: np.random.Generator) -> "Job":
        """With that share of each batch replaced by examples from `bait`."""
        counts = np.maximum(np.round(share * self.lengths), 1)
        replaced = np.arange(self.batches.shape[1]) < counts[:, None]
        return replace(self, batches=np.where(replaced, random.choice(bait, replaced.shape), self.batches))


def lockstep(jobs: list[Job]) -> Array:
    """(steps, clients, batch): the jobs side by side, padded with −1."""
    steps, size = np.max([job.batches.shape for job in jobs], axis=0)
    plan = np.full((steps, len(jobs), size), -1)
    for i, job in enumerate(jobs):
        plan[: len(job.batches), i, : job.batches.shape[1]] = job.batches
    return plan
