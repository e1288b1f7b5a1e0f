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

_MAX_HEADER = 1024  # bytes; that of an array of numbers has about 128


@lru_cache(maxsize=4096)  # parsing takes longer than aggregating a small tensor, and headers repeat
def _header(prefix: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    file = io.BytesIO(prefix)
    if np.lib.format.read_magic(file) != (1, 0):
        raise ValueError("it is not of version 1.0")
    return np.lib.format.read_array_header_1_0(file)


def read_npy(name: Hashable, data: bytes) -> Array:
    start = 10 + int.from_bytes(data[8:10], "little")
    try:
        shape, fortran, dtype = _header(bytes(data[: min(start, _MAX_HEADER)]))
        if dtype.hasobject:
            raise ModelError(f"{label(name)} holds Python objects")
        if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(data) - start:
            raise ModelError(f"{label(name)} has {len(data) - start:,} bytes, which do not fit its header")
        array = np.ndarray(shape, dtype, data, start, order="F" if fortran else "C")
    except ModelError:
        raise
    except (
        ValueError,
        TypeError,
        SyntaxError,
        IndexError,
        OverflowError,
        RecursionError,
        MemoryError,
        tokenize.TokenError,
    ):
        raise ModelError(f"{label(name)} is not an array in NumPy's format") from None
    return array if array.flags.aligned else array.copy()
