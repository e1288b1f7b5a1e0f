"""The default rule: the paper's credibility, mended so that no client can capture it."""

from dataclasses import dataclass

import numpy as np

from simeon.rules.base import Cohort, Plan, Rule, Weighted, shares
from simeon.rules.gram import majority_radii
from simeon.rules.memory import Memory


@dataclass(frozen=True)
class Simeon(Rule):
    """Drop the far by head count, count near-copies as one voice, then filter with floored variances."""

    name = "simeon"

    def plan(self, cohort: Cohort, memory: Memory) -> tuple[Plan, Memory]:
        gram = cohort.gram
        radii = majority_radii(gram.distances)
        spread = np.median(radii) + 1e-250
        near = np.exp(-(np.clip(radii / spread - 2, 0, 30) ** 2))
        voices = near / np.exp(-(np.minimum(gram.distances / spread * 10, 30) ** 2)).sum(1)
        weights = shares(voices)
        for _ in range(4):
            variances = gram.deviations(weights)
            excess = variances / (np.median(variances) + 1e-3 * spread) - 2
            weights = shares(voices * np.exp(-np.maximum(excess, 0) / 2))
        return Weighted(weights), memory
