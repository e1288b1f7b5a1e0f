"""A classification data set, checked and ready to train on."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from simeon.errors import SettingError
from simeon.storage import checksum
from simeon.tasks.classifiers.encoding import encode, fit
from simeon.tasks.classifiers.labels import check_classes
from simeon.tasks.classifiers.settings import OWN_DATA, Data
from simeon.tasks.classifiers.sources import SOURCES
from simeon.tasks.classifiers.sources.examples import Examples
from simeon.tasks.classifiers.sources.tables import row_hashes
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
    sites: dict[str, tuple[Array, Array]]
    """Each site's training and test examples, if the data says where they are from."""
    encoding: dict[str, Any]
    """What someone needs to know to use a trained model."""
    checksum: str = ""
    """Of the user's own examples as they were read, with any public sample."""
    hashes: dict[str, Array] = field(default_factory=dict)
    """For a real site's privacy ledger: hashes of the training examples and then of the rest, by kind."""
    label_column: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one input."""
        return tuple(self.inputs.shape[1:])


def choose_device(setting: str) -> str:
    """Return the device for a `training.device`. Raises a SettingError if it asks for a missing GPU."""
    if setting != "cpu" and torch.cuda.is_available():
        return "cuda"
    if setting == "cuda":
        raise SettingError('training.device is "cuda", and torch finds no GPU here')
    return "cpu"


def read_dataset(data: Data, private: bool, device: str) -> Dataset:
    """Read all the data, and fit an encoding to it or to its public sample."""
    examples = _read(data)
    check_classes(examples, data.path)
    sample = examples
    if data.public is not None:
        sample = _read(data.model_copy(update={"path": data.public}))
    elif private and data.name in OWN_DATA:
        raise SettingError(
            "classes, categories and scales taken from the sites' data would reveal it without noise. "
            "The nearest sound choice is data.public: a public or made-up sample, to take them from"
        )
    dataset = _encoded(examples, fit(sample, data.public or data.path), data.path, device)
    own = [read for read, path in ((examples, data.path), (sample, data.public)) if path is not None]
    return replace(dataset, checksum="-".join(map(_checksum, own)), label_column=data.label)


def read_site_dataset(data: Data, encoding: dict[str, Any], private: bool, device: str) -> Dataset:
    """Read a real site's data under the federation's encoding."""
    examples = _read(data)
    dataset = replace(_encoded(examples, encoding, data.path, device), label_column=data.label)
    if not private or data.name not in OWN_DATA:
        return dataset
    hashes = {"inputs": examples.hashes()}
    if data.name == "csv":
        hashes["rows"] = row_hashes(data)
    order = examples.test.argsort(kind="stable")
    return replace(dataset, hashes={kind: own[order] for kind, own in hashes.items()})


def _read(data: Data) -> Examples:
    examples = SOURCES[data.name](data)
    _check(examples, data.path)
    return examples


def _checksum(examples: Examples) -> str:
    return checksum(
        {}, {"inputs": examples.inputs, "labels": examples.labels.astype(str), "test": examples.test}
    )


def blank_dataset(encoding: dict[str, Any], device: str | torch.device = "cpu") -> Dataset:
    """Enough to build a network for, where there is no data."""
    inputs, labels = (
        torch.zeros(2, *encoding["shape"], device=device),
        torch.zeros(2, dtype=torch.long, device=device),
    )
    return Dataset(inputs, labels, inputs, labels, len(encoding["classes"]), 0, {}, encoding)


def _check(examples: Examples, path: str | None) -> None:
    inputs, labels = examples.inputs, examples.labels
    if inputs.dtype.kind not in "fiub":
        raise SettingError(f"{path}: inputs must be numbers, not {inputs.dtype}")
    if inputs.dtype.kind == "f" and not (sound := abs(inputs) <= np.finfo(np.float32).max).all():
        raise SettingError(f"{path}: example {np.argwhere(~sound)[0][0]} holds NaN or an infinity")
    if labels.dtype.kind == "f" and not (labels == np.round(labels)).all():
        raise SettingError(f"{path}: labels must name classes, and these have fractions or NaN")


def _encoded(examples: Examples, encoding: dict[str, Any], path: str | None, device: str) -> Dataset:
    test, sites = examples.test, {}
    inputs, labels = map(torch.from_numpy, encode(examples, encoding, path))
    if (origins := examples.sites) is not None:
        for name in np.unique(origins).tolist():
            sites[name] = np.flatnonzero(origins[~test] == name), np.flatnonzero(origins[test] == name)
    train, known, held, hidden = (t[part].to(device) for part in (~test, test) for t in (inputs, labels))
    return Dataset(train, known, held, hidden, len(encoding["classes"]), float(train.max()), sites, encoding)
