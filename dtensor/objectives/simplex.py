"""Rows of proportions."""

import numpy as np

from dtensor.kernels.products import Array
from dtensor.kernels.rows import hals
from dtensor.objectives.constraints import Constraint, shapes


class Simplex(Constraint):
    """Each row is non-negative and sums to 1.

    Solvers scale columns as they please, so to them a member is a non-negative factor whose columns
    can be scaled so that its rows sum to 1. Those scales are found anew whenever they are needed.
    """

    nonnegative = joint = True

    def project(self, columns: Array) -> Array:
        """A member that is near, if not the nearest."""
        shares, scales = self.presented(columns.mT)
        return (shares / scales[..., None, :]).mT

    def solve(self, gram: Array, rhs: Array, old: Array) -> Array:
        if (unscaled := ~old.any(axis=-2).all(axis=-1)).any():  # as a random start is
            rough = hals(gram, rhs, old, lambda column, *_: np.maximum(column, 0))
            old = np.where(np.expand_dims(unscaled, (-2, -1)), rough, old)
        shares, scales = self.presented(old)
        for model in np.ndindex(old.shape[:-2]):
            sizes, rank = 1 / scales[model], old.shape[-1]
            grams = np.ascontiguousarray(gram[model] * sizes * sizes[:, None])
            targets = np.ascontiguousarray(rhs[model] * sizes)
            shapes().simplex(shares[model], grams.reshape(-1, rank, rank), targets)
        return _alive(shares) / scales[..., None, :]

    def presented(self, factor: Array) -> tuple[Array, Array]:
        from scipy.optimize import nnls

        factor = _alive(np.maximum(factor, 0, dtype=np.float64, order="C"))
        scales = 1 / factor.max(axis=-2)
        for model in np.ndindex(factor.shape[:-2]):
            columns = factor[model] * scales[model]
            found, missed = nnls(columns, np.ones(len(columns)), maxiter=100 * columns.shape[1])
            # Far from the set, a column's scale of zero means nothing, and could not recover.
            least = np.clip(3 * missed / len(columns) ** 0.5, 1e-13, 0.5) * found.mean()
            scales[model] *= np.maximum(found, least)
        shares = factor * scales[..., None, :]
        shares += ~shares.any(axis=-1, keepdims=True) * shares.mean(axis=-2, keepdims=True)
        return shares / shares.sum(axis=-1, keepdims=True), scales


def _alive(factor: Array) -> Array:
    """With a trace in each column of zeros, which would otherwise be given any direction."""
    factor[..., 0, :] += ~factor.any(axis=-2) * 1e-16 * (factor.max() or 1e-50)
    return factor
