"""What the ways of training have in common: minibatch SGD on cross-entropy, from one global model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from simeon.tasks.classifiers.data import Dataset
from simeon.tasks.classifiers.networks import Runner
from simeon.tasks.classifiers.settings import Training
from simeon.tasks.classifiers.site_data import Poison
from simeon.tasks.classifiers.training.jobs import Job
from simeon.types import Array

Weights = Mapping[str, Array]


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch, and leave the caller's generators as they were."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


@dataclass
class Trainer(ABC):
    runner: Runner
    data: Dataset
    settings: Training

    @abstractmethod
    def train(self, model: Weights, jobs: Sequence[Job], attack: Poison | None = None) -> Iterator[Weights]:
        """Each job's trained model, in order."""

    def _batch(self, indices: torch.Tensor, attack: Poison | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Inputs and labels for (clients, batch) indices."""
        data = self.data
        inputs = data.inputs.index_select(0, indices.flatten()).unflatten(0, indices.shape)
        labels = data.labels[indices]
        if attack is not None:
            attack.tamper(inputs, labels, data.classes, data.brightest)
        return inputs, labels

    def _proximal(self, attack: Poison | None) -> float:
        return self.settings.proximal + (attack.proximal if attack else 0.0)
