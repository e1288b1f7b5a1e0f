"""See any model as named NumPy arrays without copying it, and put arrays back in its form.

A tensor is *resident* if it is on a GPU, where it stays for aggregation. An entry that is no array, such as
a dict or a string, is *boxed* in a 0-d array of objects, so that every entry has a shape and a dtype.
"""

import copy
import math
import sys
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from numbers import Real
from operator import attrgetter
from typing import Any

import numpy as np

from simeon.arrays.torch_internals import EXTRA_STATE, copy_module_versions
from simeon.errors import ModelError
from simeon.limits import MAX_TENSORS, MAX_VALUES
from simeon.types import Array, Model

RESIDENT = {"cuda"}  # the kinds of device on which tensors are aggregated where they lie

_NUMPY_FLOATS = frozenset(map(np.dtype, ("float16", "float32", "float64")))
# The floats that torch and ml_dtypes both have under one name, and that NumPy lacks.
_EXTENDED_FLOATS = frozenset(
    ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")
)
_MAX_LIST_DEPTH = 32  # of nested lists of numbers; a list may hold itself

# Mapping these over a deep network's tensors is quicker than a loop.
_get_shape = attrgetter("shape")
_get_dtype = attrgetter("dtype")


@dataclass(slots=True)
class Tensors:
    """A model's entries as arrays, in the model's own order."""

    source: Model
    """The model as it was given."""
    names: tuple[Hashable, ...]
    """A mapping's keys. A list's names are 0, 1, …, and a lone array's is None."""
    arrays: list[Array]
    """NumPy's arrays, except that resident tensors stay torch's."""
    signature: tuple[tuple[Any, ...], ...]
    """The names, the shapes and the dtypes."""
    form: tuple[type, Any]
    """The type of the container, and the first tensor's device if that tensor is torch's."""
    resident: bool = False
    """Whether any tensor is on a GPU."""

    @classmethod
    def of(cls, model: Model) -> "Tensors":
        """Return a view of an array, a list of arrays or a state dict. Raises ModelError for all else."""
        if type(model) is np.ndarray and model.dtype in _NUMPY_FLOATS:  # a short cut for flat updates
            return cls(model, (None,), [model], ((None,), (model.shape,), (model.dtype,)), (np.ndarray, None))
        names, values = _names_and_values(model)
        arrays = _as_arrays(names, values)
        mixes_libraries = set(map(type, arrays)) > {np.ndarray}
        resident = mixes_libraries or is_torch(next(iter(arrays), None))
        if names == (None,):
            arrays = [_integers_as_floats(arrays[0])]  # a lone array is data, never a counter
        shapes = tuple(map(_get_shape, arrays))
        dtypes = tuple(map(dtype_of if resident else _get_dtype, arrays))
        first: Any = next(iter(values), None)
        device = first.device if is_torch(first) else None
        return cls(model, names, arrays, (names, shapes, dtypes), (type(model), device), resident)

    def like(self, arrays: Mapping[Hashable, Array]) -> Model:
        """Return `arrays` as a model with this one's container, order, library and device."""
        names, originals = _names_and_values(self.source)
        entries = {
            name: _entry_like(name, arrays[name], original)
            for name, original in zip(names, originals, strict=True)
        }
        if self.names == (None,):
            return entries[None]
        for name, first_name in ties(self.names, self.arrays).items():
            # Tied tensors that are still equal are tied again, so that a saved model holds them once.
            if not dtype_of(arrays[name]).hasobject and (arrays[name] == arrays[first_name]).all():
                entries[name] = entries[first_name]
        if isinstance(self.source, OrderedDict):
            state_dict = OrderedDict(entries)
            copy_module_versions(self.source, state_dict)
            return state_dict
        if isinstance(self.source, Mapping):
            return entries
        values = list(entries.values())
        return tuple(values) if isinstance(self.source, tuple) else values


def label(name: Hashable) -> str:
    """Return how a message refers to a tensor. A client chose the name, so it is quoted and cut short."""
    return "the array" if name is None else f"tensor {name!r:.80}"


def check_tensor_count(count: int) -> None:
    """Raise ModelError if a model has more tensors than the limit."""
    if count > MAX_TENSORS:
        raise ModelError(f"it has {count:,} tensors; the limit is {MAX_TENSORS:,}")


