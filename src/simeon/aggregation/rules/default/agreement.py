"""Does a client advance the way the others do?

These steps use the angles between updates. Whole models given without a base all point the same
way, and then they find nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from simeon.aggregation.rules.default.voting import Electorate, quantile
from simeon.aggregation.rules.gram import TINY, Gram, zero_diagonal
from simeon.types import Array


def cosines(gram: Gram, voters: Electorate) -> Array:
    """With a zero diagonal. An update next to nothing has no direction, and its cosines fade to zero."""
    lengths = np.maximum(gram.norms, 0.2 * voters.majority(gram.norms) + TINY**0.5)
    return zero_diagonal(np.clip(gram.products / lengths / lengths[:, None], -1, 1))


@dataclass(frozen=True)
class Dissent:
    """Strikes against clients who pushed against a clear consensus. Agreeing, changing and time remove them.

    As training settles, honest clients with unlike data come to oppose one another. So a round
    counts only if its consensus is clear, also beside the clearest that this federation has shown.
    """

    support: Array
    """Each client's recent mean cosine with the trusted others."""
    strikes: Array
    best: float

    @classmethod
    def recall(cls, past: Mapping[str, Array], overall: Mapping[str, Array], n: int) -> "Dissent":
        blank = np.zeros(n)
        return cls(past.get("support", blank), past.get("strikes", blank), float(overall.get("clarity", 0)))

    @property
    def trust(self) -> Array:
        trust: Array = 1 / (1 + np.maximum(self.strikes, 0) ** 2)
        return trust

    def after(
        self, cosines: Array, habits: Array, trust: Array, voices: Array, voters: Electorate
    ) -> "Dissent":
        """`habits` are the cosines of earlier rounds."""
        witnesses, judges = trust * self.trust * voters.votes, voices * voters.votes
        support = cosines @ witnesses / (witnesses.sum() - witnesses + 1e-9)
        support = np.where(self.support != 0, (support + self.support) / 2, support)
        # Judged on the better-supported clients, whom dissenters cannot drag down.
        consensus = max(float(quantile(support, judges, 0.6)), 0)
        scatter = np.sqrt(judges @ np.maximum(support - consensus, 0) ** 2 / (0.4 * judges.sum()))
        clarity = consensus / (scatter + 0.2 * voters.slack**1.5 / voters.total)
        evidence = min(max(2 * clarity / min(max(0.6 * self.best, 0.33), 1.5) - 2, 0), 1)
        # With no consensus left to agree with, a client can still show that it has changed its ways.
        sizes = (cosines * cosines) @ witnesses * ((habits * habits) @ witnesses)
        constancy = (cosines * habits) @ witnesses / np.sqrt(sizes + TINY)
        pardon = np.where(
            self.strikes > 0, np.clip(2 + 2 * (constancy - voters.median(constancy)), 0.4, 1), 1
        )
        strikes = 0.98 * pardon * self.strikes - 2 * evidence * np.clip(support / (consensus + 1e-9), -1, 1)
        return Dissent(support, np.clip(strikes, -1, 5), max(0.98 * self.best, clarity))


def opposition(cosines: Array, trust: Array, voters: Electorate) -> Array:
    """Marks down a client whose strongest ties are negative. It needs no consensus.

    Honest clients with like data agree strongly, and those with unlike data disagree mildly.
    Cubing keeps the strong ties only.
    """
    ties, found = cosines * cosines * cosines, np.ones(len(trust))
    for _ in range(2):
        witnesses = trust * voters.votes * found
        balance = ties @ witnesses / (abs(ties) @ witnesses + 0.1 * voters.slack**2)
        found = np.clip(1 + 3 * (balance + 0.22), 0.1, 1)
    return found
