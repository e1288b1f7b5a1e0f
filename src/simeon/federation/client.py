"""The client: all that a site does with the global model, under any host and in any mode.

A round has these steps: check the model, charge the ledger, add the local tensors, let the task train,
take the update, add momentum, and clip it and add noise. Only the last step makes a Contribution, so no
host can send an update that skipped one.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from simeon.arrays.layout import Layout
from simeon.arrays.tensors import Tensors
from simeon.errors import BudgetError, ModelError, RefusalError
from simeon.extras import require
from simeon.federation.abilities import TunableTask
from simeon.federation.local_state import LocalState
from simeon.federation.metrics import Report
from simeon.federation.task import Context
from simeon.federation.task_runner import TaskRunner
from simeon.privacy.protocol import Contribution
from simeon.privacy.settings import Privacy
from simeon.transport.messages import Message, Store
from simeon.types import Array, NamedArrays

if TYPE_CHECKING:
    from simeon.federation.guard import PrivacyGuard
    from simeon.privacy.dp.ledger import Ledger

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClientConfig:
    """What a site has agreed to. A real site takes it from its own files, never from the coordinator.

    Attributes:
        run: The name of the run, whose ε the site keeps within: a real federation's fingerprint.
        purpose: A digest of all that must stay the same for the site to go on using what it has kept.
        dropout: The chance that the site does not reply.
        momentum: The weight on the past, in the running average of updates that the site sends.
        noise: The deviation of Gaussian noise on the update. It imitates DP-SGD, and gives no privacy.
    """

    privacy: Privacy = field(default_factory=Privacy)
    rounds: int = 1
    seed: int = 0
    run: str = ""
    purpose: str = ""
    dropout: float = 0.0
    momentum: float = 0.0
    noise: float = 0.0


@dataclass(frozen=True)
class Outcome:
    """How a site's training ended. It has neither a contribution nor a refusal if the site dropped out.

    `error` is what the task raised. It may quote the data, so it must not leave a real site.
    """

    contribution: Contribution | None = None
    refusal: RefusalError | None = None
    error: Exception | None = None

    def answer(self) -> Contribution | None:
        """Return what the site gives to the protocol, or raise its refusal."""
        if self.refusal is not None:
            raise self.refusal
        return self.contribution


@dataclass(frozen=True)
class _Job:
    """One site's round, from before its training until its contribution."""

    client: "Client"
    data: Any
    context: Context
    state: LocalState
    guard: "PrivacyGuard | None"


@dataclass
class Client:
    """One site's client. It keeps nothing between calls but what it puts in the store that it is given.

    Attributes:
        index: The site's place in the roster, from which its random draws follow.
        ledger: A real site's own ledger, which outlasts the run.
    """

    runner: TaskRunner
    name: str
    index: int
    data: Any
    config: ClientConfig
    ledger: "Ledger | None" = None

    def check(self) -> None:
        """Raise an error now if the site could never train, since later it might only send zeros."""
        noise = self.config.privacy.dp
        if noise is not None:
            require("simeon.federation.guard", "privacy").check_task(
                self.runner.task, noise, self.config.rounds
            )
        self.runner.task.check(self.data, noise)

    def train(self, store: Store, request: Message) -> Contribution | None:
        """Train on the request's model. This is the function that a mode's site step is given."""
        outcome = train_clients([self], {self.name: store}, request.round, request.tensors)[self.name]
        if outcome.error is not None:
            self.runner.log_failure("training", self.name, request.round, outcome.error)
        return outcome.answer()

    def evaluate(self, store: Store, model: NamedArrays) -> Report:
        """Return the number of examples and the metrics of the site's model. Raises what the task raises."""
        return self.runner.evaluate(self.site_model(store, model), self.data)

    def fine_tune(self, store: Store, model: NamedArrays) -> tuple[NamedArrays, dict[str, float | None]]:
        """Return the last model as fitted to this site, and the main metric before and after."""
        spec = self.runner.spec
        task = self.runner.task
        assert isinstance(task, TunableTask)
        tuned, figures = task.fine_tune(
            spec.to_task(self.site_model(store, model)), self.data, self._context(0)
        )
        return spec.from_task(tuned), figures

    def site_model(self, store: Store, model: NamedArrays) -> dict[str, Array]:
        """Return the global model with this site's local tensors."""
        return {**model, **self._local_state(store).tensors()}

    def _local_state(self, store: Store) -> LocalState:
        return LocalState(store, self.runner.spec, self.config.purpose, self.config.privacy.exposed)

    def _context(self, round: int) -> Context:
        entropy = np.random.SeedSequence([self.config.seed, round, self.index])
        seed = int(entropy.generate_state(1)[0])
        return Context(self.name, round, self.config.rounds, seed, np.random.default_rng(entropy))

    def _prepare(self, store: Store, round: int) -> _Job | None:
        """Return the round's job, or None if the site drops out. Raises a BudgetError if it may not train."""
        config = self.config
        context = self._context(round)
        if context.random.random() < config.dropout:
            return None
        state = self._local_state(store)
        context.state = state.task_state()
        if config.privacy.dp is None:
            return _Job(self, self.data, context, state, None)
        guard_class = require("simeon.federation.guard", "privacy").PrivacyGuard
        guard: PrivacyGuard = guard_class(config.privacy.dp, config.rounds, config.run, store, self.ledger)
        context.dp = guard.record_privacy
        return _Job(self, guard.charge(self.runner.task, self.data), context, state, guard)

    def _contribute(self, job: _Job, trained: NamedArrays, base: Array) -> Contribution:
        """Turn the trained tensors into what may leave the site, and keep what stays."""
        layout = self.runner.spec.layout
        if job.guard is not None:
            job.guard.check_steps()
        examples = self.runner.examples(self.data)
        update = layout.flatten(trained)
        update -= base
        job.state.keep(trained, job.context.state, update)
        if self.config.noise:
            update += self.config.noise * job.context.random.standard_normal(len(update), np.float32)
        if self.config.momentum:
            update = job.state.with_momentum(update, self.config.momentum)
        if job.guard is not None:
            update = job.guard.privatise(update)
        counters = [trained[name].copy() for name in layout.names[layout.floats :]]
        return Contribution(update, counters, examples, layout=layout)

    def _fail(self, job: _Job, error: Exception) -> Outcome:
        """Give up the round, after the task's error.

        The coordinator's model can decide whether a task fails, so a failure answers a question about the
        data. Unless its updates are exposed anyway, the site acts as if training had changed nothing.
        """
        if isinstance(error, BudgetError):
            return Outcome(refusal=error)
        if self.config.privacy.exposed:
            return Outcome(
                refusal=RefusalError("its task failed, and its own log has the cause"), error=error
            )
        layout = self.runner.spec.layout
        update = np.zeros(layout.dimension, layout.precision)
        if job.guard is not None:
            update = job.guard.privatise(update)
        return Outcome(Contribution(update), error=error)


