"""Non-negative Tucker: its starts, and the update of each block."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Kruskal, Tucker
from dtensor.kernels.products import Array, Factors, energy, expand, gram_matrices, project
from dtensor.kernels.rows import hals
from dtensor.kernels.subspaces import orthonormal
from dtensor.solvers.driver import State
from dtensor.solvers.problem import TuckerProblem
from dtensor.solvers.tucker.blocks import Block, constrained
from dtensor.solvers.tucker.truncation import Ranks

_CORE_STEPS = 10


def given_start(tensor: BlockedTensor, problem: TuckerProblem) -> State:
    """The user's `init`, made to keep the constraints. Finding a core for it costs a pass."""
    assert problem.init is not None
    modes, core, factors = problem.nonnegative, problem.init_core, list(problem.init)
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


def from_cp(weights: Array, columns: Sequence[Array], ranks: Ranks, modes: Sequence[int]) -> Tucker:
    """A Tucker model near a CP model, with the most independent of its columns in each mode."""
    from scipy.optimize import nnls

    factors: list[Any] = []
    mixtures = []
    for mode, (f, rank) in enumerate(zip(columns, ranks)):
        chosen = f[:, scipy.linalg.qr(f * weights**0.5, mode="r", pivoting=True)[1][:rank]]
        factors.append(rank and chosen)
        if rank is None:
            mixtures.append(f)
        elif mode in modes:
            mixtures.append(np.transpose([nnls(chosen, column)[0] for column in f.T]))
        else:
            mixtures.append(np.linalg.pinv(chosen) @ f)
    return Tucker(Kruskal(weights, mixtures).dense(), factors)


def solve_block(modes: Sequence[int], block: Block, model: Tucker) -> Array:
    if not constrained(block.mode, modes, len(model.factors)):
        inverses = [m if m is None else np.linalg.pinv(m, 1e-12, True) for m in block.matrices]
        return block.value - project(block.gradient, inverses)
    if block.mode is None:
        return nonnegative_core(block, _CORE_STEPS)
    gram = np.asarray(block.matrices[1])
    return hals(gram, block.target, block.value, lambda column, *_: np.maximum(column, 0), 2)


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
