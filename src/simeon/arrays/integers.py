"""Integer and boolean tensors, which are settled by a vote on their own values and not by the rule.

A rule's weights come from the floats. Those say nothing of a client's integers: beside quantised
weights, the only float may be a scale.
"""

import math
from collections.abc import Sequence

import numpy as np

from simeon.arrays.buffers import weighted_median
from simeon.arrays.entries import is_copy
from simeon.types import Array

_OUTLIER_FACTOR = 4  # times the distance from the result within which most clients lie


def vote(sent: Sequence[Array], base: Array | None, seniority: Array | None) -> tuple[Array, list[int]]:
    """Return each element's median, with one vote a client, and the indices of the clients far from it.

    The result is within the range of any majority's values. `seniority` is the clients' votes under a rule
    that holds newcomers back. The base then moves only as far as a majority of those agrees too.
    """
    count = len(sent)
    voters = [*sent, base] if base is not None and count % 2 == 0 else sent  # the base breaks a tie
    distances = np.zeros(len(voters))
    median = weighted_median(voters, np.ones(len(voters)), distances)
    if not distances.any():
        return median, []
    if base is not None and seniority is not None and seniority.min() < seniority.max():
        senior_median = weighted_median(sent, seniority)
        compromise = weighted_median([base, median, senior_median], np.ones(3))
        if not is_copy(compromise, median):
            return compromise, []
    is_counter = math.prod(median.shape) == 1 and (base is None or not is_copy(median, base))
    if is_counter:  # honest clients differ in one as much as their data does
        return median, []
    client_distances = distances[:count]
    typical_distance = np.sort(client_distances)[count // 2]
    outliers = np.flatnonzero(client_distances > _OUTLIER_FACTOR * typical_distance)
    return median, outliers.tolist()
