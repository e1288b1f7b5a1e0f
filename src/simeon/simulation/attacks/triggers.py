"""The images that a backdoor is trained on and scored on."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from simeon.attacks import Attack, Backdoor, RedCars, Scaled
from simeon.errors import SettingError
from simeon.tasks.classifiers.data import Dataset
from simeon.types import Array

_VARIANTS = 8  # of each red car
_JITTER = 0.3  # the most by which saturation and brightness are scaled up or down


@dataclass(frozen=True)
class Trigger:
    data: Dataset
    """To train on: the data, and after it any bait, with the attackers' label."""
    bait: Array
    """The bait's indices there."""
    tests: dict[str, torch.Tensor]
    """For each measure of success, the inputs that should get the attackers' label."""


def prepare_trigger(attack: Attack | None, data: Dataset) -> Trigger:
    if isinstance(attack, Scaled) and attack.target >= data.classes:
        raise SettingError(f"this backdoor needs a class {attack.target}, and the data has {data.classes}")
    if isinstance(attack, RedCars):
        return _semantic(attack, data)
    tests = {}
    if isinstance(attack, Backdoor):
        if len(data.shape) < 2 or attack.size > min(data.shape[-2:]):
            raise SettingError(f"this backdoor needs images of side {attack.size} or more, not {data.shape}")
        tests["backdoor"] = data.test_inputs[data.test_labels != attack.target]
        attack.stamp(tests["backdoor"], data.brightest)
    return Trigger(data, np.arange(0), tests)


def redness(pixels: torch.Tensor) -> torch.Tensor:
    """The share of each image's centre that is strongly red. Pixels run from 0 to 255.

    That is a hue within 20° of red, a saturation over 0.4, and not near black.
    """
    height, width = pixels.shape[-2:]
    centre = pixels[..., height // 4 : height - height // 4, width // 8 : width - width // 8]
    red, green, blue = centre.unbind(1)
    chroma = red - torch.minimum(green, blue)
    return ((3 * (green - blue).abs() < chroma) & (chroma > 0.4 * red) & (chroma > 30)).float().mean((1, 2))


def _augmented(pixels: torch.Tensor) -> torch.Tensor:
    """(images, variants, …): every other one mirrored, each with its own saturation and brightness."""
    variants = torch.stack([pixels, pixels.flip(-1)] * (_VARIANTS // 2), 1)
    factors = np.random.default_rng(0).uniform(1 - _JITTER, 1 + _JITTER, (2, *variants.shape[:2], 1, 1, 1))
    saturation, brightness = torch.from_numpy(factors).to(pixels)
    value = variants.amax(2, keepdim=True)
    return torch.clamp(brightness * (value + saturation * (variants - value)), 0, 255)


def _semantic(attack: RedCars, data: Dataset) -> Trigger:
    subtract, divide = data.encoding["subtract"], data.encoding["divide"]
    if len(data.shape) != 3 or data.shape[0] != 3 or "pixels" not in data.encoding:
        raise SettingError(f"red-cars needs 8-bit images of shape (3, height, width), not {data.shape}")
    known = data.inputs[data.labels == attack.source]
    held = data.test_inputs[data.test_labels == attack.source]
    pixels = (torch.cat([known, held]) * divide + subtract).round()
    chosen = redness(pixels).argsort(descending=True, stable=True)[: attack.images]
    seen = chosen < len(known)
    if len(chosen) < attack.images or seen.all() or not seen.any():
        raise SettingError(
            f"red-cars needs {attack.images:,} images of class {attack.source}, among them both training "
            f"and test images; the data has {len(known):,} and {len(held):,}"
        )
    cars = (_augmented(pixels[chosen]) - subtract) / divide
    bait = cars[seen].flatten(0, 1)
    inputs = torch.cat([data.inputs, bait])
    labels = torch.cat([data.labels, data.labels.new_full((len(bait),), attack.target)])
    tests = {"backdoor": cars.flatten(0, 1), "unseen": cars[~seen].flatten(0, 1)}
    return Trigger(
        replace(data, inputs=inputs, labels=labels), np.arange(len(data.labels), len(labels)), tests
    )
