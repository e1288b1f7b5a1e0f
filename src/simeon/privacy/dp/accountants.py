"""The two accountants of the `prv-accountant` library, for Gaussian noise on Poisson samples.

This is the only module that imports the library.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from prv_accountant.accountant import compute_safe_domain_size
from prv_accountant.composers import Heterogeneous
from prv_accountant.discretisers import CellCentred
from prv_accountant.domain import Domain
from prv_accountant.other_accountants import RDP
from prv_accountant.privacy_random_variables import (
    PoissonSubsampledGaussianMechanism,
    PrivacyRandomVariableTruncated,
)
from scipy.integrate import quad
from scipy.special import ndtr

_ORDERS = [*range(2, 65), 96, 128, 192, 256, 384, 512, 1024]  # whole, as the bound for Skellam noise needs
_DELTA_PARTS = 1000  # the PRV accountant may err by one part of δ in this many, and allows for that
_BREAKPOINTS = np.geomspace(1e-5, 100, 15)  # losses at which an integral is split, so that it misses no scale
_INTEGRAL_ERROR = 1e-10  # in the mean loss of one release


@dataclass(frozen=True)
class GaussianReleases:
    """`count` releases with that noise multiplier, each of a sample taken at that rate."""

    noise: float
    rate: float
    count: int


def renyi_epsilon(releases: Sequence[GaussianReleases], delta: float) -> float:
    """Return the upper bound on ε from Rényi divergences (Mironov et al., 2019)."""
    losses = [_privacy_loss(release.noise, release.rate) for release in releases]
    _, _, upper_bound = RDP(losses, _ORDERS).compute_epsilon(delta, [release.count for release in releases])
    return max(float(upper_bound), 0)


def prv_epsilon(releases: Sequence[GaussianReleases], delta: float, error: float) -> float:
    """Return the upper bound on ε from composing privacy random variables (Gopi et al., 2021).

    It is within twice `error` of the true ε, or infinite if the arithmetic gives out. The steps are those
    of the library's `PRVAccountant`, which has no place for `_TruncatedLoss`.
    """
    losses = [_privacy_loss(release.noise, release.rate) for release in releases]
    counts = [release.count for release in releases]
    delta_error = delta / _DELTA_PARTS
    mesh = error / math.sqrt(sum(counts) / 2 * math.log(12 / delta_error))  # the paper's Theorem 5.5
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # of a rough integral, which the library then checks
        try:
            limit = compute_safe_domain_size(losses, counts, error, delta_error)
            domain = Domain.create_aligned(-limit, limit, mesh)
            truncated = [_TruncatedLoss(loss, domain.t_min(), domain.t_max()) for loss in losses]
            discrete = [CellCentred().discretise(loss, domain) for loss in truncated]
            composition = Heterogeneous(discrete).compute_composition(counts)
            _, _, upper_bound = composition.compute_epsilon(delta, delta_error, error)
        except (AssertionError, RuntimeError, ValueError):
            return math.inf
    return float(upper_bound)


class _PrivacyLoss(PoissonSubsampledGaussianMechanism):
    """The privacy loss of one release. It is the library's, made several times quicker."""

    def __init__(self, noise: float, rate: float) -> None:
        super().__init__(sampling_probability=rate, noise_multiplier=noise)
        self._noise = noise
        self._rate = rate
        self._divergences: dict[float, float] = {}
        self.least = math.log1p(-rate) if rate < 1 else -math.inf

    def cdf(self, loss: Any) -> Any:
        """Return the chance of at most this loss, in float64 where the library takes long doubles."""
        ratio = np.maximum(np.exp(np.float64(loss)) - (1 - self._rate), 0) / self._rate
        score = self._noise * np.log(ratio)
        shift = 0.5 / self._noise
        return self._rate * ndtr(score - shift) + (1 - self._rate) * ndtr(score + shift)

    def rdp(self, alpha: float) -> float:
        """Return the Rényi divergence of that order, and remember it."""
        if alpha not in self._divergences:
            self._divergences[alpha] = float(super().rdp(alpha))
        return self._divergences[alpha]


_privacy_loss = lru_cache(maxsize=1024)(_PrivacyLoss)


class _TruncatedLoss(PrivacyRandomVariableTruncated):
    """A privacy loss within the accountant's domain."""

    def mean(self) -> float:
        """Return the mean loss.

        The library's own integral can step over the least loss, at rates of a tenth and more. It then
        finds that its means disagree, and gives no bound.
        """
        cdf = self.prv.cdf
        lowest = max(self.t_min, self.prv.least)
        at_lowest = cdf(lowest)
        at_highest = cdf(self.t_max)
        positive_part = _integral(lambda loss: at_highest - cdf(loss), self.t_max)
        negative_part = _integral(lambda gain: cdf(-gain) - at_lowest, -lowest)
        return float((positive_part - negative_part) / self.remaining_mass)


def _integral(function: Callable[[float], float], end: float) -> float:
    """Return the integral of the function from zero to `end`."""
    points = _BREAKPOINTS[end > _BREAKPOINTS]
    value, _ = quad(function, 0, end, points=points, epsabs=_INTEGRAL_ERROR, epsrel=0, limit=500)
    return float(value)
