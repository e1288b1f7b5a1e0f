"""The app: all that the parties of a federation must agree on, in one folder with one fingerprint."""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat

from simeon.attacks import Scaled
from simeon.deployment import keys
from simeon.errors import FileError, SettingError, unknown
from simeon.experiment.files import anchored, merged, parse_table
from simeon.experiment.roster import Roster
from simeon.experiment.schema import Experiment
from simeon.limits import MAX_APP_BYTES
from simeon.privacy.protocol import Session
from simeon.privacy.soundness import check, statement
from simeon.settings import Settings
from simeon.storage import Format, read_bytes, write_text
from simeon.tasks.classifiers.settings import ENCODING, OWN_DATA
from simeon.validation import validate

EXPERIMENT = "experiment.toml"
ENCODING_FILE = "encoding.json"
ROSTER_FILE = "roster.json"
AUTHORITY = "ca.crt"
ROSTER = Format("roster", 1)
_SUFFIXES = ".toml", ".json", ".crt", ".py"
ADDRESS = r"^([A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\]):[1-9][0-9]{0,4}$"


class Member(Settings):
    key: str | None = None
    size: PositiveFloat | None = None
    """As the operator declares it."""


class Members(Settings):
    address: Annotated[str, Field(pattern=ADDRESS)]
    """Where the sites find the coordinator."""
    sites: dict[str, Member]
    helpers: dict[str, Member] = {}
    attempt: NonNegativeInt = 0
    """Parties do each private round of an app once, so going back takes a new app."""

    @property
    def parties(self) -> dict[str, Member]:
        return self.sites | self.helpers

    def write(self, folder: Path) -> None:
        table = ROSTER.stamp(self.model_dump(exclude_none=True))
        write_text(folder / ROSTER_FILE, json.dumps(table, indent=1, ensure_ascii=False))


