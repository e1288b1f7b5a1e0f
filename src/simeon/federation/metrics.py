"""The metrics that sites report: which to believe, their average, and their spread.

No figure is ever altered. An honest site that the model fails looks like a liar, so only what no
honest site would say is left out, and the median goes beside the average that a liar can move.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from simeon.federation.metric_values import NUMBER, MetricProfile, describe_form, is_finite, is_numeric
from simeon.limits import MAX_EXAMPLES_RATIO

Report = tuple[Any, Mapping[str, Any]]
"""How many examples a site says it has, and its metrics: numbers, lists of numbers, or text."""
MetricsBySite = Mapping[str, Mapping[str, Any]]
"""Each site's metrics, by name."""
SPREADS = "median", "lowest", "highest"
"""The words that go before a metric's name, for the figures of `spread`."""
_MIN_SITES_FOR_MEDIAN = 3  # two have no majority
_PLAUSIBLE_COUNT = 10**8  # examples: one site may have fewer, however small the others are


@dataclass(frozen=True)
class Screened:
    """The sites' reports, sorted by whether they are believed."""

    believed: dict[str, Report] = field(default_factory=dict)
    """The reports that are believed, as they were sent."""
    faults: dict[str, str] = field(default_factory=dict)
    """Why each of the other reports is not believed."""
    remains: dict[str, dict[str, float]] = field(default_factory=dict)
    """The believable numbers in those other reports. They enter no average, but may show the worst site."""


def screen(reports: Mapping[str, Report]) -> Screened:
    """Sort the sites' reports. One is believed only if its count and all of its values are."""
    faults, median_count = _screen_counts(reports)
    counts = {site: count for site, (count, _) in reports.items() if site not in faults}
    believable: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, values in _by_metric(_without_counts(reports)).items():
        counted_values = [value for site, value in values.items() if site in counts]
        finite_values = list(filter(is_finite, counted_values))
        sent_by_all = len(counted_values) == len(counts)
        if sent_by_all and len(counts) > 1 and not finite_values:
            continue  # undefined everywhere, which is no site's fault and spoils no other metric
        profile = MetricProfile.from_values(name, finite_values or [0])
        for site, value in values.items():
            count = counts.get(site, median_count)
            fault = profile.find_fault(value, count, median_count)
            if fault:
                faults.setdefault(site, f"its {name!a:.80} {fault}")
            elif count:
                believable[site][name] = value
    believed = {site: report for site, report in reports.items() if site not in faults}
    remains = {site: scalars(believable[site]) for site in faults}
    return Screened(believed, faults, remains)


def _screen_counts(reports: Mapping[str, Report]) -> tuple[dict[str, str], float]:
    """Return why each unbelievable count of examples is so, and the median of the positive counts."""
    faults = {}
    counts = {}
    for site, (count, _) in reports.items():
        if count is None:
            faults[site] = "it has no example count"
        elif not _is_valid_count(count):
            faults[site] = "its example count is not a finite number, zero or more"
        else:
            counts[site] = count
    positive_counts = [count for count in counts.values() if count]
    median_count = statistics.median_low(positive_counts or [1])
    for site, count in counts.items():
        if count >= _PLAUSIBLE_COUNT and count > MAX_EXAMPLES_RATIO * median_count:
            faults[site] = f"its example count, {count:.3g}, is over {MAX_EXAMPLES_RATIO:,} times the median"
    return faults, median_count


def _is_valid_count(count: Any) -> bool:
    if isinstance(count, bool) or describe_form(count) != NUMBER:
        return False
    return is_finite(count) and bool(count >= 0)


def undefined_metrics(believed: Mapping[str, Report]) -> list[str]:
    """Return the names of the metrics that are finite at no site, and so have no average."""
    by_metric = _by_metric(_without_counts(believed))
    return [name for name, values in by_metric.items() if not any(map(is_finite, values.values()))]


def find_omissions(metrics_by_site: MetricsBySite) -> dict[str, str]:
    """Return the sites that lack a metric which most sites sent, each with the reason."""
    faults = {}
    for name, values in _by_metric(metrics_by_site).items():
        if 2 * len(values) > len(metrics_by_site):
            for site in metrics_by_site:
                if site not in values:
                    faults[site] = f"it sent no {name!a:.80}"
    return faults


