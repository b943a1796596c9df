"""Constraints on the columns of a CP factor."""

from typing import Any

import numpy as np

from dtensor.io import extras
from dtensor.kernels.products import Array
from dtensor.objectives.losses import Settings


class Constraint(Settings):
    """A set that each column of one factor must lie in. Subclass it, and define `project`.

    Columns are scaled to unit norm, so a positive multiple of a member must be a member.

    Examples
    --------
    >>> class Symmetric(Constraint):
    ...     def project(self, columns):
    ...         return (columns + columns[..., ::-1]) / 2
    """

    entrywise = False
    """Whether `project` treats each entry by itself. That allows longer steps if there are gaps."""
    nonnegative = False
    """Whether no member has a negative entry."""
    weighs = False
    """Whether `nearest` takes a curvature for each entry, which allows those longer steps too."""
    joint = False
    """Whether it binds the columns to each other. Then it defines `solve`."""
    charges = False
    """Whether it has a cost. Then it defines `pull`."""
    ordered = False
    """Whether it tells the components apart, so that they must keep their order."""

    def project(self, columns: Array) -> Array:
        """The nearest members of the set. Each column lies along the last axis of `columns`."""
        raise NotImplementedError

    def nearest(self, column: Array, component: int, curvature: Array) -> Array:
        """The member x with the least Σ curvature · (x − column)², its cost included."""
        return self.project(column)

    def solve(self, gram: Array, rhs: Array, old: Array) -> Array:
        """A whole factor that meets it, for equations as in `kernels.rows`."""
        raise NotImplementedError

    def pull(self, factor: Array) -> Array:
        """K times the factor, if a column x costs xᵀ K x."""
        raise NotImplementedError

    def times(self, factor: float) -> "Constraint":
        """With its cost times `factor`."""
        return self

    def and_nonnegative(self) -> "Constraint | None":
        """The constraint of its non-negative members, if that is known."""
        return self if self.nonnegative else None

    def check(self, size: int, rank: int, mode: str) -> None:
        """Refuse a factor of this shape, if none can meet it."""

    def presented(self, factor: Array) -> tuple[Array, Array | float]:
        """A factor of unit columns as a user gets it, and what its columns were multiplied by."""
        return factor, 1.0


class NonNegative(Constraint):
    entrywise = nonnegative = True

    def project(self, columns: Array) -> Array:
        return np.maximum(columns, 0)


class Signed(Constraint):
    """One that has a non-negative form too."""

    def and_nonnegative(self) -> Constraint:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), nonnegative=True)
        return twin


def shapes() -> Any:
    """The module `kernels.shapes`. Numba is optional, and slow to import."""
    return extras.require("dtensor.kernels.shapes", "sparse")


def row_by_row(kernel: Any, columns: Array, curvature: Array | float, *settings: Any) -> Array:
    """A kernel of `kernels.shapes` on a copy of stacked columns.

    Infinite curvature stands for none, as in `hals`.
    """
    out = np.array(columns, np.float64, order="C")
    weights = np.empty(out.shape)
    weights[...] = curvature
    if (unseen := np.isinf(weights)).any():
        weights[unseen] = 1e-9 * (weights.max(where=~unseen, initial=0) or 1)
    kernel(out.reshape(-1, out.shape[-1]), weights.reshape(-1, out.shape[-1]), *settings)
    return out
