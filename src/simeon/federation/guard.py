"""The steps by which a client keeps its differential privacy, at every level and under every host."""

from typing import Any

from simeon.errors import BudgetError, SettingError, TaskError
from simeon.federation.abilities import LabelledTask
from simeon.federation.task import Task
from simeon.privacy.dp import updates
from simeon.privacy.dp.accounting import Event
from simeon.privacy.dp.labels import randomise_labels
from simeon.privacy.dp.ledger import Ledger
from simeon.privacy.dp.records import RecordPrivacy
from simeon.privacy.settings import Noise
from simeon.transport.messages import Store
from simeon.transport.payloads import bytes_to_array, digest, json_to_array, stored_json
from simeon.types import Array


class _RunLedger(Ledger):
    """What a site has spent in one run, which may not pass the run's ε however large its own budget is.

    Each release is also charged to `site_ledger`, where a real site has one.
    """

    def __init__(self, noise: Noise, store: Store, site_ledger: Ledger | None) -> None:
        super().__init__(noise, store)
        self._site_ledger = site_ledger

    def charge(self, event: Event, planned: int = 1) -> None:
        if self._site_ledger is not None:
            self._site_ledger.check(event, planned)
            try:
                self.check(event, planned)
            except BudgetError:
                raise BudgetError(
                    f"the app's privacy budget of ε = {self.budget.epsilon:g} "
                    f"at the level {self.budget.level!r} is spent"
                ) from None
            self._site_ledger.charge(event, planned)
        super().charge(event, planned)


def check_task(task: Task, noise: Noise, rounds: int) -> None:
    """Raise a SettingError if the task cannot have this noise, or if no noise meets the budget."""
    if noise.level == "label" and not isinstance(task, LabelledTask):
        raise SettingError(
            "label privacy needs the labels, and a task's data is opaque. The nearest sound choice is "
            'dp.level = "record", or simeon.privacy.randomise_labels on the data beforehand'
        )
    if noise.by_client:
        updates.release(noise, rounds)


class PrivacyGuard:
    """One site's differential privacy in one round.

    Call `charge` before training, and `check_steps` and `privatise` after it.

    Attributes:
        record_privacy: What the task must take its steps through, at the level "record".
    """

    def __init__(self, noise: Noise, rounds: int, run: str, store: Store, site_ledger: Ledger | None) -> None:
        if (stored_json(store, "ledger for") or "") != run:
            store.pop("ledger", None)
            store["ledger for"] = json_to_array(run)
        self._noise = noise
        self._rounds = rounds
        self._store = store
        self._ledger = _RunLedger(noise, store, site_ledger)
        self.record_privacy = RecordPrivacy(noise, self._ledger, rounds) if noise.level == "record" else None

    def charge(self, task: Task, data: Any) -> Any:
        """Charge what can be charged before training, and return the data to train on.

        Raises a BudgetError if the budget is spent.
        """
        if self._noise.by_client:
            self._ledger.charge(updates.release(self._noise, self._rounds), self._rounds)
        elif self._noise.level == "label":
            assert isinstance(task, LabelledTask)
            return task.with_labels(data, self._noisy_labels(task, data))
        return data

    def check_steps(self) -> None:
        """Raise a TaskError if the task's steps bypassed the ledger, so that its result must not leave."""
        if self.record_privacy is not None and not self.record_privacy.charged:
            raise TaskError(
                "record-level privacy was asked for, and the ledger saw none of this task's steps. Take them "
                'through context.dp, or use simeon.TorchTask, or choose a level such as "local"'
            )

    def privatise(self, update: Array) -> Array:
        """Return what may leave the site: at client level, the update clipped and perhaps noised."""
        return updates.bounded(update, self._noise, self._rounds) if self._noise.by_client else update

    def _noisy_labels(self, task: LabelledTask, data: Any) -> Array:
        """Return the labels as randomised once and stored: a second draw would be a second release."""
        store = self._store
        labels = task.labels(data)
        content = digest({"labels": labels.values}, labels.classes, self._noise.epsilon)
        same_labels = "labels" in store and store["labels of"].tobytes() == content
        # Else a new app could ask whether its reading of the labels equals the last one's.
        same_reading = "labels as" not in store or store["labels as"].tobytes() == labels.reading
        if not (same_labels and same_reading):
            store["labels"] = randomise_labels(
                labels.values, labels.classes, self._noise.epsilon, self._ledger
            )
            store["labels of"] = bytes_to_array(content)
        store["labels as"] = bytes_to_array(labels.reading)
        return store["labels"]
