"""Check, bundle and hash the tensors of messages."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from simeon.errors import ModelError, RefusalError
from simeon.transport.messages import Message, Store
from simeon.types import Array, NamedArrays

Shapes = Mapping[str, tuple[Any, ...]]
"""For each tensor, its dtype and then its shape. A range stands for any length within it."""


def expect(tensors: NamedArrays, shapes: Shapes) -> NamedArrays:
    """These tensors and no others. Every message is read through this, which bounds its size."""
    if tensors.keys() != shapes.keys():
        raise ModelError("its message is malformed: it has the wrong parts")
    for name, (dtype, *shape) in shapes.items():
        array = tensors[name]
        fits = array.ndim == len(shape) and all(
            n in wanted if isinstance(wanted, range) else n == wanted
            for n, wanted in zip(array.shape, shape, strict=True)
        )
        if array.dtype != dtype or not fits:
            raise ModelError(f"its message is malformed: {name!r} has the wrong type or size")
    return tensors


def digest(*parts: Any) -> bytes:
    """SHA-256 of JSON data, bytes and mappings of tensors, with no two inputs alike."""
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, Mapping):
            names = sorted(part)
            hashed.update(b"t" + digest([(name, part[name].dtype.str, part[name].shape) for name in names]))
            for name in names:
                hashed.update(np.ascontiguousarray(part[name]).reshape(-1).view(np.uint8).data)
        else:
            raw = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
            hashed.update((b"b" if raw is part else b"j") + len(raw).to_bytes(8, "big") + raw)
    return hashed.digest()


def bytes_to_array(content: bytes) -> Array:
    return np.frombuffer(content, np.uint8)


def rows_to_array(rows: Iterable[bytes], width: int) -> Array:
    return bytes_to_array(b"".join(rows)).reshape(-1, width)


def json_to_array(data: Any) -> Array:
    """JSON data, in a form that a store can hold."""
    return bytes_to_array(json.dumps(data).encode())


def stored_json(store: NamedArrays, key: str) -> Any:
    return json.loads(store[key].tobytes()) if key in store else None


def bundle(parts: Mapping[str, NamedArrays], order: Sequence[str]) -> dict[str, Array]:
    """Several parties' tensors in one message."""
    return {f"{i}/{key}": array for i, name in enumerate(order) for key, array in parts.get(name, {}).items()}


def unbundle(tensors: NamedArrays, order: Sequence[str]) -> dict[str, dict[str, Array]]:
    groups: dict[str, dict[str, Array]] = {}
    for key, array in tensors.items():
        index, _, rest = key.partition("/")
        groups.setdefault(index, {})[rest] = array
    return {name: groups[str(i)] for i, name in enumerate(order) if str(i) in groups}


def in_order(
    steps: Mapping[str, Callable[[Store, Message], NamedArrays | None]],
) -> Callable[[Store, Message], list[Message]]:
    """A party that takes these steps in this order, each once a round. A step that refuses ends its round."""
    kinds = list(steps)

    def party(store: Store, message: Message) -> list[Message]:
        due = stored_json(store, "round/due")
        if message.kind != kinds[0] and (
            message.kind not in steps or due != [message.round, kinds.index(message.kind)]
        ):
            raise RefusalError("that step is out of order, or repeated")
        if message.kind != kinds[0]:
            del store["round/due"]
        try:
            answer = steps[message.kind](store, message)
        except ModelError as error:
            raise RefusalError(f"the coordinator's request is not sound ({error})") from None
        if answer is None:
            return []
        store["round/due"] = json_to_array([message.round, kinds.index(message.kind) + 1])
        return [message.reply(message.kind, {}, answer)]

    return party
