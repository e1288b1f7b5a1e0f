"""See any model as named NumPy arrays without copying it, and put arrays back in its form."""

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

from simeon.errors import ModelError
from simeon.limits import MAX_TENSORS, MAX_VALUES
from simeon.types import Array, Model

_FLOATS = frozenset(map(np.dtype, ("float16", "float32", "float64")))
RESIDENT = {"cuda"}  # the kinds of device on which tensors are aggregated where they lie
_SHAPE, _DTYPE = attrgetter("shape"), attrgetter("dtype")
# The floats that torch and ml_dtypes both have under one name, and that NumPy lacks.
_EXTENDED = frozenset(
    ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")
)


def extended_dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes  # slower to import than NumPy itself, and most models do not need it

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def bfloat16() -> np.dtype[Any]:
    return extended_dtype("bfloat16")


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return bool(dtype.type.__name__ == "bfloat16")


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype in _FLOATS or is_bfloat16(dtype)


def is_integer(dtype: np.dtype[Any]) -> bool:
    """Booleans count as integers."""
    return dtype.kind in "iub"


def label(name: Hashable) -> str:
    """How a message refers to a tensor. A client chose the name, so it is quoted and cut short."""
    return "the array" if name is None else f"tensor {name!r:.80}"


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")  # a caller who has tensors has imported it
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(name: Hashable, value: Any) -> Array:
    """A tensor as a NumPy array that shares its memory, if that is on the host."""
    try:
        if is_torch(value):
            torch = sys.modules["torch"]
            kind = str(value.dtype).removeprefix("torch.")
            if kind in _EXTENDED:
                plain = torch.int16 if value.itemsize == 2 else torch.int8
                bits: Array = value.detach().view(plain).numpy(force=True)
                return np.asarray(bits.view(extended_dtype(kind)))
            shared: Array = value.numpy(force=True)
            return shared
        if isinstance(value, np.ndarray | np.generic | Real) or _is_numbers(value):
            array = np.asarray(value)
            return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    except (TypeError, ValueError, RuntimeError, MemoryError) as error:
        raise ModelError(f"{label(name)} is not a dense array of numbers ({error!s:.120})") from None
    kind = type(value).__name__
    if name is None:
        hint = "; pass its state_dict()" if hasattr(value, "state_dict") else ""
        raise ModelError(f"it is of type {kind}, not an array, a list of arrays or a state dict{hint}")
    raise ModelError(f"{label(name)} is of type {kind}, not an array")


def is_resident(value: Any) -> bool:
    return is_torch(value) and value.device.type in RESIDENT


def dtype_of(tensor: Any) -> np.dtype[Any]:
    return tensor.dtype if isinstance(tensor, np.ndarray) else _numpy_dtype(tensor.dtype)


@cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    found: np.dtype[Any] = as_array(None, sys.modules["torch"].empty(0, dtype=dtype, device="cpu")).dtype
    return found


def placed(tensor: Any, device: Any) -> Any:
    """On that device, or on the host as an array if it is None."""
    if device is None:
        return as_array(None, tensor)
    return (tensor if is_torch(tensor) else to_torch(np.array(tensor))).to(device).contiguous()


def _resident(name: Hashable, value: Any) -> Any:
    """Checked as `as_array` would check it, and left on its device."""
    torch = sys.modules["torch"]
    if value.layout is not torch.strided or value.is_nested or value.is_quantized:
        raise ModelError(f"{label(name)} is not a dense array of numbers")
    try:
        dtype_of(value)
    except ModelError:
        raise ModelError(f"{label(name)} holds {value.dtype} values, which cannot be aggregated") from None
    return value.detach()


def _as_arrays(names: Iterable[Hashable], values: Any) -> list[Array]:
    if is_torch(first := next(iter(values), None)) and not is_resident(first):
        with suppress(TypeError, RuntimeError):  # plain tensors on the host, at a third of the cost
            return list(map(sys.modules["torch"].Tensor.numpy, values))
    return [
        value if type(value) is np.ndarray and value.dtype.isnative else _as_entry(name, value)
        for name, value in zip(names, values, strict=True)
    ]


def _as_entry(name: Hashable, value: Any) -> Array:
    """An entry as an array; in a box, if it is an object such as a module's extra state."""
    try:
        array: Array = _resident(name, value) if is_resident(value) else as_array(name, value)
    except ModelError:
        if name is None:
            raise
        return _boxed(value)
    if is_torch(value) or isinstance(value, np.ndarray):
        return array
    if _is_extra_state(name):  # Python's numbers are not weights here, though an int may be a counter
        return array if type(value) in (int, bool) else _boxed(value)
    return array if is_float(array.dtype) or is_integer(array.dtype) else _boxed(value)


def _is_extra_state(name: Hashable) -> bool:
    """Whether torch hands this entry to a module's `set_extra_state`, which may expect any object."""
    return isinstance(name, str) and name.endswith("_extra_state")


def _boxed(value: Any) -> Array:
    box = np.empty((), object)
    box[()] = value
    return box


