"""The least-squares core for fixed factors, over the observed entries alone."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor, coverage
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, Factors, expand, project
from dtensor.solvers import costs
from dtensor.solvers.driver import State

_MOST_PASSES = 200
_TOL = 1e-13  # of the data's squared norm, which a large mean makes far above the distance
_MOST_COUPLED = 2500  # columns of a design over land, whose Gram matrix is decomposed


def gappy_core(tensor: BlockedTensor, factors: Factors, nonnegative: bool) -> State:
    """By L-BFGS at a pass a step, as the normal equations are too large to form.

    It runs in coordinates in which land alone would take one step; or, to keep the core's bounds,
    on unit columns. The state's `change` is 0 if it converged.
    """
    from scipy.optimize import Bounds, minimize

    tensor.load()
    density = coverage.survey(tensor).densities[1]
    changes = [f if f is None else _whitening(f, nonnegative) for f in factors]
    columns = [f if f is None else f @ change for f, change in zip(factors, changes)]
    shape = [n if f is None else f.shape[1] for n, f in zip(tensor.shape, columns)]
    couple = _coupling(None if nonnegative else costs.land(tensor), columns)
    total = tensor.energy or 1.0
    unit = math.sqrt(total / density)

    def distance(flat: Array) -> tuple[float, Array]:
        misfit = tensor.misfit(Tucker(unit * couple(flat.reshape(shape)), columns))
        gradient = couple(misfit.project(columns)).ravel()
        return misfit.energy / total, -2 * unit / total * gradient

    found = minimize(
        distance,
        np.zeros(math.prod(shape)),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(0, np.inf) if nonnegative else None,
        options={"ftol": _TOL, "gtol": 1e-12, "maxfun": _MOST_PASSES, "maxcor": 30},
    )
    core = expand(unit * couple(found.x.reshape(shape)), changes)
    return State(Tucker(core, factors), math.sqrt(found.fun), change=float(found.status == 1))


def _whitening(factor: Array, diagonal: bool) -> Array:
    if diagonal:
        return np.diag(1 / np.linalg.norm(factor, axis=0).clip(1e-150))
    return np.linalg.pinv(np.linalg.qr(factor, mode="r"))


def _coupling(sea: Array | None, columns: Factors) -> Callable[[Array], Array]:
    """Multiplies a core by the inverse root of the columns' Gram matrix over the `sea`."""
    modes = [] if sea is None else [mode for mode, n in enumerate(sea.shape) if n > 1]
    varying: list[Any] = [columns[mode] for mode in modes]
    if sea is None or any(f is None for f in varying):
        return lambda core: core
    widths = [f.shape[1] for f in varying]
    if (size := math.prod(widths)) > _MOST_COUPLED:
        return lambda core: core
    pairs = [(f[:, :, None] * f[:, None]).reshape(len(f), -1) for f in varying]
    gram: Array = project(sea.squeeze(), pairs).reshape(np.repeat(widths, 2))
    gram = gram.transpose(*range(0, gram.ndim, 2), *range(1, gram.ndim, 2)).reshape(size, size)
    values, vectors = np.linalg.eigh(gram)
    kept = values > 1e-12 * values[-1]
    root = (vectors[:, kept] / np.sqrt(values[kept])) @ vectors[:, kept].T

    def couple(core: Array) -> Array:
        moved = np.moveaxis(core, modes, range(len(modes)))
        product = (root @ moved.reshape(size, -1)).reshape(moved.shape)
        return np.moveaxis(product, range(len(modes)), modes)

    return couple
