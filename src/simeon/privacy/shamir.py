"""Shamir's secret sharing (1979), over a prime field.

A secret is the value at zero of a random polynomial, and a share is its value at another point. Any
`threshold` shares fix the polynomial. Fewer leave every secret equally likely, which is true in a
field and false over the integers.

>>> shares = split(10, threshold=3, points=[1, 2, 3, 4])
>>> combine({x: shares[x] for x in (1, 3, 4)})
10
"""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from math import prod

from simeon.errors import SettingError

PRIME = 2**255 - 19


def evaluate(coefficients: Sequence[int], point: int, prime: int = PRIME) -> int:
    """Return a polynomial's value at a point. The first coefficient is the constant term."""
    value = 0
    for coefficient in reversed(coefficients):
        value = (value * point + coefficient) % prime
    return value


def split(secret: int, threshold: int, points: Iterable[int], prime: int = PRIME) -> dict[int, int]:
    """Return the secret's share at each point. Raises a SettingError if the sharing would be unsound."""
    points = list(points)
    if not 0 <= secret < prime:
        raise SettingError("the secret must be an element of the field")
    distinct_points = {point % prime for point in points} - {0}
    if len(distinct_points) < len(points):
        raise SettingError("the points must differ, and none may be zero, where the secret is")
    if not 0 < threshold <= len(points):
        raise SettingError(f"the threshold must be from 1 to the number of shares, {len(points)}")
    coefficients = [secret, *(secrets.randbelow(prime) for _ in range(threshold - 1))]
    return {point: evaluate(coefficients, point, prime) for point in points}


@lru_cache(maxsize=256)
def lagrange(points: tuple[int, ...], at: int = 0, prime: int = PRIME) -> tuple[int, ...]:
    """Return the weights that turn a polynomial's values at `points` into its value `at`."""
    weights = []
    for point in points:
        others = [other for other in points if other != point]
        numerator = prod(at - other for other in others)
        denominator = prod(point - other for other in others)
        weights.append(numerator * pow(denominator, -1, prime) % prime)
    return tuple(weights)


def combine(shares: Mapping[int, int], prime: int = PRIME) -> int:
    """Return the secret, from at least as many shares as its threshold. From fewer, it means nothing."""
    weights = lagrange(tuple(shares), 0, prime)
    return sum(weight * share for weight, share in zip(weights, shares.values(), strict=True)) % prime
