"""Carry any protocol's messages over a Flower grid, and answer them at a node."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from flwr.app import Array, Error
from flwr.app import Message as Envelope
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from simeon.errors import ModelError
from simeon.integrations.flower.grid import GRACE, failure, guarded
from simeon.integrations.flower.wire import MESSAGE_TYPE, fingerprint_of, pack, unpack
from simeon.transport.messages import Message, failed, respond


class GridTransport:
    """`nodes` gives the node of each party that is online, whatever its role."""

    def __init__(
        self, grid: Grid, nodes: Callable[[], Mapping[str, int]], fingerprint: str, deadline: float
    ) -> None:
        self._grid, self._nodes = guarded(grid), nodes
        self._fingerprint, self._deadline = fingerprint, deadline

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        """A party that gives no answer is reported by a `failed` message in its name."""
        nodes, packed = self._nodes(), dict[int, Array]()
        post: dict[str, list[Message]] = {}
        for message in messages:
            post.setdefault(message.recipient, []).append(message)
        # They expire, so that a straggler does not go on to work on rounds that are over.
        # A reply expires with its message, which must therefore outlive the last look for it.
        lifetime = self._deadline + GRACE
        envelopes = {
            name: Envelope(pack(own, self._fingerprint, packed), nodes[name], MESSAGE_TYPE, ttl=lifetime)
            for name, own in post.items()
            if name in nodes
        }
        replies = (
            self._grid.send_and_receive(list(envelopes.values()), timeout=self._deadline) if envelopes else []
        )
        by_node = {reply.metadata.src_node_id: reply for reply in replies}
        answers = []
        for name, (first, *_) in post.items():
            try:
                if name not in nodes:
                    raise ModelError("it was offline")
                if (reply := by_node.get(nodes[name])) is None:
                    raise ModelError("it missed the deadline")
                if reply.has_error():
                    raise ModelError(failure(reply))
                answers += [replace(message, sender=name) for message in unpack(reply.content)]
            except ModelError as error:
                answers.append(failed(first, str(error)))
        return answers


def answer(envelope: Envelope, fingerprint: str, step: Callable[[Message], Sequence[Message]]) -> Envelope:
    """A node's reply. Only a refusal's words leave the node: other errors may quote its data."""
    if not envelope.has_content() or fingerprint_of(envelope.content) != fingerprint:
        reason = "the coordinator's app or roster is not the one that this site pinned"
        return Envelope(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=envelope)
    answers = [answer for message in unpack(envelope.content) for answer in respond(step, message)]
    return Envelope(pack(answers, fingerprint), reply_to=envelope)
