"""The `homomorphic` mode: the coordinator adds ciphertexts, and a key holder decrypts only their sum.

The scheme is BFV, which is exact, so a decryption shows nothing of the key. Keys are fresh each round.
"""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import tenseal

from simeon.aggregation.aggregator import Aggregator, Result
from simeon.arrays.layout import Layout
from simeon.errors import ModelError, RefusalError
from simeon.limits import MAX_VALUES
from simeon.privacy.identity import Identity
from simeon.privacy.protocol import (
    TRAIN,
    AggregationProtocol,
    Train,
    agreed_model,
    asked_count,
    forget,
    proposal,
    result_of_update,
    trained_for_a_sum,
    with_model,
)
from simeon.privacy.settings import KEY_HOLDER
from simeon.privacy.summation import TAIL, Summation, asked_clip, first_clip
from simeon.transport.channel import Channel
from simeon.transport.messages import Message, Party, Store
from simeon.transport.payloads import bytes_to_array, expect, in_order, json_to_array, stored_json
from simeon.types import Array, NamedArrays

_SLOTS = 4096
_MODULI = [60, 49]  # 109 bits, the most that SEAL allows at this size for 128-bit security
_PLAIN = 17_179_754_497  # a prime of 34 bits that allows slots; any sum of 32 bits fits
_MOST_BYTES = 1 << 17  # of one ciphertext, which has about half as many
_KEY = {"key": (np.uint8, range(1 << 19))}


def _new_keys() -> Any:
    return tenseal.context(tenseal.SCHEME_TYPE.BFV, _SLOTS, _PLAIN, _MODULI, n_threads=1)


def _dumped(keys: Any, secret: bool) -> Array:
    return bytes_to_array(keys.serialize(not secret, secret, False, False))


def _loaded(content: Array) -> Any:
    return tenseal.context_from(content.tobytes(), n_threads=1)


def _packed(ciphertexts: Sequence[Any]) -> NamedArrays:
    parts = [ciphertext.serialize() for ciphertext in ciphertexts]
    return {
        "ciphertexts": bytes_to_array(b"".join(parts)),
        "lengths": np.array(list(map(len, parts)), np.uint32),
    }


def _encrypted(keys: Any, words: Array) -> NamedArrays:
    numbers = np.pad(words.view(np.int32), (0, -len(words) % _SLOTS)).reshape(-1, _SLOTS)
    return _packed([tenseal.bfv_vector(keys, row.tolist()) for row in numbers])


def checked(keys: Any, tensors: NamedArrays, count: int) -> list[Any]:
    """So many fresh ciphertexts under those keys' parameters. SEAL checks each coefficient as it loads."""
    expect(tensors, {"ciphertexts": (np.uint8, range(count * _MOST_BYTES)), "lengths": (np.uint32, count)})
    lengths, level, found = tensors["lengths"], keys.seal_context().data.first_parms_id(), []
    if (
        lengths.sum(dtype=np.int64) != len(tensors["ciphertexts"])
        or not 0 < lengths.min() <= lengths.max() <= _MOST_BYTES
    ):
        raise ModelError("its ciphertexts do not match their lengths")
    for part in np.split(tensors["ciphertexts"], lengths.cumsum(dtype=np.int64)[:-1]):
        try:
            vector = tenseal.bfv_vector_from(keys, part.tobytes())
            (own,) = vector.ciphertext()
            shaped = (vector.size(), own.size(), own.parms_id(), own.scale) == (_SLOTS, 2, level, 1.0)
            sound = shaped and not own.is_ntt_form() and not own.is_transparent()
        except (ValueError, RuntimeError):
            sound = False
        if not sound:
            raise ModelError("it sent something that is not a sound ciphertext")
        found.append(vector)
    return found


