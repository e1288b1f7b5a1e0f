"""Judge one value of a metric by what most sites reported for that metric.

A value is a number, a list of numbers, or text. The limits are wide on purpose: they catch only what no
honest site would report. docs/flower.md lists them for users.
"""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

NUMBER = "a number"
"""What `describe_form` calls a single number."""

_MAX_FINITE = 1e100  # beyond it a number counts as infinite, so that no sum overflows
_MAX_RATIO_TO_SCALE = 100_000  # of a value to what is usual for its metric
_MAX_IF_USUALLY_ZERO = 1e12  # a metric that is zero at most sites gives no scale
_MAX_IF_WIDE_RANGING = 1e20  # for a metric whose honest values span many orders of magnitude
_WIDE_RANGING_WORDS = re.compile("perplexity|ppl|mape|bytes|flops")

# A share is a metric that lies between 0 and 1, such as an accuracy.
_SHARE_WORDS = re.compile("acc|accuracy|auc|auroc|auprc|f1|precision|recall|sensitivity|specificity|dice|iou")
_NOT_SHARE_WORDS = re.compile(  # they make a share's name that of something else
    "adjusted|change|delta|diff|difference|drop|error|gain|gap|improvement|log|loss|neg|ratio|relative|sum"
)
_SHARE_ROUNDING = 1e-3  # by which a share may stray outside 0 to 1
_SHARE_MARGIN = 10  # times the range of the values within 0 to 1, by which others may lie beyond them
_LOWEST_SHARE = -0.25  # however wide that margin is


def is_finite(value: Any) -> bool:
    """Return whether every number in the value is finite, and small enough to be summed."""
    for number in _numbers(value):
        # A Python integer may be too large to convert.
        magnitude = abs(number) if isinstance(number, int) else abs(float(number))
        if not magnitude <= _MAX_FINITE:  # NaN fails every comparison
            return False
    return True


def is_numeric(value: Any) -> bool:
    """Return whether the value is a number, or a list that holds only numbers."""
    if isinstance(value, list):
        return len(_numbers(value)) == len(value)
    return isinstance(value, Real)


def describe_form(value: Any) -> str:
    """Describe the value's type and length, which must match across sites for values to be combined."""
    if isinstance(value, list):
        items = "numbers" if is_numeric(value) else "items"
        return f"a list of {len(value)} {items}"
    return NUMBER if isinstance(value, Real) else "text"


@dataclass(frozen=True)
class MetricProfile:
    """What most sites' values of one metric are like."""

    median_magnitude: float
    is_list: bool
    is_tally: bool
    """Whether it counts something: its values are integers, or zero at most sites."""
    bounds: tuple[float, float]
    allowance: float
    """A smaller magnitude is believable, whatever the other sites' are."""

    @classmethod
    def from_values(cls, name: str, values: list[Any]) -> "MetricProfile":
        """Return the profile of a metric from the sites' finite values, of which there must be one."""
        median_magnitude = statistics.median_low(map(_magnitude, values))
        allowance = 0.0
        if any(map(_WIDE_RANGING_WORDS.fullmatch, _words(name))):
            allowance = _MAX_IF_WIDE_RANGING
        elif median_magnitude == 0:
            allowance = _MAX_IF_USUALLY_ZERO
        return cls(
            median_magnitude,
            is_list=_is_majority(isinstance(value, list) for value in values),
            is_tally=_is_majority(map(_is_integral, values)) or median_magnitude == 0,
            bounds=_share_bounds(name, values),
            allowance=allowance,
        )

    def find_fault(self, value: Any, count: float, median_count: float) -> str | None:
        """Return why a value from a site with `count` examples is not believable, or None if it is."""
        if not is_finite(value):
            return "is not finite"
        if isinstance(value, list) != self.is_list:
            return f"is {describe_form(value)}, unlike most sites'"
        lowest, highest = self.bounds
        if not all(lowest <= number <= highest for number in _numbers(value)):
            return "is not between 0 and 1, as most sites' are"
        # A sum grows with its site, and a tally of something rare is zero at most sites.
        scale = max(1, self.median_magnitude, self.median_magnitude * count / median_count)
        if self.is_tally:
            scale = max(scale, count)
        magnitude = _magnitude(value)
        if magnitude >= max(self.allowance, _MAX_RATIO_TO_SCALE * scale):
            return f"reaches {magnitude:.3g}, where the median is {self.median_magnitude:.3g}"
        return None


def _share_bounds(name: str, values: list[Any]) -> tuple[float, float]:
    """Return where a value must lie. It is unbounded unless the name and most sites say that it is a share.

    Small percentages and differences look like shares too. They are widely spread, which widens the margin.
    """
    if not _is_name_of_share(name) or not _is_majority(map(_is_share, values)):
        return -math.inf, math.inf
    shares = [float(number) for value in filter(_is_share, values) for number in _numbers(value)]
    smallest = min(shares, default=0)
    largest = max(shares, default=0)
    margin = _SHARE_MARGIN * (largest - smallest)
    lowest = min(0, max(_LOWEST_SHARE, smallest - margin))
    highest = max(1, largest + margin)
    return lowest - _SHARE_ROUNDING, highest + _SHARE_ROUNDING


def _is_name_of_share(name: str) -> bool:
    words = _words(name)
    if not words or any(map(_NOT_SHARE_WORDS.fullmatch, words)):
        return False
    return _SHARE_WORDS.fullmatch(words[-1]) is not None


def _words(name: str) -> list[str]:
    return re.findall("f1|[a-z]+", name.lower())


def _numbers(value: Any) -> list[Any]:
    """Return the numbers in a value. Text has none."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, Real)]


def _magnitude(value: Any) -> float:
    return max((abs(float(number)) for number in _numbers(value)), default=0.0)


def _is_share(value: Any) -> bool:
    return all(-_SHARE_ROUNDING <= number <= 1 + _SHARE_ROUNDING for number in _numbers(value))


def _is_integral(value: Any) -> bool:
    return all(isinstance(number, Integral) for number in _numbers(value))


def _is_majority(answers: Iterable[bool]) -> bool:
    votes = Counter(answers)
    return votes[True] > votes[False]
