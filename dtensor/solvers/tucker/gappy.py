"""Tucker over the observed entries alone.

Each factor row solves its own least-squares problem. The core's is too large to form, so it
takes a few steps of conjugate gradients in each sweep.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Kruskal, Tucker
from dtensor.kernels.products import Array, contract, energy, expand, unfold, without
from dtensor.kernels.subspaces import outside
from dtensor.solvers.driver import Solver, State, assess, iterate, relative_gain, rounding_error
from dtensor.solvers.level import better_level
from dtensor.solvers.momentum import extrapolated
from dtensor.solvers.problem import TuckerProblem
from dtensor.solvers.rows import (
    held_back,
    least_squares,
    noise_variance,
    pseudo_inverse,
    times,
)
from dtensor.solvers.tucker.steps import conjugate
from dtensor.solvers.tucker.subspace import SubspaceIteration
from dtensor.solvers.tucker.truncation import (
    Ranks,
    compressed,
    core_shape,
    corner,
    parameters,
    shrink,
)

_CORE_STEPS = 2
_GRADIENT_STEPS = 5
_WELL_OBSERVED = 20  # observations per parameter


class GappyTucker(Solver):
    """A sweep is one pass per mode, and three for the core."""

    tol = 1e-3
    max_sweeps = 500

    def __init__(self, tensor: BlockedTensor, problem: TuckerProblem) -> None:
        super().__init__(tensor, problem.seed)
        self.problem = problem

    def sweep(self, state: State | None, number: int) -> State:
        if state is None:
            return self._first_sweep(self._start())
        noise = noise_variance(self.tensor, state.error, parameters(state.form))
        return extrapolated(state, lambda form: self._sweep(form, noise), None, _orthonormal)

    def _first_sweep(self, start: Tucker) -> State:
        tensor = self.tensor
        if self.problem.init is not None or self.problem.ridge:
            return self._sweep(start, 0.0)
        if tensor.count < _WELL_OBSERVED * parameters(start):
            # Such a start is poor, so what it leaves unexplained is about all of the data.
            return self._sweep(start, tensor.energy / tensor.count)
        start, settled = self._descend(start)
        return settled or self._sweep(start, 0.0)

    def _start(self) -> Tucker:
        problem = self.problem
        if problem.init is None:
            rough = self.grown(None, problem.ranks)
            return self._from_level(level) if (level := better_level(self.tensor, rough)) else rough
        if problem.init_core is not None:
            return _orthonormal(Tucker(problem.init_core * self.tensor.scale, problem.init))
        shape = core_shape(problem.ranks, self.tensor.shape)
        return _orthonormal(Tucker(np.zeros(shape), problem.init))

    def _descend(self, model: Tucker) -> tuple[Tucker, State | None]:
        """The best model that gradient steps reach, and its state if they have all but converged.

        They take one pass each, and converge fast if the gaps are scattered evenly.
        """
        best, least = model, math.inf
        for _ in range(_GRADIENT_STEPS):
            if not self.tensor.meter.allows(self.tensor.ndim + _CORE_STEPS + 3):
                break
            error, gain, following = _scaled_step(self.tensor, model)
            if not error < least:
                break
            best, least, model = model, error, following
            if relative_gain(self.tensor, gain, error) < GappyTucker.tol:
                # Only an exact sweep can show that rows which were seen rarely have settled too.
                change = 2 * GappyTucker.tol
                return best, State(best, error, change=change, carry={"objective": error**2})
        return best, None

    def _from_level(self, level: Kruskal) -> Tucker:
        ranks = self.problem.ranks
        units = [None if r is None else f for r, f in zip(ranks, level.factors)]
        core = expand(
            level.weights.reshape([1] * len(ranks)), without(level.factors, *compressed(ranks))
        )
        return corner(self.grown(Tucker(core, units), ranks), ranks)

    def grown(self, model: Tucker | None, added: Ranks) -> Tucker:
        """`model` plus a fit of what it misses, for which zeros in the gaps are only noise."""
        tensor = self.tensor
        rough = SubspaceIteration(tensor.misfit(model), added, self.seed)
        extra = iterate(rough, 0.01, 3).form.times(tensor.size / max(tensor.count, 1))
        if model is None:
            return extra
        factors = [
            None if old is None else np.linalg.qr(np.hstack([old, new]))[0]
            for old, new in zip(model.factors, extra.factors)
        ]

        def core(part: Tucker) -> Array:
            pairs = zip(factors, part.factors)
            return expand(part.core, [None if q is None else q.T @ f for q, f in pairs])

        # The next sweep finds how much of the new directions to take.
        return Tucker(core(model), factors)

    def _sweep(self, model: Tucker, noise: float) -> State:
        tensor, ridge = self.tensor, self.problem.ridge
        core = self._better_core(model)
        factors: list[Any] = list(model.factors)
        for mode in compressed(self.problem.ranks):
            grams, rhs = tensor.row_equations(Tucker(core, factors), mode)
            if ridge is None:
                equations = held_back(grams, rhs, factors[mode], noise)
            else:  # the entries of an orthonormal factor have variance 1 / rows
                equations = grams + ridge * tensor.scale**2 * len(rhs) * np.eye(rhs.shape[1]), rhs
            new = least_squares(mode, *equations, factors[mode])
            explained = float(np.vdot(new, 2 * rhs - times(new, grams)))
            factors[mode], stretch = _polar(new)
            core = contract(core, stretch, mode)
        state = assess(tensor, Tucker(core, factors), explained)
        return replace(state, carry={"objective": state.error**2})

    def _better_core(self, model: Tucker) -> Array:
        tensor, (core, factors) = self.tensor, model

        def hessian(direction: Array) -> Array:
            return -tensor.misfit(Tucker(direction, factors), data=0).project(factors)

        return conjugate(hessian, core, -tensor.misfit(model).project(factors), _CORE_STEPS)


class GappyBounded(GappyTucker):
    """For an error bound: ranks grow whenever progress slows, and shrink once it is met."""

    def __init__(self, tensor: BlockedTensor, problem: TuckerProblem) -> None:
        if problem.init is None:
            problem = replace(problem, ranks=[rank and min(rank, 3) for rank in problem.ranks])
        super().__init__(tensor, problem)
        self.bound = (problem.max_error or 0) - 2 * rounding_error(tensor)

    def sweep(self, state: State | None, number: int) -> State:
        if state is not None and state.error > self.bound and state.carry["slow"]:
            new = self._sweep(self._larger(state), 0.0)
            slow = False
        else:
            new = super().sweep(state, number)
            slow = state is not None and new.error > 0.97 * state.error
        if state is not None and state.error <= self.bound < new.error:
            return replace(state, change=0.0)
        change = math.inf
        if new.error <= self.bound:
            smaller = self._smaller(new)
            change = 0.0 if smaller is new and slow else math.inf
            new = smaller
        return replace(new, change=change, carry={**new.carry, "slow": slow})

    def _larger(self, state: State) -> Tucker:
        tensor, core = self.tensor, state.form.core
        added = [
            r and min(k // 2 + 1, n)
            for r, k, n in zip(self.problem.ranks, core.shape, tensor.shape)
        ]
        ranks = [min(k + (a or 0), n) for k, a, n in zip(core.shape, added, tensor.shape)]
        grams = max(n * r**2 for n, r, a in zip(tensor.shape, ranks, added) if a)
        if math.prod(ranks) > tensor.count or tuple(ranks) == core.shape:
            kind, cause = ValueError, "would have more parameters than there are observations"
        elif not tensor.budget.allows(8 * max(grams, math.prod(ranks))):
            kind, cause = MemoryError, "does not fit in memory"  # type: ignore[assignment]
        else:
            return self.grown(state.form, added)
        raise kind(
            f"A model that meets max_error={self.problem.max_error:g} {cause}. "
            f"The reachable error is {1.01 * state.error:.3g}."
        )

    def _smaller(self, state: State) -> State:
        """A truncation that still meets the bound. How much of it falls in gaps takes a read."""
        tensor = self.tensor
        room = (self.bound**2 - state.error**2) * tensor.energy * tensor.size / max(tensor.count, 1)
        tried = parameters(state.form)
        for guess in (8, 4, 2, 1, 0.5):
            model = corner(*shrink(state.form, guess * room))
            if tried != parameters(model) < parameters(state.form):
                tried, error = parameters(model), tensor.error(model)
                if error <= self.bound:
                    return State(model, error, carry={"objective": error**2})
        return state


def _scaled_step(tensor: BlockedTensor, model: Tucker) -> tuple[float, float, Tucker]:
    """The model's error, the fall in squared distance that a step promises, and the next model.

    This is scaled gradient descent (Tong, Ma, Prater-Bennette, Tripp and Chi, 2022).
    """
    core, factors = model.core, list(model.factors)
    modes = [mode for mode, f in enumerate(factors) if f is not None]
    misfit, step = tensor.misfit(model), tensor.size / tensor.count
    *descents, inside = misfit.views(
        model.factors, [*((mode,) for mode in modes), ()], [*[core] * len(modes), None]
    )
    gain = step * energy(inside)
    for mode, descent in zip(modes, descents):
        factor, unfolding = np.asarray(factors[mode]), unfold(core, mode)
        move = step * outside(descent, factor) @ pseudo_inverse(unfolding @ unfolding.T)
        factors[mode], gain = factor + move, gain + float(np.vdot(move, descent))
    error = math.sqrt(misfit.energy / (tensor.energy or 1))
    return error, gain, _orthonormal(Tucker(core + step * inside, factors))


def _polar(factor: Array) -> tuple[Array, Array]:
    """The nearest orthonormal matrix, and the symmetric one that stretches it to `factor`."""
    left, values, right = np.linalg.svd(factor, full_matrices=False)
    return left @ right, (right.T * values) @ right


def _orthonormal(model: Tucker) -> Tucker:
    parts = [(None, None) if f is None else _polar(f) for f in model.factors]
    return Tucker(expand(model.core, [s for _, s in parts]), [q for q, _ in parts])
