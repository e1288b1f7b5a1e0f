"""Alter a rule's plan, where that is needed, so that its result isolates no site.

Colluding sites know their own updates and can subtract them. With the coordinator dropping honest sites,
they can also outvote the rest and so choose the rule's weights. Nobody knows which sites they are. So the
c + k largest weights must be comparable: whichever c sites collude, k honest ones are then among those.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from simeon.aggregation.rules.base import Cohort, Plan, Weighted, shares
from simeon.errors import RefusalError
from simeon.privacy.protocol import joined
from simeon.types import Array

WEIGHT_RATIO = 2  # of the largest weight to each of those c + k
LENGTH_RATIO = 4  # the same for what an update adds to the sum: its weight times its length
_RANKING_RATIO = 2  # the same for lengths under rules that cannot give a long update less weight
_PURPOSE = "so that the result isolates no site,"
_SLACK = 1 + 1e-9  # so that rounding alone alters no plan
_VANISHING = 2.0**-60  # a length that counts as zero, or some factors would underflow float32 and others not
_NEGLIGIBLE = 1e-3  # of the largest weight


@dataclass(frozen=True)
class Spread:
    """A plan whose result is safe to release."""

    plan: Plan
    weights: Array | None
    """Each site's share, before any update is shortened. None if the plan ranks coordinates."""
    note: str | None
    """What was altered, if anything. It tells of single updates, so it is not for the coordinator."""


def spread(plan: Plan, cohort: Cohort, lengths: Array, count: int) -> Spread:
    """Make `count` of the updates comparable in the plan's result. `lengths` are their L2 norms.

    A plan that ranks coordinates cannot shorten updates, so apply `ranking_factors` before the rule runs.
    """
    if isinstance(plan, Weighted):
        return _spread_sum(plan, cohort, lengths, count)
    mixing = np.eye(len(cohort)) if plan.mixing is None else plan.mixing
    # The values nearest a median are those of the shortest updates, which hide nothing of longer ones.
    short = int((lengths < _nth_largest(lengths, count) / _RANKING_RATIO).sum())
    keep = _enough_ranks(mixing, plan.keep, count + short)
    if keep == plan.keep:
        return Spread(plan, None, None)
    if keep is not None:
        note = f"{_PURPOSE} each coordinate is the mean of the {keep} values nearest its median"
        return Spread(replace(plan, keep=keep, nearest=True), None, note)
    # The mixing depends on the updates, so a refusal here would tell of them.
    mean = _spread_sum(Weighted(mixing.mean(0)), cohort, lengths, count)
    return replace(mean, note=f"{_PURPOSE} a weighted mean took the place of ranking coordinates")


def ranking_factors(lengths: Array, count: int) -> Array:
    """What to multiply each update by, so that none is much longer than the `count` longest.

    Else colluders' huge values could swallow the others' in rounding and then cancel, leaving one site's.
    """
    return _shortening(lengths, _RANKING_RATIO * _nth_largest(lengths, count))


def still_spread(weights: Array, lengths: Array, count: int) -> bool:
    """Whether weights that have been rounded leave `count` updates with comparable parts in the sum."""
    added = weights * lengths
    return bool(added.max() <= 1.01 * LENGTH_RATIO * _nth_largest(added, count))


def shortening_note(factors: Array) -> str | None:
    count = int((factors < 1).sum())
    if not count:
        return None
    least = f"{factors.min():.2g} of their length"
    return f"{_PURPOSE} {count} of the updates were shortened, to as little as {least}"


def _spread_sum(plan: Weighted, cohort: Cohort, lengths: Array, count: int) -> Spread:
    if plan.coefficients.min() < 0 or not plan.coefficients.sum() > 0:
        raise RefusalError("the rule's plan is not a weighted sum of the updates")
    weights = plan.coefficients
    raised = np.zeros(len(weights), bool)
    levelling = None
    if weights.max() > _SLACK * WEIGHT_RATIO * _nth_largest(weights, count):
        weights, raised = _levelled(weights, cohort, count)
        levelling = f"{_PURPOSE} the {count} largest weights were brought within a factor of {WEIGHT_RATIO}"
    added = weights * lengths
    least = _nth_largest(added, count)
    factors = _shortening(added, LENGTH_RATIO * least)
    if 2 * least >= _VANISHING:  # the rule did not want the raised sites, so they add as little as counts
        factors[raised] = _shortening(added, 2 * least)[raised]
    note = joined(levelling, shortening_note(factors))
    return Spread(replace(plan, coefficients=weights * factors), shares(weights), note)


def _shortening(lengths: Array, most: float) -> Array:
    """Factors that bring the lengths over `most` down to the power of two at or below it.

    A site can read its own factor off the result, and `most` itself would be another site's exact length.
    """
    if most < _VANISHING:
        return np.where(lengths > 0, 0.0, 1.0)
    target = 2.0 ** math.floor(math.log2(most * _SLACK))
    factors: Array = np.divide(target, lengths, out=np.ones(len(lengths)), where=lengths > _SLACK * most)
    return factors


def _nth_largest(values: Array, n: int) -> float:
    return float(np.sort(values)[-n])


def _levelled(weights: Array, cohort: Cohort, count: int) -> tuple[Array, Array]:
    """Lower the few that stand out, and raise only as many as are lacking. The sum stays the same.

    It also returns which were raised.
    """
    gram = cohort.gram
    distances = gram.deviations(np.pad(shares(weights), (0, len(gram) - len(weights))))[: len(weights)]
    # Of sites with equal weights, the nearest to the rule's result go first. Rounded, so that machines agree.
    nearness = np.round(distances / (distances.max() or 1), 9)
    chosen = np.lexsort((nearness, -np.round(weights / weights.max(), 9)))[:count]
    floor = max(
        weights[chosen].min(),
        float(np.median(weights[chosen])) / WEIGHT_RATIO,
        weights.max() * _NEGLIGIBLE,
    )
    levelled: Array = np.minimum(weights, WEIGHT_RATIO * floor)
    levelled[chosen] = np.maximum(levelled[chosen], floor)
    return levelled * (weights.sum() / levelled.sum()), levelled > _SLACK * weights


def _enough_ranks(mixing: Array, least: int, count: int) -> int | None:
    """The fewest of each coordinate's mixed values, from `least` up, that surely rest on `count` sites."""
    # A row that sums to less than one only shortens its update.
    mixing = mixing / np.maximum(mixing.sum(1, keepdims=True), np.finfo(float).tiny)
    lowest = np.sort(mixing, axis=0)
    widest = int(np.count_nonzero(mixing, axis=1).max())
    for keep in range(least, len(mixing) + 1):
        if _comparable(lowest, keep, min(mixing.shape[1], keep * widest), count):
            return keep
    return None


def _comparable(lowest: Array, keep: int, reached: int, count: int) -> bool:
    """Whether `count` sites have comparable weights in the mean of any `keep` rows of a mixing matrix.

    `lowest` has that matrix's columns, each sorted. The rows touch `reached` sites at most.
    """
    if reached < count:
        return False
    most = lowest[-keep:].mean(0).max()
    each_has = _nth_largest(lowest[:keep].mean(0), count)
    left_over = (1 - (count - 1) * most) / (reached - count + 1)  # once the larger ones have all they can
    return bool(most <= _SLACK * WEIGHT_RATIO * max(each_has, left_over))
