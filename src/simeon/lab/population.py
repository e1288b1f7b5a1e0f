"""What the sites of an experiment train, honest or not, before any protocol takes their updates."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, repeat
from typing import TYPE_CHECKING

import numpy as np
import torch

from simeon.arrays.layout import Layout
from simeon.attacks import Attack, RedCars
from simeon.errors import RefusalError, SettingError
from simeon.experiment.roster import Roster
from simeon.experiment.shards import Shards
from simeon.extras import require
from simeon.lab.adversary import Adversary
from simeon.lab.examiner import Examiner
from simeon.privacy.protocol import Contribution
from simeon.simulation.attacks.triggers import prepare_trigger
from simeon.tasks.classifiers.data import Dataset
from simeon.tasks.classifiers.networks import NetworkRunner, build_network, weights_of
from simeon.tasks.classifiers.training import BatchPlan, choose_trainer
from simeon.transport.messages import Store
from simeon.types import Array, NamedArrays

if TYPE_CHECKING:
    from simeon.lab.guard import Guard
    from simeon.privacy.dp.ledger import Ledger

_log = logging.getLogger(__name__)
Outcomes = dict[str, Contribution | RefusalError]
"""By site. One that drops out has none."""


class Population:
    """`ledger` is a real site's. Simulated sites keep theirs in their stores.

    A `discreet` site takes training that raises an error for training that changed nothing. The coordinator's
    model can decide whether it raises, so an error would answer a question about the site's data.
    """

    def __init__(
        self, roster: Roster, data: Dataset, ledger: "Ledger | None" = None, discreet: bool = False
    ) -> None:
        self._discreet = discreet
        self._roster, self._experiment = roster, (experiment := roster.experiment)
        self._shards, trigger = Shards(roster, data), prepare_trigger(experiment.attack, data)
        self.sizes = {roster.names[i]: len(shard) for i, shard in self._shards.at(experiment.rounds).items()}
        # A network is tried as it is built, and may keep what it sees. Under noise that must be no record.
        sample = replace(data, inputs=torch.zeros_like(data.inputs[:2])) if experiment.privacy.dp else data
        network = build_network(experiment.model, sample, experiment.seed)
        self.initial = weights_of(network)
        runner = NetworkRunner.fastest(network, sample, experiment.training.precision)
        self.examiner, self._bait = Examiner(roster, data, self._shards, runner, trigger), trigger.bait
        training = trigger.data
        self._guard: Guard | None = None
        if experiment.privacy.dp:
            training = replace(training, labels=training.labels.clone())  # label privacy changes them
            guard = require("simeon.lab.guard", "privacy")
            self._guard = guard.Guard(experiment, training, runner.network, ledger)
        self._trainer = choose_trainer(runner, training, experiment.training)
        self._data = training
        if discreet and not (self._guard and self._guard.trains):
            self._rehearse(len(data.labels))

    def _rehearse(self, examples: int) -> None:
        """Take a step from the app's own weights, or a network that always fails would only send zeros."""
        job = BatchPlan(np.arange(2)[None] % examples, seed=0)
        try:
            list(self._trainer.train(self.initial, self._data, [job], None))
        except Exception as error:
            raise SettingError(f"the app's network cannot be trained: it raised {error!r}") from error

    @np.errstate(all="ignore")  # a model that an attack has ruined trains to NaN
    def play(
        self, round: int, stores: Mapping[str, Store], model: NamedArrays, adversary: Adversary | None = None
    ) -> Outcomes:
        """Train the sites whose stores these are.

        Together is faster, and lets the adversary see the honest updates.
        """
        experiment, members, shards = self._experiment, self._roster.present(round), self._shards.at(round)
        own = {name: shards[members[name].index] for name in stores}
        randoms = {
            name: np.random.default_rng([experiment.seed, round, members[name].index]) for name in stores
        }
        present = [name for name in stores if randoms[name].random() >= experiment.clients.dropout]
        guard, outcomes = self._guard, Outcomes()
        # A real site keeps its privacy even where the app casts it as an attacker.
        guarded = {name for name in present if guard and (guard.real or not members[name].attacking)}
        for name in guarded:
            try:
                assert guard is not None
                guard.admit(stores[name], own[name])
            except RefusalError as refusal:
                outcomes[name] = refusal
        names = sorted((name for name in present if name not in outcomes), key=lambda n: members[n].attacking)

        def trained(attacking: bool) -> Iterator[NamedArrays]:
            group = [name for name in names if members[name].attacking == attacking]
            attack = experiment.attack if attacking else None
            if guard and guard.trains and (guard.real or not attacking):
                return (guard.train(stores[name], own[name], model, attack) for name in group)
            effort = attack.effort if attack else 1
            jobs = [BatchPlan.draw(own[name], experiment.training, effort, randoms[name]) for name in group]
            if isinstance(attack, RedCars):
                jobs = [
                    j.with_bait(self._bait, attack.share, randoms[n])
                    for n, j in zip(group, jobs, strict=True)
                ]
            return self._train(model, jobs, attack)

        layout = Layout.of(model)
        base = layout.flatten(model)
        updates = np.empty((len(names), len(base)), base.dtype)
        models = chain(trained(False), trained(True))
        for name, update, weights in zip(names, updates, models, strict=True):
            layout.flatten(weights, update)
            update -= base
            self._finish(update, members[name].index, randoms[name], stores[name])
            if guard and name in guarded:
                guard.bound(update)
            counters = [weights[key] for key in layout.names[layout.floats :]]
            outcomes[name] = Contribution(update, counters, len(own[name]), not members[name].attacking)
        if adversary is not None:
            adversary.strike(round, {name: len(own[name]) for name in names}, updates, base)
        return outcomes

    def _train(
        self, model: NamedArrays, jobs: list[BatchPlan], attack: Attack | None
    ) -> Iterator[NamedArrays]:
        if not self._discreet:
            return self._trainer.train(model, self._data, jobs, attack)
        try:
            return iter(list(self._trainer.train(model, self._data, jobs, attack)))
        except Exception:
            _log.exception("training failed, so this site's update is zero")
            return repeat(model, len(jobs))

    def _finish(self, update: Array, index: int, random: np.random.Generator, store: Store) -> None:
        """What a site does to its update after training: noise, as DP-SGD leaves, and momentum."""
        clients = self._experiment.clients
        if clients.noise:
            sigma = clients.noise * (clients.noise_factor if index < clients.noisier else 1)
            update += sigma * random.standard_normal(len(update), np.float32)
        if clients.momentum:
            update += clients.momentum * (store.get("momentum", update) - update)
            if np.isfinite(update).all():  # or one crafted model would silence the site for good
                store["momentum"] = update.copy()


def delivered(outcomes: Outcomes, name: str) -> Contribution | None:
    if isinstance(outcome := outcomes.pop(name, None), RefusalError):
        raise outcome
    return outcome
