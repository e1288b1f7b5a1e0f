"""The messages that a real site answers beside its mode's own: evaluate a model, fine-tune it, keep it."""

import logging
from collections.abc import Callable, Mapping

from simeon.errors import RefusalError, RepeatError
from simeon.federation.client import Client, check_model
from simeon.transport.messages import Message, Party, Store
from simeon.transport.payloads import json_to_array, stored_json
from simeon.types import NamedArrays

EVALUATE = "evaluate"
FINE_TUNE = "fine-tune"
KEEP_BEST = "keep-best"
KEEP_LAST = "keep-last"
Figures = Mapping[str, float | None]
SaveModel = Callable[[str, NamedArrays], None]
"""Writes the site's model, given the kind of message that brought it."""
_log = logging.getLogger(__name__)


class SiteSteps:
    """A real site as a party: it passes a round's messages to `mode_steps`, and answers the others."""

    def __init__(self, client: Client, mode_steps: Party, save: SaveModel, fine_tunes: bool) -> None:
        self._client = client
        self._mode_steps = mode_steps
        self._save = save
        self._steps = {EVALUATE: self._evaluate, KEEP_BEST: self._keep, KEEP_LAST: self._keep}
        if fine_tunes:
            self._steps[FINE_TUNE] = self._fine_tune

    def __call__(self, store: Store, message: Message) -> list[Message]:
        """Answer one message, with as much of what was measured as the run's privacy allows."""
        if not 0 < message.round <= self._client.config.rounds:
            raise RefusalError("the pinned app has no such round for this site")
        if message.kind not in self._steps:
            return list(self._mode_steps(store, message))
        check_model(self._client.runner.spec.layout, message.tensors)
        figures = self._steps[message.kind](store, message)
        if figures:
            _log.info("round %s: %s", message.round, figures)
        return [message.reply(message.kind, figures if self._client.config.privacy.tells_metrics else {}, {})]

    def _evaluate(self, store: Store, message: Message) -> Figures:
        if not self._client.config.privacy.tells_metrics:  # so the coordinator's model need not meet the data
            return {}
        self._use_up(store, message.kind, message.round)
        return self._measure(store, message)

    def _keep(self, store: Store, message: Message) -> Figures:
        """Save the model. A site that tells no metrics has none yet, so it logs the last model's, once."""
        self._save(message.kind, self._client.site_model(store, message.tensors))
        config = self._client.config
        if message.kind != KEEP_LAST or config.privacy.tells_metrics:
            return {}
        if stored_json(store, "last measured in") == config.run:
            return {}
        store["last measured in"] = json_to_array(config.run)
        return self._measure(store, message)

    def _measure(self, store: Store, message: Message) -> Figures:
        try:
            examples, metrics = self._client.evaluate(store, message.tensors)
        except Exception as error:
            return self._fail("evaluation", message, error)
        return {**metrics, "examples": examples}

    def _fine_tune(self, store: Store, message: Message) -> Figures:
        self._use_up(store, message.kind, self._client.config.rounds)
        try:
            tuned, figures = self._client.fine_tune(store, message.tensors)
        except Exception as error:
            return self._fail("fine-tuning", message, error)
        self._save(message.kind, tuned)
        return figures

    def _fail(self, step: str, message: Message, error: Exception) -> Figures:
        """Log the error. Whether there was one may depend on the data, so only an exposed site says so."""
        self._client.runner.log_failure(step, self._client.name, message.round, error)
        if self._client.config.privacy.exposed:
            raise RefusalError(f"its {step} failed, and its own log has the cause")
        return {}

    def _use_up(self, store: Store, kind: str, round: int) -> None:
        """Each figure answers a question of the coordinator's: allow one a round, and one fine-tuning."""
        config = self._client.config
        if config.privacy.exposed or not config.privacy.share_metrics:
            return
        key = f"last {kind}"
        run, last_round = stored_json(store, key) or (None, 0)
        if run == config.run and round <= last_round:
            raise RepeatError(f"it was asked to {kind} in round {last_round} already, and does so once")
        store[key] = json_to_array([config.run, round])