def extended_dtype(name: str) -> np.dtype[Any]:
    """Return the dtype of a float that NumPy lacks, such as "float8_e5m2"."""
    import ml_dtypes  # slower to import than NumPy itself, and most models do not need it

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def bfloat16() -> np.dtype[Any]:
    """Return the dtype of bfloat16."""
    return extended_dtype("bfloat16")


def is_float(dtype: np.dtype[Any]) -> bool:
    """Return whether this is a float that can be aggregated: float16, bfloat16, float32 or float64."""
    return dtype in _NUMPY_FLOATS or dtype.type.__name__ == "bfloat16"


def is_integer(dtype: np.dtype[Any]) -> bool:
    """Return whether this is a dtype of integers. Booleans count as integers."""
    return dtype.kind in "iub"


def is_torch(value: object) -> bool:
    """Return whether this is a torch tensor, without importing torch."""
    torch = sys.modules.get("torch")  # a caller who has tensors has imported it
    return torch is not None and isinstance(value, torch.Tensor)


def is_resident(value: Any) -> bool:
    """Return whether this is a torch tensor on a device where it can be aggregated."""
    return is_torch(value) and value.device.type in RESIDENT


def is_boxed(array: Array) -> bool:
    """Return whether this stands in for an entry that is no array. If so, `item()` gives the entry."""
    return isinstance(array, np.ndarray) and array.dtype == object and not array.shape


def dtype_of(tensor: Any) -> np.dtype[Any]:
    """Return the NumPy dtype of an array or a torch tensor. Raises ModelError if NumPy has none for it."""
    return tensor.dtype if isinstance(tensor, np.ndarray) else _numpy_dtype(tensor.dtype)


@cache
def _numpy_dtype(torch_dtype: Any) -> np.dtype[Any]:
    sample = sys.modules["torch"].empty(0, dtype=torch_dtype, device="cpu")
    dtype: np.dtype[Any] = as_array(None, sample).dtype
    return dtype


def as_array(name: Hashable, value: Any) -> Array:
    """Return a tensor as a NumPy array, which shares its memory if that is on the host.

    Raises ModelError if the value is not a dense array, a number or nested lists of numbers. `name` is for
    that error's message, and is None if the value is a whole model.
    """
    try:
        if is_torch(value):
            return _from_torch(value)
        if isinstance(value, np.ndarray | np.generic | Real) or _is_nested_numbers(value):
            array = np.asarray(value)
            return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    except (TypeError, ValueError, RuntimeError, MemoryError) as error:
        raise ModelError(f"{label(name)} is not a dense array of numbers ({error!s:.120})") from None
    type_name = type(value).__name__
    if name is None:
        hint = "; pass its state_dict()" if hasattr(value, "state_dict") else ""
        raise ModelError(f"it is of type {type_name}, not an array, a list of arrays or a state dict{hint}")
    raise ModelError(f"{label(name)} is of type {type_name}, not an array")


def _from_torch(tensor: Any) -> Array:
    """Return a torch tensor as a NumPy array. Floats that NumPy lacks cross over as integers."""
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    if dtype_name in _EXTENDED_FLOATS:
        torch = sys.modules["torch"]
        integer = torch.int16 if tensor.itemsize == 2 else torch.int8
        bits: Array = tensor.detach().view(integer).numpy(force=True)
        return np.asarray(bits.view(extended_dtype(dtype_name)))
    array: Array = tensor.numpy(force=True)
    return array


def to_torch(array: Array) -> Any:
    """Return an array as a torch tensor that shares its memory. A torch tensor is returned as it is."""
    import torch

    if is_torch(array):
        return array
    dtype_name = array.dtype.type.__name__
    if dtype_name in _EXTENDED_FLOATS:
        bits = array.view(f"i{array.itemsize}")
        return torch.from_numpy(bits).view(getattr(torch, dtype_name))
    return torch.from_numpy(array)


def placed(tensor: Any, device: Any) -> Any:
    """Return a tensor as a contiguous torch tensor on `device` or, if that is None, as a NumPy array."""
    if device is None:
        return as_array(None, tensor)
    if not is_torch(tensor):
        tensor = to_torch(np.array(tensor))
    return tensor.to(device).contiguous()


