"""The app: all that the parties of a federation must agree on, in one folder with one fingerprint.

Nothing here runs the app's code, so a site can read an app's statement before it decides to trust it.
"""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat

from simeon.deployment import keys
from simeon.errors import FileError, SettingError, unknown
from simeon.experiment.files import anchored, merged, parse_table
from simeon.experiment.roster import Roster
from simeon.experiment.schema import Experiment
from simeon.limits import MAX_APP_BYTES
from simeon.privacy import soundness
from simeon.privacy.protocol import Session
from simeon.settings import Settings
from simeon.storage import Format, read_bytes, write_text
from simeon.tasks.classifiers.settings import ENCODING, ENCODING_FILE, OWN_DATA
from simeon.validation import validate

EXPERIMENT_FILE = "experiment.toml"
ROSTER_FILE = "roster.json"
AUTHORITY = "ca.crt"
ROSTER = Format("roster", 1)
ADDRESS = r"^([A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\]):[1-9][0-9]{0,4}$"
PARTIES_OWN_KEYS = "sites", "test", "start"
"""The keys of an experiment that name one party's files, and so have no place in an app."""
_SUFFIXES = ".toml", ".json", ".crt", ".py"


class PartyEntry(Settings):
    """One party in the roster: its public key once it is enrolled, and any size declared for it."""

    key: str | None = None
    size: PositiveFloat | None = None


class Enrolment(Settings):
    """The content of roster.json.

    Attributes:
        address: Where the sites find the coordinator.
        attempt: How often the run was rolled back. Parties do each private round of an app once, so going
            back takes a new app.
    """

    address: Annotated[str, Field(pattern=ADDRESS)]
    sites: dict[str, PartyEntry]
    helpers: dict[str, PartyEntry] = {}
    attempt: NonNegativeInt = 0

    @property
    def parties(self) -> dict[str, PartyEntry]:
        """The sites and the helpers."""
        return self.sites | self.helpers

    @property
    def public_keys(self) -> dict[str, str]:
        """The public keys of the parties that are enrolled, by name."""
        return {name: party.key for name, party in self.parties.items() if party.key}

    def write(self, folder: Path) -> None:
        """Write roster.json to an app's folder."""
        table = ROSTER.stamp(self.model_dump(exclude_none=True))
        write_text(folder / ROSTER_FILE, json.dumps(table, indent=1, ensure_ascii=False))


