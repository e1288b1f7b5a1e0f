"""The parts of a model that are not averaged like weights: counters, masks and variances."""

from collections.abc import Hashable, Sequence

import numpy as np

from simeon.types import Array

_CHUNK = 1 << 16  # values across all clients, so that a large mask is never stacked whole


def is_variance(name: Hashable) -> bool:
    """Whether this is a normalisation layer's running variance, as PyTorch or Keras names it."""
    return isinstance(name, str) and name.endswith(("running_var", "moving_variance"))


def is_statistic(name: Hashable) -> bool:
    """Whether it is such a layer's running mean or variance: measured, not learnt."""
    return is_variance(name) or (isinstance(name, str) and name.endswith(("running_mean", "moving_mean")))


def weighted_median(arrays: Sequence[Array], weights: Array) -> Array:
    """The lower weighted median of each element, so always a value that some client sent."""
    out = np.empty_like(arrays[0])
    flat, step = out.reshape(-1), max(1, _CHUNK // len(arrays))
    for start in range(0, out.size, step):
        values = np.array(
            arrays if out.size <= step else [a.reshape(-1)[start : start + step] for a in arrays]
        )
        values = values.reshape(len(arrays), -1)
        if (values == values[0]).all():
            flat[start : start + step] = values[0]
            continue
        order, columns = values.argsort(0), np.arange(values.shape[1])
        middle = (weights[order].cumsum(0) >= weights.sum() * (0.5 - 1e-12)).argmax(0)
        flat[start : start + step] = values[order[middle, columns], columns]
    return out


def mend_variance(variance: Array, fallback: Array) -> None:
    """Replace negative entries, in place: their square root would turn every output into NaN."""
    negative = variance < 0
    variance[negative] = np.maximum(fallback[negative], 0)
