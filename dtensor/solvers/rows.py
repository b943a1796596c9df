"""Solving the normal equations for the rows of one factor, in CP and Tucker alike.

`gram` is one matrix for all rows of the factor or, if the tensor has gaps, one per row.
"""

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.products import Array

_HALS_ROUNDS = 3


def times(factor: Array, gram: Array) -> Array:
    """Each row times its Gram matrix."""
    return factor @ gram if gram.ndim == 2 else (factor[:, None] @ gram)[:, 0]


def pseudo_inverse(gram: Array) -> Array:
    """Of a Gram matrix, which is singular if the rank is higher than the data need."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > 4e-16 * len(gram) * values[-1]
    return (vectors[:, kept] / values[kept]) @ vectors[:, kept].T


def least_squares(mode: int, gram: Array, rhs: Array, factor: Array) -> Array:
    """Solved as a correction, so that it gains digits sweep by sweep."""
    descent = rhs - times(factor, gram)
    if gram.ndim == 2:
        return factor + descent @ pseudo_inverse(gram)
    # A row seen less often than the rank has a singular matrix, and one never seen has none.
    scales = gram.diagonal(axis1=1, axis2=2)
    floor = 1e-13 * scales + 1e-30 * scales.max() + 1e-300
    damped = gram + floor[:, None, :] * np.eye(gram.shape[1])
    return factor + np.linalg.solve(damped, descent[:, :, None])[:, :, 0]


def hals(
    gram: Array,
    rhs: Array,
    factor: Array,
    nonnegative: bool,
    l1: float = 0.0,
    group: Array | None = None,
    rounds: int = _HALS_ROUNDS,
) -> Array:
    """Coordinate descent on whole columns (Cichocki and Phan, 2009).

    The penalty on column r is `l1` times its 1-norm, plus `group[r]` times its 2-norm.
    """
    columns = np.array(factor.T, order="C")
    curvature = np.atleast_2d(gram.diagonal(axis1=-2, axis2=-1)).T
    curvature = np.where(curvature > 0, curvature, np.inf)
    targets = rhs.T / curvature
    # Row r holds what the other columns contribute to column r's update.
    coupling = gram / curvature if gram.ndim == 2 else np.moveaxis(gram, 0, -1) / curvature[:, None]
    coupling[np.diag_indices(len(columns))] = 0
    for _ in range(rounds):
        for r, (target, weights) in enumerate(zip(targets, coupling)):
            others = weights @ columns if gram.ndim == 2 else np.vecdot(weights.T, columns.T)
            column = np.subtract(target, others, out=others)
            if l1:
                column = np.sign(column) * np.maximum(np.abs(column) - l1 / 2 / curvature[r], 0)
            if nonnegative:
                np.maximum(column, 0, out=column)
            if group is not None and (norm := np.linalg.norm(column)):
                column *= np.maximum(1 - group[r] / (2 * curvature[r] * norm), 0)
            columns[r] = column
    return np.ascontiguousarray(columns.T)


def solve_rows(gram: Array, rhs: Array, start: Array, nonnegative: bool) -> Array:
    """The least-squares rows, to convergence."""
    rows = least_squares(0, gram, rhs, least_squares(0, gram, rhs, start))
    if not nonnegative:
        return rows
    from scipy.optimize import nnls

    for i in np.flatnonzero((rows < 0).any(axis=1)):
        values, vectors = np.linalg.eigh(gram if gram.ndim == 2 else gram[i])
        kept = values > 1e-15 * values[-1]
        roots, vectors = np.sqrt(values[kept]), vectors[:, kept]
        rows[i] = nnls((vectors * roots).T, rhs[i] @ vectors / roots)[0] if kept.any() else 0
    return rows


def noise_variance(tensor: BlockedTensor, error: float, parameters: int) -> float:
    """Of an observed entry around a model with this error."""
    # A larger correction for overfitting would let the prior's own bias pass for noise.
    return error**2 * tensor.energy / max(tensor.count - parameters, tensor.count / 3, 1)


def held_back(grams: Array, rhs: Array, factor: Array, noise: float) -> tuple[Array, Array]:
    """The equations with a Gaussian prior fitted to each column of `factor`.

    It pulls rows that were seen rarely towards the mean row, and hardly moves the others. Its
    weight is capped at a usual row's curvature, or a component that starts weak would die.
    """
    curvature = grams.diagonal(axis1=1, axis2=2)
    seen = curvature.any(axis=1)
    if not (noise and seen.any()):
        return grams, rhs
    rows = factor[seen]
    # Only a column that carries a level is centred on it. A weak one would turn constant.
    centre = np.where(rows.mean(axis=0) ** 2 > rows.var(axis=0), rows.mean(axis=0), 0)
    with np.errstate(divide="ignore", over="ignore"):
        prior = noise / np.mean((rows - centre) ** 2, axis=0)
    prior = np.minimum(prior, curvature[seen].mean(axis=0))
    return grams + np.diag(prior), rhs + prior * centre
