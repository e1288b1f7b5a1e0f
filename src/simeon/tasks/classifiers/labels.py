"""Tell a label that is a measurement, such as a dose, from one that names many classes.

Each function here with a name that ends in `_sign` returns, in words, a sign of a measurement, or None.
"""

import numpy as np

from simeon.errors import SettingError
from simeon.tasks.classifiers.sources.examples import Examples
from simeon.types import Array

_FEW_CLASSES = 20  # up to so many values can be learnt as classes, whatever they mean
_RARE = 5  # a class with fewer examples is not sure of one to test on
_MOST_ROWS = 0.5
_MANY_ROWS = 0.2
_NUMBERING_SLACK = 1.05  # the highest of numbered classes, as a multiple of how many there are
_SMOOTH = 0.4  # the von Neumann ratio, halved, is about 1 for classes in an arbitrary order
_STRAIGHT = 0.8  # the share of the variance between classes that a line explains
_TOUCHING = 0.25  # the spread within a class, in steps between classes; rounding alone leaves 0.29
_CLEAR_PATTERN = 0.4  # a correlation with the logarithms of the counts
_SURE = 3  # standard deviations of that correlation, for classes in an arbitrary order
_SURE_IF_NUMBERED = 4


def check_classes(examples: Examples, path: str | None) -> None:
    """Raise a SettingError, which names the `path`, if rows of features have a label that is no class."""
    classes, row_classes, counts = np.unique(examples.labels, return_inverse=True, return_counts=True)
    if len(classes) <= _FEW_CLASSES or examples.inputs.ndim != 2:
        return
    values = _as_numbers(classes)
    sign = _rarity_sign(values, counts, is_table=bool(examples.columns))
    if sign is None and values is not None:
        sign = _count_sign(values, counts) or _feature_sign(values, counts, examples.inputs, row_classes)
    if sign is not None:
        raise SettingError(
            f"{path}: the label looks like a continuous measurement, not a class: it has {len(classes):,} "
            f"different values in {counts.sum():,} rows, and {sign}. The built-in models are classifiers: "
            "group the values into a few classes, or write a simeon.Task for regression. If they are "
            f"classes, name them in words, such as 'class 7', with {_RARE} rows or more of each"
        )


def _rarity_sign(values: Array | None, counts: Array, is_table: bool) -> str | None:
    """Look for values that seldom come twice. Words and numbered classes get the benefit of the doubt."""
    rare_share = counts[counts < _RARE].sum() / counts.sum()
    if values is None or _are_numbered(values):
        return "most rows have a rare one" if is_table and rare_share > _MOST_ROWS else None
    return "many rows have a rare one" if rare_share > _MANY_ROWS else None


def _count_sign(values: Array, counts: Array) -> str | None:
    """Look for a pattern in the counts. A class's count is unrelated to its code, unless sorted by it."""
    if not np.ptp(counts):
        return None
    ranks = values.argsort().argsort()
    patterns = {
        "middling values are the commonest": -abs(ranks - ranks.mean()),
        "round values are the commonest": (values % 10 == 0).astype(float),
    }
    deviations = _SURE_IF_NUMBERED if _are_numbered(values) else _SURE
    threshold = max(_CLEAR_PATTERN, deviations / np.sqrt(len(values)))
    for sign, pattern in patterns.items():
        if np.ptp(pattern) and np.corrcoef(pattern, np.log(counts))[0, 1] > threshold:
            return sign
    return None


def _feature_sign(values: Array, counts: Array, inputs: Array, row_classes: Array) -> str | None:
    """Look for evenly spaced values that are fractions, or that follow a feature."""
    if not _are_evenly_spaced(values):
        return None  # diagnostic codes have uneven gaps
    if not _are_whole(values):
        return "they are evenly spaced fractions"
    features = inputs[:, inputs.min(0) < inputs.max(0)]
    class_means = np.zeros((len(counts), features.shape[1]))
    np.add.at(class_means, row_classes, features)
    class_means /= counts[:, None]
    if _are_numbered(values):  # related classes are often numbered side by side, so it takes more
        has_trend = _has_trend(values, counts, class_means, features.var(0, dtype=float))
        return "it rises or falls with a feature" if has_trend else None
    return "rows with close values are alike" if _is_smooth(class_means[np.argsort(values)]) else None


def _as_numbers(classes: Array) -> Array | None:
    """Return the labels as numbers, or None unless all of them are."""
    try:
        values = np.array([float(str(label).replace(",", ".")) for label in classes.tolist()])
    except ValueError:
        return None
    return values if np.isfinite(values).all() else None


def _are_whole(values: Array) -> bool:
    return bool((values == np.round(values)).all())


def _are_numbered(values: Array) -> bool:
    """Return whether the values count from 0 or 1, with hardly a gap."""
    return bool(
        _are_whole(values) and values.min() in (0, 1) and values.max() < _NUMBERING_SLACK * len(values)
    )


def _are_evenly_spaced(values: Array) -> bool:
    """Return whether most neighbours are one and the same step apart."""
    steps = np.diff(np.sort(values))
    return bool(np.isclose(steps, np.median(steps)).mean() > 1 / 2)


def _is_smooth(class_means: Array) -> bool:
    """Return whether some feature's mean changes little from each class to the next."""
    successive_variances = (np.diff(class_means, axis=0) ** 2).mean(0) / 2
    return bool((successive_variances < _SMOOTH * class_means.var(0)).any())


def _has_trend(values: Array, counts: Array, class_means: Array, variances: Array) -> bool:
    """Return whether some feature's class means lie along a line, with no gaps between neighbours."""
    overall_means = np.average(class_means, axis=0, weights=counts)
    variances_between = np.average((class_means - overall_means) ** 2, axis=0, weights=counts)
    variances_within = variances - variances_between
    capped_counts = np.minimum(counts, np.median(counts))  # a few large classes lie along a line by chance
    shares = capped_counts / capped_counts.sum()
    centred_values = values - shares @ values
    centred_means = class_means - shares @ class_means
    value_variance = shares @ centred_values**2
    slopes = (shares * centred_values) @ centred_means / value_variance
    is_straight = slopes**2 * value_variance > _STRAIGHT * (shares @ centred_means**2)
    is_touching = variances_within > (_TOUCHING * slopes) ** 2
    return bool((is_straight & is_touching).any())
