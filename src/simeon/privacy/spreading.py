"""Alter a rule's plan, where that is needed, so that its result isolates no site.

Colluding sites know their own updates and can subtract them. With the coordinator dropping honest sites,
they can also outvote the rest and so choose the rule's weights. Nobody knows which sites they are. So the
c + k largest weights must be comparable: whichever c sites collude, k honest ones are then among those.
"""

from dataclasses import dataclass, replace

import numpy as np

from simeon.errors import RefusalError
from simeon.rules.base import Cohort, Plan, Ranked, Weighted, shares
from simeon.types import Array

WEIGHT_RATIO = 2  # of the largest weight to each of those c + k
LENGTH_RATIO = 4  # the same for what an update adds to the sum: its weight times its length
_SLACK = 1 + 1e-9  # so that rounding alone alters no plan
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
    """Make `count` of the updates comparable in the plan's result. `lengths` are their L2 norms."""
    if isinstance(plan, Ranked):
        return _spread_ranks(plan, len(cohort), count)
    return _spread_sum(plan, cohort, lengths, count)


def _spread_sum(plan: Weighted, cohort: Cohort, lengths: Array, count: int) -> Spread:
    if plan.coefficients.min() < 0 or not plan.coefficients.sum() > 0:
        raise RefusalError("the rule's plan is not a weighted sum of the updates")
    changes = []
    weights = plan.coefficients
    if weights.max() > _SLACK * WEIGHT_RATIO * _nth_largest(weights, count):
        weights = _levelled(weights, cohort, count)
        changes.append(f"the {count} largest weights were brought within a factor of {WEIGHT_RATIO}")
    added = weights * lengths
    most = LENGTH_RATIO * _nth_largest(added, count)
    too_long = added > _SLACK * most
    factors = np.divide(most, added, out=np.ones(len(added)), where=too_long)
    if too_long.any():
        changes.append(f"{too_long.sum()} of the updates were shortened, to as little as {factors.min():.2g}")
    note = f"so that the sum isolates no site, {' and '.join(changes)}" if changes else None
    return Spread(replace(plan, coefficients=weights * factors), shares(weights), note)


def _nth_largest(values: Array, n: int) -> float:
    return float(np.sort(values)[-n])


def _levelled(weights: Array, cohort: Cohort, count: int) -> Array:
    """Lower the few that stand out, and raise only as many as are lacking. The sum stays the same."""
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
    levelled *= weights.sum() / levelled.sum()
    return levelled


def _spread_ranks(plan: Ranked, sites: int, count: int) -> Spread:
    """Average more of each coordinate's values, taking those nearest the median."""
    mixing = np.eye(sites) if plan.mixing is None else plan.mixing
    # A row that sums to less than one only shortens its update.
    mixing = mixing / np.maximum(mixing.sum(1, keepdims=True), np.finfo(float).tiny)
    lowest = np.sort(mixing, axis=0)
    widest = int(np.count_nonzero(mixing, axis=1).max())
    for keep in range(plan.keep, len(mixing) + 1):
        if _comparable(lowest, keep, min(sites, keep * widest), count):
            if keep == plan.keep:
                return Spread(plan, None, None)
            note = (
                f"so that the result isolates no site, each coordinate is the mean of the {keep} values "
                "nearest its median"
            )
            return Spread(replace(plan, keep=keep, nearest=True), None, note)
    raise RefusalError(f"the rule's result would rest on fewer than {count} sites")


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
