"""Parties' messages inside Flower's. One of Flower's holds all that goes to, or comes from, one node."""

import json
from collections.abc import Sequence

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import TypeAdapter, ValidationError

from simeon.errors import ModelError
from simeon.integrations.flower.records import read_arrays, write_arrays
from simeon.limits import MAX_HEADER_BYTES
from simeon.transport.messages import Head, Message

MESSAGE_TYPE = "query.step"
_HEAD = "simeon"
_HEADS = TypeAdapter(list[Head])


def pack(messages: Sequence[Message], fingerprint: str, packed: dict[int, Array] | None = None) -> RecordDict:
    """`packed` lets many messages share one copy of the same tensor."""
    packed = {} if packed is None else packed
    heads = [message.head for message in messages]
    content = RecordDict({_HEAD: ConfigRecord({"app": fingerprint, "messages": json.dumps(heads)})})
    for index, message in enumerate(messages):
        fresh = {name: array for name, array in message.tensors.items() if id(array) not in packed}
        packed |= {id(fresh[name]): array for name, array in write_arrays(fresh).items()}
        content[str(index)] = ArrayRecord(
            {name: packed[id(array)] for name, array in message.tensors.items()}
        )
    return content


def _head(content: object) -> ConfigRecord:
    head = content.get(_HEAD) if isinstance(content, RecordDict) else None
    return head if isinstance(head, ConfigRecord) else ConfigRecord()


def fingerprint_of(content: RecordDict) -> object:
    """Of the app that the sender says it runs."""
    return _head(content).get("app")


def unpack(content: RecordDict) -> list[Message]:
    text = _head(content).get("messages")
    if not isinstance(text, str) or len(text) > MAX_HEADER_BYTES:
        raise ModelError(f"its message has no header, or one of over {MAX_HEADER_BYTES:,} bytes")
    try:
        heads = _HEADS.validate_json(text, strict=True)
    except ValidationError:
        raise ModelError("its message has a malformed header") from None
    records = (content.get(str(index)) for index in range(len(heads)))
    return [
        Message(*head, read_arrays(record) if isinstance(record, ArrayRecord) else {})
        for head, record in zip(heads, records, strict=True)
    ]
