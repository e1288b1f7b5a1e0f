"""Flower's records as arrays, and back."""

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
    """Read-only views of the bytes. Flower does not check the declared shapes, so they are ignored."""
    if len(record) > MAX_TENSORS:
        raise ModelError(f"it has {len(record):,} tensors; the limit is {MAX_TENSORS:,}")
    arrays = {}
    for name, sent in record.items():
        array = read_npy(name, sent.data)
        # The format has no name for bfloat16, and calls it two opaque bytes.
        arrays[name] = array.view(bfloat16()) if sent.dtype == "bfloat16" and array.dtype == "V2" else array
    return arrays


def write_arrays(arrays: Mapping[str, Array]) -> ArrayRecord:
    return ArrayRecord({name: FlowerArray(np.asarray(array)) for name, array in arrays.items()})
