"""Noise from a cryptographic generator. No seed of an experiment has any part in it."""

import secrets

import numpy as np
from randomgen import ChaCha

from simeon.types import Array


def secret_random() -> np.random.Generator:
    """Return a generator of ChaCha20, under a fresh key from the operating system."""
    return np.random.Generator(ChaCha(key=secrets.randbits(256), rounds=20))


def skellam(variance: float, count: int) -> Array:
    """Return `count` integers of Skellam noise: differences of two Poisson counts, as their sums are too."""
    random = secret_random()
    noise: Array = random.poisson(variance / 2, count) - random.poisson(variance / 2, count)
    return noise
