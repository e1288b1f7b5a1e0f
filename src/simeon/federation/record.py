"""A run's record: JSON lines, a header and then a line a round. Of a round's lines, the last counts."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from simeon.errors import FileError
from simeon.federation.metrics import Report, average, scalars, tame
from simeon.storage import Format, write_text

RECORD = Format("run record", 1)


def subfolder(label: str) -> str:
    """A name for the folder of one rule's run."""
    return re.sub(r"[^\w+=-]+", "-", label).strip("-")[:100] or "rule"


@dataclass(frozen=True)
class Round:
    number: int
    weights: dict[str, float] | None = None
    rejected: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    alarm: str | None = None
    iterations: int | None = None
    skipped: str | None = None
    """Why the model stayed as it was, if it did."""
    metrics: dict[str, float] = field(default_factory=dict)
    attackers: list[str] = field(default_factory=list)
    """Who really attacked, which only a simulation knows."""
    sites: dict[str, dict[str, float]] = field(default_factory=dict)
    """What each site reported, where the metrics come from the sites."""

    note: str | None = None

    def assessed(self, reports: Mapping[str, Report]) -> "Round":
        """With the sites' evaluation of the round's model."""
        combined = scalars(average(tame(reports)))
        sites = {
            site: {name: value for name, value in scalars(own).items() if name in combined}
            for site, (_, own) in reports.items()
        }
        return replace(self, metrics=self.metrics | combined, sites=sites)

    @property
    def attackers_share(self) -> float | None:
        weights = self.weights
        return (
            sum(weights.get(client, 0) for client in self.attackers) if self.attackers and weights else None
        )

    def line(self) -> str:
        return json.dumps(asdict(self)) + "\n"


@dataclass
class Record:
    header: dict[str, Any]
    rounds: list[Round] = field(default_factory=list)

    def curve(self, metric: str) -> dict[int, float]:
        return {r.number: r.metrics[metric] for r in self.rounds if metric in r.metrics}

    @property
    def measures(self) -> list[str]:
        return list(dict.fromkeys(name for entry in self.rounds for name in entry.metrics))

    def final(self, metric: str) -> float | None:
        return next(reversed(self.curve(metric).values()), None)

    def attackers_share(self) -> float | None:
        """The attackers' total weight, averaged over the rounds in which they attacked."""
        totals = [share for r in self.rounds if (share := r.attackers_share) is not None]
        return sum(totals) / len(totals) if totals else None

    def write(self, path: Path) -> None:
        write_text(
            path, json.dumps(RECORD.stamp(self.header)) + "\n" + "".join(r.line() for r in self.rounds)
        )

    def append(self, path: Path | None, round: Round) -> None:
        if path is not None:
            try:
                with path.open("a", encoding="utf-8") as file:
                    file.write(round.line())
                    file.flush()
                    os.fsync(file.fileno())
            except OSError as error:
                raise FileError(f"cannot write {path}: {error.strerror}") from error
        if self.rounds and self.rounds[-1].number == round.number:
            self.rounds.pop()
        self.rounds.append(round)

    @classmethod
    def read(cls, path: Path) -> "Record":
        """A last line with no end is a write in progress, or one cut short, and is passed over."""
        try:
            header, *rounds = map(json.loads, path.read_text(encoding="utf-8").split("\n")[:-1])
            record = cls(RECORD.upgrade(header, path))
            for entry in rounds:
                record.append(None, Round(**entry))
            return record
        except (OSError, ValueError, TypeError) as error:
            raise FileError(f"cannot read the run record {path}: {error}") from error
