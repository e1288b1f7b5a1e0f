"""The covariance-bound agnostic filter."""

from dataclasses import dataclass

import numpy as np

from simeon.aggregation.evidence import Evidence
from simeon.aggregation.rules.base import Cohort, Plan, Rule, Tolerating, Weighted, shares
from simeon.aggregation.rules.gram import Gram, recentre
from simeon.aggregation.rules.memory import Memory
from simeon.types import Array

_ROUNDING = 1e-9  # a share of credit that counts as none


@dataclass(frozen=True)
class CAF(Tolerating, Rule):
    """The covariance-bound agnostic filter (Allouah et al., 2025).

    It takes weight from the updates that stick out along the direction of most variance, until 2f is
    gone, and keeps the weights under which that variance was least. The direction is the exact top
    eigenvector, which the Gram matrix makes cheap.

    Args:
        f: The most clients that may be faulty.
    """

    name = "caf"
    needs = Evidence.GRAM

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        """Filter the updates, and weigh them as at the step with the least variance."""
        n = len(cohort)
        credit = np.ones(n)
        best_weights = np.full(n, 1 / n)
        least_variance = np.inf
        steps = 0
        while credit.sum() > n - 2 * self.f:
            steps += 1
            weights = shares(credit)
            variance, projections = _principal_component(cohort.gram, weights)
            if variance < least_variance:
                best_weights = weights
                least_variance = variance
            scores = np.where(credit > 0, projections**2, 0)
            if not scores.any():
                break
            # Copies of one update differ by rounding, and must not survive by it.
            remaining = 1 - scores / scores.max()
            credit = credit * np.where(remaining > _ROUNDING, remaining, 0)
        return Weighted(best_weights, iterations=steps), memory


def _principal_component(gram: Gram, weights: Array) -> tuple[float, Array]:
    """Return the most variance in any direction, and a multiple of each update's offset in it."""
    centred = recentre(gram.local, weights)
    roots = np.sqrt(weights)
    variances, directions = np.linalg.eigh(centred * np.outer(roots, roots))
    return variances[-1], centred @ (roots * directions[:, -1])
