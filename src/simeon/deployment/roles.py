"""The step that a party takes on each message: a site's, or a helper's."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from cryptography import x509

from simeon.arrays.files import write_model
from simeon.arrays.layout import Layout
from simeon.arrays.tensors import Tensors
from simeon.attacks import View
from simeon.deployment import keys
from simeon.deployment.app import App
from simeon.deployment.home import KEY, SiteConfig
from simeon.errors import FileError, ModelError, RefusalError, RepeatError, SettingError
from simeon.experiment.classification import load_dataset
from simeon.extras import require
from simeon.federation.record import Record, Round
from simeon.federation.recorder import RECORD_FILE
from simeon.lab.population import Population, delivered
from simeon.lab.runs import MODEL_FILE
from simeon.limits import MAX_SETTINGS_BYTES
from simeon.privacy.enclave import Platform
from simeon.privacy.modes import protocol_of
from simeon.privacy.protocol import Contribution
from simeon.storage import read_bytes
from simeon.tasks.classifiers.settings import OWN_DATA
from simeon.transport.messages import Message, Party, Store
from simeon.transport.payloads import digest, json_to_array, stored_json
from simeon.types import NamedArrays

Figures = Mapping[str, float | None]
_log = logging.getLogger(__name__)


def role_of(home: Path, app: App) -> Party:
    own = SiteConfig.read(home)
    return _helper(home, app, own) if own.name in app.members.helpers else _SiteRole(home, app, own).step


def _helper(home: Path, app: App, own: SiteConfig) -> Party:
    """It keeps what it alone sees of each round in a record of its own."""
    session = replace(app.session(roster := app.roster()), platform=Platform())
    log = home / "run" / own.name / RECORD_FILE
    party = protocol_of(session).helper(keys.identity(own.name, home / KEY))
    record = (
        Record.read(log)
        if log.exists()
        else Record({"rule": roster.experiment.rules[0].shown, "privacy": app.statement})
    )
    log.parent.mkdir(parents=True, exist_ok=True)
    record.write(log)

    def step(store: Store, message: Message) -> list[Message]:
        before, answers = store.get("view"), list(party(store, message))
        if store.get("view") is not before:
            record.append(log, Round(**stored_json(store, "view")))
        return answers

    return step


def _revocation_list(path: Path) -> x509.CertificateRevocationList:
    try:
        return x509.load_der_x509_crl(read_bytes(path, MAX_SETTINGS_BYTES))
    except ValueError as error:
        raise FileError(f"{path} is not a revocation list in DER, as AMD publishes them") from error


class _SiteRole:
    def __init__(self, home: Path, app: App, own: SiteConfig) -> None:
        path = str(home.absolute() / Path(own.data).expanduser()) if own.data else None
        self._home, self._roster = home, (roster := app.roster(path))
        experiment, self._index = roster.experiment, roster.names.index(own.name)
        if not path and (not own.share or experiment.data.name in OWN_DATA):
            raise SettingError(f"{home / 'site.toml'}: set data to the path of this site's examples")
        if experiment.privacy.mode == "enclave" and own.enclave is None:
            raise SettingError(
                f"{home / 'site.toml'}: it needs an [enclave] table, to say which enclaves it trusts"
            )
        data = load_dataset(experiment, app.encoding)
        if not own.share:
            nothing = (np.arange(0),) * 2
            whole = (np.arange(len(data.labels)), np.arange(len(data.test_labels)))
            data = replace(
                data, sites={name: whole if name == own.name else nothing for name in roster.names}
            )
        elif data.sites and list(data.sites) != list(roster.names):
            raise SettingError(f"{path} has other sites than the roster")
        ledger = None
        if own.budget:
            ledger = require("simeon.deployment.budget", "privacy").open_ledger(home, app, own, roster, data)
        self._population = Population(roster, data, ledger, discreet=not experiment.privacy.exposed)
        # What a site has kept of one app's updates must not reach another, which may hide or noise less.
        self._purpose = digest(own.data, "clear" if experiment.privacy.exposed else app.fingerprint).hex()
        self._fingerprint = app.fingerprint
        self._layout = Layout.of(self._population.initial)
        platform = Platform(own.enclave, [_revocation_list(home / name) for name in own.revocation_lists])
        protocol = protocol_of(replace(app.session(roster), platform=platform))
        self._party = protocol.site(keys.identity(own.name, home / KEY), self._train)

    def step(self, store: Store, message: Message) -> list[Message]:
        experiment = self._roster.experiment
        member = self._roster.present(message.round).get(message.recipient)
        if member is None or member.index != self._index or not 0 < message.round <= experiment.rounds:
            raise RefusalError("the pinned app has no such round for this site")
        if message.kind == "evaluate":
            return self._report(store, message, self._evaluate)
        if message.kind == "fine-tune" and experiment.training.fine_tune:
            return self._report(store, message, self._fine_tune)
        return list(self._party(store, message))

    def _report(
        self, store: Store, message: Message, measure: Callable[[NamedArrays, int], Figures]
    ) -> list[Message]:
        """Measure the message's model on the site's data, and tell as much of that as the app allows."""
        privacy = self._roster.experiment.privacy
        model = self._model(message)
        if privacy.share_metrics and not privacy.exposed:
            self._use_up(store, message)
        try:
            figures = measure(model, message.round)
        except Exception as error:
            if privacy.exposed or isinstance(error, FileError):
                raise
            _log.exception("cannot %s the model", message.kind)  # whether it fails may depend on the data
            figures = {}
        _log.info("round %s: %s", message.round, figures)
        return [message.reply(message.kind, figures if privacy.tells_metrics else {}, {})]

    def _use_up(self, store: Store, message: Message) -> None:
        """Each figure answers a question of the coordinator's: allow one a round, and one fine-tuning."""
        number = message.round if message.kind == "evaluate" else self._roster.experiment.rounds
        key = f"last {message.kind}"
        last = self._counter(store, key)
        if number <= last:
            raise RepeatError(f"it was asked to {message.kind} in round {last} already, and does so once")
        store[key] = json_to_array([self._fingerprint, number])

    def _counter(self, store: Store, key: str) -> int:
        """A number that is stored with its app's fingerprint. Under another app it starts from zero."""
        app, count = stored_json(store, key) or (None, 0)
        return int(count) if app == self._fingerprint else 0

    def _evaluate(self, model: NamedArrays, round: int) -> Figures:
        if round == self._roster.experiment.rounds:
            write_model(self._home / MODEL_FILE, dict(model))
        count, scores = self._population.examiner.scores(model, self._index)
        return {"examples": count, **scores}

    def _fine_tune(self, model: NamedArrays, _: int) -> Figures:
        tuned, figures = self._population.examiner.fine_tune(model, self._index)
        write_model(self._home / f"tuned-{MODEL_FILE}", dict(tuned))
        return figures

    @contextmanager
    def _within_the_apps_epsilon(self, store: Store) -> Iterator[None]:
        """The app's ε pays for one release a round. Retries get no more, whatever the site's budget."""
        experiment = self._roster.experiment
        noise = experiment.privacy.dp
        if noise is None or noise.level == "label":  # labels are randomised once
            yield
            return
        count = self._counter(store, "releases")
        if count >= experiment.rounds:
            raise RefusalError(
                f"the app's privacy budget of ε = {noise.epsilon:g} at the level {noise.level!r} is spent"
            )
        yield
        store["releases"] = json_to_array([self._fingerprint, count + 1])

    def _claim_momentum(self, store: Store) -> None:
        """Drop momentum that was gathered for another purpose. State from 0.1.0 does not say for which."""
        experiment = self._roster.experiment
        if not experiment.clients.momentum:
            return
        purpose = stored_json(store, "momentum for")
        if purpose != self._purpose and (purpose or not experiment.privacy.exposed):
            store.pop("momentum", None)
        store["momentum for"] = json_to_array(self._purpose)

    def _model(self, message: Message) -> NamedArrays:
        layout = self._layout
        try:
            arrays = layout.arrange(Tensors.of(message.tensors))
        except ModelError as error:
            raise RefusalError(f"the model is not the pinned app's: {error}") from None
        model: NamedArrays = layout.build(
            [a.astype(dtype) for a, dtype in zip(arrays, layout.dtypes, strict=True)]
        )
        return model

    def _sent_layout(self, message: Message) -> Layout:
        try:
            return Layout.of(message.tensors)
        except ModelError as error:
            raise RefusalError(f"the model is not the pinned app's: {error}") from None

    def _train(self, store: Store, message: Message) -> Contribution | None:
        name, experiment = message.recipient, self._roster.experiment
        model = self._model(message)
        sent = self._sent_layout(message)
        if sent.names != self._layout.names:  # some weights are NaN or huge, or a mask is no longer one
            _log.warning(
                "round %s: the model cannot be trained, so this site's update is zero", message.round
            )
            return Contribution(np.zeros(sent.dimension, sent.precision))
        # An update is blurred by the rounding of the dtype that was sent, so that must be the one trained in.
        if sent.dtypes != self._layout.dtypes:
            raise RefusalError("the model is not the pinned app's: it has other dtypes")
        self._claim_momentum(store)
        with self._within_the_apps_epsilon(store):
            done = delivered(self._population.play(message.round, {name: store}, model), name)
        if done is None or done.honest or experiment.privacy.readable or experiment.attack is None:
            return done
        # No adversary can reach a hidden update on its way, so a staged attacker makes its own.
        view = View(done.update[None], done.update[None], round=message.round, seed=experiment.seed)
        view.random = np.random.default_rng([experiment.seed, message.round, self._index])
        # With a budget, it still clips and adds its share of the noise.
        return replace(
            done, update=experiment.attack.craft(view)[0], honest=experiment.privacy.dp is not None
        )
