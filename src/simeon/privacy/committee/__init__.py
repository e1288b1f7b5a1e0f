"""The `committee` mode: holders run the rule on Shamir shares, and no one party sees an update.

docs/protocols.md has the steps, and the argument for them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, PositiveFloat, ValidationError

from simeon.aggregation.aggregator import Aggregator, Result
from simeon.arrays.layout import Layout
from simeon.errors import ModelError
from simeon.limits import MAX_HEADER_BYTES
from simeon.privacy.committee import bounds, field
from simeon.privacy.committee.council import Council, unanimous
from simeon.privacy.committee.holder import STEPS, holder_party
from simeon.privacy.committee.site import CommitteeSite
from simeon.privacy.committee.verdict import UNIT
from simeon.privacy.identity import SIGNATURE, Identity
from simeon.privacy.protocol import (
    TRAIN,
    AggregationProtocol,
    Session,
    Train,
    proposal,
    result_of_update,
    with_model,
)
from simeon.storage import nest
from simeon.transport.channel import Channel
from simeon.transport.messages import Message, Party, Store
from simeon.transport.payloads import bundle, bytes_to_array, expect
from simeon.types import Array, NamedArrays

_UNCHECKED = "unchecked: with no share to spare, not even a holder's accidental fault would have shown"


class _Outcome(BaseModel):
    scale: PositiveFloat
    checked: bool
    faults: dict[str, str]


class Committee(AggregationProtocol):
    site_steps = (TRAIN, "prove")
    helper_steps = STEPS

    def site(self, identity: Identity | None, train: Train) -> Party:
        assert identity is not None
        return CommitteeSite(self.session, identity, train).party

    def helper(self, identity: Identity) -> Party:
        return holder_party(self.session, identity)

    def collect(
        self, post: Channel, cohort: Sequence[str], model: NamedArrays, aggregator: Aggregator, store: Store
    ) -> Result:
        sitting = _Sitting(self.session, post, list(cohort), model)
        releases, sharing = sitting.run(), sitting.council.sharing
        post.require(sharing.degree + 1, releases, "holders")
        try:
            total = sharing.open({name: own["sum"] for name, own in releases.items()}, sharing.degree)
            outcomes = [_Outcome.model_validate_json(own["outcome"].tobytes()) for own in releases.values()]
        except (ModelError, ValidationError) as error:
            raise post.abandoned(f"the round is aborted: {error!s:.200}") from None
        faults = {
            site: why[:400] for outcome in outcomes for site, why in outcome.faults.items() if site in cohort
        }
        checked = outcomes[0].checked and len(releases) > 2 * sharing.degree + 1
        note = None if checked else _UNCHECKED
        update = _without_bare_dither(field.centred(total), model, sharing.seed_count) / outcomes[0].scale
        return result_of_update(model, update, faults | post.rejected, store, note)


def _without_bare_dither(total: Array, model: NamedArrays, draws: int) -> Array:
    """Zero each tensor that holds no more than the holders' dither, so that a frozen one stays as it is."""
    for part in Layout.of(model).split(total):
        if max(part.max(initial=0), -part.min(initial=0)) <= draws * UNIT / 2:
            part[...] = 0
    return total


class _Sitting:
    """The coordinator only passes messages on.

    It checks their signatures so as to name a party that fails.
    """

    def __init__(self, session: Session, post: Channel, cohort: list[str], model: NamedArrays) -> None:
        self._session, self._post, self._cohort, self._model = session, post, cohort, model
        self._terms, self._dimension = proposal(cohort, model), Layout.of(model).dimension
        self._context = session.context(post.round, self._terms)
        self.council = Council(session, len(cohort), self._context)

    def run(self) -> dict[str, NamedArrays]:
        """Each holder's release."""
        post, holders = self._post, self.council.sharing.names

        def begun(reply: Message) -> NamedArrays:
            return self._release(reply) if "sum" in reply.tensors else self._speech(reply)

        said = post.ask("begin", dict.fromkeys(holders, (self._terms, {})), begun)
        if released := {name: own for name, own in said.items() if "sum" in own}:
            return released
        states = (own["state"].tolist() for own in self._record("begin", said).values())
        _, clip = max(states, key=lambda state: state[0])  # the first of the newest, as the holders choose
        if not 0 < clip < math.inf:
            raise post.abandoned("the holders' clip norm is malformed")
        request = self._terms | {"clip": clip}, with_model(self._model, {})
        uploads = self._dealt(TRAIN, self._cohort, request, self._dimension)
        said = self._pass("uploads", said, uploads, {"dimension": self._dimension})
        agreed = [site for site, sound in zip(self._cohort, unanimous(said), strict=True) if sound]
        proofs = self._dealt(
            "prove", agreed, ({}, {"coin": bytes_to_array(self.council.transcript)}), bounds.PROOF_LENGTH
        )
        said = self._pass("proofs", said, proofs)
        for step in STEPS[3:-1]:
            said = self._pass(step, said)
        return post.ask(
            "release", dict.fromkeys(said, ({}, nest("holders", bundle(said, holders)))), self._release
        )

    def _dealt(self, kind: str, sites: Sequence[str], request: Any, length: int) -> dict[str, NamedArrays]:
        shapes = {**self.council.sharing.shapes(length), **SIGNATURE}
        dealt = self._post.ask(
            kind, dict.fromkeys(sites, request), lambda reply: expect(reply.tensors, shapes)
        )
        self._post.require(self._session.privacy.quorum(len(self._cohort)), dealt, "sites")
        return dealt

    def _pass(
        self,
        step: str,
        said: Mapping[str, NamedArrays],
        dealt: Mapping[str, NamedArrays] | None = None,
        fields: Any = None,
    ) -> dict[str, NamedArrays]:
        tensors = nest("holders", bundle(said, self.council.sharing.names))
        tensors |= nest("sites", bundle(dealt or {}, self._cohort))
        return self._record(
            step, self._post.ask(step, dict.fromkeys(said, (fields or {}, tensors)), self._speech)
        )

    def _record(self, step: str, said: dict[str, NamedArrays]) -> dict[str, NamedArrays]:
        self._post.require(self.council.sharing.quorum, said, "holders")
        self.council.record(step, said)
        return said

    def _speech(self, reply: Message) -> NamedArrays:
        self.council.verified(reply.sender, reply.kind, reply.tensors)
        return reply.tensors

    def _release(self, reply: Message) -> NamedArrays:
        shapes = {"sum": (np.uint64, self._dimension), "outcome": (np.uint8, range(MAX_HEADER_BYTES))}
        self._session.keys[reply.sender].verified(reply.tensors, shapes, self._context, "release")
        return reply.tensors
