"""Federated learning that stays right when participants lie."""

from simeon import rules
from simeon.aggregator import Aggregator, Result, aggregate
from simeon.errors import FileError, ModelError, QuorumError, SettingError, SimeonError

__version__ = "0.1.0"
__all__ = [
    "Aggregator",
    "FileError",
    "ModelError",
    "QuorumError",
    "Result",
    "SettingError",
    "SimeonError",
    "aggregate",
    "rules",
]