@np.errstate(all="ignore")  # a model that an attack has ruined trains to NaN
def train_clients(
    clients: Sequence[Client], stores: Mapping[str, Store], round: int, model: NamedArrays
) -> dict[str, Outcome]:
    """Play one round of clients that share a task runner, and return each one's outcome by name.

    Raises a RefusalError if the model is not of the task's tensors.
    """
    runner = clients[0].runner
    sent = _sent_layout(runner.spec.layout, model)
    if sent.names != runner.spec.layout.names:  # some weights are NaN or huge, or a mask is no longer one
        _log.warning("round %s: the model cannot be trained, so the update is zero", round)
        return {c.name: Outcome(Contribution(np.zeros(sent.dimension, sent.precision))) for c in clients}
    outcomes = {client.name: Outcome() for client in clients}
    jobs = []
    for client in clients:
        try:
            job = client._prepare(stores[client.name], round)
        except BudgetError as refusal:
            outcomes[client.name] = Outcome(refusal=refusal)
            continue
        if job is not None:
            jobs.append(job)
    base = runner.spec.layout.flatten(model)
    for job, result in zip(jobs, _train_jobs(runner, jobs, model), strict=True):
        try:
            if isinstance(result, Exception):
                raise result
            outcomes[job.client.name] = Outcome(job.client._contribute(job, result, base))
        except Exception as error:
            outcomes[job.client.name] = job.client._fail(job, error)
    return outcomes


def _train_jobs(
    runner: TaskRunner, jobs: list[_Job], model: NamedArrays
) -> Iterator[NamedArrays | Exception]:
    """Yield each job's trained tensors, or the error that the task raised."""
    done = 0
    if runner.trains_together and len(jobs) > 1 and all(job.context.dp is None for job in jobs):
        try:
            for trained in runner.train_together(model, [(job.data, job.context) for job in jobs]):
                done += 1
                yield trained
        except Exception:  # one by one, the error falls on the site that caused it
            _log.debug("the sites could not be trained together", exc_info=True)
    for job in jobs[done:]:
        try:
            yield runner.train({**model, **job.state.tensors()}, job.data, job.context)
        except Exception as error:
            yield error


def check_model(layout: Layout, model: NamedArrays) -> None:
    """Raise a RefusalError unless the model has the names, shapes and dtypes of that layout."""
    try:
        layout.arrange(Tensors.of(model))
    except ModelError as error:
        raise RefusalError(f"the model is not the pinned app's: {error}") from None
    # An update is blurred by the rounding of the dtype that was sent, so that must be the one trained in.
    names, _, dtypes = layout.template.signature
    if {name: array.dtype for name, array in model.items()} != dict(zip(names, dtypes, strict=True)):
        raise RefusalError("the model is not the pinned app's: it has other dtypes")


def _sent_layout(layout: Layout, model: NamedArrays) -> Layout:
    check_model(layout, model)
    try:
        return Layout.of(model)
    except ModelError as error:
        raise RefusalError(f"the model is not the pinned app's: {error}") from None
