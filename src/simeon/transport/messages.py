"""What parties send one another, and what a party is.

A party is a step: (store, message) → messages. It keeps nothing in memory between messages, because a
deployment may start a new process for each. The coordinator relays all that parties send to one another.
Simulation and deployment differ only in the transport.
"""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from simeon.errors import RefusalError, RepeatError
from simeon.types import Array

COORDINATOR = "coordinator"
FAILED = "failed"
"""The kind of a reply which says that the party refused, or could not be reached."""
DECLINED = "declined"
"""The kind of a reply which says that the party has taken part in that round before."""
Head = tuple[str, str, int, str, dict[str, Any]]
"""A message's sender, recipient, round, kind and fields."""


@dataclass(frozen=True)
class Message:
    """A request from the coordinator to a party, or that party's reply."""

    sender: str
    recipient: str
    round: int
    kind: str
    """The name of the step that is asked for, or answered."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """JSON data."""
    tensors: Mapping[str, Array] = field(default_factory=dict)

    @property
    def head(self) -> Head:
        """Everything but the tensors, as JSON data."""
        return self.sender, self.recipient, self.round, self.kind, dict(self.fields)

    def reply(self, kind: str, fields: Mapping[str, Any], tensors: Mapping[str, Array]) -> "Message":
        """Return a message back to this one's sender, in the same round."""
        return Message(self.recipient, self.sender, self.round, kind, fields, tensors)


Store = MutableMapping[str, Array]
"""What a party keeps. Whoever runs the party makes it durable. Its arrays are replaced, never changed."""
Party = Callable[[Store, Message], Iterable[Message]]
"""A function that takes a party's store and one request, and returns the party's replies."""


class Transport(Protocol):
    """A way to deliver messages: within this process, say, or over a network."""

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        """Deliver the messages, and return the replies, each under the name of its true sender."""


def failure_reply(request: Message, reason: str) -> Message:
    """Return the message that a transport brings back in place of a reply to `request`."""
    return Message(request.recipient, COORDINATOR, request.round, FAILED, {"reason": reason})


def respond(step: Callable[[Message], Iterable[Message]], message: Message) -> list[Message]:
    """Run a party's step on a message, and return its replies, or one that says why it refused."""
    try:
        return list(step(message))
    except RepeatError as error:
        return [message.reply(DECLINED, {"reason": str(error)}, {})]
    except RefusalError as error:
        return [failure_reply(message, f"it refused: {error}")]
