"""One federation under one rule, on this machine."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from simeon.experiment.classification import load_dataset
from simeon.experiment.roster import Roster
from simeon.experiment.schema import Experiment, RuleChoice
from simeon.federation.record import Round
from simeon.lab.population import Outcomes, Population, delivered
from simeon.lab.run import Run, Tuned
from simeon.privacy.modes import simulated_protocol
from simeon.privacy.protocol import TRAIN, Contribution, joined
from simeon.transport.messages import Message, Store, respond
from simeon.transport.payloads import stored_json

_STAGED = (
    "This is a simulation: one process holds all the data and every key, and its report has no noise. "
    "What follows is what a real federation would give."
)


class Simulation(Run):
    """It is its own carrier: every party answers through its protocol's own step, in this process."""

    def __init__(self, experiment: Experiment, rule: RuleChoice) -> None:
        experiment = experiment.under(rule)
        self.data = data = load_dataset(experiment)
        roster = Roster(experiment.for_sites(len(data.sites)) if data.sites else experiment, list(data.sites))
        self.population = population = Population(roster, data)
        protocol, identities = simulated_protocol(
            roster.experiment.session(rule, population.sizes), roster.names
        )
        network = population.examiner.runner.network
        super().__init__(roster, rule, network, population.initial, protocol, data.encoding)
        if not experiment.privacy.exposed:
            self.header["privacy"].insert(0, _STAGED)
        self._sites = [protocol.site(identities.get(name), self._train) for name in roster.names]
        self._helpers = {name: protocol.helper(identities[name]) for name in experiment.privacy.helpers}
        self._waiting: dict[str, Store] = {}
        self._outcomes: Outcomes = {}

    def sites(self, round: int) -> list[str]:
        return list(self.roster.present(round))

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        members, steps, stores = self.roster.present(messages[0].round), {}, dict[str, Store]()
        for name in (message.recipient for message in messages):
            # A site's store outlives a change of its name.
            key, party = (
                (name, self._helpers[name])
                if name in self._helpers
                else (f"member-{members[name].index}", self._sites[members[name].index])
            )
            stores[name] = self.stores.setdefault(key, {})
            steps[name] = partial(party, stores[name])
        if messages[0].kind == TRAIN:
            self._waiting = stores
        return [answer for m in messages for answer in respond(steps[m.recipient], m)]

    def _train(self, _: Store, message: Message) -> Contribution | None:
        if self._waiting:  # the first site to train does so for all
            waiting, self._waiting = self._waiting, {}
            self._outcomes = self.population.play(message.round, waiting, message.tensors, self.adversary)
        return delivered(self._outcomes, message.recipient)

    def observe(self, entry: Round) -> Round:
        """With the weights and reasons as the holders or the enclave saw them."""
        for name in self._helpers:
            view = stored_json(self.stores.get(name, {}), "view")
            if view and view["number"] == entry.number and not entry.skipped:
                note = joined(entry.note, view.get("note"))
                return replace(entry, weights=view["weights"], reasons=view["reasons"], note=note)
        return entry

    def assess(self, entry: Round) -> Round:
        return replace(entry, metrics=self.population.examiner.scores(self.coordinator.model)[1])

    def fine_tune(self) -> Iterator[Tuned]:
        examiner = self.population.examiner
        joined = examiner.shards.at(self.experiment.rounds) if self.experiment.training.fine_tune else {}
        for site in (site for site in self.roster.honest() if site in joined):
            yield self.roster.names[site], *examiner.fine_tune(self.coordinator.model, site)
