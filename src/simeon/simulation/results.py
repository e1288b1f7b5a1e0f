"""What `simulate` gives back: during a run, and at its end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from simeon.errors import SettingError, unknown
from simeon.extras import require
from simeon.federation.driver import RoundDriver
from simeon.federation.record import Record, Round
from simeon.storage import PathLike
from simeon.types import Model


@dataclass(frozen=True, kw_only=True)
class Progress(Round):
    """What `on_round` is given: a `Round`, and the means to act on it.

    Attributes:
        model: A copy of the global model after this round.
        ban: Call it with a site's name to leave that site out of all later rounds, in any mode.
    """

    model: Model = field(repr=False, compare=False)
    ban: Callable[[str], None] = field(repr=False, compare=False)


class Run:
    """A finished simulation. Its models have the form that the task's `initial` gave.

    Attributes:
        model: The last global model. If the task has local tensors, it is a dict of the others.
        site_models: If the task has local tensors, each site's last model, with its own.
        best_site_models: The same, as they were in the best round.
        rounds: A `Round` for each, with its metrics, each site's, and the rule's weights and reasons.
        statement: Who could learn what, were the run a real one.
        record: The header and the rounds, as `record.jsonl` has them.
    """

    def __init__(self, driver: RoundDriver) -> None:
        to_user = driver.spec.to_user
        self.record: Record = driver.record
        self.rounds: list[Round] = driver.record.rounds
        self.statement: list[str] = driver.record.header["privacy"]
        self.model: Model = to_user(driver.coordinator.model)
        self.site_models: dict[str, Model] = {}
        self.best_site_models: dict[str, Model] = {}
        for result in driver.site_results:
            if result.model is not None:
                self.site_models[result.site] = to_user(result.model)
            if result.best_model is not None:
                self.best_site_models[result.site] = to_user(result.best_model)
        self._best_model = None if driver.best_model is None else to_user(driver.best_model)

    @property
    def metrics(self) -> dict[str, float]:
        """The last model's metrics: on the test data if there is any, or else averaged over the sites."""
        return self.rounds[-1].metrics

    @property
    def site_metrics(self) -> dict[str, dict[str, float]]:
        """The last model's metrics at each site."""
        return self.rounds[-1].sites

    @property
    def worst_site(self) -> str | None:
        """The site at which the last model does worst by the main metric, if there is one."""
        goal = self.record.goal
        return None if goal is None else goal.worst_site(self.site_metrics)

    @property
    def best_round(self) -> Round:
        """The round with the best main metric. Raises a SettingError if no round has a main metric."""
        best = self.record.best
        if best is None:
            raise SettingError(
                "there is no best round without a main metric: have evaluate return one, "
                "and name it in maximize or minimize"
            )
        return best

    @property
    def best_model(self) -> Model:
        """The global model of `best_round`."""
        _ = self.best_round
        return self._best_model

    def curve(self, metric: str) -> dict[int, float]:
        """Return a metric's value by round. Raises a SettingError if no round has it."""
        if metric not in self.record.measures:
            raise SettingError(unknown("metric", metric, self.record.measures))
        return self.record.curve(metric)

    def report(self, folder: PathLike) -> Path:
        """Write `report.html` to the folder, and return its path. It needs the `report` extra."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        page: Path = require("simeon.report.run", "report").write_run_report(Path(folder), [self.record])
        return page

    def __repr__(self) -> str:
        return f"Run(rule={self.record.header['rule']!r}, rounds={len(self.rounds)}, metrics={self.metrics})"
