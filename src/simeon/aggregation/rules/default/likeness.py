"""Clients that move together must not count as independent witnesses.

These steps use squared distances alone, on a scale where a typical client has variance one.
`nearness` is the trust that the step `reach` gave, and `voices` that which the step `copies` gave.
"""

import numpy as np

from simeon.aggregation.clipping import clipping_factors
from simeon.aggregation.rules.base import shares
from simeon.aggregation.rules.default.voting import Electorate, quantile
from simeon.aggregation.rules.gram import TINY, recentre, squared_distances, zero_diagonal
from simeon.types import Array

_RELATION_CLIP = 1.5  # times the median variance, to which a client is clipped before relations are compared
_NEIGHBOUR_FLOOR = 0.2  # added to a pair's distance, so that even the closest are expected to differ
_NEIGHBOUR_RANGE = 1.2  # that sum, from which a pair is expected to differ as much as any
_LEAST_EXPECTED = 1e-12
_COPY_WIDTH = 0.03  # the share of the expected difference at which likeness has fallen to 1/e
_MOST_WIDTHS = 10  # past which likeness is as good as zero, and must not underflow

_POLISH_STEPS = 3
_LEAST_VARIANCE = 1e-3
_VARIANCE_CLIP = 12  # times the median variance, so that one wild round does not stick

_CREDIBILITY_FLOOR = 0.7  # of the median variance; a lesser one earns nothing more
_PULL_EXPONENT = 0.6  # of the variance by which a client's pull is divided
_PULL_TOLERANCE = 1.13  # times the median pull, up to which a client keeps full trust

_CORRELATION_FLOOR = 0.1  # of the median variance, so that the quiet do not correlate by chance
_LEAST_CHANCE = 1e-3
_FACTION_THRESHOLD = 2.5  # times a typical client's strongest correlation
_FACTION_PENALTY = 5  # on the squared excess over that


def likeness(distances: Array, nearness: Array, voters: Electorate) -> Array:
    """Return, from 0 to 1 for each pair, how far they stand in the same relation to every third client.

    Noise added to a copy moves it away from the original, but leaves those relations as they were.
    """
    centred = recentre(distances / -2, shares(voters.votes * nearness**2))
    variances = np.maximum(centred.diagonal(), 0) + TINY
    shrink = np.sqrt(clipping_factors(variances, _RELATION_CLIP * float(voters.median(variances))))
    relations = zero_diagonal(centred * shrink * shrink[:, None])
    # Each pair's own entry sits in two different columns, and would count as a difference.
    differences = np.maximum(squared_distances(relations @ relations.T) - 2 * relations**2, 0)
    # Close honest neighbours also relate alike, but only in proportion to their distance.
    separation = np.minimum((distances + _NEIGHBOUR_FLOOR) / _NEIGHBOUR_RANGE, 1)
    expected = voters.majority(differences).min() * separation + _LEAST_EXPECTED
    widths = np.minimum(differences / expected * (voters.slack / _COPY_WIDTH), _MOST_WIDTHS)
    pair_likeness: Array = np.exp(-(widths**2))
    return pair_likeness


def copies(current_likeness: Array, mean_likeness: Array) -> Array:
    """Return each client's share of a voice: those that are alike, now or as a habit, have one in all."""
    voices: Array = 1 / np.maximum(current_likeness, mean_likeness).sum(1)
    return voices


def covariance(distances: Array, voices: Array, nearness: Array, voters: Electorate) -> Array:
    """Return the covariances about the honest centre, without knowing where that is.

    Independent clients have distance vᵢ + vⱼ. A median polish fits v so that this holds for most
    pairs, and what is left over is twice their covariance. Medians resist a minority.
    """
    weights = voters.votes * voices * nearness
    centre = shares(weights * nearness**2)
    mean_distances = distances @ centre
    variances = mean_distances - centre @ mean_distances / 2
    for _ in range(_POLISH_STEPS):
        variances = (variances + quantile(distances - variances, weights, skip_diagonal=True)) / 2
    variances = np.maximum(variances, _LEAST_VARIANCE)
    usual_variance = float(voters.median(variances))
    shrink = np.sqrt(clipping_factors(variances, _VARIANCE_CLIP * usual_variance) / (2 * usual_variance))
    covariances: Array = (variances + variances[:, None] - distances) * shrink * shrink[:, None]
    return covariances


def credibility(covariances: Array, voices: Array, voters: Electorate) -> Array:
    """Return trust by the paper's idea that a large variance earns little, with allies' covariance added in.

    The variance has a floor and the result a ceiling, so nobody gains by sitting at the centre.
    """
    variances = _floored_variances(covariances, _CREDIBILITY_FLOOR, voters)
    with_allies = zero_diagonal(np.maximum(covariances, 0)) @ voices
    pull = (variances + with_allies) / variances**_PULL_EXPONENT
    tolerated_pull = _PULL_TOLERANCE * voters.slack**0.5 * voters.median(pull)
    trust: Array = np.minimum(tolerated_pull / pull, 1) ** 2
    return trust


def faction(covariances: Array, voters: Electorate) -> Array:
    """Return trust that is low for pairs whose correlation is far outside what the cohort shows by chance.

    This is what stops a backdoor, which needs only a little weight, where the data is evenly mixed.
    """
    deviations = np.sqrt(_floored_variances(covariances, _CORRELATION_FLOOR, voters))
    correlations = zero_diagonal(covariances / deviations / deviations[:, None])
    closest_ties = abs(correlations).max(1)
    chance = voters.slack * voters.median(closest_ties) + _LEAST_CHANCE
    excess = np.maximum(correlations / chance - _FACTION_THRESHOLD, 0)
    trust: Array = 1 / (1 + (excess**2).sum(1) * _FACTION_PENALTY)
    return trust


def _floored_variances(covariances: Array, floor: float, voters: Electorate) -> Array:
    """Return the variances, with none under that share of their median."""
    variances: Array = np.maximum(covariances.diagonal(), floor * voters.median(covariances.diagonal()))
    return variances
