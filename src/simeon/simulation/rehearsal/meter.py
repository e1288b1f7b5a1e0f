"""A transport that counts what each party's steps cost."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Mapping

from simeon.transport.local import LocalTransport
from simeon.transport.messages import COORDINATOR, Message, Party


def _size(message: Message) -> int:
    tensors = sum(len(name) + array.nbytes for name, array in message.tensors.items())
    return len(json.dumps(message.head)) + tensors


class MeteredTransport(LocalTransport):
    """Delivers in this process, but not to a party at the step that `silent` gives for it.

    Attributes:
        cpu: Each party's seconds.
        sent: The bytes that each party sent.
        received: The bytes that each party received.
        answers: All that the coordinator received.
    """

    def __init__(self, parties: Mapping[str, Party], silent: Mapping[str, str]) -> None:
        super().__init__(parties.__getitem__)
        self._silent = silent
        self.cpu: dict[str, float] = defaultdict(float)
        self.sent = Counter[str]()
        self.received = Counter[str]()
        self.answers: list[Message] = []

    def deliver(self, message: Message) -> list[Message]:
        """Deliver the message, and charge its recipient for the time and the bytes."""
        name = message.recipient
        start = time.process_time()
        answers = [] if self._silent.get(name) == message.kind else super().deliver(message)
        self.cpu[name] += time.process_time() - start
        self.received[name] += _size(message)
        self.sent[name] += sum(map(_size, answers))
        self.answers += answers
        return answers

    def charge_coordinator(self, seconds: float) -> None:
        """Charge the coordinator for all of the round's seconds and bytes that are no other party's."""
        sent_by_others = self.sent.total()
        self.cpu[COORDINATOR] = seconds - sum(self.cpu.values())
        self.sent[COORDINATOR] = self.received.total()
        self.received[COORDINATOR] = sent_by_others
