"""What a sweep keeps of each run, and the summaries drawn from it."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from simeon.errors import FileError
from simeon.federation.record import Record, Round
from simeon.storage import Format, write_text

INDEX_FILE = "sweep.json"
_INDEX, _CELL = Format("sweep index", 1), Format("sweep cell", 1)


@dataclass(frozen=True)
class Outcome:
    rounds: list[int]
    accuracy: list[float]
    backdoor: float | None
    attackers_share: float | None
    alarms: int
    skipped: int
    curves: dict[str, list[float | None]] = field(default_factory=dict)
    """The other measures, in the same rounds. None is for a round that lacks one."""
    shares: list[float | None] = field(default_factory=list)
    """The attackers' total weight in every round."""
    iterations: list[int | None] = field(default_factory=list)

    @classmethod
    def of(cls, record: Record) -> "Outcome":
        curve = record.curve("accuracy")
        alarms, skipped = (
            sum(getattr(r, what) is not None for r in record.rounds) for what in ("alarm", "skipped")
        )
        others = {name: record.curve(name) for name in record.measures if name != "accuracy"}
        by_number = {entry.number: entry for entry in record.rounds}
        every_round = [by_number.get(number, Round(number)) for number in range(1, max(by_number) + 1)]
        return cls(
            list(curve),
            list(curve.values()),
            record.final("backdoor"),
            record.attackers_share(),
            alarms,
            skipped,
            {name: [other.get(number) for number in curve] for name, other in others.items()},
            [entry.attackers_share for entry in every_round],
            [entry.iterations for entry in every_round],
        )


@dataclass(frozen=True)
class Row:
    scenario: str
    attack: str
    rule: str
    seed: int
    outcome: Outcome
    control: Outcome

    @property
    def loss(self) -> float:
        """Points of final accuracy below the control."""
        return 100 * (self.control.accuracy[-1] - self.outcome.accuracy[-1])

    @property
    def backdoor_gain(self) -> float | None:
        """Points of backdoor success above the clean run's."""
        if self.outcome.backdoor is None or self.control.backdoor is None:
            return None
        return 100 * (self.outcome.backdoor - self.control.backdoor)


def _read(path: Path, kind: Format) -> Any:
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {path}: {error}") from error
    return kind.upgrade(stored, path)["content"]


def save_outcome(path: Path, outcome: Outcome) -> None:
    write_text(path, json.dumps(_CELL.stamp({"content": asdict(outcome)})))


def save_rows(folder: Path, rows: Sequence[dict[str, Any]]) -> None:
    """List a sweep's cells. Each names the files of its outcome and its control's."""
    write_text(folder / INDEX_FILE, json.dumps(_INDEX.stamp({"content": rows})))


def read_rows(folder: Path) -> list[Row]:
    """The cells that have finished."""

    @cache
    def outcome(name: str) -> Outcome | None:
        return Outcome(**_read(folder / name, _CELL)) if (folder / name).exists() else None

    rows = [
        row | {key: outcome(row[key]) for key in ("outcome", "control")}
        for row in _read(folder / INDEX_FILE, _INDEX)
    ]
    return [Row(**row) for row in rows if row["outcome"] and row["control"]]


Table = dict[str, dict[str, dict[str, float]]]
"""By scenario, rule and attack."""


def averaged(rows: Iterable[Row], measure: str) -> Table:
    """A property of the rows, as its mean over seeds."""
    found: dict[str, dict[str, dict[str, list[float]]]] = {}
    for row in rows:
        if (value := getattr(row, measure)) is not None:
            by_attack = found.setdefault(row.scenario, {}).setdefault(row.rule, {})
            by_attack.setdefault(row.attack, []).append(value)
    return {
        scenario: {
            rule: {a: fmean(values) for a, values in attacks.items()} for rule, attacks in rules.items()
        }
        for scenario, rules in found.items()
    }


def worst(table: Table) -> dict[str, dict[str, tuple[str, float]]]:
    """By scenario and rule: the attack that did most harm, and how much."""
    return {
        scenario: {rule: max(attacks.items(), key=lambda item: item[1]) for rule, attacks in rules.items()}
        for scenario, rules in table.items()
    }
