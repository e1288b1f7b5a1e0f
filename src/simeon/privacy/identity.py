"""A party's long-term keys, and the few uses that the protocols make of `cryptography`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes, hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from simeon.errors import InvalidMessage
from simeon.transport.payloads import Shapes, bytes_to_array, digest, expect
from simeon.types import Array, NamedArrays

KEY_BYTES = 32
"""The size of every key, seed, nonce and hash."""
SIGNATURE_BYTES = 64
SIGNATURE = {"signature": (np.uint8, SIGNATURE_BYTES)}
SEAL_BYTES = 48
"""How much sealing adds."""
_HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_ZEROS = memoryview(bytes(1 << 18))


def derive(secret: bytes, *purpose: object) -> bytes:
    """Return a key that follows from the secret, and is unrelated to those for any other purpose."""
    return HKDF(hashes.SHA256(), KEY_BYTES, None, digest("simeon", *purpose)).derive(secret)


def seal(content: bytes, key: X25519PublicKey, *purpose: object) -> Array:
    """Encrypt the content into a box that only the key's owner can open, and only for that purpose."""
    return bytes_to_array(_HPKE.encrypt(content, key, digest("simeon", *purpose)))


def unseal(box: Array, key: X25519PrivateKey, *purpose: object) -> bytes:
    """Return a box's content. Raises an InvalidMessage unless it was sealed to that key for that purpose."""
    try:
        return _HPKE.decrypt(box.tobytes(), key, digest("simeon", *purpose))
    except (InvalidTag, ValueError):
        raise InvalidMessage("what it sealed does not open") from None


class Stream:
    """The endless pseudorandom bytes of a 32-byte seed: AES-256 in counter mode."""

    def __init__(self, seed: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()

    def fill(self, out: Array) -> Array:
        """Overwrite `out`, which must be contiguous and little-endian, with the next bytes, and return it."""
        raw = out.data.cast("B")
        for start in range(0, len(raw), len(_ZEROS)):
            self._cipher.update_into(_ZEROS[: len(raw) - start], raw[start : start + len(_ZEROS)])
        return out


@dataclass(frozen=True)
class PublicIdentity:
    """A party's entry in the roster."""

    name: str
    keys: bytes
    """An Ed25519 key, and then an X25519 one."""

    @cached_property
    def sealing_key(self) -> X25519PublicKey:
        """The key to which boxes for this party are sealed."""
        return X25519PublicKey.from_public_bytes(self.keys[KEY_BYTES:])

    def verify(self, tensors: NamedArrays, shapes: Shapes, *context: object) -> bytes:
        """Check the tensors' shapes, and that this party signed them in that context. Return their digest.

        Raises an InvalidMessage if either check fails.
        """
        expect(tensors, {**shapes, **SIGNATURE})
        content = digest("simeon", self.name, *context, {name: tensors[name] for name in shapes})
        try:
            key = Ed25519PublicKey.from_public_bytes(self.keys[:KEY_BYTES])
            key.verify(tensors["signature"].tobytes(), content)
        except InvalidSignature:
            raise InvalidMessage(
                f"the signature of {self.name!r:.80} is forged, or from another round or view"
            ) from None
        return content

    def verify_receipt(self, signature: Array, *context: object) -> None:
        """Raise an InvalidMessage unless this is the party's signature on that context, with no tensors."""
        self.verify({"signature": signature}, {}, *context)


class Identity:
    """A party's private keys, which all follow from one secret."""

    def __init__(self, name: str, secret: bytes) -> None:
        self.name = name
        self._signing_key = Ed25519PrivateKey.from_private_bytes(derive(secret, "signing"))
        self.sealing_key = X25519PrivateKey.from_private_bytes(derive(secret, "sealing"))
        public_signing_key = self._signing_key.public_key().public_bytes_raw()
        public_sealing_key = self.sealing_key.public_key().public_bytes_raw()
        self.public = PublicIdentity(name, public_signing_key + public_sealing_key)

    def sign(self, tensors: NamedArrays, *context: object) -> dict[str, Array]:
        """Return the tensors with one more, "signature", which binds them to this party and that context."""
        signature = self._signing_key.sign(digest("simeon", self.name, *context, tensors))
        return {**tensors, "signature": bytes_to_array(signature)}
