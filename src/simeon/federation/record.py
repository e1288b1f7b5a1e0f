"""A run's record: JSON lines, a header and then a line a round. Of a round's lines, the last counts."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from simeon.errors import FileError
from simeon.federation.metrics import Report, Screened, average, beside, by_site, scalars, screen, spread
from simeon.limits import MAX_ROUNDS
from simeon.storage import Format, write_text

# Version 2 added `Round.unbelieved`, which is empty in an older record.
RECORD = Format("run record", 2, migrations={1: lambda header: header})
_TEXT = re.compile(rb"[ -~\t\r]*")  # all that a line holds, however early it was cut


def subfolder(label: str) -> str:
    """A name for the folder of one rule's run."""
    return re.sub(r"[^\w+=-]+", "-", label).strip("-")[:100] or "rule"


@with_config(ConfigDict(extra="forbid"))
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
    unbelieved: dict[str, str] = field(default_factory=dict)
    """Why a site's metrics were left out. That says nothing of its update."""

    def assessed(self, reports: Mapping[str, Report]) -> "Round":
        """With the sites' evaluation of the round's model, as far as it is believable."""
        return self.measured(screen(reports))

    def measured(self, screened: Screened) -> "Round":
        """With screened reports: each site's figures, their average and their spread."""
        figures = self.metrics | beside(scalars(average(screened.believed)), spread(screened))
        unbelieved = self.unbelieved | screened.faults
        return replace(self, metrics=figures, sites=by_site(screened), unbelieved=unbelieved)

    @property
    def attackers_share(self) -> float | None:
        weights = self.weights
        return (
            sum(weights.get(client, 0) for client in self.attackers) if self.attackers and weights else None
        )

    def line(self) -> str:
        return json.dumps(asdict(self)) + "\n"


_ROUND = TypeAdapter(Round)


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
            *lines, unfinished = path.read_bytes().split(b"\n")
        except OSError as error:
            raise FileError(f"cannot read the run record {path}: {error.strerror}") from error
        if not _TEXT.fullmatch(unfinished):
            raise _damaged(path, f"line {len(lines) + 1}, its last, has been overwritten")
        if not lines:
            raise _damaged(path, "its header is cut short" if unfinished else "it is empty")
        record = cls(RECORD.upgrade(_parse(lines[0], 1, path), path))
        for place, line in enumerate(lines[1:], 2):
            record.append(None, _parse_round(line, place, path))
        return record


def _damaged(path: Path, cause: str) -> FileError:
    return FileError(f"the run record {path} is damaged: {cause}")


def _parse(line: bytes, place: int, path: Path) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"line {place} is not JSON ({error})") from error


def _parse_round(line: bytes, place: int, path: Path) -> Round:
    try:
        entry = _ROUND.validate_python(_parse(line, place, path))
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise _damaged(path, f"line {place} is not a round ({cause:.200})") from error
    if not 0 <= entry.number <= MAX_ROUNDS:
        raise _damaged(path, f"line {place} has the round number {entry.number}")
    return entry
