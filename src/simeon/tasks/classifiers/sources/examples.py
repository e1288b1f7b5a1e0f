"""What every source gives: examples as they were read, before any encoding."""

from dataclasses import dataclass

import numpy as np

from simeon.errors import SettingError
from simeon.tasks.hashing import short_hash
from simeon.types import Array

TEST_EVERY = 5  # one in so many examples is held out


@dataclass(frozen=True)
class Examples:
    """Training and test examples together.

    Attributes:
        test: Whether each is a test example.
        sites: The site that each is from, if the data says.
        columns: The names of a table's features, which have units of their own.
        has_test_split: Whether the test examples came apart, and were not held out by us.
    """

    inputs: Array
    labels: Array
    test: Array
    sites: Array | None = None
    columns: tuple[str, ...] = ()
    has_test_split: bool = False

    @classmethod
    def from_arrays(cls, arrays: list[Array], source: str | None) -> "Examples":
        """Take (x, y), of which a fifth is held out, or (x_train, y_train, x_test, y_test).

        Raises a SettingError, which names the source, if their shapes do not agree.
        """
        input_parts = arrays[::2]
        label_parts = arrays[1::2]
        for inputs, labels in zip(input_parts, label_parts, strict=True):
            if inputs.ndim < 2 or labels.shape not in ((len(inputs),), (len(inputs), 1)):
                raise SettingError(f"{source}: inputs {inputs.shape} need one label each, not {labels.shape}")
        if len({(inputs.shape[1:], inputs.dtype == np.uint8) for inputs in input_parts}) > 1:
            kinds = " and ".join(f"{inputs.dtype} {inputs.shape[1:]}" for inputs in input_parts)
            raise SettingError(f"{source}: training and test inputs differ: {kinds}")
        all_labels = np.concatenate([labels.reshape(-1) for labels in label_parts])
        if len(input_parts) == 1:
            return cls(input_parts[0], all_labels, hold_out(len(all_labels)))
        test = np.arange(len(all_labels)) >= len(input_parts[0])
        return cls(np.concatenate(input_parts), all_labels, test, has_test_split=True)

    def hashes(self) -> Array:
        """Return a 64-bit hash of each input, whatever its dtype and whichever categories others have."""
        rows = self.inputs.reshape(len(self.inputs), -1)
        column_hashes = np.array([short_hash(name.encode()) for name in self.columns], np.uint64)
        hashes = np.empty(len(rows), np.uint64)
        for index, row in enumerate(rows):
            nonzero = row != 0
            places = column_hashes[nonzero] if self.columns else nonzero
            hashes[index] = short_hash(places.tobytes() + row[nonzero].astype(np.float32).tobytes())
        return hashes


def hold_out(count: int) -> Array:
    """Mark a fixed fifth of so many examples. Were it to depend on them, one record could move others."""
    test: Array = np.random.default_rng(0).permutation(count) < count // TEST_EVERY
    return test
