"""The commands of a real federation: the operator's, and a site's."""

import logging
import shlex
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from simeon.cli.simulation import Overrides
from simeon.cli.terminal import announce, errors, output, plain, print_table
from simeon.errors import SettingError
from simeon.extras import require
from simeon.report.formatting import figure

if TYPE_CHECKING:
    from simeon.federation.record import Record, Round

Folder = Annotated[Path, typer.Argument(help="The federation's folder.")]
Home = Annotated[Path, typer.Argument(help="The site's folder.")]
_EXAMPLE = Path("federation")
_KILLED_BY_SIGNAL = 128  # an exit code, to which the signal's number is added
_REASONS_SHOWN = 5  # for a round
_HELPER_WITH_WEIGHTS = {"committee": "holder-1", "enclave": "enclave"}
site = typer.Typer(no_args_is_help=True, help="Take part in a federation as a site.")


def _prepare() -> None:
    """Check that the extra is installed, and have SIGTERM stop the programs that this one starts."""
    require("simeon.deployment.operator", "flower")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_KILLED_BY_SIGNAL + number))


def init(
    folder: Folder,
    experiment: Annotated[Path, typer.Argument(help="A TOML experiment, or an example's name.")] = _EXAMPLE,
    overrides: Overrides = None,
    sites: Annotated[
        list[str] | None,
        typer.Option(
            "--site", help="A site whose data is not here, in place of the experiment's. Repeat it."
        ),
    ] = None,
    address: Annotated[
        str, typer.Option(help="HOST:PORT at which sites find the coordinator.")
    ] = "127.0.0.1:9092",
    listen: Annotated[str, typer.Option(help="The IP address on which to accept sites.")] = "127.0.0.1",
) -> None:
    """Write a federation's app, TLS material and each party's settings."""
    _prepare()
    from simeon.deployment.scaffold import initialise
    from simeon.experiment.files import locate

    initialise(folder, locate(experiment), overrides or [], sites or [], address, listen)
    output.print(plain(f"To run it all on this host: simeon up {shlex.quote(str(folder))}"))
    output.print(plain(f"To run it on many, see {folder / 'README.md'}"))


def enrol(
    folder: Folder,
    name: Annotated[str, typer.Argument(help="The site's name in the roster.")],
    key: Annotated[Path | None, typer.Argument(help="Its key.pub.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take its key away instead.")] = False,
) -> None:
    """Let a site in, replace its key, or shut it out."""
    _prepare()
    from simeon.deployment.app import App
    from simeon.deployment.keys import read_public_line
    from simeon.storage import occupied

    if remove == (key is not None):
        raise SettingError("give the site's key.pub, or --remove")
    App(folder / "app")  # a lock is made in no other kind of folder
    with occupied(folder / "operator"):  # a running coordinator would go on with the old roster
        App(folder / "app").enrol(name, read_public_line(key) if key else None)
    output.print(f"The app's fingerprint is now {App(folder / 'app').fingerprint}. Every site must pin it.")


def _show_round(_: str, entry: "Round") -> None:
    """Print a round's metrics, and what went wrong in it."""
    parts = [f"round {entry.number}"]
    parts += [f"{name} {figure(name, value)}" for name, value in entry.metrics.items()]
    parts += [remark for remark in (entry.skipped, entry.alarm, entry.note) if remark]
    reasons = list((entry.reasons | entry.rejected).items())
    parts += [f"{name}: {reason}" for name, reason in reasons[:_REASONS_SHOWN]]
    errors.print(plain("; ".join(parts)))


def _show_result(folder: Path, record: "Record") -> None:
    from simeon.cli.results import summarise

    summarise(folder / "run", [record])
    helper = _HELPER_WITH_WEIGHTS.get(record.header["experiment"]["privacy"]["mode"])
    if helper is not None:
        helpers_run = folder / "sites" / helper / "run"
        output.print(
            plain(f"Weights and reasons stay with {helper}: simeon report {shlex.quote(str(helpers_run))}")
        )


def serve(folder: Folder) -> None:
    """Train with the enrolled sites. Run it again to go on from where it stopped."""
    _prepare()
    from simeon.deployment.operator import Federation

    federation = Federation(folder, announce)
    address = federation.app.enrolment.address
    errors.print(f"Waiting for sites at {address}, listening on {federation.config.listen}")
    _show_result(folder, federation.serve(_show_round))


def up(folder: Folder) -> None:
    """Run the coordinator and every site on this host, train, and stop them."""
    _prepare()
    from simeon.deployment import operator

    _show_result(folder, operator.up(folder, _show_round, announce))


def rollback(
    folder: Folder, round: Annotated[int, typer.Argument(min=0, help="The last round to keep.")]
) -> None:
    """Go back to an earlier round. The later ones are set aside."""
    _prepare()
    from simeon.deployment.operator import Federation

    before = Federation(folder)
    output.print(plain(f"Back at round {round}. What came after is in {before.roll_back(round)}"))
    fingerprint = Federation(folder).app.fingerprint
    if fingerprint != before.app.fingerprint:
        output.print(f"Repeating private rounds takes every party's consent: each must pin {fingerprint}")


@site.command()
def key(home: Home, new: Annotated[bool, typer.Option("--new", help="Replace the key.")] = False) -> None:
    """Make this site's private key, and key.pub for the operator."""
    _prepare()
    from simeon.deployment.home import ensure_key
    from simeon.deployment.keys import fingerprint

    line = ensure_key(home, new)
    output.print(
        plain(f"Send {home / 'key.pub'} to the operator. Its fingerprint is {fingerprint(line.encode())}")
    )


@site.command()
def pin(
    home: Home,
    app: Annotated[Path, typer.Argument(help="The app's folder, from the operator.")],
    expected: Annotated[
        str | None, typer.Option("--fingerprint", help="Refuse an app that has another.")
    ] = None,
) -> None:
    """Agree to an app and its roster. The site will run no other."""
    _prepare()
    from simeon.deployment.app import App
    from simeon.deployment.home import pin as pin_app
    from simeon.deployment.keys import fingerprint

    offered = App(app)
    digits = offered.fingerprint.replace("-", "")
    if expected is not None and "".join(filter(str.isalnum, expected.lower())) != digits:
        raise SettingError(f"the app's fingerprint is {offered.fingerprint}, not {expected}")
    statement = offered.statement
    pin_app(home, offered)
    for line in statement:
        announce(line)
    code = [name for name in offered.files if name.endswith(".py")]
    if code:
        announce(f"The app has code: {', '.join(code)}. It can do anything with a site's data, so read it.")
    rows = [
        [name, fingerprint(party.key.encode()) if party.key else "not enrolled"]
        for name, party in offered.enrolment.parties.items()
    ]
    print_table(["site", "key"], rows, left=(0, 1))
    output.print(
        f"Pinned {offered.fingerprint}. Compare that with the other sites, not through the operator."
    )


@site.command()
def run(
    home: Home,
    address: Annotated[
        str | None, typer.Option(help="The coordinator's HOST:PORT.", show_default="the app's")
    ] = None,
) -> None:
    """Connect to the coordinator and train when it asks, until stopped."""
    _prepare()
    from simeon.deployment.site import Site

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logging.getLogger("simeon").addHandler(handler)
    logging.getLogger("simeon").setLevel(logging.INFO)
    party = Site(home)
    for line in party.app.statement:
        announce(line)
    party.run(address)
