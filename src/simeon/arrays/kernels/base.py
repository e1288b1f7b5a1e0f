"""What a back end does: three passes over equally long rows of floats."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from simeon.types import Array


class UnsoundRowsError(Exception):
    """A pass met a value that is NaN, infinite or past the limit, in these rows."""

    def __init__(self, rows: list[int]) -> None:
        self.rows = rows


class Rows(ABC):
    """Each row is a list of C-contiguous float tensors. Row `zero` is all zeros.

    Every pass subtracts a `centre` row as it reads, so whole models that differ in their last few
    digits lose nothing to float32 arithmetic. It also checks each value that it reads.
    """

    def __init__(self, rows: Sequence[Sequence[Array]], precision: np.dtype[Any]) -> None:
        self._rows = rows
        self._offsets = np.array([0, *accumulate(math.prod(tensor.shape) for tensor in rows[0])])
        self.precision = precision
        self.width = int(self._offsets[-1])
        self.zero = len(rows)

    @abstractmethod
    def gram(self, rows: Array, centre: int, columns: range | None = None) -> Array:
        """The float64 inner products of `rows`, each less the centre."""

    @abstractmethod
    def weighted_sum(self, rows: Array, centre: int, weights: Array, out: Sequence[Array]) -> None:
        """Write centre + Σ weight·(row − centre) into the tensors `out`."""

    @abstractmethod
    def order_statistic(
        self, rows: Array, centre: int, mixing: Array | None, keep: int, nearest: bool, out: Sequence[Array]
    ) -> None:
        """Write the mean of `keep` of each column's values: the middle ones, or those `nearest` the median.

        The columns are those of `rows`, or of centre + mixing @ (rows − centre).
        """
