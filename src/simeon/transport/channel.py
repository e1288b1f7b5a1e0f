"""The coordinator's end of a round: ask many parties one thing, and keep track of who fell out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from simeon.errors import ModelError, QuorumError
from simeon.transport.messages import COORDINATOR, DECLINED, FAILED, Message, Transport
from simeon.types import NamedArrays

T = TypeVar("T")
Request = tuple[Mapping[str, Any], NamedArrays]


class Channel:
    """The coordinator's messages in one round, and who has been left out so far, with the reason."""

    def __init__(self, transport: Transport, round: int, banned: Sequence[str] = ()) -> None:
        """`banned` sites are never asked, so in every mode they count as having dropped out."""
        self._transport = transport
        self._banned = frozenset(banned)
        self.round = round
        self.rejected: dict[str, str] = dict.fromkeys(banned, "it is banned")

    def ask(self, kind: str, requests: Mapping[str, Request], read: Callable[[Message], T]) -> dict[str, T]:
        """What `read` makes of each party's answer. It raises a ModelError to leave the party out."""
        requests = {name: request for name, request in requests.items() if name not in self._banned}
        sent = [Message(COORDINATOR, name, self.round, kind, *request) for name, request in requests.items()]
        answers: dict[str, list[Message]] = {name: [] for name in requests}
        for answer in self._transport.exchange(sent) if sent else []:
            answers.get(answer.sender, []).append(answer)
        found = {}
        for name, own in answers.items():
            try:
                found[name] = read(self._only(own, kind))
            except ModelError as error:
                self.rejected.setdefault(name, str(error))
        return found

    def _only(self, answers: list[Message], kind: str) -> Message:
        if len(answers) != 1:
            raise ModelError("it replied twice" if answers else "it did not reply")
        if (answer := answers[0]).kind in (FAILED, DECLINED):
            raise ModelError(f"{answer.fields.get('reason')!s:.400}")
        if answer.round != self.round:
            raise ModelError("it replayed a message of another round")
        if answer.kind != kind:
            raise ModelError("its message is out of order")
        return answer

    def require(self, least: int, found: Mapping[str, Any] | Sequence[str], what: str) -> None:
        if len(found) < least:
            causes = "".join(f"; {name!r:.80}: {why}" for name, why in list(self.rejected.items())[:3])
            raise self.abandoned(f"the round needs {least} {what}, and has {len(found)}{causes}")

    def abandoned(self, reason: str) -> QuorumError:
        return QuorumError(reason, dict(self.rejected.items()))
