"""Load an app's drill: the code by which its attackers attack. A deployment itself knows no attack."""

from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import Protocol

from simeon.aggregation.aggregator import Aggregator
from simeon.deployment.app import App
from simeon.experiment.roster import Roster
from simeon.federation.task import Task
from simeon.tasks.loading import load_factory
from simeon.transport.messages import Message
from simeon.types import Array, NamedArrays

DRILL_FILE = "drill.py"
DRILL_TEMPLATE = Path(str(resources.files("simeon.deployment") / "templates" / DRILL_FILE))


class Interceptor(Protocol):
    """The coordinator's side of a drill."""

    def intercept(self, request: Message, replies: Sequence[Message]) -> list[Message]:
        """Return the replies to a request, with the attackers' altered if that is done on arrival."""

    def attackers(self, round: int) -> list[str]:
        """Return the sites that attacked in the round that was just played."""

    def snapshot(self) -> dict[str, Array]:
        """Return what the attack keeps from round to round, for the checkpoint."""

    def restore(self, arrays: NamedArrays) -> None:
        """Take back what `snapshot` returned."""


class Drill(Protocol):
    """What the function `drill` of an app's drill.py returns, given the roster."""

    def wrap(self, task: Task, index: int) -> Task:
        """Return the task of the site with that place in the roster."""

    def interceptor(self, defence: Callable[[], Aggregator]) -> Interceptor:
        """Return the coordinator's side. `defence` gives the aggregator, on which attacks may be tried."""


def load_drill(app: App, roster: Roster) -> Drill | None:
    """Run the app's drill.py and return its drill, if the experiment has an attack.

    Call it before loading the task: code is loaded from one folder at a time.
    """
    if roster.experiment.attack is None:
        return None
    # An app of version 0.1.0 has no such file.
    file = app.folder / DRILL_FILE if DRILL_FILE in app.files else DRILL_TEMPLATE
    make_drill: Callable[..., Drill] = load_factory(f"{file}:drill")
    return make_drill(roster)
