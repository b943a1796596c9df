"""Smaller Tucker models of one in memory, where a fixed mask says which entries count."""

import math
from collections.abc import Sequence

import numpy as np

from dtensor.blocked import BlockedTensor, Budget
from dtensor.blocked.sources import InMemory
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, expand, only, without
from dtensor.solvers import copies
from dtensor.solvers.descent import best_of
from dtensor.solvers.driver import State
from dtensor.solvers.problem import TuckerProblem
from dtensor.solvers.target import Target
from dtensor.solvers.tucker.default import DefaultTucker
from dtensor.solvers.tucker.truncation import corner, parameters, shrink, widths_of

_GUESSES = 16, 8, 4, 2, 1  # times the allowed loss, most of which may fall under the mask


def as_target(wide: Tucker, mask: Array | None, budget: Budget, lost: float = 0.0) -> Target:
    """An orthonormal model as a copy, expanded in the modes in which the mask varies.

    It has no mask if that would not fit in memory.
    """
    if mask is not None:
        varying = [mode for mode, n in enumerate(mask.shape) if n > 1]
        size = math.prod(np.maximum(wide.core.shape, mask.shape).tolist())
        if budget.allows(8 * size):
            core = expand(wide.core, only(wide.factors, varying)) * mask
            wide = Tucker(core, without(wide.factors, *varying))
        else:
            mask = None
    return Target.copy(BlockedTensor(InMemory(wide.core), budget), wide, lost=lost, mask=mask)


def fitted(
    target: Target, problem: TuckerProblem, starts: Sequence[Tucker] = (), rough: bool = False
) -> tuple[Tucker, float]:
    """The best model from `starts`, and unless `rough` from the target's own; and its distance."""
    solver, starts = DefaultTucker(target.tensor, problem), list(starts)
    if not rough:
        tucker, _ = copies.truncated(target, problem.ranks)
        starts += solver.first(copies.Copy(target, State(tucker, math.inf)))
    model = best_of(solver.descend(target, starts, solver.tuning, trial=rough)).model
    return model, max(target.distance(model, 0.0, exactly=True), 0.0)


def smallest(target: Target, wide: Tucker, allowed: float) -> tuple[Tucker, float]:
    """A small model within `allowed` of the target that was made of `wide`, and its distance."""
    model, distance, tried = wide, 0.0, {parameters(wide)}
    while True:
        for guess in _GUESSES:
            start = corner(*shrink(model, guess * (allowed - distance)))
            if parameters(start) in tried:
                continue
            tried.add(parameters(start))
            found = fitted(target, TuckerProblem(widths_of(start.factors)), [start], rough=True)
            if found[1] <= allowed:
                model, distance = found
                break
        else:
            return model, distance
