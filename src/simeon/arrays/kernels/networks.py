"""Sorting networks: fixed lists of compare-and-swap steps, so whole vectors of columns sort at once.

A *wire* is a position in the list that is being sorted.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


@lru_cache(maxsize=64)
def selection_network(count: int, keep: int) -> NDArray[np.int32]:
    """Return the pairs (low, high) to order, after which the middle `keep` of `count` values are in place.

    This is Batcher's odd-even merge sort, less the steps that cannot reach the middle. It runs
    depth first, so that the rows in hand stay in cache when there are many.
    """
    wire_count = 1 << (count - 1).bit_length()  # the next power of two
    all_steps = list(_sort_steps(list(range(wire_count)), count))
    needed_wires = set(range((count - keep) // 2, (count + keep) // 2))
    needed_steps = []
    for low, high in reversed(all_steps):
        # Wires past `count` stand for +∞, which never moves.
        if high < count and (low in needed_wires or high in needed_wires):
            needed_wires.update((low, high))
            needed_steps.append((low, high))
    return np.array(needed_steps[::-1], np.int32).reshape(-1, 2)


def _sort_steps(wires: list[int], count: int) -> Iterator[tuple[int, int]]:
    """Yield the steps that sort these wires, of which only those below `count` hold values."""
    if len(wires) > 1 and wires[0] < count:
        half = len(wires) // 2
        yield from _sort_steps(wires[:half], count)
        yield from _sort_steps(wires[half:], count)
        if wires[half] < count:
            yield from _merge_steps(wires[:half], wires[half:])


def _merge_steps(left: list[int], right: list[int]) -> list[tuple[int, int]]:
    """Return the steps that merge two sorted runs of wires."""
    if len(left) == len(right) == 1:
        return [(left[0], right[0])]
    steps = _merge_steps(left[::2], right[::2])
    steps += _merge_steps(left[1::2], right[1::2])
    wires = left + right
    steps += zip(wires[1:-1:2], wires[2::2], strict=True)
    return steps
