"""A real site's privacy ledger, which follows its data from one federation or folder to the next.

Each site folder has an *account*: what it has released, and marks by which to recognise the data. Copies are
kept beside the data and in the user's data folder. A site counts every account that has its records.
"""

import logging
import os
import re
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path

from platformdirs import user_data_path

from simeon.deployment import keys
from simeon.deployment.app import AUTHORITY, App
from simeon.deployment.home import SiteConfig
from simeon.deployment.marks import Marks
from simeon.deployment.site_task import SiteTask
from simeon.errors import FileError
from simeon.experiment.identity import LEDGERS_FOLDER
from simeon.privacy.dp.accounting import Event
from simeon.privacy.dp.ledger import Ledger, read_events, tally, write_events
from simeon.privacy.settings import Budget
from simeon.storage import locked, read_bytes, write_text

_log = logging.getLogger(__name__)
_OWNER_ONLY = 0o700
_OTHERS_READ = 0o044


class DataLedger(Ledger):
    """The ledger that a site has in `file`, for the data at `source`."""

    def __init__(self, budget: Budget, file: Path, source: Path | str, marks: Marks) -> None:
        self._own_file = file
        self._account = _account_of(file)
        self._folders, self._writable = _ledger_folders(source)
        self._overlaps: dict[tuple[Path, int], bool] = {}  # by a file of marks, and its time of change
        self._has_saved_marks = False
        with self._locked():
            earlier_marks = [Marks.load(path) for path in self._files(self._account, ".marks")]
            self._marks = reduce(Marks.including, earlier_marks, marks)
            super().__init__(budget, self._own_file)
            # Data that is new to this folder becomes its own only once something of it is released.
            is_known = not earlier_marks or any(marks.shards <= earlier.shards for earlier in earlier_marks)
            events = self._own_events()
            if events and is_known:  # they may be from before ledgers followed the data
                self._write(events)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            for folder in sorted(self._writable):
                stack.enter_context(locked(folder / "accounts"))
            yield

    def _own_events(self) -> list[Event]:
        return self._reconciled_events([*self._files(self._account, ".json"), self._own_file])

    def _other_events(self) -> list[Event]:
        accounts = set()
        for folder in self._folders:
            for path in folder.glob("[!.]*.marks"):
                if path.stem != self._account and self._has_same_data(path):
                    accounts.add(path.stem)
        events = []
        for account in accounts:
            events += self._reconciled_events(self._files(account, ".json"))
        return events

    def _write(self, events: Iterable[Event]) -> None:
        events = list(events)
        for folder in self._writable:
            if not self._has_saved_marks:
                self._marks.save(folder / f"{self._account}.marks")
            write_events(folder / f"{self._account}.json", self.budget.level, events)
        self._has_saved_marks = True
        write_events(self._own_file, self.budget.level, events)

    def _files(self, account: str, suffix: str) -> list[Path]:
        paths = (folder / f"{account}{suffix}" for folder in self._folders)
        return [path for path in paths if path.exists()]

    def _reconciled_events(self, copies: list[Path]) -> list[Event]:
        """Return the highest count of each kind: copies differ after a crash, or a return from a backup."""
        counts: Counter[Event] = Counter()
        for path in copies:
            counts |= tally(read_events(path, self.budget.level))
        return [replace(kind, count=count) for kind, count in counts.items()]

    def _has_same_data(self, marks_file: Path) -> bool:
        key = (marks_file, marks_file.stat().st_mtime_ns)
        if key not in self._overlaps:
            other = Marks.load(marks_file)
            self._overlaps[key] = self._marks.overlaps(other)
            if self._overlaps[key]:
                _log.warning(
                    "the releases of %a in %s count against this data's budget", other.site, marks_file.parent
                )
        return self._overlaps[key]


def open_ledger(home: Path, app: App, config: SiteConfig, site_task: SiteTask) -> Ledger:
    """Return a site's ledger. Public data has no privacy to lose, so with that a folder starts afresh."""
    assert config.budget is not None
    file = home / "ledger.json"
    if site_task.source is None:
        return Ledger(config.budget, file)
    federation = keys.fingerprint(app.files[AUTHORITY])
    records = site_task.task.record_hashes(site_task.data_at(1))
    marks = Marks.of(federation, config.name, site_task.source, site_task.deal, records)
    return DataLedger(config.budget, file, site_task.source, marks)


def _account_of(ledger: Path) -> str:
    """Return the account's name, which stays with the folder when that is moved or gets a new key."""
    path = ledger.with_suffix(".id")
    if not path.exists():
        write_text(path, secrets.token_hex(16))
    account = read_bytes(path, 100).decode(errors="replace").strip()
    if not re.fullmatch("[0-9a-f]{32}", account):
        raise FileError(f"{path} is damaged, so nothing more can be released")
    return account


def _ledger_folders(source: Path | str) -> tuple[list[Path], list[Path]]:
    """Return the folders that hold accounts, and those of them that can be written to."""
    modes = {user_data_path("simeon") / "ledgers": _OWNER_ONLY}
    if isinstance(source, Path):
        data = source.resolve()
        data_folder = data if data.is_dir() else data.parent
        # Hashes can confirm a guess, so only the data's readers may read them, and enter their folder.
        readers = data.stat().st_mode & _OTHERS_READ
        modes[data_folder / LEDGERS_FOLDER] = _OWNER_ONLY | readers | readers >> 2
    for folder, mode in modes.items():
        with suppress(OSError):  # data may be read-only, and a container may have no home
            folder.mkdir(mode, parents=True, exist_ok=True)
    folders = [folder for folder in modes if folder.is_dir()]
    for folder in folders:
        if not os.access(folder, os.R_OK | os.X_OK):
            raise FileError(f"cannot read {folder}, which says what this data's budget has been spent on")
    writable = [folder for folder in folders if os.access(folder, os.W_OK)]
    if not writable:
        raise FileError(
            f"the privacy ledger must outlive this folder: make {' or '.join(map(str, modes))} writable"
        )
    return folders, writable
