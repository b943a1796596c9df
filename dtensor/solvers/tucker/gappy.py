"""The block descent of Tucker over the observed entries alone.

Each factor row solves its own least-squares problem. The core's is too large to form, so it
takes a few steps of conjugate gradients in each sweep.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import (
    Array,
    contract,
    expand,
    gram_matrices,
    inner_along,
    project,
    unfold,
    without,
)
from dtensor.kernels.rows import diagonal, hals, least_squares, times
from dtensor.solvers.copies import truncated
from dtensor.solvers.priors import Strength
from dtensor.solvers.target import Target, coordinates, expanded, shortened
from dtensor.solvers.tucker.blocks import Block, polar
from dtensor.solvers.tucker.nonnegative import solve_block
from dtensor.solvers.tucker.steps import conjugate
from dtensor.solvers.tucker.truncation import Ranks, capped

_ROUGH_SWEEPS = 5


def gappy_sweep(
    target: Target,
    model: Tucker,
    ridge: float | None,
    strength: Strength | None,
    distance: float,
    nonnegative: Sequence[int] = (),
) -> tuple[Tucker, float]:
    """The next model, and 2⟨X, M⟩ − ‖M‖². On the data: a pass per mode, and three more.

    Rows are held back by a `ridge`, or by a prior of some `strength` for a model at `distance`.
    Factors are orthonormal, but for the `nonnegative` ones.
    """
    core, factors = _better_core(target, model, nonnegative), list[Any](model.factors)
    for mode in (mode for mode, f in enumerate(factors) if f is not None):
        # The prior is set per column, so weak directions must not mix with strong ones.
        if mode not in nonnegative:
            axes = np.linalg.eigh(inner_along(core, core, mode))[1]
            core, factors[mode] = contract(core, axes, mode), factors[mode] @ axes
        model = Tucker(core, factors)
        equations = grams, rhs = _row_equations(target, model, mode)
        if ridge:  # the entries of an orthonormal factor have variance 1 / rows
            equations = grams + ridge * len(rhs) * np.eye(rhs.shape[1]), rhs
        elif strength is not None and (target.mask is None or strength.observed < 1):
            seen, whole = (
                _masses(each, factors[mode]) for each in (grams, _grams(model, strength.land, mode))
            )
            noise = max(strength.multiple, 1) * strength.noise(distance, seen, whole)
            equations = _held_back(grams, rhs, factors[mode], noise)
        if mode in nonnegative:
            new = factors[mode] = hals(*equations, factors[mode], lambda c, *_: np.maximum(c, 0))
        else:
            new = least_squares(*equations, factors[mode])
            factors[mode], stretch = polar(new @ axes.T)
            core = contract(core, axes.T @ stretch, mode)
        explained = float(np.vdot(new, 2 * rhs - times(new, grams)))
    return Tucker(core, factors), explained


def unmasked(copy: Target, ranks: Ranks) -> Target:
    """A rough Tucker model of a copy with a mask, as a far smaller copy without one.

    The copy's own zeros would give a start components that describe the mask.
    """
    inner, bases = copy.anchored.in_coordinates(range(len(ranks)))
    model = coordinates(truncated(copy, capped(ranks, inner.shape))[0], bases)
    for _ in range(_ROUGH_SWEEPS):
        model = gappy_sweep(inner, model, None, None, math.inf)[0]
    return Target.copy(copy.tensor, expanded(model, bases), lost=copy.lost)


def _better_core(target: Target, model: Tucker, nonnegative: Sequence[int]) -> Array:
    tensor, mask, (core, factors) = target.tensor, target.mask, model
    if mask is None:

        def hessian(step: Array) -> Array:
            return -tensor.misfit(Tucker(step, factors), 0).project(factors)

        gradient, density = -tensor.misfit(model).project(factors), tensor.count / tensor.size
    else:
        short = shortened(factors, _fixed(mask))

        def hessian(step: Array) -> Array:
            return project(expand(step, short) * mask, short)

        inner = coordinates(model, target.bases).factors
        gradient, density = hessian(core) - project(tensor.source.array, inner), mask.mean()
    if not nonnegative:
        return conjugate(hessian, core, gradient, 2 if mask is None else 4)
    # The step as if the gaps were spread evenly, cut short where they are not.
    grams = gram_matrices(factors)
    even = Block(None, core, project(core, grams) - gradient / density, grams)
    step = solve_block(nonnegative, even, model) - core
    slope, curvature = -np.vdot(gradient, step), np.vdot(step, hessian(step))
    return core + step * (np.clip(slope / curvature, 0, 1) if curvature > 0 else 0)


def _fixed(mask: Array) -> list[int]:
    return [mode for mode, n in enumerate(mask.shape) if n == 1]


def _row_equations(target: Target, model: Tucker, mode: int) -> tuple[Array, Array]:
    if (mask := target.mask) is None:
        return target.tensor.row_equations(model, mode)
    inner, basis = coordinates(model, target.bases), target.bases[mode]
    view = project(target.tensor.source.array, without(inner.factors, mode))
    rhs = inner_along(view, model.core, mode)
    return _grams(model, mask, mode), rhs if basis is None else basis @ rhs


def _masses(grams: Array, factor: Array) -> Array:
    """The squared norm of each slice of the core, over the entries that gave these matrices."""
    return (diagonal(grams) * factor**2).sum(axis=0)


def _grams(model: Tucker, mask: Array | None, mode: int) -> Array:
    """For the rows of one factor, over the entries of a mask that is fixed along some modes."""
    fixed = list(range(model.core.ndim)) if mask is None else _fixed(mask)
    design = expand(model.core, without(shortened(model.factors, fixed), mode))
    if mask is None or mode in fixed:
        return inner_along(design if mask is None else design * mask, design, mode)
    # Sums along the modes in which the mask is fixed serve every row.
    varying = [m for m, n in enumerate(mask.shape) if n > 1 and m != mode]
    pattern, rank = unfold(mask, mode), model.rank(mode)
    places = design.transpose(*varying, mode, *fixed).reshape(pattern.shape[1], rank, -1)
    return (pattern @ (places @ places.mT).reshape(len(places), -1)).reshape(-1, rank, rank)


def _held_back(grams: Array, rhs: Array, factor: Array, noise: Array) -> tuple[Array, Array]:
    """The equations with a Gaussian prior fitted to each column of `factor`.

    It pulls rows that were seen rarely towards the mean row, and hardly moves the others. Its
    weight is capped at a usual row's curvature, or a component that starts weak would die.
    """
    if not noise.any() or grams.ndim == 2 or not (seen := diagonal(grams).any(axis=1)).any():
        return grams, rhs
    rows = factor[seen]
    # Only a column that carries a level is centred on it. A weak one would turn constant.
    centre = np.where(rows.mean(axis=0) ** 2 > rows.var(axis=0), rows.mean(axis=0), 0)
    with np.errstate(all="ignore"):
        prior = noise / np.mean((rows - centre) ** 2, axis=0)
    prior = np.fmin(prior, diagonal(grams)[seen].mean(axis=0))
    return grams + np.diag(prior), rhs + prior * centre
