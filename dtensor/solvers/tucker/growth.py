"""Updating a Tucker model with new slices along one mode, without the slices that it came from.

Models and distances here are in the data's own units, since each block has its own scale.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor, as_blocked
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import energy, gram_matrices, only, project, unfold, without
from dtensor.kernels.subspaces import extended, outside
from dtensor.solvers.copies import Copy
from dtensor.solvers.driver import State, can_subtract, iterate, uncertainty
from dtensor.solvers.problem import TuckerProblem
from dtensor.solvers.target import Target
from dtensor.solvers.tucker.blocks import Block, factor_target, hessian_matrices
from dtensor.solvers.tucker.default import approximation
from dtensor.solvers.tucker.schedule import view_bytes
from dtensor.solvers.tucker.singleshot import INNER_STEPS, Exact
from dtensor.solvers.tucker.steps import line_search
from dtensor.solvers.tucker.subspace import SubspaceIteration
from dtensor.solvers.tucker.truncation import (
    Ranks,
    best_rotations,
    capped,
    compressed,
    corner,
    dropped_energy,
    narrow,
    parameters,
    rotate,
)
from dtensor.solvers.tucker.updates import PROBES

_MOST_PASSES = 8  # to find a block's own subspaces
_SWEEPS = {"sketch": 2, "random": 20}  # of the paper's update; each one forgets more
_SETTLED = 1e-3
_LARGE = 2**21  # entries; fewer do not measure the noise well enough to save a pass
_FLAT = 0.05  # of the squared distance; with more in the spare columns, it is not just noise
_HARMLESS = 1e-2  # of the squared distance; losing less is not worth reading a block again


class Plan(NamedTuple):
    ranks: Ranks
    spare: int
    """Columns that a summary has beyond the ranks."""
    tol: float
    """A relative fall in a block's error that is not worth another pass."""
    seed: int


def summary(tensor: BlockedTensor, plan: Plan) -> tuple[Tucker, float]:
    """An orthonormal model with spare columns, and its distance."""
    ranks, spare, tol, seed = plan
    solver = SubspaceIteration(
        tensor, capped(ranks, tensor.shape), seed, spare=max(spare, PROBES), restart=False
    )
    solver.tol = tol
    state = iterate(solver, tol, _MOST_PASSES)
    wide = corner(state.carry["wide"], [r and r + spare for r in ranks])
    missed = max(state.error**2 * tensor.energy - dropped_energy(wide.core, ranks), 0.0)
    return wide.times(1 / tensor.scale), math.sqrt(missed) / tensor.scale


def stationary_summary(
    past: Tucker, distance: float, tensor: BlockedTensor, mode: int, plan: Plan
) -> tuple[Tucker, float] | None:
    """A `summary` of new slices from one pass, if a second would gain less than `plan.tol`.

    The pass contracts one mode with the stream's factor, which the block therefore cannot
    improve. That loses nothing if what is left is white noise, as strong as it was in the past.
    """
    ranks, shape = plan.ranks, tensor.shape
    others = [m for m in compressed(ranks) if m != mode]
    if not (plan.tol and distance and tensor.size >= _LARGE and len(compressed(ranks)) > 1):
        return None
    # Of the modes that shrink the block enough, the shortest has the best known factor.
    fixed = max(others, key=lambda m: (min(shape[m] / (ranks[m] or 1), 16), -shape[m]))
    bases = only(narrow(past.factors, ranks), [fixed])
    spare = dropped_energy(past.core / distance, ranks)  # little, if the residual is noise
    too_large = view_bytes(tensor, ranks, (fixed,)) > tensor.budget.room
    if spare > _FLAT or too_large:
        return None

    view = tensor.holding(tensor.project(bases))
    inner = [None if m == fixed else r for m, r in enumerate(ranks)]
    wide, _ = summary(view, plan._replace(ranks=inner))
    model = corner(wide, inner)
    residual = tensor.energy - energy(model.core)
    freedom = view.size - parameters(model)
    if freedom < _LARGE / 64 or not can_subtract(tensor, residual / (tensor.energy or 1)):
        return None
    variance = residual / tensor.size
    before = (distance * tensor.scale) ** 2 * (1 + spare) / math.prod(past.shape)
    inside = (view.energy - energy(model.core)) / freedom
    if abs(before / variance - 1) > 2 * plan.tol:
        return None
    if abs(inside / variance - 1) > 2 * plan.tol + 3 * math.sqrt(2 / freedom):
        return None
    factors = [f if b is None else b for b, f in zip(bases, wide.factors)]
    missed = math.sqrt(tensor.energy - energy(wide.core)) / tensor.scale
    return Tucker(wide.core, factors).times(1 / tensor.scale), missed


