"""Federated learning that stays right when participants lie."""

import importlib
from typing import Any

from simeon import rules
from simeon.aggregation.aggregator import Aggregator, Result, aggregate
from simeon.errors import FileError, ModelError, QuorumError, SettingError, SimeonError
from simeon.federation.task import Context, Task

__version__ = "0.2.0"
__all__ = [
    "Aggregator",
    "Context",
    "FileError",
    "ModelError",
    "QuorumError",
    "Result",
    "SettingError",
    "SimeonError",
    "Task",
    "aggregate",
    "rules",
]


def __getattr__(name: str) -> Any:
    """These are slow to import, or need an extra."""
    if name in ("attacks", "flower", "privacy"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
