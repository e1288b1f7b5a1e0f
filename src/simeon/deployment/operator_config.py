"""What the operator alone has: its settings, any starting weights, and any public examples to test on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from simeon.deployment.app import App
from simeon.deployment.frozen import check_frozen
from simeon.errors import SettingError
from simeon.experiment.files import read_table
from simeon.experiment.own_task import load_task, open_data, task_runner
from simeon.experiment.roster import Roster
from simeon.experiment.schema import Experiment
from simeon.extras import require
from simeon.federation.task_runner import TaskRunner
from simeon.settings import Settings
from simeon.storage import Format, from_unchecked
from simeon.tasks.classifiers.settings import ENCODING_FILE
from simeon.validation import validate

OPERATOR_FILE = "operator.toml"
START_FILE = "start.safetensors"
PUBLIC_TEST_FILE = "public-test.safetensors"
"""A built-in classifier's public examples. A task's own are named by `test` in operator.toml."""
PUBLIC_TEST = Format("public test set", 2, migrations={1: from_unchecked()})
_CLASSIFICATION = "simeon.experiment.classification"


class OperatorConfig(Settings):
    """The content of operator.toml, whose template explains each key."""

    listen: str = "127.0.0.1"
    deadline: PositiveFloat = 600
    patience: NonNegativeFloat = 60
    keep: PositiveInt = 50
    banned: list[str] = []
    test: str | None = None

    @classmethod
    def read(cls, folder: Path) -> "OperatorConfig":
        """Return the settings in the operator's folder."""
        return validate(cls, read_table(folder / OPERATOR_FILE), folder / OPERATOR_FILE)


@dataclass(frozen=True)
class CoordinatorTask:
    """The task as the coordinator has it: with no site's data, and perhaps with public `test` data.

    `files` is text that belongs beside the trained model, by file name.
    """

    runner: TaskRunner
    test: Any
    files: dict[str, str]


def coordinator_roster(app: App, folder: Path, config: OperatorConfig) -> Roster:
    """Return the app's roster, with the operator's bans, test data and starting weights in its experiment.

    Raises a SettingError if those do not fit the app.
    """
    roster = app.roster()
    experiment = roster.experiment
    roster.check_names(f"{folder / OPERATOR_FILE}: banned", config.banned)
    if config.test is not None and experiment.task is None:
        raise SettingError(f"{folder / OPERATOR_FILE}: test does nothing without a task of your own")
    has_public_test = config.test is not None or (folder / PUBLIC_TEST_FILE).exists()
    if experiment.patience is not None and not (experiment.privacy.tells_metrics or has_public_test):
        raise SettingError(
            "patience needs metrics, and the sites keep theirs to themselves: give the coordinator "
            "public data to test on or, without differential privacy, set privacy.share_metrics = true"
        )
    banned = sorted({*experiment.clients.banned, *config.banned})
    start = folder.absolute() / START_FILE
    additions = {
        "clients": experiment.clients.model_copy(update={"banned": banned}),
        "test": config.test,
        "start": str(start) if start.exists() else None,
    }
    return Roster(experiment.model_copy(update=additions), roster.names)


def load_runner(app: App, experiment: Experiment) -> TaskRunner:
    """Run the app's code, and return a runner of its task. The experiment is `coordinator_roster`'s."""
    if experiment.task is None:
        task = require(_CLASSIFICATION, "lab").classifier_for(experiment, app.encoding)
    else:
        task = load_task(experiment)
    runner = task_runner(experiment, task)
    check_frozen(app, runner)
    if experiment.test is not None and runner.spec.local:
        raise SettingError(
            "with local tensors each site has a model of its own, so the coordinator has none to test: "
            "leave out test"
        )
    return runner


def load_coordinator_task(app: App, folder: Path, experiment: Experiment) -> CoordinatorTask:
    """Return what `load_runner` does, with any public test data that the operator's folder has or names."""
    runner = load_runner(app, experiment)
    test = None
    if experiment.task is not None:
        if experiment.test is not None:
            test = open_data(runner.task, experiment.test)
        return CoordinatorTask(runner, test, {})
    if (folder / PUBLIC_TEST_FILE).exists():
        _, arrays = PUBLIC_TEST.load(folder / PUBLIC_TEST_FILE)
        test = require(_CLASSIFICATION, "lab").public_test_data(arrays, app.encoding)
    return CoordinatorTask(runner, test, {ENCODING_FILE: app.files[ENCODING_FILE].decode()})
