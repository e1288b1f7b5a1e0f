"""The parts of a model that are not averaged like weights: counters, masks and variances."""

import math
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from simeon.arrays.tensors import is_torch, placed
from simeon.types import Array

_CHUNK = 1 << 16  # values across all clients, so that a large mask is never stacked whole


def is_variance(name: Hashable) -> bool:
    """Whether this is a normalisation layer's running variance, as PyTorch or Keras names it."""
    return isinstance(name, str) and name.endswith(("running_var", "moving_variance"))


def is_statistic(name: Hashable) -> bool:
    """Whether it is such a layer's running mean or variance: measured, not learnt."""
    return is_variance(name) or (isinstance(name, str) and name.endswith(("running_mean", "moving_mean")))


def library(tensor: Any) -> Any:
    """NumPy, or torch for a tensor that is aggregated on its device."""
    return sys.modules["torch"] if is_torch(tensor) else np


def weighted_median(arrays: Sequence[Array], weights: Array, distances: Array | None = None) -> Array:
    """The lower weighted median of each element, so always a value that some client sent.

    Each integer array's L1 distance from it is added to `distances`, if given.
    """
    xp, size = library(arrays[0]), math.prod(arrays[0].shape)
    out: Array = xp.empty_like(arrays[0])
    flat, step = out.reshape(-1), max(1, _CHUNK // len(arrays))
    for start in range(0, size, step):
        parts = arrays if size <= step else [a.reshape(-1)[start : start + step] for a in arrays]
        values = (np.array if xp is np else xp.stack)(parts).reshape(len(arrays), -1)
        if (values == values[0]).all():
            flat[start : start + step] = values[0]
            continue
        order, columns = (values * 1).argsort(0), xp.arange(values.shape[1], device=out.device)
        below = xp.asarray(weights / (weights.sum() or 1), device=out.device)[order].cumsum(0)
        middle = (below < 0.5 - 1e-12).sum(0) % len(arrays)
        median = values[order[middle, columns], columns]
        flat[start : start + step] = median
        if distances is not None:
            gaps = abs(xp.asarray(values, dtype=xp.float64) - xp.asarray(median, dtype=xp.float64))
            # Integers too large for a float to tell apart still differ by one.
            distances += placed(xp.where(values == median, 0, gaps.clip(1)).sum(1), None)
    return out


def mend_variance(variance: Array, fallback: Array) -> None:
    """Replace negative entries, in place: their square root would turn every output into NaN."""
    variance[...] = library(variance).where(variance < 0, fallback * (fallback > 0), variance)