def is_boxed(array: Array) -> bool:
    """Whether this stands in for an entry that is no array. `item()` gives the entry."""
    return isinstance(array, np.ndarray) and array.dtype == object and not array.shape


def copied(value: Any) -> Any:
    """A copy of a tensor or of plain data, so that a result shares no memory with an input."""
    if is_torch(value):
        return value.detach().clone()
    if isinstance(value, np.ndarray | dict | list | tuple | set | bytearray):
        with suppress(TypeError, RuntimeError):  # it holds something that cannot be copied
            return copy.deepcopy(value)
    return value


def _like(name: Hashable, array: Array, original: Any) -> Any:
    """An array as the kind of entry that the original is."""
    if is_boxed(array):
        return array if isinstance(original, np.ndarray) else copied(array.item())
    if is_torch(original):
        return to_torch(array).to(original.device)
    array = as_array(name, array)
    return array.item() if isinstance(original, int) and _is_extra_state(name) else array


def _is_numbers(value: Any) -> bool:
    """Whether this is plain Python data, such as [[1, 2], [3, 4]]."""
    for _ in range(32):
        if not isinstance(value, list | tuple) or not value:
            break
        value = value[0]
    return isinstance(value, Real)


@dataclass(slots=True)
class Tensors:
    """A model's tensors in its own order. A list's names are 0, 1, …, and a lone array's is None.

    `arrays` are NumPy's, except that those on a GPU stay torch's. An entry that is no array, such as a
    dict or a string, is boxed in a 0-d array of objects.
    """

    source: Model
    names: tuple[Hashable, ...]
    arrays: list[Array]
    signature: tuple[tuple[Any, ...], ...]
    """Names, shapes and dtypes."""
    form: tuple[type, Any]
    """The container, and the first tensor's device if it is torch's."""
    resident: bool = False
    """Whether any tensor is on a GPU."""

    @classmethod
    def of(cls, model: Model) -> "Tensors":
        if type(model) is np.ndarray and model.dtype in _FLOATS:
            return cls(model, (None,), [model], ((None,), (model.shape,), (model.dtype,)), (np.ndarray, None))
        names, values = _items(model)
        arrays = _as_arrays(names, values)
        resident = set(map(type, arrays)) > {np.ndarray} or is_torch(next(iter(arrays), None))
        if names == (None,) and dtype_of(arrays[0]).kind in "iu" and math.prod(arrays[0].shape) <= MAX_VALUES:
            lone: Any = arrays[0]  # it is data, never a counter
            arrays = [lone.double() if resident else lone.astype(np.float64)]
        signature = names, tuple(map(_SHAPE, arrays)), tuple(map(dtype_of if resident else _DTYPE, arrays))
        first: Any = next(iter(values), None)
        form = type(model), first.device if is_torch(first) else None
        return cls(model, names, arrays, signature, form, resident)

    def like(self, arrays: Mapping[Hashable, Array]) -> Model:
        """`arrays`, in this model's container, order, library and device."""
        values = [_like(name, arrays[name], own) for name, own in zip(*_items(self.source), strict=True)]
        if self.names == (None,):
            return values[0]
        place = {name: index for index, name in enumerate(self.names)}
        for name, first in ties(self.names, self.arrays).items():
            alike = not dtype_of(arrays[name]).hasobject and (arrays[name] == arrays[first]).all()
            if alike:  # so that a saved model holds them once
                values[place[name]] = values[place[first]]
        if isinstance(self.source, OrderedDict):
            ordered = OrderedDict(zip(self.names, values, strict=True))
            if hasattr(self.source, "_metadata"):  # load_state_dict reads its modules' versions here
                vars(ordered)["_metadata"] = self.source._metadata
            return ordered
        if isinstance(self.source, Mapping):
            return dict(zip(self.names, values, strict=True))
        return tuple(values) if isinstance(self.source, tuple) else values


def ties(names: Iterable[Hashable], arrays: Iterable[Any]) -> dict[Hashable, Hashable]:
    """For each tensor that is another's memory under a second name, that first name."""
    seen: dict[Hashable, Hashable] = {}
    found = {}
    for name, array in zip(names, arrays, strict=True):
        if math.prod(array.shape) > 1:
            place = (
                (array.data_ptr(), array.stride()) if is_torch(array) else (array.ctypes.data, array.strides)
            )
            if (first := seen.setdefault((place, array.shape, array.dtype), name)) != name:
                found[name] = first
    return found


def _items(model: Model) -> tuple[tuple[Hashable, ...], Any]:
    named = isinstance(model, Mapping)
    if not named and (not isinstance(model, list | tuple) or _is_numbers(model)):
        return (None,), (model,)
    if len(model) > MAX_TENSORS:
        raise ModelError(f"it has {len(model):,} tensors; the limit is {MAX_TENSORS:,}")
    return (tuple(model), model.values()) if named else (tuple(range(len(model))), model)


def to_torch(array: Array) -> Any:
    import torch

    if is_torch(array):
        return array
    kind = array.dtype.type.__name__
    if kind in _EXTENDED:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, kind))
    return torch.from_numpy(array)
