"""Sites' own reports of loss and accuracy: which to believe, their average, and their spread.

No figure is ever altered. An honest site that the model fails looks like a liar, so only what no
honest site would say is left out, and the median goes beside the average that a liar can move.
"""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from simeon.limits import MAX_EXAMPLES_RATIO

Report = tuple[Any, Mapping[str, Any]]
"""How many examples a site says it has, and its metrics: numbers, lists of numbers, or text."""
SPREADS = "median", "lowest", "highest"
"""The words that go before a metric's name, for the figures of `spread`."""
_MEDIAN_QUORUM = 3  # two have no majority
_LARGEST = 1e100  # beyond it a number counts as infinite, so that no sum overflows
_PLAUSIBLE_COUNT = 10**8  # examples: one site may have fewer, however small the others are
_MAX_RATIO = 100_000  # of a value to what is usual for its metric
_MAX_RARE = 1e12  # of a metric that is zero at most sites, which gives no scale
_MAX_WIDE = 1e20  # of a metric whose honest values span many orders of magnitude
_ROUNDING = 1e-3  # by which a share may stray outside 0 to 1
_STRAY = 10  # times the spread of the values within 0 to 1, by which others may lie beyond them
_LOWEST_STRAY = -0.25
_SHARE = re.compile("acc|accuracy|auc|auroc|auprc|f1|precision|recall|sensitivity|specificity|dice|iou")
_DERIVED = re.compile(  # words that make a share's name that of something else
    "adjusted|change|delta|diff|difference|drop|error|gain|gap|improvement|log|loss|neg|ratio|relative|sum"
)
_WIDE = re.compile("perplexity|ppl|mape|bytes|flops")


@dataclass(frozen=True)
class Screened:
    """The sites' reports, sorted by whether they are believed."""

    believed: dict[str, Report] = field(default_factory=dict)
    """As they were sent."""
    faults: dict[str, str] = field(default_factory=dict)
    """Why each of the others is not."""
    remains: dict[str, dict[str, float]] = field(default_factory=dict)
    """The believable numbers of those others. They enter no average, but may show the worst site."""


def _numbers(value: Any) -> list[Any]:
    """The numbers in a metric. Text has none."""
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, Real)]


def _is_finite(value: Any) -> bool:
    return all(
        abs(number if isinstance(number, int) else float(number)) <= _LARGEST for number in _numbers(value)
    )


def _size(value: Any) -> float:
    return max((abs(float(number)) for number in _numbers(value)), default=0.0)


def _is_share(value: Any) -> bool:
    return all(-_ROUNDING <= number <= 1 + _ROUNDING for number in _numbers(value))


def _most(answers: Iterable[bool]) -> bool:
    votes = Counter(answers)
    return votes[True] > votes[False]


def _form(value: Any) -> str:
    """What must match across sites for values to be combined."""
    if isinstance(value, list):
        return f"a list of {len(value)} {'numbers' if len(_numbers(value)) == len(value) else 'items'}"
    return "a number" if isinstance(value, Real) else "text"


