"""Collecting replies from a SuperLink, which is played here by a grid with no network."""

import threading
import time

import httpx
import pytest
from flwr.app import Message, RecordDict
from flwr.superlink.grid import HttpGrid
from memory_grid import MemoryGrid

from simeon.integrations.flower import grid
from simeon.integrations.flower.transport import GridTransport
from simeon.transport import messages as parties


class SuperLink(HttpGrid):
    """`pull` is given a node and the seconds since the push, and names the node whose reply it finds."""

    def __init__(self, pull):
        super().__init__(token="t")
        MemoryGrid({})
        self.pull = pull

    def push_messages(self, messages):
        """Keep the messages, and use each one's node as its id."""
        self.sent = {message.metadata.dst_node_id: message for message in messages}
        self.pushed = time.monotonic()
        return list(map(str, self.sent))

    def pull_messages(self, message_ids):
        """Return the reply of the node that `pull` names, if it names one."""
        (identifier,) = message_ids
        node = self.pull(int(identifier), time.monotonic() - self.pushed)
        return [Message(RecordDict(), reply_to=self.sent[node])] if node else []


def collect(pull, nodes, timeout):
    """Send each node a message, and return by node whether its reply is sound."""
    link = grid.make_fault_tolerant(SuperLink(pull))
    sent = [Message(RecordDict(), node, "train") for node in range(1, nodes + 1)]
    return {
        reply.metadata.src_node_id: reply.has_content()
        for reply in link.send_and_receive(sent, timeout=timeout)
    }


@pytest.mark.parametrize("timeout", [8, 0, None])
def test_hundreds_of_instant_replies_are_all_collected(timeout):
    assert len(collect(lambda node, _: node, 400, timeout)) == 400


def test_replies_just_before_the_deadline_are_collected_and_silence_is_not_awaited():
    start = time.monotonic()
    replies = collect(lambda node, seconds: node if node > 1 and seconds > 0.69 else None, 200, 0.7)
    assert set(replies) == set(range(2, 201))
    assert time.monotonic() - start < grid.GRACE_SECONDS


def test_a_look_that_spans_the_deadline_is_followed_by_another():
    def pull(node, seconds):
        time.sleep(0.4)
        return node if seconds > 0.1 else None

    assert collect(pull, 2, 0.2) == {1: True, 2: True}


def test_slow_pulls_are_awaited_for_as_long_as_they_keep_ending(monkeypatch):
    monkeypatch.setattr(grid, "GRACE_SECONDS", 1.0)
    one_at_a_time = threading.Lock()

    def pull(node, _):
        with one_at_a_time:
            time.sleep(0.1)
        return node

    assert len(collect(pull, 18, 0.1)) == 18


def test_a_last_look_that_fails_is_tried_again():
    failed = set()

    def pull(node, _):
        if node == 2 or node not in failed:
            failed.add(node)
            raise httpx.ReadTimeout("busy")
        return node

    assert collect(pull, 2, 0) == {1: True}


def test_replies_cannot_crash_stall_or_impersonate(monkeypatch):
    monkeypatch.setattr(grid, "GRACE_SECONDS", 0.5)

    def pull(node, _):
        if node == 2:
            raise KeyError("it does not inflate")
        time.sleep(30 * (node == 3))
        return 1

    assert collect(pull, 4, 0.5) == {1: True, 2: False, 4: True}


def test_a_transports_message_outlives_the_last_look_for_its_reply():
    looks = []
    link = SuperLink(lambda *_: looks.append(time.time()))
    transport = GridTransport(link, lambda: {"site": 7}, "app", 0.3)
    transport.exchange([parties.Message("coordinator", "site", 1, "train")])
    metadata = link.sent[7].metadata
    assert metadata.created_at + 0.3 <= looks[-1] < metadata.created_at + metadata.ttl