class App:
    """Its files are read once, so what is checked is what is used."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder = folder.resolve()
        if not (folder / ROSTER_FILE).is_file():
            raise FileError(f"{folder} is not a federation's app: it has no {ROSTER_FILE}")
        paths = sorted(p for p in folder.iterdir() if p.suffix in _SUFFIXES and not p.name.startswith("."))
        if sum(path.stat().st_size for path in paths) > MAX_APP_BYTES:
            raise FileError(f"{folder} is larger than the limit of {MAX_APP_BYTES:,} bytes")
        self.files = {path.name: read_bytes(path, MAX_APP_BYTES) for path in paths}
        if missing := {EXPERIMENT, ENCODING_FILE, AUTHORITY} - self.files.keys():
            raise FileError(f"{folder} has no {min(missing)}")
        self.members = validate(Members, self._stored(ROSTER_FILE, ROSTER), folder / ROSTER_FILE)
        self.encoding = self._stored(ENCODING_FILE, ENCODING)

    def _stored(self, name: str, kind: Format) -> dict[str, Any]:
        try:
            table = json.loads(self.files[name])
        except (ValueError, RecursionError) as error:
            raise FileError(f"cannot read {self.folder / name}: {error}") from error
        table = kind.upgrade(table, self.folder / name)
        return {key: value for key, value in table.items() if key not in ("format", "version")}

    @cached_property
    def fingerprint(self) -> str:
        digests = {name: keys.fingerprint(content) for name, content in self.files.items()}
        return keys.fingerprint(json.dumps(digests).encode())

    def roster(self, data: str | None = None) -> Roster:
        """The experiment and its sites, for a party whose data is there. The app cannot choose that.

        The coordinator has no data. The encoding stands for it, in deciding whether a run may resume.
        """
        source = self.folder / EXPERIMENT
        table = anchored(parse_table(self.files[EXPERIMENT], source), self.folder)
        if data is None and isinstance(table.get("data"), dict) and table["data"].get("name") in OWN_DATA:
            data = str(self.folder / ENCODING_FILE)
        experiment = validate(Experiment, merged(table, {"data": {"path": data, "public": None}}), source)
        check_deployable(experiment, source)
        own = map(self.folder.joinpath, self.files)
        if (factory := experiment.model.factory) and Path(factory.rpartition(":")[0]) not in own:
            raise SettingError(f"{source}: model.factory must name a file in the app's own folder")
        if experiment.population != len(self.members.sites):
            raise SettingError(
                f"{source} has {experiment.population} clients, and the roster {len(self.members.sites)}"
            )
        if list(self.members.helpers) != experiment.privacy.helpers:
            raise SettingError(
                f"{source} needs the helpers {experiment.privacy.helpers}, and the roster has others"
            )
        return Roster(experiment, list(self.members.sites))

    def session(self, roster: Roster) -> Session:
        experiment, sites = roster.experiment, self.members.sites
        sizes = {name: member.size for name, member in sites.items() if member.size}
        if experiment.clients.declare_sizes and len(sizes) < len(sites):
            raise SettingError("clients.declare_sizes needs a size for every site in the roster")
        public = {
            name: keys.public_identity(name, m.key) for name, m in self.members.parties.items() if m.key
        }
        enrolled = sum(roster.names[index] in public for index in roster.joined(1))
        session = experiment.session(experiment.rules[0], sizes)
        return replace(session, run=self.fingerprint, keys=public, cohort=min(session.cohort, enrolled))

    @property
    def statement(self) -> list[str]:
        """Who can learn what."""
        roster = self.roster()
        session = self.session(roster)
        check(session.privacy, session.rule, session.cohort, bool(session.sizes))  # too few may be enrolled
        lines = statement(session)
        if roster.experiment.privacy.dp:
            lines.append(
                "That ε is this app's. Any other, or this one changed, adds to it up to the site's budget."
            )
        honest = set(roster.honest())
        if attackers := [repr(name) for index, name in enumerate(roster.names) if index not in honest]:
            lines.append(
                f"This app is a drill, with attackers: {', '.join(attackers)}. An attack can make a sum "
                "show one site's update, so in a drill only differential privacy protects the data."
            )
        return lines

    def enrol(self, site: str, key: str | None) -> None:
        """Set or replace a site's public key, or take it away. Its name, and so its reputation, stays."""
        sites, kind = self.members.parties, "helpers" if site in self.members.helpers else "sites"
        if site not in sites:
            raise SettingError(unknown("site", site, sites))
        if key and (other := next((n for n, m in sites.items() if m.key == key and n != site), None)):
            raise SettingError(f"that key is enrolled already, for {other!r}")
        changed = getattr(self.members, kind) | {site: sites[site].model_copy(update={"key": key})}
        self.members.model_copy(update={kind: changed}).write(self.folder)


def check_deployable(experiment: Experiment, source: object) -> None:
    if "mode" not in experiment.privacy.model_fields_set:
        raise SettingError(
            f'{source}: a real federation must name its privacy mode. With privacy.mode = "clear", '
            "the coordinator sees every site's update"
        )
    if experiment.attack and experiment.attack.informed and not experiment.privacy.readable:
        raise SettingError(
            f"{source}: {experiment.attack.name} needs the honest updates, so it can only be simulated here"
        )
    if isinstance(experiment.attack, Scaled) and experiment.privacy.level in ("record", "label"):
        raise SettingError(
            f"{source}: a backdoor's trigger comes from the site's data, which {experiment.privacy.level} "
            "noise does not cover, so it can only be simulated here"
        )
    data = experiment.data
    if experiment.privacy.level in ("record", "label") and data.name in OWN_DATA and data.partition != "iid":
        raise SettingError(
            f"{source}: the partition {data.partition!r} deals records by their labels, without noise, "
            "so it can only be simulated here"
        )
    if len(experiment.rules) > 1 or experiment.rules[0].mode:
        raise SettingError(
            f"{source}: a real federation trains under one rule, in the mode that [privacy] names"
        )
