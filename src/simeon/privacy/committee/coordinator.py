"""The coordinator's side: relay messages, and open the weighted sum from the holders' shares of it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, PositiveFloat, ValidationError

from simeon.arrays.layout import Layout
from simeon.errors import InvalidMessage
from simeon.limits import MAX_HEADER_BYTES
from simeon.privacy.committee import bounds, field
from simeon.privacy.committee.sharing import Sharing
from simeon.privacy.committee.state import UNIT
from simeon.privacy.committee.transcript import Broadcasts, Transcript, accepted_by_all
from simeon.privacy.identity import SIGNATURE
from simeon.privacy.protocol import TRAIN, Session
from simeon.privacy.steps import propose_terms, with_model
from simeon.storage import nest
from simeon.transport.channel import Channel, Request
from simeon.transport.messages import Message
from simeon.transport.payloads import bundle, bytes_to_array, expect
from simeon.types import Array, NamedArrays

_UNCHECKED = "unchecked: with no share to spare, not even a holder's accidental fault would have shown"
_LONGEST_REASON = 400  # characters


class _Outcome(BaseModel):
    """What a holder tells the coordinator with its share of the sum."""

    scale: PositiveFloat
    checked: bool
    faults: dict[str, str]


class Release(NamedTuple):
    """What the coordinator learns from a round."""

    update: Array
    faults: dict[str, str]
    """The sites that the holders left out, and why."""
    note: str | None


class CommitteeRound:
    """One round at the coordinator, which only relays. It checks signatures to name a party that fails."""

    def __init__(
        self, session: Session, channel: Channel, cohort: list[str], model: NamedArrays, layout: Layout
    ) -> None:
        self._session = session
        self._channel = channel
        self._cohort = cohort
        self._model = model
        self._layout = layout
        self._terms = propose_terms(cohort, model)
        self._context = session.context(channel.round, self._terms)
        self._sharing = Sharing(session)
        self._transcript = Transcript(session, self._sharing, len(cohort), self._context)

    def run(self) -> Release:
        """Take the parties through their steps. Raises a QuorumError if the sum cannot be opened."""
        requests = dict.fromkeys(self._sharing.holders, (self._terms, dict[str, Array]()))
        replies = self._channel.ask("begin", requests, self._read_first_reply)
        # Holders that have finished this round before send their release again at once.
        releases = {name: tensors for name, tensors in replies.items() if "sum" in tensors}
        if not releases:
            self._record("begin", replies)
            releases = self._finish_round(replies)
        return self._open_sum(releases)

    def _finish_round(self, broadcasts: Broadcasts) -> dict[str, NamedArrays]:
        """Take every step after "begin", and return each holder's release."""
        dimension = self._layout.dimension
        terms = self._terms | {"clip": self._newest_clip(broadcasts)}
        uploads = self._ask_sites(TRAIN, self._cohort, (terms, with_model(self._model, {})), dimension)
        broadcasts = self._relay("uploads", broadcasts, uploads, {"dimension": dimension})

        accepted = accepted_by_all(broadcasts)
        provers = [site for index, site in enumerate(self._cohort) if accepted[index]]
        coin = {"coin": bytes_to_array(self._transcript.digest)}
        proofs = self._ask_sites("prove", provers, ({}, coin), bounds.PROOF_LENGTH)
        broadcasts = self._relay("proofs", broadcasts, proofs)

        for step in ("multiply", "bounds", "weigh", "sign"):
            broadcasts = self._relay(step, broadcasts)
        request: Request = ({}, nest("holders", bundle(broadcasts, self._sharing.holders)))
        return self._channel.ask("release", dict.fromkeys(broadcasts, request), self._read_release)

    def _newest_clip(self, broadcasts: Broadcasts) -> float:
        """Return the clip norm of the first of the newest states, which is the one that holders adopt."""
        states = [broadcast["state"].tolist() for broadcast in broadcasts.values()]
        _serial, clip = max(states, key=lambda state: state[0])
        if not 0 < clip < math.inf:
            raise self._channel.abandoned("the holders' clip norm is malformed")
        return float(clip)

    def _ask_sites(
        self, kind: str, sites: Sequence[str], request: Request, length: int
    ) -> dict[str, NamedArrays]:
        """Ask the sites to deal a vector of that length, and return what a quorum or more dealt."""
        shapes = {**self._sharing.shapes(length), **SIGNATURE}
        dealings = self._channel.ask(
            kind, dict.fromkeys(sites, request), lambda reply: expect(reply.tensors, shapes)
        )
        self._channel.require(self._session.privacy.quorum(len(self._cohort)), dealings, "sites")
        return dealings

    def _relay(
        self,
        step: str,
        broadcasts: Broadcasts,
        dealings: Mapping[str, NamedArrays] | None = None,
        fields: Mapping[str, Any] | None = None,
    ) -> Broadcasts:
        """Give the holders their last broadcasts and what sites dealt, and return their next broadcasts."""
        tensors = nest("holders", bundle(broadcasts, self._sharing.holders))
        tensors |= nest("sites", bundle(dealings or {}, self._cohort))
        replies = self._channel.ask(
            step, dict.fromkeys(broadcasts, (fields or {}, tensors)), self._read_broadcast
        )
        self._record(step, replies)
        return replies

    def _record(self, step: str, broadcasts: Broadcasts) -> None:
        self._channel.require(self._sharing.quorum, broadcasts, "holders")
        self._transcript.record(step, broadcasts)

    def _read_first_reply(self, reply: Message) -> NamedArrays:
        return self._read_release(reply) if "sum" in reply.tensors else self._read_broadcast(reply)

    def _read_broadcast(self, reply: Message) -> NamedArrays:
        self._transcript.verify(reply.sender, reply.kind, reply.tensors)
        return reply.tensors

    def _read_release(self, reply: Message) -> NamedArrays:
        shapes = {"sum": (np.uint64, self._layout.dimension), "outcome": (np.uint8, range(MAX_HEADER_BYTES))}
        self._session.keys[reply.sender].verify(reply.tensors, shapes, self._context, "release")
        return reply.tensors

    def _open_sum(self, releases: Mapping[str, NamedArrays]) -> Release:
        """Combine the holders' shares of the sum, and what they say of the round."""
        degree = self._sharing.degree
        self._channel.require(degree + 1, releases, "holders")
        try:
            total = self._sharing.open({name: release["sum"] for name, release in releases.items()}, degree)
            outcomes = [
                _Outcome.model_validate_json(release["outcome"].tobytes()) for release in releases.values()
            ]
        except (InvalidMessage, ValidationError) as error:
            raise self._channel.abandoned(f"the round is aborted: {error!s:.200}") from None
        faults = {}
        for outcome in outcomes:
            for site, reason in outcome.faults.items():
                if site in self._cohort:
                    faults[site] = reason[:_LONGEST_REASON]
        checked = outcomes[0].checked and self._sharing.has_spare(len(releases))
        integers = field.to_signed(total)
        self._zero_bare_dither(integers)
        return Release(integers / outcomes[0].scale, faults, None if checked else _UNCHECKED)

    def _zero_bare_dither(self, total: Array) -> None:
        """Zero each tensor that holds no more than the holders' dither, so that a frozen one is unchanged."""
        most_dither = self._sharing.seed_count * UNIT / 2
        for tensor in self._layout.split(total):
            if max(tensor.max(initial=0), -tensor.min(initial=0)) <= most_dither:
                tensor[...] = 0
