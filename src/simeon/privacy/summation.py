"""Updates as integers whose sum cannot overflow, for the modes in which only the sum is seen."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simeon.aggregation.aggregator import Result
from simeon.arrays.layout import Layout
from simeon.errors import SettingError
from simeon.privacy.compression import Rotation, sign_extend
from simeon.privacy.protocol import Contribution, Session, result_of_update
from simeon.privacy.rounding import length_of, round_randomly, round_to_grid, usable
from simeon.privacy.settings import LEAST_NORM, MOST_NORM, WHOLE
from simeon.transport.channel import Channel
from simeon.transport.messages import Store
from simeon.types import Array, NamedArrays

TAIL = 2
"""How many words follow the update: whether it was clipped, and the logarithm of its length."""
_STEPS_PER_OCTAVE = 256  # of that logarithm
_MOST_OCTAVES = 8  # that the typical length may be taken to lie above the clip norm, in one round
_LEAST_OCTAVES = -14  # and below it
# Too high a clip norm costs little with all 32 bits, and too low a one costs little with few.
_FIRST_CLIP = 1024.0
_FIRST_COMPRESSED_CLIP = 1.0
_HEADROOM = 64  # the next clip norm, over the geometric mean of the lengths
_COMPRESSED_HEADROOM = 2
_CUTOFF_SIGMAS = 3  # of a rotated coordinate, past which it is cut
_NOISE_SIGMAS = 9  # of room for the noise: it wraps once in 10^18 values
_FLOAT32_DIGITS = 24


class DecodedSum(NamedTuple):
    """What the coordinator learns from a sum."""

    update: Array
    """The mean of the updates."""
    next_clip: float
    note: str | None
    """Set if any update was clipped."""


def clipping_note(count: int, clip: float) -> str:
    """Return a round's note on `count` updates that were clipped."""
    return f"{count} of the updates were longer than {clip:.3g}, and were shortened to that"


def first_clip(session: Session) -> float:
    """Return the clip norm of a run's first round: the one that is set, or else a guess."""
    privacy = session.privacy
    if privacy.dp and privacy.has_distributed_noise:
        return privacy.dp.clip
    if privacy.clip:
        return privacy.clip
    return _FIRST_COMPRESSED_CLIP if privacy.compressed else _FIRST_CLIP


def current_clip(session: Session, store: Store) -> float:
    """Return the clip norm that the coordinator proposes for this round."""
    return float(store.get("clip", first_clip(session)))


def result_of_sum(
    model: NamedArrays, layout: Layout, decoded: DecodedSum, channel: Channel, store: Store
) -> Result:
    """Keep the next round's clip norm in the coordinator's store, and return this round's result."""
    store["clip"] = np.array(decoded.next_clip)
    return result_of_update(model, layout, decoded.update, channel.rejected, store, decoded.note)


