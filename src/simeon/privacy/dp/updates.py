"""Client-level privacy: bound a whole update, and add noise at the site or at the coordinator."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from simeon.arrays.layout import Layout
from simeon.arrays.screening import screen
from simeon.privacy.dp.accounting import Event, calibrate
from simeon.privacy.dp.randomness import secret_random
from simeon.privacy.protocol import Session
from simeon.privacy.rounding import length_of
from simeon.privacy.settings import Noise
from simeon.transport.messages import Store
from simeon.types import Array, Model, NamedArrays


def release(noise: Noise, rounds: int) -> Event:
    """One round's. Sampling earns nothing, since the coordinator knows whom it asked."""
    kind: Literal["gaussian", "skellam"] = "skellam" if noise.level == "distributed" else "gaussian"
    return Event(kind, calibrate(kind, noise.epsilon, noise.delta, 1.0, rounds))


def multiplier(noise: Noise, rounds: int) -> float:
    return release(noise, rounds).noise


def _clipped(update: Array, clip: float) -> Array:
    """In float64. One that is not finite counts as zero: refusing it would tell something of the data."""
    if not math.isfinite(norm := length_of(update)):
        return np.zeros(len(update))
    return update.astype(np.float64) * (clip / max(norm, clip))


def bounded(update: Array, noise: Noise, rounds: int) -> Array:
    """What a site lets out of its update. Two clipped updates differ by twice the bound, at most."""
    clipped = _clipped(update, noise.clip)
    if noise.level == "local":
        clipped += secret_random().normal(0, 2 * noise.clip * multiplier(noise, rounds), len(update))
    return clipped.astype(update.dtype)


def central(session: Session, models: Mapping[Any, Model], base: NamedArrays, store: Store) -> Array:
    """The noised mean of clipped updates, or one such step from the last release for centred clipping.

    The denominator is fixed, and a reply that is missing or unusable adds nothing.
    """
    noise, layout = session.privacy.dp, Layout.of(base)
    assert noise is not None
    origin = layout.flatten(base).astype(np.float64)
    centre = store.get("centre", np.zeros(layout.dimension))
    total = secret_random().normal(0, noise.clip * multiplier(noise, session.rounds), layout.dimension)
    for parts in screen(models, base).replies.values():
        vector = np.concatenate([part.ravel() for part in parts[: layout.floats]], dtype=np.float64)
        total += _clipped(vector - origin - centre, noise.clip)
    update: Array = centre + total / session.cohort
    if session.rule.anchored:
        store["centre"] = update
    return update
