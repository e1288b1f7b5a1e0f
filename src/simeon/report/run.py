"""The report of one experiment: did training work, and who was trusted?"""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from simeon.errors import FileError
from simeon.federation.metrics import SPREADS
from simeon.federation.record import Record, Round
from simeon.federation.recorder import RECORD_FILE
from simeon.privacy.soundness import IN_THE_CLEAR
from simeon.report import figures
from simeon.report.pages import percent, write_page

_MAX_LISTED = 200
_MAX_MEASURES = 8
_LABELS = {
    "accuracy": "test accuracy",
    "backdoor": "backdoor success",
    "unseen": "backdoor on unseen images",
    "public accuracy": "accuracy on public examples",
    "tuned": "accuracy when fine-tuned",
}


@dataclass(frozen=True)
class Suspect:
    client: str
    attacker: bool
    rounds: int
    of: int
    weight: float | None
    """Its mean weight, where an equal share is one."""
    reason: str

    @property
    def often(self) -> bool:
        return self.rounds > self.of / 4


def suspects(record: Record) -> list[Suspect]:
    """The clients that were left out or marked down, most often first, each with its last reason."""
    counts: Counter[str] = Counter()
    seen: Counter[str] = Counter()
    reasons: dict[str, str] = {}
    weights = defaultdict(list)
    for entry in record.rounds:
        reasons |= entry.reasons | entry.rejected
        counts.update([*entry.reasons, *entry.rejected])
        seen.update({*entry.weights, *entry.rejected} if entry.weights else ())
        for client, weight in (entry.weights or {}).items():
            weights[client].append(weight * len(entry.weights or ()))
    hidden = sum(not entry.weights for entry in record.rounds)  # rounds that do not say who took part
    attackers = {client for entry in record.rounds for client in entry.attackers}
    return [
        Suspect(
            c,
            c in attackers,
            count,
            seen[c] + hidden,
            fmean(weights[c]) if c in weights else None,
            reasons[c],
        )
        for c, count in counts.most_common(_MAX_LISTED)
    ]


@dataclass(frozen=True)
class SiteScores:
    round: int | None
    """The round whose model they measure; None after fine-tuning."""
    figures: Mapping[str, float | None]


def site_scores(record: Record) -> dict[str, SiteScores]:
    """Each site's latest figures: from fine-tuning, or else as it reported them."""
    latest: dict[str, SiteScores] = {}
    for entry in record.rounds:
        latest |= {site: SiteScores(entry.number, scores) for site, scores in entry.sites.items()}
    for site, scores in record.header.get("sites", {}).items():
        latest[site] = SiteScores(None, {"accuracy": scores["global"], "tuned": scores["tuned"]})
    return dict(sorted(latest.items())[:_MAX_LISTED])


def last_assessed(record: Record) -> Round | None:
    """The last round whose model the sites measured."""
    return next((entry for entry in reversed(record.rounds) if any(entry.sites.values())), None)


def ranked_sites(entry: Round) -> dict[str, list[tuple[float, str]]]:
    """By metric, each site's figure and name, lowest first."""
    ranked = defaultdict(list)
    for site, scores in entry.sites.items():
        for name, value in scores.items():
            ranked[name].append((value, site))
    return {name: sorted(ranked[name]) for name in list(ranked)[:_MAX_MEASURES]}


def unbelieved(record: Record) -> dict[str, tuple[int, str]]:
    """The sites whose metrics were left out, each with the last round of that and its reason."""
    found = {site: (entry.number, why) for entry in record.rounds for site, why in entry.unbelieved.items()}
    return dict(sorted(found.items())[:_MAX_LISTED])


def _measures(records: Sequence[Record]) -> list[str]:
    """The metrics that get a column and a chart. Their spread across sites has a table of its own."""
    rounds = [entry for record in records for entry in record.rounds]
    reported = {name for entry in rounds for scores in entry.sites.values() for name in scores}
    spreads = {f"{kind} {name}" for kind in SPREADS for name in reported} - reported
    names = dict.fromkeys(name for entry in rounds for name in entry.metrics)
    return [name for name in names if name not in spreads][:_MAX_MEASURES]


def _figure(name: str, value: float | None) -> str:
    share = name in _LABELS or ("acc" in name.lower() and 0 <= (value or 0) <= 1)
    return percent(value) if share or value is None else f"{value:.4g}"


def read_records(folder: Path) -> list[Record]:
    records = []
    for path in sorted(folder.glob(f"*/{RECORD_FILE}")):
        records.append(Record.read(path))
        if not isinstance(records[-1].header.get("rule"), str):
            raise FileError(f"the run record {path} is damaged: its header names no rule")
    if not records:
        raise FileError(f"{folder} holds no run and no sweep")
    return records


def write_run_report(folder: Path, records: Sequence[Record]) -> Path:
    curves, maps = {}, {}
    measures = _measures(records)
    with figures.styled():
        for metric in measures:
            figure, label = figures.new(8, 3), _LABELS.get(metric, metric)[:80]
            lines = {r.header["rule"]: curve for r in records if (curve := r.curve(metric))}
            figures.draw_curves(figure.subplots(), lines, label)
            curves[label] = figures.embedded(figure)
        for record in records:
            if any(entry.weights for entry in record.rounds):
                figure = figures.new(8, figures.weights_height(record))
                figures.draw_weights(figure.subplots(), record)
                maps[record.header["rule"]] = figures.embedded(figure)
    privacy: dict[tuple[str, ...], list[str]] = {}
    for record in records:
        stated = tuple(record.header.get("privacy", [IN_THE_CLEAR]))
        privacy.setdefault(stated, []).append(record.header["rule"])
    experiment = records[0].header.get("experiment")
    return write_page(
        folder,
        "run.html",
        records=records,
        curves=curves,
        privacy=privacy,
        measures=measures,
        labels=_LABELS,
        figure=_figure,
        site_scores=site_scores,
        last_assessed=last_assessed,
        ranked_sites=ranked_sites,
        unbelieved=unbelieved,
        maps=maps,
        suspects=suspects,
        experiment=experiment,
        settings=json.dumps(experiment, indent=2, ensure_ascii=False),
    )
