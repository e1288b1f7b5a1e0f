"""What a simulation trains, and on what."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from simeon.errors import SettingError
from simeon.experiment.roster import Roster
from simeon.federation.task import Task


@dataclass(frozen=True)
class Workload:
    """A task with every site's data, all in this process.

    Attributes:
        roster: The sites, and the experiment as fitted to their number.
        data_of: Gives the data of the site with a place in the roster, in a round.
        test: Held-out data on which the global model is evaluated, if there is any.
        evaluates_at_sites: Whether each site's data has examples to evaluate on.
        files: Text that belongs beside a trained model, by file name.
        sizes: The amounts of data that the operator declares, if they are not the true ones.
    """

    task: Task
    roster: Roster
    data_of: Callable[[int, int], Any]
    test: Any = None
    evaluates_at_sites: bool = True
    files: Mapping[str, str] = field(default_factory=dict)
    sizes: Mapping[str, float] | None = None

    def declared_sizes(self) -> dict[str, float]:
        """Return each site's true size, if the experiment has the operator declare them."""
        experiment = self.roster.experiment
        if not experiment.clients.declare_sizes:
            return {}
        if self.sizes is not None:
            return dict(self.sizes)
        sizes: dict[str, float] = {}
        for index, name in enumerate(self.roster.names):
            size = self.task.size(self.data_of(index, experiment.rounds))
            if size is None:
                raise SettingError("clients.declare_sizes needs a task with a method size(data)")
            sizes[name] = size
        return sizes
