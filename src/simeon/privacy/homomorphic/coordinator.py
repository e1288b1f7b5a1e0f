"""The coordinator's side: fetch the key, add the sites' ciphertexts, and have their sum decrypted."""

import numpy as np

from simeon.privacy.homomorphic.ciphertexts import (
    PUBLIC_KEY,
    SLOTS,
    Ciphertext,
    add,
    ciphertext_count,
    dump_ciphertexts,
    load_ciphertexts,
    load_key,
)
from simeon.privacy.protocol import TRAIN, Session
from simeon.privacy.settings import KEY_HOLDER
from simeon.privacy.steps import propose_terms, with_model
from simeon.privacy.summation import TAIL, DecodedSum, Summation
from simeon.transport.channel import Channel, Request
from simeon.transport.messages import Message
from simeon.transport.payloads import expect
from simeon.types import Array, NamedArrays


class HomomorphicRound:
    """One round at the coordinator."""

    def __init__(
        self,
        session: Session,
        channel: Channel,
        cohort: list[str],
        model: NamedArrays,
        dimension: int,
        clip: float,
    ) -> None:
        self._session = session
        self._channel = channel
        self._cohort = cohort
        self._model = model
        self._dimension = dimension
        self._clip = clip
        self._terms = propose_terms(cohort, model) | {"clip": clip}
        self._context = session.context(channel.round, self._terms, clip)
        self._count = ciphertext_count(dimension)
        self._quorum = session.privacy.quorum(len(cohort))

    def run(self) -> DecodedSum:
        """Take the parties through their steps. Raises a QuorumError if the sum cannot be decrypted."""
        signed_key = self._ask_for_key()
        total, receipts = self._add_uploads(signed_key)
        words = self._ask_to_decrypt(total, receipts)
        summation = Summation(
            self._session, self._dimension, len(self._cohort), self._clip, self._channel.round
        )
        return summation.decode(words[: self._dimension + TAIL], list(receipts))

    def _ask_for_key(self) -> NamedArrays:
        """Return this round's public key, with the key holder's signature."""

        def read(reply: Message) -> NamedArrays:
            self._session.keys[KEY_HOLDER].verify(reply.tensors, PUBLIC_KEY, self._context, "key")
            return reply.tensors

        replies = self._channel.ask("key", {KEY_HOLDER: (self._terms, {})}, read)
        self._channel.require(1, replies, "key holder")
        return replies[KEY_HOLDER]

    def _add_uploads(self, signed_key: NamedArrays) -> tuple[list[Ciphertext], dict[str, Array]]:
        """Ask the sites to train. Return the encrypted sum, and the receipt of each site that is in it."""
        keys = load_key(signed_key["key"])
        total: list[Ciphertext] = []

        def add_upload(reply: Message) -> Array:
            nonlocal total
            tensors = dict(reply.tensors)
            receipt = tensors.pop("signature", np.zeros(0))
            self._session.keys[reply.sender].verify_receipt(receipt, self._context, "encrypted", self._count)
            upload = load_ciphertexts(keys, tensors, self._count)
            total = add(total, upload) if total else upload
            return receipt

        request = (self._terms, with_model(self._model, signed_key))
        receipts = self._channel.ask(TRAIN, dict.fromkeys(self._cohort, request), add_upload)
        self._channel.require(self._quorum, receipts, "sites")
        return total, receipts

    def _ask_to_decrypt(self, total: list[Ciphertext], receipts: dict[str, Array]) -> Array:
        """Show the key holder a quorum's receipts, and return the words of the sum."""
        signers = list(receipts)[: self._quorum]
        proof = {
            "sites": np.array([self._cohort.index(name) for name in signers], np.int32),
            "signature": np.array([receipts[name] for name in signers]),
        }
        request: Request = ({"count": self._count}, {**dump_ciphertexts(total), **proof})
        shapes = {"sum": (np.uint32, self._count * SLOTS)}
        replies = self._channel.ask(
            "decrypt", {KEY_HOLDER: request}, lambda reply: expect(reply.tensors, shapes)
        )
        self._channel.require(1, replies, "key holder")
        return replies[KEY_HOLDER]["sum"]
