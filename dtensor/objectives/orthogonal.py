"""Columns at right angles."""

import numpy as np

from dtensor.kernels.products import Array
from dtensor.kernels.rows import diagonal, times
from dtensor.objectives.constraints import Signed

_TRACE = 1e-14  # of the largest entry; a column of zeros would be given any direction


class Orthogonal(Signed):
    """The columns are orthogonal. If also non-negative, each row has one nonzero at most."""

    joint = True

    def project(self, columns: Array) -> Array:
        """A member that is near, if not the nearest."""
        factor, ones = columns.mT, np.ones((*columns.shape[:-2], 1, columns.shape[-2]))
        if self.nonnegative:
            return _assigned(factor, ones).mT
        return _rotated(factor, ones, _norms(factor)).mT

    def solve(self, gram: Array, rhs: Array, old: Array) -> Array:
        grams = gram[..., None, :, :] if gram.ndim == old.ndim else gram
        if self.nonnegative:
            return _assigned(rhs, diagonal(grams) + 1e-300)
        # Between orthogonal columns, the cross terms that all rows share add up to zero. A
        # diagonal matrix bounds what remains, and is exact if there are no gaps.
        shared = grams.mean(axis=-3, keepdims=True)
        grams = grams - shared * (1 - np.eye(old.shape[-1]))
        roots = np.sqrt(diagonal(shared)) + 1e-150
        bounds = (np.abs(grams) / roots[..., None, :]).sum(axis=-1) * roots
        bounds = bounds.max(axis=-2, keepdims=True) + 1e-300
        for _ in range(2 if gram.ndim == old.ndim else 5):
            target = rhs - times(old, grams) + old * bounds
            sizes = _norms(old)
            old = _rotated(target, bounds, np.where(sizes > 0, sizes, _norms(target) / bounds))
        return old

    def check(self, size: int, rank: int, mode: str) -> None:
        if rank > size:
            raise ValueError(
                f"There cannot be {rank} orthogonal columns in {mode}, which has size {size}. "
                "Lower the rank."
            )


def _norms(factor: Array) -> Array:
    return np.linalg.norm(factor, axis=-2, keepdims=True)


def _rotated(target: Array, curvature: Array, sizes: Array) -> Array:
    """Procrustes' directions for columns of these sizes, and then the best sizes for those."""
    left, _, right = np.linalg.svd(target * sizes, full_matrices=False)
    directions = left @ right
    sizes = (directions * target).sum(axis=-2, keepdims=True) / curvature
    return directions * np.maximum(sizes, _TRACE * (sizes.max() or 1e-50))


def _assigned(rhs: Array, curvature: Array) -> Array:
    """Each row goes to the column in which it explains most, but no column is left empty."""
    values = np.maximum(rhs, 0) / curvature
    gains, rank = values * rhs, rhs.shape[-1]
    chosen, trace = gains.argmax(axis=-1), _TRACE * (values.max() or 1e-50)
    for model in np.ndindex(rhs.shape[:-2]):
        own, gain = chosen[model], gains[model]
        for empty in np.flatnonzero(np.bincount(own, minlength=rank) == 0):
            lost = gain[np.arange(len(own)), own] - gain[:, empty]
            own[np.where(np.bincount(own)[own] > 1, lost, np.inf).argmin()] = empty
    kept = chosen[..., None] == np.arange(rank)
    values = values * kept
    return values + trace * (kept & ~values.any(axis=-2, keepdims=True))
