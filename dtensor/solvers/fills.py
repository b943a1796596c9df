"""Copies of data with gaps, which ever better Tucker models fill."""

import math

import numpy as np

from dtensor.blocked import BlockedTensor, coverage
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, Factors, energy
from dtensor.kernels.subspaces import extended
from dtensor.solvers import copies
from dtensor.solvers.copies import Copy
from dtensor.solvers.costs import Layout
from dtensor.solvers.decisions import noting
from dtensor.solvers.driver import State
from dtensor.solvers.target import Target, coordinates, masked_energy
from dtensor.solvers.tucker.truncation import Ranks, stronger, widths_of

TRUSTED = 0.05
"""Of a residual. The errors of filling it make no component that is stronger."""


def step(tensor: BlockedTensor, mask: Array | None = None) -> float:
    """What makes up for the zeros in the gaps of a residual, beside a copy's `mask`."""
    gaps = coverage.survey(tensor)
    return 1 / (gaps.densities[2] if mask is None else gaps.excess)


def fill(
    tensor: BlockedTensor,
    layout: Layout,
    seed: int,
    base: Tucker | None = None,
    bases: Factors | None = None,
) -> Copy:
    """A `rough` copy, and then better ones for as long as each gains much.

    The errors of a fill look like components, and one that fitted them would hand them on for
    ever. So only components that are far stronger than those errors make the next fill.
    """
    seen = tensor.count / tensor.size if layout.mask is None else coverage.survey(tensor).explained
    previous, copy = math.inf, rough(tensor, layout, seed, base, bases)
    while True:
        before = copy.tucker.objective or 0.0
        least = min(30 * (1 - seen), TRUSTED) * before / copy.target.weight
        base = stronger(copy.tucker.form, least)
        after = copy.target.distance(base, 0.0, exactly=True)
        # Each fill must be far better than the last, as the copy promised and as it turned out.
        worth = 1e-20 * tensor.energy < before < 0.8 * previous and after < 0.7 * before
        whole = widths_of(base.factors) == list(layout.ranks)
        if whole or not worth or not tensor.meter.allows(2 * copies.PASSES):
            return copy
        previous = before
        if layout.mask is None:
            copy = rough(tensor, layout, seed, base)
        else:  # with one mode compressed, the copy is wide enough to hold what the fill lacks
            copy = refined(tensor, base, copy.target, layout)


def rough(
    tensor: BlockedTensor,
    layout: Layout,
    seed: int,
    base: Tucker | None = None,
    bases: Factors | None = None,
) -> Copy:
    """`base`, or else the mean, plus a fit of its residual, in which gaps are zeros.

    A start that took the gaps themselves for zeros would spend a component on the hole.
    With `bases` for the residual, this takes one pass.
    """
    ranks, widths, mask, _ = layout
    base = base or _level(tensor, ranks)
    residual, length = tensor.misfit(base), step(tensor, mask)
    if bases is not None:
        rest = Target.copy(tensor, Tucker(residual.project(bases), bases))
    else:
        with noting(None):
            rest = copies.compress(residual, ranks, widths or ranks, seed).target
    core, before = rest.tensor.source.array, residual.energy
    if length > 2 and tensor.meter.allows(2):  # few observations may lie anywhere
        seen = tensor.misfit(Tucker(core, rest.bases), data=0).measure_energy()
        length = energy(core) / seen if seen else length
    bases = [q if q is None else extended(q, f) for q, f in zip(rest.bases, base.factors)]
    whole = coordinates(base, bases).dense()
    whole = whole if mask is None else whole * mask
    whole[tuple(map(slice, core.shape))] += length * core
    lost = max(before - length * masked_energy(core, mask), 0.0)
    target = Target.copy(tensor, Tucker(whole, bases), lost=lost, weight=1 / length, mask=mask)
    return _with_model(tensor, target, ranks, before, 1e-6)


def refined(tensor: BlockedTensor, model: Tucker, last: Target, layout: Layout) -> Copy:
    """From one pass, the corrected copy at a model."""
    bases, mask = copies.around(model, last, layout.widths or ()), layout.mask
    target, state = copies.corrected(tensor, model, bases, step(tensor, mask), mask)
    return _with_model(tensor, target, layout.ranks, state.objective or 0.0, 1e-4)


def _with_model(
    tensor: BlockedTensor, target: Target, ranks: Ranks, before: float, tol: float
) -> Copy:
    """The objective of its state is the distance of the model that filled it."""
    model, distance = copies.truncated(target, ranks, tol=tol)
    error = math.sqrt(max(distance, 0) / (tensor.energy or 1))
    return Copy(target, State(model, error, False, math.inf, objective=before))


def _level(tensor: BlockedTensor, ranks: Ranks) -> Tucker:
    sizes = [n if r else 1 for r, n in zip(ranks, tensor.shape)]
    level = coverage.survey(tensor).mean * math.sqrt(math.prod(sizes))
    core = np.full([n // size for n, size in zip(tensor.shape, sizes)], level)
    return Tucker(core, [np.full((n, 1), n**-0.5) if r else None for r, n in zip(ranks, sizes)])
