"""Sorting networks: fixed lists of compare-and-swap steps, so whole vectors of columns sort at once."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


@lru_cache(maxsize=64)
def selection_network(count: int, keep: int) -> NDArray[np.int32]:
    """Pairs (low, high) to order, after which the middle `keep` of `count` values are in place.

    This is Batcher's odd-even merge sort, less the steps that cannot reach the middle. It runs
    depth first, so that the rows in hand stay in cache when there are many.
    """
    pairs: list[tuple[int, int]] = []

    def merge(left: list[int], right: list[int]) -> None:
        if len(left) == len(right) == 1:
            pairs.append((left[0], right[0]))
        else:
            merge(left[::2], right[::2])
            merge(left[1::2], right[1::2])
            wires = left + right
            pairs.extend(zip(wires[1:-1:2], wires[2::2], strict=True))

    def sort(wires: list[int]) -> None:
        if len(wires) > 1 and wires[0] < count:
            half = len(wires) // 2
            sort(wires[:half])
            sort(wires[half:])
            if wires[half] < count:
                merge(wires[:half], wires[half:])

    sort(list(range(1 << (count - 1).bit_length())))
    needed = set(range((count - keep) // 2, (count + keep) // 2))
    kept = []
    for low, high in reversed(pairs):
        # Wires past `count` stand for +∞, which never moves.
        if high < count and (low in needed or high in needed):
            needed.update((low, high))
            kept.append((low, high))
    return np.array(kept[::-1], np.int32).reshape(-1, 2)
