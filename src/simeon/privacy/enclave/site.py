"""A site's two steps: send a nonce, and then seal its update to the key that the evidence vouches for."""

import secrets

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

from simeon.privacy.enclave.attestation import (
    ATTESTATION,
    NONCE_BYTES,
    evidence_from_tensors,
    nonce_shapes,
    report_data,
)
from simeon.privacy.enclave.payload import Payload
from simeon.privacy.enclave.platform import Platform
from simeon.privacy.enclave.snp import AttestationError
from simeon.privacy.identity import Identity, seal
from simeon.privacy.protocol import TRAIN, Session, Train
from simeon.privacy.rounding import usable
from simeon.privacy.steps import in_order, load_terms, save_terms, split_agreed_model, train_and_blur
from simeon.transport.messages import Message, Store
from simeon.transport.payloads import bytes_to_array, expect
from simeon.types import NamedArrays


class EnclaveSite:
    """A site's side of the enclave mode. `party` takes its steps in order."""

    def __init__(self, session: Session, identity: Identity, train: Train) -> None:
        self._session = session
        self._platform = session.platform or Platform()
        self._identity = identity
        self._train = train
        self.party = in_order({"nonce": self._send_nonce, TRAIN: self._upload})

    def _send_nonce(self, store: Store, message: Message) -> NamedArrays:
        """Enter the round, and send a random value that the evidence must include to be fresh."""
        cohort, context = self._session.terms(message)
        self._session.begin(store, message)
        save_terms(store, cohort, context)
        store["round/nonce"] = bytes_to_array(secrets.token_bytes(NONCE_BYTES))
        return {"nonce": store["round/nonce"]}

    def _upload(self, store: Store, message: Message) -> NamedArrays | None:
        """Check the evidence, train, and send the sealed update."""
        name = self._identity.name
        cohort, context = load_terms(store)
        request, attestation = split_agreed_model(store, message)
        expect(attestation, {**ATTESTATION, **nonce_shapes(len(cohort))})
        nonces = attestation["nonces"]
        if (nonces[cohort.index(name)] != store["round/nonce"]).any():
            raise AttestationError("the evidence is not fresh: it lacks this site's nonce")
        evidence = evidence_from_tensors(attestation)
        self._platform.verify(evidence, report_data(attestation["key"], nonces, context))

        contribution = train_and_blur(self._train, store, request)
        if contribution is None:
            return None
        payload = Payload(len(contribution.update), self._session.privacy.bits, message.round)
        enclave_key = X25519PublicKey.from_public_bytes(attestation["key"].tobytes())
        box = seal(payload.write(usable(contribution.update)), enclave_key, context, name)
        return self._identity.sign({"box": box}, context, "sealed")  # sealing does not say who sealed
