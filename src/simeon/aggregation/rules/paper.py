"""Algorithm 1 of the Simeon paper (Malecki et al., 2021), from the Gram matrix."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from simeon.aggregation.rules.base import (
    Cohort,
    Plan,
    Rule,
    Weighted,
    check_choice,
    check_count,
    check_positive,
    shares,
)
from simeon.aggregation.rules.gram import TINY, majority_radii
from simeon.aggregation.rules.memory import Memory
from simeon.types import Array


def _credibility(errors: Array, variances: Array) -> Array:
    """The geometric mean over j of N(errorᵢ; vⱼ), as shares. The constant factors cancel."""
    return shares(np.exp(-(errors - errors.min()) * np.mean(1 / variances) / 2))


@dataclass(frozen=True)
class SimeonPaper(Rule):
    """Iterative filtering as published. One client near the centre can capture it: prefer `Simeon`.

    It stops when the estimate moves by less than `epsilon`, as a root mean square. Unless given,
    that is the paper's 1e-7, or 1e-5 of the updates' spread if that is less. Rounds after the first
    `start` from the mean, the last round's weights or the last global model.
    """

    name = "simeon-paper"
    epsilon: float | None = None
    start: Literal["mean", "weights", "model"] = "mean"
    max_iterations: int = 1000

    def __post_init__(self) -> None:
        if self.epsilon is not None:
            check_positive("epsilon", self.epsilon)
        check_choice("start", self.start, "mean", "weights", "model")
        check_count("max_iterations", self.max_iterations, 1)

    @property
    def spreads(self) -> bool:
        return True

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        gram, n, d = cohort.gram, len(cohort), cohort.dimension
        epsilon = self.epsilon or min(1e-7, 1e-5 * np.sqrt(majority_radii(gram.distances).min() / d))
        last = memory.select(cohort.ids).by_client.get("weight", np.zeros(n))
        if self.start == "mean" or not last.any():
            estimate = np.append(np.full(n, 1 / n), 0)
            errors = gram.deviations(estimate[:n]) / d + TINY
            variances = np.full(n, errors.mean())
        elif self.start == "weights":
            estimate = np.append(shares(last), 0)
            errors = variances = gram.deviations(estimate[:n]) / d + TINY
        else:
            estimate = np.append(np.zeros(n), 1)  # all on the origin
            errors = variances = gram.norms**2 / d + TINY
        iterations, moved = 1, np.inf
        while moved >= epsilon and moved > 0 and iterations < self.max_iterations:
            with np.errstate(over="ignore"):
                weights = _credibility(errors, variances)
            previous, estimate = estimate, np.append(weights, 0)
            errors = variances = gram.deviations(weights) / d + TINY
            step = estimate - previous
            moved, iterations = np.sqrt(max(step @ gram.points @ step, 0) / d), iterations + 1
        plan = Weighted(shares(variances.min() / variances), iterations=iterations)
        return plan, memory if self.start == "mean" else memory.updated(cohort.ids, weight=estimate[:n])
