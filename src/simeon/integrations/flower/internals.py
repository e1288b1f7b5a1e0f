"""All that the strategies use of Flower beyond its public interface. Check it when Flower is upgraded.

What only a deployment needs is in `simeon.deployment.runtime`.
"""

import traceback

from flwr.app import Message
from flwr.server import Server
from flwr.serverapp import Grid
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords, sample_nodes
from flwr.superlink.grid import HttpGrid


def is_superlink_grid(grid: Grid) -> bool:
    """Return whether the grid reaches its nodes through a SuperLink, and not in memory."""
    return isinstance(grid, HttpGrid)


def set_reply_origin(reply: Message, node_id: int, message_id: str) -> None:
    """Overwrite which node a reply says it is from, and which message it says it answers."""
    vars(reply.metadata).update(_src_node_id=node_id, _reply_to_message_id=message_id)


def wait_for_nodes(grid: Grid, count: int) -> int:
    """Wait as FedAvg does until at least `count` nodes are connected, and return how many are."""
    _, connected = sample_nodes(grid, count, 0)
    return len(connected)


def is_default_metrics_function(function: object) -> bool:
    """Return whether this is the function that FedAvg averages metrics with when it is given none."""
    return function is aggregate_metricrecords


def legacy_num_rounds() -> int | None:
    """Return the number of rounds of the `Server.fit` that is calling, or None under any other loop.

    The older interface tells a strategy neither the number of rounds nor that they are over.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is Server.fit.__code__:
            num_rounds: int = frame.f_locals["num_rounds"]
            return num_rounds
    return None
