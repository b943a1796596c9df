"""Compressed copies of the data: the first, and the corrected one that each later pass gives.

A corrected copy has the data's own error and gradient at one model. So a model that is the best
for its own corrected copy is a stationary point on the data, however much the copy leaves out.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Form, Tucker
from dtensor.kernels.gaps import design_matrix
from dtensor.kernels.products import Array, Factors, energy, fold, unfold
from dtensor.kernels.rows import least_squares
from dtensor.kernels.subspaces import extended, leading, orthonormal, outside, widen
from dtensor.solvers.decisions import decide
from dtensor.solvers.driver import Run, State, assess, iterate
from dtensor.solvers.target import Target, coordinates, expanded, masked_energy, per_weight
from dtensor.solvers.tucker.one_pass import OnePass
from dtensor.solvers.tucker.stored import StoredIteration
from dtensor.solvers.tucker.truncation import (
    Ranks,
    best_rotations,
    compressed,
    corner,
    dropped_energy,
    restarted,
    rotate,
)

CLEAR = 0.01
"""Of the weakest direction within the ranks. What is fainter cannot turn it."""
PASSES = 3
"""Of compression: the fewest that find an event which the first sample missed."""


class Copy(NamedTuple):
    target: Target
    tucker: State
    """A Tucker model of the ranks that it was made for. No other model of them is much better."""

    def margins(self) -> tuple[float, float]:
        """The squared norms of the weakest direction within the ranks, and the strongest beyond."""
        core, kept, spare = self.target.tensor.source.array, [], [0.0]
        for mode, rank in enumerate(self.tucker.form.core.shape):
            if self.tucker.form.factors[mode] is not None:
                squares = np.linalg.eigvalsh(unfold(core, mode) @ unfold(core, mode).T)[::-1]
                kept.append(squares[rank - 1])
                spare.append(max(squares[rank : rank + 1], default=0))
        return min(kept), max(spare)

    def is_clear(self, leeway: float = 1.0) -> bool:
        """Whether the data have these ranks, with nothing but far weaker noise beyond them."""
        weakest, spare = self.margins()
        return spare <= leeway * CLEAR * weakest


def compress(
    tensor: BlockedTensor, ranks: Ranks, widths: Ranks, seed: int, may_end: bool = False
) -> Copy:
    """The first copy of complete data. If the fit `may_end` with it, it need keep no data."""
    solver, run = compression(tensor, ranks, widths, seed), Run()
    solver.may_end = may_end
    if not (tensor.meter.allows(2) or solver.first_read):
        decide("Fewer than two passes are allowed, so the copy comes from one-pass sketches.")
        state = replace(OnePass(tensor, ranks, seed).sweep(None, 0), change=math.inf)
        return Copy(Target.copy(tensor, state.form, lost=state.error**2 * tensor.energy), state)
    state = iterate(solver, solver.tol, 1, run)
    if run.stop_reason != "converged":
        run.stop_reason = None
    # Spare columns get little work. Where they hold signal, a model may need it, so it gets more.
    spare = max((w or 0) - (r or 0) for w, r in zip(widths, ranks))
    if deep := tensor.ndim > 2 and spare > 2 and not first_copy(tensor, state).is_clear(10):
        wider = [
            w and r and (w if w == n else w - 2) for w, r, n in zip(widths, ranks, tensor.shape)
        ]
        solver = StoredIteration(tensor, wider, seed, spare=2, restart=False)
    state = iterate(solver, solver.tol, PASSES if tensor.ndim > 2 else solver.max_sweeps, run)
    change = 0.0 if run.stop_reason == "converged" else math.inf
    copy = first_copy(tensor, replace(state, change=change))
    if not deep:
        return copy
    model, distance = truncated(copy.target, ranks, tol=1e-4)
    error = math.sqrt(distance / (tensor.energy or 1))
    return Copy(copy.target, replace(copy.tucker, form=model, error=error))


def compression(tensor: BlockedTensor, ranks: Ranks, widths: Ranks, seed: int) -> StoredIteration:
    spare = max((w or 0) - (r or 0) for w, r in zip(widths, ranks))
    return StoredIteration(tensor, ranks, seed, spare=spare, restart=False)


def first_copy(tensor: BlockedTensor, state: State) -> Copy:
    """From a state of the default Tucker, whose model is the corner of a wider one."""
    wide = state.carry["wide"]
    lost = state.error**2 * tensor.energy - dropped_energy(wide.core, state.form.core.shape)
    return Copy(Target.copy(tensor, wide, lost=max(lost, 0.0)), replace(state, carry={}))


def truncated(
    target: Target,
    ranks: Ranks,
    start: Tucker | None = None,
    restarts: int = 0,
    rng: np.random.Generator | None = None,
    tol: float = 1e-6,
) -> tuple[Tucker, float]:
    """The best Tucker model of a copy, its mask filled with means, and the model's distance."""
    core = values = target.tensor.source.array
    if (mask := target.mask) is not None:
        core = np.where(mask > 0, per_weight(core, mask), target.mean_fibre())
        tol = max(tol, 1e-3)  # with means on land, it is only a start
    tol *= abs(target.lost) / target.weight + 1e-9 * energy(core)
    identities: list[Any] = [r and np.eye(n) for r, n in zip(ranks, core.shape)]
    warm = start and [
        f if f is None else extended(orthonormal(f), eye)
        for f, eye in zip(coordinates(start, target.bases).factors, identities)
    ]
    wide = rotate(Tucker(core, identities), best_rotations(core, ranks, tol, warm))
    model = corner(restarted(wide, ranks, tol, restarts, rng) if rng else wide, ranks)
    distance = masked_energy(values - model.dense() * (1 if mask is None else mask), mask)
    return expanded(model, target.bases), target.lost + target.weight * distance


