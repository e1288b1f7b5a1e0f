"""Make each round durable, so that a kill at any moment loses at most the round in progress."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from simeon.errors import FileError
from simeon.federation.coordinator import Coordinator
from simeon.federation.record import Record, Round
from simeon.storage import Format, nest, unnest
from simeon.types import Array

CHECKPOINT = Format("checkpoint", 1)
RECORD_FILE = "record.jsonl"


class Journal:
    """A round counts once its checkpoint is in place. The record is written first, and on
    resuming is cut back to the checkpoint, so the two always agree."""

    def __init__(self, folder: Path, header: dict[str, Any]) -> None:
        self._checkpoint, self._log = folder / "checkpoint.safetensors", folder / RECORD_FILE
        self.record = Record(header)

    def resume(self, coordinator: Coordinator) -> dict[str, Array]:
        """Bring the coordinator to the last round that counts. Returns what was committed with it."""
        extra = {}
        self._log.parent.mkdir(parents=True, exist_ok=True)
        for leftover in self._log.parent.glob(".*.part"):
            leftover.unlink()
        if self._checkpoint.exists():
            header, arrays = CHECKPOINT.load(self._checkpoint)
            coordinator.restore(header, arrays)
            extra = unnest("extra", arrays)
            self.record.rounds = Record.read(self._log).rounds[: coordinator.round]
            if len(self.record.rounds) < coordinator.round:
                raise FileError(
                    f"{self._log} ends before round {coordinator.round}, which the checkpoint has"
                )
        self.record.write(self._log)
        return extra

    def commit(self, entry: Round, coordinator: Coordinator, extra: Mapping[str, Array]) -> None:
        """`extra` is whatever else must stay in step with the coordinator, such as simulated sites."""
        self.record.append(self._log, entry)
        header, arrays = coordinator.snapshot()
        CHECKPOINT.save(self._checkpoint, header, arrays | nest("extra", extra))

    def annotate(self, **facts: Any) -> None:
        """Add to the record's header."""
        self.record.header |= facts
        self.record.write(self._log)