def find_mismatches(metrics_by_site: MetricsBySite) -> dict[str, str]:
    """Return the sites that lack a metric which most sent, or sent it in another form, with the reason."""
    faults = find_omissions(metrics_by_site)
    for name, usual_form in _usual_forms(metrics_by_site).items():
        for site, metrics in metrics_by_site.items():
            if name not in metrics:
                continue
            form = describe_form(metrics[name])
            if form != usual_form:
                faults.setdefault(site, f"its {name!a:.80} is {form}, not {usual_form}")
    return faults


def average(believed: Mapping[str, Report]) -> dict[str, Any]:
    """Return FedAvg's figures: the mean of each numeric metric, weighted by examples.

    A metric that at least half of the sites sent is averaged over those that gave it the usual form.
    """
    metrics_by_site = _of_sites_with_examples(believed)
    averages: dict[str, Any] = {}
    for name, usual_form in _usual_forms(metrics_by_site).items():
        counts = []
        values = []
        for site, metrics in metrics_by_site.items():
            if name in metrics and describe_form(metrics[name]) == usual_form and is_finite(metrics[name]):
                counts.append(believed[site][0])
                values.append(metrics[name])
        if not values or not is_numeric(values[0]):
            continue
        if isinstance(values[0], list):
            averages[name] = [_weighted_mean(counts, items) for items in zip(*values, strict=True)]
        else:
            averages[name] = _weighted_mean(counts, values)
    return averages


def _weighted_mean(counts: Sequence[float], values: Iterable[float]) -> float:
    """Return the mean in FedAvg's order of operations, so that even the rounding is the same."""
    total = sum(counts)
    mean = 0.0
    for count, value in zip(counts, values, strict=True):
        mean += float(value) * (count / total)
    return mean


def by_site(screened: Screened) -> dict[str, dict[str, float]]:
    """Return each site's believable figures, for the metrics that are one number at half of them or more."""
    believed = _of_sites_with_examples(screened.believed)
    forms = _usual_forms(believed or screened.remains)
    figures_by_site = {}
    for site, metrics in (believed | screened.remains).items():
        figures = {name: value for name, value in scalars(metrics).items() if forms.get(name) == NUMBER}
        if figures or site in believed:
            figures_by_site[site] = figures
    return figures_by_site


def spread(screened: Screened) -> dict[str, float]:
    """Return the median, lowest and highest of each metric that is one number. Every site counts alike.

    They are named as in `median auc`. Only believed reports enter the median, which takes three of them.
    """
    figures = {}
    for name, values in _by_metric(by_site(screened)).items():
        believed = [value for site, value in values.items() if site in screened.believed]
        if len(believed) >= _MIN_SITES_FOR_MEDIAN:
            figures[f"median {name}"] = statistics.median(believed)
        figures[f"lowest {name}"] = min(values.values())
        figures[f"highest {name}"] = max(values.values())
    return figures


def beside(figures: Mapping[str, Any], more: Mapping[str, float]) -> dict[str, Any]:
    """Return the figures, followed by those of `more` whose names are not taken."""
    return dict(figures) | {name: value for name, value in more.items() if name not in figures}


def scalars(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the metrics that are one finite number, which are those that a record keeps."""
    return {
        name: float(value) for name, value in metrics.items() if isinstance(value, Real) and is_finite(value)
    }


def _without_counts(reports: Mapping[str, Report]) -> dict[str, Mapping[str, Any]]:
    return {site: metrics for site, (_, metrics) in reports.items()}


def _of_sites_with_examples(reports: Mapping[str, Report]) -> dict[str, Mapping[str, Any]]:
    """Return the metrics by site. A site with no examples has measured nothing, and is passed over."""
    return {site: metrics for site, (count, metrics) in reports.items() if count}


def _by_metric(metrics_by_site: MetricsBySite) -> dict[str, dict[str, Any]]:
    """Turn each site's metrics into each metric's values by site."""
    by_metric: dict[str, dict[str, Any]] = defaultdict(dict)
    for site, metrics in metrics_by_site.items():
        for name, value in metrics.items():
            by_metric[name][site] = value
    return by_metric


def _usual_forms(metrics_by_site: MetricsBySite) -> dict[str, str]:
    """Return the metrics that at least half of the sites sent, with the form that most of those gave them."""
    forms = {}
    for name, values in _by_metric(metrics_by_site).items():
        form, votes = Counter(map(describe_form, values.values())).most_common(1)[0]
        if 2 * len(values) >= len(metrics_by_site) and 2 * votes > len(values):
            forms[name] = form
    return forms
