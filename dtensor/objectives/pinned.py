"""A factor of which some columns are known."""

import hashlib

import numpy as np

from dtensor.kernels.products import Array
from dtensor.objectives.constraints import Constraint


class Pinned(Constraint):
    """The columns of `known` that are not NaN stay, up to scale. The others meet `rest`."""

    ordered = True

    def __init__(self, known: Array, rest: Constraint | None) -> None:
        self.held = ~np.isnan(known[0])
        self.known, self.rest = np.nan_to_num(known.T), rest
        self.weighs = rest is None or rest.weighs or rest.entrywise
        self.charges = rest is not None and rest.charges
        self.nonnegative = rest is not None and rest.nonnegative and self.known.min() >= 0

    def __repr__(self) -> str:
        digest = hashlib.sha256((self.known.round(6) + 0.0).astype("<f8").tobytes()).hexdigest()
        return f"Pinned({digest[:12]}, {self.rest!r})"

    def project(self, columns: Array) -> Array:
        free = columns if self.rest is None else self.rest.project(columns)
        sizes = np.abs(np.vecdot(columns, self.known))[..., None]
        return np.where(self.held[:, None], np.maximum(sizes, 1e-100) * self.known, free)

    def nearest(self, column: Array, component: int, curvature: Array) -> Array:
        if not self.held[component]:
            return column if self.rest is None else self.rest.nearest(column, component, curvature)
        known = self.known[component]
        weighted = np.where(np.isinf(curvature), 0, curvature) * known
        size = np.vecdot(weighted, column) / (np.vecdot(weighted, known) + 1e-300)
        return np.maximum(size, 0)[..., None] * known

    def pull(self, factor: Array) -> Array:
        assert self.rest is not None
        return self.rest.pull(factor) * ~self.held

    def times(self, factor: float) -> Constraint:
        known = np.where(self.held, self.known.T, np.nan)
        return Pinned(known, self.rest and self.rest.times(factor))
