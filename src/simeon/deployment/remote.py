"""A run whose parties are on Flower's nodes."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from flwr.serverapp import Grid
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from simeon.arrays.tensors import to_torch
from simeon.deployment import keys
from simeon.deployment.app import App
from simeon.errors import RoundError, SimeonError
from simeon.experiment.roster import Roster
from simeon.federation.metrics import scalars
from simeon.federation.record import Round
from simeon.integrations.flower.transport import GridTransport
from simeon.lab.run import Run, Tuned
from simeon.privacy.modes import protocol_of
from simeon.privacy.protocol import TRAIN
from simeon.settings import Settings
from simeon.storage import Format, from_unchecked
from simeon.tasks.classifiers.data import blank_dataset
from simeon.tasks.classifiers.networks import Runner, build_network, load_weights, weights_of
from simeon.transport.channel import Channel
from simeon.transport.messages import DECLINED, FAILED, Message

PUBLIC_TEST = Format("public test set", 2, migrations={1: from_unchecked()})
PUBLIC_TEST_FILE = "public-test.safetensors"


class Operator(Settings):
    """operator.toml, whose template explains each."""

    listen: str = "127.0.0.1"
    deadline: PositiveFloat = 600
    patience: NonNegativeFloat = 60
    keep: PositiveInt = 50


class RemoteRun(Run):
    """Parties are known by their names in the roster, so a new key or node keeps the reputation.

    `check` is called while waiting, and may end the run.
    """

    def __init__(
        self,
        app: App,
        roster: Roster,
        grid: Grid,
        operator: Operator,
        check: Callable[[], None],
        folder: Path,
    ) -> None:
        experiment = roster.experiment
        network = build_network(experiment.model, blank_dataset(app.encoding), experiment.seed)
        protocol = protocol_of(app.session(roster))
        super().__init__(roster, experiment.rules[0], network, weights_of(network), protocol, app.encoding)
        self.header["privacy"] = app.statement
        self._names = {keys.as_registered(m.key): name for name, m in app.members.parties.items() if m.key}
        self._grid, self._operator, self._check = grid, operator, check
        self._nodes: dict[str, int] = {}
        self._expected = set(self._names.values())
        self._post = GridTransport(grid, lambda: self._nodes, app.fingerprint, operator.deadline)
        self._trouble: dict[str, Message] = {}
        self._begun, self._runner = False, Runner(network)
        self._public = PUBLIC_TEST.load(test)[1] if (test := folder / PUBLIC_TEST_FILE).exists() else None

    def sites(self, round: int) -> list[str]:
        """This round's enrolled sites, once enough are online. Parties that just left get some patience."""
        enrolled, session = set(self._names.values()), self.coordinator.protocol.session
        named = {name: self.roster.names[member.index] for name, member in self.roster.present(round).items()}
        sites = [name for name, base in named.items() if base in enrolled]
        parties = {name: named[name] for name in sites} | {name: name for name in session.privacy.helpers}
        start, quorum = time.monotonic(), max(2, session.rule.quorum)
        if session.privacy.mode != "clear":
            quorum = max(quorum, session.privacy.quorum(session.cohort))
        while True:
            self._check()
            online = {self._names.get(node.public_key): node.node_id for node in self._grid.get_nodes()}
            self._nodes = {name: online[base] for name, base in parties.items() if base in online}
            waited, ready = time.monotonic() - start, len(self._nodes.keys() & sites)
            missing = set(parties.values()) - online.keys()
            if ready >= quorum and not (waited < self._operator.patience and self._expected & missing):
                self._expected = self._expected.union(parties.values()) - missing
                self._trouble = {}
                return sites
            if len(sites) < quorum or (ready < quorum and waited > self._operator.deadline):
                raise SimeonError(
                    f"round {round} needs {quorum} sites: {len(sites)} enrolled, {ready} online"
                )
            time.sleep(0.25)

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        replies, first = self._post.exchange(messages), messages[0]
        self._check()
        self._trouble |= {reply.sender: reply for reply in replies if reply.kind in (FAILED, DECLINED)}
        if first.kind == TRAIN and self.experiment.attack and self.experiment.privacy.readable:
            return self.adversary.intercept(first, replies)
        return replies

    def observe(self, entry: Round) -> Round:
        """Stop if a round was lost to failures, since the operator has something to mend.

        Parties do each private round once. So the round that a resumed run begins with may be lost for good.
        """
        experiment, kinds = self.experiment, {message.kind for message in self._trouble.values()}
        first, self._begun = not self._begun, True
        unlucky = experiment.clients.per_round and len(self._trouble) < experiment.clients.per_round
        if entry.skipped and kinds and not (first and DECLINED in kinds) and not unlucky:
            causes = "".join(
                f"\n{n}: {m.fields.get('reason')!s:.400}" for n, m in list(self._trouble.items())[:10]
            )
            raise RoundError(
                f"round {entry.number} cannot be finished: {entry.skipped.partition(';')[0]}{causes}"
            )
        if experiment.privacy.readable:
            return entry
        return replace(
            entry,
            attackers=[
                name for name, member in self.roster.present(entry.number).items() if member.attacking
            ],
        )

    def _ask(self, kind: str) -> dict[str, Message]:
        """Show the model to every site that is online."""
        number = self.coordinator.round
        sites = [site for site in self.sites(number) if site in self._nodes]
        return Channel(self, number).ask(
            kind, dict.fromkeys(sites, ({}, self.coordinator.model)), lambda reply: reply
        )

    def assess(self, entry: Round) -> Round:
        """Sites that keep their metrics to themselves are shown only the last model."""
        if self._public is not None:
            load_weights(self._runner.network, self.coordinator.model)
            guesses = self._runner.predict(to_torch(self._public["inputs"])).numpy()
            entry = replace(
                entry, metrics={"public accuracy": float((guesses == self._public["labels"]).mean())}
            )
        if not self.experiment.privacy.tells_metrics and entry.number < self.experiment.rounds:
            return entry
        replies = {name: dict(reply.fields) for name, reply in self._ask("evaluate").items()}
        return entry.assessed(
            {name: (own.pop("examples"), own) for name, own in replies.items() if "examples" in own}
        )

    def fine_tune(self) -> Iterator[Tuned]:
        if self.experiment.training.fine_tune:
            for name, reply in self._ask("fine-tune").items():
                if reply.fields:
                    yield name, None, {key: scalars(reply.fields).get(key) for key in ("global", "tuned")}
