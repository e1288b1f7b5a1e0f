"""Shamir shares of a long vector, dealt by seeds (Cramer, Damgård and Ishai, 2005).

There is a seed for each set T of t holders, known to the holders outside it. The dealer publishes
c = x − Σ PRG(seed). Holder h's share is c + Σ f_T(h)·PRG(seed), where f_T has degree t, is one at zero,
and is zero on T. Any t holders lack one seed, so to them c is noise.
"""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np

from simeon.errors import ModelError
from simeon.privacy.committee import field
from simeon.privacy.committee.field import BLOCK, PRIME
from simeon.privacy.identity import SEAL_BYTES, Identity, Stream, seal, unseal
from simeon.privacy.protocol import Session
from simeon.privacy.shamir import lagrange
from simeon.transport.payloads import Shapes, digest, rows_to_array
from simeon.types import Array, NamedArrays

_WIDE = 16 * BLOCK  # columns expanded at a time, where no product limits it


class Sharing:
    """Holders are numbered from 1, and that is where their shares lie."""

    def __init__(self, session: Session) -> None:
        self._keys, self.names, self.degree = session.keys, session.privacy.helpers, session.privacy.tolerate
        self.points = dict(zip(self.names, range(1, len(self.names) + 1), strict=True))
        self._sets = list(combinations(self.points.values(), self.degree))
        self.seed_count = len(self._sets)
        self.quorum = max(2 * self.degree + 1, (len(self.names) + self.degree) // 2 + 1)
        """Enough to open a product, and so many that any two such sets share an honest holder."""

    def _known(self, holder: str) -> list[int]:
        return [index for index, own in enumerate(self._sets) if self.points[holder] not in own]

    def factors(self, holder: str) -> list[int]:
        """f_T(h), for each seed that the holder knows."""
        return [lagrange((0, *self._sets[i]), self.points[holder], PRIME)[0] for i in self._known(holder)]

    def shapes(self, length: int) -> Shapes:
        box = 32 * len(self._known(self.names[0])) + SEAL_BYTES
        return {
            "vector": (np.uint64, length),
            "hashes": (np.uint8, len(self._sets), 32),
            "boxes": (np.uint8, len(self.names), box),
        }

    def deal(self, vector: Array, dealer: Identity, *context: object) -> NamedArrays:
        """`vector` holds field elements, and is overwritten."""
        seeds, scratch = [secrets.token_bytes(32) for _ in self._sets], np.empty(_WIDE, "<u8")
        streams = list(map(Stream, seeds))
        for start in range(0, len(vector), _WIDE):
            part = vector[start : start + _WIDE]
            for stream in streams:
                field.add_product(part, np.uint64(PRIME - 1), stream.fill(scratch[: len(part)]))
        boxes = [
            seal(
                b"".join(seeds[i] for i in self._known(name)), self._keys[name].sealing, *context, dealer.name
            )
            for name in self.names
        ]
        return dealer.signed(
            {"vector": vector, "hashes": rows_to_array(map(digest, seeds), 32), "boxes": np.array(boxes)},
            *context,
        )

    def accept(
        self, dealt: NamedArrays, length: int, dealer: str, holder: Identity, *context: object
    ) -> tuple[bytes, Array]:
        """The digest of what was dealt, and this holder's seeds.

        Holders with equal digests have consistent shares.
        """
        content = self._keys[dealer].verified(dealt, self.shapes(length), *context)
        if dealt["vector"].max() >= PRIME:
            raise ModelError("its upload is not made of field elements")
        seeds = rows_to_array(
            [unseal(dealt["boxes"][self.points[holder.name] - 1], holder.sealing, *context, dealer)], 32
        )
        signed = [dealt["hashes"][i].tobytes() for i in self._known(holder.name)]
        if [digest(seed.tobytes()) for seed in seeds] != signed:
            raise ModelError("it gave a holder other seeds than it signed")
        return content, seeds

    def blocks(
        self, holder: str, vectors: Sequence[Array], seeds: Sequence[Array], width: int = BLOCK
    ) -> Iterator[Array]:
        """A holder's shares of several dealers' vectors, some columns at a time.

        Each block overwrites the last.
        """
        factors, length = list(map(np.uint64, self.factors(holder))), len(vectors[0])
        streams = [[Stream(seed.tobytes()) for seed in own] for own in seeds]
        block, scratch = np.empty((len(vectors), 0), np.uint64), np.empty(width, "<u8")
        for start in range(0, length, width):
            if block.shape[1] != (size := min(width, length - start)):
                block, scratch = np.empty((len(vectors), size), np.uint64), scratch[:size]
            for row, vector, own in zip(block, vectors, streams, strict=True):
                row[:] = vector[start : start + size]
                for factor, stream in zip(factors, own, strict=True):
                    field.add_product(row, factor, stream.fill(scratch))
            yield block

    def zeros(self, count: int) -> dict[str, Array]:
        """Each holder's shares of so many zeros, at the degree of a product."""
        terms = field.expanded(None, 2 * self.degree, count)
        return {
            name: field.combination([x ** (k + 1) for k in range(len(terms))], terms)
            for name, x in self.points.items()
        }

    def open(self, shares: Mapping[str, Array], degree: int) -> Array:
        """The secrets. Any shares beyond those needed must lie on the same polynomial."""
        if any(share.max(initial=0) >= PRIME for share in shares.values()):
            raise ModelError("a holder's share is not made of field elements")
        needed, spare = list(shares)[: degree + 1], list(shares)[degree + 1 :]
        points, rows = tuple(self.points[name] for name in needed), [shares[name] for name in needed]
        for name in spare:
            if (field.combination(lagrange(points, self.points[name], PRIME), rows) != shares[name]).any():
                raise ModelError("the holders' shares are inconsistent")
        return field.combination(lagrange(points, 0, PRIME), rows)
