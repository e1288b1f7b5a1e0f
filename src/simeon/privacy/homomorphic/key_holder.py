"""The key holder's two steps: publish a fresh key, and decrypt one sum with it."""

import numpy as np

from simeon.errors import RefusalError
from simeon.limits import MAX_VALUES
from simeon.privacy.homomorphic.ciphertexts import (
    ciphertext_count,
    decrypt,
    dump_key,
    load_ciphertexts,
    load_key,
    new_keys,
)
from simeon.privacy.identity import SIGNATURE_BYTES, Identity
from simeon.privacy.protocol import Session, forget_round
from simeon.privacy.steps import in_order, load_terms, read_clip, read_count, save_terms
from simeon.transport.messages import Message, Store
from simeon.transport.payloads import expect
from simeon.types import NamedArrays


class KeyHolder:
    """The helper's side of the homomorphic mode. `party` takes its steps in order."""

    def __init__(self, session: Session, identity: Identity) -> None:
        self._session = session
        self._identity = identity
        self.party = in_order({"key": self._publish_key, "decrypt": self._decrypt})

    def _publish_key(self, store: Store, message: Message) -> NamedArrays:
        """Make this round's keys, keep the secret one, and sign the public one."""
        cohort, context = self._session.terms(message, read_clip(message))
        self._session.begin(store, message)
        keys = new_keys()
        store["round/key"] = dump_key(keys, secret=True)
        save_terms(store, cohort, context)
        return self._identity.sign({"key": dump_key(keys, secret=False)}, context, "key")

    def _decrypt(self, store: Store, message: Message) -> NamedArrays:
        """Decrypt once, and only if the receipts show that enough sites took part.

        That the ciphertexts are their sum, the key holder must take on trust.
        """
        cohort, context = load_terms(store)
        tensors = dict(message.tensors)
        receipts = {name: tensors.pop(name, np.zeros(0)) for name in ("sites", "signature")}
        quorum = self._session.privacy.quorum(len(cohort))
        expect(receipts, {"sites": (np.int32, quorum), "signature": (np.uint8, quorum, SIGNATURE_BYTES)})
        signers = receipts["sites"].tolist()
        if len(set(signers) & set(range(len(cohort)))) < quorum:
            raise RefusalError(f"a sum needs {quorum} sites")
        count = read_count(message, "count", ciphertext_count(MAX_VALUES))
        for signer, signature in zip(signers, receipts["signature"], strict=True):
            self._session.keys[cohort[signer]].verify_receipt(signature, context, "encrypted", count)
        ciphertexts = load_ciphertexts(load_key(store["round/key"]), tensors, count)
        forget_round(store)
        return {"sum": decrypt(ciphertexts)}
