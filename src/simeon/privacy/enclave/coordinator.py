"""The coordinator's side: relay the nonces, the evidence and the sealed updates."""

from collections.abc import Iterable, Mapping

import numpy as np
from pydantic import TypeAdapter, ValidationError

from simeon.limits import MAX_HEADER_BYTES
from simeon.privacy.enclave.attestation import ATTESTATION, NONCE_BYTES
from simeon.privacy.enclave.payload import Payload
from simeon.privacy.identity import SIGNATURE
from simeon.privacy.protocol import TRAIN, Session
from simeon.privacy.settings import ENCLAVE
from simeon.privacy.steps import propose_terms, with_model
from simeon.transport.channel import Channel, Request
from simeon.transport.payloads import Shapes, bundle, expect
from simeon.types import Array, NamedArrays

_FAULTS = TypeAdapter(dict[str, str])


class EnclaveRound:
    """One round at the coordinator."""

    def __init__(
        self, session: Session, channel: Channel, cohort: list[str], model: NamedArrays, dimension: int
    ) -> None:
        self._privacy = session.privacy
        self._channel = channel
        self._cohort = cohort
        self._model = model
        self._dimension = dimension

    def run(self) -> tuple[Array, dict[str, str]]:
        """Return the aggregate update, and why the enclave left out any sites.

        Raises a QuorumError if too few sites take part, or the enclave releases nothing.
        """
        terms = propose_terms(self._cohort, self._model)
        replies = self._ask_sites("nonce", self._cohort, (terms, {}), {"nonce": (np.uint8, NONCE_BYTES)})
        nonces = {"nonces": self._stack_nonces(replies)}
        attestation = self._ask_enclave("attest", (terms, nonces), ATTESTATION)

        payload = Payload(self._dimension, self._privacy.bits, self._channel.round)
        request: Request = ({}, with_model(self._model, {**attestation, **nonces}))
        uploads = self._ask_sites(TRAIN, replies, request, {**payload.shapes, **SIGNATURE})

        request = ({"dimension": self._dimension}, bundle(uploads, self._cohort))
        shapes = {"update": (np.float32, self._dimension), "faults": (np.uint8, range(MAX_HEADER_BYTES))}
        release = self._ask_enclave("aggregate", request, shapes)
        try:
            faults = _FAULTS.validate_json(release["faults"].tobytes())
        except ValidationError:
            raise self._channel.abandoned("the enclave's release is malformed") from None
        return release["update"], faults

    def _stack_nonces(self, replies: Mapping[str, NamedArrays]) -> Array:
        """Return a row for each site of the cohort: its nonce, or zeros if it sent none."""
        nonces = np.zeros((len(self._cohort), NONCE_BYTES), np.uint8)
        for index, site in enumerate(self._cohort):
            if site in replies:
                nonces[index] = replies[site]["nonce"]
        return nonces

    def _ask_sites(
        self, kind: str, sites: Iterable[str], request: Request, shapes: Shapes
    ) -> dict[str, NamedArrays]:
        replies = self._ask(kind, sites, request, shapes)
        self._channel.require(self._privacy.quorum(len(self._cohort)), replies, "sites")
        return replies

    def _ask_enclave(self, kind: str, request: Request, shapes: Shapes) -> NamedArrays:
        replies = self._ask(kind, [ENCLAVE], request, shapes)
        self._channel.require(1, replies, "enclave")
        return replies[ENCLAVE]

    def _ask(
        self, kind: str, parties: Iterable[str], request: Request, shapes: Shapes
    ) -> dict[str, NamedArrays]:
        requests = dict.fromkeys(parties, request)
        return self._channel.ask(kind, requests, lambda reply: expect(reply.tensors, shapes))
