"""An experiment's differential privacy, as an honest site applies it."""

import copy

import torch
from torch import nn

from simeon.attacks import Attack
from simeon.experiment.schema import Experiment
from simeon.privacy.dp import updates
from simeon.privacy.dp.labels import randomise_labels
from simeon.privacy.dp.ledger import Ledger
from simeon.privacy.dp.sgd import PrivateSGD, check_network
from simeon.tasks.classifiers.data import Dataset
from simeon.tasks.classifiers.networks import load_weights, weights_of
from simeon.transport.messages import Store
from simeon.transport.payloads import bytes_to_array, digest
from simeon.types import Array, NamedArrays


class Guard:
    """It changes `data.labels`, which must be the ones that are trained on."""

    def __init__(
        self, experiment: Experiment, data: Dataset, network: nn.Module, ledger: Ledger | None
    ) -> None:
        assert experiment.privacy.dp is not None
        self._experiment, self._noise, self._data, self._own = experiment, experiment.privacy.dp, data, ledger
        self._truth, self._network = data.labels.numpy(force=True).copy(), copy.deepcopy(network)
        self.real = ledger is not None
        self.trains = self._noise.level == "record"
        """Whether `train` takes the place of ordinary training."""
        if self.trains:
            check_network(network, data.shape)
        elif self._noise.by_client:
            updates.release(self._noise, experiment.rounds)  # a budget that no noise meets is refused now

    def _ledger(self, store: Store) -> Ledger:
        return self._own or Ledger(self._noise, store)

    def _sgd(self, store: Store) -> PrivateSGD:
        training = self._experiment.training.model_dump(exclude={"fine_tune", "precision", "device"})
        return PrivateSGD(self._noise, self._ledger(store), rounds=self._experiment.rounds, **training)

    def admit(self, store: Store, shard: Array) -> None:
        """Before a site trains. It raises a RefusalError if the budget is spent."""
        noise, rounds = self._noise, self._experiment.rounds
        if self.trains:
            self._ledger(store).check(self._sgd(store).release(len(shard)), rounds)
        elif noise.by_client:
            self._ledger(store).charge(updates.release(noise, rounds), rounds)
        else:
            self._data.labels[shard] = torch.tensor(self._noisy_labels(store, shard)).to(self._data.labels)

    def _noisy_labels(self, store: Store, shard: Array) -> Array:
        """They are randomised once, and kept: a second draw would be a second release."""
        data = self._experiment.data
        truth = self._truth[shard]
        content = digest({"labels": truth}, self._data.classes, self._noise.epsilon)
        # Else a new app could ask whether its reading of the labels equals the last one's.
        reading = digest({"shard": shard}, self._data.encoding["classes"], data.label)
        same = "labels" in store and store["labels of"].tobytes() == content
        if not same or store.get("labels as", bytes_to_array(reading)).tobytes() != reading:
            store["labels"] = randomise_labels(
                truth, self._data.classes, self._noise.epsilon, self._ledger(store)
            )
            store["labels of"] = bytes_to_array(content)
        store["labels as"] = bytes_to_array(reading)
        return store["labels"]

    def train(self, store: Store, shard: Array, model: NamedArrays, attack: Attack | None) -> NamedArrays:
        data = self._data
        inputs, labels = data.inputs[shard], data.labels[shard]
        if attack is not None:
            attack.tamper(inputs[None], labels[None], data.classes, data.brightest)
        load_weights(self._network, model)
        self._sgd(store).train(self._network, inputs, labels)
        return weights_of(self._network)

    def bound(self, update: Array) -> None:
        """In place."""
        if self._noise.by_client:
            update[:] = updates.bounded(update, self._noise, self._experiment.rounds)
