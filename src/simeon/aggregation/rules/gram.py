"""The geometry of a round's updates, which is all that most rules need."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simeon.types import Array

TINY = 1e-200  # stands in for zero under a division


def squared_distances(products: Array) -> Array:
    squares = products.diagonal()
    distances: Array = np.maximum(squares[:, None] + squares - 2 * products, 0)
    return distances


def zero_diagonal(matrix: Array) -> Array:
    """In place."""
    matrix.flat[:: len(matrix) + 1] = 0
    return matrix


def recentre(products: Array, weights: Array) -> Array:
    """Inner products about the mean under `weights`, which sum to one."""
    pull = products @ weights
    centred: Array = products - pull[:, None] - (pull - weights @ pull)
    return centred


def majority_radii(distances: Array) -> Array:
    """For each point, the squared radius of the smallest ball around it that holds a majority."""
    middle = len(distances) // 2
    return np.partition(distances, middle, axis=1)[:, middle]


@dataclass(frozen=True)
class Gram:
    """Inner products of n updates.

    `points` holds them about some centre near the updates, with the origin (the base model, or
    zero) as an extra last point. Distances then keep their digits however far off the origin is.
    """

    points: Array

    @classmethod
    def of(cls, updates: Array) -> "Gram":
        """From an (n, d) array, in float64: for trying out a rule on small data."""
        points = np.vstack([updates, np.zeros_like(updates[:1])]) - np.median(updates, axis=0).astype(float)
        return cls(points @ points.T)

    def __len__(self) -> int:
        return len(self.points) - 1

    @property
    def local(self) -> Array:
        """Inner products about the centre: right for all that does not depend on the origin."""
        return self.points[:-1, :-1]

    @cached_property
    def products(self) -> Array:
        """⟨uᵢ, uⱼ⟩."""
        origin = self.points[-1]
        products: Array = self.local - origin[:-1, None] - (origin[:-1] - origin[-1])
        return products

    @cached_property
    def norms(self) -> Array:
        """‖uᵢ‖."""
        norms: Array = np.sqrt(np.maximum(self.products.diagonal(), 0))
        return norms

    @cached_property
    def distances(self) -> Array:
        """‖uᵢ − uⱼ‖²."""
        return squared_distances(self.local)

    def deviations(self, weights: Array) -> Array:
        """‖uᵢ − Σ wⱼuⱼ‖², for weights that sum to one."""
        pull = self.local @ weights
        deviations: Array = np.maximum(self.local.diagonal() - 2 * pull + weights @ pull, 0)
        return deviations

    def mixed(self, mixing: Array) -> "Gram":
        """The geometry of `mixing @ updates`. Updates past its last column are carried along."""
        (m, n), rest = mixing.shape, len(self.points) - mixing.shape[1]
        affine = np.zeros((m + rest, n + rest))
        affine[:m, :n], affine[m:, n:] = mixing, np.eye(rest)
        affine[:m, -1] = remainder(mixing)
        points = affine @ self.points @ affine.T
        return Gram((points + points.T) / 2)


def remainder(coefficients: Array) -> Array:
    """The share that coefficients leave to the origin: exactly zero where they sum to one."""
    left = 1 - coefficients.sum(-1)
    share: Array = np.where(abs(left) < 1e-13, 0, left)
    return share
