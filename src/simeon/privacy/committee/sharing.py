"""Shamir shares of a long vector, dealt by seeds (Cramer, Damgård and Ishai, 2005).

There is a seed for each set T of t holders, known to the holders outside it. The dealer publishes
c = x − Σ PRG(seed). Holder h's share is c + Σ f_T(h)·PRG(seed), where f_T has degree t, is one at zero,
and is zero on T. Any t holders lack one seed, so to them c is noise.
"""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from simeon.errors import InvalidMessage
from simeon.privacy.committee import field
from simeon.privacy.committee.field import BLOCK, PRIME
from simeon.privacy.identity import KEY_BYTES, SEAL_BYTES, Identity, Stream, seal, unseal
from simeon.privacy.protocol import Session
from simeon.privacy.shamir import lagrange
from simeon.transport.payloads import Shapes, digest, rows_to_array
from simeon.types import Array, NamedArrays

_DEALING_WIDTH = 16 * BLOCK  # columns expanded at a time, where no product limits it


class HeldVector(NamedTuple):
    """What one holder has of a dealer's vector, from which it can work out its share."""

    public: Array
    """The vector less all the seeds' streams."""
    seeds: Array
    """The seeds that this holder knows, one to a row."""


class Sharing:
    """How a session's holders share vectors. They are numbered from 1, and that is where their shares lie."""

    def __init__(self, session: Session) -> None:
        self._keys = session.keys
        self.holders = session.privacy.helpers
        self.degree = session.privacy.tolerate
        self._points = {holder: point for point, holder in enumerate(self.holders, start=1)}
        # For each seed, the points of the holders that do not get it.
        self._excluded = list(combinations(self._points.values(), self.degree))
        self.seed_count = len(self._excluded)
        # Enough to open a product, and so many that any two such sets share an honest holder.
        self.quorum = max(2 * self.degree + 1, (len(self.holders) + self.degree) // 2 + 1)

    def has_spare(self, count: int) -> bool:
        """Return whether that many holders are more than open a product, so that a fault would show."""
        return count > 2 * self.degree + 1

    def _seeds_known_to(self, holder: str) -> list[int]:
        point = self._points[holder]
        return [index for index, excluded in enumerate(self._excluded) if point not in excluded]

    def seed_factors(self, holder: str) -> list[int]:
        """Return f_T(h) for each seed that the holder knows."""
        point = self._points[holder]
        return [
            lagrange((0, *self._excluded[index]), point, PRIME)[0] for index in self._seeds_known_to(holder)
        ]

    def shapes(self, length: int) -> Shapes:
        """Return the tensors, apart from the signature, that `deal` makes of a vector of that length."""
        box_bytes = KEY_BYTES * len(self._seeds_known_to(self.holders[0])) + SEAL_BYTES
        return {
            "vector": (np.uint64, length),
            "hashes": (np.uint8, self.seed_count, KEY_BYTES),
            "boxes": (np.uint8, len(self.holders), box_bytes),
        }

    def deal(self, vector: Array, dealer: Identity, *context: object) -> NamedArrays:
        """Return the signed tensors that share a vector of field elements. It overwrites the vector."""
        seeds = [secrets.token_bytes(KEY_BYTES) for _ in range(self.seed_count)]
        streams = [Stream(seed) for seed in seeds]
        scratch = np.empty(_DEALING_WIDTH, "<u8")
        minus_one = np.uint64(PRIME - 1)
        for start in range(0, len(vector), _DEALING_WIDTH):
            block = vector[start : start + _DEALING_WIDTH]
            for stream in streams:
                field.add_product(block, minus_one, stream.fill(scratch[: len(block)]))
        boxes = []
        for holder in self.holders:
            content = b"".join(seeds[index] for index in self._seeds_known_to(holder))
            boxes.append(seal(content, self._keys[holder].sealing_key, *context, dealer.name))
        hashes = rows_to_array(map(digest, seeds), KEY_BYTES)
        return dealer.sign({"vector": vector, "hashes": hashes, "boxes": np.array(boxes)}, *context)

    def accept(
        self, dealing: NamedArrays, length: int, dealer: str, holder: Identity, *context: object
    ) -> tuple[bytes, HeldVector]:
        """Check what a site dealt, and return its digest and this holder's part of it.

        Holders with equal digests have consistent shares. Raises an InvalidMessage if it is unsound.
        """
        dealing_digest = self._keys[dealer].verify(dealing, self.shapes(length), *context)
        if dealing["vector"].max() >= PRIME:
            raise InvalidMessage("its upload is not made of field elements")
        box = dealing["boxes"][self.holders.index(holder.name)]
        seeds = rows_to_array([unseal(box, holder.sealing_key, *context, dealer)], KEY_BYTES)
        signed_hashes = [dealing["hashes"][index].tobytes() for index in self._seeds_known_to(holder.name)]
        if [digest(seed.tobytes()) for seed in seeds] != signed_hashes:
            raise InvalidMessage("it gave a holder other seeds than it signed")
        return dealing_digest, HeldVector(dealing["vector"], seeds)

    def share_blocks(self, holder: str, vectors: Sequence[HeldVector], width: int = BLOCK) -> Iterator[Array]:
        """Yield a holder's shares of several vectors, one to a row, `width` columns at a time.

        Each block overwrites the last.
        """
        factors = [np.uint64(factor) for factor in self.seed_factors(holder)]
        length = len(vectors[0].public)
        streams_by_row = [[Stream(seed.tobytes()) for seed in vector.seeds] for vector in vectors]
        block = np.empty((len(vectors), 0), np.uint64)
        scratch = np.empty(width, "<u8")
        for start in range(0, length, width):
            size = min(width, length - start)
            if block.shape[1] != size:
                block = np.empty((len(vectors), size), np.uint64)
                scratch = scratch[:size]
            for row, vector, streams in zip(block, vectors, streams_by_row, strict=True):
                row[:] = vector.public[start : start + size]
                for factor, stream in zip(factors, streams, strict=True):
                    field.add_product(row, factor, stream.fill(scratch))
            yield block

    def deal_zeros(self, count: int) -> dict[str, Array]:
        """Return each holder's fresh shares of `count` zeros, at the degree of a product."""
        degree = 2 * self.degree
        coefficients = field.random_elements(None, degree, count)
        shares = {}
        for holder, point in self._points.items():
            powers = [point**exponent for exponent in range(1, degree + 1)]
            shares[holder] = field.linear_combination(powers, coefficients)
        return shares

    def open(self, shares: Mapping[str, Array], degree: int) -> Array:
        """Return the secrets behind some holders' shares of that degree.

        Raises an InvalidMessage unless any shares beyond those needed lie on the same polynomial.
        """
        if any(share.max(initial=0) >= PRIME for share in shares.values()):
            raise InvalidMessage("a holder's share is not made of field elements")
        needed = list(shares)[: degree + 1]
        spare = list(shares)[degree + 1 :]
        points = tuple(self._points[holder] for holder in needed)
        rows = [shares[holder] for holder in needed]
        for holder in spare:
            expected = field.linear_combination(lagrange(points, self._points[holder], PRIME), rows)
            if (expected != shares[holder]).any():
                raise InvalidMessage("the holders' shares are inconsistent")
        return field.linear_combination(lagrange(points, 0, PRIME), rows)
