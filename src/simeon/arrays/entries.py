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

HALF_MIN = float(np.finfo(np.float16).min)  # what attention masks hold in float16, in place of -∞

_SIGN_BIT = 0x8000  # of a 16-bit float
_FIRST_CHUNK_VALUES = 64  # compared first, since tensors that differ mostly do so at once
_CHUNK_VALUES = 1 << 18  # compared at a time after that


def max_magnitude(tensor: Any) -> float:
    """Return the largest absolute value in a float tensor: NaN if it holds one, and zero if it is empty."""
    if not math.prod(tensor.shape):
        return 0.0
    if is_torch(tensor):
        return float(tensor.abs().max())
    if tensor.itemsize == 2:  # NumPy is slow with narrow floats, whose bits are in order of size
        positive_bits = int(tensor.view(np.int16).max())
        negative_bits = int(tensor.view(np.uint16).max()) - _SIGN_BIT
        largest_bits = np.array(max(positive_bits, negative_bits), np.uint16)
        return float(largest_bits.view(tensor.dtype).item())
    return abs(max(float(tensor.max()), -float(tensor.min())))


def value_fault(name: Hashable, tensor: Any) -> str | None:
    """Return why no sum can be taken over this float tensor, or None if one can."""
    magnitude = max_magnitude(tensor)
    if math.isnan(magnitude):
        return f"{label(name)} holds NaN"
    if math.isinf(magnitude):
        return f"{label(name)} holds an infinity"
    if magnitude > MAX_MAGNITUDE:
        return f"{label(name)} holds a value of size {magnitude:.3g}; the limit is {MAX_MAGNITUDE:.0e}"
    return None


def first_values(tensors: Sequence[Any]) -> list[float]:
    """Return each float tensor's first value, or zero if it is empty. A GPU is waited for only once."""
    if not tensors or not is_torch(tensors[0]):
        return [tensor.item(0) if tensor.size else 0.0 for tensor in tensors]
    import torch

    return torch.stack([tensor.reshape(-1)[:1].sum() for tensor in tensors]).tolist()


def is_mask(tensor: Any) -> bool:
    """Return whether a float tensor holds markers, not weights: NaN, an infinity, or a size past the limit.

    float16's lowest value is within the limit, so it counts only beside nothing but zeros.
    """
    magnitude = max_magnitude(tensor)
    if magnitude == -HALF_MIN and dtype_of(tensor) == np.float16:
        return bool(((tensor == 0) | (tensor == HALF_MIN)).all())
    return math.isnan(magnitude) or magnitude > MAX_MAGNITUDE


def is_trainable(value: Any) -> bool:
    """Return whether an entry is a NumPy array of floats that sums and steps can be applied to."""
    return isinstance(value, np.ndarray | np.generic) and is_float(value.dtype) and not is_mask(value)


def cast(tensor: Any, dtype: np.dtype[Any]) -> Any:
    """Return a float tensor in another precision. What is too large for that becomes an infinity."""
    if is_torch(tensor):
        torch_dtype = to_torch(np.empty(0, dtype)).dtype
        return tensor.to(torch_dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        return tensor.astype(dtype, copy=False)


def is_copy(sent: Any, original: Any) -> bool:
    """Return whether a tensor has the original's bits. Floats are compared in the precision that was sent."""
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
        expected = original.to(sent.device, sent.dtype)
        return bool(_torch_bytes(sent).equal(_torch_bytes(expected)))
    if sent.dtype.hasobject:
        return _same_objects(sent.tolist(), original.tolist())
    return _same_vectors(sent.reshape(-1), original.reshape(-1))


def _same_vectors(sent: Array, original: Array) -> bool:
    """Compare two NumPy vectors as `is_copy` does, a chunk at a time."""
    start = 0
    stop = _FIRST_CHUNK_VALUES
    while start < len(sent):
        expected = original[start:stop]
        if expected.dtype != sent.dtype:
            expected = cast(expected, sent.dtype)
        if not _same_bytes(sent[start:stop], expected):
            return False
        start = stop
        stop += _CHUNK_VALUES
    return True


def _same_bytes(left: Array, right: Array) -> bool:
    if len(left) > _FIRST_CHUNK_VALUES and left.itemsize in (1, 2, 4, 8):  # quicker than copying them out
        unsigned = f"u{left.itemsize}"
        return np.array_equal(left.view(unsigned), right.view(unsigned))
    return left.tobytes() == right.tobytes()


def _torch_bytes(tensor: Any) -> Any:
    """Return a dense tensor's values as bytes, on its device."""
    import torch

    contiguous = tensor.resolve_conj().resolve_neg().contiguous()
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def _same_objects(sent: Any, original: Any) -> bool:
    """Return whether two objects are equal all the way down. NaN equals NaN, and tensors go by their bits."""
    pending = [(sent, original)]
    # Containers may share parts, or hold themselves. A pair is kept, so that its ids cannot be reused.
    visited = {}
    while pending:
        left, right = pending.pop()
        ids = (id(left), id(right))
        if left is right or ids in visited:
            continue
        visited[ids] = (left, right)
        try:
            parts = _pair_parts(left, right)
        except Exception:  # an object's own comparison may raise anything
            return False
        if parts is None:
            return False
        pending += parts
    return True


def _pair_parts(left: Any, right: Any) -> list[tuple[Any, Any]] | None:
    """Return the parts of two objects that remain to be compared, or None if the objects differ."""
    if _is_tensor(left) and _is_tensor(right):
        try:
            return [] if is_copy(as_array(None, left), as_array(None, right)) else None
        except ModelError:
            return [(_tensor_parts(left), _tensor_parts(right))]
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        if left.keys() != right.keys():
            return None
        return [(left[key], right[key]) for key in right]
    if type(left) is not type(right):
        return None
    if isinstance(left, list | tuple):
        if len(left) != len(right):
            return None
        return list(zip(left, right, strict=True))
    if isinstance(left, float | complex):
        return [(repr(left), repr(right))]
    if isinstance(left, io.BytesIO):
        return [(left.getvalue(), right.getvalue())]
    if hasattr(left, "__dict__") and vars(left) and not callable(left):
        return [(vars(left), vars(right))]
    return [] if left == right else None


def _is_tensor(value: Any) -> bool:
    return is_torch(value) or isinstance(value, np.ndarray | np.generic)


def _tensor_parts(tensor: Any) -> list[Any]:
    """Return what makes up a torch tensor that NumPy cannot hold."""
    import torch

    if tensor.is_nested:
        return [tensor.dtype, *tensor.unbind()]
    if tensor.is_meta:
        parts = []
    elif tensor.is_quantized:
        parts = [tensor.int_repr(), tensor.dequantize()]
    elif tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        parts = [sparse.indices(), sparse.values()]
    elif tensor.dtype is torch.uint8:  # a subclass that hides its data; going on would never end
        raise TypeError("its values cannot be read")
    else:
        parts = [_torch_bytes(tensor)]
    return [tensor.dtype, tensor.layout, tuple(tensor.shape), *parts]
