"""The geometric median, and centred clipping."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from simeon.aggregation.clipping import Centre, clipping_factors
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
from simeon.aggregation.rules.gram import TINY, Gram, majority_radii
from simeon.aggregation.rules.memory import Memory
from simeon.types import Array

_COINCIDENT = 1e-9  # a distance that counts as zero, over the radius of the tightest majority
_OPTIMALITY_MARGIN = 1e-6  # by which an update must pass the test for being the median itself
_TOLERANCE = 1e-8  # the relative change in any weight at which Weiszfeld's iteration stops
_MAX_ITERATIONS = 1000


def geometric_median(gram: Gram) -> tuple[Array, int]:
    """Return the geometric median's weights, by Weiszfeld's iteration, and the number of steps taken."""
    radii = np.sqrt(majority_radii(gram.distances))
    # The iteration only creeps towards an answer that is one of the updates, so test for that first.
    medoid_weights = _optimal_medoid(gram, radii)
    if medoid_weights is not None:
        return medoid_weights, 0
    smoothing = _COINCIDENT * radii.min() + TINY
    weights = shares(1 / (radii + smoothing))
    steps = 0
    change = np.inf
    while change > _TOLERANCE and steps < _MAX_ITERATIONS:
        previous_weights = weights
        weights = shares(1 / (np.sqrt(gram.deviations(weights)) + smoothing))
        change = abs(previous_weights / weights - 1).max()
        steps += 1
    return weights, steps


def _optimal_medoid(gram: Gram, radii: Array) -> Array | None:
    """Return equal weights on the medoid and its copies, if that is the geometric median.

    It is if the unit vectors from it to the other updates add up to less than its own multiplicity.
    """
    distances = np.sqrt(gram.distances)
    medoid = (distances - distances[radii.argmin()]).sum(1).argmin()
    is_copy = distances[medoid] <= _COINCIDENT * radii.min()
    pull = np.divide(1, distances[medoid], out=np.zeros(len(gram)), where=~is_copy)
    pull -= pull.sum() * is_copy / is_copy.sum()
    if pull @ gram.local @ pull < is_copy.sum() ** 2 * (1 - _OPTIMALITY_MARGIN):
        return shares(is_copy)
    return None


@dataclass(frozen=True)
class GeometricMedian(Rule):
    """The point with the least sum of distances to the updates (Pillutla et al., 2022)."""

    name = "geometric-median"
    needs = Evidence.GRAM

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        """Run Weiszfeld's iteration to convergence."""
        weights, steps = geometric_median(cohort.gram)
        return Weighted(weights, iterations=steps), memory


@dataclass(frozen=True)
class CenteredClipping(Rule):
    """Move the previous aggregate by the mean of the clipped differences to it (Karimireddy et al., 2021).

    The paper's setting is a fixed `radius` and `start="zero"`. Both depend on the scale of the data,
    so neither is the default.

    Args:
        radius: The length to which differences are clipped. By default it is their median length.
        iterations: How many such steps a round takes.
        start: Where the first round starts from.
    """

    name = "centered-clipping"
    needs = Evidence.GRAM | Evidence.PREVIOUS_AGGREGATE
    radius: float | None = None
    iterations: int = 3
    start: Literal["geometric-median", "zero"] = "geometric-median"

    def __post_init__(self) -> None:
        if self.radius is not None:
            check_positive("the clipping radius", self.radius)
        check_count("iterations", self.iterations, 1)
        check_choice("start", self.start, "geometric-median", "zero")

    @property
    def clipping_centre(self) -> Centre | None:
        """The previous aggregate, unless the rule has settings that differential privacy would override."""
        return Centre.PREVIOUS_AGGREGATE if self == CenteredClipping() else None

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        """Take the clipped steps, with the centre held as weights over the updates and the last aggregate."""
        n = len(cohort)
        gram = cohort.gram
        centre = np.zeros(n + 1)
        if "started" in memory.overall or self.start == "zero":
            centre[n] = 1
        else:
            centre[:n], _ = geometric_median(Gram(gram.local))  # the anchor stands in as the origin
        for _ in range(self.iterations):
            distances = np.sqrt(gram.deviations(centre)[:n])
            radius = np.sort(distances)[n // 2] if self.radius is None else self.radius
            step = clipping_factors(distances, radius) / n
            centre *= 1 - step.sum()
            centre[:n] += step
        return Weighted(centre[:n], anchor=centre[n]), memory.noting(started=np.ones(()))
