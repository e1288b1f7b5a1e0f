"""The geometry of a round's updates, which is all that most rules need."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simeon.types import Array

TINY = 1e-200  # stands in for zero under a division
_ROUNDING = 1e-13  # by which coefficients may miss a sum of one


def squared_distances(products: Array) -> Array:
    """Return the squared distance between each pair of points, from their inner products."""
    squares = products.diagonal()
    distances: Array = np.maximum(squares[:, None] + squares - 2 * products, 0)
    return distances


def zero_diagonal(matrix: Array) -> Array:
    """Set a square matrix's diagonal to zero, in place, and return the matrix."""
    matrix.flat[:: len(matrix) + 1] = 0
    return matrix


def recentre(products: Array, weights: Array) -> Array:
    """Return the inner products about the mean under `weights`, which sum to one."""
    with_mean = products @ weights
    centred: Array = products - with_mean[:, None] - (with_mean - weights @ with_mean)
    return centred


def majority_radii(distances: Array) -> Array:
    """Return, for each point, the squared radius of the smallest ball around it that holds a majority."""
    middle = len(distances) // 2
    return np.partition(distances, middle, axis=1)[:, middle]


@dataclass(frozen=True)
class Gram:
    """The inner products of n updates u₁, …, uₙ.

    Attributes:
        points: The products about some centre near the updates, with the origin (the base model, or
            zero) as an extra last point. Distances then keep their digits however far off the origin is.
    """

    points: Array

    @classmethod
    def of(cls, updates: Array) -> "Gram":
        """Return the Gram matrix of an (n, d) array, in float64, for trying out a rule on small data."""
        centre = np.median(updates, axis=0).astype(float)
        points = np.vstack([updates, np.zeros_like(updates[:1])]) - centre
        return cls(points @ points.T)

    def __len__(self) -> int:
        return len(self.points) - 1

    @property
    def local(self) -> Array:
        """The inner products about the centre, which serve for all that does not depend on the origin."""
        return self.points[:-1, :-1]

    @cached_property
    def products(self) -> Array:
        """The n×n inner products ⟨uᵢ, uⱼ⟩."""
        origin = self.points[-1]
        products: Array = self.local - origin[:-1, None] - (origin[:-1] - origin[-1])
        return products

    @cached_property
    def norms(self) -> Array:
        """The updates' lengths ‖uᵢ‖."""
        norms: Array = np.sqrt(np.maximum(self.products.diagonal(), 0))
        return norms

    @cached_property
    def distances(self) -> Array:
        """The n×n squared distances ‖uᵢ − uⱼ‖²."""
        return squared_distances(self.local)

    def deviations(self, weights: Array) -> Array:
        """Return each squared distance to the weighted mean, ‖uᵢ − Σ wⱼuⱼ‖², for weights that sum to one."""
        with_mean = self.local @ weights
        deviations: Array = np.maximum(self.local.diagonal() - 2 * with_mean + weights @ with_mean, 0)
        return deviations

    def mixed(self, mixing: Array) -> "Gram":
        """Return the Gram matrix of `mixing @ updates`. Updates past its last column are carried along."""
        rows, columns = mixing.shape
        carried = len(self.points) - columns
        affine = np.zeros((rows + carried, columns + carried))
        affine[:rows, :columns] = mixing
        affine[rows:, columns:] = np.eye(carried)
        affine[:rows, -1] = remainder(mixing)
        points = affine @ self.points @ affine.T
        return Gram((points + points.T) / 2)


def remainder(coefficients: Array) -> Array:
    """Return the share that coefficients leave to the origin: exactly zero where they sum to one."""
    shortfall = 1 - coefficients.sum(-1)
    share: Array = np.where(abs(shortfall) < _ROUNDING, 0, shortfall)
    return share
