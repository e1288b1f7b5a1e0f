"""What a run's report says of each site: whether the rule distrusted it, and how the model did there."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from simeon.federation.record import Record, Round

MAX_METRICS = 8
"""How many metrics a page shows."""
_MAX_SITES = 200
_OFTEN = 1 / 4  # of the rounds in which a site took part


@dataclass(frozen=True)
class Suspect:
    """A site that was left out or marked down.

    Attributes:
        distrusted_rounds: In how many rounds that happened.
        rounds: In how many it took part.
        weight: Its mean weight, where an equal share is one.
        reason: The last reason that was given.
    """

    site: str
    is_attacker: bool
    distrusted_rounds: int
    rounds: int
    weight: float | None
    reason: str

    @property
    def is_frequent(self) -> bool:
        """Whether it was distrusted in over a quarter of its rounds."""
        return self.distrusted_rounds > _OFTEN * self.rounds


def find_suspects(record: Record) -> list[Suspect]:
    """Return the sites that were left out or marked down, the most often first."""
    distrusted: Counter[str] = Counter()
    present: Counter[str] = Counter()
    reasons: dict[str, str] = {}
    weights = defaultdict(list)
    hidden_rounds = 0  # which do not say who took part
    for entry in record.rounds:
        reasons |= entry.reasons | entry.rejected
        distrusted.update([*entry.reasons, *entry.rejected])
        if not entry.weights:
            hidden_rounds += 1
            continue
        present.update({*entry.weights, *entry.rejected})
        for site, weight in entry.weights.items():
            weights[site].append(weight * len(entry.weights))
    attackers = {site for entry in record.rounds for site in entry.attackers}
    suspects = []
    for site, count in distrusted.most_common(_MAX_SITES):
        mean_weight = fmean(weights[site]) if site in weights else None
        rounds = present[site] + hidden_rounds
        suspects.append(Suspect(site, site in attackers, count, rounds, mean_weight, reasons[site]))
    return suspects


@dataclass(frozen=True)
class SiteMetrics:
    """One site's metrics, and the round whose model they measure, which is None after fine-tuning."""

    round: int | None
    values: Mapping[str, float | None]


@dataclass(frozen=True)
class SiteTables:
    """How the model did at each site.

    Attributes:
        metrics: The names of the sites' metrics, with the main one first.
        latest: Each site's latest metrics: from fine-tuning, or else as it reported them.
        last_evaluation: The last round whose model the sites measured, if any.
        ranked: By metric, each site's value in that round and its name, the lowest first.
        unbelieved: The sites whose metrics were left out, each with the last round of that and its reason.
    """

    metrics: list[str]
    latest: dict[str, SiteMetrics]
    last_evaluation: Round | None
    ranked: dict[str, list[tuple[float, str]]]
    unbelieved: dict[str, tuple[int, str]]

    @classmethod
    def of(cls, record: Record) -> "SiteTables":
        """Return the tables of a record. They are empty if no site evaluated a model."""
        latest: dict[str, SiteMetrics] = {}
        unbelieved: dict[str, tuple[int, str]] = {}
        last_evaluation = None
        for entry in record.rounds:
            latest |= {site: SiteMetrics(entry.number, values) for site, values in entry.sites.items()}
            unbelieved |= {site: (entry.number, reason) for site, reason in entry.unbelieved.items()}
            if any(entry.sites.values()):
                last_evaluation = entry
        for site, scores in record.header.get("sites", {}).items():
            latest[site] = SiteMetrics(None, {"accuracy": scores["global"], "tuned": scores["tuned"]})
        latest = dict(sorted(latest.items())[:_MAX_SITES])
        unbelieved = dict(sorted(unbelieved.items())[:_MAX_SITES])
        metrics = _main_first([name for site in latest.values() for name in site.values], record)
        ranked = {} if last_evaluation is None else _rank_sites(last_evaluation, record)
        return cls(metrics, latest, last_evaluation, ranked, unbelieved)


def _main_first(metrics: Sequence[str], record: Record) -> list[str]:
    goal = record.goal
    main = None if goal is None else goal.site_metric
    return sorted(dict.fromkeys(metrics), key=lambda name: name != main)[:MAX_METRICS]


def _rank_sites(entry: Round, record: Record) -> dict[str, list[tuple[float, str]]]:
    by_metric = defaultdict(list)
    for site, values in entry.sites.items():
        for name, value in values.items():
            by_metric[name].append((value, site))
    return {name: sorted(by_metric[name]) for name in _main_first(list(by_metric), record)}
