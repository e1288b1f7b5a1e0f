"""Pack parties' messages into Flower's. One Flower message holds all that goes to or comes from a node."""

import json
from collections.abc import Sequence

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import TypeAdapter, ValidationError

from simeon.errors import InvalidMessage
from simeon.integrations.flower.records import read_arrays, write_arrays
from simeon.limits import MAX_HEADER_BYTES
from simeon.transport.messages import Head, Message

MESSAGE_TYPE = "query.step"
_HEADER_KEY = "simeon"
_HEADS = TypeAdapter(list[Head])


def pack(messages: Sequence[Message], fingerprint: str, cache: dict[int, Array] | None = None) -> RecordDict:
    """Return the content of a Flower message: a header, and a record of tensors for each of `messages`.

    `fingerprint` identifies the sender's app. `cache` holds the tensors that are already serialised, by
    their `id`, so that many calls can share one copy of the same tensor.
    """
    if cache is None:
        cache = {}
    heads = [message.head for message in messages]
    header = ConfigRecord({"app": fingerprint, "messages": json.dumps(heads)})
    content = RecordDict({_HEADER_KEY: header})
    for index, message in enumerate(messages):
        uncached = {name: array for name, array in message.tensors.items() if id(array) not in cache}
        for name, serialized in write_arrays(uncached).items():
            cache[id(uncached[name])] = serialized
        content[str(index)] = ArrayRecord({name: cache[id(array)] for name, array in message.tensors.items()})
    return content


def unpack(content: RecordDict) -> list[Message]:
    """Return the messages that `pack` was given. Raises `InvalidMessage` if the content is malformed."""
    text = _header(content).get("messages")
    if not isinstance(text, str) or len(text) > MAX_HEADER_BYTES:
        raise InvalidMessage(f"its message has no header, or one of over {MAX_HEADER_BYTES:,} bytes")
    try:
        heads = _HEADS.validate_json(text, strict=True)
    except ValidationError:
        raise InvalidMessage("its message has a malformed header") from None
    messages = []
    for index, head in enumerate(heads):
        record = content.get(str(index))
        tensors = read_arrays(record) if isinstance(record, ArrayRecord) else {}
        messages.append(Message(*head, tensors))
    return messages


def fingerprint_of(content: RecordDict) -> object:
    """Return the fingerprint of the app that the sender says it runs, or None if it names none."""
    return _header(content).get("app")


def _header(content: object) -> ConfigRecord:
    """Return the header, or an empty one if the sender put something else in its place."""
    header = content.get(_HEADER_KEY) if isinstance(content, RecordDict) else None
    return header if isinstance(header, ConfigRecord) else ConfigRecord()
