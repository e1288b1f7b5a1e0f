"""Move a block of columns between the callers' tensors and a working buffer.

A row is a model's float tensors laid end to end, but they are never copied that way. A *table*
is `(addresses, codes, offsets)`: for each row and tensor its address and storage format, and the
column at which each tensor starts.
"""

from typing import Any

import numpy as np

from simeon.arrays.kernels.simd import (
    VECTOR_BYTES,
    ahead,
    helper,
    lanes,
    lanes_over,
    load,
    minus,
    multiply_add,
    narrow,
    pointer,
    prefetch,
    reinterpret,
    splat,
    store,
)
from simeon.limits import MAX_MAGNITUDE

# A format's code, rounded down to an even number, is its size in bytes.
ZERO, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = 0, 2, 3, 4, 8


@helper
def _from_bfloat16(bits: Any) -> Any:
    return reinterpret(np.uint32(bits << 16), np.float32)


@helper
def _to_bfloat16(value: Any) -> Any:
    bits = reinterpret(np.float32(value), np.int32)
    return np.uint16(np.int32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)  # ties go to even


# float16 by integer arithmetic: LLVM's own type needs a run-time library where the CPU lacks it.
@helper
def _from_float16(bits: Any) -> Any:
    size = np.uint32(bits & 0x7FFF)
    value = reinterpret(np.uint32((size << 13) + (112 << 23)), np.float32)
    value = np.float32(np.int32(size)) * np.float32(2.0**-24) if size < 0x400 else value
    value = np.float32(np.inf) if size >= 0x7C00 else value
    return -value if bits & 0x8000 else value


@helper
def _to_float16(value: Any) -> Any:
    size = min(abs(np.float32(value)), np.float32(65504))
    bits = reinterpret(size, np.int32)
    normal = np.int32(bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    subnormal = reinterpret(size + np.float32(0.5), np.int32) & 0x7FF  # the addition rounds
    sign = reinterpret(np.float32(value), np.int32) >> 16 & 0x8000
    return np.uint16(sign | (subnormal if size < np.float32(2.0**-14) else normal))


@helper
def tensor_at(table: Any, column: int) -> int:
    offsets = table[2]
    low, high = 0, len(offsets) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if offsets[middle] <= column else (low, middle)
    return low


@helper
def address(table: Any, row: int, tensor: int, column: int) -> Any:
    addresses, codes, offsets = table
    return addresses[row, tensor] + (codes[row, tensor] & 0xE) * (column - offsets[tensor])


@helper
def _decode(at: int, code: int, count: int, spare: Any) -> Any:
    """The values in the working precision: where they lie if they have it, or else in `spare`."""
    if code * lanes(spare) == VECTOR_BYTES:
        return pointer(at, spare)
    if code == FLOAT16:
        for k in range(count):
            spare[k] = _from_float16(pointer(at, np.uint16)[k])
    elif code == BFLOAT16:
        for k in range(count):
            spare[k] = _from_bfloat16(pointer(at, np.uint16)[k])
    elif code == FLOAT32:
        for k in range(count):
            spare[k] = pointer(at, np.float32)[k]
    elif code == FLOAT64:
        for k in range(count):
            spare[k] = pointer(at, np.float64)[k]
    else:
        for k in range(count):
            spare[k] = 0
    return spare


@helper
def read(
    table: Any, row: int, following: Any, span: Any, centre: Any, weight: Any, out: Any, spare: Any
) -> bool:
    """Set `out` to row − centre or, given a weight, add that multiple of it to `out`.

    `span` is (first tensor, first column, end column). What is `following`, a row and a number of columns
    further on, is fetched into cache meanwhile. Returns whether every value was finite and within the
    limit: screening rides on a pass that is made anyway.
    """
    tensor, start, stop = span
    column, faults, limit = start, 0, narrow(MAX_MAGNITUDE, out)
    while column < stop:
        count = min(stop, table[2][tensor + 1]) - column
        source = _decode(address(table, row, tensor, column), table[1][row, tensor], count, spare)
        upcoming = pointer(address(table, following[0], tensor, column + following[1]), out)
        middle, to = ahead(centre, column - start), ahead(out, column - start)
        whole = count - count % lanes(out)
        for k in range(0, whole, lanes(out)):
            prefetch(upcoming, k)
            vector = load(source, k)
            faults |= lanes_over(vector, splat(limit))
            vector = minus(vector, load(middle, k))
            store(to, k, multiply_add(splat(weight), vector, load(to, k)) if weight else vector)
        for k in range(whole, count):
            faults |= not abs(source[k]) <= limit
            to[k] = to[k] + weight * (source[k] - middle[k]) if weight else source[k] - middle[k]
        column += count
        tensor += 1
    return faults == 0


@helper
def write(table: Any, span: Any, values: Any) -> None:
    """Round `values` into the table's only row."""
    tensor, start, stop = span
    column = start
    while column < stop:
        count = min(stop, table[2][tensor + 1]) - column
        at, code = address(table, 0, tensor, column), table[1][0, tensor]
        source = ahead(values, column - start)
        if code == FLOAT16:
            for k in range(count):
                pointer(at, np.uint16)[k] = _to_float16(source[k])
        elif code == BFLOAT16:
            for k in range(count):
                pointer(at, np.uint16)[k] = _to_bfloat16(source[k])
        elif code == FLOAT32:
            for k in range(count):
                pointer(at, np.float32)[k] = source[k]
        else:
            for k in range(count):
                pointer(at, np.float64)[k] = source[k]
        column += count
        tensor += 1
