"""A party is a step: (store, message) → messages.

It keeps nothing in memory between messages, because a deployment may start a new process for
each. The coordinator passes on all that parties say to one another. Simulation and deployment differ
only in the carrier.
"""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from simeon.errors import RefusalError, RepeatError
from simeon.types import Array

COORDINATOR = "coordinator"
FAILED, DECLINED = "failed", "declined"
Head = tuple[str, str, int, str, dict[str, Any]]


@dataclass(frozen=True)
class Message:
    sender: str
    recipient: str
    round: int
    kind: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    """JSON data."""
    tensors: Mapping[str, Array] = field(default_factory=dict)

    @property
    def head(self) -> Head:
        """All but the tensors, as JSON data."""
        return self.sender, self.recipient, self.round, self.kind, dict(self.fields)

    def reply(self, kind: str, fields: Mapping[str, Any], tensors: Mapping[str, Array]) -> "Message":
        return Message(self.recipient, self.sender, self.round, kind, fields, tensors)


def failed(message: Message, reason: str) -> Message:
    """What a carrier brings back in place of an answer to `message`."""
    return Message(message.recipient, COORDINATOR, message.round, FAILED, {"reason": reason})


def respond(step: Callable[[Message], Iterable[Message]], message: Message) -> list[Message]:
    """A party's answers, or else its refusal."""
    try:
        return list(step(message))
    except RepeatError as error:
        return [message.reply(DECLINED, {"reason": str(error)}, {})]
    except RefusalError as error:
        return [failed(message, f"it refused: {error}")]


Store = MutableMapping[str, Array]
"""What a party keeps. Whoever runs the party makes it durable. Its arrays are replaced, never changed."""
Party = Callable[[Store, Message], Iterable[Message]]


class Transport(Protocol):
    """Takes messages to parties, and brings back theirs, each with its true sender."""

    def exchange(self, messages: Sequence[Message]) -> list[Message]: ...
