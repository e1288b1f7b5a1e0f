"""Deliver any protocol's messages over a Flower grid, and answer them at a node."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from flwr.app import Array, Error
from flwr.app import Message as FlowerMessage
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from simeon.errors import InvalidMessage, ModelError
from simeon.integrations.flower.grid import GRACE_SECONDS, describe_error, make_fault_tolerant
from simeon.integrations.flower.wire import MESSAGE_TYPE, fingerprint_of, pack, unpack
from simeon.transport.messages import Message, failure_reply, respond


class GridTransport:
    """The transport of a deployment, in which each party is a Flower node."""

    def __init__(
        self, grid: Grid, nodes: Callable[[], Mapping[str, int]], fingerprint: str, deadline: float
    ) -> None:
        """Send over `grid`, and give each party `deadline` seconds to answer.

        `nodes` returns the node id of each party that is online, whatever its role. `fingerprint`
        identifies the coordinator's app, which a party compares with the one that it pinned.
        """
        self._grid = make_fault_tolerant(grid)
        self._nodes = nodes
        self._fingerprint = fingerprint
        self._deadline = deadline

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        """Send the messages and return the answers. A party with none gets a `failed` message in its name."""
        node_ids = self._nodes()
        by_party: dict[str, list[Message]] = {}
        for message in messages:
            by_party.setdefault(message.recipient, []).append(message)
        replies = self._send_and_receive(by_party, node_ids)

        answers = []
        for party, sent in by_party.items():
            try:
                if party not in node_ids:
                    raise InvalidMessage("it was offline")
                answers += _read_reply(party, replies.get(node_ids[party]))
            except (InvalidMessage, ModelError) as error:
                answers.append(failure_reply(sent[0], str(error)))
        return answers

    def _send_and_receive(
        self, by_party: Mapping[str, Sequence[Message]], node_ids: Mapping[str, int]
    ) -> dict[int, FlowerMessage]:
        """Send one Flower message to each party that is online, and return the replies by node id."""
        # Messages expire, so that a straggler does not go on to work on rounds that are over.
        # A reply expires with its message, which must therefore outlive the last pull for it.
        lifetime = self._deadline + GRACE_SECONDS
        tensor_cache: dict[int, Array] = {}
        envelopes = []
        for party, messages in by_party.items():
            if party in node_ids:
                content = pack(messages, self._fingerprint, tensor_cache)
                envelopes.append(FlowerMessage(content, node_ids[party], MESSAGE_TYPE, ttl=lifetime))
        if not envelopes:
            return {}
        replies = self._grid.send_and_receive(envelopes, timeout=self._deadline)
        return {reply.metadata.src_node_id: reply for reply in replies}


def _read_reply(party: str, reply: FlowerMessage | None) -> list[Message]:
    """Return the messages in a party's reply, under its true name.

    Raises `InvalidMessage` if there is no proper reply, and `ModelError` if its tensors cannot be read.
    """
    if reply is None:
        raise InvalidMessage("it missed the deadline")
    if reply.has_error():
        raise InvalidMessage(describe_error(reply))
    return [replace(message, sender=party) for message in unpack(reply.content)]


def answer(
    envelope: FlowerMessage, fingerprint: str, step: Callable[[Message], Sequence[Message]]
) -> FlowerMessage:
    """Pass each message in `envelope` to a party's `step`, and return the node's reply.

    The reply is an error unless the coordinator runs the app with this `fingerprint`. Only a refusal's words
    leave the node, because other errors may quote its data.
    """
    if not envelope.has_content() or fingerprint_of(envelope.content) != fingerprint:
        reason = "the coordinator's app or roster is not the one that this site pinned"
        return FlowerMessage(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=envelope)
    answers: list[Message] = []
    for message in unpack(envelope.content):
        answers += respond(step, message)
    return FlowerMessage(pack(answers, fingerprint), reply_to=envelope)
