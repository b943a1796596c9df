"""The independent solvers: alternating sweeps in float64, with momentum. They use no dtensor.

A sweep takes a model, and returns a better one with its objective.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray as Array
from scipy.optimize import nnls

from benchmarks.quality.algebra import Entries, Model, Tensor, mttkrp, multiply, project, unfold

Sweep = Callable[[Model], tuple[Model, float]]


class Observed(NamedTuple):
    values: Tensor  # 0 in the gaps
    mask: Tensor | None  # 1 where observed
    energy: float

    @classmethod
    def of(cls, x: Tensor) -> "Observed":
        if isinstance(x, Entries):
            mask = replace(x, values=np.ones_like(x.values)) if x.missing else None
            return cls(x, mask, float(x.values @ x.values))
        values, gaps = x.astype(np.float64), np.isnan(x)
        values[gaps] = 0
        return cls(values, 1.0 - gaps if gaps.any() else None, float(np.vdot(values, values)))


class Run(NamedTuple):
    objective: float
    model: Model
    converged: bool


def descend(sweep: Sweep, model: Model, sweeps: int, tol: float) -> Run:
    """Nesterov's momentum, restarted whenever it raises the objective.

    It has converged when the last ten sweeps gained under `tol` of the objective each.
    """
    model, objective = sweep(model)
    previous, streak, history = model, 0, [objective]
    for _ in range(sweeps - 1):
        push = streak / (streak + 3)
        core, *factors = (
            new + push * (new - old)
            for new, old in zip([model.core, *model.factors], [previous.core, *previous.factors])
        )
        trial, value = sweep(Model(core, factors))
        if value <= objective or not streak:
            previous, model, objective, streak = model, trial, value, streak + 1
        else:
            streak = 0
        history.append(objective)
        if len(history) > 10 and history[-11] - objective <= 10 * tol * abs(objective):
            return Run(objective, model, True)
    return Run(objective, model, False)


def cp_sweep(data: Observed, nonnegative: bool, ridge: float, model: Model) -> tuple[Model, float]:
    """ALS or HALS, row by row if there are gaps. The weights stay 1."""
    factors = [np.maximum(f, 0) if nonnegative else f for f in model.factors]
    rank = len(model.core)
    for mode in range(len(factors)):
        if data.mask is None:
            gram = math.prod(f.T @ f for n, f in enumerate(factors) if n != mode)
        else:
            gram = _symmetric(mttkrp(data.mask, [_pairs(f) for f in factors], mode), rank)
        target = mttkrp(data.values, factors, mode)
        factors[mode] = _rows(gram + ridge * np.eye(rank), target, factors[mode], nonnegative)
    objective = _misfit(data, gram, target, factors[-1])
    norms = np.sqrt([np.einsum("ir,ir->r", f, f) for f in factors]) + 1e-150
    even = np.exp(np.log(norms).mean(axis=0))
    balanced = [f * (even / n) for f, n in zip(factors, norms)]
    return Model(model.core, balanced), objective + ridge * len(factors) * (even @ even)


def hooi_sweep(data: Observed, model: Model) -> tuple[Model, float]:
    factors = [_nearest_basis(f) for f in model.factors]
    for mode, old in enumerate(factors):
        projected = project(data.values, factors, mode)
        basis = np.linalg.svd(projected, full_matrices=False).U[:, : old.shape[1]]
        factors[mode] = basis @ _nearest_basis(basis.T @ old)  # momentum needs no rotation
    core = (projected.T @ factors[-1]).reshape(model.core.shape)
    return Model(core, factors), data.energy - np.vdot(core, core)


def masked_tucker_sweep(data: Observed, model: Model) -> tuple[Model, float]:
    """Least squares for each factor's rows, then conjugate gradients on the core."""
    core, factors = model.core, list(model.factors)
    for mode, old in enumerate(model.factors):
        others = [None if n == mode else f for n, f in enumerate(factors)]
        design = unfold(multiply(core, others), mode).T
        gram = _symmetric(unfold(data.mask, mode) @ _pairs(design), old.shape[1])
        rows = _rows(gram, unfold(data.values, mode) @ design, old, False)
        factors[mode] = _nearest_basis(rows)
        change = factors[mode].T @ rows
        core = multiply(core, [change if n == mode else None for n in range(core.ndim)])
    residual = data.values - data.mask * multiply(core, factors)
    direction, last = np.zeros_like(core), 1.0
    for _ in range(4):
        gradient = multiply(residual, [f.T for f in factors])
        if not (steepness := np.vdot(gradient, gradient)):
            break
        direction, last = gradient + steepness / last * direction, steepness
        image = data.mask * multiply(direction, factors)
        step = steepness / np.vdot(image, image)
        core = core + step * direction
        residual -= step * image
    return Model(core, factors), float(np.vdot(residual, residual))