def copied(value: Any) -> Any:
    """Return a copy of a tensor or of plain data, so that a result shares no memory with an input.

    Any other object is returned as it is.
    """
    if is_torch(value):
        return value.detach().clone()
    if isinstance(value, np.ndarray | dict | list | tuple | set | bytearray):
        with suppress(TypeError, RuntimeError):  # it holds something that cannot be copied
            return copy.deepcopy(value)
    return value


def ties(names: Iterable[Hashable], arrays: Iterable[Any]) -> dict[Hashable, Hashable]:
    """Return, for each tensor that is an earlier one's memory under a second name, that first name."""
    first_names: dict[Hashable, Hashable] = {}
    tied_to = {}
    for name, array in zip(names, arrays, strict=True):
        if math.prod(array.shape) <= 1:
            continue
        memory = (array.data_ptr(), array.stride()) if is_torch(array) else (array.ctypes.data, array.strides)
        first_name = first_names.setdefault((memory, array.shape, array.dtype), name)
        if first_name != name:
            tied_to[name] = first_name
    return tied_to


def _names_and_values(model: Model) -> tuple[tuple[Hashable, ...], Any]:
    """Return a model's names, as `Tensors.names` has them, and its entries as they are."""
    if isinstance(model, Mapping):
        check_tensor_count(len(model))
        return tuple(model), model.values()
    if isinstance(model, list | tuple) and not _is_nested_numbers(model):
        check_tensor_count(len(model))
        return tuple(range(len(model))), model
    return (None,), (model,)


def _is_nested_numbers(value: Any) -> bool:
    """Return whether this is plain Python data, such as [[1, 2], [3, 4]], to judge by its first element."""
    for _ in range(_MAX_LIST_DEPTH):
        if not isinstance(value, list | tuple) or not value:
            break
        value = value[0]
    return isinstance(value, Real)


def _as_arrays(names: Iterable[Hashable], values: Any) -> list[Array]:
    """Return `_as_entry` of each value, with short cuts for the common cases."""
    first = next(iter(values), None)
    if is_torch(first) and not is_resident(first):
        with suppress(TypeError, RuntimeError):  # plain tensors on the host, at a third of the cost
            return list(map(sys.modules["torch"].Tensor.numpy, values))
    return [
        value if type(value) is np.ndarray and value.dtype.isnative else _as_entry(name, value)
        for name, value in zip(names, values, strict=True)
    ]


def _as_entry(name: Hashable, value: Any) -> Array:
    """Return an entry as an array; in a box, if it is an object such as a module's extra state."""
    try:
        array: Array = _as_resident(name, value) if is_resident(value) else as_array(name, value)
    except ModelError:
        if name is None:
            raise
        return _box(value)
    if is_torch(value) or isinstance(value, np.ndarray):
        return array
    if _is_extra_state(name):  # Python's numbers are not weights here, though an int may be a counter
        return array if type(value) in (int, bool) else _box(value)
    return array if is_float(array.dtype) or is_integer(array.dtype) else _box(value)


def _as_resident(name: Hashable, tensor: Any) -> Any:
    """Check a tensor as `as_array` would, and return it still on its device."""
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ModelError(f"{label(name)} is not a dense array of numbers")
    try:
        dtype_of(tensor)
    except ModelError:
        raise ModelError(f"{label(name)} holds {tensor.dtype} values, which cannot be aggregated") from None
    return tensor.detach()


def _integers_as_floats(tensor: Any) -> Any:
    """Return integers as float64. Other tensors, and those that will be refused as too large, stay."""
    if dtype_of(tensor).kind not in "iu" or math.prod(tensor.shape) > MAX_VALUES:
        return tensor
    return tensor.double() if is_torch(tensor) else tensor.astype(np.float64)


def _is_extra_state(name: Hashable) -> bool:
    """Return whether torch hands this entry to a module's `set_extra_state`, which may expect any object."""
    return isinstance(name, str) and name.endswith(EXTRA_STATE)


def _box(value: Any) -> Array:
    box = np.empty((), object)
    box[()] = value
    return box


def _entry_like(name: Hashable, array: Array, original: Any) -> Any:
    """Return an array as the kind of entry that the original is."""
    if is_boxed(array):
        return array if isinstance(original, np.ndarray) else copied(array.item())
    if is_torch(original):
        return to_torch(array).to(original.device)
    array = as_array(name, array)
    if isinstance(original, int) and _is_extra_state(name):
        return array.item()
    return array
