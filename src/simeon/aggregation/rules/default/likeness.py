"""Clients that move together must not count as independent witnesses.

These steps use distances alone, on a scale where a typical client has variance one.
"""

import numpy as np

from simeon.aggregation.rules.base import shares
from simeon.aggregation.rules.default.voting import Electorate, quantile
from simeon.aggregation.rules.gram import TINY, recentre, squared_distances, zero_diagonal
from simeon.types import Array


def likeness(distances: Array, near: Array, voters: Electorate) -> Array:
    """From 0 to 1 for each pair: do they stand in the same relation to every third client?

    Noise added to a copy moves it away from the original, but leaves those relations as they were.
    """
    centred = recentre(distances / -2, shares(voters.votes * near**2))
    variances = np.maximum(centred.diagonal(), 0) + TINY
    shrink = np.sqrt(np.minimum(1.5 * voters.median(variances) / variances, 1))
    relations = zero_diagonal(centred * shrink * shrink[:, None])
    # Each pair's own entry sits in two different columns, and would count as a difference.
    unlike = np.maximum(squared_distances(relations @ relations.T) - 2 * relations**2, 0)
    # Close honest neighbours also relate alike, but only in proportion to their distance.
    expected = voters.majority(unlike).min() * np.minimum((distances + 0.2) / 1.2, 1) + 1e-12
    alike: Array = np.exp(-(np.minimum(unlike / expected * (voters.slack / 0.03), 10) ** 2))
    return alike


def covariance(distances: Array, voices: Array, near: Array, voters: Electorate) -> Array:
    """Covariances about the honest centre, without knowing where that is.

    Independent clients have distance vᵢ + vⱼ. A median polish fits v so that this holds for most
    pairs, and what is left over is twice their covariance. Medians resist a minority.
    """
    weights = voters.votes * voices * near
    pull = distances @ (centre := shares(weights * near**2))
    variances = pull - centre @ pull / 2
    for _ in range(3):
        variances = (variances + quantile(distances - variances, weights, hollow=True)) / 2
    variances = np.maximum(variances, 1e-3)
    usual = voters.median(variances)
    shrink = np.sqrt(np.minimum(12 * usual / variances, 1) / (2 * usual))  # one wild round must not stick
    found: Array = (variances + variances[:, None] - distances) * shrink * shrink[:, None]
    return found


def credibility(covariance: Array, voices: Array, voters: Electorate) -> Array:
    """The paper's idea, that a large variance earns a small weight, with allies' covariance added in.

    The variance has a floor and the result a ceiling, so nobody gains by sitting at the centre.
    """
    variances = np.maximum(covariance.diagonal(), 0.7 * voters.median(covariance.diagonal()))
    pull = (variances + zero_diagonal(np.maximum(covariance, 0)) @ voices) / variances**0.6
    found: Array = np.minimum(1.13 * voters.slack**0.5 * voters.median(pull) / pull, 1) ** 2
    return found


def faction(covariance: Array, voters: Electorate) -> Array:
    """Marks down pairs whose correlation is far outside what the cohort shows by chance.

    This is what stops a backdoor, which needs only a little weight, where the data is evenly mixed.
    """
    deviations = np.sqrt(np.maximum(covariance.diagonal(), 0.1 * voters.median(covariance.diagonal())))
    correlations = zero_diagonal(covariance / deviations / deviations[:, None])
    chance = voters.slack * voters.median(abs(correlations).max(1)) + 1e-3  # a typical client's closest tie
    found: Array = 1 / (1 + (np.maximum(correlations / chance - 2.5, 0) ** 2).sum(1) * 5)
    return found
