"""What the page and the terminal both say first of a run. This module imports nothing heavy."""

from collections.abc import Sequence
from dataclasses import dataclass

from simeon.federation.goal import Goal
from simeon.federation.metrics import SPREADS
from simeon.federation.record import Record, Round


@dataclass(frozen=True)
class Measurement:
    """A metric's value in one round, and the site that it is from, if it is one site's."""

    value: float
    round: int
    site: str | None = None


@dataclass(frozen=True)
class Summary:
    """One run's result, by its main metric.

    Attributes:
        best: The best value of the main metric, if there is any.
        worst_site: The worst site's value of it, in the last round in which sites measured it.
        early_stop: When and why the run stopped early, if it did, in words that follow the rule's name.
        warnings: Why its last figures may mislead, in words of the same kind.
    """

    record: Record
    best: Measurement | None
    worst_site: Measurement | None
    early_stop: str | None
    warnings: list[str]

    @classmethod
    def of(cls, record: Record) -> "Summary":
        """Return the summary of a record, which need have no main metric and no rounds."""
        goal = record.goal
        best_round = record.best
        if goal is None or best_round is None:
            return cls(record, None, None, None, [])
        best = Measurement(best_round.metrics[goal.metric], best_round.number)
        worst_sites = worst_site_by_round(record, goal)
        worst_site = worst_sites[-1] if worst_sites else None
        warnings = list(filter(None, [_unmeasured_end(record, goal), _unbelieved_end(record)]))
        return cls(record, best, worst_site, _early_stop(record, goal, best), warnings)

    @property
    def rule(self) -> str:
        """The rule's name or label."""
        return str(self.record.header["rule"])

    def latest(self, metric: str) -> Measurement | None:
        """Return a metric's last value, if it has any."""
        for entry in reversed(self.record.rounds):
            if metric in entry.metrics:
                return Measurement(entry.metrics[metric], entry.number)
        return None

    def is_outdated(self, measurement: Measurement) -> bool:
        """Return whether the measurement is of an earlier model than the last."""
        return measurement.round != self.record.rounds[-1].number


def main_goal(records: Sequence[Record]) -> Goal | None:
    """Return the main metric of an experiment's runs, if any of them has one."""
    return next(filter(None, (record.goal for record in records)), None)


def shown_metrics(records: Sequence[Record], limit: int) -> list[str]:
    """Return the first few metrics of the runs, with the main one first.

    The median, lowest and highest of a metric across sites are left out, unless one is the main metric.
    """
    rounds = [entry for record in records for entry in record.rounds]
    reported = {name for entry in rounds for metrics in entry.sites.values() for name in metrics}
    spreads = {f"{kind} {name}" for kind in SPREADS for name in reported} - reported
    names = [name for entry in rounds for name in entry.metrics if name not in spreads]
    goal = main_goal(records)
    if goal is not None:
        names.insert(0, goal.metric)
    return list(dict.fromkeys(names))[:limit]


def worst_site_in(entry: Round, goal: Goal) -> Measurement | None:
    """Return the worst site's value of the main metric in a round, if sites measured it then."""
    site = goal.worst_site(entry.sites)
    if site is None:
        return None
    return Measurement(entry.sites[site][goal.site_metric], entry.number, site)


def worst_site_by_round(record: Record, goal: Goal) -> list[Measurement]:
    """Return the worst site of each round in which sites measured the main metric."""
    return list(filter(None, (worst_site_in(entry, goal) for entry in record.rounds)))


def _early_stop(record: Record, goal: Goal, best: Measurement) -> str | None:
    """Return the notice for a run whose patience ran out before its rounds did."""
    experiment = record.header.get("experiment") or {}
    patience = experiment.get("patience")
    last = record.rounds[-1].number
    since_best = sum(1 for entry in record.rounds if entry.metrics and entry.number > best.round)
    if patience is None or since_best < patience or last >= experiment["rounds"]:
        return None
    return (
        f"stopped early, after round {last} of {experiment['rounds']}: "
        f"{goal.metric} had not improved since round {best.round}"
    )


def _unmeasured_end(record: Record, goal: Goal) -> str | None:
    """Return the warning for a run whose last model should have a main metric, and has none."""
    last = record.rounds[-1]
    experiment = record.header.get("experiment") or {}
    was_due = bool(last.metrics or last.unbelieved) or last.number == experiment.get("rounds")
    if not was_due or goal.metric in last.metrics:
        return None
    return f"has no {goal.metric} for its last model, of round {last.number}: that model may have diverged"


def _unbelieved_end(record: Record) -> str | None:
    """Return the warning for a run whose last figures lack some sites, which may be the worst."""
    sites = sorted(record.rounds[-1].unbelieved)
    if not sites:
        return None
    others = f" and {len(sites) - 1} more" if len(sites) > 1 else ""
    return f"has last figures that leave out {sites[0]}{others}, whose metrics were not believable"
