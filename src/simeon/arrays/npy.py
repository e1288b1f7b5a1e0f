"""Read an array from the bytes of an .npy file that anyone may have sent, without copying it."""

import io
import math
import tokenize
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import numpy as np

from simeon.arrays.tensors import label
from simeon.errors import ModelError
from simeon.types import Array

_LENGTH_FIELD = slice(8, 10)  # after the magic string and the version: the length of the header's rest
_MAX_HEADER_BYTES = 1024  # that of an array of numbers has about 128
# NumPy parses a header as a Python literal, which can fail in all these ways.
_PARSING_ERRORS = (
    ValueError,
    TypeError,
    SyntaxError,
    IndexError,
    OverflowError,
    RecursionError,
    MemoryError,
    tokenize.TokenError,
)


def read_npy(name: Hashable, data: bytes) -> Array:
    """Return the array in an .npy file of version 1.0. It is a view of `data`, unless that is misaligned.

    Raises ModelError, naming the tensor, if the bytes are not such a file or hold Python objects.
    """
    header_bytes = _LENGTH_FIELD.stop + int.from_bytes(data[_LENGTH_FIELD], "little")
    value_bytes = len(data) - header_bytes
    try:
        shape, is_fortran, dtype = _parse_header(bytes(data[: min(header_bytes, _MAX_HEADER_BYTES)]))
        if dtype.hasobject:
            raise ModelError(f"{label(name)} holds Python objects")
        if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != value_bytes:
            raise ModelError(f"{label(name)} has {value_bytes:,} bytes, which do not fit its header")
        array = np.ndarray(shape, dtype, buffer=data, offset=header_bytes, order="F" if is_fortran else "C")
    except ModelError:  # it is a ValueError too
        raise
    except _PARSING_ERRORS:
        raise ModelError(f"{label(name)} is not an array in NumPy's format") from None
    return array if array.flags.aligned else array.copy()


@lru_cache(maxsize=4096)  # parsing takes longer than aggregating a small tensor, and headers repeat
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape, whether the order is Fortran's, and the dtype."""
    file = io.BytesIO(header)
    if np.lib.format.read_magic(file) != (1, 0):
        raise ValueError("it is not of version 1.0")
    return np.lib.format.read_array_header_1_0(file)