class App:
    """An app's folder. Its files are read once, so what is checked is what is pinned.

    Attributes:
        files: The content of each file that the fingerprint covers, by its path within the folder.
    """

    def __init__(self, folder: Path) -> None:
        """Raises a FileError if the folder is no app, or is too large."""
        self.folder = folder.resolve()
        self.files: dict[str, bytes] = {}
        if not (self.folder / ROSTER_FILE).is_file():
            raise FileError(f"{self.folder} is not a federation's app: it has no {ROSTER_FILE}")
        self._read_files([path for path in self.folder.iterdir() if path.suffix in _SUFFIXES])
        self._require(AUTHORITY, EXPERIMENT_FILE)
        self._table = parse_table(self.files[EXPERIMENT_FILE], self.folder / EXPERIMENT_FILE)
        if "task" in self._table:  # only a task brings packages, so an older app keeps its fingerprint
            self._read_files(list(self.folder.glob("*/**/*.py")))
        else:
            self._require(ENCODING_FILE)
        self.enrolment = validate(Enrolment, self.read_json(ROSTER_FILE, ROSTER), self.folder / ROSTER_FILE)

    @cached_property
    def fingerprint(self) -> str:
        """The digest of all the files, by which parties know that they have the same app."""
        digests = {name: keys.fingerprint(content) for name, content in self.files.items()}
        return keys.fingerprint(json.dumps(digests).encode())

    @property
    def encoding(self) -> dict[str, Any]:
        """How a built-in classifier's inputs and labels are made from records."""
        return self.read_json(ENCODING_FILE, ENCODING)

    def roster(self, data_path: str | None = None) -> Roster:
        """Return the experiment and its sites. Raises a SettingError if a federation cannot run it.

        `data_path` is where a site has a built-in classifier's data. The app cannot choose that.
        """
        source = self.folder / EXPERIMENT_FILE
        experiment = validate(Experiment, self._settings(data_path), source)
        check_deployable(experiment, source)
        pinned_paths = [self.folder / name for name in self.files]
        for key, reference in (("task", experiment.task), ("model.factory", experiment.model.factory)):
            if reference is not None and Path(reference.rpartition(":")[0]) not in pinned_paths:
                raise SettingError(f"{source}: {key} must name a file in the app's own folder")
        sites = list(self.enrolment.sites)
        if experiment.population != len(sites):
            raise SettingError(f"{source} has {experiment.population} clients, and the roster {len(sites)}")
        helpers = experiment.privacy.helpers
        if list(self.enrolment.helpers) != helpers:
            raise SettingError(f"{source} needs the helpers {helpers}, and the roster has others")
        return Roster(experiment, sites)

    def session(self, roster: Roster) -> Session:
        """Return the terms of the privacy mode, with the roster's keys and sizes."""
        experiment = roster.experiment
        sites = self.enrolment.sites
        sizes = {name: site.size for name, site in sites.items() if site.size}
        if experiment.clients.declare_sizes and len(sizes) < len(sites):
            raise SettingError("clients.declare_sizes needs a size for every site in the roster")
        identities = {
            name: keys.public_identity(name, line) for name, line in self.enrolment.public_keys.items()
        }
        enrolled = sum(roster.names[index] in identities for index in roster.joined(1))
        session = experiment.session(experiment.rules[0], sizes)
        return replace(session, run=self.fingerprint, keys=identities, cohort=min(session.cohort, enrolled))

    @property
    def statement(self) -> list[str]:
        """Who can learn what. It raises a SettingError if too few sites are enrolled for the mode."""
        roster = self.roster()
        session = self.session(roster)
        soundness.check(session.privacy, session.rule, session.cohort, bool(session.sizes))
        lines = soundness.statement(session)
        if roster.experiment.privacy.dp:
            lines.append(
                "That ε is this app's. Any other, or this one changed, adds to it up to the site's budget."
            )
        honest = set(roster.honest())
        attackers = [repr(name) for index, name in enumerate(roster.names) if index not in honest]
        if attackers:
            lines.append(
                f"This app is a drill, with attackers: {', '.join(attackers)}. An attack can make a sum "
                "show one site's update, so in a drill only differential privacy protects the data."
            )
        return lines

    def enrol(self, name: str, key: str | None) -> None:
        """Set or replace a party's public key, or take it away. Its name, and so its reputation, stays."""
        enrolment = self.enrolment
        if name not in enrolment.parties:
            raise SettingError(unknown("site", name, enrolment.parties))
        for other, other_key in enrolment.public_keys.items():
            if other_key == key and other != name:
                raise SettingError(f"that key is enrolled already, for {other!r}")
        group = "helpers" if name in enrolment.helpers else "sites"
        entry = enrolment.parties[name].model_copy(update={"key": key})
        enrolment.model_copy(update={group: getattr(enrolment, group) | {name: entry}}).write(self.folder)

    def _read_files(self, paths: list[Path]) -> None:
        """Add those of the files that are not hidden."""
        for path in sorted(paths):
            name = path.relative_to(self.folder)
            if any(part.startswith(".") for part in name.parts):
                continue
            self.files[name.as_posix()] = read_bytes(path, MAX_APP_BYTES)
            if sum(map(len, self.files.values())) > MAX_APP_BYTES:
                raise FileError(f"{self.folder} is larger than the limit of {MAX_APP_BYTES:,} bytes")

    def _require(self, *names: str) -> None:
        for name in names:
            if name not in self.files:
                raise FileError(f"{self.folder} has no {name}")

    def read_json(self, name: str, file_format: Format) -> dict[str, Any]:
        """Return the content of one of the app's files in that format, or raise a FileError."""
        try:
            table = json.loads(self.files[name])
        except (ValueError, RecursionError) as error:
            raise FileError(f"cannot read {self.folder / name}: {error}") from error
        table = file_format.upgrade(table, self.folder / name)
        return {key: value for key, value in table.items() if key not in ("format", "version")}

    def _settings(self, data_path: str | None) -> dict[str, Any]:
        """Return the experiment's table, with a party's own data in place of any that the app names."""
        for key in PARTIES_OWN_KEYS:
            if key in self._table:
                raise SettingError(
                    f"{self.folder / EXPERIMENT_FILE}: an app cannot set {key}, which names a party's files"
                )
        table = anchored(self._table, self.folder)
        model = table.get("model")
        if isinstance(model, dict) and "factory" in model:  # under 0.1.0 frozen weights always travelled
            table["model"] = {"send_frozen": True} | model
        data = table.get("data")
        if data_path is None and isinstance(data, dict) and data.get("name") in OWN_DATA:
            # The coordinator has no data. The encoding stands for it, in deciding whether a run may resume.
            data_path = str(self.folder / ENCODING_FILE)
        return merged(table, {"data": {"path": data_path, "public": None}})


def check_deployable(experiment: Experiment, source: object) -> None:
    """Raise a SettingError, which names the `source`, if the experiment can only be simulated."""
    privacy = experiment.privacy
    if "mode" not in privacy.model_fields_set:
        raise SettingError(
            f'{source}: a real federation must name its privacy mode. With privacy.mode = "clear", '
            "the coordinator sees every site's update"
        )
    data = experiment.data
    if privacy.level in ("record", "label") and data.name in OWN_DATA and data.partition != "iid":
        raise SettingError(
            f"{source}: the partition {data.partition!r} deals records by their labels, without noise, "
            "so it can only be simulated here"
        )
    if len(experiment.rules) > 1 or experiment.rules[0].mode:
        raise SettingError(
            f"{source}: a real federation trains under one rule, in the mode that [privacy] names"
        )
