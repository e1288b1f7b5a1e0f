"""Write a metric's value for people to read. This module imports nothing heavy."""

import re

MISSING = "–"
"""What stands in for a value that there is none of."""

_SIGNIFICANT_DIGITS = 4
_SPELT_OUT = 10**_SIGNIFICANT_DIGITS, 1e7  # between these, every digit reads better than an exponent
_ACCURACY_WORDS = re.compile("acc|accuracy")
_CLASSIFIER_SHARES = "backdoor", "unseen", "tuned"  # what the built-in classifiers measure beside accuracy
_NOT_SHARE_WORDS = re.compile("loss|error|log|sum|ratio")


def is_accuracy_like(name: str) -> bool:
    """Return whether the name is that of an accuracy, or of a backdoor's success."""
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    if not words or any(map(_NOT_SHARE_WORDS.fullmatch, words)):
        return False
    return words[-1] in _CLASSIFIER_SHARES or any(map(_ACCURACY_WORDS.fullmatch, words))


def percent(share: float | None) -> str:
    """Return a share as a percentage, with one decimal."""
    return MISSING if share is None else f"{share:.1%}"


def number(value: float | None) -> str:
    """Return a number of any scale with a few significant digits."""
    if value is None:
        return MISSING
    lowest, highest = _SPELT_OUT
    if lowest <= abs(value) < highest:
        return f"{value:,.0f}"
    return f"{value:.{_SIGNIFICANT_DIGITS}g}"


def figure(name: str, value: float | None) -> str:
    """Return a metric's value: as a percentage if it is an accuracy-like share, and else as a number.

    >>> figure("accuracy", 0.9123), figure("dice", 0.9123), figure("loss", 31415.9)
    ('91.2%', '0.9123', '31,416')
    """
    if value is not None and 0 <= value <= 1 and is_accuracy_like(name):
        return percent(value)
    return number(value)
