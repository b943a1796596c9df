"""The least-squares core for fixed factors, over the observed entries alone."""

import math
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor, coverage
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, Factors, expand
from dtensor.solvers.completion import Completion, longest_step
from dtensor.solvers.driver import State
from dtensor.solvers.tucker.nonnegative import best_core

_MOST_PASSES = 200
_TOL = 1e-12  # of the start's squared distance, which a large mean makes far above the last


def gappy_core(tensor: BlockedTensor, factors: Factors, nonnegative: bool) -> State:
    """By L-BFGS at a pass a step, as the normal equations are too large to form.

    The state's `change` is 0 if that converged.
    """
    from scipy.optimize import Bounds, minimize

    tensor.load()
    ones = Tucker(np.ones([1] * tensor.ndim), [np.ones((n, 1)) for n in tensor.shape])
    mean = ones.times(coverage.survey(tensor).mean)
    filled: Any = Completion(tensor.misfit(mean), mean, longest_step(tensor))
    start = best_core(filled, factors, nonnegative)[0]
    # In coordinates where complete data would take one step; or, to keep the bounds, unit columns.
    changes = [f if f is None else _whitening(f, nonnegative) for f in factors]
    columns = [f if f is None else f @ change for f, change in zip(factors, changes)]
    inverses = [c if c is None else np.linalg.pinv(c) for c in changes]
    first = tensor.distance(Tucker(start, factors)) or 1.0
    unit = math.sqrt(first)

    def distance(flat: Array) -> tuple[float, Array]:
        misfit = tensor.misfit(Tucker(unit * flat.reshape(start.shape), columns))
        gradient = -2 / unit * misfit.project(columns).ravel()
        return misfit.energy / first, gradient

    found = minimize(
        distance,
        expand(start, inverses).ravel() / unit,
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(0, np.inf) if nonnegative else None,
        options={"ftol": _TOL, "gtol": 0, "maxfun": _MOST_PASSES, "maxcor": 30},
    )
    model = Tucker(expand(unit * found.x.reshape(start.shape), changes), factors)
    return State(model, tensor.error(model), change=float(found.status == 1))


def _whitening(factor: Array, diagonal: bool) -> Array:
    if diagonal:
        return np.diag(1 / np.linalg.norm(factor, axis=0).clip(1e-150))
    return np.linalg.pinv(np.linalg.qr(factor, mode="r"))