def absorb(
    past: Tucker, distance: float, tensor: BlockedTensor, mode: int, plan: Plan
) -> tuple[Tucker, float]:
    """The `summary` of [past; tensor], joined along `mode`. `past` is one too, at `distance`.

    The past lies in its own subspaces, and the block nearly so in the block's. In a basis of
    both, the joined tensor is a small core, which is then truncated. The distance is to that
    joined tensor.
    """
    ranks, widths = plan.ranks, [r and r + plan.spare for r in plan.ranks]
    plan = plan._replace(spare=(plan.spare + 1) // 2)
    new, missed = stationary_summary(past, distance, tensor, mode, plan) or summary(tensor, plan)
    bases = [
        None if u is None else v if m == mode else extended(u, v)
        for m, (u, v) in enumerate(zip(past.factors, new.factors))
    ]
    sizes = [n if b is None else b.shape[1] for n, b in zip(tensor.shape, bases)]
    held = past.core.shape[mode]
    sizes[mode] += held
    tensor.budget.require(8 * math.prod(sizes), "the joined core")
    if (
        _unseen(corner(past, ranks), new, mode) * tensor.energy
        <= _HARMLESS * (missed * tensor.scale) ** 2
    ):
        block = project(
            new.core, [None if v is None else v.T @ b for v, b in zip(new.factors, bases)]
        )
    else:  # reading the block again keeps what is faint in it, but lies in the stream's subspaces
        block = tensor.project(bases).astype(np.float64, copy=False)
        rest = max(tensor.energy - energy(block), uncertainty(tensor) * tensor.energy)
        missed = min(missed, math.sqrt(rest) / tensor.scale)
        block = block / tensor.scale

    core = np.zeros(sizes)
    core[tuple(map(slice, past.core.shape))] = past.core
    np.moveaxis(core, mode, 0)[held:] = np.moveaxis(block, mode, 0)
    scale = float(np.abs(core).max()) or 1.0  # the past may be far larger than the block
    core /= scale
    widths = capped(widths, sizes)
    rotations = best_rotations(core, widths, np.inf)
    core = project(core, rotations)
    factors: list[Any] = []
    for m, (basis, rotation) in enumerate(zip(bases, narrow(rotations, widths))):
        if basis is None or rotation is None:
            factors.append(None)
        elif m == mode:
            factors.append(np.vstack([past.factors[m] @ rotation[:held], basis @ rotation[held:]]))
        else:
            factors.append(basis @ rotation)
    wide = Tucker(core[tuple(map(slice, widths))] * scale, factors)
    return wide, math.hypot(missed, math.sqrt(dropped_energy(core, widths)) * scale)


def _unseen(past: Tucker, new: Tucker, mode: int) -> float:
    """The share of a tensor like `past` that lies outside the subspaces of `new`, `mode` apart."""
    core = past.core / (float(np.abs(past.core).max()) or 1.0)
    pairs = enumerate(zip(without(past.factors, mode), new.factors))
    return sum(
        float(np.square(outside(u, v)).sum(axis=0) @ np.square(unfold(core, m)).sum(axis=1))
        for m, (u, v) in pairs
        if u is not None and v is not None
    ) / (energy(core) or 1.0)


def truncated(
    wide: Tucker, missed: float, ranks: Ranks, nonnegative: Sequence[int]
) -> tuple[Tucker, float]:
    """The best model of `ranks` for a summary, and its distance to the data.

    The data's norm must be about 1, and the summary is at `missed` from it.
    """
    ranks = capped(ranks, wide.core.shape)
    wide = rotate(wide, best_rotations(wide.core, ranks, 1e-6 * missed**2))
    if nonnegative:
        target = Target.copy(as_blocked(wide.core), wide, lost=missed**2)
        copy = Copy(target, State(corner(wide, ranks), math.inf))
        model, squared = approximation(copy, TuckerProblem(ranks, nonnegative=tuple(nonnegative)))
        return model, math.sqrt(squared)
    return corner(wide, ranks), math.sqrt(missed**2 + dropped_energy(wide.core, ranks))


def singleshot_online(past: Tucker, solver: Exact, mode: int) -> tuple[Tucker, float]:
    """Section 3.1: append rows to one factor, and take gradients from the new slices alone.

    The slices are the solver's tensor. Returns the model and its distance to [past; slices].
    """
    tensor = solver.tensor
    past = past.times(tensor.scale)
    core, factors, old = past.core, list(past.factors), past.factors[mode]
    if old is None:
        shape = [*core.shape[:mode], tensor.shape[mode], *core.shape[mode + 1 :]]
        core = np.concatenate([core, np.zeros(shape)], mode)
    else:
        rows = np.zeros((tensor.shape[mode], old.shape[1]))
        if solver.settings.start == "random":
            rows = solver.draw(mode, rows.shape) * np.sqrt(np.mean(old**2))
        else:
            target = factor_target(tensor.project(without(factors, mode)), core, mode)
            block = Block(mode, rows, target, hessian_matrices(core, gram_matrices(factors), mode))
            rows = line_search(block, 20 * old.shape[1], solver.is_constrained(mode))
        factors[mode] = np.vstack([old, rows])
    model, fresh, last = Tucker(core, factors), slice(past.shape[mode], None), math.inf
    for _ in range(_SWEEPS[solver.settings.start]):
        model, distance, _ = solver.sampled_sweep(tensor, model, mode, fresh, INNER_STEPS)
        if abs(last - distance) <= 2 * _SETTLED * distance + uncertainty(tensor) * tensor.energy:
            break
        last = distance
    kept = model.cut(tuple(slice(n) for n in past.shape))
    forgotten = _inner(past, past) - 2 * _inner(past, kept) + _inner(kept, kept)
    return model.times(1 / tensor.scale), math.sqrt(distance + max(forgotten, 0)) / tensor.scale


def _inner(a: Tucker, b: Tucker) -> float:
    cosines = [None if f is None else f.T @ g for f, g in zip(a.factors, b.factors)]
    return float(np.vdot(project(a.core, cosines), b.core))
