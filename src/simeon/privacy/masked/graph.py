"""Who masks with whom: everyone in a small cohort, and neighbours on a shuffled ring in a large one."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simeon.extras import require
from simeon.privacy.identity import Stream, derive
from simeon.privacy.settings import Privacy

_MOST_DENSE_SITES = 100  # up to which everyone is everyone's neighbour
_LEAK_CHANCE = 2.0**-64  # the most chance that colluders fall so as to break a round
_LOSS_CHANCE = 2.0**-20  # the same for drop-outs
_DROP_OUT_SHARE = 0.2  # of a large cohort, that may drop out
_LEAST_REACH = 8
_REACH_STEP = 4


class _RingBounds(NamedTuple):
    reach: int
    needed: int
    threshold: int


@lru_cache(maxsize=64)
def _ring_bounds(size: int, colluders: int) -> _RingBounds | None:
    """Return the least reach to each side that is safe, with its bounds; or None if no ring is.

    Of any `reach` sites in a row, fewer than `needed` collude and at least that many survive.
    The same holds of a site's neighbours and the threshold.
    """
    tail = require("scipy.stats", "privacy").hypergeom.sf
    drop_outs = int(_DROP_OUT_SHARE * size)

    def most_in_a_window(marked: int, width: int, chance: float) -> int:
        """Return how many of the marked sites can be in any of the ring's windows of that width."""
        chances_of_more = size * tail(np.arange(width + 1), size, marked, width)
        return int((chances_of_more <= chance).argmax())

    for reach in range(_LEAST_REACH, (size - 1) // 2, _REACH_STEP):
        neighbours = 2 * reach
        needed = most_in_a_window(colluders, reach, _LEAK_CHANCE / 2) + 1
        threshold = max(most_in_a_window(colluders, neighbours, _LEAK_CHANCE / 2) + 1, 2)
        survivors_in_reach = reach - most_in_a_window(drop_outs, reach, _LOSS_CHANCE / 2)
        surviving_neighbours = neighbours - most_in_a_window(drop_outs, neighbours, _LOSS_CHANCE / 2)
        if survivors_in_reach >= needed and surviving_neighbours >= threshold:
            return _RingBounds(reach, needed, threshold)
    return None


@dataclass(frozen=True)
class Graph:
    """One round's neighbours and thresholds. Sites are numbered by their index in the cohort."""

    size: int
    quorum: int
    """How many must survive, and sign the one list of survivors."""
    threshold: int
    """How many shares give a secret back."""
    ring: tuple[int, ...] = ()
    """The sites in their order on the ring. It is empty if all are neighbours."""
    reach: int = 0
    """How many neighbours a site has to each side."""
    needed: int = 0
    """How many must survive of any `reach` sites in a row."""

    @classmethod
    def of(cls, privacy: Privacy, size: int, context: bytes) -> "Graph":
        """Return the graph of a cohort of that size. Every party derives the same from the context."""
        quorum = privacy.quorum(size)
        bounds = _ring_bounds(size, privacy.colluding(size)) if size > _MOST_DENSE_SITES else None
        if bounds is None:
            return cls(size, quorum, threshold=quorum)
        sort_keys = Stream(derive(context, "ring")).fill(np.empty(size, "<u8"))
        ring = tuple(sort_keys.argsort(kind="stable").tolist())
        return cls(size, quorum, bounds.threshold, ring, bounds.reach, bounds.needed)

    def neighbourhood(self, site: int, among: Collection[int]) -> list[int]:
        """Return the site and its neighbours in ascending order, as far as they are among those."""
        if not self.ring:
            return sorted(among)
        position = self.ring.index(site)
        nearby = (self.ring[(position + step) % self.size] for step in range(-self.reach, self.reach + 1))
        return sorted(other for other in nearby if other in among)

    def is_safe(self, survivors: Collection[int]) -> bool:
        """Return whether the honest survivors are surely enough, and all tied together by masks."""
        if len(survivors) < self.quorum:
            return False
        if not self.ring:
            return True
        # Twice round the ring, so that windows may span its ends.
        running_count = np.isin(self.ring * 2, list(survivors)).cumsum()
        survivors_by_window = running_count[self.reach :] - running_count[: -self.reach]
        return bool(survivors_by_window.min() >= self.needed)
