"""The secrets and masks that sites make, and that the coordinator makes again."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from simeon.errors import InvalidMessage
from simeon.privacy.identity import KEY_BYTES, Stream, derive
from simeon.types import Array

ADVERT = {"advert": (np.uint8, 3, KEY_BYTES)}
"""A site's public keys for boxes and for masks, and the hash of its self mask's seed, in these rows."""
BOX_KEY = 0
MASK_KEY = 1
SEED_HASH = 2
_TAG_BYTES = 16
BOX_BYTES = 2 * KEY_BYTES + _TAG_BYTES
"""A box holds a share of the mask key and then one of the seed, encrypted."""
_BLOCK = 1 << 15  # words; a block stays in cache while every mask is added


class Mask(NamedTuple):
    """The pseudorandom words of a seed, to be added if `sign` is 1 and subtracted if it is −1."""

    sign: int
    seed: bytes

    def opposite(self) -> "Mask":
        """Return the mask that cancels this one."""
        return Mask(-self.sign, self.seed)


def element_to_bytes(element: int) -> bytes:
    """Return a secret or a share, which is an element of Shamir's field, as bytes."""
    return element.to_bytes(KEY_BYTES, "little")


def bytes_to_element(content: bytes) -> int:
    """Undo `element_to_bytes`."""
    return int.from_bytes(content, "little")


def share_point(site: int) -> int:
    """Return the point at which a site's shares lie. It is never zero, where the secret is."""
    return site + 1


def share_to_reveal(survived: bool) -> int:
    """Return which of a box's two shares is revealed: a survivor's seed, or else the dealer's mask key."""
    return 1 if survived else 0


def commitment(secret: bytes) -> bytes:
    """Return the hash that binds a site to a secret or a share, without showing it."""
    return hashlib.sha256(b"simeon commitment" + secret).digest()


def public_key(secret: bytes) -> bytes:
    """Return the public half of an X25519 private key."""
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def agree_on_key(private_key: X25519PrivateKey, other_public_key: Array, *purpose: object) -> bytes:
    """Return a key that both sites can derive. Raises an InvalidMessage if the other's is degenerate."""
    try:
        shared_secret = private_key.exchange(X25519PublicKey.from_public_bytes(other_public_key.tobytes()))
        return derive(shared_secret, *purpose)
    except ValueError:
        raise InvalidMessage("its key is not a sound X25519 key") from None


def pair_masks(site: int, secret: bytes, adverts: Mapping[int, Array], context: bytes) -> list[Mask]:
    """Return a site's mask with each other site in `adverts`. The other adds the opposite."""
    private_key = X25519PrivateKey.from_private_bytes(secret)
    masks = []
    for other, advert in adverts.items():
        if other != site:
            seed = agree_on_key(private_key, advert[MASK_KEY], context, "mask", sorted((site, other)))
            masks.append(Mask(1 if site < other else -1, seed))
    return masks


def self_mask(seed: bytes, context: bytes) -> Mask:
    """Return the mask that a site shares with no one. It hides a late upload once the pair masks are off."""
    return Mask(1, derive(seed, context, "own mask"))


def add_masks(words: Array, masks: Sequence[Mask]) -> None:
    """Add the masks to the uint32 words, in place and modulo 2^32."""
    streams = [(np.add if mask.sign > 0 else np.subtract, Stream(mask.seed)) for mask in masks]
    scratch = np.empty(_BLOCK, "<u4")
    for start in range(0, len(words), _BLOCK):
        block = words[start : start + _BLOCK]
        for operation, stream in streams:
            operation(block, stream.fill(scratch[: len(block)]), out=block)


def subtract_masks(words: Array, masks: Sequence[Mask]) -> None:
    """Undo `add_masks`."""
    add_masks(words, [mask.opposite() for mask in masks])
