"""The parts of a model that are not averaged like weights: counters, masks and variances."""

import math
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from simeon.arrays.tensors import is_torch, placed
from simeon.types import Array

_CHUNK_VALUES = 1 << 16  # across all clients, so that a large mask is never stacked whole
_HALF = 0.5 - 1e-12  # of the weight, less what rounding may take from a sum


def is_variance(name: Hashable) -> bool:
    """Return whether this names a normalisation layer's running variance, in PyTorch or Keras."""
    return isinstance(name, str) and name.endswith(("running_var", "moving_variance"))


def is_statistic(name: Hashable) -> bool:
    """Return whether this names such a layer's running mean or variance, which are measured, not learnt."""
    is_mean = isinstance(name, str) and name.endswith(("running_mean", "moving_mean"))
    return is_mean or is_variance(name)


def library(tensor: Any) -> Any:
    """Return the module that computes with this tensor: torch for one of torch's, or else NumPy."""
    return sys.modules["torch"] if is_torch(tensor) else np


def weighted_median(arrays: Sequence[Array], weights: Array, distances: Array | None = None) -> Array:
    """Return the lower weighted median of each element, which is always a value that some client sent.

    If `distances` is given, each integer array's L1 distance from the median is added to it.
    """
    xp = library(arrays[0])
    stack = np.array if xp is np else xp.stack  # np.stack is slower
    size = math.prod(arrays[0].shape)
    result: Array = xp.empty_like(arrays[0])
    flat_result = result.reshape(-1)
    step = max(1, _CHUNK_VALUES // len(arrays))
    for start in range(0, size, step):
        chunk = slice(start, start + step)
        parts = arrays if size <= step else [array.reshape(-1)[chunk] for array in arrays]
        values = stack(parts).reshape(len(arrays), -1)
        if (values == values[0]).all():
            flat_result[chunk] = values[0]
            continue
        median = _column_medians(values, weights)
        flat_result[chunk] = median
        if distances is not None:
            distances += _integer_distances(values, median)
    return result


def _column_medians(values: Array, weights: Array) -> Array:
    """Return the lower median of each column of a matrix, whose rows have these weights."""
    xp = library(values)
    order = (values * 1).argsort(0)  # the product turns booleans into numbers
    shares = xp.asarray(weights / (weights.sum() or 1), device=values.device)
    cumulative_shares = shares[order].cumsum(0)
    ranks = (cumulative_shares < _HALF).sum(0) % len(values)  # with no weight at all, the lowest
    columns = xp.arange(values.shape[1], device=values.device)
    medians: Array = values[order[ranks, columns], columns]
    return medians


def _integer_distances(rows: Array, target: Array) -> Array:
    """Return the L1 distance of each row of integers from the target, as a NumPy array."""
    xp = library(rows)
    gaps = abs(xp.asarray(rows, dtype=xp.float64) - xp.asarray(target, dtype=xp.float64))
    # Integers too large for a float to tell apart still differ by one.
    gaps = xp.where(rows == target, 0, gaps.clip(1))
    distances: Array = placed(gaps.sum(1), None)
    return distances


def mend_variance(variance: Array, fallback: Array) -> None:
    """Replace a variance's negative values, in place, by the fallback's, or by zero if those are negative.

    Their square root would turn every output into NaN.
    """
    replacement = fallback * (fallback > 0)
    variance[...] = library(variance).where(variance < 0, replacement, variance)
