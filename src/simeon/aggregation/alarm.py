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


def watch(
    layout: Layout, aggregate: list[Array], base: list[Array] | None, memory: Memory
) -> tuple[str | None, Memory]:
    """Compare the aggregated update with the last one that raised no alarm."""
    models = [model[: layout.floats] for model in ([aggregate] if base is None else [aggregate, base])]
    try:
        length = np.sqrt(layout.rows(models).gram(np.array([0]), centre=1)[0, 0])
    except UnsoundRowsError:
        raise ModelError(f"the rule's result is unusable: {layout.fault(aggregate)}") from None
    stride = layout.dimension // _SAMPLE | 1
    xp = library(aggregate[0])
    sample, *start = (
        as_array(None, xp.concat([xp.asarray(t.reshape(-1)[::stride], dtype=xp.float64) for t in model]))
        for model in models
    )
    sample = (sample - sum(start)) * np.sqrt(layout.dimension / len(sample))
    now = np.append(sample, length)

    last = memory.overall.get("last_step")
    if last is None or last.shape != now.shape:
        return None, memory.noting(last_step=now, usual_change=np.zeros(2))
    usual, rounds = memory.overall["usual_change"]
    change = max(np.linalg.norm(sample - last[:-1]), abs(length - last[-1]))
    usual = max(usual, 0.01 * change)  # after identical rounds, it must be able to grow
    if rounds >= _WARM_UP and change > _SHARP * usual:
        alarm = f"the aggregate changed over {_SHARP} times as much as usual; most clients may be colluding"
        return alarm, memory.noting(usual_change=np.array([1.25 * usual, rounds]))
    usual += (change - usual) / min(rounds + 1, 8)
    return None, memory.noting(last_step=now, usual_change=np.array([usual, rounds + 1]))
