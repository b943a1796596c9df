"""Non-negative Tucker: extrapolated HALS on a compressed copy, then on the data while it pays."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import scipy.linalg

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, Factors, energy, expand, gram_matrices, project
from dtensor.kernels.subspaces import orthonormal
from dtensor.solvers.driver import Solver, State, iterate
from dtensor.solvers.problem import TuckerProblem
from dtensor.solvers.rows import hals
from dtensor.solvers.tucker.blocks import (
    Block,
    constrained,
    exact_sweep,
    orthonormalized,
    scored,
    sweep_blocks,
)
from dtensor.solvers.tucker.subspace import SubspaceIteration
from dtensor.solvers.tucker.truncation import Ranks, corner

_SKETCH_PASSES = 6
_CORE_STEPS = 10
_HALS_ROUNDS = 2
_PATIENCE = 10  # sweeps over which progress on the compressed copy is judged
_MOST_SWEEPS = 2000


class NonnegativeTucker(Solver):
    """The first sweep compresses the data and solves on that. Each later one is two passes."""

    tol = 1e-3
    orthonormal = False

    def __init__(self, tensor: BlockedTensor, problem: TuckerProblem) -> None:
        super().__init__(tensor, problem.seed)
        self.problem = problem

    def sweep(self, state: State | None, number: int) -> State:
        tensor, problem = self.tensor, self.problem
        if state is None and problem.init is not None:
            state = given_start(tensor, problem)
        elif state is None:
            state = sketched_start(tensor, problem, self.tol, _SKETCH_PASSES)
            if not tensor.meter.allows(2):
                return state
        update = partial(_solve, problem.nonnegative, 5)
        return exact_sweep(tensor, state.form, update, known_error(state), problem.nonnegative)

    def finish(self, state: State) -> State:
        return scored(self.tensor, state)


def known_error(state: State) -> float:
    return state.error if state.exact else math.inf


def sketched_start(tensor: BlockedTensor, problem: TuckerProblem, tol: float, passes: int) -> State:
    """A model from a few passes of the default Tucker, which keeps the problem's constraints."""
    solver = SubspaceIteration(tensor, problem.ranks, problem.seed)
    state = iterate(solver, solver.tol, passes)
    if not problem.nonnegative:
        return State(state.form, state.error, state.exact)
    wide = state.carry["wide"]
    missed = state.error**2 * tensor.energy - (energy(wide.core) - energy(state.form.core))
    model, distance = fit_compressed(wide, problem.ranks, problem.nonnegative, max(missed, 0), tol)
    return State(model, math.sqrt(distance / (tensor.energy or 1)), exact=False)


def given_start(tensor: BlockedTensor, problem: TuckerProblem) -> State:
    """The user's `init`, made to keep the constraints. Finding a core for it costs a pass."""
    assert problem.init is not None
    modes, core, factors = problem.nonnegative, problem.init_core, list(problem.init)
    shape = tuple(n if f is None else f.shape[1] for n, f in zip(tensor.shape, factors))
    if core is not None and core.shape != shape:
        raise ValueError(f"The core of init has shape {core.shape}, but needs {shape}.")
    for mode in modes:
        if (f := factors[mode]) is not None and f.min() < 0:
            factors[mode], core = _interpolating(orthonormal(f))[0], None
    positive = constrained(None, modes, tensor.ndim)
    if core is None or (positive and core.min() < 0):
        model = Tucker(best_core(tensor, factors, positive)[0], factors)
    else:
        model = Tucker(core, factors).times(tensor.scale)
    return State(model, math.inf, exact=False)


def best_core(tensor: BlockedTensor, factors: Factors, nonnegative: bool) -> tuple[Array, float]:
    """The least-squares core for these factors, from one pass, and `Block.explained` for it."""
    inverses = [None if f is None else np.linalg.pinv(f).T for f in factors]
    core = tensor.project(inverses).astype(np.float64)
    grams = gram_matrices(factors)
    block = Block(None, core, project(core, grams), grams)
    if nonnegative and core.min() < 0:
        core = nonnegative_core(block._replace(value=np.maximum(core, 0)), 20_000)
    return core, block.explained(core)


