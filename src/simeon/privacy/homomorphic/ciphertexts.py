"""BFV keys and ciphertexts, and the tensors that carry them. Only this module uses TenSEAL."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tenseal

from simeon.errors import InvalidMessage
from simeon.privacy.summation import TAIL
from simeon.transport.payloads import bytes_to_array, expect
from simeon.types import Array, NamedArrays

Keys: TypeAlias = Any
"""A TenSEAL context: the scheme's parameters, with a public key, a secret key or both."""
Ciphertext: TypeAlias = Any
"""A TenSEAL vector of `SLOTS` encrypted words."""

SLOTS = 4096
PUBLIC_KEY = {"key": (np.uint8, range(1 << 19))}
_MODULUS_BITS = [60, 49]  # 109 bits, the most that SEAL allows at this size for 128-bit security
_PLAIN_MODULUS = 17_179_754_497  # a prime of 34 bits that allows slots; any sum of 32 bits fits
_MOST_BYTES = 1 << 17  # of one ciphertext, which has about half as many
_FRESH_POLYNOMIALS = 2  # in a ciphertext that has not been multiplied


def ciphertext_count(dimension: int) -> int:
    """Return how many ciphertexts hold an update of that many values, with its tail."""
    return math.ceil((dimension + TAIL) / SLOTS)


def new_keys() -> Keys:
    """Return a fresh pair of keys."""
    return tenseal.context(tenseal.SCHEME_TYPE.BFV, SLOTS, _PLAIN_MODULUS, _MODULUS_BITS, n_threads=1)


def dump_key(keys: Keys, *, secret: bool) -> Array:
    """Return the parameters with only the secret key, or with only the public one."""
    content = keys.serialize(
        save_public_key=not secret, save_secret_key=secret, save_galois_keys=False, save_relin_keys=False
    )
    return bytes_to_array(content)


def load_key(content: Array) -> Keys:
    """Undo `dump_key`."""
    return tenseal.context_from(content.tobytes(), n_threads=1)


def encrypt(keys: Keys, words: Array) -> list[Ciphertext]:
    """Encrypt uint32 words, padded with zeros to fill the last ciphertext."""
    rows = np.pad(words.view(np.int32), (0, -len(words) % SLOTS)).reshape(-1, SLOTS)
    return [tenseal.bfv_vector(keys, row.tolist()) for row in rows]


def decrypt(ciphertexts: Sequence[Ciphertext]) -> Array:
    """Return the uint32 words, padding included, of ciphertexts that were loaded with the secret key."""
    rows = [np.array(ciphertext.decrypt(), np.int64).astype(np.uint32) for ciphertext in ciphertexts]
    return np.concatenate(rows)


def add(total: Sequence[Ciphertext], upload: Sequence[Ciphertext]) -> list[Ciphertext]:
    """Return the encrypted sum. Raises an InvalidMessage if SEAL refuses it, as it would be no secret."""
    try:
        return [left + right for left, right in zip(total, upload, strict=True)]
    except (ValueError, RuntimeError):
        raise InvalidMessage("its ciphertexts cancel the others'") from None


def dump_ciphertexts(ciphertexts: Sequence[Ciphertext]) -> NamedArrays:
    """Return the tensors that carry the ciphertexts: their bytes end to end, and the length of each."""
    parts = [ciphertext.serialize() for ciphertext in ciphertexts]
    return {
        "ciphertexts": bytes_to_array(b"".join(parts)),
        "lengths": np.array([len(part) for part in parts], np.uint32),
    }


def load_ciphertexts(keys: Keys, tensors: NamedArrays, count: int) -> list[Ciphertext]:
    """Undo `dump_ciphertexts`.

    Raises an InvalidMessage unless the tensors hold `count` fresh ciphertexts under those keys' parameters.
    """
    expect(tensors, {"ciphertexts": (np.uint8, range(count * _MOST_BYTES)), "lengths": (np.uint32, count)})
    content = tensors["ciphertexts"]
    lengths = tensors["lengths"]
    if lengths.sum(dtype=np.int64) != len(content) or not 0 < lengths.min() <= lengths.max() <= _MOST_BYTES:
        raise InvalidMessage("its ciphertexts do not match their lengths")
    parameters_id = keys.seal_context().data.first_parms_id()
    parts = np.split(content, lengths.cumsum(dtype=np.int64)[:-1])
    return [_load_fresh(keys, part.tobytes(), parameters_id) for part in parts]


def _load_fresh(keys: Keys, content: bytes, parameters_id: object) -> Ciphertext:
    """Load one ciphertext, and check its form. SEAL checks each coefficient as it loads."""
    try:
        vector = tenseal.bfv_vector_from(keys, content)
        (inner,) = vector.ciphertext()
        sound = (
            vector.size() == SLOTS
            and inner.size() == _FRESH_POLYNOMIALS
            and inner.parms_id() == parameters_id
            and inner.scale == 1.0
            and not inner.is_ntt_form()
            and not inner.is_transparent()
        )
    except (ValueError, RuntimeError):
        sound = False
    if not sound:
        raise InvalidMessage("it sent something that is not a sound ciphertext")
    return vector
