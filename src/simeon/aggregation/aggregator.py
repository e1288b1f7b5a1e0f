"""One round in the clear: screen → Gram matrix → the rule's plan → weighted sum."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice
from numbers import Integral
from typing import Any, Self

import numpy as np

from simeon.aggregation.alarm import watch
from simeon.aggregation.evidence import Evidence
from simeon.aggregation.passes import Passes
from simeon.aggregation.rules.base import Cohort, Plan, Rule, Weighted
from simeon.aggregation.rules.chain import Chain
from simeon.aggregation.rules.memory import Memory
from simeon.aggregation.rules.names import describe, rebuild, resolve, title
from simeon.arrays.carried import alterations
from simeon.arrays.kernels.base import UnsoundRowsError
from simeon.arrays.screening import Screened, Unusable, by_client, positive_number, screen, screen_examples
from simeon.arrays.tensors import as_array
from simeon.errors import FileError, ModelError, QuorumError, SettingError
from simeon.limits import MAX_CLIENTS
from simeon.storage import Contents, Format, PathLike, from_unchecked, nest, unnest
from simeon.types import Array, ClientId, Model

Updates = Mapping[Any, Model] | Iterable[Model]
Examples = Mapping[Any, float] | Iterable[float]
STATE = Format("aggregator state", 2, migrations={1: from_unchecked("overall/seats", "overall/started")})
_BLAS_THREADS_WASTED = range(40, 500)  # clients: with fewer BLAS starts none, and with more they pay


@dataclass(frozen=True, eq=False)
class Result:
    """What a round produced, and who had a say in it."""

    value: Model = field(repr=False)
    """Shaped, typed and placed like one input. With a base, it is the next model."""
    weights: dict[Any, float] | None
    """The share of each client that reached the rule; None if the rule ranks coordinates."""
    rejected: dict[Any, str]
    """Why each of the other clients was left out."""
    reasons: dict[Any, str] = field(default_factory=dict)
    """Why the rule marked a client down, or why it was outvoted on an entry that is not averaged."""
    alarm: str | None = None
    """Set when the aggregate departs sharply from earlier rounds'."""
    iterations: int | None = None
    note: str | None = None
    """What a privacy mode has to say of the round."""


class _UnsoundRepliesError(Exception):
    """A pass found that these replies hold NaN, an infinity or a value past the limit."""

    def __init__(self, faults: Mapping[ClientId, str]) -> None:
        self.faults = faults


def aggregate(
    updates: Updates,
    *,
    base: Model | None = None,
    rule: str | Rule = "simeon",
    f: int | None = None,
    examples: Examples | None = None,
) -> Result:
    """Combine clients' models into one, with no memory of other rounds.

    `updates` is a mapping from client id to model, a sequence of models, or an (n, d) array.
    `base` is the model that the clients started from; without it, the inputs are taken as updates.
    `f` is the most clients that may be faulty, for the rules that must be told. `examples` are the
    clients' own counts of their data, which only `mean` believes.

    >>> aggregate([[1.0], [2.0], [3.0], [10.0]], rule="median").value
    array([2.5])
    >>> aggregate({"a": [1.0], "b": [3.0], "c": [float("nan")]}, rule="mean").rejected
    {'c': 'the array holds NaN'}
    """
    return Aggregator(rule, f=f).preview(updates, base=base, examples=examples)


