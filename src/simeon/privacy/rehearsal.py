"""Play every party of one round in this process, to check a mode's result and its cost."""

import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from simeon.aggregation.aggregator import Aggregator, Updates
from simeon.aggregation.rules.base import Rule
from simeon.arrays.buffers import weighted_median
from simeon.arrays.carried import majority
from simeon.arrays.layout import Layout
from simeon.arrays.screening import Screened, by_client, screen
from simeon.arrays.tensors import as_array, copied
from simeon.errors import QuorumError, SettingError, unknown
from simeon.limits import MAX_MAGNITUDE
from simeon.privacy.modes import simulated_protocol
from simeon.privacy.protocol import AggregationProtocol, Contribution, Session, joined
from simeon.privacy.rounding import length_of, usable
from simeon.privacy.settings import COMMITTEE_NORM, LEAST_NORM, MOST_NORM, WHOLE, Mode, Noise, Privacy
from simeon.privacy.soundness import statement
from simeon.privacy.summation import shortened
from simeon.transport.channel import Channel
from simeon.transport.local import LocalTransport
from simeon.transport.messages import COORDINATOR, Message, Party, Store
from simeon.transport.payloads import stored_json
from simeon.types import Array, ClientId, Model
from simeon.validation import validate


@dataclass(frozen=True, eq=False)
class Rehearsal:
    """Costs are by party: each client's id, each helper's name, and "coordinator"."""

    value: Model = field(repr=False)
    weights: dict[Any, float] | None
    """As the coordinator sees them: None where the mode hides them."""
    hidden_weights: dict[Any, float] | None
    """As the holders or the enclave see them."""
    rejected: dict[Any, str]
    note: str | None
    """Set if the result is not the rule's own: an update was shortened, say, or weights were spread."""
    statement: list[str]
    """Who could learn what."""
    cpu: dict[Any, float]
    """Seconds."""
    sent: dict[Any, int]
    received: dict[Any, int]
    """Bytes."""
    messages: list[Message] = field(repr=False)
    """All that the coordinator received. In them, the clients are site-0, site-1, …"""


def _size(message: Message) -> int:
    return len(json.dumps(message.head)) + sum(len(k) + array.nbytes for k, array in message.tensors.items())


class _Meter(LocalTransport):
    def __init__(self, parties: Mapping[str, Party], silent: Mapping[str, str]) -> None:
        super().__init__(parties.__getitem__)
        self._silent = silent
        self.cpu: dict[str, float] = defaultdict(float)
        self.sent, self.received = Counter[str](), Counter[str]()
        self.answers: list[Message] = []

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        answers = []
        for message in messages:
            name, start = message.recipient, time.process_time()
            own = [] if self._silent.get(name) == message.kind else super().exchange([message])
            self.cpu[name] += time.process_time() - start
            self.received[name] += _size(message)
            self.sent[name] += sum(map(_size, own))
            answers += own
        self.answers += answers
        return answers

    def close(self, seconds: float) -> None:
        """Whatever the parties did not do, the coordinator did."""
        self.cpu[COORDINATOR] = seconds - sum(self.cpu.values())
        self.sent[COORDINATOR], self.received[COORDINATOR] = self.received.total(), self.sent.total()


def _flattened(
    found: Screened, layout: Layout, noisy: bool
) -> tuple[dict[str, Array], dict[ClientId, Array]]:
    """The base's floats, and each sound reply's update.

    The others are added to `found.rejected` or, if the round is `noisy`, count as zeros as at a real site.
    """
    floats = range(layout.floats)
    if found.base is None:
        model = {f"{i:06}": np.zeros(layout.shapes[i], layout.dtypes[i]) for i in floats}
    else:  # the name says which are variances
        model = {f"{i:06}.{layout.names[i]}": as_array(None, found.base[i]) for i in floats}

    def flat(parts: Sequence[Array]) -> Array:
        return np.concatenate([as_array(None, parts[i]).ravel() for i in floats], dtype=layout.precision)

    origin = flat(list(model.values()))
    updates = {}
    for client, parts in found.replies.items():
        vector = flat(parts)
        if abs(vector).max() <= MAX_MAGNITUDE:
            updates[client] = np.subtract(vector, origin, out=vector)
        elif noisy:
            updates[client] = np.zeros_like(vector)
        else:
            found.rejected[client] = layout.fault(parts)
    return model, updates


