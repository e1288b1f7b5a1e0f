"""Tell a label that is a measurement, such as a dose, from one that names many classes."""

import numpy as np

from simeon.errors import SettingError
from simeon.tasks.classifiers.sources.examples import Examples
from simeon.types import Array

_FEW_CLASSES = 20  # up to so many values can be learnt as classes, whatever they mean
_RARE = 5  # a class with fewer examples is not sure of one to test on
_SMOOTH = 0.4  # the von Neumann ratio, halved, is about 1 for classes in an arbitrary order
_STRAIGHT = 0.8  # the share of the variance between classes that a line explains
_TOUCHING = 0.25  # the spread within a class, in steps between classes; rounding alone leaves 0.29
_CLEAR_PATTERN = 0.4  # a correlation with the logarithms of the counts
_SURE = 3  # standard deviations of that correlation, for classes in an arbitrary order
_SURE_IF_NUMBERED = 4


def check_classes(examples: Examples, path: str | None) -> None:
    """Refuse rows of features whose label cannot be a class."""
    classes, members, counts = np.unique(examples.labels, return_inverse=True, return_counts=True)
    if len(classes) <= _FEW_CLASSES or examples.inputs.ndim != 2:
        return
    rare = counts[counts < _RARE].sum() / counts.sum()
    values = _numbers(classes)
    if values is None or _are_numbered(values):
        cause = "most rows have a rare one" if examples.columns and rare > 0.5 else None
    else:
        cause = "many rows have a rare one" if rare > 0.2 else None
    if cause is None and values is not None:
        cause = _sign_in_counts(values, counts) or _sign_in_features(values, counts, examples.inputs, members)
    if cause:
        raise SettingError(
            f"{path}: the label looks like a continuous measurement, not a class: it has {len(classes):,} "
            f"different values in {counts.sum():,} rows, and {cause}. Simeon trains classifiers, and does no "
            "regression: group the values into a few classes. If they are classes, name them in words, "
            f"such as 'class 7', with {_RARE} rows or more of each"
        )


def _sign_in_counts(values: Array, counts: Array) -> str | None:
    """How common a class is has nothing to do with its code, unless the codes are in order of that."""
    ranks = values.argsort().argsort()
    patterns = {
        "middling values are the commonest": -abs(ranks - ranks.mean()),
        "round values are the commonest": values % 10 == 0,
    }
    deviations = _SURE_IF_NUMBERED if _are_numbered(values) else _SURE
    least = max(_CLEAR_PATTERN, deviations / np.sqrt(len(values)))
    for sign, pattern in patterns.items():
        if np.ptp(counts) and np.ptp(pattern * 1.0) and np.corrcoef(pattern, np.log(counts))[0, 1] > least:
            return sign
    return None


def _sign_in_features(values: Array, counts: Array, inputs: Array, members: Array) -> str | None:
    if not _are_evenly_spaced(values):
        return None  # diagnostic codes have uneven gaps
    if (values != np.round(values)).any():
        return "they are evenly spaced fractions"
    varied = inputs[:, inputs.min(0) < inputs.max(0)]
    means = np.zeros((len(counts), varied.shape[1]))
    np.add.at(means, members, varied)
    means /= counts[:, None]
    if _are_numbered(values):  # related classes are often numbered side by side, so it takes more
        follows = _has_trend(values, counts, means, varied.var(0, dtype=float))
        return "it rises or falls with a feature" if follows else None
    return "rows with close values are alike" if _is_smooth(means[np.argsort(values)]) else None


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


def _is_smooth(means: Array) -> bool:
    """Whether some feature's mean changes little from each class to the next."""
    successive = (np.diff(means, axis=0) ** 2).mean(0) / 2
    return bool((successive < _SMOOTH * means.var(0)).any())


def _has_trend(values: Array, counts: Array, means: Array, variances: Array) -> bool:
    """Whether some feature's class means lie along a line, and leave no gaps between neighbouring classes."""
    within = variances - np.average((means - np.average(means, 0, counts)) ** 2, 0, counts)
    capped = np.minimum(counts, np.median(counts))  # a few large classes lie along a line by chance
    shares = capped / capped.sum()
    values = values - shares @ values
    means = means - shares @ means
    slopes = (shares * values) @ means / (shares @ values**2)
    straight = slopes**2 * (shares @ values**2) > _STRAIGHT * (shares @ means**2)
    return bool((straight & (within > (_TOUCHING * slopes) ** 2)).any())
