"""Components that may lie in the gaps, where no pass would ever correct them.

A copy cannot tell them from others. But they are local, and no stronger than the errors of the
fill that they came from. If the data does hold one, its residual brings it back.
"""

import math
from typing import Any

import numpy as np

from dtensor.kernels.forms import Kruskal, Tucker
from dtensor.kernels.products import Array, contract, energy, inner_along, unfold

_LOCAL = 0.1  # of the entries that a component of Gaussian factors spreads over


def without_local(model: Any, least: float) -> Any:
    """The model without its local components whose squared norm is below `least`.

    A Tucker model's factors must be orthonormal. If there are none, this returns `model` itself.
    """
    if isinstance(model, Kruskal):
        spread = math.prod(_spread(f**2) for f in model.factors)
        hidden = (spread < _LOCAL) & (model.weights**2 < least) & (model.weights > 0)
        return Kruskal(model.weights * ~hidden, model.factors) if hidden.any() else model
    core, factors = model
    for mode, factor in enumerate(factors):
        if factor is None:
            continue
        squares, axes = np.linalg.eigh(inner_along(core, core, mode))
        for axis in axes.T[squares < least, :, None]:
            part = contract(contract(core, axis, mode), axis.T, mode)
            if energy(part) and _spread_of(Tucker(part, factors)) < _LOCAL:
                core = core - part
    return model if core is model.core else Tucker(core, factors)


def _spread(squares: Array) -> Array:
    """For each column of squares, the share of its rows that it covers, over a Gaussian's."""
    covered = squares.sum(axis=0) ** 2 / np.maximum(np.square(squares).sum(axis=0), 1e-300)
    return np.minimum(3 * covered / len(squares), 1)


def _spread_of(model: Tucker) -> float:
    core, total = model.core / abs(model.core).max(), 1.0
    for mode, factor in enumerate(model.factors):
        if factor is None:
            squares = np.square(unfold(core, mode)).sum(axis=1)
        else:
            squares = np.vecdot(factor @ inner_along(core, core, mode), factor)
        total *= float(_spread(squares))
    return total
