"""What every source gives."""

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

    @classmethod
    def joined(cls, inputs: Array, labels: Array, test_inputs: Array, test_labels: Array) -> "Examples":
        test = np.arange(len(labels) + len(test_labels)) >= len(labels)
        return cls(np.concatenate([inputs, test_inputs]), np.concatenate([labels, test_labels]), test)


def hold_out(labels: Array) -> Array:
    """A fixed fifth of the examples, but never the only ones of a class."""
    test: Array = np.random.default_rng(0).permutation(len(labels)) < len(labels) // 5
    return test & np.isin(labels, labels[~test])
