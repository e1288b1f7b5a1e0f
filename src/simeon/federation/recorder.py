"""Make each round durable, so that a kill at any moment loses at most the round in progress."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from simeon.errors import FileError, SettingError
from simeon.federation.coordinator import Coordinator
from simeon.federation.record import Record, Round
from simeon.storage import Format, copy_file, from_unchecked, nest, unnest
from simeon.types import Array

CHECKPOINT = Format(
    "checkpoint", 2, migrations={1: from_unchecked("model/*weight", "aggregator/overall/seats")}
)
RECORD_FILE = "record.jsonl"


class RoundRecorder:
    """A run's folder: its record, its checkpoint, and a history of the latest `keep` checkpoints.

    A round counts once its checkpoint is in place. The record is written first, and on resuming is cut
    back to the checkpoint, so the two always agree.
    """

    def __init__(self, folder: Path, header: dict[str, Any], keep: int = 0) -> None:
        self._history = folder / "history"
        self._keep = keep
        self._checkpoint = folder / "checkpoint.safetensors"
        self._log = folder / RECORD_FILE
        self.record = Record(header)

    def resume(self, coordinator: Coordinator) -> dict[str, Array]:
        """Bring the coordinator to the last round that counts. Returns what was committed with it."""
        extra = {}
        self._log.parent.mkdir(parents=True, exist_ok=True)
        for leftover in self._log.parent.rglob(".*.part"):
            leftover.unlink()
        if self._checkpoint.exists():
            header, arrays = CHECKPOINT.load(self._checkpoint)
            try:
                coordinator.restore(header, arrays)
            except SettingError:
                raise
            except (KeyError, TypeError, IndexError, ValueError) as error:
                raise FileError(f"the checkpoint {self._checkpoint} is damaged: {error!r}") from error
            extra = unnest("extra", arrays)
            self.record.rounds = self._read_until(coordinator.round).rounds
        self.record.write(self._log)
        if self._keep:
            self._save(coordinator, extra)
        return extra

    def _read_until(self, last: int) -> Record:
        """Return the record, cut back to that round. Every round is committed in turn, so a gap is damage."""
        record = Record.read(self._log)
        rounds = record.rounds[:last]
        for number, entry in enumerate(rounds, 1):
            if entry.number != number:
                raise FileError(f"{self._log} is damaged: it has round {entry.number} in place of {number}")
        if len(rounds) < last:
            raise FileError(f"{self._log} ends before round {last}, which the checkpoint has")
        return Record(record.header, rounds)

    def commit(self, entry: Round, coordinator: Coordinator, extra: Mapping[str, Array]) -> None:
        """Save a round. `extra` is what must stay in step with the coordinator, such as simulated sites."""
        self.record.append(self._log, entry)
        self._save(coordinator, extra)

    def _save(self, coordinator: Coordinator, extra: Mapping[str, Array]) -> None:
        header, arrays = coordinator.snapshot()
        CHECKPOINT.save(self._checkpoint, header, arrays | nest("extra", extra))
        if self._keep:
            self._history.mkdir(exist_ok=True)
            copy_file(self._checkpoint, self._history / f"{coordinator.round}.safetensors")
            for number, path in self._history_files().items():
                if number <= coordinator.round - self._keep:
                    path.unlink()

    def _history_files(self) -> dict[int, Path]:
        return {int(path.stem): path for path in self._history.glob("*.safetensors") if path.stem.isdecimal()}

    def discard(self) -> None:
        """Remove the checkpoint and the record."""
        self._checkpoint.unlink(missing_ok=True)
        self._log.unlink()

    def roll_back(self, number: int) -> Path:
        """Make that round the last that counts. Returns a new folder, with all that came after it."""
        latest = CHECKPOINT.load(self._checkpoint)[0]["round"]
        kept = self._history_files()
        if number not in kept or number >= latest:
            earlier = ", ".join(str(n) for n in sorted(kept) if n < latest) or "none"
            raise SettingError(f"cannot roll back to round {number}; the earlier rounds kept are: {earlier}")
        folder = self._log.parent
        record = self._read_until(number)
        aside = Path(tempfile.mkdtemp(prefix=f"after-round-{number}-", dir=folder))
        for path in (self._checkpoint, self._log):
            copy_file(path, aside / path.name)
        copy_file(kept[number], self._checkpoint)
        record.write(self._log)
        later = [path for kept_number, path in kept.items() if kept_number > number]
        for path in [*folder.glob("model.*"), *folder.glob("best.*"), *later]:
            path.rename(aside / path.name)
        return aside

    def rewrite_record(self) -> None:
        """Write the whole record again, as is needed once its header has changed."""
        self.record.write(self._log)
