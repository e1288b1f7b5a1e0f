"""A round of any privacy mode in one process, in which a test can play the cheat."""

from dataclasses import replace
from functools import partial

import numpy as np

import simeon
from simeon.errors import RefusalError
from simeon.privacy import Privacy
from simeon.privacy.modes import simulated_protocol
from simeon.privacy.protocol import Contribution, Session
from simeon.transport.channel import Channel
from simeon.transport.messages import respond


def changed(message, **tensors):
    return replace(message, tensors={**message.tensors, **tensors})


def flipped(array, index=0):
    """With one bit changed."""
    array = np.array(array)
    array.reshape(-1).view(np.uint8)[index] ^= 1
    return array


class Stage:
    """Sites are s0, s1, … `down` may change a message to a party, and `up` that party's answers."""

    def __init__(self, updates, mode, rule="mean", **privacy):
        self.updates = {f"s{i}": update for i, update in enumerate(updates)}
        self.model, self.aggregator = {"w": np.zeros_like(updates[0])}, simeon.Aggregator(rule, f=1)
        session = Session(Privacy(mode=mode, **privacy), self.aggregator.rule, len(updates), rounds=50)
        self.protocol, self.identities = simulated_protocol(session, self.updates)
        self.parties = {
            name: self.protocol.site(self.identities.get(name), self._train) for name in self.updates
        }
        self.parties |= {
            name: self.protocol.helper(self.identities[name]) for name in session.privacy.helpers
        }
        self.stores, self.store, self.log = {name: {} for name in self.parties}, {}, []
        self.down, self.up = lambda message: message, lambda message, answers: answers

    def _train(self, _, message):
        if {k: (a.shape, a.dtype) for k, a in message.tensors.items()} != {
            "w": (self.model["w"].shape, self.model["w"].dtype)
        }:
            raise RefusalError("it is not the site's model")
        return Contribution(self.updates[message.recipient], examples=1)

    def tell(self, message):
        return respond(partial(self.parties[message.recipient], self.stores[message.recipient]), message)

    def exchange(self, messages):
        found = []
        for message in filter(None, map(self.down, messages)):
            self.log.append((message, answers := self.up(message, self.tell(message))))
            found += answers
        return found

    def silence(self, **steps):
        """Each of those parties hears nothing from that step on."""
        gone = set()

        def down(message):
            if steps.get(message.recipient.replace("-", "_")) == message.kind:
                gone.add(message.recipient)
            return None if message.recipient in gone else message

        self.down = down

    def spoil(self, party, kind, change):
        self.up = lambda m, answers: (
            [change(answers[0])] if (m.recipient, m.kind) == (party, kind) else answers
        )

    def run(self, round=1, cohort=None):
        post = Channel(self, round)
        return self.protocol.collect(
            post, cohort or list(self.updates), self.model, self.aggregator, self.store
        )

    def answered(self, kind):
        """The tensors of every proper answer to that step."""
        return {a.sender: a.tensors for _, answers in self.log for a in answers if a.kind == kind}

    def asked(self, kind):
        return {message.recipient: message for message, _ in self.log if message.kind == kind}
