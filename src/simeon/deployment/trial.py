"""Try a new federation's app, so that one which cannot work is refused before any site pins it."""

from dataclasses import replace
from pathlib import Path

from simeon.arrays.entries import is_copy
from simeon.arrays.files import read_model, write_model
from simeon.deployment.app import App
from simeon.deployment.drills import load_drill
from simeon.deployment.frozen import check_frozen, write_frozen
from simeon.deployment.home import SiteConfig
from simeon.deployment.operator_config import START_FILE, OperatorConfig, coordinator_roster, load_runner
from simeon.deployment.site_task import load_site_task
from simeon.errors import SettingError, SimeonError
from simeon.federation.client import Client, train_clients
from simeon.federation.model_spec import ModelSpec, named_arrays
from simeon.federation.task_runner import TaskRunner, described
from simeon.tasks.loading import unload_factories
from simeon.types import NamedArrays


def prepare_coordinator(federation: Path, start: str | None) -> None:
    """Load the task as the coordinator will, note its frozen weights, and give the operator any `start`.

    Raises a SettingError if the task, the drill, the operator's settings and the weights do not all fit.
    """
    app = App(federation / "app")
    operator_folder = federation / "operator"
    roster = coordinator_roster(app, operator_folder, OperatorConfig.read(operator_folder))
    drill = load_drill(app, roster)
    runner = load_runner(app, roster.experiment)
    write_frozen(app.folder, runner)
    if drill is not None:
        drill.wrap(runner.task, 0)
    if start is not None:
        weights = _shared_start(runner, roster.experiment.seed, Path(start))
        write_model(operator_folder / START_FILE, dict(weights))


def try_site(app_folder: Path, home: Path) -> None:
    """Check the task on one site's data, and play a round of a user's own. Nothing is kept or released.

    Raises a SettingError, or what the task's `check` raises, if it fails.
    """
    config = SiteConfig.read(home)
    app = App(app_folder)
    unload_factories()  # a site runs the code anew, and may then draw other frozen weights
    try:
        site_task = load_site_task(home, app, config)
    except OSError as error:
        raise SettingError(
            f"cannot open the data of {config.name!r} ({described(error)}). "
            "If only the sites have their data, name each with --site"
        ) from error
    experiment = site_task.roster.experiment
    index = site_task.roster.names.index(config.name)
    runner = TaskRunner(site_task.task, experiment.seed, timeout=experiment.timeout)
    check_frozen(app, runner)
    client_config = replace(experiment.client_config(index), dropout=0.0)
    client = Client(runner, config.name, index, site_task.data_at(1), client_config)
    client.check()
    if experiment.task is not None:
        _play_round(client)


def _play_round(client: Client) -> None:
    model = client.runner.spec.shared
    outcome = train_clients([client], {client.name: {}}, 1, model)[client.name]
    if outcome.error is not None:
        raise _failure(client, "training", outcome.error)
    outcome.answer()  # which raises any refusal
    try:
        client.evaluate({}, model)
    except Exception as error:
        raise _failure(client, "evaluation", error) from error


def _failure(client: Client, step: str, error: Exception) -> SettingError:
    """Return the refusal of a task that failed, and log the traceback if the error is the user's own."""
    if not isinstance(error, SimeonError):
        client.runner.log_failure(step, client.name, 1, error)
    return SettingError(f"the task's {step} failed on the data of {client.name!r}: {described(error)}")


def _shared_start(runner: TaskRunner, seed: int, file: Path) -> NamedArrays:
    """Return the shared tensors of the starting weights. Only those ever reach the sites."""
    start = read_model(file)
    spec = ModelSpec(runner.task, seed, start)
    for name in sorted(spec.local.keys() & named_arrays(start).keys()):
        if not is_copy(spec.local[name], runner.spec.local[name]):
            raise SettingError(
                f"the starting weights would change {name!r}, which is local, so no site would get it. "
                "Leave it out of that file, or have the task load it"
            )
    return spec.shared
