"""Solving the normal equations for the rows of one factor, in CP and Tucker alike.

`gram` is one matrix for all rows of the factor or, if the tensor has gaps, one per row. All
arguments may have a leading axis, along which several models are solved at once.
"""

from collections.abc import Callable

import numpy as np

from dtensor.kernels.products import Array


def times(factor: Array, gram: Array) -> Array:
    """Each row times its Gram matrix."""
    return factor @ gram if gram.ndim == factor.ndim else (factor[..., None, :] @ gram)[..., 0, :]


def diagonal(gram: Array) -> Array:
    return gram.diagonal(axis1=-2, axis2=-1)


def plus_diagonal(gram: Array, values: Array) -> Array:
    return gram + values[..., None] * np.eye(gram.shape[-1])


def pseudo_inverse(gram: Array) -> Array:
    """Of a Gram matrix, which is singular if the rank is higher than the data need."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > 4e-16 * len(gram) * values[-1]
    return (vectors[:, kept] / values[kept]) @ vectors[:, kept].T


def least_squares(gram: Array, rhs: Array, factor: Array) -> Array:
    """Solved as a correction, so that it gains digits sweep by sweep."""
    descent = rhs - times(factor, gram)
    if gram.ndim == 2:
        return factor + descent @ pseudo_inverse(gram)
    # A row seen less often than the rank has a singular matrix, and one never seen has none.
    scales = diagonal(gram)
    damped = plus_diagonal(gram, 1e-13 * scales + 1e-30 * scales.max() + 1e-300)
    if gram.ndim == factor.ndim:
        return factor + descent @ np.linalg.inv(damped)
    return factor + np.linalg.solve(damped, descent[..., None])[..., 0]


def hals(
    gram: Array,
    rhs: Array,
    factor: Array,
    proximal: Callable[[Array, int, Array], Array],
    rounds: int = 3,
    entrywise: bool = True,
) -> Array:
    """Coordinate descent on whole columns (Cichocki and Phan, 2009).

    `proximal` takes the free minimum of column r, laid along the last axis, with r and its
    curvature, and gives the new column. Unless it acts `entrywise`, all rows get one curvature.
    """
    columns, shared = np.array(factor.mT, order="C"), gram.ndim == factor.ndim
    curvature = diagonal(gram)[..., None] if shared else diagonal(gram).mT
    if not entrywise:
        curvature = curvature.max(axis=-1, keepdims=True)
    curvature = np.where(curvature > 0, curvature, np.inf)
    targets, identity = rhs.mT / curvature, np.eye(gram.shape[-1])
    # Row r holds what each column takes from column r's update.
    if shared:
        coupling = gram / curvature - identity
    else:
        coupling = np.moveaxis(gram, -3, -1) / curvature[..., None, :] - identity[..., None]
    for _ in range(rounds):
        for r in range(len(identity)):
            if shared:
                taken = (coupling[..., r, None, :] @ columns)[..., 0, :]
            else:
                taken = np.einsum("...si,...si->...i", coupling[..., r, :, :], columns)
            free = np.subtract(targets[..., r, :], taken, out=taken)
            columns[..., r, :] = proximal(free, r, curvature[..., r, :])
    return np.ascontiguousarray(columns.mT)


def solve_rows(gram: Array, rhs: Array, start: Array, nonnegative: bool) -> Array:
    """The least-squares rows, to convergence."""
    rows = least_squares(gram, rhs, least_squares(gram, rhs, start))
    if not nonnegative:
        return rows
    from scipy.optimize import nnls

    for i in np.flatnonzero((rows < 0).any(axis=1)):
        values, vectors = np.linalg.eigh(gram if gram.ndim == 2 else gram[i])
        kept = values > 1e-15 * values[-1]
        roots, vectors = np.sqrt(values[kept]), vectors[:, kept]
        rows[i] = nnls((vectors * roots).T, rhs[i] @ vectors / roots)[0] if kept.any() else 0
    return rows
