"""The model that an experiment trains."""

import math
from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import nn

from simeon.errors import SettingError
from simeon.experiment.schema import Network
from simeon.lab.data import Dataset
from simeon.lab.factories import load_factory
from simeon.models.tensors import as_array, to_torch
from simeon.types import Array

_TEST_BATCH = 1024


def build_network(settings: Network, data: Dataset, seed: int) -> nn.Module:
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        if settings.factory is None:
            widths = [math.prod(data.inputs.shape[1:]), *settings.hidden, data.classes]
            layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
            return nn.Sequential(nn.Flatten(), *layers[:-1])
        network = load_factory(settings.factory)()
        if not isinstance(network, nn.Module):
            raise SettingError(f"{settings.factory} returned a {type(network).__name__}, not an nn.Module")
        sample = data.inputs[:2]
        try:
            shape = tuple(network.eval()(sample).shape)
        except RuntimeError as error:
            raise SettingError(
                f"{settings.factory} cannot take a batch of shape {tuple(sample.shape)}: {error}"
            ) from error
    if len(shape) != 2 or shape[1] < data.classes:
        raise SettingError(
            f"{settings.factory} must give {data.classes} scores an example, not shape {shape}"
        )
    return network


def weights_of(network: nn.Module) -> dict[str, Array]:
    return {name: as_array(name, tensor).copy() for name, tensor in network.state_dict().items()}


def load_weights(network: nn.Module, model: Mapping[str, Array]) -> None:
    network.load_state_dict({name: to_torch(array) for name, array in model.items()})


@torch.no_grad()
def predict(network: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    network.eval()
    return torch.cat([network(batch).argmax(1) for batch in inputs.split(_TEST_BATCH)])
