"""Improving wide bases, which hold a factor's columns and then some spare ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, contract, energy, project, unfold, without
from dtensor.kernels.subspaces import improve, is_small, leading, orthonormal, outside, power_step
from dtensor.solvers.tree import projections
from dtensor.solvers.tucker.truncation import (
    Ranks,
    ambiguity,
    best_rotations,
    corner,
    narrow,
    rotate,
)

_ROUNDS = 4
_SETTLED = 1e-3  # an `ambiguity` at which two power steps from random columns find a basis
PROBES = 2
"""Random columns that look for what a basis has missed."""


def update(
    view: Array, focus: Array, basis: Array, rank: int, tol: float, rng: np.random.Generator
) -> Array:
    """A better wide basis for one mode.

    Its first `rank` columns are HOOI's update, from `focus`: the unfolding with the other modes
    at their ranks. The spare ones follow the rest of `view`, where those modes are wide.
    """
    basis = improve(focus, basis, rank, 2 * tol)
    main, spare = basis[:, :rank], basis[:, rank:].copy()
    if focus is view or not spare.size or basis.shape[0] == basis.shape[1]:
        return basis
    fresh = spare[:, -PROBES:]
    fresh += outside(rng.standard_normal(fresh.shape), main) / np.sqrt(len(basis))
    return orthonormal(np.hstack([main, outside(power_step(view, spare), main)]))


def refine(
    view: BlockedTensor,
    bases: Sequence[Any],
    ranks: Ranks,
    order: Sequence[int],
    tol: float,
    rng: np.random.Generator,
    cold: bool,
    brief: bool,
) -> Tucker:
    """Update the modes in `order` on a view in which all other modes are already contracted.

    Returns the wide model, rotated so that its corner is the best of `ranks`. If `cold`, the
    bases of those modes are random. `tol` is a gain in squared norm too small to pursue.
    If `brief`, the core is too large to iterate on, and each mode is updated just once.
    """
    local: list[Any] = [basis if mode in order else None for mode, basis in enumerate(bases)]
    rotations = [None if basis is None else np.eye(basis.shape[1]) for basis in bases]
    if not order:
        core = view.project(local)
        return rotate(Tucker(core, bases), best_rotations(core, ranks, tol))
    if cold:
        for mode, partial in projections(view, local, order[1:] or order):
            if is_small(matrix := unfold(partial, mode), width := local[mode].shape[1]):
                local[mode] = leading(matrix.astype(np.float64, copy=False), width)
                continue
            for _ in range(2):
                local[mode] = orthonormal(power_step(matrix, local[mode]).astype(np.float64))
        if len(order) == 1 and not brief:
            core = contract(partial.astype(np.float64, copy=False), local[mode], mode)
            factors = [old if new is None else new for old, new in zip(bases, local)]
            wide = rotate(Tucker(core, factors), best_rotations(core, ranks, tol))
            if ambiguity(wide.core, ranks) < _SETTLED:
                return wide
    # Updating the last mode outdates the others, which matters only while it still gains.
    for _ in range(_ROUNDS):
        for mode, partial in projections(view, local, order):
            partial, rank = partial.astype(np.float64, copy=False), ranks[mode] or 0
            if brief:
                cut = tuple(slice(None if m == mode else r) for m, r in enumerate(ranks))
                focus = unfold(partial[cut], mode)
            else:
                core = contract(partial, local[mode], mode)
                rotations = best_rotations(core, ranks, tol, rotations)
                focus = unfold(project(partial, without(narrow(rotations, ranks), mode)), mode)
                before = energy(project(core, narrow(rotations, ranks)))
            local[mode] = update(unfold(partial, mode), focus, local[mode], rank, tol, rng)
            rotations[mode] = np.eye(local[mode].shape[1])
        core = contract(partial, local[mode], mode)
        factors = [old if new is None else new for old, new in zip(bases, local)]
        if brief and cold:
            return Tucker(core, factors)
        rotations = best_rotations(core, ranks, np.inf if brief else tol, rotations)
        wide = rotate(Tucker(core, factors), rotations)
        if brief or len(order) == 1:
            break
        if (energy(corner(wide, ranks).core) - before) * ambiguity(wide.core, ranks) <= 2 * tol:
            break
    return wide