def _count(dimension: int) -> int:
    return -(-(dimension + TAIL) // _SLOTS)


class Homomorphic(AggregationProtocol):
    helper_steps = ("key", "decrypt")

    def estimate(self, dimension: int) -> list[str]:
        """From the time that one ciphertext takes here."""
        keys, start = _new_keys(), time.process_time()
        size = _encrypted(keys, np.zeros(8 * _SLOTS, np.uint32))["ciphertexts"].nbytes / 8 * _count(dimension)
        seconds = (time.process_time() - start) / 8 * _count(dimension)
        return [
            f"Each round, a site will encrypt for about {seconds:.2g} s and upload {size / 1e6:,.1f} MB; "
            f"the coordinator will receive {size * self.session.cohort / 1e6:,.1f} MB."
        ]

    def site(self, identity: Identity | None, train: Train) -> Party:
        session = self.session
        assert identity is not None

        def upload(store: Store, message: Message) -> NamedArrays | None:
            cohort, context = session.terms(message, clip := asked_clip(message.fields))
            session.begin(store, message)
            trained, key = agreed_model(store, message)
            session.keys[KEY_HOLDER].verified(key, _KEY, context, "key")
            done = trained_for_a_sum(train, store, trained)
            if done is None:
                return None
            summation = Summation(session, len(done.update), len(cohort), clip, message.round)
            words = summation.encode(done, identity.name)
            # It names the size, or one request could hold every site's ciphertexts side by side.
            receipt = identity.signed({}, context, "encrypted", _count(len(done.update)))
            return {**_encrypted(_loaded(key["key"]), words), **receipt}

        return in_order({TRAIN: upload})

    def helper(self, identity: Identity) -> Party:
        session = self.session

        def key(store: Store, message: Message) -> NamedArrays:
            cohort, context = session.terms(message, asked_clip(message.fields))
            session.begin(store, message)
            keys = _new_keys()
            store["round/key"] = _dumped(keys, secret=True)
            store["round/terms"] = json_to_array([cohort, context.hex()])
            return identity.signed({"key": _dumped(keys, secret=False)}, context, "key")

        def decrypt(store: Store, message: Message) -> NamedArrays:
            """Once, and only if enough sites took part.

            That it is their sum, the key holder must take on trust.
            """
            (cohort, context), sent = stored_json(store, "round/terms"), dict(message.tensors)
            receipts = {name: sent.pop(name, np.zeros(0)) for name in ("sites", "signature")}
            quorum = session.privacy.quorum(len(cohort))
            expect(receipts, {"sites": (np.int32, quorum), "signature": (np.uint8, quorum, 64)})
            if len(set(sites := receipts["sites"].tolist()) & set(range(len(cohort)))) < quorum:
                raise RefusalError(f"a sum needs {quorum} sites")
            count = asked_count(message, "count", _count(MAX_VALUES))
            for site, signature in zip(sites, receipts["signature"], strict=True):
                session.keys[cohort[site]].verified(
                    {"signature": signature}, {}, bytes.fromhex(context), "encrypted", count
                )
            ciphertexts = checked(_loaded(store["round/key"]), sent, count)
            forget(store)
            return {
                "sum": np.concatenate(
                    [np.array(c.decrypt(), np.int64).astype(np.uint32) for c in ciphertexts]
                )
            }

        return in_order({"key": key, "decrypt": decrypt})

    def collect(
        self, post: Channel, cohort: Sequence[str], model: NamedArrays, aggregator: Aggregator, store: Store
    ) -> Result:
        session, clip = self.session, float(store.get("clip", first_clip(self.session)))
        terms, dimension = proposal(cohort, model) | {"clip": clip}, Layout.of(model).dimension
        context, count, total = session.context(post.round, terms, clip), _count(dimension), list[Any]()

        def key(reply: Message) -> NamedArrays:
            session.keys[KEY_HOLDER].verified(reply.tensors, _KEY, context, "key")
            return reply.tensors

        def add(reply: Message) -> Array:
            sent = dict(reply.tensors)
            receipt = {"signature": sent.pop("signature", np.zeros(0))}
            session.keys[reply.sender].verified(receipt, {}, context, "encrypted", count)
            ciphertexts = checked(keys, sent, count)
            try:
                total[:] = [a + b for a, b in zip(total, ciphertexts, strict=True)] if total else ciphertexts
            except (ValueError, RuntimeError):
                raise ModelError("its ciphertexts cancel the others'") from None
            return receipt["signature"]

        post.require(1, public := post.ask("key", {KEY_HOLDER: (terms, {})}, key), "key holder")
        keys, quorum = _loaded(public[KEY_HOLDER]["key"]), session.privacy.quorum(len(cohort))
        receipts = post.ask(TRAIN, dict.fromkeys(cohort, (terms, with_model(model, public[KEY_HOLDER]))), add)
        post.require(quorum, receipts, "sites")
        signers = list(receipts)[:quorum]
        proof = {
            "sites": np.array(list(map(cohort.index, signers)), np.int32),
            "signature": np.array([receipts[s] for s in signers]),
        }
        request = ({"count": count}, {**_packed(total), **proof})
        shapes = {"sum": (np.uint32, count * _SLOTS)}
        opened = post.ask("decrypt", {KEY_HOLDER: request}, lambda reply: expect(reply.tensors, shapes))
        post.require(1, opened, "key holder")
        summation = Summation(session, dimension, len(cohort), clip, post.round)
        update, clip, note = summation.decode(opened[KEY_HOLDER]["sum"][: dimension + TAIL], list(receipts))
        store["clip"] = np.array(clip)
        return result_of_update(model, update, post.rejected, store, note)
