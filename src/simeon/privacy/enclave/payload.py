"""An update as the bytes that a site seals to the enclave."""

import numpy as np

from simeon.privacy.compression import Compressor
from simeon.privacy.identity import SEAL_BYTES
from simeon.privacy.settings import WHOLE
from simeon.transport.payloads import Shapes
from simeon.types import Array


class Payload:
    def __init__(self, dimension: int, bits: int, round: int) -> None:
        self._compressor = None if bits == WHOLE else Compressor(dimension, bits, round)
        self._parts = self._compressor.shapes if self._compressor else {"update": (np.float32, dimension)}
        size = sum(_size(*part) for part in self._parts.values())
        self.shapes: Shapes = {"box": (np.uint8, size + SEAL_BYTES)}

    def write(self, update: Array) -> bytes:
        tensors = self._compressor.compress(update) if self._compressor else {"update": update}
        return b"".join(
            np.asarray(tensors[name], dtype).tobytes() for name, (dtype, *_) in self._parts.items()
        )

    def read(self, content: bytes) -> Array:
        """Raises a ModelError if the update is unusable."""
        tensors = {}
        start = 0
        for name, (dtype, *shape) in self._parts.items():
            tensors[name] = np.ndarray(shape, dtype, content, start)
            start += tensors[name].nbytes
        return self._compressor.expand(tensors) if self._compressor else tensors["update"]


def _size(dtype: type, count: int = 1) -> int:
    return count * np.dtype(dtype).itemsize
