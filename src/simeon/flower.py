"""Robust strategies for your own Flower app, which take the place of `FedAvg`."""

from simeon.extras import require

require("flwr", "flower")

from simeon.integrations.flower.legacy import LegacyRobustStrategy  # noqa: E402
from simeon.integrations.flower.strategy import RobustStrategy  # noqa: E402

__all__ = ["LegacyRobustStrategy", "RobustStrategy"]
