"""Rules that need no distances: the mean and the coordinate-wise order statistics."""

from dataclasses import dataclass
from typing import Any, ClassVar

from simeon.aggregation.clipping import Centre
from simeon.aggregation.evidence import Evidence
from simeon.aggregation.rules.base import Cohort, Plan, Ranked, Rule, Tolerating, Weighted, shares
from simeon.aggregation.rules.memory import Memory


@dataclass(frozen=True)
class Mean(Rule):
    """FedAvg (McMahan et al., 2017): the mean, weighted by example counts. It is not robust."""

    name = "mean"
    quorum = 2
    needs = Evidence.SUM | Evidence.REPORTED_COUNTS
    clipping_centre: ClassVar[Centre | None] = Centre.ZERO

    def __init_subclass__(cls, **options: Any) -> None:
        """Keep a subclass with a plan of its own out of the modes that would take the plain mean instead."""
        if "plan" in vars(cls) and not {"needs", "spreads"} & vars(cls).keys():
            cls.needs = Evidence.GRAM | Evidence.REPORTED_COUNTS
        if "plan" in vars(cls) and "clipping_centre" not in vars(cls):
            cls.clipping_centre = None
        super().__init_subclass__(**options)

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        """Weigh each client by its size."""
        return Weighted(shares(cohort.sizes)), memory


@dataclass(frozen=True)
class Median(Rule):
    """The median of each coordinate (Yin et al., 2018); of an even count, the middle two's mean."""

    name = "median"
    needs = Evidence.SINGLE_UPDATES

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        """Keep each coordinate's middle value, or its middle two."""
        return Ranked(keep=1 if len(cohort) % 2 else 2), memory


@dataclass(frozen=True)
class TrimmedMean(Tolerating, Rule):
    """The mean of each coordinate without its f lowest and f highest values (Yin et al., 2018).

    Args:
        f: The most clients that may be faulty.
    """

    name = "trimmed-mean"
    needs = Evidence.SINGLE_UPDATES

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        """Keep each coordinate's middle n − 2f values."""
        return Ranked(keep=len(cohort) - 2 * self.f), memory
