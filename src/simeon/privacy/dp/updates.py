"""Client-level privacy: bound a whole update, and add noise at the site or at the coordinator."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from simeon.aggregation.clipping import Centre, clipping_factors
from simeon.arrays.screening import screen
from simeon.privacy.dp.accounting import Distribution, Event, calibrate
from simeon.privacy.dp.randomness import secret_random
from simeon.privacy.protocol import Session
from simeon.privacy.rounding import length_of
from simeon.privacy.settings import Noise
from simeon.transport.messages import Store
from simeon.types import Array, Model, NamedArrays


def release(noise: Noise, rounds: int) -> Event:
    """Return the release that one round makes, such that `rounds` of them keep within the budget.

    Sampling of sites earns nothing, since the coordinator knows whom it asked.
    """
    kind: Distribution = "skellam" if noise.level == "distributed" else "gaussian"
    return Event(kind, calibrate(kind, noise.epsilon, noise.delta, 1.0, rounds))


def multiplier(noise: Noise, rounds: int) -> float:
    """Return the standard deviation of one round's noise, over the sensitivity."""
    return release(noise, rounds).noise


def bounded(update: Array, noise: Noise, rounds: int) -> Array:
    """Return what a site lets out of its update: clipped and, at the level "local", with noise."""
    clipped = _clip(update, noise.clip)
    if noise.level == "local":
        sensitivity = 2 * noise.clip  # two clipped updates differ by that much, at most
        clipped += secret_random().normal(0, sensitivity * multiplier(noise, rounds), len(update))
    return clipped.astype(update.dtype)


def central(session: Session, models: Mapping[Any, Model], base: NamedArrays, store: Store) -> Array:
    """Return the rule's clipping centre, moved by the noised mean of the clipped differences to it.

    The denominator is fixed, and a reply that is missing or unusable adds nothing. Lengths are taken
    from each update alone, in float64, so that no other reply can change how one is clipped.
    """
    noise = session.privacy.dp
    screened = screen(models, base)
    layout = screened.layout
    assert noise is not None
    assert layout is not None
    assert screened.base is not None
    origin = _flatten(screened.base[: layout.floats])
    centre = store.get("centre", np.zeros(layout.dimension))
    total = secret_random().normal(0, noise.clip * multiplier(noise, session.rounds), layout.dimension)
    for tensors in screened.replies.values():
        total += _clip(_flatten(tensors[: layout.floats]) - origin - centre, noise.clip)
    aggregate: Array = centre + total / session.cohort
    if session.rule.clipping_centre is Centre.PREVIOUS_AGGREGATE:
        store["centre"] = aggregate
    return aggregate


def _flatten(tensors: Sequence[Array]) -> Array:
    return np.concatenate([tensor.ravel() for tensor in tensors], dtype=np.float64)


def _clip(update: Array, radius: float) -> Array:
    """Return the update in float64, no longer than `radius`.

    One that is not finite counts as zero: refusing it would tell something of the data.
    """
    length = length_of(update)
    if not math.isfinite(length):
        return np.zeros(len(update))
    return update.astype(np.float64) * clipping_factors(np.array(length), radius)
