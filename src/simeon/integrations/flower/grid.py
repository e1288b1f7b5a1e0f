"""Send and receive through a SuperLink, whatever the nodes do."""

import math
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any, cast

import httpx
from flwr.app import Error, Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.superlink.grid import HttpGrid

GRACE = 10.0  # seconds past the deadline for which a pull is awaited, while no other one ends
_POLL = 0.25  # seconds between looks for one reply
_POLLS_A_SECOND = 40  # for all replies together
_LAST_TRIES = 3  # at the look that follows the deadline


class _Collection:
    """Pulls the replies to some messages, each in a thread of its own.

    The deadline is for a reply to reach the SuperLink, not for us to fetch it. So each is looked
    for once more when the deadline has passed, and pulls that are under way may finish.
    """

    def __init__(self, grid: Grid, sent: Mapping[str, Message], timeout: float) -> None:
        self._grid = grid
        self._sent = sent
        self._timeout = timeout
        self._start = time.monotonic()
        self._deadline = self._start + timeout
        self._over = threading.Event()
        self._last_answer = self._start
        self._pull_began = dict.fromkeys(sent, self._start)
        self._replies: dict[str, Message] = {}
        self._disconnection: Exception | None = None

    def collect(self) -> list[Message]:
        threads = {key: threading.Thread(target=self._watch, args=[key], daemon=True) for key in self._sent}
        try:
            for thread in threads.values():
                thread.start()
            for identifier, thread in threads.items():
                while thread.is_alive() and time.monotonic() < self._give_up_at(identifier):
                    thread.join(_POLL)
        finally:
            self._over.set()
        if self._disconnection is not None:
            raise self._disconnection
        return list(self._replies.copy().values())

    def _give_up_at(self, identifier: str) -> float:
        """A slow pull looks like that of a half-uploaded reply. It gets as long as its node had."""
        quiet_since = max(self._deadline, self._last_answer)
        return max(quiet_since + GRACE, self._pull_began[identifier] + self._timeout)

    def _watch(self, identifier: str) -> None:
        tries = _LAST_TRIES
        while tries and not self._over.is_set():
            began = time.monotonic()
            self._pull_began[identifier] = began
            late = began >= self._deadline
            try:
                if self._pull(identifier) or late:
                    return
            except httpx.ConnectError as error:
                self._disconnection = error
                return
            except httpx.HTTPError:
                if late:
                    tries -= 1
            self._over.wait(_POLL if late else self._pause())

    def _pull(self, identifier: str) -> bool:
        """Look for one reply, and say whether it was there."""
        sent = self._sent[identifier]
        try:
            found = list(self._grid.pull_messages([identifier]))
        except httpx.HTTPError:
            raise
        except Exception:  # Flower's parsers raise whatever the bytes lead them to
            found = [Message(Error(ErrorCode.UNKNOWN, "its reply is malformed"), reply_to=sent)]
        self._last_answer = time.monotonic()
        if found:
            truth = {"_src_node_id": sent.metadata.dst_node_id, "_reply_to_message_id": identifier}
            vars(found[0].metadata).update(truth)
            self._replies[identifier] = found[0]
        return bool(found)

    def _pause(self) -> float:
        """Short at first, then long enough to spare the SuperLink, and never past the deadline."""
        now = time.monotonic()
        sparing = (len(self._sent) - len(self._replies)) / _POLLS_A_SECOND
        pause = max(_POLL, min(sparing, now - self._start))
        return max(0, min(pause, self._deadline - now))


class _Guarded:
    """Flower pulls replies in one batch. One that does not parse ends the run, one that is half
    uploaded holds it for over an hour, and each names its own sender. Here each is pulled alone."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        messages = list(messages)
        pushed = zip(self._grid.push_messages(messages), messages, strict=False)
        sent = {identifier: message for identifier, message in pushed if identifier}
        return _Collection(self._grid, sent, math.inf if timeout is None else timeout).collect()


def guarded(grid: Grid) -> Grid:
    """A grid in memory has no parser and no network to guard against."""
    return cast(Grid, _Guarded(grid)) if isinstance(grid, HttpGrid) else grid


def failure(reply: Message) -> str:
    """Why a node's reply is an error. The node may have written the reason, so it is cut short."""
    if reply.error.code == ErrorCode.NODE_UNAVAILABLE:
        return "it went offline"
    if reply.error.code in (ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE):
        return "it missed the deadline"
    if reply.error.code == ErrorCode.MOD_FAILED_PRECONDITION:
        return f"it refused: {reply.error.reason!s:.300}"
    return f"it failed: {reply.error.reason!s:.300}"
