"""`simeon.privacy.rehearse`: given updates, through a privacy mode."""

import time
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
from simeon.privacy.settings import WHOLE, Mode, Noise, Privacy
from simeon.privacy.soundness import statement
from simeon.simulation.rehearsal.meter import MeteredTransport
from simeon.simulation.rehearsal.updates import settle_clip, through_clients
from simeon.transport.channel import Channel
from simeon.transport.messages import Message, Store
from simeon.transport.payloads import stored_json
from simeon.types import Array, ClientId, Model
from simeon.validation import validate


@dataclass(frozen=True, eq=False)
class Rehearsal:
    """One rehearsed round. Costs are by party: each client's id, each helper's name, and "coordinator".

    Attributes:
        value: The aggregate, shaped like one input.
        weights: The clients' weights as the coordinator sees them: None where the mode hides them.
        hidden_weights: The weights as the holders or the enclave see them.
        rejected: Why each client that was left out was.
        note: Set if the result is not the rule's own: an update was shortened, say, or weights were spread.
        statement: Who could learn what.
        cpu: Each party's seconds.
        sent: The bytes that each party sent.
        received: The bytes that each party received.
        messages: All that the coordinator received. In them, the clients are site-0, site-1, ….
    """

    value: Model = field(repr=False)
    weights: dict[Any, float] | None
    hidden_weights: dict[Any, float] | None
    rejected: dict[Any, str]
    note: str | None
    statement: list[str]
    cpu: dict[Any, float]
    sent: dict[Any, int]
    received: dict[Any, int]
    messages: list[Message] = field(repr=False)


def _flattened(
    screened: Screened, layout: Layout, noisy: bool
) -> tuple[dict[str, Array], dict[ClientId, Array]]:
    """Return the base's floats, and each sound reply's update.

    The others are added to `screened.rejected` or, if the round is `noisy`, count as zeros as at a real site.
    """
    floats = range(layout.floats)
    if screened.base is None:
        model = {f"{i:06}": np.zeros(layout.shapes[i], layout.dtypes[i]) for i in floats}
    else:  # the name says which are variances
        model = {f"{i:06}.{layout.names[i]}": as_array(None, screened.base[i]) for i in floats}

    def flat(parts: Sequence[Array]) -> Array:
        return np.concatenate([as_array(None, parts[i]).ravel() for i in floats], dtype=layout.precision)

    origin = flat(list(model.values()))
    updates = {}
    for client, parts in screened.replies.items():
        vector = flat(parts)
        if abs(vector).max() <= MAX_MAGNITUDE:
            updates[client] = np.subtract(vector, origin, out=vector)
        elif noisy:
            updates[client] = np.zeros_like(vector)
        else:
            screened.rejected[client] = layout.fault(parts)
    return model, updates


def _integers(
    screened: Screened, layout: Layout, clients: Iterable[ClientId], privacy: Privacy
) -> list[Array]:
    """Return the result's integer tensors. Only in the plain clear mode do they leave a site."""
    places = range(layout.floats, len(layout.names))
    copies = [[screened.replies[client][i] for client in clients] for i in places]
    if privacy.exposed:
        return [weighted_median(values, np.ones(len(values))) for values in copies]
    if screened.base is not None:
        return [copied(screened.base[i]) for i in places]
    # With no base to keep, what most sites have in common stands for it. Under noise not even that may show.
    shared = [None if privacy.dp else majority(values) for values in copies]
    return [
        np.zeros(layout.shapes[i], layout.dtypes[i]) if value is None else copied(value)
        for i, value in zip(places, shared, strict=True)
    ]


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
    """Do what `simeon.aggregate` does, through a privacy mode, and count what each party pays.

    Args:
        updates: The clients' models or updates, as `simeon.aggregate` takes them.
        mode: The privacy mode.
        rule: The rule's name, or a `Rule`. It is "simeon", or "mean" in a mode that can run no other.
        f: The most clients that may be faulty, for a rule that must be told.
        clip: The bound on an update's L2 norm. It defaults to one that fits.
        base: The model that the clients started from.
        sizes: Amounts of data by client, which the operator vouches for.
        dp: Client-level noise, calibrated for this one release.
        bits: Compress each update to so many bits a value.
        holders: How many holders a committee has.
        tolerate: How many of them may pool what they know.
        colluders: How many of the clients may side with the coordinator.
        silent: For each party that drops out, the step at which it does.

    Raises:
        SettingError: If the settings cannot work, or would make a guarantee false.
        QuorumError: If too few parties remain.

    >>> rehearse([[1.0, 0.0], [2.0, 0.0], [6.0, 0.0]], mode="masked").value
    array([3., 0.])
    """
    settings = {
        "mode": mode,
        "clip": None if clip is None else float(clip),
        "dp": dp,
        "bits": bits,
        "holders": holders,
        "tolerate": tolerate,
        "colluders": colluders,
    }
    given = {key: value for key, value in settings.items() if value is not None}
    privacy = validate(Privacy, given, "rehearse")
    aggregator = Aggregator(rule or privacy.default_rule, f=f, sizes=sizes)
    screened = screen(by_client(updates, "updates"), base)
    layout = screened.layout
    if layout is None:
        raise QuorumError("there is no valid update", screened.rejected)
    model, vectors = _flattened(screened, layout, noisy=privacy.dp is not None)
    ids = {f"site-{index}": client for index, client in enumerate(vectors)}
    names = {client: name for name, client in ids.items()}
    sent = through_clients({names[client]: vector for client, vector in vectors.items()}, privacy)
    privacy, clipping_note = settle_clip(list(sent.values()), privacy)
    aggregator.sizes = {names[client]: size for client, size in aggregator.sizes.items() if client in names}
    session = Session(privacy, aggregator.rule, len(ids), sizes=aggregator.sizes)
    protocol, identities = simulated_protocol(session, ids)
    _check_silent(silent or {}, [*screened.replies, *screened.rejected], protocol)

    def train(_: Store, message: Message) -> Contribution:
        return Contribution(sent[message.recipient], examples=1)

    def by_id(by_name: Any) -> Any:
        return None if by_name is None else {ids.get(name, name): value for name, value in by_name.items()}

    parties = {name: protocol.site(identities.get(name), train) for name in ids}
    parties |= {name: protocol.helper(identities[name]) for name in privacy.helpers}
    meter = MeteredTransport(
        parties, {names.get(party, party): step for party, step in (silent or {}).items()}
    )
    began = time.process_time()
    try:
        result = protocol.collect(Channel(meter, 1), list(ids), model, aggregator, {})
    except QuorumError as error:
        raise QuorumError(str(error), screened.rejected | by_id(error.rejected)) from None
    meter.charge_coordinator(time.process_time() - began)

    views = (stored_json(meter.stores.get(name, {}), "view") for name in privacy.helpers)
    view: dict[str, Any] = next(filter(None, views), {})
    return Rehearsal(
        value=layout.build([*result.value.values(), *_integers(screened, layout, vectors, privacy)]),
        weights=by_id(result.weights),
        hidden_weights=by_id(view.get("weights")),
        rejected=screened.rejected | by_id(result.rejected),
        note=joined(result.note, clipping_note, view.get("note")),
        statement=statement(protocol.session),
        cpu=by_id(meter.cpu),
        sent=by_id(meter.sent),
        received=by_id(meter.received),
        messages=meter.answers,
    )
