"""What releases cost in privacy, and the noise that a budget allows.

Two accountants give upper bounds: Rényi's, which is quick, and that of privacy random variables (PRV),
which is tight. Neither needs torch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from scipy.optimize import brentq

from simeon.errors import SettingError
from simeon.privacy.dp.accountants import GaussianReleases, prv_epsilon, renyi_epsilon

Distribution = Literal["gaussian", "skellam"]
EventKind = Literal["gaussian", "skellam", "response"]

_PRECISION = 0.002  # of ε and of the noise, relative
_PRV_LEAST_EPSILON = 0.001  # below this, the PRV accountant's own error is larger than ε
_PRV_MOST_EPSILON = 400  # above this, its exponentials overflow

_LEAST_LOG_NOISE = -4
_MOST_NOISE = 1e7
_LEAST_EPSILON = 1e-9  # so that its logarithm is finite
_REFINEMENTS = 8  # of the noise, under the tight bound
_LARGEST_STEP = 0.3  # in the logarithm of the noise
_FIRST_SLOPE = -1.5  # a guess at how log ε falls with the logarithm of the noise
_FLATTEST_SLOPE = -0.3


@dataclass(frozen=True, order=True)
class Event:
    """A number of like releases of private data.

    Attributes:
        kind: Gaussian noise, Skellam noise or randomised response.
        noise: The standard deviation over the sensitivity or, for randomised response, ε itself.
        rate: The chance that a record is in a release, where that is secret.
        count: How many releases there are.
    """

    kind: EventKind
    noise: float
    rate: float = 1.0
    count: int = 1

    def __post_init__(self) -> None:
        if not (0 < self.noise < math.inf and 0 < self.rate <= 1 and self.count >= 0):
            raise SettingError(f"{self} is no release")


@lru_cache(maxsize=4096)
def epsilon(events: tuple[Event, ...], delta: float) -> float:
    """Return an upper bound on the ε of all the events together, at that δ."""
    pure_epsilon = sum(event.noise * event.count for event in events if event.kind == "response")
    noisy_events = [event for event in events if event.kind != "response" and event.count]
    if not noisy_events:
        return pure_epsilon
    # Skellam noise is drawn so wide that its Rényi divergences are at most those of Gaussian noise.
    releases = [GaussianReleases(event.noise, event.rate, event.count) for event in noisy_events]
    bound = renyi_epsilon(releases, delta)
    all_gaussian = all(event.kind == "gaussian" for event in noisy_events)
    if all_gaussian and _PRV_LEAST_EPSILON < bound < _PRV_MOST_EPSILON:
        bound = min(bound, prv_epsilon(releases, delta, error=_PRECISION * max(bound, 1)))
    return pure_epsilon + bound


@lru_cache(maxsize=1024)
def calibrate(kind: Distribution, budget: float, delta: float, rate: float, count: int) -> float:
    """Return nearly the least noise at which `count` releases keep within the ε of `budget`.

    Raises a SettingError if no noise is enough.
    """

    def log_ratio(spent: float) -> float:
        return math.log(max(spent, _LEAST_EPSILON) / budget)

    def renyi_excess(log_noise: float) -> float:
        return log_ratio(renyi_epsilon([GaussianReleases(math.exp(log_noise), rate, count)], delta))

    def tight_excess(noise: float) -> float:
        return log_ratio(epsilon((Event(kind, noise, rate, count),), delta))

    if renyi_excess(math.log(_MOST_NOISE)) > 0:
        raise SettingError(f"no noise reaches ε = {budget:g} with δ = {delta:g}: raise one of them")
    log_noise = brentq(renyi_excess, _LEAST_LOG_NOISE, math.log(_MOST_NOISE), xtol=_PRECISION)
    return _refine(math.exp(log_noise + _PRECISION), tight_excess)


def _refine(safe_noise: float, excess_at: Callable[[float], float]) -> float:
    """Lower a noise that is known to be safe by the secant method, and return the least that was safe.

    `excess_at` gives the logarithm of ε over the budget. It is slow, so it is called only a few times.
    """
    noise = safe_noise
    slope = _FIRST_SLOPE
    excess = excess_at(noise)
    for _ in range(_REFINEMENTS):
        if -3 * _PRECISION < excess <= 0:
            break
        step = max(min((-_PRECISION - excess) / slope, _LARGEST_STEP), -_LARGEST_STEP)
        noise *= math.exp(step)
        previous_excess = excess
        excess = excess_at(noise)
        slope = min((excess - previous_excess) / step, _FLATTEST_SLOPE)
        if excess <= 0:
            safe_noise = min(safe_noise, noise)
    return safe_noise
