"""Deal a data set's training examples out to sites."""

import numpy as np

from simeon.errors import SettingError
from simeon.tasks.classifiers.settings import Data
from simeon.types import Array

_DIRICHLET_DRAWS = 200  # to find a partition that leaves nobody out
_RANDOM_STREAM = 0xDA7A  # sets these draws apart from others of the same seed


def partition(labels: Array, sites: int, settings: Data, seed: int) -> list[Array]:
    """Return each site's rows. No row goes to two sites.

    Raises a SettingError if some site would get none.
    """
    count = min(settings.examples or len(labels), len(labels))
    if sites > count:
        raise SettingError(f"{count:,} examples cannot give data to {sites:,} clients")
    random = np.random.default_rng([seed, _RANDOM_STREAM])
    sizes = random.permutation(np.geomspace(1, settings.size_spread, sites))
    rows = random.permutation(len(labels))[:count]
    if settings.partition == "iid":
        parts = _split(rows, sizes)
    elif settings.partition == "sorted":
        parts = _sorted_shards(rows, labels, sizes, min(settings.shards, count), random)
    else:
        parts = _dirichlet(rows, labels, sizes, settings.alpha, random)
    empty = sum(len(part) == 0 for part in parts)
    if empty:
        remedy = "raise data.alpha" if settings.partition == "dirichlet" else "lower data.size_spread"
        raise SettingError(
            f"the partition leaves {empty} of {sites} clients without data: {remedy}, or have fewer"
        )
    return parts


def _split(rows: Array, sizes: Array) -> list[Array]:
    """Cut the rows into runs whose lengths are in proportion to the sizes."""
    ends = np.round(sizes.cumsum() / sizes.sum() * len(rows)).astype(int)
    return np.split(rows, ends[:-1])


def _sorted_shards(
    rows: Array, labels: Array, sizes: Array, shards_each: int, random: np.random.Generator
) -> list[Array]:
    """Give each site a few runs of the label-sorted rows (McMahan et al., 2017)."""
    owners = random.permutation(np.repeat(np.arange(len(sizes)), shards_each))
    shards = _split(rows[labels[rows].argsort(kind="stable")], sizes[owners])
    parts = []
    for site_shards in owners.argsort().reshape(len(sizes), -1):
        parts.append(np.concatenate([shards[index] for index in site_shards]))
    return parts


def _dirichlet(
    rows: Array, labels: Array, sizes: Array, alpha: float, random: np.random.Generator
) -> list[Array]:
    """Share each class out in proportions that are drawn from Dirichlet(α)."""
    classes = [rows[labels[rows] == label] for label in np.unique(labels[rows])]
    concentration = np.full(len(sizes), alpha)
    for _ in range(_DIRICHLET_DRAWS):
        by_class = [_split(class_rows, sizes * random.dirichlet(concentration)) for class_rows in classes]
        parts = [np.concatenate(pieces) for pieces in zip(*by_class, strict=True)]
        if all(len(part) for part in parts):
            break
    return parts