def _pattern(mask: Array, shape: Sequence[int], mode: int) -> Array:
    """What every row of a mask's unfolding is, along a mode in which the mask is fixed."""
    return np.broadcast_to(mask, [1 if m == mode else n for m, n in enumerate(shape)]).ravel()


def around(
    model: Form, copy: Target | None, widths: Ranks, last: Form | None = None
) -> list[Array | None]:
    """Bases that hold the model's factors, and then the most of what else the last copy held.

    With the step from the `last` model among them, passes converge as conjugate gradients do.
    """
    bases: list[Array | None] = []
    for mode, (factor, width) in enumerate(zip(model.factors, widths)):
        if factor is None or width is None or width >= len(factor):
            bases.append(None)
            continue
        basis = orthonormal(factor)
        if last is not None and (count := (width - basis.shape[1]) // 2) > 0:
            basis = extended(basis, leading(outside(last.factors[mode], basis), count))  # type: ignore[arg-type]
        if copy is not None and (old := copy.bases[mode]) is not None and width > basis.shape[1]:
            unfolding = unfold(copy.tensor.source.array, mode)
            squares, vectors = np.linalg.eigh(unfolding @ unfolding.T)
            rest = outside(old @ (vectors * np.sqrt(squares.clip(0))), basis)
            basis = extended(basis, leading(rest, width - basis.shape[1]))
        bases.append(widen(basis, width, np.random.default_rng(mode)))
    return bases


def corrected(
    tensor: BlockedTensor,
    model: Form,
    bases: Factors,
    step: float = 1.0,
    mask: Array | None = None,
) -> tuple[Target, State]:
    """From one pass, the corrected copy at a model that lies in `bases`, and the model's state.

    The copy is the model plus a `step` of its residual, as far as that lies in the bases or bears
    on the gradient. The state's objective is the model's distance.
    """
    modes, inner = compressed([q if q is None else 1 for q in bases]), coordinates(model, bases)
    own, rows, root = inner.dense(), [], np.sqrt(1.0 if mask is None else mask)
    for mode in modes:
        design = design_matrix(inner, mode)
        if mask is not None:
            design = design * _pattern(root, own.shape, mode)
        rows.append(orthonormal(design.T).T)
    against = [fold(each, own.shape, mode) for mode, each in zip(modes, rows)]
    if mask is not None:
        against = [per_weight(each, root) for each in against]
    source = tensor.misfit(model) if tensor.has_gaps else tensor
    *arms, core = source.views(bases, [*((mode,) for mode in modes), ()], [*against, None])
    if source is tensor:
        state = assess(tensor, model, float(np.vdot(own, 2.0 * core - own)))
        core, value = core - own, state.error**2 * tensor.energy
    else:
        value = source.energy
        state = State(model, math.sqrt(value / (tensor.energy or 1)))

    wider = list(bases)
    for mode, arm in zip(modes, arms):
        wider[mode] = extended(np.asarray(bases[mode]), arm)
    inside = tuple(map(slice, own.shape))
    whole = np.zeros([n if q is None else q.shape[1] for n, q in zip(own.shape, wider)])
    whole[inside] = core
    for mode, arm, each in zip(modes, arms, rows):
        beyond = slice(own.shape[mode], None)
        added = np.asarray(wider[mode])[:, beyond].T @ arm @ each
        whole[(*inside[:mode], beyond, *inside[mode + 1 :])] = root * fold(added, own.shape, mode)
    lost = value - step * masked_energy(whole, mask)
    whole *= step
    whole[inside] += own if mask is None else own * mask
    return Target.copy(
        tensor, Tucker(whole, wider), lost=lost, weight=1 / step, mask=mask
    ), replace(state, objective=value)


def refitted(copy: Target, model: Form, mode: int) -> tuple[Any, float, float]:
    """The model with the best factor for the mode that a copy's mask lacks, and what that gains.

    If the copy was corrected at this model, and the mask is fixed, the data would give the same.
    The last value is the squared sine of the largest angle through which the factor's span turns.
    """
    design, factors = design_matrix(model, mode), list[Any](model.factors)
    gram = (design * np.asarray(copy.mask).ravel()) @ design.T
    rhs = copy.bases[mode] @ (unfold(copy.tensor.source.array, mode) @ design.T)
    old, factors[mode] = factors[mode], least_squares(gram, rhs, factors[mode])
    gain = np.vdot(factors[mode] - old, 2 * rhs - (factors[mode] + old) @ gram)
    turn = np.linalg.norm(outside(orthonormal(factors[mode]), orthonormal(old)), 2) ** 2
    return model._replace(factors=factors), copy.weight * float(gain), float(turn)
