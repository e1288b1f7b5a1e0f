"""Collect replies from a SuperLink so that no node can crash the run, stall it or pose as another."""

import math
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any, cast

import httpx
from flwr.app import Error, Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from simeon.integrations.flower.internals import is_superlink_grid, set_reply_origin

GRACE_SECONDS = 10.0
"""How long past the deadline a pull is awaited, while no other one ends."""
_POLL_SECONDS = 0.25  # the shortest pause between pulls for one reply
_MAX_PULLS_PER_SECOND = 40  # for all replies together
_TRIES_AFTER_DEADLINE = 3


def make_fault_tolerant(grid: Grid) -> Grid:
    """Return a grid that pulls each reply on its own.

    A grid in memory has no parser and no network to guard against, and is returned as it is.
    """
    if is_superlink_grid(grid):
        return cast(Grid, _FaultTolerantGrid(grid))
    return grid


def describe_error(reply: Message) -> str:
    """Say why a node's reply is an error. The node may have written the reason, so that is cut short."""
    if reply.error.code == ErrorCode.NODE_UNAVAILABLE:
        return "it went offline"
    if reply.error.code in (ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE):
        return "it missed the deadline"
    if reply.error.code == ErrorCode.MOD_FAILED_PRECONDITION:
        return f"it refused: {reply.error.reason!s:.300}"
    return f"it failed: {reply.error.reason!s:.300}"


class _FaultTolerantGrid:
    """Wraps a grid, and replaces its `send_and_receive`.

    Flower pulls all replies in one batch. One that does not parse then ends the run, one that is half
    uploaded holds it for over an hour, and each names its own sender.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        """Send the messages, and return the replies that reach the SuperLink within `timeout` seconds."""
        messages = list(messages)
        message_ids = self._grid.push_messages(messages)
        sent = {}
        for message_id, message in zip(message_ids, messages, strict=False):
            if message_id:
                sent[message_id] = message
        return _ReplyCollector(self._grid, sent, math.inf if timeout is None else timeout).collect()


class _ReplyCollector:
    """Pulls the replies to some messages, each in a thread of its own.

    The deadline is for a reply to reach the SuperLink, not for us to fetch it. So each is pulled
    once more when the deadline has passed, and pulls that are under way may finish.
    """

    def __init__(self, grid: Grid, sent: Mapping[str, Message], timeout: float) -> None:
        self._grid = grid
        self._sent = sent
        self._timeout = timeout
        self._start = time.monotonic()
        self._deadline = self._start + timeout
        self._stop = threading.Event()
        self._last_pull_end = self._start
        self._pull_starts = dict.fromkeys(sent, self._start)
        self._replies: dict[str, Message] = {}
        self._connection_error: Exception | None = None

    def collect(self) -> list[Message]:
        """Return the replies that came in time. Raises `httpx.ConnectError` if the SuperLink is gone."""
        threads = {
            message_id: threading.Thread(target=self._poll, args=[message_id], daemon=True)
            for message_id in self._sent
        }
        try:
            for thread in threads.values():
                thread.start()
            for message_id, thread in threads.items():
                while thread.is_alive() and time.monotonic() < self._give_up_time(message_id):
                    thread.join(_POLL_SECONDS)
        finally:
            self._stop.set()
        if self._connection_error is not None:
            raise self._connection_error
        # A thread that was given up on may still add its reply, hence the copy.
        return list(self._replies.copy().values())

    def _give_up_time(self, message_id: str) -> float:
        """Return when to stop waiting for the pull of one reply.

        A slow pull looks like that of a half-uploaded reply, so it gets as long as its node had.
        """
        quiet_since = max(self._deadline, self._last_pull_end)
        return max(quiet_since + GRACE_SECONDS, self._pull_starts[message_id] + self._timeout)

    def _poll(self, message_id: str) -> None:
        """Pull until the reply is there, or a pull that began after the deadline has found nothing."""
        tries_left = _TRIES_AFTER_DEADLINE
        while tries_left and not self._stop.is_set():
            pull_start = time.monotonic()
            self._pull_starts[message_id] = pull_start
            is_late = pull_start >= self._deadline
            try:
                if self._pull(message_id) or is_late:
                    return
            except httpx.ConnectError as error:
                self._connection_error = error
                return
            except httpx.HTTPError:
                if is_late:
                    tries_left -= 1
            self._stop.wait(_POLL_SECONDS if is_late else self._pause_seconds())

    def _pull(self, message_id: str) -> bool:
        """Ask for one reply, and return whether it was there."""
        message = self._sent[message_id]
        try:
            replies = list(self._grid.pull_messages([message_id]))
        except httpx.HTTPError:
            raise
        except Exception:  # Flower's parsers raise whatever the bytes lead them to
            replies = [Message(Error(ErrorCode.UNKNOWN, "its reply is malformed"), reply_to=message)]
        self._last_pull_end = time.monotonic()
        if not replies:
            return False
        set_reply_origin(replies[0], message.metadata.dst_node_id, message_id)
        self._replies[message_id] = replies[0]
        return True

    def _pause_seconds(self) -> float:
        """Return a pause that is short at first, then spares the SuperLink, and never passes the deadline."""
        now = time.monotonic()
        outstanding = len(self._sent) - len(self._replies)
        rate_limited_pause = outstanding / _MAX_PULLS_PER_SECOND
        pause = max(_POLL_SECONDS, min(rate_limited_pause, now - self._start))
        return max(0, min(pause, self._deadline - now))
