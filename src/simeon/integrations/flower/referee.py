"""What both strategies do once Flower's own loop hands them a round's replies."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count
from logging import WARNING
from pathlib import Path
from typing import Any

from flwr.common import log

from simeon.aggregation.aggregator import Aggregator
from simeon.aggregation.rules.base import Rule
from simeon.aggregation.rules.names import title
from simeon.arrays.screening import Unusable
from simeon.errors import FileError, QuorumError, SettingError
from simeon.federation import metrics
from simeon.federation.coordinator import record_aggregation
from simeon.federation.record import Record, Round, subfolder
from simeon.federation.recorder import RECORD_FILE
from simeon.integrations.flower.training import Arrays, Replies, aggregate_replies
from simeon.storage import PathLike

STATE_FILE = "aggregator.state"
_MAX_LOGGED = 10  # nodes a round
_BANNED = "it is banned"


def warn(reasons: Mapping[Any, str], what: str) -> None:
    """A node may have written its reason, so that is quoted."""
    for node, why in list(reasons.items())[:_MAX_LOGGED]:
        log(WARNING, "Node %s was %s: %a", node, what, why)


def combined(
    function: Callable[[list[str]], Mapping[str, Any]], fields: Mapping[str, Mapping[str, Any]]
) -> Mapping[str, Any]:
    """Call a user's function, which is given the nodes whose replies it is to combine.

    It gets them all. One odd reply must not end the run, so if it fails and the `fields` of some nodes are
    unlike most nodes', it is called again without those.
    """
    if not fields:
        return {}
    try:
        return function(list(fields))
    except Exception:  # the user's code fails however the odd reply leads it to
        odd = metrics.misfits(fields)
        if not 0 < len(odd) < len(fields):
            raise
    warn(odd, "left out of your metrics function, which failed with it")
    return function([node for node in fields if node not in odd])


class Referee:
    aggregator: Aggregator
    """Remembers nodes by id."""
    record: Record
    """Each round's weights, reasons and metrics."""

    def _appoint(self, rule: str | Rule | Aggregator, f: int | None, output: PathLike | None) -> None:
        if isinstance(rule, Aggregator) and f is not None:
            raise SettingError("an Aggregator has its f already")
        self.aggregator = rule if isinstance(rule, Aggregator) else Aggregator(rule, f=f)
        self.record = Record({"rule": title(self.aggregator.rule)})
        self._folder = None if output is None else self._claim(Path(output))
        self._most_connected = 0
        self._earlier_rounds = 0

    def _claim(self, output: Path) -> Path:
        """A folder of this run's own, so that an earlier run's record stays."""
        for number in count(1):
            name = title(self.aggregator.rule) + f" {number}" * (number > 1)
            try:
                (folder := output.absolute() / subfolder(name)).mkdir(parents=True)
                break
            except FileExistsError:
                continue
            except OSError as error:
                raise FileError(f"cannot write to {output}: {error.strerror}") from error
        self.record.header["rule"] = name
        self.record.write(folder / RECORD_FILE)
        return folder

    def write_report(self, folder: PathLike | None = None) -> Path:
        """Write report.html to that folder, or to `output`, and return its path."""
        from simeon.report.run import read_records, write_run_report

        if folder is not None:
            Path(folder).mkdir(parents=True, exist_ok=True)
            return write_run_report(Path(folder), [self.record])
        if self._folder is None:
            raise SettingError("name a folder for the report, here or as the strategy's output")
        return write_run_report(self._folder.parent, read_records(self._folder.parent))

    def _begin_run(self) -> None:
        """Flower counts each run's rounds from one. The record counts on, so that none is overwritten."""
        self._earlier_rounds = self.record.rounds[-1].number if self.record.rounds else 0

    def _require_training(self) -> None:
        """Raise if this run has only skipped its rounds, since its model is then the one it began with."""
        rounds = [entry for entry in self.record.rounds if entry.number > self._earlier_rounds]
        if rounds and all(entry.skipped for entry in rounds):
            last = rounds[-1]
            rejected: Mapping[Any, str] = last.rejected
            raise QuorumError(f"no round trained the model. In the last, {last.skipped}", rejected)

    def _enough(self, asked: int, connected: int) -> int:
        """How many nodes to sample for training at least. Fewer than a quorum would waste the round."""
        self._most_connected = max(self._most_connected, connected)
        return max(asked, min(max(2, self.aggregator.rule.quorum), connected))

    def _train(
        self, number: int, models: Replies, base: Arrays | None, reports: Mapping[Any, metrics.Report]
    ) -> tuple[Arrays | None, metrics.Screened]:
        """The next model, unless the round is skipped, and the valid replies' screened reports."""
        banned = self.aggregator.banned
        models = {node: Unusable(_BANNED) if node in banned else model for node, model in models.items()}
        examples = {node: count for node, (count, _) in reports.items()}
        self._most_connected = max(self._most_connected, len(models))
        result, entry = record_aggregation(
            self._earlier_rounds + number,
            lambda: aggregate_replies(self.aggregator, models, base, examples, self._most_connected),
        )
        warn(entry.rejected, "left out")
        warn(entry.reasons, "marked down")
        for warning in filter(None, (entry.skipped, entry.alarm, entry.note)):
            log(WARNING, "Round %s%s: %a", number, " is skipped" * bool(entry.skipped), warning)
        heard = {node: report for node, report in reports.items() if str(node) not in entry.rejected}
        screened = self._screen(number, {} if result is None else heard)
        self._write(replace(entry, unbelieved=screened.faults))
        if self._folder is not None:
            self.aggregator.save(self._folder / STATE_FILE)
        return None if result is None else result.value, screened

    def _evaluate(self, number: int, reports: Mapping[Any, metrics.Report]) -> metrics.Screened:
        """Record the nodes' evaluation, and return it screened."""
        screened = self._screen(number, reports)
        if screened.believed or screened.faults:
            self._amend(number, lambda entry: entry.measured(screened))
        return screened

    def _screen(self, number: int, reports: Mapping[Any, metrics.Report]) -> metrics.Screened:
        """As `metrics.screen`, with bans, and with all that is left out logged."""
        if all(count is None and not own for count, own in reports.values()):
            return metrics.Screened()  # an app that has no metrics
        banned = {str(node): _BANNED for node in reports if node in self.aggregator.banned}
        named = {str(node): report for node, report in reports.items() if str(node) not in banned}
        screened = metrics.screen(named)
        faults = banned | screened.faults
        warn(faults, "left out of the metrics")
        for name in metrics.undefined(screened.believed)[:_MAX_LOGGED]:
            log(WARNING, "Round %s has no average of %a: it is not finite at any node", number, name[:80])
        return replace(screened, faults=faults)

    def _note(self, number: int, central: Mapping[str, Any]) -> None:
        """Record the server's own evaluation."""
        found = {f"central {name}": value for name, value in metrics.scalars(central).items()}
        self._amend(number, lambda entry: replace(entry, metrics=entry.metrics | found))

    def _amend(self, number: int, change: Callable[[Round], Round]) -> None:
        if number > 0:
            number += self._earlier_rounds
            rounds = self.record.rounds
            self._write(change(rounds[-1] if rounds and rounds[-1].number == number else Round(number)))

    def _write(self, entry: Round) -> None:
        self.record.append(self._folder and self._folder / RECORD_FILE, entry)
