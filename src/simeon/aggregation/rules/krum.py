"""Krum and the rules built on it.

Equal scores go to the shorter update, and then to the earlier client. Bulyan's last picks often
tie, and this keeps its result from depending on the order of the replies.
"""

from dataclasses import dataclass

import numpy as np

from simeon.aggregation.evidence import Evidence
from simeon.aggregation.rules.base import Cohort, Plan, Ranked, Rule, Tolerating, Weighted
from simeon.aggregation.rules.gram import Gram
from simeon.aggregation.rules.memory import Memory
from simeon.types import Array


def krum_weights(gram: Gram, f: int, count: int) -> Array:
    """Return equal weights on the `count` updates that lie closest to their n − f − 2 nearest neighbours."""
    scores = np.sort(gram.distances, axis=1)[:, 1 : len(gram) - f - 1].sum(1)
    chosen = np.lexsort((gram.norms, scores))[:count]
    weights = np.zeros(len(gram))
    weights[chosen] = 1 / count
    return weights


@dataclass(frozen=True)
class Krum(Tolerating, Rule):
    """The one update with the lowest sum of squared distances to its neighbours (Blanchard et al., 2017).

    Args:
        f: The most clients that may be faulty.
    """

    name = "krum"
    needs = Evidence.GRAM | Evidence.SINGLE_UPDATES

    @property
    def quorum(self) -> int:
        """The 2f + 3 updates that Krum's guarantee needs."""
        return 2 * self.f + 3

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        """Put all the weight on the update with the lowest score."""
        return Weighted(krum_weights(cohort.gram, self.f, 1)), memory


@dataclass(frozen=True)
class MultiKrum(Krum):
    """The mean of the n − f updates with the lowest Krum scores.

    Args:
        f: The most clients that may be faulty.
    """

    name = "multi-krum"
    needs = Evidence.GRAM

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        """Weigh the n − f best updates equally."""
        return Weighted(krum_weights(cohort.gram, self.f, len(cohort) - self.f)), memory


@dataclass(frozen=True)
class Bulyan(Tolerating, Rule):
    """Repeated Krum, and then a mean about each coordinate's median (El Mhamdi et al., 2018).

    Args:
        f: The most clients that may be faulty.
    """

    name = "bulyan"
    needs = Evidence.GRAM | Evidence.SINGLE_UPDATES

    @property
    def quorum(self) -> int:
        """The 4f + 3 updates that Bulyan's guarantee needs."""
        return 4 * self.f + 3

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        """Pick n − 2f updates by Krum, and average each coordinate's n − 4f values nearest its median."""
        n = len(cohort)
        unpicked = np.argsort(cohort.gram.norms, kind="stable")
        # Sorted once: each pick deletes one row, and one entry from each of the others.
        distances = cohort.gram.distances[unpicked]
        neighbours = distances.argsort(axis=1).astype(np.int16)
        distances = np.take_along_axis(distances, neighbours, axis=1)
        for count in range(n, 2 * self.f, -1):
            scores = distances[:, 1 : 1 + max(1, count - self.f - 2)].sum(1)
            row = scores.argmin()
            stays = neighbours != unpicked[row]
            stays[row] = False
            neighbours = neighbours[stays].reshape(count - 1, count - 1)
            distances = distances[stays].reshape(count - 1, count - 1)
            unpicked = unpicked[unpicked != unpicked[row]]
        selection = np.delete(np.eye(n), unpicked, axis=0)
        return Ranked(keep=n - 4 * self.f, nearest=True, mixing=selection), memory
