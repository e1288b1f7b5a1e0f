"""The covariance-bound agnostic filter."""

from dataclasses import dataclass

import numpy as np

from simeon.aggregation.rules.base import Cohort, Plan, Rule, Tolerating, Weighted, shares
from simeon.aggregation.rules.gram import recentre
from simeon.aggregation.rules.memory import Memory


@dataclass(frozen=True)
class CAF(Tolerating, Rule):
    """Take weight from the updates that stick out along the direction of most variance, until 2f
    is gone, and keep the weights under which that variance was least (Allouah et al., 2025).

    The direction is the exact top eigenvector, which the Gram matrix makes cheap.
    """

    name = "caf"

    @property
    def spreads(self) -> bool:
        return True

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        n = len(cohort)
        credit, best, least, steps = np.ones(n), np.full(n, 1 / n), np.inf, 0
        while credit.sum() > n - 2 * self.f:
            weights, steps = shares(credit), steps + 1
            centred, roots = recentre(cohort.gram.local, weights), np.sqrt(weights)
            variances, directions = np.linalg.eigh(centred * np.outer(roots, roots))
            if variances[-1] < least:
                best, least = weights, variances[-1]
            excess = np.where(credit > 0, (centred @ (roots * directions[:, -1])) ** 2, 0)
            if not excess.any():
                break
            # Copies of one update differ by rounding, and must not survive by it.
            left = 1 - excess / excess.max()
            credit = credit * np.where(left > 1e-9, left, 0)
        return Weighted(best, iterations=steps), memory