def _integers(found: Screened, layout: Layout, clients: Iterable[ClientId], privacy: Privacy) -> list[Array]:
    """The result's integer tensors. Only in the plain clear mode do they leave a site."""
    places = range(layout.floats, len(layout.names))
    copies = [[found.replies[client][i] for client in clients] for i in places]
    if privacy.exposed:
        return [weighted_median(own, np.ones(len(own))) for own in copies]
    if found.base is not None:
        return [copied(found.base[i]) for i in places]
    # With no base to keep, what most sites have in common stands for it. Under noise not even that may show.
    shared = [None if privacy.dp else majority(own) for own in copies]
    return [
        np.zeros(layout.shapes[i], layout.dtypes[i]) if own is None else copied(own)
        for i, own in zip(places, shared, strict=True)
    ]


def _prepared(updates: dict[ClientId, Array], privacy: Privacy) -> tuple[Privacy, str | None]:
    """Do to the updates what a site's code would, and settle the clip norm. The note says its cost."""
    noise = privacy.dp
    if noise and not noise.by_client:
        raise SettingError(f"{noise.level} noise goes into training: see PrivateSGD and randomise_labels")
    if noise and noise.level == "local":
        from simeon.privacy.dp.updates import bounded

        updates |= {client: bounded(update, noise, 1) for client, update in updates.items()}
    updates |= {client: usable(update) for client, update in updates.items() if privacy.mode != "clear"}
    norms = np.array([length_of(update) for update in updates.values()])
    clip = privacy.clip
    if privacy.mode in ("clear", "enclave"):  # which have no bound of their own
        for update, norm in zip(updates.values(), norms, strict=True):
            update *= clip / norm if clip and norm > clip else 1
        unbounded = Privacy(**privacy.model_dump(exclude_unset=True, exclude={"clip"}))
        return unbounded, _shortening(norms, clip) if clip and privacy.level != "central" else None
    if not norms.any() or privacy.level == "distributed":
        return privacy, None
    typical = float(np.median(norms)) or float(norms.max())
    if clip is None:
        # One huge update must not make the committee's grid too coarse for the rest.
        most = 4 * typical if privacy.mode == "committee" else math.inf
        clip = min(max(1.000001 * min(norms.max(), most), LEAST_NORM), MOST_NORM)
    # Under the other modes the coordinator counts the shortened updates itself.
    shortening = _shortening(norms, clip) if privacy.mode == "committee" else None
    coarseness = _coarseness(privacy, len(norms), len(next(iter(updates.values()))), clip / typical)
    return privacy.model_copy(update={"clip": float(clip)}), joined(shortening, coarseness)


def _shortening(norms: Array, clip: float) -> str | None:
    count = int((norms > clip).sum())
    return shortened(count, clip) if count else None


def _coarseness(privacy: Privacy, sites: int, dimension: int, excess: float) -> str | None:
    """A note, if a clip norm of `excess` times the median length leaves too few digits for the updates."""
    if privacy.bits < WHOLE:
        noticeable = excess > 16
    else:
        steps = COMMITTEE_NORM if privacy.mode == "committee" else 2**30 / sites
        noticeable = excess * math.sqrt(dimension) / steps > 1e-3 and excess > 8
    if not noticeable:
        return None
    return f"the clip norm is {excess:.3g} times the median length, so rounding adds noise to the result"


