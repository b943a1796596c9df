"""The constraints and penalties of a CP fit, and the update of a factor under them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array
from dtensor.solvers.rows import hals, held_back, least_squares


@dataclass(frozen=True)
class Penalties:
    """The objective is ‖X − M‖² plus `cost`, over models that meet the constraints."""

    nonnegative: tuple[int, ...] = ()
    fixed: tuple[int, ...] = ()
    ridge: float | None = None
    """On the squared norms of the factors, each component's weight spread evenly over them."""
    l1: tuple[float, ...] = ()
    """For each mode, on the 1-norm of its factor with the weights multiplied in."""

    def __bool__(self) -> bool:
        return bool(self.nonnegative or self.fixed or self.ridge or any(self.l1))

    def in_units(self, scale: float, order: int) -> "Penalties":
        """For the data times `scale`."""
        ridge = self.ridge and self.ridge * scale ** (1 - 1 / order) * scale ** (1 - 1 / order)
        return Penalties(self.nonnegative, self.fixed, ridge, tuple(p * scale for p in self.l1))

    def cost(self, model: Kruskal) -> float:
        weights, factors = model
        cost = (self.ridge or 0) * len(factors) * np.sum(weights ** (2 / len(factors)))
        return float(cost + weights @ self._sparsity(factors) if any(self.l1) else cost)

    def _sparsity(self, factors: Sequence[Array], but: int = -1) -> Array:
        terms = [
            p * np.abs(f).sum(axis=0) * (m != but) for m, (p, f) in enumerate(zip(self.l1, factors))
        ]
        return np.sum(terms, axis=0)

    def solve(
        self, mode: int, gram: Array, rhs: Array, old: Array, factors: list[Array], noise: float
    ) -> Array:
        """The new factor, weights included, for the other `factors`, which have unit columns.

        `noise` is the variance of an observed entry around the model. Unless a ridge is given, it
        sets how far rows that were seen rarely are `held_back`.
        """
        if self.ridge and old.any():
            squares = np.einsum("ir,ir->r", old, old)
            squares = np.maximum(squares, 1e-30 * squares.max())
            gram = gram + np.diag(self.ridge * squares ** (1 / len(factors) - 1))
        elif noise and old.any():
            gram, rhs = held_back(gram, rhs, old, noise)
        if any(self.l1):
            group = self._sparsity(factors, but=mode)
            return hals(gram, rhs, old, mode in self.nonnegative, self.l1[mode], group)
        if mode in self.nonnegative:
            return hals(gram, rhs, old, True)
        return least_squares(mode, gram, rhs, old)
