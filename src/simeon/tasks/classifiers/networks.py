"""The model that an experiment trains, and the fastest way to call it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn

from simeon.arrays.tensors import as_array, to_torch
from simeon.errors import SettingError
from simeon.tasks.classifiers.data import Dataset
from simeon.tasks.classifiers.settings import Network
from simeon.tasks.loading import load_factory
from simeon.types import Array

_TEST_VALUES = 1 << 19  # of input at a time, so that the activations stay in cache
_VGG_BLOCKS = (32, 0.2), (64, 0.3), (128, 0.4)  # channels and dropout


def perceptron(shape: tuple[int, ...], hidden: list[int], classes: int) -> nn.Module:
    widths = [math.prod(shape), *hidden, classes]
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def vgg(shape: tuple[int, ...], convolutions: int, classes: int) -> nn.Module:
    """The Simeon paper's three blocks. It gives their channels; the rest is a usual choice."""
    if len(shape) != 3 or min(shape[1:]) < 8:
        raise SettingError(f"vgg needs (channels, height, width) images of side 8 or more, not {shape}")
    channels, height, width = shape
    layers: list[nn.Module] = []
    for out, dropout in _VGG_BLOCKS:
        for _ in range(convolutions):
            layers += [nn.Conv2d(channels, out, 3, padding=1, bias=False), nn.BatchNorm2d(out), nn.ReLU(True)]
            channels = out
        layers.insert(-1, nn.MaxPool2d(2))  # it commutes with the ReLU, and leaves it a quarter of the work
        layers.append(nn.Dropout(dropout))
    head = nn.Linear(channels * (height // 8) * (width // 8), 128), nn.ReLU(), nn.Dropout(0.5)
    return nn.Sequential(*layers, nn.Flatten(), *head, nn.Linear(128, classes))


def build_network(settings: Network, data: Dataset, seed: int) -> nn.Module:
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        if settings.factory is not None:
            network = _own(settings.factory, data)
        elif settings.name == "vgg":
            network = vgg(data.shape, settings.convolutions, data.classes)
        else:
            network = perceptron(data.shape, settings.hidden, data.classes)
    for parent in list(network.modules()) if settings.norm == "group" else ():
        for name, layer in parent.named_children():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                width = layer.num_features  # a group needs several values, and a flat feature is only one
                groups = 1 if isinstance(layer, nn.BatchNorm1d) else math.gcd(32, width)
                setattr(parent, name, nn.GroupNorm(groups, width, layer.eps, layer.affine))
    return network


def _own(factory: str, data: Dataset) -> nn.Module:
    network, sample = load_factory(factory)(), data.inputs[:2].cpu()
    if not isinstance(network, nn.Module):
        raise SettingError(f"{factory} returned a {type(network).__name__}, not an nn.Module")
    try:
        shape = tuple(network.cpu().eval()(sample).shape)
    except RuntimeError as error:
        raise SettingError(
            f"{factory} cannot take a batch of shape {tuple(sample.shape)}: {error}"
        ) from error
    if len(shape) != 2 or shape[1] < data.classes:
        raise SettingError(f"{factory} must give {data.classes} scores an example, not shape {shape}")
    return network


def weights_of(network: nn.Module) -> dict[str, Array]:
    """The network's tensors. Extra state of any other kind stays with the network, and is not federated."""
    state = network.state_dict()
    return {name: as_array(name, entry).copy() for name, entry in state.items() if torch.is_tensor(entry)}


def load_weights(network: nn.Module, model: Mapping[str, Array]) -> None:
    objects = {name: entry for name, entry in network.state_dict().items() if not torch.is_tensor(entry)}
    network.load_state_dict(objects | {name: to_torch(array) for name, array in model.items()})


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


def _arrange(network: nn.Module, layout: torch.memory_format) -> None:
    for weight in network.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.to(memory_format=layout)


@dataclass(frozen=True)
class Runner:
    """A network, with the precision and the memory layout to run it in. Weights keep their own dtype."""

    network: nn.Module
    bfloat16: bool = False
    channels_last: bool = False

    @classmethod
    def fastest(cls, network: nn.Module, data: Dataset, precision: str) -> "Runner":
        device = data.inputs.device
        convolves = len(data.shape) == 3 and any(isinstance(m, nn.Conv2d) for m in network.modules())
        bfloat16 = precision == "bfloat16" or (precision == "auto" and convolves and _has_bfloat16(device))
        network.to(device)
        if convolves:
            _arrange(network, torch.channels_last)
            try:
                (runner := cls(network, bfloat16, True)).predict(data.inputs[:2])
                return runner
            except RuntimeError:  # a network that calls .view() needs the usual layout
                _arrange(network, torch.contiguous_format)
        return cls(network, bfloat16)

    def scores(
        self, inputs: torch.Tensor, forward: Callable[..., torch.Tensor] | None = None
    ) -> torch.Tensor:
        """`forward` may stand in for the network, as a copy of it does."""
        if self.channels_last:
            inputs = inputs.movedim(-3, -1).contiguous().movedim(-1, -3)
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self.bfloat16):
            return (forward or self.network)(inputs).float()

    @torch.no_grad()
    def predict(self, inputs: torch.Tensor) -> torch.Tensor:
        self.network.eval()
        batches = inputs.split(max(1, _TEST_VALUES // inputs[0].numel()))
        return torch.cat([self.scores(batch).argmax(1) for batch in batches])