def _check_silent(
    silent: Mapping[Any, str], clients: Iterable[ClientId], protocol: AggregationProtocol
) -> None:
    """Refuse a party or a step that the round does not have."""
    steps = dict.fromkeys(clients, protocol.site_steps)
    steps |= dict.fromkeys(protocol.session.privacy.helpers, protocol.helper_steps)
    for party, step in silent.items():
        if party not in steps:
            raise SettingError(f"silent: {unknown('party', str(party), list(map(str, steps)))}")
        if step not in steps[party]:
            raise SettingError(f"silent: {unknown(f'step of {party!r}', str(step), steps[party])}")


def rehearse(
    updates: Updates,
    *,
    mode: Mode = "committee",
    rule: str | Rule | None = None,
    f: int | None = None,
    clip: float | None = None,
    base: Model | None = None,
    sizes: Mapping[Any, float] | None = None,
    dp: Noise | None = None,
    bits: int = WHOLE,
    holders: int | None = None,
    tolerate: int | None = None,
    colluders: int | None = None,
    silent: Mapping[Any, str] | None = None,
) -> Rehearsal:
    """As `simeon.aggregate`, through a privacy mode. The settings are those of an experiment's [privacy].

    `rule` defaults to "mean" where nothing else can run, and otherwise to "simeon". `clip` bounds an
    update's L2 norm, and defaults to one that fits. `silent` gives the step at which a party drops out.

    >>> rehearse([[1.0, 0.0], [2.0, 0.0], [6.0, 0.0]], mode="masked").value
    array([3., 0.])
    """
    given = {
        "mode": mode,
        "clip": clip and float(clip),
        "dp": dp,
        "bits": bits,
        "holders": holders,
        "tolerate": tolerate,
        "colluders": colluders,
    }
    privacy = validate(Privacy, {key: value for key, value in given.items() if value is not None}, "rehearse")
    aggregator = Aggregator(
        rule or ("mean" if mode in ("masked", "homomorphic") else "simeon"), f=f, sizes=sizes
    )
    found = screen(by_client(updates, "updates"), base)
    if (layout := found.layout) is None:
        raise QuorumError("there is no valid update", found.rejected)
    model, vectors = _flattened(found, layout, noisy=privacy.dp is not None)
    privacy, clipping = _prepared(vectors, privacy)
    ids = {f"site-{index}": client for index, client in enumerate(vectors)}
    names = {client: name for name, client in ids.items()}
    aggregator.sizes = {names[client]: size for client, size in aggregator.sizes.items() if client in names}
    protocol, identities = simulated_protocol(
        Session(privacy, aggregator.rule, len(ids), sizes=aggregator.sizes), ids
    )

    _check_silent(silent or {}, [*found.replies, *found.rejected], protocol)

    def train(_: Store, message: Message) -> Contribution:
        return Contribution(vectors[ids[message.recipient]], examples=1)

    def by_id(by_name: Any) -> Any:
        return by_name and {ids.get(name, name): value for name, value in by_name.items()}

    parties = {name: protocol.site(identities.get(name), train) for name in ids}
    parties |= {name: protocol.helper(identities[name]) for name in privacy.helpers}
    meter = _Meter(parties, {names.get(party, party): step for party, step in (silent or {}).items()})
    began = time.process_time()
    try:
        result = protocol.collect(Channel(meter, 1), list(ids), model, aggregator, {})
    except QuorumError as error:
        raise QuorumError(str(error), found.rejected | by_id(error.rejected)) from None
    meter.close(time.process_time() - began)

    views = [view for name in privacy.helpers if (view := stored_json(meter.stores.get(name, {}), "view"))]
    view = views[0] if views else {}
    return Rehearsal(
        value=layout.build([*result.value.values(), *_integers(found, layout, vectors, privacy)]),
        weights=by_id(result.weights),
        hidden_weights=by_id(view.get("weights")),
        rejected=found.rejected | by_id(result.rejected),
        note=joined(result.note, clipping, view.get("note")),
        statement=statement(protocol.session),
        cpu=by_id(meter.cpu),
        sent=by_id(meter.sent),
        received=by_id(meter.received),
        messages=meter.answers,
    )
