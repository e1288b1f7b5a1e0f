"""The report of one experiment: did training work, and who was trusted?"""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from simeon.errors import FileError
from simeon.federation.journal import RECORD_FILE
from simeon.federation.record import Record
from simeon.report import figures
from simeon.report.pages import write_page

_MAX_LISTED = 200


@dataclass(frozen=True)
class Suspect:
    client: str
    attacker: bool
    rounds: int
    of: int
    weight: float | None
    """Its mean weight, where an equal share is one."""
    reason: str


def suspects(record: Record) -> list[Suspect]:
    """The clients that were left out or marked down, most often first, each with its last reason."""
    counts: Counter[str] = Counter()
    seen: Counter[str] = Counter()
    reasons: dict[str, str] = {}
    weights = defaultdict(list)
    for entry in record.rounds:
        reasons |= entry.reasons | entry.rejected
        counts.update([*entry.reasons, *entry.rejected])
        seen.update({*(entry.weights or ()), *entry.rejected})
        for client, weight in (entry.weights or {}).items():
            weights[client].append(weight * len(entry.weights or ()))
    attackers = {client for entry in record.rounds for client in entry.attackers}
    return [
        Suspect(c, c in attackers, count, seen[c], fmean(weights[c]) if c in weights else None, reasons[c])
        for c, count in counts.most_common(_MAX_LISTED)
    ]


def read_records(folder: Path) -> list[Record]:
    records = [Record.read(path) for path in sorted(folder.glob(f"*/{RECORD_FILE}"))]
    if not records:
        raise FileError(f"{folder} holds no run and no sweep")
    return records


def write_run_report(folder: Path, records: Sequence[Record]) -> Path:
    curves, maps = {}, {}
    with figures.styled():
        for metric, label in (("accuracy", "test accuracy"), ("backdoor", "backdoor success")):
            if lines := {r.header["rule"]: r.curve(metric) for r in records if r.curve(metric)}:
                figure = figures.new(8, 3)
                figures.draw_curves(figure.subplots(), lines, label)
                curves[label] = figures.embedded(figure)
        for record in records:
            if any(entry.weights for entry in record.rounds):
                figure = figures.new(8, figures.weights_height(record))
                figures.draw_weights(figure.subplots(), record)
                maps[record.header["rule"]] = figures.embedded(figure)
    experiment = records[0].header["experiment"]
    return write_page(
        folder,
        "run.html",
        records=records,
        curves=curves,
        maps=maps,
        suspects=suspects,
        experiment=experiment,
        settings=json.dumps(experiment, indent=2, ensure_ascii=False),
    )
