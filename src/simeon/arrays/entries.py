"""Questions about one entry of a model: whether it can be trained, and whether two copies are the same."""

import io
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from simeon.arrays.tensors import as_array, dtype_of, is_float, is_torch, label, placed, to_torch
from simeon.errors import ModelError
from simeon.limits import MAX_MAGNITUDE
from simeon.types import Array

HALF_MIN = float(np.finfo(np.float16).min)
_GLANCE = 64  # values compared first, since tensors that differ mostly do so at once
_CHUNK = 1 << 18  # values compared at a time after that


def peak(tensor: Any) -> float:
    """The largest size of any value in a float tensor, or NaN if it holds one."""
    if not math.prod(tensor.shape):
        return 0.0
    if is_torch(tensor):
        return float(tensor.abs().max())
    if tensor.itemsize == 2:  # NumPy is slow with narrow floats, whose bits are in order of size
        positive = int(tensor.view(np.int16).max())
        negative = int(tensor.view(np.uint16).max()) - 0x8000
        return float(np.array(max(positive, negative), np.uint16).view(tensor.dtype).item())
    return abs(max(float(tensor.max()), -float(tensor.min())))


def value_fault(name: Hashable, tensor: Any) -> str | None:
    """Why no sum can be taken over this float tensor, if none can."""
    size = peak(tensor)
    if not math.isfinite(size):
        return f"{label(name)} holds {'NaN' if math.isnan(size) else 'an infinity'}"
    if size > MAX_MAGNITUDE:
        return f"{label(name)} holds a value of size {size:.3g}; the limit is {MAX_MAGNITUDE:.0e}"
    return None


def first_values(tensors: Sequence[Any]) -> list[float]:
    """Each float tensor's first value, or zero if it is empty. A GPU is waited for only once."""
    if not tensors or not is_torch(tensors[0]):
        return [tensor.item(0) if tensor.size else 0.0 for tensor in tensors]
    import torch

    return torch.stack([tensor.reshape(-1)[:1].sum() for tensor in tensors]).tolist()


def is_mask(tensor: Any) -> bool:
    """Whether a float tensor holds markers, not weights: NaN, an infinity, or a size past the limit.

    float16's lowest value is within the limit, so it counts only beside nothing but zeros.
    """
    size = peak(tensor)
    if size == -HALF_MIN and dtype_of(tensor) == np.float16:
        return bool(((tensor == 0) | (tensor == HALF_MIN)).all())
    return not size <= MAX_MAGNITUDE


def is_trainable(value: Any) -> bool:
    """Whether an entry is an array of floats that sums and steps can be applied to."""
    return isinstance(value, np.ndarray | np.generic) and is_float(value.dtype) and not is_mask(value)


def is_copy(sent: Any, original: Any) -> bool:
    """Whether a tensor has the original's bits. Floats are compared in the precision that was sent."""
    if sent is original:
        return True
    if tuple(sent.shape) != tuple(original.shape):
        return False
    if is_torch(sent) != is_torch(original):
        sent = placed(sent, None)
        original = placed(original, None)
    if sent.dtype != original.dtype and not (is_float(dtype_of(sent)) and is_float(dtype_of(original))):
        return False
    if is_torch(sent):
        return bool(_torch_bytes(sent).equal(_torch_bytes(original.to(sent.device, sent.dtype))))
    if sent.dtype.hasobject:
        return _same_objects(sent.tolist(), original.tolist())
    return _same_on_host(sent.reshape(-1), original.reshape(-1))


def _same_on_host(sent: Array, original: Array) -> bool:
    start = 0
    stop = _GLANCE
    while start < len(sent):
        expected = original[start:stop]
        if expected.dtype != sent.dtype:
            expected = cast(expected, sent.dtype)
        if not _same_bytes(sent[start:stop], expected):
            return False
        start = stop
        stop += _CHUNK
    return True


def _same_bytes(left: Array, right: Array) -> bool:
    if len(left) > _GLANCE and left.itemsize in (1, 2, 4, 8):  # quicker than copying them out
        bits = f"u{left.itemsize}"
        return np.array_equal(left.view(bits), right.view(bits))
    return left.tobytes() == right.tobytes()


def _torch_bytes(tensor: Any) -> Any:
    """A dense tensor's values as bytes, on its device."""
    import torch

    plain = tensor.resolve_conj().resolve_neg().contiguous()
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8)


def cast(tensor: Any, dtype: np.dtype[Any]) -> Any:
    """A float tensor in another precision. What is too large for it becomes an infinity."""
    if is_torch(tensor):
        return tensor.to(to_torch(np.empty(0, dtype)).dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        return tensor.astype(dtype, copy=False)


def _same_objects(sent: Any, original: Any) -> bool:
    """Equality all the way down, under which NaN equals NaN and tensors are compared by their bits."""
    waiting = [(sent, original)]
    seen = {}  # containers may share parts, or hold themselves; keeping a pair keeps its ids its own
    while waiting:
        left, right = waiting.pop()
        if left is right or (id(left), id(right)) in seen:
            continue
        seen[id(left), id(right)] = left, right
        try:
            parts = _paired_parts(left, right)
        except Exception:  # an object's own comparison may raise anything
            return False
        if parts is None:
            return False
        waiting += parts
    return True


def _paired_parts(left: Any, right: Any) -> list[tuple[Any, Any]] | None:
    """The parts of two objects that remain to be compared, or None if the objects differ."""
    if all(is_torch(value) or isinstance(value, np.ndarray | np.generic) for value in (left, right)):
        try:
            return [] if is_copy(as_array(None, left), as_array(None, right)) else None
        except ModelError:
            return [(_tensor_parts(left), _tensor_parts(right))]
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return [(left[key], right[key]) for key in right] if left.keys() == right.keys() else None
    if type(left) is not type(right):
        return None
    if isinstance(left, list | tuple):
        return list(zip(left, right, strict=True)) if len(left) == len(right) else None
    if isinstance(left, float | complex):
        return [(repr(left), repr(right))]
    if isinstance(left, io.BytesIO):
        return [(left.getvalue(), right.getvalue())]
    if hasattr(left, "__dict__") and vars(left) and not callable(left):
        return [(vars(left), vars(right))]
    return [] if left == right else None


def _tensor_parts(tensor: Any) -> list[Any]:
    """What makes up a torch tensor that NumPy cannot hold."""
    import torch

    if tensor.is_nested:
        parts = list(tensor.unbind())
        return [tensor.dtype, *parts]
    if tensor.is_meta:
        parts = []
    elif tensor.is_quantized:
        parts = [tensor.int_repr(), tensor.dequantize()]
    elif tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        parts = [sparse.indices(), sparse.values()]
    else:
        parts = [_torch_bytes(tensor)]
        if tensor.dtype is torch.uint8:  # a subclass that hides its data; going on would never end
            raise TypeError("its values cannot be read")
    return [tensor.dtype, tensor.layout, tuple(tensor.shape), *parts]
