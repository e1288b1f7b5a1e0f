"""Clipping, which bounds how far one client can move a mean."""

from enum import Enum, auto

import numpy as np

from simeon.types import Array


class Centre(Enum):
    """The point about which updates are clipped."""

    ZERO = auto()
    PREVIOUS_AGGREGATE = auto()


def clipping_factors(lengths: Array, radius: float) -> Array:
    """Return what to multiply vectors of these lengths by, so that none is longer than `radius`."""
    factors: Array = np.divide(radius, lengths, out=np.ones(np.shape(lengths)), where=lengths > radius)
    return factors
