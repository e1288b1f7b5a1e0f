"""A rule is a pure function: (cohort, memory) → (plan, next memory). It never sees the data."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral, Real
from typing import ClassVar

import numpy as np

from simeon.aggregation.rules.gram import Gram
from simeon.aggregation.rules.memory import Memory
from simeon.errors import SettingError
from simeon.types import Array, ClientId


@dataclass(frozen=True)
class Cohort:
    """The clients of one round. The Gram matrix is computed only if the rule asks for it."""

    ids: tuple[ClientId, ...]
    dimension: int
    measure: Callable[[], Gram]
    sizes: Array
    """Amounts of data: as the operator declared them, or as reported if the rule `trusts_reports`."""

    @classmethod
    def of(cls, updates: Array) -> "Cohort":
        """From an (n, d) array: for trying out a rule."""
        n, d = updates.shape
        return cls(tuple(range(n)), d, lambda: Gram.of(updates), np.ones(n))

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def gram(self) -> Gram:
        return self.measure()


@dataclass(frozen=True)
class Weighted:
    """The aggregate is Σ coefficient·update, plus `anchor` times the previous aggregate."""

    coefficients: Array
    anchor: float = 0.0
    iterations: int | None = None
    reasons: Mapping[ClientId, str] = field(default_factory=dict)
    seniority: Array | None = None
    """Each client's vote, from 0 to 1, if the rule makes newcomers earn theirs."""

    def after(self, mixing: Array) -> "Weighted":
        return replace(self, coefficients=self.coefficients @ mixing)


@dataclass(frozen=True)
class Ranked:
    """Each coordinate is the mean of `keep` values: the middle ones, or those `nearest` the median.

    The values are the updates' own, or those of `mixing @ updates`.
    """

    keep: int
    nearest: bool = False
    mixing: Array | None = None

    def after(self, mixing: Array) -> "Ranked":
        return replace(self, mixing=mixing if self.mixing is None else self.mixing @ mixing)


Plan = Weighted | Ranked


class Rule(ABC):
    """Subclass this, and write `plan`, to have a rule of your own."""

    name: ClassVar[str] = "custom"

    @property
    def quorum(self) -> int:
        """The fewest valid updates that the rule can work with. Two have no majority."""
        return 3

    @property
    def anchored(self) -> bool:
        """Whether the Gram matrix has the previous aggregate (zero at first) as an extra last update."""
        return False

    @property
    def spreads(self) -> bool:
        """Whether its plan is a weighted sum of several updates and nothing else, as a committee needs."""
        return False

    @property
    def trusts_reports(self) -> bool:
        """Whether clients' own example counts are believed. No robust rule may believe them."""
        return False

    @abstractmethod
    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]: ...


@dataclass(frozen=True)
class Tolerating:
    """A rule or step that is told `f`, the most clients that may be faulty."""

    f: int

    def __post_init__(self) -> None:
        check_count("f", self.f, 0)
        object.__setattr__(self, "f", int(self.f))

    @property
    def quorum(self) -> int:
        return max(3, 2 * self.f + 1)


def check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise SettingError(f"{name} must be a whole number, {least} or more, not {value!r}")


def check_positive(name: str, value: object) -> None:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
        raise SettingError(f"{name} must be a number above zero, not {value!r}")


def check_choice(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def shares(weights: Array) -> Array:
    scaled: Array = weights / weights.sum()
    return scaled
