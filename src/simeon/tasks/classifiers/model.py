"""A classifier's network, and which of its tensors are federated."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from simeon.tasks.classifiers.data import Dataset
from simeon.tasks.classifiers.frozen import frozen_tensors
from simeon.tasks.classifiers.networks import NetworkRunner, build_network, load_weights, weights_of
from simeon.tasks.classifiers.settings import Network
from simeon.types import Array, NamedArrays


@dataclass(frozen=True)
class FederatedNetwork:
    """A network with its first weights.

    Attributes:
        sample: The data that the network is tried on.
        first: The first value of every tensor, in the state dict's order.
        frozen: The names of the tensors that training leaves alone.
        sends_frozen: Whether those travel too, so that sites need not make the same ones.
        private_copy: For DP-SGD, a copy that evaluation never touches, as a network may keep what it sees.
    """

    runner: NetworkRunner
    sample: Dataset
    first: dict[str, Array]
    frozen: frozenset[str]
    sends_frozen: bool
    private_copy: nn.Module | None

    @classmethod
    def build(
        cls, settings: Network, sample: Dataset, seed: int, *, precision: str, blurred: bool, dp_sgd: bool
    ) -> "FederatedNetwork":
        """Build the network from the seed. Raises a SettingError if it does not fit the sample.

        Constant buffers count as frozen only if updates are `blurred` by noise or rounding. Otherwise they
        come through exactly, and it is safer to federate them: real data may write to one after all.
        """
        network = build_network(settings, sample, seed)
        first = weights_of(network)
        runner = NetworkRunner.fastest(network, sample, precision)
        frozen = frozen_tensors(network, sample.shape, buffers=blurred)
        return cls(
            runner, sample, first, frozen, settings.send_frozen, copy.deepcopy(network) if dp_sgd else None
        )

    def federated(self, weights: NamedArrays) -> dict[str, Array]:
        """Return those of the network's tensors that travel."""
        return {
            name: array for name, array in weights.items() if self.sends_frozen or name not in self.frozen
        }

    def whole(self, model: NamedArrays) -> dict[str, Array]:
        """Return all the network's tensors, from those that travel."""
        return {**self.first, **model}

    def load(self, model: NamedArrays) -> None:
        """Give the network these federated tensors, for `hits`."""
        load_weights(self.runner.network, self.whole(model))

    def hits(self, inputs: torch.Tensor, labels: torch.Tensor | int) -> Array:
        """Return whether the loaded model gives each input its label."""
        if not len(inputs):
            return np.zeros(0)
        return (self.runner.predict(inputs) == labels).numpy(force=True)
