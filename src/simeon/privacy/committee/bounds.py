"""Updates as integers of bounded norm, and the proof that a shared vector does not wrap round the field.

The proof follows PINE (Rothblum et al., 2024): 64 random projections are each shown to fit in 28 bits.
"""

import math

import numpy as np

from simeon.arrays.kernels.threads import quiet_blas
from simeon.privacy.committee import field
from simeon.privacy.committee.field import BLOCK, PROJECTIONS, Directions
from simeon.privacy.identity import derive
from simeon.privacy.rounding import length_of, on_grid, usable
from simeon.privacy.settings import COMMITTEE_NORM
from simeon.types import Array

NORM = COMMITTEE_NORM
_BITS, _OFFSET = 28, 2**27  # the range stays under √p / 11
PROOF_LENGTH = PROJECTIONS * _BITS


def scale_of(clip: float, dimension: int) -> float:
    """It leaves room for rounding, so an honest norm is never over the bound."""
    return (NORM - 1 - math.sqrt(dimension)) / clip


def encode(update: Array, clip: float) -> Array:
    """The update, shortened to the clip norm if it is longer, as integers of norm at most NORM."""
    update = usable(update)
    norm = length_of(update)
    scale = scale_of(max(norm, clip), len(update))
    return on_grid(update * np.float64(scale), norm * scale).astype(np.int32)


@quiet_blas()
def prove(numbers: Array, seed: bytes) -> Array:
    """The bits of each projection, moved into the range."""
    directions, projections = Directions(seed), np.zeros(PROJECTIONS)
    for start in range(0, len(numbers), BLOCK):
        part = numbers[start : start + BLOCK].astype(np.float64)
        projections += directions.next(len(part)) @ part
    shifted = projections.astype(np.int64)[:, None] + _OFFSET
    return field.elements(shifted >> np.arange(_BITS) & 1).reshape(-1)


def check(bits: Array, projections: Array, coin: bytes) -> Array:
    """From shares of sites' bits and projections: a share of one value each, zero if the proof holds."""
    one, bits = field.elements(1), bits.reshape(len(bits), PROJECTIONS, _BITS)
    rebuilt = field.total(field.multiply(bits, field.elements(2 ** np.arange(_BITS))))
    gaps = field.subtract(field.add(projections, field.elements(_OFFSET)), rebuilt)
    terms = np.hstack([field.multiply(bits, field.subtract(bits, one)).reshape(len(bits), -1), gaps])
    return field.total(field.multiply(terms, field.expanded(derive(coin, "combination"), terms.shape[1])))
