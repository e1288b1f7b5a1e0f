"""Check that every party has the same frozen weights. They do not travel, so each makes its own.

An app holds a few figures of each frozen tensor. They are compared loosely, and not as a hash, since
processors round a seeded draw differently.
"""

import json
from pathlib import Path

import numpy as np

from simeon.arrays.tensors import as_array
from simeon.deployment.app import App
from simeon.errors import SettingError
from simeon.federation.task_runner import TaskRunner
from simeon.storage import Format, write_text

FROZEN_FILE = "frozen.json"
FROZEN = Format("frozen weights", 1)
_SAMPLES = 4  # values of each tensor
_TOLERANCE = 1e-4  # of a figure, relative to the tensor's largest


def _figures(runner: TaskRunner) -> dict[str, list[float]]:
    """Return, for each frozen tensor that does not travel, the mean size of its values and a few of them."""
    figures = {}
    for name, tensor in runner.task.frozen().items():
        values = as_array(name, tensor).reshape(-1)
        if name not in runner.spec.shared and values.size and values.dtype.kind != "c":
            values = np.nan_to_num(values.astype(np.float32), nan=0, posinf=0, neginf=0)
            places = np.linspace(0, len(values) - 1, _SAMPLES).astype(int)
            figures[name] = [float(abs(values).mean(dtype=np.float64)), *values[places].tolist()]
    return figures


def write_frozen(folder: Path, runner: TaskRunner) -> None:
    """Write the figures of the task's frozen tensors to an app's folder, if it has any."""
    figures = _figures(runner)
    if figures:
        write_text(folder / FROZEN_FILE, json.dumps(FROZEN.stamp({"tensors": figures})))


def check_frozen(app: App, runner: TaskRunner) -> None:
    """Raise a SettingError if the task has other frozen weights."""
    if FROZEN_FILE not in app.files:
        return
    figures = _figures(runner)
    for name, expected in app.read_json(FROZEN_FILE, FROZEN)["tensors"].items():
        tolerance = _TOLERANCE * max(map(abs, expected))
        if name not in figures or not np.allclose(figures[name], expected, rtol=0, atol=tolerance):
            raise SettingError(
                f"the frozen tensor {name!r} is not the one that the app was made with, so this party would "
                "train another model. Make frozen weights under the run's seed, or load them from one file "
                f"or revision. If they were changed on purpose, remove {FROZEN_FILE} from the app"
            )
