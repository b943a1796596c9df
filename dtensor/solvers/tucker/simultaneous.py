"""Updating every mode's basis from one pass, for tensors whose larger views do not fit."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, contract, energy, project, unfold, without
from dtensor.kernels.subspaces import leading, orthonormal, outside, power_step, widen
from dtensor.solvers.tucker.schedule import oversized_views
from dtensor.solvers.tucker.truncation import (
    Ranks,
    best_rotations,
    compressed,
    core_shape,
    narrow,
    rotate,
    widths_of,
)
from dtensor.solvers.tucker.updates import update


def update_all(
    tensor: BlockedTensor,
    bases: list[Any],
    ranks: Ranks,
    guess: Tucker | None,
    tol: float,
    cold: bool,
    rng: np.random.Generator,
) -> tuple[Tucker, list[Any], Tucker | None, float]:
    """The model in `bases`, the next bases, and the next `guess`: the core, and how to reach them.

    The last value is the squared norm that the modes would gain, each alone, outside `bases`.
    If `cold`, the bases are random. `tol` is a gain in squared norm too small to pursue.
    """
    modes = compressed(ranks)
    widths = widths_of(bases)
    shape = core_shape(widths, tensor.shape)
    # A view that is itself too large is reduced to one step of power iteration.
    against = {m: _row_space(guess, shape, m, ranks, rng) for m in oversized_views(tensor, widths)}
    keeps = [(mode,) for mode in modes]
    *views, core = tensor.views(bases, [*keeps, ()], [*map(against.get, modes), None])
    core = core.astype(np.float64)
    rotations = best_rotations(core, ranks, tol)
    wide = rotate(Tucker(core, bases), rotations)
    updated, gain = list(bases), math.inf if cold or (against and guess is None) else 0.0
    for mode in modes:
        view, rank = views.pop(0).astype(np.float64, copy=False), ranks[mode] or 0
        if mode in against:
            updated[mode] = orthonormal(view)
            gain += energy(outside(view[:, :rank], bases[mode]))
        elif cold:  # random bases have no best columns
            focus = unfold(view, mode)
            start = orthonormal(power_step(focus, bases[mode]))
            updated[mode] = update(focus, focus, start, rank, tol, rng)
        else:
            focus = unfold(project(view, without(narrow(rotations, ranks), mode)), mode)
            updated[mode] = update(unfold(view, mode), focus, bases[mode], rank, tol, rng)
            rows = orthonormal(focus.T @ np.asarray(wide.factors[mode])[:, :rank])
            gain += energy(outside(focus @ rows, bases[mode]))
    if not against:
        return wide, updated, None, gain
    inverses = [
        None if old is None else np.linalg.pinv(old.T @ new[:, :rank], 0.02).T
        for old, new, rank in zip(bases, updated, ranks)
    ]
    return wide, updated, Tucker(core, inverses), gain


def _row_space(
    guess: Tucker | None, shape: Sequence[int], mode: int, ranks: Ranks, rng: np.random.Generator
) -> Array:
    """A tensor of `shape` with orthonormal slices along `mode`, the first spanning the core's."""
    others = [n for m, n in enumerate(shape) if m != mode]
    columns = np.empty((math.prod(others), 0))
    if guess is not None:
        core = project(guess.core, without(guess.factors, mode))
        for m, size in enumerate(shape):
            if m != mode and ranks[m] is not None:
                core = contract(core, np.eye(core.shape[m], size), m)
        columns = leading(unfold(core, mode).T, min(ranks[mode] or 0, len(columns)))
    slices = np.zeros((shape[mode], len(columns)))
    slices[: len(columns)] = widen(columns, min(slices.shape), rng).T
    return np.moveaxis(slices.reshape(shape[mode], *others), 0, mode)
