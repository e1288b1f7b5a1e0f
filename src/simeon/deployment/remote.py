"""The host of a run whose parties are on Flower's nodes."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from flwr.serverapp import Grid

from simeon.deployment import keys
from simeon.deployment.app import App
from simeon.deployment.drills import Interceptor
from simeon.deployment.operator_config import CoordinatorTask, OperatorConfig
from simeon.errors import RoundError
from simeon.experiment.roster import Roster
from simeon.federation.driver import Evaluation, Host, SiteResult
from simeon.federation.goal import PUBLIC
from simeon.federation.metrics import Report, scalars
from simeon.federation.record import Round
from simeon.federation.site_steps import EVALUATE, FINE_TUNE, KEEP_BEST, KEEP_LAST
from simeon.integrations.flower.transport import GridTransport
from simeon.transport.channel import Channel, Request
from simeon.transport.messages import COORDINATOR, DECLINED, FAILED, Message
from simeon.types import Array, NamedArrays

_POLL_SECONDS = 0.25
_CAUSES_SHOWN = 10


class RemoteHost(Host):
    """Parties are known by their names in the roster, so a new key or node keeps the reputation."""

    def __init__(
        self,
        app: App,
        roster: Roster,
        grid: Grid,
        config: OperatorConfig,
        task: CoordinatorTask,
        interceptor: Interceptor | None,
        check: Callable[[], None],
    ) -> None:
        """`interceptor` is a drill's. `check` is called while waiting, and may end the run."""
        self._roster = roster
        self._experiment = roster.experiment
        self._session = app.session(roster)
        self._grid = grid
        self._config = config
        self._task = task
        self._interceptor = interceptor
        self._check = check
        self._party_of_key = {
            keys.as_registered(key): name for name, key in app.enrolment.public_keys.items()
        }
        self._expected = set(app.enrolment.public_keys)  # those that are worth waiting for
        self._node_ids: dict[str, int] = {}
        self._transport = GridTransport(grid, lambda: self._node_ids, app.fingerprint, config.deadline)
        self._failures: dict[str, Message] = {}
        self._has_played = False

    def sites(self, round: int) -> list[str]:
        """Return the round's enrolled sites, once enough are online. Raises a RoundError if too few are."""
        session = self._session
        quorum = max(2, session.rule.quorum)
        if session.privacy.mode != "clear":
            quorum = max(quorum, session.privacy.quorum(session.cohort))
        self._wait_for_sites(round, quorum)
        self._failures = {}
        return list(self._enrolled_sites(round))

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        """Send the messages over Flower's grid, and note which parties failed."""
        replies = self._transport.exchange(messages)
        self._check()
        self._failures |= {reply.sender: reply for reply in replies if reply.kind in (FAILED, DECLINED)}
        if self._interceptor is None:
            return replies
        return self._interceptor.intercept(messages[0], replies)

    def observe(self, entry: Round) -> Round:
        """Raise a RoundError if the round was lost to failures, since the operator has something to mend."""
        if entry.skipped and self._failures and not self._is_loss_to_be_expected():
            failures = list(self._failures.items())[:_CAUSES_SHOWN]
            causes = [f"{party}: {reply.fields.get('reason')!s:.400}" for party, reply in failures]
            summary = f"round {entry.number} cannot be finished: {entry.skipped.partition(';')[0]}"
            raise RoundError("\n".join([summary, *causes]))
        self._has_played = True
        if self._interceptor is None:
            return entry
        return replace(entry, attackers=self._interceptor.attackers(entry.number))

    def evaluate(self, round: int, model: NamedArrays) -> Evaluation:
        """Test on any public examples. Sites that keep their metrics to themselves are not asked."""
        reports: dict[str, Report] = {}
        if self._experiment.privacy.tells_metrics:
            for site, figures in self._send_model(EVALUATE, round, model).items():
                if "examples" in figures:
                    examples = figures.pop("examples")
                    reports[site] = (examples, figures)
        return Evaluation(reports, self._public_metrics(round, model))

    def keep_best(self, round: int, model: NamedArrays) -> None:
        """Have the sites that are online write it to their folders."""
        self._send_model(KEEP_BEST, round, model)

    def finish(self, round: int, model: NamedArrays) -> Iterator[SiteResult]:
        """Yield only fine-tuning scores, and only those that sites tell. Their models stay with them."""
        self._send_model(KEEP_LAST, round, model)
        if not self._experiment.training.fine_tune:
            return
        for site, figures in self._send_model(FINE_TUNE, round, model).items():
            if figures:
                numbers = scalars(figures)
                yield SiteResult(site, scores={name: numbers.get(name) for name in ("global", "tuned")})

    def snapshot(self) -> dict[str, Array]:
        """Return a drill's memory. All else is with the parties."""
        return {} if self._interceptor is None else self._interceptor.snapshot()

    def restore(self, arrays: NamedArrays) -> None:
        """Take back a drill's memory."""
        if self._interceptor is not None:
            self._interceptor.restore(arrays)

    def _enrolled_sites(self, round: int) -> dict[str, str]:
        """Return each one's name in the roster, by its name in that round. A drill's attackers change it."""
        names = {name: self._roster.names[seat.index] for name, seat in self._roster.present(round).items()}
        return {name: party for name, party in names.items() if party in self._session.keys}

    def _wait_for_sites(self, round: int, quorum: int) -> list[str]:
        """Return the sites that are online and not banned, once there are `quorum` of them.

        Parties that have just left get some patience.
        """
        enrolled = self._enrolled_sites(round)
        banned = enrolled.keys() & self._experiment.clients.banned
        sites = {name: party for name, party in enrolled.items() if name not in banned}
        parties = sites | {helper: helper for helper in self._experiment.privacy.helpers}
        start = time.monotonic()
        while True:
            self._check()
            online = {
                self._party_of_key.get(node.public_key): node.node_id for node in self._grid.get_nodes()
            }
            self._node_ids = {name: online[party] for name, party in parties.items() if party in online}
            ready = [name for name in sites if name in self._node_ids]
            missing = set(parties.values()) - online.keys()
            waited = time.monotonic() - start
            if len(ready) >= quorum:
                if waited >= self._config.patience or self._expected.isdisjoint(missing):
                    self._expected = self._expected.union(parties.values()) - missing
                    return ready
            elif len(sites) < quorum or waited > self._config.deadline:
                bans = f"{len(banned)} banned, " if banned else ""
                raise RoundError(
                    f"round {round} needs {quorum} sites: {len(enrolled)} enrolled, {bans}{len(ready)} online"
                )
            time.sleep(_POLL_SECONDS)

    def _is_loss_to_be_expected(self) -> bool:
        """Return whether a round that failures have lost leaves the operator nothing to mend."""
        # Parties do each private round once, so the one that a resumed run begins with may be lost for good.
        if not self._has_played and any(reply.kind == DECLINED for reply in self._failures.values()):
            return True
        sampled = self._experiment.clients.per_round
        return sampled is not None and len(self._failures) < sampled  # the next sample may be luckier

    def _send_model(self, kind: str, round: int, model: NamedArrays) -> dict[str, dict[str, Any]]:
        """Show the model to the sites that are online, however few, and return the fields of the replies."""
        requests: dict[str, Request] = dict.fromkeys(self._wait_for_sites(round, quorum=0), ({}, model))
        return Channel(self, round).ask(kind, requests, lambda reply: dict(reply.fields))

    def _public_metrics(self, round: int, model: NamedArrays) -> dict[str, float]:
        """Return the metrics on the public examples. An error is logged, as the round cannot be repeated."""
        if self._task.test is None:
            return {}
        runner = self._task.runner
        try:
            _, metrics = runner.evaluate(model, self._task.test)
        except Exception as error:
            runner.log_failure("evaluation", COORDINATOR, round, error)
            return {}
        return {f"{PUBLIC} {name}": value for name, value in metrics.items()}
