"""The one round driver: play rounds, evaluate, keep the best model, stop early, and save each round."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from simeon.errors import RoundError, SettingError, unknown
from simeon.federation.coordinator import Coordinator
from simeon.federation.goal import Goal
from simeon.federation.metrics import Report, beside, scalars
from simeon.federation.model_spec import ModelSpec
from simeon.federation.record import Record, Round
from simeon.federation.recorder import RoundRecorder
from simeon.privacy.protocol import joined
from simeon.storage import nest, unnest
from simeon.transport.messages import Message
from simeon.types import Array, NamedArrays

OnRound = Callable[[Round], object]
"""Is told of each new round, and returns True to stop the run."""
_BEST = "best model"


@dataclass(frozen=True)
class Evaluation:
    """One model's metrics: as each site reports them, and as measured on a test set of the coordinator's.

    `failures` says why a site has no report, where the host knows.
    """

    sites: Mapping[str, Report] = field(default_factory=dict)
    test: Mapping[str, float] = field(default_factory=dict)
    failures: Mapping[str, str] = field(default_factory=dict)

    def undefined(self) -> list[str]:
        """Return the names of the metrics that were measured, and were finite nowhere."""
        reports = [self.test, *(metrics for _, metrics in self.sites.values())]
        finite = {name for metrics in reports for name in scalars(metrics)}
        measured = [
            name for metrics in reports for name, value in metrics.items() if isinstance(value, float)
        ]
        return [name for name in dict.fromkeys(measured) if name not in finite]


@dataclass(frozen=True)
class SiteResult:
    """What a site has of its own at the end: its models, if they are at hand, and fine-tuning scores."""

    site: str
    model: NamedArrays | None = None
    scores: Mapping[str, float | None] | None = None
    best_model: NamedArrays | None = None


class Host(ABC):
    """Where the parties of a run live. A simulation and a deployment differ in this alone."""

    @abstractmethod
    def sites(self, round: int) -> list[str]:
        """Return the sites that may be asked in that round."""

    @abstractmethod
    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        """Deliver messages and return the answers, as any transport does."""

    @abstractmethod
    def observe(self, entry: Round) -> Round:
        """Return the round's entry with what this host knows beyond the coordinator. It may end the run."""

    @abstractmethod
    def evaluate(self, round: int, model: NamedArrays) -> Evaluation:
        """Measure the model of that round, as far as the run's privacy allows."""

    @abstractmethod
    def keep_best(self, round: int, model: NamedArrays) -> None:
        """Have the sites keep this model with their local tensors as they now are: it is the best so far."""

    @abstractmethod
    def finish(self, round: int, model: NamedArrays) -> Iterator[SiteResult]:
        """Give the sites the last model, and yield what they make of it."""

    def snapshot(self) -> dict[str, Array]:
        """Return what must be saved in step with the coordinator."""
        return {}

    def restore(self, arrays: NamedArrays) -> None:  # noqa: B027
        """Take back what `snapshot` returned."""


@dataclass(frozen=True)
class Schedule:
    """How long a run lasts. It stops early after `patience` evaluations without a new best."""

    rounds: int
    evaluate_every: int = 1
    patience: int | None = None


