"""A shared random rotation, and then stochastic rounding to a few bits (Suresh et al., 2017).

The rotation is linear and the same for all sites, so it commutes with a sum. It spreads an update
evenly over its coordinates, so that one scale suits them all.
"""

import math
import secrets

import numpy as np

from simeon.errors import ModelError
from simeon.extras import require
from simeon.limits import MAX_MAGNITUDE
from simeon.privacy.rounding import SEED_BYTES, round_randomly, uniform_draws
from simeon.privacy.settings import WHOLE
from simeon.transport.payloads import Shapes, bytes_to_array, digest
from simeon.types import Array, NamedArrays


class Rotation:
    """Random signs and then a cosine transform, after padding to a `length` at which that is fast."""

    def __init__(self, dimension: int, round: int) -> None:
        self._fft = require("scipy.fft", "privacy")
        self._dimension = dimension
        self.length: int = self._fft.next_fast_len(dimension, real=True)
        # The one public draw: all must agree on it, and a rotation of a sum shows only what the sum does.
        public_random = np.random.default_rng(list(digest("rotation", round)))
        self._signs = public_random.integers(2, size=dimension, dtype=np.int8) * 2 - 1

    def forward(self, vector: Array) -> Array:
        """Return the vector, padded and rotated."""
        rotated: Array = self._fft.dct(vector * self._signs, n=self.length, norm="ortho")
        return rotated

    def back(self, rotated: Array) -> Array:
        """Undo `forward`."""
        vector: Array = self._fft.idct(rotated, norm="ortho")[: self._dimension] * self._signs
        return vector


def packed_size(count: int, bits: int) -> int:
    """Return how many bytes `pack` makes of `count` words."""
    return 4 * count if bits == WHOLE else bits * math.ceil(count / 8)


def pack(words: Array, bits: int) -> Array:
    """Return the low bits of 32-bit words as bytes: every word's first bit, then every second, and so on."""
    if bits == WHOLE:
        return words.view(np.uint8)
    low_bytes = words.view(np.uint8).reshape(-1, 4)[:, : math.ceil(bits / 8)]
    byte_planes = np.ascontiguousarray(low_bytes.T)
    return np.concatenate([np.packbits(byte_planes[bit // 8] & (1 << bit % 8)) for bit in range(bits)])


def unpack(content: Array, count: int, bits: int) -> Array:
    """Undo `pack`: return `count` uint32 words whose high bits are zero."""
    if bits == WHOLE:
        return content.view(np.uint32)
    byte_planes = np.zeros((4, count), np.uint8)
    for bit, bit_plane in enumerate(content.reshape(bits, -1)):
        byte_planes[bit // 8] |= np.unpackbits(bit_plane, count=count) * np.uint8(1 << bit % 8)
    return np.ascontiguousarray(byte_planes.T).view(np.uint32).reshape(-1)


def sign_extend(words: Array, bits: int) -> Array:
    """Return the low bits of each uint32 word, read as a two's-complement number."""
    numbers: Array = (words << np.uint32(WHOLE - bits)).view(np.int32) >> (WHOLE - bits)
    return numbers


class Compressor:
    """Compresses updates that are read one by one, so each can have its own scale.

    The seed of the rounding travels with the update, and whoever reads it takes the draws off again. What is
    left is the update plus uniform noise that does not depend on it (subtractive dither: Roberts, 1962).
    Plain multiples of each site's step would add up to a lattice, from which each could be read back.
    """

    def __init__(self, dimension: int, bits: int, round: int) -> None:
        self._rotation = Rotation(dimension, round)
        self._bits = bits
        self.shapes: Shapes = {
            "packed": (np.uint8, packed_size(self._rotation.length, bits)),
            "step": (np.float64,),
            "seed": (np.uint8, SEED_BYTES),
        }

    def compress(self, update: Array) -> NamedArrays:
        """Return the tensors, described by `shapes`, that stand for the update."""
        rotated = self._rotation.forward(update)
        levels = 2 ** (self._bits - 1) - 1
        step = float(abs(rotated).max()) / levels
        scaled = np.nan_to_num(rotated.astype(np.float64) / (step or 1))
        seed = secrets.token_bytes(SEED_BYTES)
        integers = round_randomly(scaled, seed).clip(-levels, levels).astype(np.int32)
        return {"packed": pack(integers, self._bits), "step": np.array(step), "seed": bytes_to_array(seed)}

    def expand(self, tensors: NamedArrays) -> Array:
        """Return the update that the tensors stand for. Raises a ModelError if it is unusable."""
        step = float(tensors["step"])
        if not 0 <= step <= MAX_MAGNITUDE:
            raise ModelError("its update is NaN, infinite or too large")
        length = self._rotation.length
        words = unpack(tensors["packed"], length, self._bits)
        values = sign_extend(words, self._bits).astype(np.float32)
        values += uniform_draws(length, tensors["seed"].tobytes()) - np.float32(0.5)
        return self._rotation.back(values * np.float32(step))
