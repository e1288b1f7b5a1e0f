"""Round updates so that a sum of them shows nothing but the sum.

Draws that the coordinator knew would let it pick one site's values out of a sum, so all here are secret.
"""

import logging
import math
import secrets

import ml_dtypes
import numpy as np

from simeon.arrays.layout import Layout
from simeon.extras import require
from simeon.limits import MAX_MAGNITUDE
from simeon.types import Array, NamedArrays

SEED_BYTES = 32
_BLOCK = 2**15  # values
# Grid steps in a typical value, from which the nearest step is within a sixteenth of the update.
_FINE_GRID_STEPS = 8
_LONGEST = MAX_MAGNITUDE / 16  # so that no value passes the limit, even with the noise of compression
_log = logging.getLogger(__name__)


def length_of(update: Array) -> float:
    """Return a vector's L2 norm, summed in float64."""
    return math.sqrt(np.einsum("i,i", update, update, dtype=np.float64))


def usable(update: Array) -> Array:
    """Return the update, or zeros if it is not finite or is too long to aggregate.

    The coordinator's model can decide at which sites that happens, so a refusal would tell of their data.
    """
    if length_of(update) <= _LONGEST:
        return update
    _log.warning("an update is not finite, or is far too long: zeros are sent in its place")
    return np.zeros_like(update)


def uniform_draws(count: int, seed: bytes | None = None) -> Array:
    """Return uniform float32 values in [0, 1), from AES under that seed or else a fresh secret one."""
    stream = require("simeon.privacy.identity", "privacy").Stream(seed or secrets.token_bytes(SEED_BYTES))
    words = stream.fill(np.empty(count, "<u4"))
    words >>= 8  # which leaves the 24 bits that float32 holds
    draws: Array = words.view("<i4").astype(np.float32)
    draws *= 2.0**-24
    return draws


def round_randomly(values: Array, seed: bytes | None = None) -> Array:
    """Round each value up or down at random, so that the expected result is the value itself."""
    floor = np.floor(values)
    round_up = uniform_draws(len(values), seed) < values - floor
    result: Array = floor + round_up
    return result


def round_to_grid(values: Array, norm: float) -> Array:
    """Round values of that L2 norm to whole numbers: at random, unless they are large. It may overwrite them.

    The coordinator can coarsen the grid until all but the longest update lie within half a step of zero.
    Rounding to the nearest would then leave that one alone in the sum.
    """
    if norm < _FINE_GRID_STEPS * math.sqrt(len(values)):
        return round_randomly(values)
    nearest: Array = np.rint(values, out=values)
    return nearest


@np.errstate(all="ignore")  # an update that is not finite stays so
def blur(update: Array, model: NamedArrays, layout: Layout | None = None) -> Array:
    """Return the update with each changed value moved at random within the rounding of the model's dtype.

    In half precision, or with tiny steps, an update takes only a few multiples of that rounding. A sum
    of such updates under unequal weights is a lattice, from which each can be read back.
    """
    layout = layout or Layout.of(model)
    result = np.empty_like(update)
    tensors = zip(layout.names, layout.split(update), layout.split(result), strict=False)
    # Every value, since the model can be made so that a tensor has both large changes and coarse ones.
    for name, change, out in tensors:
        base = model[str(name)]
        _blur_tensor(change.reshape(-1), base.reshape(-1), out.reshape(-1))
    return result


def _blur_tensor(change: Array, base: Array, out: Array) -> None:
    """Write one tensor's blurred change to `out`, a block at a time so that the work stays in the cache."""
    limits = ml_dtypes.finfo(base.dtype)  # type: ignore[no-untyped-call]
    unsigned = f"u{change.itemsize}"
    exponent_bits = np.array(np.inf, change.dtype).view(unsigned)
    draws = uniform_draws(len(change))
    for start in range(0, len(change), _BLOCK):
        block = slice(start, start + _BLOCK)
        before = base[block].astype(change.dtype, copy=False)
        after = before + change[block]
        # Keeping only the exponent's bits leaves the power of two at or below a value's size.
        exponents = np.maximum(before.view(unsigned) & exponent_bits, after.view(unsigned) & exponent_bits)
        steps = exponents.view(change.dtype)
        steps *= float(limits.eps)
        np.maximum(steps, float(limits.smallest_subnormal), out=steps)
        steps *= change[block] != 0
        steps *= draws[block] - 0.5
        np.add(change[block], steps, out=out[block])
