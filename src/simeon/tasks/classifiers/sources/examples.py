"""What every source gives."""

import hashlib
from dataclasses import dataclass

import numpy as np

from simeon.types import Array


@dataclass(frozen=True)
class Examples:
    """Training and test examples together. `test` marks the second kind."""

    inputs: Array
    labels: Array
    test: Array
    sites: Array | None = None
    """Where each example is from, if the data says."""
    columns: tuple[str, ...] = ()
    """A table's features, which have units of their own."""
    given: bool = False
    """Whether the test examples came apart, and were not held out."""

    @classmethod
    def joined(cls, inputs: Array, labels: Array, test_inputs: Array, test_labels: Array) -> "Examples":
        test = np.arange(len(labels) + len(test_labels)) >= len(labels)
        return cls(
            np.concatenate([inputs, test_inputs]), np.concatenate([labels, test_labels]), test, given=True
        )

    def hashes(self) -> Array:
        """A 64-bit hash of each example's input, whatever its dtype and whichever categories others have."""
        rows = self.inputs.reshape(len(self.inputs), -1)
        columns = np.array([short_hash(name.encode()) for name in self.columns], np.uint64)
        found = np.empty(len(rows), np.uint64)
        for index, row in enumerate(rows):
            present = row != 0
            places = columns[present] if self.columns else present
            found[index] = short_hash(places.tobytes() + row[present].astype(np.float32).tobytes())
        return found


def short_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def hold_out(labels: Array) -> Array:
    """A fixed fifth of the examples. Were it to depend on them, one record could move others in or out."""
    test: Array = np.random.default_rng(0).permutation(len(labels)) < len(labels) // 5
    return test
