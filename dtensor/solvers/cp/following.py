"""Keeping a CP model the best for a growing tensor's summary, with its components in order."""

import math
from typing import NamedTuple

import numpy as np

from dtensor.kernels import matching
from dtensor.kernels.forms import Kruskal
from dtensor.solvers import copies
from dtensor.solvers.cp.als import normalized
from dtensor.solvers.cp.default import DefaultCp
from dtensor.solvers.descent import SAME, best_of
from dtensor.solvers.driver import State
from dtensor.solvers.problem import CpProblem
from dtensor.solvers.target import Target
from dtensor.solvers.tucker.truncation import capped

_GROWTH = 1.25  # of the tensor, after which the model is compared with other starts
_SURPRISE = 1.02  # a rise in the error that calls for that at once


class Course(NamedTuple):
    """A model, and what its next update needs to know."""

    model: Kruskal
    error: float
    shrinkage: float
    """Which keeps its components from cancelling."""
    searched: tuple[int, float]
    """The tensor's entries, and the error, when other starts were last tried."""


def followed(target: Target, problem: CpProblem, old: Course | None) -> Course:
    """The model for a target of about unit norm, which has grown since `old`."""
    solver, size = DefaultCp(target.tensor, problem), math.prod(target.shape)
    tuning, walks = solver.tuning._replace(shrinkage=old.shrinkage if old else 0.0), []
    if old is not None:
        pads = ([(0, n - len(f)), (0, 0)] for n, f in zip(target.shape, old.model.factors))
        start = Kruskal(old.model.weights, list(map(np.pad, old.model.factors, pads)))
        (walk,) = solver.descend(target, [start], tuning)
        error, (entries, before) = math.sqrt(max(walk.distance[0], 0)), old.searched
        if size < _GROWTH * entries and error <= _SURPRISE * before + 1e-7:
            return old._replace(model=aligned(walk.model, old.model, problem), error=error)
        walks.append(walk)

    tuning = solver.tuning
    tucker, _ = copies.truncated(target, capped(solver.ranks, target.tensor.shape))
    first = solver.first(copies.Copy(target, State(tucker, math.inf)))
    best = best_of(solver.search(target, [*(walk.model for walk in walks), *first], tuning))
    (best,) = solver.descend(target, [best.model], tuning)
    if walks and walks[0].distance[0] <= best.distance[0] * (1 + SAME):
        best, tuning = walks[0], tuning._replace(shrinkage=old.shrinkage if old else 0.0)
    best, tuning = solver.tuned(target, best, tuning)
    error = math.sqrt(max(best.distance[0], 0))
    model = best.model if old is None else aligned(best.model, old.model, problem)
    return Course(model, error, tuning.shrinkage, (size, error))


def aligned(new: Kruskal, old: Kruskal, problem: CpProblem) -> Kruskal:
    """The same tensor as `new`, with the order and signs of the model of its first part."""
    part = normalized([f[:n] for f, n in zip(new.factors, old.shape)])
    order = matching.best_pairs(matching.scores(old, part, weights=False))[1]
    cosines = np.array([np.vecdot(f.T, g.T[order]) for f, g in zip(old.factors, part.factors)])
    signs = np.where(cosines < 0, -1, 1)
    if free := [mode for mode in range(len(signs)) if mode not in problem.nonnegative]:
        # Signs must flip in pairs, so an odd one goes to the column that is least sure of its own.
        unsure = np.take(free, np.abs(cosines[free]).argmin(axis=0))
        signs[unsure, np.arange(len(order))] *= signs.prod(axis=0)
    return Kruskal(new.weights[order], [f[:, order] * s for f, s in zip(new.factors, signs)])
