"""What the operator does: train, on loopback or with distant sites, and roll back."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import httpx
from flwr.serverapp import Grid

from simeon.deployment.app import App
from simeon.deployment.home import ensure_key, pin
from simeon.deployment.link import Link, open_link
from simeon.deployment.processes import LOOPBACK, SIMEON, keep_local, started
from simeon.deployment.remote import Operator, RemoteRun
from simeon.errors import FileError, SimeonError
from simeon.experiment.files import read_table
from simeon.federation.record import Record, Round, subfolder
from simeon.federation.recorder import RECORD_FILE, RoundRecorder
from simeon.lab.runs import run_experiment
from simeon.storage import occupied
from simeon.validation import validate

OnRound = Callable[[str, Round], None]
_RESTARTS = 3  # of Flower's side, with no round finished in between


class _LinkLostError(Exception):
    pass


class Federation:
    """The folder that `simeon init` wrote."""

    def __init__(self, folder: Path, announce: Callable[[str], None] = lambda _: None) -> None:
        self._announce = announce
        self.folder, self.results, self._own = folder, folder / "run", folder / "operator"
        self.app = App(folder / "app")
        self.settings = validate(Operator, read_table(file := self._own / "operator.toml"), file)
        self.roster = self.app.roster()

    def coordinate(
        self, grid: Grid, on_round: OnRound = lambda *_: None, check: Callable[[], None] = lambda: None
    ) -> Record:
        def start(*_: object) -> RemoteRun:
            return RemoteRun(self.app, self.roster, grid, self.settings, check, self._own)

        return run_experiment(
            self.roster.experiment, self.results, on_round, start, self.settings.keep, self._announce
        )[0]

    def serve(
        self, on_round: OnRound, check: Callable[[], None] = lambda: None, listen: str | None = None
    ) -> Record:
        """Train until done. If the SuperLink or the proxy dies, start both again and repeat the round."""
        keep_local(self._own / "flower")
        reached = restarts = 0

        def advance(rule: str, entry: Round) -> None:
            nonlocal reached, restarts
            if entry.number > reached:
                reached, restarts = entry.number, 0
                on_round(rule, entry)

        def watch(link: Link) -> None:
            check()
            if not (link.superlink.alive and link.proxy.alive):
                raise _LinkLostError("it stopped")

        with occupied(self._own):
            while True:
                try:
                    with (
                        open_link(self.app, self._own, listen or self.settings.listen) as link,
                        link.run(self.app.files) as grid,
                    ):
                        return self.coordinate(grid, advance, lambda: watch(link))
                except (httpx.HTTPError, _LinkLostError) as error:
                    if (restarts := restarts + 1) > _RESTARTS:
                        raise SimeonError(
                            f"the SuperLink keeps failing ({error}); see {self._own / 'logs'}"
                        ) from error

    def roll_back(self, number: int) -> Path:
        """Go back to the end of that round. Returns the folder to which the later rounds were moved."""
        place = self.results / subfolder(self.roster.experiment.rules[0].shown)
        if not (place / RECORD_FILE).exists():
            raise FileError(f"{self.folder} has no run to roll back")
        with occupied(self.results):
            aside, members = RoundRecorder(place, {}).roll_back(number), self.app.members
            if not self.roster.experiment.privacy.exposed:
                members.model_copy(update={"attempt": members.attempt + 1}).write(self.app.folder)
        return aside


def up(folder: Path, on_round: OnRound, announce: Callable[[str], None] = lambda _: None) -> Record:
    """Play the operator and every site on this host, each as a real process."""
    federation = Federation(folder)
    homes = {name: folder / "sites" / subfolder(name) for name in federation.app.members.parties}
    with occupied(folder / "operator"):
        for name, home in homes.items():
            key, enrolled = ensure_key(home), federation.app.members.parties[name].key
            if enrolled not in (None, key):
                raise SimeonError(
                    f"{name!r} is enrolled with a key that is not in {home}: use `simeon serve`"
                )
            App(folder / "app").enrol(name, key)
        federation = Federation(folder, announce)
        for home in homes.values():
            pin(home, federation.app)
    address = f"{LOOPBACK}:{federation.app.members.address.rpartition(':')[2]}"
    with ExitStack() as stack:
        children = {
            name: stack.enter_context(
                started(home / "logs/site.log", *SIMEON, "site", "run", home, "--address", address)
            )
            for name, home in homes.items()
        }
        for child in children.values():
            stack.callback(child.process.terminate)  # all at once, not each in turn

        def check() -> None:
            for name, child in children.items():
                if (child.process.poll() or 0) > 0:  # one that was killed is only absent
                    raise SimeonError(f"the site {name!r} stopped: {child.last_words()}")

        return federation.serve(on_round, check, LOOPBACK)
