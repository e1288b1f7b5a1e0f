"""An update as the bytes that a site seals to the enclave."""

import math

import numpy as np

from simeon.privacy.compression import Compressor
from simeon.privacy.identity import SEAL_BYTES
from simeon.privacy.settings import WHOLE
from simeon.transport.payloads import Shapes
from simeon.types import Array


class Payload:
    """One round's format: the update in float32, or the tensors of its compressed form, end to end.

    `shapes` describes the box that sealing makes of those bytes.
    """

    def __init__(self, dimension: int, bits: int, round: int) -> None:
        self._compressor = None if bits == WHOLE else Compressor(dimension, bits, round)
        self._parts = self._compressor.shapes if self._compressor else {"update": (np.float32, dimension)}
        size = sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, *shape in self._parts.values())
        self.shapes: Shapes = {"box": (np.uint8, size + SEAL_BYTES)}

    def write(self, update: Array) -> bytes:
        """Return the bytes that stand for the update."""
        tensors = self._compressor.compress(update) if self._compressor else {"update": update}
        parts = [np.asarray(tensors[name], dtype).tobytes() for name, (dtype, *_) in self._parts.items()]
        return b"".join(parts)

    def read(self, content: bytes) -> Array:
        """Undo `write`. Raises a ModelError if a compressed update is unusable."""
        tensors = {}
        start = 0
        for name, (dtype, *shape) in self._parts.items():
            tensors[name] = np.ndarray(shape, dtype, content, start)
            start += tensors[name].nbytes
        return self._compressor.expand(tensors) if self._compressor else tensors["update"]
