"""Updates as integers of bounded norm, and the proof that a shared vector does not wrap round the field.

The proof follows PINE (Rothblum et al., 2024): 64 random projections are each shown to fit in 28 bits.
"""

import math

import numpy as np

from simeon.arrays.kernels.threads import quiet_blas
from simeon.privacy.committee import field
from simeon.privacy.committee.field import BLOCK, PROJECTIONS, Directions
from simeon.privacy.identity import derive
from simeon.privacy.rounding import length_of, round_to_grid, usable
from simeon.privacy.settings import COMMITTEE_NORM
from simeon.types import Array

NORM = COMMITTEE_NORM
_BITS = 28  # so the range stays under √p / 11
_OFFSET = 2 ** (_BITS - 1)  # makes a projection that is in range positive
PROOF_LENGTH = PROJECTIONS * _BITS


def scale_of(clip: float, dimension: int) -> float:
    """Return the factor from updates to integers. It leaves room for rounding, so no honest norm is over."""
    return (NORM - 1 - math.sqrt(dimension)) / clip


def encode(update: Array, clip: float) -> Array:
    """Return the update, shortened to the clip norm if it is longer, as integers of norm at most NORM."""
    update = usable(update)
    norm = length_of(update)
    scale = scale_of(max(norm, clip), len(update))
    return round_to_grid(update * np.float64(scale), norm * scale).astype(np.int32)


@quiet_blas()
def prove(integers: Array, seed: bytes) -> Array:
    """Return the bits of the integers' projections on the seed's directions, as field elements."""
    directions = Directions(seed)
    projections = np.zeros(PROJECTIONS)
    for start in range(0, len(integers), BLOCK):
        block = integers[start : start + BLOCK].astype(np.float64)
        projections += directions.next(len(block)) @ block
    shifted = projections.astype(np.int64) + _OFFSET
    bits = (shifted[:, None] >> np.arange(_BITS)) & 1
    return field.from_signed(bits).reshape(-1)


def check(bits: Array, projections: Array, coin: bytes) -> Array:
    """From shares of sites' bits and projections, return a share of one value for each site.

    That value is a random combination of terms that are all zero if the site's proof holds.
    """
    sites = len(bits)
    bits = bits.reshape(sites, PROJECTIONS, _BITS)
    # b(b − 1) is zero only if b is 0 or 1.
    bit_errors = field.multiply(bits, field.subtract(bits, field.from_signed(1)))
    place_values = field.from_signed(2 ** np.arange(_BITS))
    claimed = field.total(field.multiply(bits, place_values))
    projection_errors = field.subtract(field.add(projections, field.from_signed(_OFFSET)), claimed)
    terms = np.hstack([bit_errors.reshape(sites, -1), projection_errors])
    coefficients = field.random_elements(derive(coin, "combination"), terms.shape[1])
    return field.total(field.multiply(terms, coefficients))
