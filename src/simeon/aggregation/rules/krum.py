"""Krum and the rules built on it.

Equal scores go to the shorter update, and then to the earlier client. Bulyan's last picks often
tie, and this keeps its result from depending on the order of the replies.
"""

from dataclasses import dataclass

import numpy as np

from simeon.aggregation.rules.base import Cohort, Plan, Ranked, Rule, Tolerating, Weighted
from simeon.aggregation.rules.gram import Gram
from simeon.aggregation.rules.memory import Memory
from simeon.types import Array


def krum_weights(gram: Gram, f: int, count: int) -> Array:
    """Equal weights on the `count` updates that lie closest to their n − f − 2 nearest neighbours."""
    scores = np.sort(gram.distances, axis=1)[:, 1 : len(gram) - f - 1].sum(1)
    weights = np.zeros(len(gram))
    weights[np.lexsort((gram.norms, scores))[:count]] = 1 / count
    return weights


@dataclass(frozen=True)
class Krum(Tolerating, Rule):
    """The one update with the lowest sum of squared distances to its neighbours (Blanchard et al., 2017)."""

    name = "krum"

    @property
    def quorum(self) -> int:
        return 2 * self.f + 3

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        return Weighted(krum_weights(cohort.gram, self.f, 1)), memory


@dataclass(frozen=True)
class MultiKrum(Krum):
    """The mean of the n − f updates with the lowest Krum scores."""

    name = "multi-krum"

    @property
    def spreads(self) -> bool:
        return True

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        return Weighted(krum_weights(cohort.gram, self.f, len(cohort) - self.f)), memory


@dataclass(frozen=True)
class Bulyan(Tolerating, Rule):
    """Pick n − 2f updates by repeated Krum, then average each coordinate's n − 4f values nearest
    its median (El Mhamdi et al., 2018)."""

    name = "bulyan"

    @property
    def quorum(self) -> int:
        return 4 * self.f + 3

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        n, gram = len(cohort), cohort.gram
        left = np.argsort(gram.norms, kind="stable")
        # Sorted once: each pick deletes one row, and one entry from each of the others.
        neighbours = gram.distances[left].argsort(axis=1).astype(np.int16)
        distances = np.take_along_axis(gram.distances[left], neighbours, axis=1)
        for m in range(n, 2 * self.f, -1):
            pick = distances[:, 1 : 1 + max(1, m - self.f - 2)].sum(1).argmin()
            stays = neighbours != left[pick]
            stays[pick] = False
            neighbours, distances = (part[stays].reshape(m - 1, m - 1) for part in (neighbours, distances))
            left = left[left != left[pick]]
        chosen = np.delete(np.eye(n), left, axis=0)
        return Ranked(keep=n - 4 * self.f, nearest=True, mixing=chosen), memory
