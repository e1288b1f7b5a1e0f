"""A party's own folder: its settings, its key and its pinned app."""

import shutil
import tempfile
import time
from pathlib import Path

from simeon.deployment import keys
from simeon.deployment.app import App
from simeon.errors import FileError, SettingError
from simeon.experiment.files import read_table
from simeon.privacy.enclave.snp import Policy
from simeon.privacy.settings import Budget
from simeon.settings import Settings
from simeon.storage import occupied, write_text
from simeon.validation import validate

KEY, PINNED = "key", "pinned"


class SiteConfig(Settings):
    """site.toml, whose template explains each."""

    name: str
    data: str | None = None
    share: bool = False
    budget: Budget | None = None
    enclave: Policy | None = None
    revocation_lists: list[str] = []

    @classmethod
    def read(cls, home: Path) -> "SiteConfig":
        return validate(cls, read_table(home / "site.toml"), home / "site.toml")


def ensure_key(home: Path, new: bool = False) -> str:
    """The party's public key. With `new`, the old private key is set aside and another is made."""
    SiteConfig.read(home)
    home.chmod(0o700)
    if new and (home / KEY).exists():
        (home / KEY).rename(home / f"{KEY}.until-{time.time_ns()}")
    if not (home / KEY).exists():
        keys.make_key(home / KEY)
    write_text(home / f"{KEY}.pub", (line := keys.public_line(home / KEY)) + "\n")
    return line


def _check(home: Path, app: App) -> None:
    """The party's own files set a floor that no app can lower."""
    own, privacy = SiteConfig.read(home), app.roster().experiment.privacy
    member = app.members.parties.get(own.name)
    if member is None or member.key != keys.public_line(home / KEY):
        raise SettingError(
            f"the app's roster does not have this site's key under {own.name!r}: send key.pub to the operator"
        )
    if own.name in app.members.helpers:
        return
    if (level := own.budget.level if own.budget else None) != privacy.level:
        raise SettingError(
            f"the app's level of differential privacy is {privacy.level or 'none'}, "
            f"and that of the budget in {home / 'site.toml'} is {level or 'none'}"
        )


def pin(home: Path, app: App) -> None:
    """Keep a copy of the app. The party runs that copy, and nothing that it is sent."""
    _check(home, app)
    with occupied(home), tempfile.TemporaryDirectory(dir=home) as scratch:
        (new := Path(scratch, PINNED)).mkdir()
        for name, content in app.files.items():
            (new / name).write_bytes(content)
        shutil.rmtree(home / PINNED, ignore_errors=True)
        new.rename(home / PINNED)


def pinned(home: Path) -> App:
    if not (home / PINNED).exists():
        raise FileError(f"{home} has pinned no app: see `simeon site pin`")
    _check(home, app := App(home / PINNED))
    return app
