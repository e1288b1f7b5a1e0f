"""Sites' own reports of loss and accuracy: which to believe, their average, and their spread.

No figure is ever altered. An honest site that the model fails looks like a liar, so only what no
honest site would say is left out, and the median goes beside the average that a liar can move.
"""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from simeon.limits import MAX_EXAMPLES_RATIO

Report = tuple[Any, Mapping[str, Any]]
"""How many examples a site says it has, and its metrics: numbers, lists of numbers, or text."""
SPREADS = "median", "lowest", "highest"
"""The words that go before a metric's name, for the figures of `spread`."""
_MEDIAN_QUORUM = 3  # two have no majority
_LARGEST = 1e100  # beyond it a number counts as infinite, so that no sum overflows
_PLAUSIBLE_COUNT = 10**6  # examples, which one site may have however small the others are
_MAX_RATIO = 10_000  # of a value to what is usual for its metric
_ROUNDING = 1e-3  # by which a share may stray outside 0 to 1
_SHARE = re.compile(
    r"(^|[^a-z])(acc|accuracy|auc|auroc|auprc|f1|precision|recall|sensitivity|specificity|dice|iou)$",
    re.IGNORECASE,
)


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


@dataclass(frozen=True)
class _Usual:
    """What most sites' values of one metric are like."""

    size: float
    is_list: bool
    is_share: bool
    is_tally: bool

    @classmethod
    def of(cls, name: str, values: list[Any]) -> "_Usual":
        size = statistics.median_low(map(_size, values))
        whole = _most(all(isinstance(number, Integral) for number in _numbers(value)) for value in values)
        return cls(
            size,
            is_list=_most(isinstance(value, list) for value in values),
            is_share=bool(_SHARE.search(name)) and _most(map(_is_share, values)),
            is_tally=whole or not size,
        )

    def fault(self, value: Any, count: float, usual_count: float) -> str | None:
        """Why a value from a site with `count` examples is not believable, if it is not."""
        if not _is_finite(value):
            return "is not finite"
        if isinstance(value, list) != self.is_list:
            return f"is {_form(value)}, unlike most sites'"
        if self.is_share and not _is_share(value):
            return "is not between 0 and 1, as most sites' are"
        # A sum grows with its site, and a tally of something rare is zero at most sites.
        scale = max(1, self.size, self.size * count / usual_count, count if self.is_tally else 0)
        if _size(value) > _MAX_RATIO * scale:
            return f"reaches {_size(value):.3g}, where the median is {self.size:.3g}"
        return None


def _count_fault(count: Any) -> str | None:
    if count is None:
        return "it has no example count"
    if isinstance(count, bool) or _form(count) != "a number" or not _is_finite(count) or count < 0:
        return "its example count is not a finite number, zero or more"
    return None


def screen(reports: Mapping[str, Report]) -> tuple[dict[str, Report], dict[str, str]]:
    """The believable reports, as they were sent, and why each of the others is not."""
    faults = {site: why for site, (count, _) in reports.items() if (why := _count_fault(count))}
    counts = {site: count for site, (count, _) in reports.items() if site not in faults}
    usual_count = statistics.median_low([count for count in counts.values() if count] or [1])
    for site, count in counts.items():
        if count > max(_PLAUSIBLE_COUNT, MAX_EXAMPLES_RATIO * usual_count):
            faults[site] = f"its example count, {count:.3g}, is over {MAX_EXAMPLES_RATIO:,} times the median"
    counted = {site: own for site, (_, own) in reports.items() if site not in faults}
    for name, sent in _by_metric(counted).items():
        finite = [value for value in sent.values() if _is_finite(value)]
        if not finite and len(sent) == len(counted) > 1:
            continue  # undefined everywhere, which is no site's fault and spoils no other metric
        usual = _Usual.of(name, finite or [0])
        for site, value in sent.items():
            why = usual.fault(value, counts[site], usual_count)
            if why:
                faults.setdefault(site, f"its {name!a:.80} {why}")
    return {site: report for site, report in reports.items() if site not in faults}, faults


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


def spread(believed: Mapping[str, Report]) -> dict[str, float]:
    """The median, lowest and highest of each metric that is one number, with every site counting alike."""
    figures = {}
    for name, column in _columns(believed).items():
        if isinstance(column[0][1], list):
            continue
        values = [float(value) for _, value in column]
        if len(values) >= _MEDIAN_QUORUM:
            figures[f"median {name}"] = statistics.median(values)
        figures[f"lowest {name}"] = min(values)
        figures[f"highest {name}"] = max(values)
    return figures


def beside(figures: Mapping[str, Any], more: Mapping[str, float]) -> dict[str, Any]:
    """The figures, followed by those of `more` whose names are free."""
    return dict(figures) | {name: value for name, value in more.items() if name not in figures}


def scalars(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The metrics that a record keeps."""
    return {
        name: float(value) for name, value in metrics.items() if isinstance(value, Real) and _is_finite(value)
    }
