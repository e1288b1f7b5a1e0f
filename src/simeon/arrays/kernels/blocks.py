"""Move a block of columns between the callers' tensors and a working buffer.

A row is a model's float tensors laid end to end, but they are never copied that way. Two tuples say where
the values are:

- A *table* is `(addresses, codes, offsets)`: for each row and tensor its address and the code of its storage
  format, and for each tensor the column at which it starts.
- A *span* is `(tensor, start, stop)`: a range of columns, after the tensor in which it starts.
"""

from typing import Any

import numpy as np

from simeon.arrays.kernels.simd import (
    VECTOR_BYTES,
    advance,
    cast_like,
    helper,
    lanes,
    lanes_over,
    load,
    multiply_add,
    pointer,
    prefetch,
    reinterpret,
    splat,
    store,
    subtract,
)
from simeon.limits import MAX_MAGNITUDE

# The codes of the storage formats. Rounded down to an even number, a code is the format's size in bytes.
ZERO = 0  # a row that has no memory, and reads as zeros
FLOAT16 = 2
BFLOAT16 = 3
FLOAT32 = 4
FLOAT64 = 8
_SIZE_BITS = 0xE

# The positions of a table's parts.
_CODES = 1
_OFFSETS = 2

# The bits of a float16, and how they differ from those of a float32.
_HALF_SIGN = 0x8000
_HALF_MAGNITUDE = 0x7FFF
_HALF_INFINITY = 0x7C00
_HALF_LEAST_NORMAL = 0x400
_EXTRA_MANTISSA_BITS = 13
_EXTRA_EXPONENT_BIAS = (127 - 15) << 23

# The values of a float16.
_HALF_MAX = 65504
_HALF_SUBNORMAL_STEP = 2.0**-24
_HALF_SUBNORMAL_END = 2.0**-14


@helper
def _from_bfloat16(bits: Any) -> Any:
    """Return the float32 that the bits of a bfloat16 stand for. They are its upper half."""
    return reinterpret(np.uint32(bits << 16), np.float32)


@helper
def _to_bfloat16(value: Any) -> Any:
    """Return the bits of the nearest bfloat16. Ties go to even."""
    bits = reinterpret(np.float32(value), np.int32)
    is_odd = bits >> 16 & 1
    return np.uint16(np.int32(bits + 0x7FFF + is_odd) >> 16)


# float16 is converted by integer arithmetic: LLVM's own type needs a run-time library where the CPU lacks it.
@helper
def _from_float16(bits: Any) -> Any:
    """Return the float32 that the bits of a float16 stand for. NaN becomes an infinity."""
    magnitude = np.uint32(bits & _HALF_MAGNITUDE)
    normal = reinterpret(np.uint32((magnitude << _EXTRA_MANTISSA_BITS) + _EXTRA_EXPONENT_BIAS), np.float32)
    subnormal = np.float32(np.int32(magnitude)) * np.float32(_HALF_SUBNORMAL_STEP)
    finite = subnormal if magnitude < _HALF_LEAST_NORMAL else normal
    value = np.float32(np.inf) if magnitude >= _HALF_INFINITY else finite
    return -value if bits & _HALF_SIGN else value


@helper
def _to_float16(value: Any) -> Any:
    """Return the bits of the nearest finite float16. Ties go to even."""
    magnitude = min(abs(np.float32(value)), np.float32(_HALF_MAX))
    bits = reinterpret(magnitude, np.int32)
    is_odd = bits >> _EXTRA_MANTISSA_BITS & 1
    normal = np.int32(bits - _EXTRA_EXPONENT_BIAS + 0xFFF + is_odd) >> _EXTRA_MANTISSA_BITS
    subnormal = reinterpret(magnitude + np.float32(0.5), np.int32) & 0x7FF  # the addition rounds
    sign = reinterpret(np.float32(value), np.int32) >> 16 & _HALF_SIGN
    return np.uint16(sign | (subnormal if magnitude < np.float32(_HALF_SUBNORMAL_END) else normal))


