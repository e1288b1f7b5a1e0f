"""Deal a data set out to clients."""

import numpy as np

from simeon.errors import SettingError
from simeon.tasks.classifiers.settings import Data
from simeon.types import Array

_DRAWS = 200  # of a Dirichlet partition, to find one that leaves nobody out


def _cut(indices: Array, shares: Array) -> list[Array]:
    return np.split(indices, np.round(shares.cumsum() / shares.sum() * len(indices)).astype(int)[:-1])


def partition(labels: Array, clients: int, data: Data, seed: int) -> list[Array]:
    """Each client's example indices. No example goes to two clients."""
    count = min(data.examples or len(labels), len(labels))
    if clients > count:
        raise SettingError(f"{count:,} examples cannot give data to {clients:,} clients")
    random = np.random.default_rng([seed, 0xDA7A])
    sizes = random.permutation(np.geomspace(1, data.size_spread, clients))
    order = random.permutation(len(labels))[:count]
    if data.partition == "iid":
        parts = _cut(order, sizes)
    elif data.partition == "sorted":  # McMahan et al., 2017: a few runs of the label-sorted data each
        owners = random.permutation(np.repeat(np.arange(clients), min(data.shards, count)))
        shards = _cut(order[labels[order].argsort(kind="stable")], sizes[owners])
        parts = [np.concatenate([shards[i] for i in mine]) for mine in owners.argsort().reshape(clients, -1)]
    else:  # each class is shared out in proportions drawn from Dirichlet(α)
        classes = [order[labels[order] == label] for label in np.unique(labels[order])]
        for _ in range(_DRAWS):
            cuts = [
                _cut(members, sizes * random.dirichlet(np.full(clients, data.alpha))) for members in classes
            ]
            parts = [np.concatenate(pieces) for pieces in zip(*cuts, strict=True)]
            if all(map(len, parts)):
                break
    if empty := sum(not len(part) for part in parts):
        remedy = "raise data.alpha" if data.partition == "dirichlet" else "lower data.size_spread"
        raise SettingError(
            f"the partition leaves {empty} of {clients} clients without data: {remedy}, or have fewer"
        )
    return parts
