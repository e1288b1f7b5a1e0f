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
from simeon.errors import FileError
from simeon.experiment.identity import LEDGERS_FOLDER
from simeon.experiment.roster import Roster
from simeon.experiment.shards import Shards
from simeon.privacy.dp.accounting import Event
from simeon.privacy.dp.ledger import Ledger, read_events, tally, write_events
from simeon.privacy.settings import Budget
from simeon.storage import locked, read_bytes, write_text
from simeon.tasks.classifiers.data import Dataset
from simeon.transport.payloads import digest

_log = logging.getLogger(__name__)


class DataLedger(Ledger):
    """The ledger that a site has in `file`, for the data in the file or folder `data`."""

    def __init__(self, budget: Budget, file: Path, data: Path, marks: Marks) -> None:
        self._own_file = file
        self._account = _account_of(file)
        self._folders, self._writable = _ledger_folders(data)
        self._met: dict[tuple[Path, int], bool] = {}
        self._marked = False
        with self._locked():
            earlier = [Marks.load(path) for path in self._files(self._account, ".marks")]
            self._marks = reduce(Marks.including, earlier, marks)
            super().__init__(budget, self._own_file)
            # Data that is new to this folder becomes its own only once something of it is released.
            known = not earlier or any(marks.shards <= own.shards for own in earlier)
            events = self._own_events()
            if events and known:  # they may be from before ledgers followed the data
                self._write(events)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            for folder in sorted(self._writable):
                stack.enter_context(locked(folder / "accounts"))
            yield

    def _own_events(self) -> list[Event]:
        return self._most([*self._files(self._account, ".json"), self._own_file])

    def _other_events(self) -> list[Event]:
        marks = (path for folder in self._folders for path in folder.glob("[!.]*.marks"))
        accounts = {path.stem for path in marks if path.stem != self._account and self._meets(path)}
        return [event for own in accounts for event in self._most(self._files(own, ".json"))]

    def _write(self, events: Iterable[Event]) -> None:
        events = list(events)
        for folder in self._writable:
            if not self._marked:
                self._marks.save(folder / f"{self._account}.marks")
            write_events(folder / f"{self._account}.json", self.budget.level, events)
        self._marked = True
        write_events(self._own_file, self.budget.level, events)

    def _files(self, account: str, suffix: str) -> list[Path]:
        paths = (folder / f"{account}{suffix}" for folder in self._folders)
        return [path for path in paths if path.exists()]

    def _most(self, copies: list[Path]) -> list[Event]:
        """Copies differ after a crash, or when a folder comes back from a backup. The highest count holds."""
        counts: Counter[Event] = Counter()
        for path in copies:
            counts |= tally(read_events(path, self.budget.level))
        return [replace(kind, count=count) for kind, count in counts.items()]

    def _meets(self, path: Path) -> bool:
        key = (path, path.stat().st_mtime_ns)
        if key not in self._met:
            other = Marks.load(path)
            self._met[key] = self._marks.meets(other)
            if self._met[key]:
                _log.warning(
                    "the releases of %a in %s count against this data's budget", other.site, path.parent
                )
        return self._met[key]


def open_ledger(home: Path, app: App, own: SiteConfig, roster: Roster, data: Dataset) -> Ledger:
    """A site's ledger. A public data set has no privacy to lose, so with one each folder starts afresh."""
    assert own.budget is not None
    file = home / "ledger.json"
    if not data.hashes:
        return Ledger(own.budget, file)
    settings = roster.experiment.data
    source = settings.path or ""
    path = Path(source.rpartition(":")[0] if settings.name == "factory" else source)
    records = data.hashes
    deal = ""
    if own.share:
        shards = Shards(roster, data).at(1)
        deal = digest({str(site): records["inputs"][shard] for site, shard in shards.items()}).hex()
        records = {kind: hashes[shards[roster.names.index(own.name)]] for kind, hashes in records.items()}
    marks = Marks.of(keys.fingerprint(app.files[AUTHORITY]), own.name, path, deal, records)
    return DataLedger(own.budget, file, path, marks)


def _account_of(ledger: Path) -> str:
    """The account's name, which stays with the folder when that is moved or gets a new key."""
    path = ledger.with_suffix(".id")
    if not path.exists():
        write_text(path, secrets.token_hex(16))
    account = read_bytes(path, 100).decode(errors="replace").strip()
    if not re.fullmatch("[0-9a-f]{32}", account):
        raise FileError(f"{path} is damaged, so nothing more can be released")
    return account


def _ledger_folders(data: Path) -> tuple[list[Path], list[Path]]:
    """The folders that hold accounts, and those of them that can be written to."""
    data = data.resolve()
    beside = (data if data.is_dir() else data.parent) / LEDGERS_FOLDER
    readers = data.stat().st_mode & 0o044  # hashes can confirm a guess, so only the data's readers see them
    modes = {user_data_path("simeon") / "ledgers": 0o700, beside: 0o700 | readers | readers >> 2}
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
