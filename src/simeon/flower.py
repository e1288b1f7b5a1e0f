"""Simeon on Flower: a strategy for your own app, and the carrier of a whole federation."""

from simeon.extras import require

require("flwr", "flower")

from simeon.integrations.flower.legacy import LegacyRobustStrategy  # noqa: E402
from simeon.integrations.flower.strategy import RobustStrategy  # noqa: E402

__all__ = ["LegacyRobustStrategy", "RobustStrategy"]
