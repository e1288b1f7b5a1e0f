"""A holder's eight steps. It takes weights from no one, and releases one sum a round."""

import secrets
from collections.abc import Callable, Mapping

import numpy as np
from pydantic import BaseModel, ConfigDict

from simeon.aggregation.rules.base import Weighted
from simeon.arrays.kernels.threads import quiet_blas
from simeon.errors import ModelError, RefusalError
from simeon.limits import MAX_VALUES
from simeon.privacy.committee import bounds, field
from simeon.privacy.committee.council import Council, unanimous, words
from simeon.privacy.committee.field import Directions
from simeon.privacy.committee.verdict import UNIT, Verdict
from simeon.privacy.identity import Identity, Stream, derive
from simeon.privacy.protocol import Session, asked_count, forget, keep_view
from simeon.storage import nest, unnest
from simeon.transport.messages import Message, Store
from simeon.transport.payloads import bytes_to_array, in_order, json_to_array, stored_json, unbundle
from simeon.types import Array, NamedArrays

STEPS = "begin", "uploads", "proofs", "multiply", "bounds", "weigh", "sign", "release"
_SUM_WIDTH = 8192  # columns at a time


def holder_party(session: Session, identity: Identity) -> Callable[[Store, Message], list[Message]]:
    def step(store: Store, message: Message) -> NamedArrays:
        answer: NamedArrays = getattr(_Step(session, identity, store), message.kind)(message)
        return answer

    party = in_order(dict.fromkeys(STEPS, step))

    def resuming(store: Store, message: Message) -> list[Message]:
        """A coordinator that lost a released sum gets the same bytes again, and no other."""
        if message.kind == STEPS[0] and stored_json(store, "released") == session.terms(message)[1].hex():
            return [message.reply(message.kind, {}, unnest("release", store))]
        return party(store, message)

    return resuming


class _Notes(BaseModel):
    """What a holder has settled so far in a round."""

    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")
    cohort: list[str] = []
    sites: list[str] = []
    """Those that are still in the round."""
    faults: dict[str, str] = {}
    context: bytes = b""
    transcript: bytes = b""
    directions: bytes = b""
    """The seed of the range check."""
    dimension: int = 0
    zeros: int = 0
    """How many shares of zero each holder dealt."""
    scale: float = 0
    checked: bool = True
    weights: list[float] = []
    reasons: dict[str, str] = {}
    note: str | None = None
    """These three are for the holder's own record."""


