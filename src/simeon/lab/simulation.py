"""One federation under one rule, on this machine."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from simeon.aggregator import Aggregator
from simeon.attacks import Backdoor
from simeon.errors import SettingError
from simeon.experiment.schema import Experiment, RuleChoice, Training
from simeon.federation.coordinator import Coordinator
from simeon.federation.record import Record, Round
from simeon.lab.data import load_dataset
from simeon.lab.networks import build_network, load_weights, predict, weights_of
from simeon.lab.partitions import partition
from simeon.lab.population import Population
from simeon.lab.roster import Roster
from simeon.lab.training import Job, Trainer
from simeon.types import Array


class Simulation:
    def __init__(self, experiment: Experiment, rule: RuleChoice) -> None:
        self.data = data = load_dataset(experiment)
        if data.sites:
            experiment = experiment.for_sites(len(data.sites))
            self._shards = [train for train, _ in data.sites.values()]
        else:
            self._shards = partition(
                data.labels.numpy(), experiment.population, experiment.data, experiment.seed
            )
        self.experiment, self._roster = experiment, Roster(experiment, list(data.sites))
        self.header: dict[str, Any] = {"rule": rule.shown, "experiment": experiment.model_dump(mode="json")}
        self._network = build_network(experiment.model, data, experiment.seed)
        clients, sizes = (
            experiment.clients,
            dict(zip(self._roster.names, map(len, self._shards), strict=True)),
        )
        aggregator = Aggregator(rule.build(experiment.f), sizes=sizes if clients.declare_sizes else None)
        model = weights_of(self._network)
        self.coordinator = Coordinator(
            model, aggregator, experiment.server, clients.per_round, experiment.seed
        )
        trainer = Trainer(self._network, data, experiment.training)
        self.population = Population(self._roster, trainer, self._shards, lambda: self.coordinator.aggregator)
        if isinstance(attack := experiment.attack, Backdoor):
            shape = tuple(data.inputs.shape[1:])
            if len(shape) < 2 or attack.size > min(shape[-2:]) or attack.target >= data.classes:
                raise SettingError(
                    f"this backdoor needs images of side {attack.size} or more and a class {attack.target}, "
                    f"and the data has inputs {shape} and {data.classes} classes"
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
        hits = {"accuracy": predict(self._network, self.data.test_inputs) == self.data.test_labels}
        if isinstance(attack := self.experiment.attack, Backdoor):
            hits["backdoor"] = predict(self._network, self._triggered) == attack.target
        return {name: int(hit.sum()) / len(hit) for name, hit in hits.items()}

    def fine_tune(self) -> Iterator[tuple[str, dict[str, Array], dict[str, float | None]]]:
        """Each honest site's own model, trained on from the global one, and both models' accuracy there."""
        shared, training = self.coordinator.model, self.experiment.training
        if not training.fine_tune:
            return
        settings = Training(
            epochs=training.fine_tune,
            **training.model_dump(include={"batch_size", "learning_rate", "momentum"}),
        )
        trainer, before = Trainer(self._network, self.data, settings), self._hits(shared)
        for index in self._roster.honest():
            random = np.random.default_rng([self.experiment.seed, 0, index])
            (own,) = trainer.train(shared, [Job.draw(self._shards[index], settings, 1, random)])
            weights = self._test_weights(index)
            scores = [
                float(weights @ hits / weights.sum()) if weights.any() else None
                for hits in (before, self._hits(own))
            ]
            yield self._roster.names[index], own, dict(zip(("global", "tuned"), scores, strict=True))

    def _hits(self, model: dict[str, Array]) -> Array:
        load_weights(self._network, model)
        hits: Array = (predict(self._network, self.data.test_inputs) == self.data.test_labels).numpy()
        return hits

    def _test_weights(self, index: int) -> Array:
        """A site is tested on its own held-out examples or, if none are marked, on its mix of labels."""
        data, labels = self.data, self.data.test_labels.numpy()
        if data.sites:
            return np.isin(np.arange(len(labels)), data.sites[self._roster.names[index]][1]).astype(float)
        own = np.bincount(data.labels.numpy()[self._shards[index]], minlength=data.classes)
        weights: Array = own[labels] / np.bincount(labels)[labels]
        return weights
