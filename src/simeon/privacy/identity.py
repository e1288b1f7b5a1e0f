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

from simeon.errors import ModelError
from simeon.transport.payloads import Shapes, bytes_to_array, digest, expect
from simeon.types import Array, NamedArrays

SIGNATURE = {"signature": (np.uint8, 64)}
SEAL_BYTES = 48  # that sealing adds
_HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_ZEROS = memoryview(bytes(1 << 18))


def derive(secret: bytes, *purpose: object) -> bytes:
    return HKDF(hashes.SHA256(), 32, None, digest("simeon", *purpose)).derive(secret)


def seal(content: bytes, key: X25519PublicKey, *purpose: object) -> Array:
    return bytes_to_array(_HPKE.encrypt(content, key, digest("simeon", *purpose)))


def unseal(box: Array, key: X25519PrivateKey, *purpose: object) -> bytes:
    try:
        return _HPKE.decrypt(box.tobytes(), key, digest("simeon", *purpose))
    except (InvalidTag, ValueError):
        raise ModelError("what it sealed does not open") from None


class Stream:
    """The endless pseudorandom bytes of a 32-byte seed: AES-256 in counter mode."""

    def __init__(self, seed: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()

    def fill(self, out: Array) -> Array:
        """`out` is contiguous and little-endian."""
        raw = out.data.cast("B")
        for start in range(0, len(raw), len(_ZEROS)):
            self._cipher.update_into(_ZEROS[: len(raw) - start], raw[start : start + len(_ZEROS)])
        return out


@dataclass(frozen=True)
class PublicIdentity:
    name: str
    keys: bytes
    """An Ed25519 key, and then an X25519 one."""

    @cached_property
    def sealing(self) -> X25519PublicKey:
        return X25519PublicKey.from_public_bytes(self.keys[32:])

    def verified(self, tensors: NamedArrays, shapes: Shapes, *context: object) -> bytes:
        """Check the shapes, and that this party signed the tensors in that context. Returns their digest."""
        expect(tensors, {**shapes, **SIGNATURE})
        content = digest("simeon", self.name, *context, {name: tensors[name] for name in shapes})
        try:
            Ed25519PublicKey.from_public_bytes(self.keys[:32]).verify(tensors["signature"].tobytes(), content)
        except InvalidSignature:
            raise ModelError(
                f"the signature of {self.name!r:.80} is forged, or from another round or view"
            ) from None
        return content


class Identity:
    def __init__(self, name: str, secret: bytes) -> None:
        self.name = name
        self._signing = Ed25519PrivateKey.from_private_bytes(derive(secret, "signing"))
        self.sealing = X25519PrivateKey.from_private_bytes(derive(secret, "sealing"))
        keys = self._signing.public_key().public_bytes_raw() + self.sealing.public_key().public_bytes_raw()
        self.public = PublicIdentity(name, keys)

    def signed(self, tensors: NamedArrays, *context: object) -> dict[str, Array]:
        return {
            **tensors,
            "signature": bytes_to_array(self._signing.sign(digest("simeon", self.name, *context, tensors))),
        }
