"""A classification data set, checked and ready to train on."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from simeon.errors import SettingError
from simeon.experiment.files import identity
from simeon.experiment.schema import Experiment
from simeon.lab.sources import SOURCES
from simeon.types import Array


@dataclass(frozen=True)
class Dataset:
    inputs: torch.Tensor
    labels: torch.Tensor
    test_inputs: torch.Tensor
    test_labels: torch.Tensor
    classes: int
    brightest: float
    """The largest input value, of which triggers are made."""


def load_dataset(experiment: Experiment) -> Dataset:
    return _load(experiment.data.name, experiment.data.path, identity(experiment)["data"]["path"])


@lru_cache(maxsize=1)  # a sweep's cells mostly share their data
def _load(name: str, path: str | None, digest: str | None) -> Dataset:
    inputs, labels, test_inputs, test_labels = SOURCES[name](path)
    if not len(labels) or not len(test_labels) or inputs.shape[1:] != test_inputs.shape[1:]:
        raise SettingError(
            f"{path}: training inputs {inputs.shape} and test inputs {test_inputs.shape} do not match"
        )
    if labels.dtype.kind == "f" and not (labels == np.round(labels)).all():
        raise SettingError(f"{path}: labels must name classes, and these have fractions or NaN")
    classes = np.unique(labels)
    if len(strange := np.setdiff1d(test_labels, classes)):
        raise SettingError(f"{path}: the test label {strange[0].item()!r} is not among the training labels")
    if len(classes) < 2:
        raise SettingError(f"{path}: the labels have only one class")
    train, test = _floats(inputs, path), _floats(test_inputs, path)
    if inputs.dtype == np.uint8:  # pixels
        mean, std = train.mean(), train.std()
        train, test = train.sub_(mean).div_(std or 1), test.sub_(mean).div_(std or 1)
    numbered, test_numbered = (torch.from_numpy(np.searchsorted(classes, y)) for y in (labels, test_labels))
    return Dataset(train, numbered, test, test_numbered, len(classes), float(train.max()))


def _floats(inputs: Array, path: str | None) -> torch.Tensor:
    if inputs.dtype.kind not in "fiub":
        raise SettingError(f"{path}: inputs must be numbers, not {inputs.dtype}")
    values = inputs.astype(np.float32, order="C")
    if inputs.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        raise SettingError(f"{path}: example {np.argwhere(~finite)[0][0]} holds NaN or an infinity")
    return torch.from_numpy(values)
