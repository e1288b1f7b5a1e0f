"""Check, bundle and hash the tensors of messages."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from simeon.errors import InvalidMessage
from simeon.types import Array, NamedArrays

Shapes = Mapping[str, tuple[Any, ...]]
"""For each tensor, its dtype and then its shape. A range stands for any length within it."""


def expect(tensors: NamedArrays, shapes: Shapes) -> NamedArrays:
    """Return the tensors, or raise an InvalidMessage unless they are just those that `shapes` describes.

    Every message is read through this, which bounds its size.
    """
    if tensors.keys() != shapes.keys():
        raise InvalidMessage("its message is malformed: it has the wrong parts")
    for name, (dtype, *shape) in shapes.items():
        array = tensors[name]
        if array.dtype != dtype or not _has_shape(array, shape):
            raise InvalidMessage(f"its message is malformed: {name!r} has the wrong type or size")
    return tensors


def _has_shape(array: Array, shape: Sequence[int | range]) -> bool:
    if array.ndim != len(shape):
        return False
    return all(
        length in allowed if isinstance(allowed, range) else length == allowed
        for length, allowed in zip(array.shape, shape, strict=True)
    )


def digest(*parts: Any) -> bytes:
    """Return the SHA-256 of some JSON data, bytes and mappings of tensors.

    Each part is hashed with its kind and its size, so no two lists of parts give the same input.
    """
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, Mapping):
            names = sorted(part)
            description = [(name, part[name].dtype.str, part[name].shape) for name in names]
            hasher.update(b"t" + digest(description))
            for name in names:
                hasher.update(np.ascontiguousarray(part[name]).reshape(-1).view(np.uint8).data)
        elif isinstance(part, bytes):
            hasher.update(b"b" + _with_length(part))
        else:
            hasher.update(b"j" + _with_length(json.dumps(part, sort_keys=True).encode()))
    return hasher.digest()


def _with_length(content: bytes) -> bytes:
    return len(content).to_bytes(8, "big") + content


def bytes_to_array(content: bytes) -> Array:
    """Return a read-only uint8 view of the bytes."""
    return np.frombuffer(content, np.uint8)


def rows_to_array(rows: Iterable[bytes], width: int) -> Array:
    """Join the byte strings, and return them as a uint8 matrix with `width` columns."""
    return bytes_to_array(b"".join(rows)).reshape(-1, width)


def json_to_array(data: Any) -> Array:
    """Return JSON data as an array, which is the form that a store can hold."""
    return bytes_to_array(json.dumps(data).encode())


def stored_json(store: NamedArrays, key: str) -> Any:
    """Return the JSON data that `json_to_array` put under a key, or None if the store has no such key."""
    return json.loads(store[key].tobytes()) if key in store else None


def bundle(parts: Mapping[str, NamedArrays], order: Sequence[str]) -> dict[str, Array]:
    """Put several parties' tensors in one mapping, each under its party's index in `order`."""
    tensors = {}
    for index, name in enumerate(order):
        for key, array in parts.get(name, {}).items():
            tensors[f"{index}/{key}"] = array
    return tensors


def unbundle(tensors: NamedArrays, order: Sequence[str]) -> dict[str, NamedArrays]:
    """Undo `bundle`. Tensors that belong to no party in `order` are dropped."""
    groups: dict[str, dict[str, Array]] = {}
    for key, array in tensors.items():
        prefix, _, rest = key.partition("/")
        groups.setdefault(prefix, {})[rest] = array
    return {name: groups[str(index)] for index, name in enumerate(order) if str(index) in groups}
