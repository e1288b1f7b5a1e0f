"""See any model as named NumPy arrays without copying it, and put arrays back in its form."""

import sys
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from operator import attrgetter
from typing import Any

import numpy as np

from simeon.errors import ModelError
from simeon.limits import MAX_TENSORS, MAX_VALUES
from simeon.types import Array, Model

_FLOATS = frozenset(map(np.dtype, ("float16", "float32", "float64")))
_SHAPE, _DTYPE = attrgetter("shape"), attrgetter("dtype")


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes  # slower to import than NumPy itself, and most models do not need it

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return bool(dtype.type.__name__ == "bfloat16")


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype in _FLOATS or is_bfloat16(dtype)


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
            if value.dtype is torch.bfloat16:
                bits: Array = value.detach().view(torch.int16).numpy(force=True)
                return np.asarray(bits.view(bfloat16()))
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


def _as_arrays(names: Iterable[Hashable], values: Any) -> list[Array]:
    if is_torch(next(iter(values), None)):
        with suppress(TypeError, RuntimeError):  # plain tensors on the host, at a third of the cost
            return list(map(sys.modules["torch"].Tensor.numpy, values))
    return [
        value if type(value) is np.ndarray and value.dtype.isnative else as_array(name, value)
        for name, value in zip(names, values, strict=True)
    ]


def _is_numbers(value: Any) -> bool:
    """Whether this is plain Python data, such as [[1, 2], [3, 4]]."""
    for _ in range(32):
        if not isinstance(value, list | tuple) or not value:
            break
        value = value[0]
    return isinstance(value, Real)


@dataclass(slots=True)
class Tensors:
    """A model's tensors in its own order. A list's names are 0, 1, …, and a lone array's is None."""

    source: Model
    names: tuple[Hashable, ...]
    arrays: list[Array]
    signature: tuple[tuple[Any, ...], ...]
    """Names, shapes and dtypes."""
    form: tuple[type, Any]
    """The container, and the first tensor's device if it is torch's."""

    @classmethod
    def of(cls, model: Model) -> "Tensors":
        if type(model) is np.ndarray and model.dtype in _FLOATS:
            return cls(model, (None,), [model], ((None,), (model.shape,), (model.dtype,)), (np.ndarray, None))
        names, values = _items(model)
        arrays = _as_arrays(names, values)
        if names == (None,) and arrays[0].dtype.kind in "iu" and arrays[0].size <= MAX_VALUES:
            arrays = [arrays[0].astype(np.float64)]  # a lone array is data, never a counter
        signature = names, tuple(map(_SHAPE, arrays)), tuple(map(_DTYPE, arrays))
        first: Any = next(iter(values), None)
        return cls(model, names, arrays, signature, (type(model), first.device if is_torch(first) else None))

    def like(self, arrays: Mapping[Hashable, Array]) -> Model:
        """`arrays`, in this model's container, order, library and device."""
        values = [
            to_torch(arrays[name]).to(original.device) if is_torch(original) else arrays[name]
            for name, original in zip(*_items(self.source), strict=True)
        ]
        if self.names == (None,):
            return values[0]
        if isinstance(self.source, OrderedDict):
            ordered = OrderedDict(zip(self.names, values, strict=True))
            if hasattr(self.source, "_metadata"):  # load_state_dict reads its modules' versions here
                vars(ordered)["_metadata"] = self.source._metadata
            return ordered
        if isinstance(self.source, Mapping):
            return dict(zip(self.names, values, strict=True))
        return tuple(values) if isinstance(self.source, tuple) else values


def _items(model: Model) -> tuple[tuple[Hashable, ...], Any]:
    named = isinstance(model, Mapping)
    if not named and (not isinstance(model, list | tuple) or _is_numbers(model)):
        return (None,), (model,)
    if len(model) > MAX_TENSORS:
        raise ModelError(f"it has {len(model):,} tensors; the limit is {MAX_TENSORS:,}")
    return (tuple(model), model.values()) if named else (tuple(range(len(model))), model)


def to_torch(array: Array) -> Any:
    import torch

    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
