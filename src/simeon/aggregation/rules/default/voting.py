"""Who has a vote, who is within the majority's reach, and the floor under the majority's weight.

The rule's guarantees come from `reach` and `keep_majority` alone, whatever the other steps do.
"""

from dataclasses import dataclass

import numpy as np

from simeon.aggregation.rules.gram import TINY
from simeon.types import Array

_FULL_TENURE = 30  # accepted rounds, past which age counts no more
_WELCOME = 4  # rounds over which a newcomer's weight grows
_REACH = 2  # squared, in units of the typical majority radius


def quantile(values: Array, weights: Array, level: float = 0.5, hollow: bool = False) -> Array:
    """The weighted mean of the tenth of the values around that quantile, along the last axis.

    Unlike a single order statistic it is continuous in the weights, so no tie can tip it.
    `hollow` leaves out a matrix's diagonal.
    """
    order = values.argsort(-1)
    weights = weights[order]
    if hollow:
        weights[order == np.arange(len(order))[:, None]] = 0
    below = weights.cumsum(-1)
    inside = np.minimum(np.maximum(below * (10 / (below[..., -1:] + TINY)) - (10 * level - 0.5), 0), 1)
    inside[..., 1:] -= inside[..., :-1].copy()
    found: Array = np.vecdot(inside, np.sort(values, -1))
    return found


@dataclass(frozen=True)
class Electorate:
    """Each client's vote, from 0 to 1, in all that the rule decides by majority."""

    votes: Array
    total: float
    seats: float
    """How many votes a round usually has."""
    slack: float
    """How much wider every tolerance is, because a few clients say little about what is normal."""

    @classmethod
    def seated(cls, age: Array, seats: float) -> "Electorate":
        """Votes come with age. The young share out the seats that the old leave empty.

        So a crowd that joins cannot outvote those already there, and yet a few who are always
        present cannot outvote the strangers in a cohort of the usual size.
        """
        senior = np.sort(age)[-min(len(age), int(seats / 2) + 1)]
        votes = np.minimum(age / min(senior, _FULL_TENURE), 1) ** 2 if senior else np.ones(len(age))
        earned = votes.sum()
        votes += (1 - votes) * min(max(seats - earned, 0) / (len(age) - earned + TINY), 1)
        total = float(votes.sum())
        slack = min(1 + (5 / max(total - 2, 1)) ** 2, 4)
        return cls(votes, total, max(total, 0.9 * seats + 0.1 * total), slack)

    def median(self, values: Array) -> Array:
        return quantile(values, self.votes)

    def majority(self, values: Array) -> Array:
        """The least value at or below which more than half the votes lie, along the last axis."""
        short = self.votes[values.argsort(-1)].cumsum(-1) <= self.total * (0.5 + 1e-9)
        found: Array = np.where(short, np.inf, np.sort(values, -1)).min(-1)
        return found


def room(age: Array, voters: Electorate) -> Array:
    """Those who have yet to earn their votes share a fifth of the usual weight, however many they are.

    In a federation's first rounds, when the founders have proved nothing either, there is no such limit.
    """
    waiting = 1 - voters.votes
    share = max(max(voters.total / 5, 2) / (waiting.sum() + TINY), 2.5 / (float(voters.median(age)) + TINY))
    found: Array = 1 - waiting * (1 - min(share, 1))
    return found


def welcome(age: Array, seen: Array, voters: Electorate) -> Array:
    """A newcomer's weight grows over a few rounds, so a new name does not shed a bad record for free."""
    grown = np.minimum((age + 1) / min(float(voters.median(age)) + 1, _WELCOME), 1) ** 2
    return np.where(seen < voters.majority(seen), grown, 1)


def aged(age: Array, conduct: Array, room: Array) -> Array:
    """A round counts towards tenure as far as the client was trusted in it, and for less in a crowd."""
    older: Array = age + np.minimum(1.5 * conduct, 1) ** 2 * np.sqrt(room)
    return older


def reach(distances: Array, voters: Electorate) -> tuple[Array, Array]:
    """Trust by how far a client must go to find a majority; and the distances on a unit scale.

    Past the reach, weight falls as 1/distance, so that going further gains no pull. Then it falls to zero.
    """
    radii = voters.majority(distances)
    typical = voters.majority(radii) + TINY
    excess = np.minimum(radii, 1e6 * typical) / (_REACH * typical)
    near = np.clip((10 - excess) / 8, 0, 1) ** 2 / np.sqrt(np.maximum(excess, 1))
    return near, np.minimum(distances, 1e6 * typical) * (2 / typical)


def keep_majority(trust: Array, near: Array, voters: Electorate) -> Array:
    """If less than half the votes' trust is left, scale all trust up until half is, none past its reach."""
    if trust @ voters.votes >= voters.total / 2:
        return trust
    trust = np.maximum(trust, 1e-9 * near)
    full = np.sort(near[near > 0] / trust[near > 0])  # the scales at which clients stop growing
    scales = np.append(0, full)
    mass = np.minimum(np.outer(scales, trust), near) @ voters.votes
    raised: Array = np.minimum(np.interp(voters.total / 2 * (1 - 1e-12), mass, scales) * trust, near)
    return raised
