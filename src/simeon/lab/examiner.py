"""How good is a model: on all the test data, or at one site?"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from simeon.attacks import Scaled
from simeon.experiment.roster import Roster
from simeon.experiment.shards import Shards
from simeon.simulation.attacks.triggers import Trigger
from simeon.tasks.classifiers.data import Dataset
from simeon.tasks.classifiers.networks import NetworkRunner, load_weights
from simeon.tasks.classifiers.settings import Training
from simeon.tasks.classifiers.training import BatchPlan, choose_trainer
from simeon.types import Array

Weights = Mapping[str, Array]


@dataclass(frozen=True)
class Examiner:
    roster: Roster
    data: Dataset
    shards: Shards
    runner: NetworkRunner
    trigger: Trigger

    def scores(self, model: Weights, site: int | None = None) -> tuple[int, dict[str, float]]:
        """How many test examples there are, the accuracy, and a backdoor's success.

        A site has its own test examples if the data marks them, and otherwise an equal part.
        """
        data, names, attack = self.data, self.roster.names, self.roster.experiment.attack
        part = (
            slice(None)
            if site is None
            else slice(site, None, sum(len(t) > 0 for t, _ in data.sites.values()) or len(names))
        )
        own = data.sites[names[site]][1] if data.sites and site is not None else part
        load_weights(self.runner.network, model)
        hits = {"accuracy": self._hits(data.test_inputs[own], data.test_labels[own])}
        if isinstance(attack, Scaled):
            hits |= {
                name: self._hits(inputs[part], attack.target) for name, inputs in self.trigger.tests.items()
            }
        return len(hits["accuracy"]), {name: float(hit.mean()) for name, hit in hits.items() if len(hit)}

    def fine_tune(self, shared: Weights, site: int) -> tuple[Weights, dict[str, float | None]]:
        """A site's own model, trained on from the global one, and both models' accuracy there."""
        experiment, data = self.roster.experiment, self.data
        training, shard = experiment.training, self.shards.at(experiment.rounds)[site]
        settings = Training(
            epochs=training.fine_tune,
            **training.model_dump(include={"batch_size", "learning_rate", "momentum"}),
        )
        job = BatchPlan.draw(shard, settings, 1, np.random.default_rng([experiment.seed, 0, site]))
        (own,) = choose_trainer(self.runner, data, settings).train(shared, data, [job])
        weights, scores = self._test_weights(site, shard), {}
        tested = np.flatnonzero(weights)
        for name, model in (("global", shared), ("tuned", own)):
            load_weights(self.runner.network, model)
            hits = self._hits(data.test_inputs[tested], data.test_labels[tested])
            scores[name] = float(np.average(hits, weights=weights[tested])) if len(hits) else None
        return own, scores

    def _hits(self, inputs: torch.Tensor, labels: torch.Tensor | int) -> Array:
        return (self.runner.predict(inputs) == labels).numpy(force=True) if len(inputs) else np.zeros(0)

    def _test_weights(self, site: int, shard: Array) -> Array:
        """A site is tested on its own held-out examples or, if none are marked, on its mix of labels."""
        data, labels = self.data, self.data.test_labels.numpy(force=True)
        if data.sites:
            return np.isin(np.arange(len(labels)), data.sites[self.roster.names[site]][1]).astype(float)
        own = np.bincount(data.labels.numpy(force=True)[shard], minlength=data.classes)
        weights: Array = own[labels] / np.bincount(labels)[labels]
        return weights
