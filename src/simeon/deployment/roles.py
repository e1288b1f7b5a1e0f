"""The step that a party takes on each message: a site's, or a helper's."""

import hashlib
import time
from dataclasses import replace
from pathlib import Path

from cryptography import x509

from simeon.arrays.files import write_model
from simeon.deployment import keys
from simeon.deployment.app import App
from simeon.deployment.frozen import check_frozen
from simeon.deployment.home import KEY, SITE_FILE, SiteConfig
from simeon.deployment.site_task import load_site_task
from simeon.errors import FileError, RefusalError, SettingError
from simeon.experiment.runs import BEST_FILE, MODEL_FILE
from simeon.experiment.schema import Experiment
from simeon.extras import require
from simeon.federation.client import Client
from simeon.federation.model_spec import ModelSpec
from simeon.federation.record import Record, Round
from simeon.federation.recorder import RECORD_FILE
from simeon.federation.site_steps import FINE_TUNE, KEEP_BEST, KEEP_LAST, SiteSteps
from simeon.federation.task_runner import TaskRunner
from simeon.limits import MAX_SETTINGS_BYTES
from simeon.privacy.enclave import Platform
from simeon.privacy.modes import protocol_of
from simeon.privacy.protocol import Contribution
from simeon.storage import read_bytes
from simeon.tasks.classifiers.settings import ENCODING_FILE
from simeon.transport.messages import Message, Store
from simeon.transport.payloads import digest, stored_json
from simeon.types import NamedArrays

_MODEL_FILES = {KEEP_LAST: MODEL_FILE, KEEP_BEST: BEST_FILE, FINE_TUNE: f"tuned-{MODEL_FILE}"}
# Seconds. The coordinator names the deadline, and must not be able to switch the timer off or make it fail.
_SHORTEST_DEADLINE = 1e-6
_LONGEST_DEADLINE = 1e7


def role_of(home: Path, app: App) -> "SiteRole | HelperRole":
    """Return the party whose folder that is. Raises a SimeonError if it could never take part."""
    config = SiteConfig.read(home)
    if config.name in app.enrolment.helpers:
        return HelperRole(home, app, config)
    return SiteRole(home, app, config)


class HelperRole:
    """A holder, key holder or enclave. It runs none of the app's code.

    It keeps what it alone sees of each round in a record of its own.
    """

    def __init__(self, home: Path, app: App, config: SiteConfig) -> None:
        roster = app.roster()
        protocol = protocol_of(replace(app.session(roster), platform=Platform()))
        self._steps = protocol.helper(keys.identity(config.name, home / KEY))
        self._record_file = home / "run" / config.name / RECORD_FILE
        if self._record_file.exists():
            self._record = Record.read(self._record_file)
        else:
            self._record = Record({"rule": roster.experiment.rules[0].shown, "privacy": app.statement})
        self._record_file.parent.mkdir(parents=True, exist_ok=True)
        self._record.write(self._record_file)

    def __call__(self, store: Store, message: Message) -> list[Message]:
        """Take the mode's step, and record the round if the step ended it."""
        last_view = store.get("view")
        answers = list(self._steps(store, message))
        if store.get("view") is not last_view:
            self._record.append(self._record_file, Round(**stored_json(store, "view")))
        return answers


class SiteRole:
    """A site: the one client, with the site's own data, key and ledger."""

    def __init__(self, home: Path, app: App, config: SiteConfig) -> None:
        if app.roster().experiment.privacy.mode == "enclave" and config.enclave is None:
            raise SettingError(
                f"{home / SITE_FILE}: it needs an [enclave] table, to say which enclaves it trusts"
            )
        site_task = load_site_task(home, app, config)
        roster = site_task.roster
        experiment = roster.experiment
        index = roster.names.index(config.name)
        runner = TaskRunner(site_task.task, experiment.seed, timeout=experiment.timeout)
        check_frozen(app, runner)
        client_config = replace(
            experiment.client_config(index),
            run=app.fingerprint,
            purpose=_purpose(app, experiment, config, runner.spec),
        )
        self._client = Client(runner, config.name, index, site_task.data_at(1), client_config)
        self._client.check()
        if config.budget is not None:
            budget = require("simeon.deployment.budget", "privacy")
            self._client.ledger = budget.open_ledger(home, app, config, site_task)
        revocation_lists = [_read_revocation_list(home / name) for name in config.revocation_lists]
        platform = Platform(config.enclave, revocation_lists)
        protocol = protocol_of(replace(app.session(roster), platform=platform))
        mode_steps = protocol.site(keys.identity(config.name, home / KEY), self._train)
        self._steps = SiteSteps(self._client, mode_steps, self._save, bool(experiment.training.fine_tune))
        self._home = home
        self._roster = roster
        self._data_at = site_task.data_at
        self._deadline: float | None = None

    @property
    def was_interrupted(self) -> bool:
        """Whether the task has been stopped at a time limit, and so may be in any state."""
        return self._client.runner.was_interrupted

    def set_deadline(self, seconds: float) -> float:
        """Stop the task once the coordinator no longer waits for it. Returns the task's time limit."""
        seconds = min(_LONGEST_DEADLINE, max(_SHORTEST_DEADLINE, seconds))
        self._deadline = time.monotonic() + seconds
        self._client.runner.timeout = min(seconds, self._roster.experiment.timeout or seconds)
        return self._client.runner.timeout

    def __call__(self, store: Store, message: Message) -> list[Message]:
        """Answer a message, if it is for this site under the name that it has in that round."""
        seat = self._roster.present(message.round).get(message.recipient)
        if seat is None or seat.index != self._client.index:
            raise RefusalError("the pinned app has no such round for this site")
        self._client.name = message.recipient
        self._client.data = self._data_at(message.round)
        return self._steps(store, message)

    def _train(self, store: Store, request: Message) -> Contribution | None:
        """Train, and give up the round if the coordinator's deadline has passed.

        A site that hides its update sends zeros when its task is stopped. But the coordinator chooses each
        site's deadline, and could make one site the only one in a sum whose update is not zero.
        """
        self._check_deadline()  # a late site spends none of its budget
        contribution = self._client.train(store, request)
        self._check_deadline()
        return contribution

    def _check_deadline(self) -> None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            raise RefusalError("it could not train before the deadline")

    def _save(self, kind: str, model: NamedArrays) -> None:
        write_model(self._home / _MODEL_FILES[kind], self._client.runner.spec.to_file(model))


def _purpose(app: App, experiment: Experiment, config: SiteConfig, spec: ModelSpec) -> str:
    """Return a digest of all that must stay the same for the site to use its momentum and local tensors.

    What it gathered under one app must not reach another that hides or noises less, or has other code.
    More rounds or a new key change none of that.
    """
    shapes = sorted((name, array.shape) for name, array in (spec.shared | spec.local).items())
    if experiment.privacy.exposed:
        return digest(config.data, shapes).hex()
    code = [
        (name, hashlib.sha256(content).hexdigest())
        for name, content in app.files.items()
        if name.endswith(".py") or name == ENCODING_FILE
    ]
    task = (experiment.task or experiment.model.factory or "").removeprefix(str(app.folder))
    settings = experiment.model_dump(mode="json", include={"privacy", "options"})
    return digest(config.data, shapes, code, task, sorted(spec.local), [settings]).hex()


def _read_revocation_list(path: Path) -> x509.CertificateRevocationList:
    try:
        return x509.load_der_x509_crl(read_bytes(path, MAX_SETTINGS_BYTES))
    except ValueError as error:
        raise FileError(f"{path} is not a revocation list in DER, as AMD publishes them") from error
