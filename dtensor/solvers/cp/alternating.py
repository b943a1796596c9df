"""The default CP for what Gauss-Newton does not cover: constraints, penalties, gaps, sparsity.

It is extrapolated ALS from a good start, and the start is what differs.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Kruskal, Tucker
from dtensor.kernels.products import Array, energy
from dtensor.solvers.cp.als import Als, exact_equations, normalized
from dtensor.solvers.cp.compressed import CompressedCp
from dtensor.solvers.cp.starts import best_of, numbered_start
from dtensor.solvers.driver import Solver, State, iterate
from dtensor.solvers.level import better_level
from dtensor.solvers.problem import CpProblem

_TRIAL_SWEEPS = 20
_CHEAP_BYTES = 2**24  # of a sparse tensor on which several starts take no noticeable time


def default_cp(tensor: BlockedTensor, problem: CpProblem) -> Solver:
    if problem.penalties or tensor.has_gaps or tensor.is_sparse:
        return AlternatingCp(tensor, problem)
    return CompressedCp(tensor, problem)


class AlternatingCp(Als):
    tol = 1e-4

    def __init__(self, tensor: BlockedTensor, problem: CpProblem) -> None:
        start = numbered_start(tensor, problem, 0)
        super().__init__(tensor, start, problem.seed, problem.penalties, extrapolate=True)
        self.problem = problem

    def first(self) -> Kruskal:
        tensor, problem = self.tensor, self.problem
        if problem.init is not None and (problem.starts or 1) == 1:
            return self.start
        if not tensor.meter.allows(25 * tensor.ndim if tensor.has_gaps else 4):
            return self.start
        if not tensor.is_sparse and (compressor := CompressedCp(tensor, problem)).spare():
            return self._from_core(compressor)
        if tensor.has_gaps:
            return self._from_zero_filled()
        cheap = tensor.source.local and tensor.source.nbytes <= _CHEAP_BYTES
        count = problem.starts or (6 if cheap and math.isinf(tensor.meter.limit) else 1)
        if count == 1:
            return self.start

        def trial(number: int) -> State:
            start = numbered_start(tensor, problem, number)
            solver = Als(tensor, start, self.seed, problem.penalties, extrapolate=True)
            return iterate(solver, self.tol, _TRIAL_SWEEPS)

        return best_of(count, trial).form

    def _from_zero_filled(self) -> Kruskal:
        """With gaps at random, zeros in them only shrink the tensor and add white noise."""
        tensor, problem = self.tensor, self.problem
        constraints = replace(problem.penalties, ridge=None, l1=())
        init = problem.init and problem.init.times(tensor.scale)
        filled = tensor.misfit(None)
        solver = default_cp(filled, replace(problem, penalties=constraints, init=init))
        rough = iterate(solver, 1e-3, _TRIAL_SWEEPS if tensor.is_sparse else 1)
        start = rough.form.times(tensor.size / max(tensor.count, 1))
        if problem.init or problem.fixed or not (level := better_level(tensor, start)):
            return start
        factors = [np.hstack([u, f[:, 1:]]) for u, f in zip(level.factors, self.start.factors)]
        return Kruskal(level.weights * np.where(np.arange(problem.rank), 0.1, 1), factors)

    def _from_core(self, compressor: CompressedCp) -> Kruskal:
        tensor, problem = self.tensor, self.problem
        bound = compressor.compress()
        wide = bound.carry.get("wide", bound.form)
        if not problem.penalties:
            return compressor.solve_core(wide, bound)[0]
        total = energy(bound.form.core) / (1 - bound.error**2 or 1)

        def descend(start: Kruskal, tol: float, sweeps: int) -> State:
            return iterate(OnCore(tensor, wide, total, start, problem), tol, sweeps)

        def trial(number: int) -> State:
            start = numbered_start(tensor, problem, number)
            if number == 0 and problem.init is None and not problem.fixed:
                # Where the constraints do not bind, this is already the answer.
                start = self.admit(
                    _signed(compressor.solve_core(wide, bound, quick=True)[0], problem)
                )
            return descend(start, self.tol, _TRIAL_SWEEPS)

        def enough(results: list[State]) -> bool:
            return results[-1].error <= bound.error * (1 + 10 * self.tol)

        best = best_of(problem.starts or 3, trial, None if problem.starts else enough)
        return descend(best.form, self.tol / 10, 500).form


class OnCore(Als):
    """The same sweeps on a Tucker model of the data, which reads nothing."""

    def __init__(
        self, tensor: BlockedTensor, wide: Tucker, total: float, start: Kruskal, problem: CpProblem
    ) -> None:
        """`total` is the squared norm of the data, its gaps filled."""
        super().__init__(tensor, start, problem.seed, problem.penalties, extrapolate=True)
        self.bases = [np.asarray(f) for f in wide.factors]
        self.core, self.total = tensor.holding(wide.core), total

    def equations(self, factors: list[Array]) -> Iterator[tuple[int, Array, Array]]:
        inner = [q.T @ f for q, f in zip(self.bases, factors)]
        for mode, gram, rhs in exact_equations(self.core, inner, self.modes, factors):
            yield mode, gram, self.bases[mode] @ rhs
            inner[mode] = self.bases[mode].T @ factors[mode]

    def assess(self, model: Kruskal, explained: float) -> State:
        squared = 1 - explained / self.total if self.total else 0.0
        return State(model, math.sqrt(max(squared, 0)), exact=False)


def _signed(model: Kruskal, problem: CpProblem) -> Kruskal:
    """The model with its signs chosen to suit the non-negative modes."""
    factors, flips = list(model.factors), np.ones(problem.rank)
    for mode in problem.penalties.nonnegative:
        signs = np.where(np.sum(factors[mode] * np.abs(factors[mode]), axis=0) < 0, -1, 1)
        factors[mode], flips = factors[mode] * signs, flips * signs
    free = [m for m in range(len(factors)) if m not in problem.penalties.nonnegative]
    if free:
        factors[free[-1]] = factors[free[-1]] * flips
    return Kruskal(model.weights, normalized(factors).factors)
