"""The geometric median, and centred clipping."""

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
from simeon.aggregation.rules.gram import TINY, Gram, majority_radii
from simeon.aggregation.rules.memory import Memory
from simeon.types import Array


def geometric_median(gram: Gram) -> tuple[Array, int]:
    """Its weights, by Weiszfeld's iteration, and the number of steps taken."""
    gaps = np.sqrt(gram.distances)
    # The iteration only creeps towards an answer that is one of the updates, so test for that:
    # the unit vectors from it to the others must add up to less than its own multiplicity.
    radii = np.sqrt(majority_radii(gram.distances))
    medoid = gaps[(gaps - gaps[radii.argmin()]).sum(1).argmin()]
    same = medoid <= 1e-9 * radii.min()
    pull = np.divide(1, medoid, out=np.zeros(len(gram)), where=~same)
    pull -= pull.sum() * same / same.sum()
    if pull @ gram.local @ pull < same.sum() ** 2 * (1 - 1e-6):
        return shares(same), 0
    floor = 1e-9 * radii.min() + TINY
    weights, steps, change = shares(1 / (radii + floor)), 0, np.inf
    while change > 1e-8 and steps < 1000:
        previous, weights = weights, shares(1 / (np.sqrt(gram.deviations(weights)) + floor))
        change, steps = abs(previous / weights - 1).max(), steps + 1
    return weights, steps


@dataclass(frozen=True)
class GeometricMedian(Rule):
    """The point with the least sum of distances to the updates (Pillutla et al., 2022)."""

    name = "geometric-median"

    @property
    def spreads(self) -> bool:
        return True

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        weights, steps = geometric_median(cohort.gram)
        return Weighted(weights, iterations=steps), memory


@dataclass(frozen=True)
class CenteredClipping(Rule):
    """Move the previous aggregate by the mean of the clipped differences to it (Karimireddy et al., 2021).

    The paper's setting is a fixed `radius` and `start="zero"`. Both depend on the scale of the
    data, so by default the radius is the median distance, and the first round starts from the
    geometric median.
    """

    name = "centered-clipping"
    radius: float | None = None
    iterations: int = 3
    start: Literal["geometric-median", "zero"] = "geometric-median"

    def __post_init__(self) -> None:
        if self.radius is not None:
            check_positive("the clipping radius", self.radius)
        check_count("iterations", self.iterations, 1)
        check_choice("start", self.start, "geometric-median", "zero")

    @property
    def anchored(self) -> bool:
        return True

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        n, gram = len(cohort), cohort.gram
        centre = np.zeros(n + 1)
        if "started" in memory.overall or self.start == "zero":
            centre[n] = 1
        else:
            centre[:n], _ = geometric_median(Gram(gram.local))  # the anchor stands in as the origin
        for _ in range(self.iterations):
            gaps = np.sqrt(gram.deviations(centre)[:n])
            radius = self.radius or np.sort(gaps)[n // 2]
            step = np.divide(radius, gaps, out=np.ones(n), where=gaps > radius) / n
            centre *= 1 - step.sum()
            centre[:n] += step
        return Weighted(centre[:n], anchor=centre[n]), memory.noting(started=np.ones(()))
