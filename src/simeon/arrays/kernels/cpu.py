"""The CPU back end: models as rows of floats, read where they lie."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from simeon.arrays.kernels import blocks, loops
from simeon.arrays.kernels.base import Rows, UnsoundRowsError
from simeon.arrays.kernels.networks import selection_network
from simeon.arrays.kernels.simd import kernel, pointer
from simeon.arrays.kernels.threads import share
from simeon.types import Array

_CODES = {
    np.dtype(np.float16): blocks.FLOAT16,
    np.dtype(np.float32): blocks.FLOAT32,
    np.dtype(np.float64): blocks.FLOAT64,
}
_VALUES_A_JOB = 1 << 20  # less is not worth waking a thread for
_MAX_JOBS = 64
_BLOCK_BYTES = 400_000  # all the rows of a block, to sit in the second-level cache


@kernel
def _follow(objects: Array, header: int) -> None:
    """Replace each array's id by the address of its data.

    NumPy's C ABI keeps that pointer first after the object header. Asking `.ctypes` for each of a
    deep network's tensors would take as long as the arithmetic.
    """
    for i in range(len(objects)):
        objects[i] = pointer(objects[i] + header, np.intp)[0]


def _table(rows: Sequence[Sequence[Array]], offsets: Array) -> tuple[Array, Array, Array]:
    """Locate every tensor, and add a last row that reads as zeros."""
    tensors = [tensor for row in rows for tensor in row]
    blank = [0] * (len(offsets) - 1)
    addresses = np.array([*map(id, tensors), *blank], np.intp)
    _follow(addresses[: len(tensors)], object.__basicsize__)
    # Screening lets through only one other type.
    codes = np.array([_CODES.get(tensor.dtype, blocks.BFLOAT16) for tensor in tensors] + blank, np.uint8)
    return addresses.reshape(-1, len(blank)), codes.reshape(-1, len(blank)), offsets


def _scratch(height: int, width: int, dtype: np.dtype[Any]) -> Array:
    """Zeros that start on a cache line."""
    size = height * width * dtype.itemsize
    raw = np.zeros(size + 64, np.uint8)
    skip = -raw.ctypes.data % 64
    return raw[skip : skip + size].view(dtype).reshape(height, width)


class CpuRows(Rows):
    """Results do not depend on the number of threads."""

    def __init__(self, rows: Sequence[Sequence[Array]], precision: np.dtype[Any]) -> None:
        super().__init__(rows, precision)
        self._table = _table(rows, self._offsets)  # bare addresses, whose owners `_rows` keeps alive

    def gram(self, rows: Array, centre: int, columns: range | None = None) -> Array:
        columns = columns or range(self.width)
        n, side = len(rows), len(rows) + -len(rows) % 4
        # A job has its own sums, which must stay small beside the input.
        jobs = min(_jobs(n, len(columns)), max(2, len(columns) // (64 * n)))
        parts = np.zeros((jobs, side, side))
        self._run(loops.gram, rows, centre, side, columns, range(jobs), lambda job: (parts[job],))
        upper: Array = (parts.sum(0) if jobs > 1 else parts[0])[:n, :n]
        whole: Array = upper + upper.T
        whole.flat[:: n + 1] = upper.diagonal()
        return whole

    def weighted_sum(self, rows: Array, centre: int, weights: Array, out: Sequence[Array]) -> None:
        weights = weights.astype(self.precision)
        used = (weights != 0) & (rows != centre)
        self._write(loops.weighted_sum, rows[used], centre, 1, (weights[used],), out)

    def order_statistic(
        self, rows: Array, centre: int, mixing: Array | None, keep: int, nearest: bool, out: Sequence[Array]
    ) -> None:
        count = len(rows if mixing is None else mixing)
        padded = np.zeros((0 if mixing is None else count + -count % 4, len(rows)), self.precision)
        if mixing is not None:
            padded[:count] = mixing
        network = selection_network(count, count if nearest else keep)
        settings = padded, network, (count, keep, int(nearest))
        self._write(loops.order_statistic, rows, centre, len(rows) + len(padded) + 3, settings, out)

    def _write(
        self,
        loop: Any,
        rows: Array,
        centre: int,
        height: int,
        settings: tuple[Any, ...],
        out: Sequence[Array],
    ) -> None:
        self._out = out  # after Ctrl-C, another thread may still be writing to it
        extra = (*settings, _table([out], self._offsets))
        # Last job first: the end of the data is still in cache from the Gram pass.
        jobs = range(_jobs(len(rows), self.width))[::-1]
        self._run(loop, rows, centre, height, range(self.width), jobs, lambda _: extra)

    def _run(
        self,
        loop: Any,
        rows: Array,
        centre: int,
        height: int,
        columns: range,
        jobs: range,
        extra: Callable[[int], tuple[Any, ...]],
    ) -> None:
        fits = _BLOCK_BYTES // (height * self.precision.itemsize)
        block = min(max(fits, 512), 2048, len(columns) // 32 + 256) // loops.STRIP * loops.STRIP
        count = -(-len(columns) // block)
        edges = [count * job // len(jobs) * block for job in range(len(jobs) + 1)]
        faulty = np.zeros(self.zero + 1, bool)

        def worker(numbers: Iterator[int]) -> None:
            work = _scratch(loops.RESERVED + height, block + loops.PAD, self.precision)
            for job in map(jobs.__getitem__, numbers):
                part = columns[edges[job] : edges[job + 1]]
                loop(part.start, part.stop, work, self._table, faulty, rows, centre, *extra(job))

        share(worker, len(jobs))
        if unsound := faulty.nonzero()[0].tolist():
            raise UnsoundRowsError(unsound)


def _jobs(height: int, width: int) -> int:
    """How many pieces to cut a pass into. Work grows faster than the height, hence the factor."""
    work = width * height * (1 + height // 32) / _VALUES_A_JOB
    return 1 if work < 1 else min(_MAX_JOBS, 2 * int(work**0.5))
