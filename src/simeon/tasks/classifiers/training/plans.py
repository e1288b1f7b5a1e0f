"""Which examples each client trains on in a round, drawn before any training is done."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from simeon.tasks.classifiers.settings import Training
from simeon.types import Array

PADDING = -1  # in place of a row, in a batch that is not full


@dataclass(frozen=True)
class BatchPlan:
    """One client's batches for one round.

    Attributes:
        batches: The data set's rows for each step, of the shape (steps, batch), with PADDING at the ends.
        seed: The seed for dropout.
    """

    batches: Array
    seed: int

    @classmethod
    def draw(cls, rows: Array, settings: Training, effort: int, random: np.random.Generator) -> "BatchPlan":
        """Shuffle a client's rows into batches, for `effort` times the steps or epochs of the settings."""
        batch_size = min(settings.batch_size, len(rows))
        if settings.steps is not None:
            order = _order_for_steps(rows, settings.steps * effort * batch_size, random)
        else:
            order = _order_for_epochs(rows, settings.epochs * effort, batch_size, random)
        return cls(order.reshape(-1, batch_size), int(random.integers(2**63)))

    @property
    def lengths(self) -> Array:
        """How many examples each step has."""
        lengths: Array = (self.batches != PADDING).sum(1)
        return lengths

    def with_bait(self, bait: Array, share: float, random: np.random.Generator) -> "BatchPlan":
        """Return the plan with that share of each batch replaced by rows drawn from `bait`."""
        counts = np.maximum(np.round(share * self.lengths), 1)
        replaced = np.arange(self.batches.shape[1]) < counts[:, None]
        return replace(self, batches=np.where(replaced, random.choice(bait, replaced.shape), self.batches))


def side_by_side(plans: Sequence[BatchPlan]) -> Array:
    """Return the rows of all the plans in one array of the shape (steps, clients, batch), with PADDING."""
    steps, batch_size = np.max([plan.batches.shape for plan in plans], axis=0)
    rows = np.full((steps, len(plans), batch_size), PADDING)
    for client, plan in enumerate(plans):
        rows[: len(plan.batches), client, : plan.batches.shape[1]] = plan.batches
    return rows


def _order_for_steps(rows: Array, count: int, random: np.random.Generator) -> Array:
    """Return `count` rows, none of which comes again until all have come."""
    epochs = math.ceil(count / len(rows))
    orders = [random.choice(rows, min(count, len(rows)), replace=False) for _ in range(epochs)]
    return np.concatenate(orders)[:count]


def _order_for_epochs(rows: Array, epochs: int, batch_size: int, random: np.random.Generator) -> Array:
    """Return the rows in a new order for each epoch, padded to whole batches."""
    count = len(rows)
    if count % batch_size == 1:  # a last batch of one would stop BatchNorm, so it waits for the next epoch
        count -= 1
    padding = np.full(-count % batch_size, PADDING)
    return np.concatenate([np.append(random.permutation(rows)[:count], padding) for _ in range(epochs)])
