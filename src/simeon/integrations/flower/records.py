"""Convert between Flower's `ArrayRecord` and NumPy arrays."""

from collections.abc import Mapping

import numpy as np
from flwr.app import Array as FlowerArray
from flwr.app import ArrayRecord

from simeon.arrays.npy import read_npy
from simeon.arrays.tensors import bfloat16
from simeon.errors import ModelError
from simeon.limits import MAX_TENSORS
from simeon.types import Array


def read_arrays(record: ArrayRecord) -> dict[str, Array]:
    """Return read-only views of the record's bytes.

    Flower does not check the shapes that a record declares, so they are ignored. Raises `ModelError` if
    there are too many tensors, or one is not in NumPy's format.
    """
    if len(record) > MAX_TENSORS:
        raise ModelError(f"it has {len(record):,} tensors; the limit is {MAX_TENSORS:,}")
    arrays = {}
    for name, serialized in record.items():
        array = read_npy(name, serialized.data)
        # The format has no name for bfloat16, and calls it two opaque bytes.
        if serialized.dtype == "bfloat16" and array.dtype == "V2":
            array = array.view(bfloat16())
        arrays[name] = array
    return arrays


def write_arrays(arrays: Mapping[str, Array]) -> ArrayRecord:
    """Return a record that holds a serialised copy of each array."""
    return ArrayRecord({name: FlowerArray(np.asarray(array)) for name, array in arrays.items()})
