"""Finding components that grow and cancel each other."""

import numpy as np

from dtensor.kernels.forms import Kruskal

_CANCELLED = 0.15  # of a group's squared weights; two equal components at a cosine of -0.85
_NEGLIGIBLE = 1e-7  # of the largest weight; below it lies only rounding


def cancelling(model: Kruskal, margin: float = 1.0) -> list[int]:
    """The components that belong to a group whose sum is far smaller than its members.

    From each component, a group grows by whichever other cancels it most.
    """
    weights = model.weights.astype(np.float64) / (model.weights.max() or 1)
    weights[weights < _NEGLIGIBLE] = 0
    cosines = np.prod([f.T @ f for f in model.factors], axis=0, dtype=np.float64)
    inner, squares = cosines * np.outer(weights, weights), weights**2 + 1e-300
    members, rows = np.eye(len(weights), dtype=bool), np.arange(len(weights))
    overlap, sums, sizes = inner.copy(), squares.copy(), squares.copy()
    found, growing = np.zeros(len(weights), bool), weights > 0
    for _ in rows[1:]:
        larger = sums[:, None] + 2 * overlap + squares
        shares = np.where(members, np.inf, larger / (sizes[:, None] + squares))
        best = shares.argmin(axis=1)
        members[rows, best] = True
        overlap, sums, sizes = overlap + inner[best], larger[rows, best], sizes + squares[best]
        cancelled = growing & (sums < margin * _CANCELLED * sizes)
        # A small member only came along with a group that cancels without it.
        large = squares > 0.01 * sizes[cancelled, None]
        found |= (members[cancelled] & large).any(axis=0)
        growing &= ~cancelled
    return np.flatnonzero(found).tolist()