def nonnegative_tucker_sweep(data: Observed, model: Model) -> tuple[Model, float]:
    """HALS for the factors of complete data, and an exact non-negative core."""
    core, factors = np.maximum(model.core, 0), [np.maximum(f, 0) for f in model.factors]
    for mode in range(core.ndim):
        grams = [None if n == mode else f.T @ f for n, f in enumerate(factors)]
        flat, projected = unfold(core, mode), project(data.values, factors, mode)
        gram = unfold(multiply(core, grams), mode) @ flat.T
        factors[mode] = _rows(gram, projected @ flat.T, factors[mode], True)
    norms = [np.linalg.norm(f, axis=0) + 1e-150 for f in factors]
    target = (projected.T @ factors[-1]).ravel() / reduce(np.kron, norms)
    factors = [f / n for f, n in zip(factors, norms)]
    grams = [f.T @ f for f in factors]
    roots = [np.linalg.cholesky(g + 1e-12 * np.eye(len(g))) for g in grams]
    whitened = multiply(target.reshape(core.shape), [np.linalg.inv(r) for r in roots])
    flat = nnls(reduce(np.kron, roots).T, whitened.ravel(), maxiter=100 * core.size)[0]
    fitted = Model(flat.reshape(core.shape), factors)
    return fitted, data.energy - 2 * flat @ target + fitted.squared_norm()


def _rows(gram: Array, target: Array, start: Array, nonnegative: bool) -> Array:
    """Solves each row's normal equations. `gram` is shared, or has one matrix per row."""
    rank = start.shape[1]
    # Rows with too few observations are singular.
    gram = gram + (1e-15 * gram.max() + 1e-150) * np.eye(rank)
    if not nonnegative:
        if gram.ndim == 2:
            return np.linalg.solve(gram, target.T).T
        return np.linalg.solve(gram, target[..., None])[..., 0]
    rows, floor = start.copy(), 1e-12 * start.max()  # a column of zeros could never come back
    for r in list(range(rank)) * 3:
        step = (target[:, r] - np.vecdot(rows, gram[..., r, :])) / gram[..., r, r]
        rows[:, r] = np.maximum(rows[:, r] + step, floor)
    return rows


def _misfit(data: Observed, gram: Array, target: Array, rows: Array) -> float:
    image = rows @ gram if gram.ndim == 2 else np.einsum("irs,is->ir", gram, rows)
    return data.energy + float(np.vdot(rows, image - 2 * target))


def _triangle(rank: int) -> tuple[Array, ...]:
    return np.tri(rank, dtype=bool).nonzero()


def _pairs(factor: Array) -> Array:
    """The products of each two columns."""
    left, right = _triangle(factor.shape[1])
    return factor.take(left, axis=1) * factor.take(right, axis=1)


def _symmetric(pairs: Array, rank: int) -> Array:
    left, right = _triangle(rank)
    matrices = np.empty((len(pairs), rank, rank))
    matrices[:, left, right] = matrices[:, right, left] = pairs
    return matrices


def _nearest_basis(matrix: Array) -> Array:
    u, _, vt = np.linalg.svd(matrix, full_matrices=False)
    return u @ vt
