"""Algorithm 1 of the Simeon paper (Malecki et al., 2021), from the Gram matrix."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from simeon.aggregation.evidence import Evidence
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

_PAPER_EPSILON = 1e-7
_RELATIVE_EPSILON = 1e-5  # of the updates' spread


@dataclass(frozen=True)
class SimeonPaper(Rule):
    """Iterative filtering as published. One client near the centre can capture it: prefer `Simeon`.

    Args:
        epsilon: It stops when the estimate moves by less than this, as a root mean square. By default
            that is the paper's 1e-7, or 1e-5 of the updates' spread if that is less.
        start: Whether rounds after the first start from the mean, the last round's weights or the last
            global model.
        max_iterations: It stops after this many iterations in any case.
    """

    name = "simeon-paper"
    needs = Evidence.GRAM
    epsilon: float | None = None
    start: Literal["mean", "weights", "model"] = "mean"
    max_iterations: int = 1000

    def __post_init__(self) -> None:
        if self.epsilon is not None:
            check_positive("epsilon", self.epsilon)
        check_choice("start", self.start, "mean", "weights", "model")
        check_count("max_iterations", self.max_iterations, 1)

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        """Iterate until the estimate settles, and weigh each client by the reciprocal of its variance."""
        epsilon = _default_epsilon(cohort) if self.epsilon is None else self.epsilon
        estimate, errors, variances = self._first_estimate(cohort, memory)
        iterations = 1
        movement = np.inf
        while movement >= epsilon and movement > 0 and iterations < self.max_iterations:
            weights = _credibility(errors, variances)
            previous_estimate = estimate
            estimate = np.append(weights, 0)
            errors = _mean_squared_errors(cohort, weights)
            variances = errors
            step = estimate - previous_estimate
            movement = np.sqrt(max(step @ cohort.gram.points @ step, 0) / cohort.dimension)
            iterations += 1
        if self.start != "mean":
            memory = memory.updated(cohort.ids, weight=estimate[:-1])
        return Weighted(shares(variances.min() / variances), iterations=iterations), memory

    def _first_estimate(self, cohort: Cohort, memory: Memory) -> tuple[Array, Array, Array]:
        """Return the estimate, as weights over the updates and the origin; the errors; and the variances."""
        n = len(cohort)
        last_weights = memory.select(cohort.ids).by_client.get("weight", np.zeros(n))
        if self.start == "mean" or not last_weights.any():
            weights = np.full(n, 1 / n)
            errors = _mean_squared_errors(cohort, weights)
            return np.append(weights, 0), errors, np.full(n, errors.mean())
        if self.start == "weights":
            weights = shares(last_weights)
            errors = _mean_squared_errors(cohort, weights)
            return np.append(weights, 0), errors, errors
        errors = cohort.gram.norms**2 / cohort.dimension + TINY
        return np.append(np.zeros(n), 1), errors, errors


def _default_epsilon(cohort: Cohort) -> float:
    spread: float = np.sqrt(majority_radii(cohort.gram.distances).min() / cohort.dimension)
    return min(_PAPER_EPSILON, _RELATIVE_EPSILON * spread)


def _mean_squared_errors(cohort: Cohort, weights: Array) -> Array:
    """Return each update's mean squared difference to the mean under these weights."""
    return cohort.gram.deviations(weights) / cohort.dimension + TINY


def _credibility(errors: Array, variances: Array) -> Array:
    """Return the geometric mean over j of N(errorᵢ; vⱼ), as shares. The constant factors cancel."""
    with np.errstate(over="ignore"):
        return shares(np.exp(-(errors - errors.min()) * np.mean(1 / variances) / 2))
