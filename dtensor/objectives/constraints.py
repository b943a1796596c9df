"""Constraints on the columns of a CP factor."""

from dataclasses import dataclass

import numpy as np

from dtensor.kernels.products import Array


class Constraint:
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

    def __repr__(self) -> str:
        """A checkpoint knows it by this."""
        return f"{type(self).__name__}({vars(self) or ''})"

    def project(self, columns: Array) -> Array:
        """The nearest members of the set. Each column lies along the last axis of `columns`."""
        raise NotImplementedError


@dataclass(frozen=True)
class NonNegative(Constraint):
    entrywise = True

    def project(self, columns: Array) -> Array:
        return np.maximum(columns, 0)


CONSTRAINTS: dict[str, Constraint] = {"nonnegative": NonNegative()}
"""The constraints that can be given by name."""
