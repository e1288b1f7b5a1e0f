"""Rules that need no distances: the mean and the coordinate-wise order statistics."""

from dataclasses import dataclass

from simeon.aggregation.rules.base import Cohort, Plan, Ranked, Rule, Tolerating, Weighted, shares
from simeon.aggregation.rules.memory import Memory


@dataclass(frozen=True)
class Mean(Rule):
    """FedAvg (McMahan et al., 2017): the mean, weighted by example counts. It is not robust."""

    name = "mean"

    @property
    def spreads(self) -> bool:
        return True

    @property
    def quorum(self) -> int:
        return 2

    @property
    def trusts_reports(self) -> bool:
        return True

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        return Weighted(shares(cohort.sizes)), memory


@dataclass(frozen=True)
class Median(Rule):
    """The median of each coordinate (Yin et al., 2018); of an even count, the middle two's mean."""

    name = "median"

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        return Ranked(keep=2 - len(cohort) % 2), memory


@dataclass(frozen=True)
class TrimmedMean(Tolerating, Rule):
    """The mean of each coordinate without its f lowest and f highest values (Yin et al., 2018)."""

    name = "trimmed-mean"

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        return Ranked(keep=len(cohort) - 2 * self.f), memory
