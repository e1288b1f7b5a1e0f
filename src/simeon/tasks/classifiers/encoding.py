"""How examples become a network's inputs and labels. An encoding is JSON data, so parties can share it."""

from typing import Any

import numpy as np
import torch

from simeon.errors import SettingError
from simeon.tasks.classifiers.sources.examples import Examples
from simeon.types import Array


def fit(examples: Examples, path: str | None) -> dict[str, Any]:
    """The classes, an input's shape, and what standardises pixels or a table's columns."""
    train, test = examples.inputs[~examples.test], examples.test
    classes = np.unique(examples.labels)
    if examples.given and len(strange := np.setdiff1d(classes, examples.labels[~test])):
        raise SettingError(f"{path}: the test label {strange[0].item()!r} is not among the training labels")
    if len(classes) < 2:
        raise SettingError(f"{path}: the labels have only one class")
    if not test.any() or len(classes) > 0.8 * len(test):
        raise SettingError(
            f"{path}: there are too few examples of each class to test on; is the label a class?"
        )
    encoding: dict[str, Any] = {
        "classes": classes.tolist(),
        "shape": list(train.shape[1:]),
        "subtract": 0.0,
        "divide": 1.0,
    }
    if examples.columns:
        std = np.where(np.ptp(train, axis=0) == 0, 1, train.std(0))
        encoding |= {
            "columns": list(examples.columns),
            "subtract": train.mean(0).tolist(),
            "divide": std.tolist(),
        }
    elif train.dtype == np.uint8:
        pixels = torch.from_numpy(train.astype(np.float32, order="C"))
        encoding |= {"pixels": True, "subtract": float(pixels.mean()), "divide": float(pixels.std()) or 1.0}
    return encoding


def encode(examples: Examples, encoding: dict[str, Any], path: str | None) -> tuple[Array, Array]:
    """float32 inputs, and each label's number."""
    inputs = examples.inputs
    if columns := encoding.get("columns"):  # in float64, since a column may be large and vary little
        inputs = _columns(examples, columns, path)
    elif list(inputs.shape[1:]) != encoding["shape"] or (inputs.dtype == np.uint8) != ("pixels" in encoding):
        wanted = f"{'uint8' if 'pixels' in encoding else 'float'} {tuple(encoding['shape'])}"
        raise SettingError(
            f"{path} has {inputs.dtype} inputs {inputs.shape[1:]}, and the federation {wanted}"
        )
    else:
        inputs = inputs.astype(np.float32, order="C")
    inputs -= encoding["subtract"]
    inputs /= encoding["divide"]
    numbers = {_name(label): number for number, label in enumerate(encoding["classes"])}
    found, places = np.unique(examples.labels, return_inverse=True)
    names = list(map(_name, found.tolist()))
    if strange := [name for name in names if name not in numbers]:
        raise SettingError(f"{path}: the label {strange[0]!r:.60} is not among the federation's classes")
    labels = np.array([numbers[name] for name in names])[places]
    return inputs.astype(np.float32, order="C", copy=False), labels


def _name(label: Any) -> str:
    """1, 1.0, true and "1" are one label."""
    return str(int(label)) if isinstance(label, int | float) else str(label)


def _columns(examples: Examples, columns: list[str], path: str | None) -> Array:
    """In the encoding's order. A category that this table lacks is all zeros."""
    own = {name: index for index, name in enumerate(examples.columns)}
    if strange := sorted(own.keys() - set(columns)):
        raise SettingError(f"{path}: the federation has no column or category {strange[0]!r:.60}")
    categories = {name.partition("=")[0] for name in own if "=" in name}
    inputs = np.zeros((len(examples.labels), len(columns)))
    for index, name in enumerate(columns):
        if name in own:
            inputs[:, index] = examples.inputs[:, own[name]]
        elif name.partition("=")[0] not in categories:
            raise SettingError(f"{path} lacks the federation's column {name!r:.60}")
    return inputs
