"""A penalty on roughness."""

import math
from functools import lru_cache

import numpy as np

from dtensor import options
from dtensor.kernels.products import Array
from dtensor.objectives.constraints import Constraint, Signed, row_by_row, shapes


class Smooth(Signed):
    """Adds `strength` times the squared differences of each component along the mode.

    Parameters
    ----------
    strength : float
        Under least squares it has no units, and evens out about strength^(1 / (2 · order))
        neighbours on each side.
    order : int
        Of the differences. The default leaves straight lines free, and 1 only constants.
    """

    weighs = charges = True

    def __init__(self, strength: float, order: int = 2) -> None:
        self.strength = options.number(strength, "strength")
        self.order = options.integer(order, "order")

    def project(self, columns: Array) -> Array:
        return np.maximum(columns, 0) if self.nonnegative else columns

    def nearest(self, column: Array, component: int, curvature: Array) -> Array:
        bands = self.strength * _bands(column.shape[-1], self.order)
        curvature = np.maximum(curvature, 1e-13 * bands.max())  # or rounding makes it singular
        return row_by_row(shapes().smooth, column, curvature, bands, self.nonnegative)

    def pull(self, factor: Array) -> Array:
        differences = np.diff(factor, self.order, axis=-2)
        padded = np.zeros((*factor.shape[:-2], factor.shape[-2] + self.order, factor.shape[-1]))
        padded[..., self.order : -self.order, :] = differences
        return (-1) ** self.order * self.strength * np.diff(padded, self.order, axis=-2)

    def times(self, factor: float) -> Constraint:
        scaled = Smooth(self.strength * factor, self.order)
        return scaled.and_nonnegative() if self.nonnegative else scaled

    def check(self, size: int, rank: int, mode: str) -> None:
        if size <= self.order:
            raise ValueError(f"{self!r} needs more than {self.order} indices; {mode} has {size}.")


@lru_cache(8)
def _bands(size: int, order: int) -> Array:
    """Of DᵀD, for the matrix D that takes differences, as `kernels.shapes.smooth` wants them."""
    stencil = [(-1) ** k * math.comb(order, k) for k in range(order + 1)]
    bands = np.zeros((size, order + 1))
    for i, a in enumerate(stencil):
        for j, b in enumerate(stencil[: i + 1]):
            bands[i : size - order + i, i - j] += a * b
    return bands
