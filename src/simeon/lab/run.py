"""An experiment under one rule. A simulation and a deployment differ only in who carries the messages."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from simeon.aggregation.aggregator import Aggregator
from simeon.arrays.layout import Layout
from simeon.experiment.roster import Roster
from simeon.experiment.schema import Experiment, RuleChoice
from simeon.federation.coordinator import Coordinator
from simeon.federation.record import Record, Round
from simeon.lab.adversary import Adversary
from simeon.privacy.protocol import AggregationProtocol
from simeon.privacy.settings import WHOLE
from simeon.privacy.soundness import statement
from simeon.storage import nest, unnest
from simeon.tasks.classifiers.frozen import frozen_tensors
from simeon.transport.messages import Message
from simeon.types import Array

Tuned = tuple[str, Mapping[str, Array] | None, dict[str, float | None]]
"""A site, its fine-tuned model if that is at hand, and its accuracy before and after."""
_ADVERSARY = "adversary"


def _blurs(experiment: Experiment) -> bool:
    """Whether noise or rounding reaches tensors that no site changed. Otherwise they come through exactly."""
    privacy = experiment.privacy
    return bool(privacy.bits != WHOLE or (privacy.dp and privacy.dp.by_client) or experiment.clients.noise)


class Run(ABC):
    def __init__(
        self,
        roster: Roster,
        rule: RuleChoice,
        network: nn.Module,
        model: dict[str, Array],
        protocol: AggregationProtocol,
        encoding: dict[str, Any],
    ) -> None:
        self.experiment = experiment = roster.experiment
        self.roster, self.encoding, session = roster, encoding, protocol.session
        self.header: dict[str, Any] = {
            "rule": rule.shown,
            "experiment": experiment.model_dump(mode="json"),
            "privacy": statement(session),
        }
        self.estimate = protocol.estimate(Layout.of(model).dimension)
        aggregator, sampled = Aggregator(session.rule, sizes=session.sizes), experiment.clients.per_round
        frozen = frozen_tensors(network, tuple(encoding["shape"])) if _blurs(experiment) else frozenset()
        self.coordinator = Coordinator(
            model, aggregator, protocol, experiment.server, sampled, experiment.seed, frozen
        )
        self.adversary = Adversary(roster, lambda: self.coordinator.aggregator)
        self.stores: dict[str, dict[str, Array]] = {}
        """Those of the parties that are played in this process."""

    @abstractmethod
    def sites(self, round: int) -> list[str]:
        """Who may be asked in that round."""

    @abstractmethod
    def exchange(self, messages: Sequence[Message]) -> list[Message]: ...

    @abstractmethod
    def observe(self, entry: Round) -> Round:
        """With what this kind of run knows beyond the coordinator."""

    @abstractmethod
    def assess(self, entry: Round) -> Round:
        """With the metrics of the coordinator's model."""

    @abstractmethod
    def fine_tune(self) -> Iterator[Tuned]: ...

    def rounds(self, untrained: bool = False) -> Iterator[Round]:
        """Play the rounds that remain. An `untrained` model is not assessed until a round has moved it."""
        experiment = self.experiment
        while self.coordinator.round < experiment.rounds:
            self.adversary.attackers = []
            entry = self.coordinator.run_round(self, self.sites(self.coordinator.round + 1))
            entry = self.observe(replace(entry, attackers=self.adversary.attackers))
            due = entry.number % experiment.evaluate_every == 0 or entry.number == experiment.rounds
            untrained = untrained and entry.skipped is not None
            yield self.assess(entry) if due and not untrained else entry

    def run(self) -> Record:
        """Play them all, in memory."""
        return Record(self.header, list(self.rounds()))

    def snapshot(self) -> dict[str, Array]:
        """What must be saved in step with the coordinator."""
        stores = self.stores | {_ADVERSARY: self.adversary.memory}
        return {key: array for party, store in stores.items() for key, array in nest(party, store).items()}

    def restore(self, arrays: Mapping[str, Array]) -> None:
        stores = {party: unnest(party, arrays) for party in {key.split("/")[0] for key in arrays}}
        self.adversary.memory = stores.pop(_ADVERSARY, {})
        self.stores = stores