def fit_compressed(
    wide: Tucker, ranks: Ranks, modes: Sequence[int], missed: float, tol: float
) -> tuple[Tucker, float]:
    """A model of the tensor `wide`, non-negative in `modes`, and its squared distance to the data.

    `wide` has orthonormal factors, is best in its corner, and is at `missed` from the data.
    Extrapolation with restarts follows Ang and Gillis (2019).
    """
    norm = math.sqrt(energy(wide.core)) or 1.0
    wide, missed = wide.times(1 / norm), missed / norm**2
    total = energy(wide.core)
    best = ahead = nonnegative_start(corner(wide, ranks), modes)
    least = total - energy(corner(wide, ranks).core)
    update = partial(_solve, modes, 1)
    distances, reach, limit = [math.inf], 0.5, 1.0
    for _ in range(_MOST_SWEEPS):
        model, explained = sweep_blocks(wide, ahead, update)
        if total - explained <= distances[-1]:
            ahead = _extrapolated(best, model, reach, modes) if len(distances) > 1 else model
            best, reach, limit = model, min(limit, 1.05 * reach), min(1.0, 1.01 * limit)
        else:
            ahead, reach, limit = best, reach / 1.5, reach
        distances.append(min(distances[-1], total - explained))
        negligible = 2 * tol * (missed + distances[-1]) + 1e-15
        if distances[-1] - least <= negligible / 2:  # as good as the unconstrained model
            break
        if len(distances) > _PATIENCE and distances[-_PATIENCE] - distances[-1] <= negligible:
            break
    distance = max(missed + distances[-1], 0) * norm**2
    return orthonormalized(best, modes).times(norm), distance


def nonnegative_start(model: Tucker, modes: Sequence[int]) -> Tucker:
    """A model that is non-negative in `modes`, near an orthonormal one."""
    pairs = [
        _interpolating(f) if f is not None and mode in modes else (f, None)
        for mode, f in enumerate(model.factors)
    ]
    core = expand(model.core, [change for _, change in pairs])
    core = np.maximum(core, 0) if constrained(None, modes, core.ndim) else core
    return Tucker(core, [f for f, _ in pairs])


def _interpolating(basis: Array) -> tuple[Array, Array]:
    """Non-negative unit columns A, and a square T, with A @ T near `basis`.

    A is the basis of the same span that is diagonal on its most independent rows. The core that
    goes with it holds entries of the tensor itself, so little is lost by clipping either.
    """
    pivots = scipy.linalg.qr(basis.T, mode="r", pivoting=True)[1][: basis.shape[1]]
    columns = np.maximum(basis @ np.linalg.inv(basis[pivots]), 0)
    norms = np.linalg.norm(columns, axis=0)
    return columns / norms, basis[pivots] * norms[:, None]


def _extrapolated(old: Tucker, new: Tucker, reach: float, modes: Sequence[int]) -> Tucker:
    def beyond(mode: int | None, a: Array | None, b: Array | None) -> Array | None:
        if a is None or b is None:
            return None
        value = b + reach * (b - a)
        return np.maximum(value, 0) if constrained(mode, modes, new.core.ndim) else value

    factors = [beyond(mode, *pair) for mode, pair in enumerate(zip(old.factors, new.factors))]
    return Tucker(np.asarray(beyond(None, old.core, new.core)), factors)


def _solve(modes: Sequence[int], effort: int, block: Block, model: Tucker) -> Array:
    if not constrained(block.mode, modes, len(model.factors)):
        inverses = [m if m is None else np.linalg.pinv(m, 1e-12, True) for m in block.matrices]
        return block.value - project(block.gradient, inverses)
    if block.mode is None:
        return nonnegative_core(block, effort * _CORE_STEPS)
    gram = np.asarray(block.matrices[1])
    return hals(gram, block.target, block.value, True, rounds=effort * _HALS_ROUNDS)


def nonnegative_core(block: Block, steps: int) -> Array:
    """Accelerated projected gradient steps (Beck and Teboulle, 2009), which never raise f."""
    # For non-negative Gram matrices this is a diagonal bound on the Hessian that is tight on
    # its leading eigenvector, whatever the scale of the factors' columns.
    bounds = np.ones(())
    for size, gram in zip(block.value.shape, block.matrices):
        bounds = np.multiply.outer(bounds, np.ones(size) if gram is None else _diagonal_bound(gram))
    rates = np.divide(1, bounds, out=np.zeros_like(bounds), where=bounds > 0)
    value = ahead = block.value
    age = 0
    for number in range(steps):
        new = np.maximum(ahead - rates * (block.hessian(ahead) - block.target), 0)
        move, value = new - value, new
        age = 0 if np.vdot((ahead - new) * bounds, move) > 0 else age + 1
        if number % 50 == 49 and energy(ahead - new) <= 1e-26 * energy(new):
            break
        ahead = new + age / (age + 3) * move
    return value if block.explained(value) >= block.explained(block.value) else block.value


def _diagonal_bound(gram: Array) -> Array:
    """A diagonal D with D − gram positive semidefinite."""
    norms = np.sqrt(gram.diagonal())
    return norms * (np.abs(gram) @ np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0))