def _by_metric(metrics: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Each site's metrics, turned into each metric's sites."""
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for site, own in metrics.items():
        for name, value in own.items():
            found[name][site] = value
    return found


def _words(name: str) -> list[str]:
    return re.findall("f1|[a-z]+", name.lower())


def _share_bounds(name: str, values: list[Any]) -> tuple[float, float]:
    """Where a value must lie, if the name and most sites say that the metric is a share.

    Small percentages and differences look like shares too. They are widely spread, and that makes room.
    """
    words = _words(name)
    named = words and _SHARE.fullmatch(words[-1]) and not any(map(_DERIVED.fullmatch, words))
    if not named or not _most(map(_is_share, values)):
        return -math.inf, math.inf
    shares = [float(number) for value in filter(_is_share, values) for number in _numbers(value)] or [0]
    room = _STRAY * (max(shares) - min(shares))
    lowest = max(_LOWEST_STRAY, min(shares) - room)
    return min(0, lowest) - _ROUNDING, max(1, max(shares) + room) + _ROUNDING


@dataclass(frozen=True)
class _Usual:
    """What most sites' values of one metric are like."""

    size: float
    is_list: bool
    is_tally: bool
    bounds: tuple[float, float]
    allowance: float
    """A smaller size is believable, whatever the others' are."""

    @classmethod
    def of(cls, name: str, values: list[Any]) -> "_Usual":
        size = statistics.median_low(map(_size, values))
        whole = _most(all(isinstance(number, Integral) for number in _numbers(value)) for value in values)
        allowance = 0 if size else _MAX_RARE
        return cls(
            size,
            is_list=_most(isinstance(value, list) for value in values),
            is_tally=whole or not size,
            bounds=_share_bounds(name, values),
            allowance=_MAX_WIDE if any(map(_WIDE.fullmatch, _words(name))) else allowance,
        )

    def fault(self, value: Any, count: float, usual_count: float) -> str | None:
        """Why a value from a site with `count` examples is not believable, if it is not."""
        if not _is_finite(value):
            return "is not finite"
        if isinstance(value, list) != self.is_list:
            return f"is {_form(value)}, unlike most sites'"
        lowest, highest = self.bounds
        if not all(lowest <= number <= highest for number in _numbers(value)):
            return "is not between 0 and 1, as most sites' are"
        # A sum grows with its site, and a tally of something rare is zero at most sites.
        scale = max(1, self.size, self.size * count / usual_count, count if self.is_tally else 0)
        if _size(value) >= max(self.allowance, _MAX_RATIO * scale):
            return f"reaches {_size(value):.3g}, where the median is {self.size:.3g}"
        return None


def _count_fault(count: Any) -> str | None:
    if count is None:
        return "it has no example count"
    if isinstance(count, bool) or _form(count) != "a number" or not _is_finite(count) or count < 0:
        return "its example count is not a finite number, zero or more"
    return None


def screen(reports: Mapping[str, Report]) -> Screened:
    """A report is believed only if its count and all its values are."""
    faults = {site: why for site, (count, _) in reports.items() if (why := _count_fault(count))}
    counts = {site: count for site, (count, _) in reports.items() if site not in faults}
    usual_count = statistics.median_low([count for count in counts.values() if count] or [1])
    for site, count in counts.items():
        if count >= _PLAUSIBLE_COUNT and count > MAX_EXAMPLES_RATIO * usual_count:
            faults[site] = f"its example count, {count:.3g}, is over {MAX_EXAMPLES_RATIO:,} times the median"
    counts = {site: count for site, count in counts.items() if site not in faults}
    sound: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, sent in _by_metric({site: own for site, (_, own) in reports.items()}).items():
        counted = [value for site, value in sent.items() if site in counts]
        finite = list(filter(_is_finite, counted))
        if not finite and len(counted) == len(counts) > 1:
            continue  # undefined everywhere, which is no site's fault and spoils no other metric
        usual = _Usual.of(name, finite or [0])
        for site, value in sent.items():
            count = counts.get(site, usual_count)
            why = usual.fault(value, count, usual_count)
            if why:
                faults.setdefault(site, f"its {name!a:.80} {why}")
            elif count:
                sound[site][name] = value
    believed = {site: report for site, report in reports.items() if site not in faults}
    return Screened(believed, faults, {site: scalars(sound[site]) for site in faults})


def undefined(believed: Mapping[str, Report]) -> list[str]:
    """The metrics that were finite at no site, and so have no average."""
    by_metric = _by_metric({site: own for site, (_, own) in believed.items()})
    return [name for name, sent in by_metric.items() if not any(map(_is_finite, sent.values()))]


def _usual_forms(metrics: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """The metrics that at least half of the sites sent, in the form that most of those gave them."""
    forms = {}
    for name, sent in _by_metric(metrics).items():
        form, votes = Counter(map(_form, sent.values())).most_common(1)[0]
        if 2 * len(sent) >= len(metrics) and 2 * votes > len(sent):
            forms[name] = form
    return forms


def lacking(metrics: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """The sites that lack a metric which most sites sent, with the reason."""
    faults: dict[str, str] = {}
    for name, sent in _by_metric(metrics).items():
        if 2 * len(sent) > len(metrics):
            faults |= {site: f"it sent no {name!a:.80}" for site in metrics if site not in sent}
    return faults


def misfits(metrics: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """The sites that lack a metric which most sites sent, or sent it in another form, with the reason."""
    faults = lacking(metrics)
    for name, form in _usual_forms(metrics).items():
        for site, own in metrics.items():
            if name in own and _form(own[name]) != form:
                faults.setdefault(site, f"its {name!a:.80} is {_form(own[name])}, not {form}")
    return faults


def _columns(reports: Mapping[str, Report]) -> dict[str, list[tuple[float, Any]]]:
    """For each metric that can be combined, the count and the value of each site that measured it."""
    measured = {site: own for site, (count, own) in reports.items() if count}
    columns = {}
    for name, form in _usual_forms(measured).items():
        column = [
            (reports[site][0], own[name])
            for site, own in measured.items()
            if name in own and _form(own[name]) == form and _is_finite(own[name])
        ]
        if column and form.endswith(("number", "numbers")):
            columns[name] = column
    return columns


def _weighted_mean(counts: Iterable[float], values: Iterable[float]) -> float:
    """In FedAvg's order of operations, so that even the rounding is the same."""
    counts = list(counts)
    total = sum(counts)
    mean = 0.0
    for count, value in zip(counts, values, strict=True):
        mean += float(value) * (count / total)
    return mean


def average(believed: Mapping[str, Report]) -> dict[str, Any]:
    """FedAvg's figures: the mean of each numeric metric, weighted by examples."""
    averages: dict[str, Any] = {}
    for name, column in _columns(believed).items():
        counts, values = zip(*column, strict=True)
        if isinstance(values[0], list):
            averages[name] = [_weighted_mean(counts, items) for items in zip(*values, strict=True)]
        else:
            averages[name] = _weighted_mean(counts, values)
    return averages


def by_site(screened: Screened) -> dict[str, dict[str, float]]:
    """Each site's believable figures, for the metrics that are one number at half of the sites or more."""
    measured = {site: own for site, (count, own) in screened.believed.items() if count}
    names = {name for name, form in _usual_forms(measured or screened.remains).items() if form == "a number"}
    figures = {
        site: {name: value for name, value in scalars(own).items() if name in names}
        for site, own in (measured | screened.remains).items()
    }
    return {site: own for site, own in figures.items() if own or site in measured}


def spread(screened: Screened) -> dict[str, float]:
    """The median, lowest and highest of each metric that is one number, with every site counting alike.

    Only believed reports enter the median.
    """
    figures = {}
    for name, values in _by_metric(by_site(screened)).items():
        believed = [value for site, value in values.items() if site in screened.believed]
        if len(believed) >= _MEDIAN_QUORUM:
            figures[f"median {name}"] = statistics.median(believed)
        figures[f"lowest {name}"] = min(values.values())
        figures[f"highest {name}"] = max(values.values())
    return figures


def beside(figures: Mapping[str, Any], more: Mapping[str, float]) -> dict[str, Any]:
    """The figures, followed by those of `more` whose names are free."""
    return dict(figures) | {name: value for name, value in more.items() if name not in figures}


def scalars(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The metrics that a record keeps."""
    return {
        name: float(value) for name, value in metrics.items() if isinstance(value, Real) and _is_finite(value)
    }
