"""A privacy mode is a step for a site, one for each helper, and the coordinator's side of a round."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from simeon.aggregation.aggregator import Aggregator, Result
from simeon.aggregation.alarm import watch
from simeon.aggregation.rules.base import Rule
from simeon.aggregation.rules.memory import Memory
from simeon.arrays.buffers import is_variance, mend_variance
from simeon.arrays.layout import Layout
from simeon.arrays.tensors import Tensors
from simeon.errors import ModelError, QuorumError, RefusalError, RepeatError, SettingError
from simeon.limits import MAX_CLIENTS
from simeon.privacy.rounding import blurred
from simeon.privacy.settings import Privacy
from simeon.storage import nest, unnest
from simeon.transport.channel import Channel
from simeon.transport.messages import Message, Party, Store
from simeon.transport.payloads import digest, json_to_array, stored_json
from simeon.types import Array, NamedArrays

if TYPE_CHECKING:
    from simeon.privacy.enclave.platform import Platform
    from simeon.privacy.identity import Identity, PublicIdentity

TRAIN = "train"  # the step, in every mode, whose tensors are the global model


@dataclass(frozen=True)
class Contribution:
    """What a site's training gave."""

    update: Array
    """The change in the model's floats, as one vector."""
    counters: Sequence[Array] = ()
    """Its other tensors. Like `examples`, they leave the site only where its update is exposed anyway."""
    examples: int = 0
    honest: bool = True


Train = Callable[[Store, Message], Contribution | None]
"""A site's own work, or None if it drops out."""


@dataclass(frozen=True)
class Session:
    """What all parties agreed on beforehand. Each takes it from its own files, never from the coordinator."""

    privacy: Privacy
    rule: Rule
    cohort: int
    """How many sites a round has, at least."""
    rounds: int = 1
    run: str = ""
    keys: Mapping[str, "PublicIdentity"] = field(default_factory=dict)
    sizes: Mapping[str, float] = field(default_factory=dict)
    platform: "Platform | None" = None
    """This party's own means to give or check an enclave's evidence."""

    def terms(self, message: Message, *more: Any) -> tuple[list[str], bytes]:
        """A round's cohort, checked, and the digest to which all its signatures and keys are bound.

        Parties that were told different things cannot then work together.
        """
        cohort, model = message.fields.get("cohort"), message.fields.get("model")
        sites = self.keys.keys() - set(self.privacy.helpers)
        if not isinstance(cohort, list) or len(cohort) > MAX_CLIENTS or not isinstance(model, str):
            raise RefusalError("the round's terms are malformed")
        if len({name for name in cohort if isinstance(name, str)} & sites) < len(cohort):
            raise RefusalError("the cohort is not made of the roster's sites")
        if len(cohort) < self.cohort:
            raise RefusalError(f"the cohort has {len(cohort)} sites, and {self.cohort} were agreed")
        if message.recipient in sites and message.recipient not in cohort:
            raise RefusalError("this site is not in the cohort")
        return cohort, self.context(message.round, message.fields, *more)

    def context(self, round: int, terms: Mapping[str, Any], *more: Any) -> bytes:
        return digest(self.run, round, terms["cohort"], terms["model"], *more)

    def begin(self, store: Store, message: Message) -> None:
        """Take part in each round once. Two sums over nearly the same sites would show an update."""
        round, (run, last) = message.round, stored_json(store, "begun") or (None, 0)
        if run == self.run and round <= last:
            raise RepeatError(f"it has taken part in round {last} already, and does each round once")
        if not 0 < round <= self.rounds:
            raise RefusalError("the run has no such round")
        forget(store)
        store["begun"] = json_to_array([self.run, round])
        store["round/model"] = json_to_array(message.fields["model"])

    def weight(self, name: str) -> float:
        """A site's declared size, as a share of the largest."""
        return (
            self.sizes.get(name, min(self.sizes.values())) / max(self.sizes.values()) if self.sizes else 1.0
        )


