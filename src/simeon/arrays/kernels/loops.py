"""The compiled loops. Each takes a range of columns, a block at a time, so blocks stay in cache.

`work` is a zeroed scratch matrix in the working precision. Its first row stays zero, its second
holds the centre row's block, which is subtracted from the others as they are read, and its third
is spare.
`faulty[row]` is set for a row that fails screening.
"""

from typing import Any

from simeon.arrays.kernels.blocks import address, read, tensor_at, write
from simeon.arrays.kernels.simd import (
    ahead,
    helper,
    kernel,
    lanes,
    load,
    multiply_add,
    narrow,
    ordered,
    pointer,
    prefetch,
    splat,
    start_of,
    store,
    total,
)

STRIP = 64  # blocks are whole strips: four vectors of the widest kind
PAD = 16  # spare columns, so that rows do not compete for one cache set
RESERVED = 3  # rows of `work` ahead of the data


@kernel
def _fetch(table: Any, rows: Any, weights: Any, centre: int, span: Any, work: Any, faulty: Any) -> None:
    """Read a block of `rows`, less the centre: one under another, or as one weighted sum."""
    zero, stride = start_of(work), work.shape[1]
    middle, data = ahead(zero, stride), ahead(zero, RESERVED * stride)
    for i in range(-1, len(rows)):
        if i < 0:
            row, less, weight, to = centre, zero, narrow(0, zero), middle
        elif len(weights):
            row, less, weight, to = rows[i], middle, weights[i], data
        else:
            row, less, weight, to = rows[i], middle, narrow(0, zero), ahead(data, i * stride)
        following = (rows[i + 1], 0) if i + 1 < len(rows) else (centre, stride - PAD)
        if not read(table, row, following, span, less, weight, to, ahead(middle, stride)):
            faulty[row] = True


@kernel
def _deliver(out: Any, span: Any, work: Any, row: int) -> None:
    """Add the centre back to a row of `work`, and write it out."""
    middle = ahead(start_of(work), work.shape[1])
    values = ahead(start_of(work), row * work.shape[1])
    for k in range(span[2] - span[1]):
        values[k] += middle[k]
    write(out, span, values)


@helper
def _four(base: Any, index: int, step: int) -> Any:
    at = ahead(base, index)
    return load(at, 0), load(at, step), load(at, 2 * step), load(at, 3 * step)


@helper
def _store_four(base: Any, index: int, step: int, vectors: Any) -> None:
    at = ahead(base, index)
    store(at, 0, vectors[0])
    store(at, step, vectors[1])
    store(at, 2 * step, vectors[2])
    store(at, 3 * step, vectors[3])


@helper
def _add_products(a: Any, b: Any, sums: Any) -> Any:
    return (
        multiply_add(a, b[0], sums[0]),
        multiply_add(a, b[1], sums[1]),
        multiply_add(a, b[2], sums[2]),
        multiply_add(a, b[3], sums[3]),
    )


@helper
def _zeros(like: Any) -> Any:
    zero = splat(narrow(0, like))
    return zero, zero, zero, zero


@helper
def _add_totals(out: Any, sums: Any, first: int) -> None:
    if first < 1:
        out[0] += total(sums[0])
    if first < 2:
        out[1] += total(sums[1])
    if first < 3:
        out[2] += total(sums[2])
    out[3] += total(sums[3])


@helper
def _tile(
    left: Any, right: Any, stride: int, width: int, upcoming: Any, out: Any, side: int, slope: int
) -> None:
    """Add 4×4 products to `out`. With a slope of 1, those under the diagonal are compiled away."""
    s0 = s1 = s2 = s3 = _zeros(left)
    for k in range(0, width, lanes(left)):
        prefetch(upcoming, k)
        a, b = _four(left, k, stride), _four(right, k, stride)
        s0, s1 = _add_products(a[0], b, s0), _add_products(a[1], b, s1)
        s2, s3 = _add_products(a[2], b, s2), _add_products(a[3], b, s3)
    _add_totals(out, s0, 0)
    _add_totals(ahead(out, side), s1, slope)
    _add_totals(ahead(out, 2 * side), s2, 2 * slope)
    _add_totals(ahead(out, 3 * side), s3, 3 * slope)