class Summation:
    """One round's encoding of updates as words of `bits` bits.

    Each of n sites keeps its values within ± some number of levels, and n times that fits in a signed word.
    `scale` is the number of levels in one unit of an update, and `length` the number of words before the
    tail. Raises a SettingError if the words are too narrow for that many sites, or for their noise.
    """

    def __init__(self, session: Session, dimension: int, sites: int, clip: float, round: int) -> None:
        self._session = session
        self._sites = sites
        self.bits = session.privacy.bits
        self._noisy = session.privacy.has_distributed_noise
        self._clip = first_clip(session) if self._noisy else clip
        self._rotation = Rotation(dimension, round) if session.privacy.compressed else None
        self.length = self._rotation.length if self._rotation else dimension
        room = 2 ** (self.bits - 1) - 1
        # The largest value that is kept, over the clip norm.
        peak = min(1, _CUTOFF_SIGMAS / self.length**0.5) if self._rotation else 1
        if self._noisy:
            self._fit_noise(room, peak)
        else:
            self._levels = room // sites
            self.scale = self._levels / (peak * self._clip)
            if not self._rotation:  # a power of two, so that round numbers come back exactly
                self.scale = 2.0 ** math.floor(math.log2(self.scale))
        if self._levels < 1:
            raise SettingError(f"a sum of {sites} sites could overflow {self.bits} bits")

    def _fit_noise(self, room: int, peak: float) -> None:
        """Choose the finest grid that leaves room for the Skellam mechanism (Agarwal et al., 2021).

        Only honest survivors' noise is counted on.
        """
        from simeon.privacy.dp.updates import multiplier

        privacy = self._session.privacy
        assert privacy.dp is not None
        honest_sites = privacy.quorum(self._sites) - privacy.colluding(self._sites)
        sigma = multiplier(privacy.dp, self._session.rounds)
        root = self.length**0.5
        # A finer grid would gain under 1%, and strain the Poisson sampler's arithmetic.
        finest = max(4 * root, 1000)
        coarsest = 1.25 * root
        for integer_norm in np.geomspace(finest, coarsest, 20):
            self.scale = integer_norm / self._clip
            self._levels = math.ceil(peak * integer_norm)
            # Rounding mostly keeps within this.
            self._squared_norm_bound = integer_norm**2 + self.length / 4 + integer_norm + root / 2
            # With 3 more, its Rényi divergence at whole orders is at most that of a Gaussian.
            self._variance = (sigma**2 * self._squared_norm_bound + 3) / honest_sites
            noise_room = _NOISE_SIGMAS * math.sqrt(self._sites * self._variance)
            needed = float(self._sites * self._levels) + noise_room
            if needed <= room:
                return
        raise SettingError(
            f"distributed noise would overflow {self.bits} bits, or rounding would swamp the updates. "
            f"The nearest sound choice is bits = {int(needed).bit_length() + 1}, or a larger epsilon"
        )

    def encode(self, contribution: Contribution, site: str) -> Array:
        """Return a site's weighted update and its tail, as uint32 words.

        A simulated attacker keeps to no bound, as a real one need not.
        """
        update = usable(contribution.update)
        norm = length_of(update)
        clipped = contribution.honest and norm > self._clip
        factor = self.scale * self._session.weight(site)
        if clipped:
            factor *= self._clip / norm
        values = (self._rotation.forward(update) if self._rotation else update) * factor
        if contribution.honest:
            bound = _round_down_to_float32(self._levels)
            np.clip(values, -bound, bound, out=values)
        else:
            values = np.fmod(np.nan_to_num(values), 2.0**WHOLE)

        words = np.zeros(self.length + TAIL, np.uint32)
        if self._noisy and contribution.honest:
            words[:-TAIL] = self._round_and_add_noise(values)
            return words
        integers = round_randomly(values) if self._rotation else round_to_grid(values, norm * factor)
        signed_words = words.view(np.int32)
        signed_words[:-TAIL] = integers if contribution.honest else integers.astype(np.int64)
        signed_words[-TAIL:] = [clipped, self._encode_length(norm)]
        return words

    def _round_and_add_noise(self, values: Array) -> Array:
        """Round until the norm is within the bound that the noise was fitted to, and add this site's."""
        from simeon.privacy.dp.randomness import skellam

        integers = round_randomly(values)
        while length_of(integers) ** 2 > self._squared_norm_bound:
            integers = round_randomly(values)
        noisy: Array = integers.astype(np.int64) + skellam(self._variance, self.length)
        return noisy

    def _encode_length(self, norm: float) -> int:
        """Return the logarithm of an update's length, in fixed point."""
        length = norm or self._clip / 2**_MOST_OCTAVES
        # Its range is fixed. One that followed the clip norm could be set to saturate for all but one site.
        length = min(max(length, LEAST_NORM), MOST_NORM)
        return round(_STEPS_PER_OCTAVE * math.log2(length))

    def decode(self, words: Array, sites: Sequence[str]) -> DecodedSum:
        """Read the sum of the words of those sites."""
        total = sign_extend(words[:-TAIL], self.bits) / self.scale
        if self._rotation:
            total = self._rotation.back(total)
        if self._noisy:  # a fixed denominator, so that one site's share has a fixed bound
            return DecodedSum(total / self._sites, self._clip, None)
        clipped_count, logarithm_sum = words[-TAIL:].view(np.int32).tolist()
        mean = total / sum(map(self._session.weight, sites))
        next_clip = self._next_clip(logarithm_sum / _STEPS_PER_OCTAVE / len(sites))
        note = clipping_note(clipped_count, self._clip) if clipped_count > 0 else None
        return DecodedSum(mean, next_clip, note)

    def _next_clip(self, mean_logarithm: float) -> float:
        """Return a clip norm that suits lengths with that mean logarithm to base two."""
        octaves = mean_logarithm - math.log2(self._clip)
        octaves = min(max(octaves, _LEAST_OCTAVES), _MOST_OCTAVES)
        headroom = _COMPRESSED_HEADROOM if self._rotation else _HEADROOM
        return min(max(self._clip * 2**octaves * headroom, LEAST_NORM), MOST_NORM)


def _round_down_to_float32(number: int) -> int:
    """Return the largest integer up to `number` that float32 holds exactly, so that no bound is exceeded."""
    lost_bits = max(number.bit_length() - _FLOAT32_DIGITS, 0)
    return number >> lost_bits << lost_bits
