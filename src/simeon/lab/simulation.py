"""One federation under one rule, on this machine."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from simeon.aggregator import Aggregator
from simeon.attacks import Backdoor
from simeon.errors import SettingError
from simeon.experiment.schema import Experiment, RuleChoice
from simeon.federation.coordinator import Coordinator
from simeon.federation.record import Record, Round
from simeon.lab.data import load_dataset
from simeon.lab.networks import build_network, load_weights, predict, weights_of
from simeon.lab.partitions import partition
from simeon.lab.population import Population
from simeon.lab.roster import roster
from simeon.lab.training import Trainer


class Simulation:
    def __init__(self, experiment: Experiment, rule: RuleChoice) -> None:
        self.experiment = experiment
        self.header: dict[str, Any] = {"rule": rule.shown, "experiment": experiment.model_dump(mode="json")}
        self._data = data = load_dataset(experiment)
        self._network = build_network(experiment.model, data, experiment.seed)
        shards = partition(data.labels.numpy(), experiment.population, experiment.data, experiment.seed)
        sizes = {}
        if experiment.clients.declare_sizes:
            rosters = (roster(experiment, r) for r in (1, experiment.clients.join, experiment.attackers.join))
            sizes = {name: len(shards[m.index]) for members in rosters for name, m in members.items()}
        aggregator = Aggregator(rule.build(experiment.f), sizes=sizes)
        self.coordinator = Coordinator(
            weights_of(self._network),
            aggregator,
            experiment.server,
            experiment.clients.per_round,
            experiment.seed,
        )
        trainer = Trainer(self._network, data, experiment.training)
        self.population = Population(experiment, trainer, shards, lambda: self.coordinator.aggregator)
        if isinstance(attack := experiment.attack, Backdoor):
            if (
                data.inputs.ndim < 3
                or attack.size > min(data.inputs.shape[-2:])
                or attack.target >= data.classes
            ):
                raise SettingError(
                    f"this backdoor needs images of side {attack.size} or more and a class {attack.target}, "
                    f"and the data has inputs {tuple(data.inputs.shape[1:])} and {data.classes} classes"
                )
            self._triggered = data.test_inputs[data.test_labels != attack.target]
            attack.stamp(self._triggered, data.brightest)

    def rounds(self) -> Iterator[Round]:
        """Play the rounds that remain."""
        experiment = self.experiment
        while self.coordinator.round < experiment.rounds:
            entry = self.coordinator.run_round(self.population)
            due = entry.number % experiment.evaluate_every == 0 or entry.number == experiment.rounds
            yield replace(entry, metrics=self.evaluate() if due else {}, attackers=self.population.attackers)

    def run(self) -> Record:
        """Play them all, in memory."""
        return Record(self.header, list(self.rounds()))

    def evaluate(self) -> dict[str, float]:
        """Test accuracy, and the share of triggered test images that a backdoor sends to its target."""
        load_weights(self._network, self.coordinator.model)
        hits = {"accuracy": predict(self._network, self._data.test_inputs) == self._data.test_labels}
        if isinstance(attack := self.experiment.attack, Backdoor):
            hits["backdoor"] = predict(self._network, self._triggered) == attack.target
        return {name: int(hit.sum()) / len(hit) for name, hit in hits.items()}
