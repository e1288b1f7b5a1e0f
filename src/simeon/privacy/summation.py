"""Updates as integers whose sum cannot overflow, for the modes in which only the sum is seen."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from simeon.errors import RefusalError, SettingError
from simeon.privacy.compression import Rotation, signed
from simeon.privacy.protocol import Contribution, Session
from simeon.privacy.rounding import length_of, on_grid, rounded, usable
from simeon.privacy.settings import LEAST_NORM, MOST_NORM, WHOLE
from simeon.types import Array

TAIL = 2  # words after the update: whether it was clipped, and the logarithm of its length
_OCTAVE, _OCTAVES = 256, 8  # that logarithm's steps, and how far it may raise the clip norm in a round
_SIGMAS = 3  # of a rotated coordinate, past which it is cut
_NOISE_SIGMAS = 9  # of room for the noise: it wraps once in 10^18 values


def asked_clip(fields: Any) -> float:
    clip = fields.get("clip")
    if not isinstance(clip, float) or not 1e-13 <= clip <= 1e13:  # past these, scales overflow float32
        raise RefusalError("the round's clip norm is malformed")
    return clip


def shortened(count: int, clip: float) -> str:
    """A round's note on clipping."""
    return f"{count} of the updates were longer than {clip:.3g}, and were shortened to that"


def first_clip(session: Session) -> float:
    """Too high a guess costs little with all 32 bits, and too low a one costs little with few."""
    privacy = session.privacy
    if privacy.dp and privacy.level == "distributed":
        return privacy.dp.clip
    return privacy.clip or (1024.0 if privacy.bits == WHOLE else 1.0)


class Summation:
    """One round's encoding.

    Each of n sites keeps within ±`levels`, and n × levels fits in the signed word.
    """

    def __init__(self, session: Session, dimension: int, sites: int, clip: float, round: int) -> None:
        self._session = session
        self._sites = sites
        self.bits, self._noisy = session.privacy.bits, session.privacy.level == "distributed"
        self._clip = first_clip(session) if self._noisy else clip
        self._rotation = None if self.bits == WHOLE else Rotation(dimension, round)
        self.length = self._rotation.length if self._rotation else dimension
        room = 2 ** (self.bits - 1) - 1
        peak = min(1, _SIGMAS / self.length**0.5) if self._rotation else 1  # of a value, over the clip norm
        if self._noisy:
            self._fit_noise(room, peak)
        else:
            self._levels, self.scale = room // sites, room // sites / (peak * self._clip)
            if not self._rotation:  # a power of two, so that round numbers come back exactly
                self.scale = 2.0 ** math.floor(math.log2(self.scale))
        if self._levels < 1:
            raise SettingError(f"a sum of {sites} sites could overflow {self.bits} bits")

    def _fit_noise(self, room: int, peak: float) -> None:
        """The Skellam mechanism (Agarwal et al., 2021). Only honest survivors' noise is counted on."""
        from simeon.privacy.dp.updates import multiplier

        privacy, root = self._session.privacy, self.length**0.5
        assert privacy.dp is not None
        honest = privacy.quorum(self._sites) - privacy.colluding(self._sites)
        sigma = multiplier(privacy.dp, self._session.rounds)

        def needs(norm: float) -> float:
            """Sets the encoding up for updates of that integer norm, and returns the room that it takes."""
            self.scale, self._levels = norm / self._clip, math.ceil(peak * norm)
            # On the squared norm. Rounding mostly keeps within it.
            self._bound = norm**2 + self.length / 4 + norm + root / 2
            # With 3 more, its Rényi divergence at whole orders is at most that of a Gaussian.
            self._variance = (sigma**2 * self._bound + 3) / honest
            return float(self._sites * self._levels) + _NOISE_SIGMAS * math.sqrt(self._sites * self._variance)

        # A finer grid would gain under 1%, and strain the Poisson sampler's arithmetic.
        for norm in np.geomspace(max(4 * root, 1000), 1.25 * root, 20):
            if (needed := needs(norm)) <= room:
                return
        raise SettingError(
            f"distributed noise would overflow {self.bits} bits, or rounding would swamp the updates. "
            f"The nearest sound choice is bits = {int(needed).bit_length() + 1}, or a larger epsilon"
        )

    def encode(self, contribution: Contribution, site: str) -> Array:
        """uint32 words. A simulated attacker keeps to no bound, as a real one need not."""
        update = usable(contribution.update)
        norm = length_of(update)
        clipped = contribution.honest and norm > self._clip
        factor = self.scale * self._session.weight(site) * (self._clip / norm if clipped else 1)
        values = (self._rotation.forward(update) if self._rotation else update) * factor
        if contribution.honest:  # the bound is rounded down, since float32 may not hold it
            bound = self._levels & -(1 << max(self._levels.bit_length() - 24, 0))
            np.clip(values, -bound, bound, out=values)
        else:
            values = np.fmod(np.nan_to_num(values), 2.0**WHOLE)
        words = np.zeros(self.length + TAIL, np.uint32)
        if self._noisy and contribution.honest:
            from simeon.privacy.dp.randomness import skellam

            numbers = rounded(values)
            while length_of(numbers) ** 2 > self._bound:
                numbers = rounded(values)
            words[:-TAIL] = numbers.astype(np.int64) + skellam(self._variance, self.length)
            return words
        numbers = rounded(values) if self._rotation else on_grid(values, norm * factor)
        words.view(np.int32)[:-TAIL] = numbers if contribution.honest else numbers.astype(np.int64)
        # Its range is fixed. One that followed the clip norm could be set to saturate for all but one site.
        octaves = math.log2(min(max(norm or self._clip / 2**_OCTAVES, LEAST_NORM), MOST_NORM))
        words.view(np.int32)[-TAIL:] = clipped, round(_OCTAVE * octaves)
        return words

    def decode(self, words: Array, sites: Sequence[str]) -> tuple[Array, float, str | None]:
        """The mean of those sites' updates, the next round's clip norm, and a note if any were clipped."""
        total = signed(words[:-TAIL], self.bits) / self.scale
        total = self._rotation.back(total) if self._rotation else total
        if self._noisy:  # a fixed denominator, so that one site's share has a fixed bound
            return total / self._sites, self._clip, None
        clipped, logarithms = words[-TAIL:].view(np.int32).tolist()
        octaves = logarithms / _OCTAVE / len(sites) - math.log2(self._clip)
        octaves = min(max(octaves, -_OCTAVES - 6), _OCTAVES)
        clip = min(max(self._clip * 2**octaves * (2 if self._rotation else 64), LEAST_NORM), MOST_NORM)
        note = shortened(clipped, self._clip) if clipped > 0 else None
        return total / sum(map(self._session.weight, sites)), clip, note
