"""A classification data set, checked and ready to train on."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from simeon.errors import SettingError
from simeon.experiment.identity import identity
from simeon.experiment.schema import OWN_DATA, PARTITION_KEYS, Data, Experiment
from simeon.lab.encoding import encode, fit
from simeon.lab.labels import check_classes
from simeon.lab.sources import SOURCES
from simeon.lab.sources.examples import Examples
from simeon.lab.sources.tables import row_hashes
from simeon.storage import checksum
from simeon.tasks.loading import seeded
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

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one input."""
        return tuple(self.inputs.shape[1:])


_last: dict[str, Dataset] = {}  # a sweep's cells mostly share their data


def forget_dataset() -> None:
    _last.clear()


def device_of(experiment: Experiment) -> str:
    asked = experiment.training.device
    if asked != "cpu" and torch.cuda.is_available():
        return "cuda"
    if asked == "cuda":
        raise SettingError('training.device is "cuda", and torch finds no GPU here')
    return "cpu"


def load_dataset(experiment: Experiment, encoding: dict[str, Any] | None = None) -> Dataset:
    """A site of a real federation is given the `encoding`, since it cannot see the others' data."""
    source = [value for name, value in identity(experiment)["data"].items() if name not in PARTITION_KEYS]
    key = repr((source, encoding, experiment.privacy.dp is None, device := device_of(experiment)))
    if key not in _last:
        _last.clear()
        # A real site's factory may add noise of its own, which nobody else must be able to repeat.
        with seeded() if encoding is None else nullcontext():
            _last[key] = _load(experiment, encoding, device)
    return _last[key]


def _load(experiment: Experiment, encoding: dict[str, Any] | None, device: str) -> Dataset:
    data = experiment.data
    examples = _read(data)
    if encoding is not None:
        dataset = _encoded(examples, encoding, data.path, device)
        if experiment.privacy.dp and data.name in OWN_DATA:
            hashes = {"inputs": examples.hashes()}
            if data.name == "csv":
                hashes["rows"] = row_hashes(data)
            order = examples.test.argsort(kind="stable")
            return replace(dataset, hashes={kind: own[order] for kind, own in hashes.items()})
        return dataset
    check_classes(examples, data.path)
    sample = examples
    if data.public is not None:
        sample = _read(data.model_copy(update={"path": data.public}))
    elif experiment.privacy.dp and data.name in OWN_DATA:
        raise SettingError(
            "classes, categories and scales taken from the sites' data would reveal it without noise. "
            "The nearest sound choice is data.public: a public or made-up sample, to take them from"
        )
    dataset = _encoded(examples, fit(sample, data.public or data.path), data.path, device)
    own = [read for read, path in ((examples, data.path), (sample, data.public)) if path is not None]
    return replace(dataset, checksum="-".join(map(_checksum, own)))


def _read(data: Data) -> Examples:
    examples = SOURCES[data.name](data)
    _check(examples, data.path)
    return examples


def _checksum(examples: Examples) -> str:
    return checksum(
        {}, {"inputs": examples.inputs, "labels": examples.labels.astype(str), "test": examples.test}
    )


def blank_dataset(encoding: dict[str, Any]) -> Dataset:
    """Enough to build a network for, where there is no data."""
    inputs, labels = torch.zeros(2, *encoding["shape"]), torch.zeros(2, dtype=torch.long)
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