@helper
def tensor_at(table: Any, column: int) -> int:
    """Return the index of the tensor that holds a column, by bisection."""
    offsets = table[_OFFSETS]
    low = 0
    high = len(offsets) - 1
    while high - low > 1:
        middle = (low + high) // 2
        if offsets[middle] <= column:
            low = middle
        else:
            high = middle
    return low


@helper
def address_of(table: Any, row: int, tensor: int, column: int) -> Any:
    """Return the address of a row's value in a column, given the tensor that holds that column."""
    addresses, codes, offsets = table
    value_bytes = codes[row, tensor] & _SIZE_BITS
    return addresses[row, tensor] + value_bytes * (column - offsets[tensor])


@helper
def _decode(address: int, code: int, count: int, spare: Any) -> Any:
    """Return a pointer to `count` values in the working precision, converted into `spare` if need be."""
    has_working_precision = code * lanes(spare) == VECTOR_BYTES
    if has_working_precision:
        return pointer(address, spare)
    if code == FLOAT16:
        for k in range(count):
            spare[k] = _from_float16(pointer(address, np.uint16)[k])
    elif code == BFLOAT16:
        for k in range(count):
            spare[k] = _from_bfloat16(pointer(address, np.uint16)[k])
    elif code == FLOAT32:
        for k in range(count):
            spare[k] = pointer(address, np.float32)[k]
    elif code == FLOAT64:
        for k in range(count):
            spare[k] = pointer(address, np.float64)[k]
    else:
        for k in range(count):
            spare[k] = 0
    return spare


@helper
def _encode(address: int, code: int, count: int, values: Any) -> None:
    """Round `count` values to a storage format, and store them at an address."""
    if code == FLOAT16:
        for k in range(count):
            pointer(address, np.uint16)[k] = _to_float16(values[k])
    elif code == BFLOAT16:
        for k in range(count):
            pointer(address, np.uint16)[k] = _to_bfloat16(values[k])
    elif code == FLOAT32:
        for k in range(count):
            pointer(address, np.float32)[k] = values[k]
    else:
        for k in range(count):
            pointer(address, np.float64)[k] = values[k]


@helper
def read_span(
    table: Any, row: int, next_read: Any, span: Any, centre: Any, weight: Any, out: Any, spare: Any
) -> bool:
    """Set `out` to row − centre over a span or, if `weight` is not zero, add that multiple of it to `out`.

    `next_read` is the row that will be read next, and how many columns further on. That is fetched into cache
    meanwhile. Returns whether every value was finite and within the limit: screening rides on a pass that is
    made anyway.
    """
    tensor, start, stop = span
    next_row, next_shift = next_read
    limit = cast_like(MAX_MAGNITUDE, out)
    faults = 0
    column = start
    while column < stop:
        count = min(stop, table[_OFFSETS][tensor + 1]) - column
        source = _decode(address_of(table, row, tensor, column), table[_CODES][row, tensor], count, spare)
        upcoming = pointer(address_of(table, next_row, tensor, column + next_shift), out)
        origin = advance(centre, column - start)
        target = advance(out, column - start)
        vectors_end = count - count % lanes(out)
        for k in range(0, vectors_end, lanes(out)):
            prefetch(upcoming, k)
            vector = load(source, k)
            faults |= lanes_over(vector, splat(limit))
            vector = subtract(vector, load(origin, k))
            if weight:
                vector = multiply_add(splat(weight), vector, load(target, k))
            store(target, k, vector)
        for k in range(vectors_end, count):
            faults |= not abs(source[k]) <= limit  # so written that NaN is a fault
            difference = source[k] - origin[k]
            target[k] = target[k] + weight * difference if weight else difference
        column += count
        tensor += 1
    return faults == 0


@helper
def write_span(table: Any, span: Any, values: Any) -> None:
    """Round `values` into a span of the table's first row."""
    tensor, start, stop = span
    column = start
    while column < stop:
        count = min(stop, table[_OFFSETS][tensor + 1]) - column
        address = address_of(table, 0, tensor, column)
        _encode(address, table[_CODES][0, tensor], count, advance(values, column - start))
        column += count
        tensor += 1
