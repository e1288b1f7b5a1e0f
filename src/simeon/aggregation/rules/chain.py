"""Pre-steps, which replace each update by a mixture of updates before a rule sees them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from simeon.aggregation.rules.base import Cohort, Plan, Rule, Tolerating
from simeon.aggregation.rules.gram import Gram
from simeon.aggregation.rules.memory import Memory
from simeon.errors import SettingError
from simeon.types import Array


@dataclass(frozen=True)
class PreStep(Tolerating, ABC):
    name: ClassVar[str]

    @abstractmethod
    def mixing(self, gram: Gram, n: int) -> Array:
        """The n×n matrix that turns the first n updates into the new ones."""


@dataclass(frozen=True)
class NNM(PreStep):
    """Nearest-neighbour mixing (Allouah et al., 2023): each update becomes the mean of its n − f nearest."""

    name = "nnm"

    def mixing(self, gram: Gram, n: int) -> Array:
        nearest = gram.distances[:n, :n].argsort(axis=1, kind="stable")[:, : n - self.f]
        mixing = np.zeros((n, n))
        np.put_along_axis(mixing, nearest, 1 / (n - self.f), axis=1)
        return mixing


@dataclass(frozen=True)
class ARC(PreStep):
    """Adaptive robust clipping (Allouah et al., 2025): the ⌊2f(n − f)/n⌋ longest updates are
    shortened to the length of the next."""

    name = "arc"

    def mixing(self, gram: Gram, n: int) -> Array:
        norms = gram.norms[:n]
        bound = np.sort(norms)[n - 1 - 2 * self.f * (n - self.f) // n]
        return np.diag(np.divide(bound, norms, out=np.ones(n), where=norms > bound))


@dataclass(frozen=True, init=False)
class Chain(Rule):
    """Pre-steps and then a rule, as in `Chain(ARC(f=2), NNM(f=2), TrimmedMean(f=2))`."""

    steps: tuple[PreStep, ...]
    rule: Rule

    def __init__(self, *parts: PreStep | Rule) -> None:
        steps = parts[:-1]
        if not (steps and all(isinstance(s, PreStep) for s in steps) and isinstance(parts[-1], Rule)):
            raise SettingError("a chain is one or more pre-steps (NNM, ARC) and then one rule")
        object.__setattr__(self, "steps", steps)
        object.__setattr__(self, "rule", parts[-1])

    @property
    def quorum(self) -> int:
        return max(self.rule.quorum, *(step.quorum for step in self.steps))

    @property
    def anchored(self) -> bool:
        return self.rule.anchored

    @property
    def spreads(self) -> bool:
        return self.rule.spreads

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        n, gram = len(cohort), cohort.gram
        mixing = np.eye(n)
        for step in self.steps:
            last = step.mixing(gram, n)
            gram, mixing = gram.mixed(last), last @ mixing
        plan, memory = self.rule.plan(replace(cohort, measure=lambda: gram), memory)
        return plan.after(mixing), memory