class Aggregator:
    """Aggregates round after round, and remembers clients by id.

    `sizes` are amounts of data that the operator vouches for, by client id. A client that is not
    listed counts as the smallest that is.
    """

    # What `simeon aggregate` keeps in a state, and `save` must hand on: its history of rounds, and
    # the means to do the last one again.
    _rounds: Any = None
    _before: Contents | None = None

    def __init__(
        self, rule: str | Rule = "simeon", *, f: int | None = None, sizes: Mapping[Any, float] | None = None
    ) -> None:
        self.rule = resolve(rule, f)
        self._sizes: Mapping[ClientId, float] = {}
        if sizes is not None:
            self.sizes = sizes
        self._banned: frozenset[ClientId] = frozenset()
        self._memory = Memory()
        self._lock = threading.Lock()

    @property
    def sizes(self) -> Mapping[Any, float]:
        return dict(self._sizes)

    @sizes.setter
    def sizes(self, sizes: Mapping[Any, float]) -> None:
        if not isinstance(sizes, Mapping):
            raise SettingError("sizes must map client ids to numbers")
        for client, size in sizes.items():
            if positive_number(size) is None:
                raise SettingError(f"the size of client {client!r} must be a number above zero, not {size!r}")
        self._sizes = {client: float(size) for client, size in sizes.items()}

    @property
    def known(self) -> frozenset[Any]:
        """The clients that have a history, a size or a ban."""
        return self._banned.union(self._memory.ids, self._sizes)

    @property
    def banned(self) -> frozenset[Any]:
        """The clients that are left out of every round."""
        return self._banned

    def ban(self, client: ClientId) -> None:
        """Leave this client out of every round, until it is forgotten."""
        with self._lock:
            self._banned |= {client}

    def forget(self, client: ClientId) -> None:
        """Drop this client's history and any ban. It starts again as a newcomer."""
        with self._lock:
            self._banned -= {client}
            self._memory = self._memory.without({client})

    def aggregate(
        self, updates: Updates, *, base: Model | None = None, examples: Examples | None = None
    ) -> Result:
        """As `simeon.aggregate`, and remember the round. One that is refused changes nothing."""
        with self._lock:
            result, self._memory = self._round(updates, base, examples, remembered=True)
            self._before = None
        return result

    def preview(
        self, updates: Updates, *, base: Model | None = None, examples: Examples | None = None
    ) -> Result:
        """What `aggregate` would return, without remembering it and with no alarm."""
        return self._round(updates, base, examples, remembered=False)[0]

    def _round(
        self, updates: Updates, base: Model | None, examples: Examples | None, remembered: bool
    ) -> tuple[Result, Memory]:
        updates = by_client(updates, "updates")
        if self._banned:
            updates = {c: Unusable("it is banned") if c in self._banned else u for c, u in updates.items()}
        if isinstance(examples, Iterator):  # they may be read twice
            examples = list(islice(examples, MAX_CLIENTS + 1))
        # Most models have no masks and most replies are sound, so look into that only after a failure.
        with suppress(_UnsoundRepliesError, ModelError, QuorumError):
            found = screen(updates, base, quick=True)
            return self._attempt(found, self._weigh(found, examples, list(updates)), remembered)
        found = screen(updates, base)
        sizes = self._weigh(found, examples, list(updates))
        while True:
            try:
                return self._attempt(found, sizes, remembered)
            except _UnsoundRepliesError as unsound:
                # The passes screen values as they go. The rule is pure, so just go again.
                found = found.without(unsound.faults)

    def _attempt(
        self, found: Screened, sizes: Mapping[ClientId, float], remembered: bool
    ) -> tuple[Result, Memory]:
        """The round over these replies, unless some turn out to hold unsound values."""
        self._check_quorum(found)
        layout = found.layout
        assert layout is not None
        altered = alterations(layout, found.entries)
        # Altering a tensor costs a client its place, but must not cost the others their round.
        spared = found.without(altered.of_tensors)
        if len(spared.replies) >= self._quorum:
            found = spared
        try:
            return self._combine(found, sizes, remembered, altered.of_objects | altered.of_tensors)
        except UnsoundRowsError as unsound:
            clients = list(found.replies)
            if found.base is not None and len(clients) in unsound.rows:
                fault = layout.fault(found.base)
                raise ModelError(f"the base model is unusable: {fault}") from None
            if unsound.rows[-1] >= len(clients):
                raise ModelError("the remembered aggregate is out of range; start a new aggregator") from None
            flagged = [clients[row] for row in unsound.rows]
            raise _UnsoundRepliesError({c: layout.fault(found.replies[c]) for c in flagged}) from None

    @property
    def _quorum(self) -> int:
        return max(2, self.rule.quorum)

    def _weigh(
        self, found: Screened, examples: Examples | None, order: list[ClientId]
    ) -> Mapping[ClientId, float]:
        """Each client's size, where known. Those with unbelievable counts are left out."""
        if self._sizes or examples is None or Evidence.REPORTED_COUNTS not in self.rule.needs:
            return self._sizes
        reported = by_client(examples, "examples")
        if not isinstance(examples, Mapping):
            if len(reported) != len(order):
                raise SettingError(f"there are {len(order)} updates but {len(reported)} example counts")
            reported = dict(zip(order, reported.values(), strict=True))
        sizes, faults = screen_examples(reported, found.replies)
        for client, fault in faults.items():
            del found.replies[client]
            found.rejected[client] = fault
        return sizes

    def _check_quorum(self, found: Screened) -> None:
        if len(found.replies) >= self._quorum:
            return
        need = f"{title(self.rule)} needs at least {self._quorum} valid updates"
        causes = [f"; {client!r:.80} was left out: {why}" for client, why in found.rejected.items()]
        more = f"; and {len(causes) - 3} more" if len(causes) > 3 else ""
        raise QuorumError(f"{need}, and has {len(found.replies)}{''.join(causes[:3])}{more}", found.rejected)

    def _combine(
        self,
        found: Screened,
        sizes: Mapping[ClientId, float],
        remembered: bool,
        altered: Mapping[ClientId, str],
    ) -> tuple[Result, Memory]:
        from simeon.arrays.kernels.threads import quiet_blas

        layout, ids, memory = found.layout, tuple(found.replies), self._memory
        assert layout is not None
        anchor = memory.overall.get("anchor")
        if anchor is not None and len(anchor) != layout.dimension:
            raise ModelError(f"the model has {layout.dimension:,} values, but had {len(anchor):,} last round")
        anchored = Evidence.PREVIOUS_AGGREGATE in self.rule.needs
        passes = Passes(layout, list(found.replies.values()), found.base, anchored, anchor)
        smallest = min(sizes.values(), default=1.0)
        cohort = Cohort(ids, layout.dimension, passes.gram, np.array([sizes.get(c, smallest) for c in ids]))
        with quiet_blas() if len(ids) in _BLAS_THREADS_WASTED else nullcontext():
            plan, memory = self.rule.plan(cohort, memory)
        _check_plan(plan, len(ids), self.rule)
        tensors, outvoted = passes.apply(plan)
        if anchored and remembered:
            memory = memory.noting(anchor=passes.update(tensors))
        alarm, memory = watch(layout, tensors, found.base, memory) if remembered else (None, memory)
        value = layout.build(tensors)
        reasons = {ids[row]: why for row, why in outvoted.items()}
        reasons |= {client: why for client, why in altered.items() if client in found.replies}
        if not isinstance(plan, Weighted):
            return Result(value, None, found.rejected, reasons, alarm), memory
        shares = plan.coefficients / (plan.coefficients.sum() or 1)
        weights = dict(zip(ids, shares.tolist(), strict=True))
        for client, why in plan.reasons.items():
            reasons[client] = f"{why}; {reasons[client]}" if client in reasons else why
        return Result(value, weights, found.rejected, reasons, alarm, plan.iterations), memory

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """The whole state, as JSON data and arrays."""
        with self._lock:
            memory, banned = self._memory, self._banned
        header = {
            "rule": describe(self.rule),
            "ids": [_storable(client) for client in memory.ids],
            "banned": sorted((_storable(client) for client in banned), key=str),
            "sizes": [[_storable(client), size] for client, size in self._sizes.items()],
        }
        overall = {name: as_array(name, value) for name, value in memory.overall.items()}
        return header, nest("by_client", memory.by_client) | nest("overall", overall)

    @classmethod
    def restore(
        cls, header: Mapping[str, Any], arrays: Mapping[str, Array], rule: Rule | None = None
    ) -> Self:
        """The aggregator that made a snapshot. `rule`, if given, must be the one that it had."""
        if rule is not None and describe(rule) != header["rule"]:
            stored = "+".join(part["name"] for part in header["rule"])
            raise SettingError(f"the state is that of {stored} with its own settings, not of {title(rule)}")
        aggregator = cls(rule or rebuild(header["rule"]), sizes=dict(header["sizes"]))
        memory = Memory(tuple(header["ids"]), unnest("by_client", arrays), unnest("overall", arrays))
        if any(set(array.shape) != {len(memory.ids)} for array in memory.by_client.values()):
            raise FileError("the state is damaged: its arrays do not match its clients")
        aggregator._memory, aggregator._banned = memory, frozenset(header["banned"])
        return aggregator

    def save(self, path: PathLike) -> None:
        """Write the rule, its memory, the sizes and the bans to one file, atomically."""
        header, arrays = self.snapshot()
        if self._rounds is not None:
            header["rounds"] = self._rounds
        if self._before is not None:
            header["before"] = self._before[0]
            arrays |= nest("before", self._before[1])
        STATE.save(path, header, arrays)

    @classmethod
    def load(cls, path: PathLike, rule: Rule | None = None) -> Self:
        """Read what `save` wrote. A rule of your own must be passed again."""
        try:
            header, arrays = STATE.load(path)
            aggregator = cls.restore(header, arrays, rule)
        except SettingError:
            raise
        except (KeyError, TypeError, IndexError, ValueError) as error:
            raise FileError(f"{path} is damaged: {error!r}") from error
        aggregator._rounds = header.get("rounds")
        if "before" in header:
            aggregator._before = header["before"], unnest("before", arrays)
        return aggregator

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())


def _storable(client: ClientId) -> str | int:
    if isinstance(client, str | Integral):
        return client if isinstance(client, str) else int(client)
    raise SettingError(f"only string and integer client ids can be saved, not {client!r}")


def _check_plan(plan: Plan, n: int, rule: Rule) -> None:
    """The kernels trust their arguments, and a user's rule can plan anything."""
    if isinstance(plan, Weighted):
        sound = plan.coefficients.shape == (n,) and np.isfinite(plan.coefficients.sum() + plan.anchor)
        sound = sound and (Evidence.PREVIOUS_AGGREGATE in rule.needs or not plan.anchor)
        if sound and not (plan.coefficients.any() or plan.anchor or isinstance(rule, Chain)):
            raise SettingError(f"the rule {rule.name!r} made a plan with a total weight of zero")
    else:
        mixing = plan.mixing
        sound = mixing is None or (mixing.shape[1:] == (n,) and np.isfinite(mixing).all())
        count = n if mixing is None else len(mixing)
        sound = sound and 0 < plan.keep <= count and (plan.nearest or (count - plan.keep) % 2 == 0)
    if not sound:
        raise SettingError(
            f"the rule {rule.name!r} made a plan that does not fit {n} updates, or is not finite"
        )
