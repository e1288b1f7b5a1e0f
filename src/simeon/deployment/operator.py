"""What the operator does: train, on loopback or with distant sites, and roll back."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx
from flwr.serverapp import Grid

from simeon.deployment.app import App
from simeon.deployment.drills import load_drill
from simeon.deployment.home import ensure_key, pin
from simeon.deployment.link import Link, open_link
from simeon.deployment.operator_config import OperatorConfig, coordinator_roster, load_coordinator_task
from simeon.deployment.processes import LOOPBACK, SIMEON, Child, keep_local, started
from simeon.deployment.remote import RemoteHost
from simeon.errors import FileError, SimeonError
from simeon.experiment.identity import identity
from simeon.experiment.runs import RuleRun, run_experiment
from simeon.experiment.schema import RuleChoice
from simeon.federation.record import Record, Round, subfolder
from simeon.federation.recorder import RECORD_FILE, RoundRecorder
from simeon.privacy.modes import protocol_of
from simeon.storage import occupied

OnRound = Callable[[str, Round], None]
"""Is told the rule's name and each round."""
Check = Callable[[], None]
"""Is called while the coordinator waits, and raises an error to end the run."""
_MAX_RESTARTS = 3  # of Flower's side, with no round finished in between


class _LinkLostError(Exception):
    """The SuperLink or the proxy has stopped."""


class Federation:
    """The folder that `simeon init` wrote. `announce` is told who can learn what, before training."""

    def __init__(self, folder: Path, announce: Callable[[str], None] = lambda _: None) -> None:
        self.folder = folder
        self.results = folder / "run"
        self._operator_folder = folder / "operator"
        self._announce = announce
        self.app = App(folder / "app")
        self.config = OperatorConfig.read(self._operator_folder)
        self.roster = coordinator_roster(self.app, self._operator_folder, self.config)

    def coordinate(
        self, grid: Grid, on_round: OnRound = lambda *_: None, check: Check = lambda: None
    ) -> Record:
        """Play the rounds that remain with the parties on this grid, and return the record."""
        experiment = self.roster.experiment
        prepare = partial(self._prepare, grid, check)
        (record,) = run_experiment(
            experiment,
            identity(experiment),
            self.results,
            prepare,
            on_round,
            self._announce,
            self.config.keep,
        )
        return record

    def serve(self, on_round: OnRound, check: Check = lambda: None, listen: str | None = None) -> Record:
        """Train until done. If the SuperLink or the proxy dies, start both again and repeat the round."""
        keep_local(self._operator_folder / "flower")
        last_round = 0
        restarts = 0

        def on_new_round(rule: str, entry: Round) -> None:
            nonlocal last_round, restarts
            if entry.number > last_round:
                last_round = entry.number
                restarts = 0
                on_round(rule, entry)

        with occupied(self._operator_folder):
            while True:
                try:
                    with (
                        open_link(self.app, self._operator_folder, listen or self.config.listen) as link,
                        link.run(self.app.files) as grid,
                    ):
                        return self.coordinate(grid, on_new_round, partial(_check_link, link, check))
                except (httpx.HTTPError, _LinkLostError) as error:
                    restarts += 1
                    if restarts > _MAX_RESTARTS:
                        logs = self._operator_folder / "logs"
                        raise SimeonError(f"the SuperLink keeps failing ({error}); see {logs}") from error

    def roll_back(self, number: int) -> Path:
        """Go back to the end of that round, and return the folder to which the later rounds were moved."""
        experiment = self.roster.experiment
        run_folder = self.results / subfolder(experiment.rules[0].shown)
        if not (run_folder / RECORD_FILE).exists():
            raise FileError(f"{self.folder} has no run to roll back")
        with occupied(self.results):
            later_rounds = RoundRecorder(run_folder, {}).roll_back(number)
            if not experiment.privacy.exposed:
                enrolment = self.app.enrolment
                enrolment.model_copy(update={"attempt": enrolment.attempt + 1}).write(self.app.folder)
        return later_rounds

    def _prepare(self, grid: Grid, check: Check, rule: RuleChoice) -> RuleRun:
        app = self.app
        roster = self.roster
        protocol = protocol_of(app.session(roster))
        drill = load_drill(app, roster)
        task = load_coordinator_task(app, self._operator_folder, roster.experiment)
        interceptor = None if drill is None else drill.interceptor(lambda: run.coordinator.aggregator)
        host = RemoteHost(app, roster, grid, self.config, task, interceptor, check)
        run: RuleRun = RuleRun(
            roster.experiment, rule, protocol, task.runner, host, app.statement, task.files
        )
        return run


def up(folder: Path, on_round: OnRound, announce: Callable[[str], None] = lambda _: None) -> Record:
    """Play the operator and every site on this host, each as a real process."""
    parties = Federation(folder).app.enrolment.parties
    homes = {name: folder / "sites" / subfolder(name) for name in parties}
    with occupied(folder / "operator"):
        for name, home in homes.items():
            key = ensure_key(home)
            if parties[name].key not in (None, key):
                raise SimeonError(
                    f"{name!r} is enrolled with a key that is not in {home}: use `simeon serve`"
                )
            App(folder / "app").enrol(name, key)
        federation = Federation(folder, announce)
        for home in homes.values():
            pin(home, federation.app)
    port = federation.app.enrolment.address.rpartition(":")[2]
    address = f"{LOOPBACK}:{port}"
    with ExitStack() as stack:
        children = {}
        for name, home in homes.items():
            command = *SIMEON, "site", "run", home, "--address", address
            children[name] = stack.enter_context(started(home / "logs/site.log", *command))
        for child in children.values():
            stack.callback(child.process.terminate)  # all at once, not each in turn
        return federation.serve(on_round, partial(_check_sites, children), LOOPBACK)


def _check_link(link: Link, check: Check) -> None:
    check()
    if not (link.superlink.alive and link.proxy.alive):
        raise _LinkLostError("it stopped")


def _check_sites(children: dict[str, Child]) -> None:
    """Raise a SimeonError if a site has exited with an error. One that was killed is only absent."""
    for name, child in children.items():
        exit_code = child.process.poll()
        if exit_code is not None and exit_code > 0:
            raise SimeonError(f"the site {name!r} stopped: {child.log_tail()}")
