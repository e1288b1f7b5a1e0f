"""Does a client advance the way the others do?

These steps use the angles between updates. Whole models given without a base all point the same
way, and then they find nothing.
"""

from dataclasses import dataclass

import numpy as np

from simeon.aggregation.rules.default.voting import Electorate, quantile
from simeon.aggregation.rules.gram import TINY, Gram, zero_diagonal
from simeon.types import Array

_SHORT = 0.2  # of the majority's length; a shorter update's cosines fade
_NEGLIGIBLE = 1e-9  # keeps a division by a sum of trust, or by a cosine, finite

_CONSENSUS_QUANTILE = 0.6  # of the clients' support
_CHANCE_SCATTER = 0.2  # of support, for one voter; it shrinks with their number
_CHANCE_SLACK_EXPONENT = 1.5
_CLEAR_SHARE = 0.6  # of the best clarity so far, from which a consensus starts to count
_LEAST_CLEAR = 0.33  # that threshold is never under this
_MOST_CLEAR = 1.5  # nor over this
_DECAY = 0.98  # of strikes and of the best clarity, each round
_STRIKES_A_ROUND = 2  # for full dissent from a fully clear consensus
_MOST_STRIKES = 5
_MOST_CREDIT = 1  # strikes that agreeing can work off in advance
_LEAST_KEPT = 0.4  # of its strikes, by a client that has changed its ways

_OPPOSITION_STEPS = 2
_WEAK_TIES = 0.1  # added to the strength of a client's ties, so that weak ones say little
_TOLERATED_OPPOSITION = 0.22  # how negative the balance of ties may be, at full trust
_OPPOSITION_SLOPE = 3  # how fast trust falls past that
_LEAST_OPPOSITION_TRUST = 0.1


def cosines(gram: Gram, voters: Electorate) -> Array:
    """Return the cosines between updates, with a zero diagonal.

    An update next to nothing has no direction, and its cosines fade to zero.
    """
    lengths = np.maximum(gram.norms, _SHORT * voters.majority(gram.norms) + TINY**0.5)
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
    """Each client's strikes. They are below zero for one that has agreed with a clear consensus."""
    best_clarity: float
    """How clear the clearest recent consensus was."""

    @property
    def trust(self) -> Array:
        """The trust that the strikes leave each client."""
        trust: Array = 1 / (1 + np.maximum(self.strikes, 0) ** 2)
        return trust

    def after_round(
        self, cosines: Array, past_cosines: Array, trust: Array, voices: Array, voters: Electorate
    ) -> "Dissent":
        """Return the record after a round with these cosines. `trust` is what the earlier steps left."""
        witnesses = trust * self.trust * voters.votes
        support = cosines @ witnesses / (witnesses.sum() - witnesses + _NEGLIGIBLE)
        support = np.where(self.support != 0, (support + self.support) / 2, support)
        consensus, clarity = _consensus(support, voices, voters)
        agreement = np.clip(support / (consensus + _NEGLIGIBLE), -1, 1)
        old_strikes = _DECAY * self._unpardoned(cosines, past_cosines, witnesses, voters) * self.strikes
        strikes = old_strikes - _STRIKES_A_ROUND * self._round_weight(clarity) * agreement
        strikes = np.clip(strikes, -_MOST_CREDIT, _MOST_STRIKES)
        return Dissent(support, strikes, max(_DECAY * self.best_clarity, clarity))

    def _round_weight(self, clarity: float) -> float:
        """Return how much a round counts: nothing at the threshold of clarity, and fully at 1.5 times it."""
        threshold = min(max(_CLEAR_SHARE * self.best_clarity, _LEAST_CLEAR), _MOST_CLEAR)
        return min(max(2 * clarity / threshold - 2, 0), 1)

    def _unpardoned(self, cosines: Array, past_cosines: Array, witnesses: Array, voters: Electorate) -> Array:
        """Return the share of its strikes that each client keeps.

        With no consensus left to agree with, a client can still show that it has changed its ways: its
        cosines then correlate with its past ones by over a half less than the median client's do.
        """
        squared_norms = (cosines * cosines) @ witnesses * ((past_cosines * past_cosines) @ witnesses)
        constancy = (cosines * past_cosines) @ witnesses / np.sqrt(squared_norms + TINY)
        share = np.clip(2 + 2 * (constancy - voters.median(constancy)), _LEAST_KEPT, 1)
        return np.where(self.strikes > 0, share, 1)


def _consensus(support: Array, voices: Array, voters: Electorate) -> tuple[float, float]:
    """Return the usual support, and its clarity: how large it is beside its scatter.

    Both are judged on the better-supported clients, whom dissenters cannot drag down.
    """
    judges = voices * voters.votes
    consensus = max(float(quantile(support, judges, _CONSENSUS_QUANTILE)), 0)
    weight_above = (1 - _CONSENSUS_QUANTILE) * judges.sum()
    scatter = np.sqrt(judges @ np.maximum(support - consensus, 0) ** 2 / weight_above)
    chance_scatter = _CHANCE_SCATTER * voters.slack**_CHANCE_SLACK_EXPONENT / voters.total
    return consensus, consensus / (scatter + chance_scatter)


def opposition(mean_cosines: Array, trust: Array, voters: Electorate) -> Array:
    """Return trust that is low for a client whose strongest ties are negative. It needs no consensus.

    Honest clients with like data agree strongly, and those with unlike data disagree mildly.
    Cubing keeps the strong ties only.
    """
    ties = mean_cosines * mean_cosines * mean_cosines
    factors = np.ones(len(trust))
    for _ in range(_OPPOSITION_STEPS):
        witnesses = trust * voters.votes * factors
        balance = ties @ witnesses / (abs(ties) @ witnesses + _WEAK_TIES * voters.slack**2)
        factors = np.clip(
            1 + _OPPOSITION_SLOPE * (balance + _TOLERATED_OPPOSITION), _LEAST_OPPOSITION_TRUST, 1
        )
    return factors