class _Step:
    def __init__(self, session: Session, identity: Identity, store: Store) -> None:
        self._session, self._identity, self._store = session, identity, store
        self._now = (
            _Notes.model_validate_json(store["round/now"].tobytes()) if "round/now" in store else _Notes()
        )
        self._council = Council(session, len(self._now.cohort), self._now.transcript)
        self._sharing = self._council.sharing

    @property
    def _state(self) -> Verdict:
        return (
            Verdict.load(self._store["state"].tobytes())
            if "state" in self._store
            else Verdict.first(self._session)
        )

    def _say(
        self, step: str, public: NamedArrays | None = None, sealed: bytes | Mapping[str, bytes] = b""
    ) -> NamedArrays:
        self._now.transcript = self._council.transcript
        self._store["round/now"] = bytes_to_array(self._now.model_dump_json().encode())
        each = dict.fromkeys(self._sharing.names, sealed) if isinstance(sealed, bytes) else sealed
        return self._council.say(self._identity, step, public or {}, each)

    def _hear(self, step: str, message: Message) -> tuple[dict[str, NamedArrays], dict[str, bytes]]:
        return self._council.hear(self._identity, step, message.tensors)

    def _leave_out(self, reasons: Mapping[str, str]) -> list[str]:
        """The sites that are left."""
        now, session = self._now, self._session
        now.faults = {site: why for site, why in reasons.items() if site in now.sites} | now.faults
        sites = [site for site in now.sites if site not in reasons]
        if len(sites) < (least := max(session.privacy.quorum(len(now.cohort)), session.rule.quorum)):
            faults = "".join(f"; {site!r:.40}: {why}" for site, why in list(now.faults.items())[:3])
            raise RefusalError(f"a sum needs {least} sites, and {len(sites)} are left{faults}")
        now.sites = sites
        return sites

    def _accept(self, message: Message, kind: str, length: int, detail: object) -> NamedArrays:
        """Check and keep what each site dealt.

        The coin is tossed only now, when that can no longer change.
        """
        now, store = self._now, self._store
        dealt = unbundle(unnest("sites", message.tensors), now.cohort)
        digests = np.zeros((len(now.cohort), 32), np.uint8)
        for place, site in enumerate(now.cohort):
            if site in now.sites:
                try:
                    if site not in dealt:
                        raise ModelError(f"its {kind} did not reach the holders")
                    context = now.context, kind, detail
                    content, seeds = self._sharing.accept(dealt[site], length, site, self._identity, *context)
                except ModelError as error:
                    now.faults[site] = str(error)
                    continue
                digests[place] = bytes_to_array(content)
                store[f"round/{kind}/{place}"] = dealt[site]["vector"]
                store[f"round/{kind} seeds/{place}"] = seeds
        return {"digests": digests, "coin": bytes_to_array(secrets.token_bytes(32))}

    def _agree(self, step: str, message: Message) -> dict[str, bytes]:
        said, sealed = self._hear(step, message)
        disputed = (
            site for site, agreed in zip(self._now.cohort, unanimous(said), strict=True) if not agreed
        )
        self._leave_out(
            dict.fromkeys(disputed, "its shares or seeds were not the same, and sound, at every holder")
        )
        return sealed

    def _dealt(self, kind: str) -> tuple[list[Array], list[Array]]:
        places = list(map(self._now.cohort.index, self._now.sites))
        vectors = [self._store[f"round/{kind}/{place}"] for place in places]
        return vectors, [self._store[f"round/{kind} seeds/{place}"] for place in places]

    def _open(self, step: str, message: Message, count: int) -> Array:
        _, sealed = self._hear(step, message)
        self._now.checked &= len(sealed) > 2 * self._sharing.degree + 1
        return self._sharing.open(
            {name: words(own, count) for name, own in sealed.items()}, 2 * self._sharing.degree
        )

    def begin(self, message: Message) -> NamedArrays:
        """Show the others this holder's state, in case one has missed a round."""
        cohort, context = self._session.terms(message)
        self._session.begin(self._store, message)
        self._now = _Notes(cohort=cohort, sites=cohort, context=context)
        self._council.transcript, state = context, self._state
        return self._say(
            "begin", {"state": np.array([state.head["serial"], state.head["clip"]], float)}, state.dump()
        )

    def uploads(self, message: Message) -> NamedArrays:
        _, states = self._hear("begin", message)
        state = max(map(Verdict.load, states.values()), key=lambda state: state.head["serial"])
        self._store["state"] = bytes_to_array(state.dump())
        self._now.dimension = dimension = asked_count(message, "dimension", MAX_VALUES)
        return self._say("uploads", self._accept(message, "update", dimension, state.head["clip"]))

    def proofs(self, message: Message) -> NamedArrays:
        """Also deal fresh shares of zero, so that an opened product shows nothing but its value."""
        self._agree("uploads", message)
        self._now.directions, n = self._council.transcript, len(self._now.sites)
        votes = self._accept(message, "proof", bounds.PROOF_LENGTH, self._council.transcript)
        self._now.zeros = count = n + n * (n + 1) // 2
        return self._say(
            "proofs", votes, {name: own.tobytes() for name, own in self._sharing.zeros(count).items()}
        )

    def multiply(self, message: Message) -> NamedArrays:
        """The one pass for the Gram matrix and the projections.

        At first only the checks and the norms are opened.
        """
        dealt, name, now = self._agree("proofs", message), self._identity.name, self._now
        zeros = field.combination([1] * len(dealt), [words(own, now.zeros) for own in dealt.values()])
        n = len(now.sites)
        directions = Directions(now.directions)
        products = field.Products(n)
        with quiet_blas():
            for block in self._sharing.blocks(name, *self._dealt("update")):
                products.add(block)
                products.project(directions)
        gram, projections = products.result()
        (bits,) = self._sharing.blocks(name, *self._dealt("proof"), bounds.PROOF_LENGTH)
        checks = field.add(bounds.check(bits, projections, self._council.transcript), zeros[:n])
        upper = np.triu_indices(n)
        gram[upper] = field.add(gram[upper], zeros[n : n + len(upper[0])])
        self._store["round/gram"] = np.triu(gram)
        return self._say("multiply", sealed=np.append(checks, gram.diagonal()).tobytes())

    def bounds(self, message: Message) -> NamedArrays:
        before = self._now.sites
        checks, squares = self._open("multiply", message, 2 * len(before)).reshape(2, -1)
        faults = {
            site: "its update is out of range, and wraps round the field"
            if check
            else "its update is longer than the clip norm"
            for site, check, square in zip(before, checks, squares.tolist(), strict=True)
            if check or square > bounds.NORM**2
        }
        kept_rows = np.isin(before, self._leave_out(faults))
        gram = self._store["round/gram"][np.ix_(kept_rows, kept_rows)]
        return self._say("bounds", sealed=gram[np.triu_indices(len(gram))].tobytes())

    def weigh(self, message: Message) -> NamedArrays:
        """Open the Gram matrix, run the rule, and propose its verdict."""
        now, state = self._now, self._state
        upper, gram = np.triu_indices(n := len(now.sites)), np.zeros((n, n))
        gram[upper] = gram.T[upper] = field.centred(self._open("bounds", message, len(upper[0])))
        now.scale = bounds.scale_of(state.head["clip"], now.dimension)
        comparable = self._session.privacy.comparable(len(now.cohort))
        verdict, spread = state.following(
            self._session, message.round, now.sites, gram / now.scale**2, now.dimension, comparable
        )
        assert isinstance(spread.plan, Weighted)
        assert spread.weights is not None
        now.reasons = {str(site): why for site, why in spread.plan.reasons.items()}
        now.weights = spread.weights.tolist()
        now.note = spread.note
        return self._say("weigh", sealed=verdict.dump())

    def sign(self, message: Message) -> NamedArrays:
        """Adopt the first holder's bytes, if they agree with this one's own verdict."""
        _, verdicts = self._hear("weigh", message)
        leading = next(iter(verdicts.values()))
        if not Verdict.load(verdicts[self._identity.name]).agrees(Verdict.load(leading)):
            raise RefusalError("the leading holder's weights are not the rule's")
        self._store["round/verdict"] = bytes_to_array(leading)
        # The transcript that this signs by now fixes the run, the round, the sites and the verdict.
        return self._say("sign")

    def release(self, message: Message) -> NamedArrays:
        """With a quorum's signatures on that verdict: this holder's share of the weighted sum."""
        self._hear("sign", message)
        now, store = self._now, self._store
        verdict = Verdict.load(store["round/verdict"].tobytes())
        outcome = {"scale": now.scale * UNIT, "checked": now.checked, "faults": now.faults}
        release = self._identity.signed(
            {"sum": self._sum(verdict.weights), "outcome": json_to_array(outcome)},
            now.context,
            "release",
        )
        weights = dict(zip(now.sites, now.weights, strict=True))
        keep_view(store, message.round, weights, now.reasons, now.faults, now.note)
        store.update(
            nest("release", release), state=store["round/verdict"], released=json_to_array(now.context.hex())
        )
        forget(store)
        return release

    def _sum(self, weights: Array) -> Array:
        """With shared dither.

        Without it, a value that one site alone had touched would be a multiple of its weight.
        """
        name, (vectors, seeds) = self._identity.name, self._dealt("update")
        factors, width = [*weights.tolist(), *self._sharing.factors(name)], int(abs(weights).max())
        streams = [Stream(derive(own.tobytes(), "dither")) for own in np.stack(seeds, 1)]
        out, start = np.empty(len(vectors[0]), np.uint64), 0
        for block in self._sharing.blocks(name, vectors, seeds, _SUM_WIDTH):
            size = block.shape[1]
            draws = [stream.fill(np.empty(size, "<u4")).astype(np.int64) for stream in streams]
            dither = [field.elements((draw * width >> 32) - width // 2) for draw in draws]
            out[start : (start := start + size)] = field.combination(factors, [*block, *dither])
        return out
