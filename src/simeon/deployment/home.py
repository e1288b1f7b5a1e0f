"""The folder of a site or a helper: its settings, its key and its pinned app."""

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

SITE_FILE = "site.toml"
KEY = "key"
_PINNED = "pinned"


class SiteConfig(Settings):
    """The content of site.toml, whose template explains each key."""

    name: str
    data: str | None = None
    share: bool = False
    budget: Budget | None = None
    enclave: Policy | None = None
    revocation_lists: list[str] = []

    @classmethod
    def read(cls, home: Path) -> "SiteConfig":
        """Return the settings in a party's folder."""
        return validate(cls, read_table(home / SITE_FILE), home / SITE_FILE)


def ensure_key(home: Path, new: bool = False) -> str:
    """Make the party's private key if it has none, write key.pub, and return the public key.

    With `new`, the old private key is set aside and another is made.
    """
    SiteConfig.read(home)  # a key is made in no other kind of folder
    home.chmod(0o700)
    private_key = home / KEY
    if new and private_key.exists():
        private_key.rename(home / f"{KEY}.until-{time.time_ns()}")
    if not private_key.exists():
        keys.make_key(private_key)
    public_key = keys.public_line(private_key)
    write_text(home / f"{KEY}.pub", public_key + "\n")
    return public_key


def pin(home: Path, app: App) -> None:
    """Keep a copy of the app. The party runs that copy, and nothing that it is sent."""
    _check_acceptable(home, app)
    with occupied(home), tempfile.TemporaryDirectory(dir=home) as scratch:
        copy = Path(scratch, _PINNED)
        for name, content in app.files.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(content)
        shutil.rmtree(home / _PINNED, ignore_errors=True)
        copy.rename(home / _PINNED)


def pinned_app(home: Path) -> App:
    """Return the app that the party has pinned. Raises an error if there is none that it can accept."""
    if not (home / _PINNED).exists():
        raise FileError(f"{home} has pinned no app: see `simeon site pin`")
    app = App(home / _PINNED)
    _check_acceptable(home, app)
    return app


def _check_acceptable(home: Path, app: App) -> None:
    """Raise a SettingError unless the app fits the party's own files, whose floor no app can lower."""
    config = SiteConfig.read(home)
    app_level = app.roster().experiment.privacy.level
    if app.enrolment.public_keys.get(config.name) != keys.public_line(home / KEY):
        raise SettingError(
            f"the app's roster does not have this site's key under {config.name!r}: "
            "send key.pub to the operator"
        )
    site_level = config.budget.level if config.budget else None
    if config.name not in app.enrolment.helpers and site_level != app_level:
        raise SettingError(
            f"the app's level of differential privacy is {app_level or 'none'}, "
            f"and that of the budget in {home / SITE_FILE} is {site_level or 'none'}"
        )