@kernel
def gram(start: int, stop: int, work: Any, table: Any, faulty: Any, rows: Any, centre: int, out: Any) -> None:
    """Add the rows' products to the upper triangle of `out`, whose side is a multiple of four."""
    stride, side = work.shape[1], len(out)
    data = ahead(start_of(work), RESERVED * stride)
    for first in range(start, stop, stride - PAD):
        width = min(stride - PAD, stop - first)
        span = (tensor_at(table, first), first, first + width)
        _fetch(table, rows, work[0, :0], centre, span, work, faulty)
        for i in range(side):
            for k in range(width, width + -width % lanes(data)):
                data[i * stride + k] = 0
        # Each tile fetches a row of the next block, so that memory and arithmetic overlap.
        tensor, done, tiles = tensor_at(table, span[2]), 0, side * (side + 4) // 32
        for i in range(0, side, 4):
            for j in range(i, side, 4):
                row, done = rows[done * len(rows) // tiles], done + 1
                upcoming = pointer(address(table, row, tensor, span[2]), data)
                left, right = ahead(data, i * stride), ahead(data, j * stride)
                tile = ahead(start_of(out), i * side + j)
                if i == j:
                    _tile(left, left, stride, width, upcoming, tile, side, 1)
                else:
                    _tile(left, right, stride, width, upcoming, tile, side, 0)


@kernel
def weighted_sum(
    start: int, stop: int, work: Any, table: Any, faulty: Any, rows: Any, centre: int, weights: Any, out: Any
) -> None:
    """Write centre + Σ weight·(row − centre). No weight may be zero."""
    stride = work.shape[1]
    sums = ahead(start_of(work), RESERVED * stride)
    for first in range(start, stop, stride - PAD):
        span = (tensor_at(table, first), first, min(first + stride - PAD, stop))
        for k in range(stride):
            sums[k] = 0
        _fetch(table, rows, weights, centre, span, work, faulty)
        _deliver(out, span, work, RESERVED)


@helper
def _mix(mixing: Any, source: Any, stride: int, to: Any) -> None:
    """Four vectors of each row of `mixing @ source`, four rows at a time."""
    step = lanes(source)
    for i in range(0, len(mixing), 4):
        s0 = s1 = s2 = s3 = _zeros(source)
        for j in range(mixing.shape[1]):
            x = _four(source, j * stride, step)
            s0 = _add_products(splat(mixing[i, j]), x, s0)
            s1 = _add_products(splat(mixing[i + 1, j]), x, s1)
            s2 = _add_products(splat(mixing[i + 2, j]), x, s2)
            s3 = _add_products(splat(mixing[i + 3, j]), x, s3)
        _store_four(to, i * stride, step, s0)
        _store_four(to, (i + 1) * stride, step, s1)
        _store_four(to, (i + 2) * stride, step, s2)
        _store_four(to, (i + 3) * stride, step, s3)


@helper
def _sort(network: Any, data: Any, stride: int) -> None:
    """Sort four vectors' worth of columns."""
    step = lanes(data)
    for c in range(len(network)):
        i, j = network[c, 0] * stride, network[c, 1] * stride
        a, b = _four(data, i, step), _four(data, j, step)
        p, q = ordered(a[0], b[0]), ordered(a[1], b[1])
        r, s = ordered(a[2], b[2]), ordered(a[3], b[3])
        _store_four(data, i, step, (p[0], q[0], r[0], s[0]))
        _store_four(data, j, step, (p[1], q[1], r[1], s[1]))


@helper
def _average(ranked: Any, stride: int, width: int, window: Any, median: Any, best: Any, out: Any) -> None:
    """Average `keep` of each column's `count` sorted values: the middle ones, or those nearest the median."""
    count, keep, nearest = window
    low, high = ahead(ranked, (count - 1) // 2 * stride), ahead(ranked, count // 2 * stride)
    for k in range(width):
        median[k] = (low[k] + high[k]) * narrow(0.5, out)
        out[k] = 0
    for i in range(keep):
        chosen = ahead(ranked, (i if nearest else (count - keep) // 2 + i) * stride)
        # The nearest are consecutive, so they hold exactly one of the ranks i, i + keep, …
        for j in range(i + keep, count if nearest else 0, keep):
            rival = ahead(ranked, j * stride)
            for k in range(width):
                x, y = chosen[k], rival[k]
                best[k] = y if abs(y - median[k]) < abs(x - median[k]) else x
            chosen = best
        for k in range(width):
            out[k] += chosen[k] - median[k]
    for k in range(width):
        out[k] = median[k] + out[k] / narrow(keep, out)


@kernel
def order_statistic(
    start: int,
    stop: int,
    work: Any,
    table: Any,
    faulty: Any,
    rows: Any,
    centre: int,
    mixing: Any,
    network: Any,
    window: Any,
    out: Any,
) -> None:
    """Write an average of ranks, per column, of the rows or of `mixing @ rows` if that is not empty.

    After the data, `work` has room for the mixed rows and three more.
    """
    stride, last = work.shape[1], len(work) - 1
    data = ahead(start_of(work), RESERVED * stride)
    ranked = ahead(data, len(rows) * stride if len(mixing) else 0)
    result = ahead(start_of(work), last * stride)
    for first in range(start, stop, stride - PAD):
        width = min(stride - PAD, stop - first)
        span = (tensor_at(table, first), first, first + width)
        _fetch(table, rows, work[0, :0], centre, span, work, faulty)
        for k in range(0, width, 4 * lanes(data)):
            _mix(mixing, ahead(data, k), stride, ahead(ranked, k))
            _sort(network, ahead(ranked, k), stride)
        _average(ranked, stride, width, window, ahead(result, -stride), ahead(result, -2 * stride), result)
        _deliver(out, span, work, last)
