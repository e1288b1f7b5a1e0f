"""The coordinator's end of a round: ask many parties one thing, and keep track of who was left out."""

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, TypeVar

from simeon.errors import InvalidMessage, ModelError, QuorumError
from simeon.transport.messages import COORDINATOR, DECLINED, FAILED, Message, Transport
from simeon.types import NamedArrays

T = TypeVar("T")
Request = tuple[Mapping[str, Any], NamedArrays]
"""The fields and the tensors of a message to one party."""
BANNED = "it is banned"
_CAUSES_SHOWN = 3


class Channel:
    """The coordinator's messages in one round. `rejected` has who has been left out so far, and why."""

    def __init__(self, transport: Transport, round: int, banned: Sequence[str] = ()) -> None:
        """`banned` sites are never asked, so in every mode they count as having dropped out."""
        self._transport = transport
        self.banned = frozenset(banned)
        self.round = round
        self.rejected: dict[str, str] = dict.fromkeys(banned, BANNED)

    def ask(self, kind: str, requests: Mapping[str, Request], read: Callable[[Message], T]) -> dict[str, T]:
        """Send each party its request, and return what `read` makes of each reply, in the same order.

        A party is left out if it does not send exactly one reply to this step of this round, or if `read`
        raises an InvalidMessage or a ModelError.
        """
        messages = [
            Message(COORDINATOR, name, self.round, kind, fields, tensors)
            for name, (fields, tensors) in requests.items()
            if name not in self.banned
        ]
        if not messages:
            return {}
        replies: dict[str, list[Message]] = {message.recipient: [] for message in messages}
        for reply in self._transport.exchange(messages):
            if reply.sender in replies:
                replies[reply.sender].append(reply)
        results = {}
        for name, party_replies in replies.items():
            try:
                results[name] = read(self._single_reply(party_replies, kind))
            except (InvalidMessage, ModelError) as error:
                self.rejected.setdefault(name, str(error))
        return results

    def _single_reply(self, replies: list[Message], kind: str) -> Message:
        """Return a party's one proper reply, or raise an InvalidMessage that says what came instead."""
        if not replies:
            raise InvalidMessage("it did not reply")
        if len(replies) > 1:
            raise InvalidMessage("it replied twice")
        reply = replies[0]
        if reply.kind in (FAILED, DECLINED):
            raise InvalidMessage(f"{reply.fields.get('reason')!s:.400}")
        if reply.round != self.round:
            raise InvalidMessage("it replayed a message of another round")
        if reply.kind != kind:
            raise InvalidMessage("its message is out of order")
        return reply

    def require(self, least: int, replies: Sized, what: str) -> None:
        """Raise a QuorumError unless there are `least` replies. `what` names them, as "sites" does."""
        if len(replies) >= least:
            return
        # Bans come last, so that they do not crowd out what went wrong in this round.
        names = sorted(self.rejected, key=lambda name: name in self.banned)[:_CAUSES_SHOWN]
        causes = "".join(f"; {name!r:.80}: {self.rejected[name]}" for name in names)
        raise self.abandoned(f"the round needs {least} {what}, and has {len(replies)}{causes}")

    def abandoned(self, reason: str) -> QuorumError:
        """Return the error that abandons this round, with everyone who has been left out."""
        return QuorumError(reason, dict(self.rejected.items()))
