"""Tell a label that is a measurement, such as a dose, from one that names many classes."""

import numpy as np

from simeon.errors import SettingError
from simeon.lab.sources.examples import Examples
from simeon.types import Array

_FEW_CLASSES = 20  # up to so many values can be learnt as classes, whatever they mean
_RARE = 5  # a class with fewer examples is not sure of one to test on
_SMOOTH = 0.4  # the von Neumann ratio, halved, is about 1 for classes in an arbitrary order


def check_classes(examples: Examples, path: str | None) -> None:
    """Refuse rows of features whose label cannot be a class."""
    classes, members, counts = np.unique(examples.labels, return_inverse=True, return_counts=True)
    if len(classes) <= _FEW_CLASSES or examples.inputs.ndim != 2:
        return
    rare = counts[counts < _RARE].sum() / counts.sum()
    values = _numbers(classes)
    if values is None or _are_numbered(values):
        cause = "most rows have a rare one" if examples.columns and rare > 0.5 else None
    elif rare > 0.2:
        cause = "many rows have a rare one"
    elif not _are_evenly_spaced(values):
        cause = None  # as diagnostic codes are
    elif (values != np.round(values)).any():
        cause = "they are evenly spaced fractions"
    elif _is_smooth(examples.inputs, members, counts, np.argsort(values)):
        cause = "rows with close values are alike"
    else:
        cause = None
    if cause:
        raise SettingError(
            f"{path}: the label looks like a continuous measurement, not a class: it has {len(classes):,} "
            f"different values in {counts.sum():,} rows, and {cause}. Simeon trains classifiers, and does no "
            "regression: group the values into a few classes. If they are classes, number them from 0, "
            f"with {_RARE} rows or more of each"
        )


def _numbers(classes: Array) -> Array | None:
    """The labels as numbers, if all of them are."""
    try:
        values = np.array([float(str(label).replace(",", ".")) for label in classes.tolist()])
    except ValueError:
        return None
    return values if np.isfinite(values).all() else None


def _are_numbered(values: Array) -> bool:
    """Whether these count from 0 or 1, with hardly a gap."""
    whole = (values == np.round(values)).all()
    return bool(whole and values.min() in (0, 1) and values.max() < 1.05 * len(values))


def _are_evenly_spaced(values: Array) -> bool:
    """Whether most neighbours are one and the same step apart."""
    steps = np.diff(np.sort(values))
    return bool(np.isclose(steps, np.median(steps)).mean() > 0.5)


def _is_smooth(inputs: Array, members: Array, counts: Array, order: Array) -> bool:
    """Whether some feature's mean changes little from each class to the next, in that order."""
    means = np.zeros((len(counts), inputs.shape[1]))
    np.add.at(means, members, inputs)
    means = (means / counts[:, None])[order]
    successive = (np.diff(means, axis=0) ** 2).mean(0) / 2
    return bool((successive < _SMOOTH * means.var(0))[np.ptp(inputs.astype(float), axis=0) > 0].any())
