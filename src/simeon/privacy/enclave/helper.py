"""The enclave's two steps: attest a fresh key, and then open the updates and release their aggregate."""

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from simeon.arrays.screening import Unusable
from simeon.errors import InvalidMessage, ModelError, RefusalError
from simeon.limits import MAX_VALUES
from simeon.privacy.enclave.aggregation import aggregate_hidden
from simeon.privacy.enclave.attestation import evidence_to_tensors, nonce_shapes, report_data
from simeon.privacy.enclave.payload import Payload
from simeon.privacy.enclave.platform import Platform
from simeon.privacy.identity import unseal
from simeon.privacy.protocol import Session, forget_round
from simeon.privacy.steps import in_order, load_terms, read_count, save_terms
from simeon.transport.messages import Message, Store
from simeon.transport.payloads import bytes_to_array, expect, json_to_array, unbundle
from simeon.types import Array, NamedArrays

_MOST_VALUES_PER_BYTE = 4  # of a box, at two bits a value


class EnclaveHelper:
    """The helper's side of the enclave mode. `party` takes its steps in order."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._platform = session.platform or Platform()
        # The one thing that no store holds: a host that restores an old disk must not get a second release.
        self._key_by_context: dict[bytes, X25519PrivateKey] = {}
        self.party = in_order({"attest": self._attest, "aggregate": self._aggregate})

    def _attest(self, store: Store, message: Message) -> NamedArrays:
        """Make this round's key, and send its public half with evidence that is bound to it."""
        cohort, context = self._session.terms(message)
        expect(message.tensors, nonce_shapes(len(cohort)))
        self._session.begin(store, message)
        private_key = X25519PrivateKey.generate()
        self._key_by_context = {context: private_key}
        save_terms(store, cohort, context)
        public_key = bytes_to_array(private_key.public_key().public_bytes_raw())
        evidence = self._platform.attest(report_data(public_key, message.tensors["nonces"], context))
        return evidence_to_tensors(evidence) | {"key": public_key}

    def _aggregate(self, store: Store, message: Message) -> NamedArrays:
        """Open the sites' boxes with the key, which is used up, and send the aggregate."""
        cohort, context = load_terms(store)
        private_key = self._key_by_context.pop(context, None)
        if private_key is None:
            raise RefusalError("the enclave no longer has this round's key")
        largest_box = max((array.size for array in message.tensors.values()), default=0)
        dimension = read_count(message, "dimension", min(_MOST_VALUES_PER_BYTE * largest_box, MAX_VALUES))
        payload = Payload(dimension, self._session.privacy.bits, message.round)
        updates: dict[str, Array | Unusable] = {}
        for site, upload in unbundle(message.tensors, cohort).items():
            try:
                self._session.keys[site].verify(upload, payload.shapes, context, "sealed")
                updates[site] = payload.read(unseal(upload["box"], private_key, context, site))
            except (InvalidMessage, ModelError) as error:
                updates[site] = Unusable(str(error))
        result = aggregate_hidden(self._session, store, updates, len(cohort), message.round)
        forget_round(store)
        return {"update": result.value, "faults": json_to_array(result.rejected)}