class RoundDriver:
    """Runs one federation under one rule, on any host.

    Attributes:
        record: The header that it was given, and the rounds so far.
        best_model: The shared tensors of the record's best round, if it has one.
        site_results: What `Host.finish` gave, once the run has ended.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        host: Host,
        spec: ModelSpec,
        schedule: Schedule,
        header: dict[str, Any],
    ) -> None:
        self.coordinator = coordinator
        self.host = host
        self.spec = spec
        self.record = Record(header)
        self.best_model: dict[str, Array] | None = None
        self.site_results: list[SiteResult] = []
        self._schedule = schedule
        self._recorder: RoundRecorder | None = None
        self._trained = False
        self._evaluated = False
        self._goal: Goal | None = None
        self._best_score: tuple[int, float] | None = None
        self._best_round: int | None = None
        self._since_best = 0

    def resume(self, recorder: RoundRecorder) -> None:
        """Go on from what the recorder's folder holds, and save every later round there."""
        extra = recorder.resume(self.coordinator)
        self._recorder = recorder
        self.record = recorder.record
        self._trained = self.record.has_trained
        for entry in self.record.rounds:
            self._track_best(entry)
        if self._best_round == self.coordinator.round:
            self.best_model = self.coordinator.model
        else:
            self.best_model = unnest(_BEST, extra) or None
        self.host.restore({key: array for key, array in extra.items() if not key.startswith(f"{_BEST}/")})

    def run(self, on_round: OnRound | None = None) -> Record:
        """Play the rounds that remain, and return the record.

        Raises a RoundError if a host ends the run, or if no round moved the model.
        """
        while self.coordinator.round < self._schedule.rounds and not self._is_out_of_patience():
            entry = self.step()
            if on_round is not None and self._tell(on_round, entry):
                break
        if not self._trained:
            raise RoundError(self.record.why_untrained())
        self._finish()
        return self.record

    def step(self) -> Round:
        """Play one round, evaluate its model if that is due, and commit it."""
        number = self.coordinator.round + 1
        entry = self.coordinator.run_round(self.host, self.host.sites(number))
        entry = self.host.observe(entry)
        self._trained = self._trained or entry.skipped is None
        due = number % self._schedule.evaluate_every == 0 or number == self._schedule.rounds
        if due and self._trained:
            entry = self._evaluate(entry)
        self._commit(entry)
        return entry

    def _tell(self, on_round: OnRound, entry: Round) -> bool:
        """Call `on_round`, save any ban that it makes, and return whether it asks to stop."""
        banned = self.coordinator.aggregator.banned
        try:
            return on_round(entry) is True
        finally:
            if self.coordinator.aggregator.banned != banned:
                self._commit(entry)

    def _evaluate(self, entry: Round) -> Round:
        """Return the entry with its model's metrics, and keep that model if it is the best."""
        evaluation = self.host.evaluate(entry.number, self.coordinator.model)
        entry = replace(entry, unbelieved=dict(evaluation.failures)).assessed(evaluation.sites)
        test_metrics = scalars(evaluation.test)
        entry = replace(entry, metrics=beside(test_metrics, entry.metrics))
        undefined = evaluation.undefined()
        if undefined:
            entry = replace(
                entry, note=joined(entry.note, f"no finite value was measured of {undefined!r:.200}")
            )
        is_best = self._track_best(entry)
        if not self._evaluated and (entry.metrics or not evaluation.failures):
            self._check_goal(evaluation, bool(entry.attackers))
        if is_best:
            self.best_model = self.coordinator.model
            if self.spec.local:
                self.host.keep_best(entry.number, self.best_model)
        return entry

    def _check_goal(self, evaluation: Evaluation, attacked: bool) -> None:
        """Raise a SettingError if the task lacks the main metric, or if one is needed and unknown."""
        names = [*evaluation.test, *(name for _, metrics in evaluation.sites.values() for name in metrics)]
        names = list(dict.fromkeys(names))
        goal = self._goal or self.record.declared_goal
        if goal is None and self._schedule.patience is not None:
            raise SettingError("early stopping needs a main metric: name one in maximize or minimize")
        # A model that an attack has ruined may lack the metric, which is then no mistake.
        if (
            goal is not None
            and names
            and not attacked
            and not {goal.metric, goal.site_metric}.intersection(names)
        ):
            raise SettingError(
                f"evaluate does not return the main metric: {unknown('metric', goal.metric, names)}"
            )
        self._evaluated = True

    def _track_best(self, entry: Round) -> bool:
        """Note the entry as the best so far or count it against the patience, and return whether it is."""
        if not entry.metrics:
            return False
        self._goal = self._goal or Goal.resolved(self.record.declared_goal, entry.metrics)
        goal = self._goal
        if goal is None:
            return False
        score = entry.rank(goal)
        if score is None or (self._best_score is not None and score <= self._best_score):
            if self._best_score is not None:
                self._since_best += 1
            return False
        self._best_score = score
        self._best_round = entry.number
        self._since_best = 0
        return True

    def _is_out_of_patience(self) -> bool:
        return self._schedule.patience is not None and self._since_best >= self._schedule.patience

    def _commit(self, entry: Round) -> None:
        if self._recorder is None:
            self.record.append(None, entry)
            return
        extra = self.host.snapshot()
        if self.best_model is not None and self._best_round != entry.number:
            extra |= nest(_BEST, self.best_model)
        self._recorder.commit(entry, self.coordinator, extra)

    def _finish(self) -> None:
        last = self.record.rounds[-1]
        if (
            not last.metrics
            and last.number % self._schedule.evaluate_every
            and last.number < self._schedule.rounds
        ):
            self._commit(self._evaluate(last))  # it was stopped between two evaluations
        self.site_results = list(self.host.finish(last.number, self.coordinator.model))
        scores = {result.site: result.scores for result in self.site_results if result.scores is not None}
        if scores:
            self.record.header["sites"] = scores
        if self._recorder is not None:
            self._recorder.rewrite_record()
