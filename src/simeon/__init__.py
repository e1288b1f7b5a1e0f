"""Federated learning that stays right when participants lie, and private when the coordinator is curious."""

import importlib
from typing import TYPE_CHECKING, Any

from simeon import rules
from simeon.aggregation.aggregator import Aggregator, Result, aggregate
from simeon.errors import (
    FileError,
    ModelError,
    QuorumError,
    RoundError,
    SettingError,
    SimeonError,
    TaskError,
)
from simeon.extras import require
from simeon.federation.task import Context, Task

if TYPE_CHECKING:
    from simeon.simulation.results import Progress, Run
    from simeon.simulation.simulate import simulate
    from simeon.tasks.pytorch.task import TorchTask

__version__ = "0.2.0"
__all__ = [
    "Aggregator",
    "Context",
    "FileError",
    "ModelError",
    "Progress",
    "QuorumError",
    "Result",
    "RoundError",
    "Run",
    "SettingError",
    "SimeonError",
    "Task",
    "TaskError",
    "TorchTask",
    "aggregate",
    "rules",
    "simulate",
]
# These are slow to import, or need an extra, so they are imported when first used.
_PACKAGES = "attacks", "flower", "privacy"
_MODULES = {
    "Progress": "simeon.simulation.results",
    "Run": "simeon.simulation.results",
    "TorchTask": "simeon.tasks.pytorch.task",
    "simulate": "simeon.simulation.simulate",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _MODULES:
        return getattr(require(_MODULES[name], "lab"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
