"""The attackers' common mind: it sees the honest updates and the defence, and decides what they send."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from simeon.aggregation.aggregator import Aggregator
from simeon.arrays.layout import Layout
from simeon.arrays.tensors import Tensors
from simeon.attacks import View
from simeon.errors import ModelError, QuorumError
from simeon.experiment.roster import Roster
from simeon.limits import MAX_MAGNITUDE
from simeon.transport.messages import Message
from simeon.types import Array


class Adversary:
    def __init__(self, roster: Roster, defence: Callable[[], Aggregator]) -> None:
        self._roster, self._defence = roster, defence
        self.memory: dict[str, Array] = {}
        self.attackers: list[str] = []
        """Who attacked in the last round."""

    def strike(self, round: int, examples: Mapping[str, int], updates: Array, base: Array) -> None:
        """Replace the attackers' updates, which come last, by what they send."""
        experiment, members = self._roster.experiment, self._roster.present(round)
        self.attackers = [name for name in examples if members[name].attacking]
        honest, own = np.split(updates, [len(updates) - len(self.attackers)])
        if not len(own) or not len(honest) or not abs(honest).max() < MAX_MAGNITUDE**0.5:
            return  # nobody to act, nothing to go by, or the model is already ruined

        def defence(crafted: Array) -> Array:
            try:
                sent = dict(zip(examples, [*honest, *crafted], strict=True))
                value: Array = self._defence().preview(sent, examples=examples).value
            except QuorumError:
                return np.zeros_like(base)
            return value

        assert experiment.attack is not None
        own[...] = experiment.attack.craft(
            View(honest, own, defence, base, round, experiment.seed, self.memory)
        )

    def intercept(self, request: Message, replies: Sequence[Message]) -> list[Message]:
        """Strike among real sites, by changing the attackers' replies to a request for training."""
        members, layout = self._roster.present(request.round), Layout.of(request.tensors)
        models: dict[str, Message] = {}
        for reply in sorted(replies, key=lambda reply: members[reply.sender].attacking):
            with suppress(ModelError):
                layout.arrange(Tensors.of(reply.tensors))
                models[reply.sender] = reply
        base = layout.flatten(request.tensors)
        updates = np.array([layout.flatten(reply.tensors) - base for reply in models.values()])
        examples = {name: reply.fields.get("examples", 0) for name, reply in models.items()}
        self.strike(request.round, examples, updates, base)
        changed = {
            name: replace(
                reply,
                tensors={**reply.tensors, **dict(zip(layout.names, layout.split(row + base), strict=False))},
            )
            for (name, reply), row in zip(models.items(), updates, strict=True)
            if name in self.attackers
        }
        return [changed.get(reply.sender, reply) for reply in replies]
