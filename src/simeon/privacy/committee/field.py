"""Arithmetic modulo the prime 2^61 − 1, on arrays of uint64 that are already reduced."""

import math
import secrets
from collections.abc import Iterable
from typing import Any

import numpy as np

from simeon.arrays.kernels.simd import helper, kernel
from simeon.privacy.identity import Stream
from simeon.types import Array

PRIME = 2**61 - 1
BLOCK = 2048  # columns: so many products of two 21-bit limbs add up exactly in a float64
PROJECTIONS = 64
_P, _LOW31, _LOW30, _LIMB = map(np.uint64, (PRIME, 2**31 - 1, 2**30 - 1, 2**21 - 1))
_1, _21, _30, _31, _42, _61 = map(np.uint64, (1, 21, 30, 31, 42, 61))
_FLUSH = 512  # blocks, before an int64 accumulator is reduced


@helper
def _reduced(x: Any) -> Any:
    x = (x & _P) + (x >> _61)
    return min(x, x - _P)  # below the prime, the difference wraps round to something huge


@helper
def _product(a: Any, b: Any) -> Any:
    a_high, a_low, b_high, b_low = (a >> _31) & _LOW30, a & _LOW31, (b >> _31) & _LOW30, b & _LOW31
    middle = a_high * b_low + a_low * b_high
    return _reduced(((a_high * b_high) << _1) + (middle >> _30) + ((middle & _LOW30) << _31) + a_low * b_low)


@kernel
def add_product(out: Array, factor: Any, values: Array) -> None:
    """out += factor · values, of whose words only the low 61 bits count."""
    for i in range(len(out)):
        out[i] = _reduced(out[i] + _product(factor, values[i] & _P))


@kernel
def _multiply(a: Array, b: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = _product(a[i], b[i])


@kernel
def _split(block: Array, limbs: Array) -> None:
    n = len(block)
    for i in range(n):
        row, low, middle, high = block[i], limbs[i], limbs[n + i], limbs[2 * n + i]
        for k in range(len(row)):
            low[k] = np.int64(row[k] & _LIMB)
            middle[k] = np.int64((row[k] >> _21) & _LIMB)
            high[k] = np.int64(row[k] >> _42)


@kernel
def _ternary(words: Array, out: Array) -> None:
    for k in range(PROJECTIONS):
        row, plus, minus, bit = out[k], words[0], words[1], np.uint64(k)
        for i in range(len(row)):
            row[i] = np.int64((plus[i] >> bit) & _1) - np.int64((minus[i] >> bit) & _1)


def elements(numbers: Any) -> Array:
    """Signed integers smaller than the prime, in the field."""
    wide = np.array(numbers, np.int64)
    wide += (wide >> 63) & PRIME
    return wide.view(np.uint64)


def centred(values: Array) -> Array:
    """The signed integers nearest zero."""
    found: Array = values.astype(np.int64) - PRIME * (values > PRIME // 2)
    return found


def add(a: Array, b: Array) -> Array:
    found: Array = (a + b) % _P
    return found


def subtract(a: Array, b: Array) -> Array:
    return add(a, _P - b)


def multiply(a: Array, b: Array) -> Array:
    a, b = (np.array(x, np.uint64, order="C") for x in np.broadcast_arrays(a, b))
    _multiply(a.reshape(-1), b.reshape(-1), a.reshape(-1))
    return a


def total(values: Array) -> Array:
    """The sum along the last axis."""
    high, low = (part.sum(-1) % _P for part in (values >> _31, values & _LOW31))
    return add(multiply(high, elements(2**31)), low)


def combination(factors: Iterable[int], rows: Iterable[Array]) -> Array:
    """Σ factor · row, for one row or more."""
    out = None
    for factor, row in zip(factors, rows, strict=True):
        out = np.zeros(row.shape, np.uint64) if out is None else out
        add_product(out.reshape(-1), np.uint64(factor % PRIME), np.ascontiguousarray(row).reshape(-1))
    assert out is not None
    return out


def expanded(seed: bytes | None, *shape: int) -> Array:
    """Elements from a seed, or from a fresh secret one."""
    found: Array = (
        Stream(seed or secrets.token_bytes(32)).fill(np.empty(math.prod(shape), "<u8")).reshape(shape) & _P
    )
    return found % _P


class Directions:
    """The range check's 64 random vectors, in blocks of columns: −1, 0 and 1 with chances ¼, ½ and ¼."""

    def __init__(self, seed: bytes) -> None:
        self._stream, self._out = Stream(seed), np.empty((PROJECTIONS, 0))

    def next(self, width: int) -> Array:
        if self._out.shape[1] != width:
            self._out = np.empty((PROJECTIONS, width))
        _ternary(self._stream.fill(np.empty(2 * width, "<u8")).reshape(2, width), self._out)
        return self._out


class Products:
    """Exact inner products of n long rows, by float64 BLAS on their limbs, a block of columns at a time."""

    def __init__(self, n: int) -> None:
        self._n, self._blocks, self._limbs = n, 0, np.empty((3 * n, 0))
        self._gram, self._projections = (np.zeros((3 * n, width), np.int64) for width in (3 * n, PROJECTIONS))

    def add(self, block: Array) -> None:
        """Of the rows with one another."""
        if self._limbs.shape[1] != block.shape[1]:
            self._limbs = np.empty((3 * self._n, block.shape[1]))
        _split(block, self._limbs)
        self._gram += (self._limbs @ self._limbs.T).astype(np.int64)
        self._blocks += 1
        if self._blocks % _FLUSH == 0:
            self._gram %= PRIME
            self._projections %= PRIME

    def project(self, directions: Directions) -> None:
        """Of the last block with the directions."""
        self._projections += (self._limbs @ directions.next(self._limbs.shape[1]).T).astype(np.int64)

    def result(self) -> tuple[Array, Array]:
        """The Gram matrix, and the projections."""
        n, places = self._n, [2 ** (21 * limb) for limb in range(3)]
        rows = combination(places, elements(self._gram % PRIME).reshape(3, n, 3, n))
        projections = combination(places, elements(self._projections % PRIME).reshape(3, n, -1))
        return combination(places, rows.swapaxes(0, 1)), projections