def forget(store: Store) -> None:
    """Erase what a party kept for one round."""
    for key in [key for key in store if key.startswith("round/")]:
        del store[key]


def keep_view(store: Store, round: int, weights: Any, reasons: Any, rejected: Any, note: str | None) -> None:
    """What a helper alone saw of a round, as the fields of a line in its record."""
    view = {"number": round, "weights": weights, "reasons": reasons, "rejected": rejected, "note": note}
    store["view"] = json_to_array(view)


def joined(*notes: str | None) -> str | None:
    """Several notes on a round as one."""
    return "; ".join(filter(None, notes)) or None


def asked_count(message: Message, name: str, most: int) -> int:
    if type(count := message.fields.get(name)) is not int or not 0 < count <= most:
        raise RefusalError(f"the round's {name} is malformed")
    return count


def proposal(cohort: Sequence[str], model: NamedArrays) -> dict[str, Any]:
    """The fields that `Session.terms` reads."""
    return {"cohort": list(cohort), "model": digest(model).hex()}


def with_model(model: NamedArrays, others: Mapping[str, Array]) -> dict[str, Array]:
    return nest("model", model) | dict(others)


def agreed_model(store: Store, message: Message) -> tuple[Message, dict[str, Array]]:
    """The message with only its model, and its other tensors.

    Given another model than the rest, a site could be made the only one whose update is not zero.
    """
    model = unnest("model", message.tensors)
    if digest(model).hex() != stored_json(store, "round/model"):
        raise RefusalError("the model is not the one that the round's terms name")
    others = {name: array for name, array in message.tensors.items() if not name.startswith("model/")}
    return replace(message, tensors=model), others


def trained_for_a_sum(train: Train, store: Store, request: Message) -> Contribution | None:
    """A site's training on the request's model, with an update that a hidden sum can take."""
    done = train(store, request)
    return done and replace(done, update=blurred(done.update, request.tensors))


class AggregationProtocol(ABC):
    site_steps: ClassVar[tuple[str, ...]] = (TRAIN,)
    helper_steps: ClassVar[tuple[str, ...]] = ()
    """The kinds of message that each is sent in a round."""

    def __init__(self, session: Session) -> None:
        self.session = session

    @abstractmethod
    def site(self, identity: "Identity | None", train: Train) -> Party: ...

    def helper(self, identity: "Identity") -> Party:
        raise SettingError(f"the mode {self.session.privacy.mode!r} has no helpers")

    def estimate(self, dimension: int) -> list[str]:
        """What a round will cost, where that is much. It refuses a model that cannot be carried."""
        return []

    @abstractmethod
    def collect(
        self, post: Channel, cohort: Sequence[str], model: NamedArrays, aggregator: Aggregator, store: Store
    ) -> Result:
        """The next model, or a QuorumError if the round is abandoned."""


def apply_update(model: NamedArrays, update: Array, counters: Sequence[Array] = ()) -> dict[str, Array]:
    """The model after an update of its floats. Its other tensors stay, unless `counters` replace them."""
    layout, following = Layout.of(model), dict(model)
    names = list(map(str, layout.names))
    for name, change in zip(names, layout.split(update), strict=False):
        wide = np.asarray(model[name] + change)
        following[name] = wide.astype(model[name].dtype, copy=False)
    return following | dict(zip(names[layout.floats :], counters, strict=False))


def result_of_update(
    model: NamedArrays, update: Array, rejected: Mapping[str, str], store: Store, note: str | None = None
) -> Result:
    """A round's result where the coordinator has only the aggregate."""
    layout, following = Layout.of(model), apply_update(model, update)
    for name in filter(is_variance, model):
        mend_variance(following[name], model[name])
    before, after = (layout.arrange(Tensors.of(own)) for own in (model, following))
    try:
        alarm, memory = watch(layout, after, before, Memory(overall=unnest("alarm", store)))
    except ModelError as error:
        raise QuorumError(str(error), dict(rejected.items())) from None
    store.update(nest("alarm", memory.overall))
    return Result(following, None, dict(rejected), alarm=alarm, note=note)
