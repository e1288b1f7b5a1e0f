"""Flag a round whose aggregate departs sharply from earlier ones.

No rule can resist a colluding majority, but the jump that it causes can be seen (the paper, section 4.3).
"""

import numpy as np

from simeon.aggregation.rules.memory import Memory
from simeon.arrays.buffers import library
from simeon.arrays.kernels.base import UnsoundRowsError
from simeon.arrays.layout import Layout
from simeon.arrays.tensors import as_array
from simeon.errors import ModelError
from simeon.types import Array

_SAMPLE = 4096  # coordinates remembered, to notice a change of direction
_WARM_UP = 3  # rounds
_SHARP = 4  # times the usual change
_LEAST_USUAL = 0.01  # of this round's change, so that the usual one can grow after identical rounds
_GROWTH_AFTER_ALARM = 1.25  # of the usual change, so that a lasting change ends the alarms in time
_AVERAGED_ROUNDS = 8  # about how many rounds the usual change is a mean of


def watch(
    layout: Layout, aggregate: list[Array], base: list[Array] | None, memory: Memory
) -> tuple[str | None, Memory]:
    """Compare the aggregated update with the last one that raised no alarm.

    Returns the alarm's text, if there is one, and the next memory. Raises a ModelError if the aggregate
    holds unsound values.
    """
    length = _update_length(layout, aggregate, base)
    sample = _update_sample(layout, aggregate, base)
    step = np.append(sample, length)
    last_step = memory.overall.get("last_step")
    if last_step is None or last_step.shape != step.shape:
        return None, memory.noting(last_step=step, usual_change=np.zeros(2))

    usual_change, rounds = memory.overall["usual_change"]
    change = max(np.linalg.norm(sample - last_step[:-1]), abs(length - last_step[-1]))
    usual_change = max(usual_change, _LEAST_USUAL * change)
    if rounds >= _WARM_UP and change > _SHARP * usual_change:
        alarm = f"the aggregate changed over {_SHARP} times as much as usual; most clients may be colluding"
        return alarm, memory.noting(usual_change=np.array([_GROWTH_AFTER_ALARM * usual_change, rounds]))
    usual_change += (change - usual_change) / min(rounds + 1, _AVERAGED_ROUNDS)
    return None, memory.noting(last_step=step, usual_change=np.array([usual_change, rounds + 1]))


def _update_length(layout: Layout, aggregate: list[Array], base: list[Array] | None) -> float:
    models = [aggregate] if base is None else [aggregate, base]
    rows = layout.rows([model[: layout.floats] for model in models])
    try:
        # Row 1 is the base or, without one, zero.
        return float(np.sqrt(rows.gram(np.array([0]), centre=1)[0, 0]))
    except UnsoundRowsError:
        raise ModelError(f"the rule's result is unusable: {layout.fault(aggregate)}") from None


def _update_sample(layout: Layout, aggregate: list[Array], base: list[Array] | None) -> Array:
    """Return evenly spaced coordinates of the update, scaled to about the length of the whole."""
    stride = layout.dimension // _SAMPLE | 1  # odd, so that it does not keep to one column of a matrix
    sample = _strided_values(aggregate[: layout.floats], stride)
    if base is not None:
        sample = sample - _strided_values(base[: layout.floats], stride)
    scaled: Array = sample * np.sqrt(layout.dimension / len(sample))
    return scaled


def _strided_values(tensors: list[Array], stride: int) -> Array:
    xp = library(tensors[0])
    parts = [xp.asarray(tensor.reshape(-1)[::stride], dtype=xp.float64) for tensor in tensors]
    return as_array(None, xp.concat(parts))
