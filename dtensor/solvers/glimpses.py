"""The first copy of data with gaps, from what their survey kept and one or two more passes."""

import math
from dataclasses import replace

import numpy as np

from dtensor.blocked import BlockedTensor, as_blocked, coverage
from dtensor.blocked.glimpse import Glimpse
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, fold, unfold
from dtensor.kernels.rows import solve_rows, times
from dtensor.kernels.subspaces import leading, orthonormal, widen
from dtensor.solvers import copies, costs, fills
from dtensor.solvers.copies import Copy
from dtensor.solvers.costs import Layout
from dtensor.solvers.decisions import decide, noting
from dtensor.solvers.driver import State, can_subtract, uncertainty
from dtensor.solvers.target import Target, per_weight
from dtensor.solvers.tucker.blocks import orthonormalized
from dtensor.solvers.tucker.truncation import Ranks, capped, compressed, parameters, stronger

_STEADY = 0.999  # of the gaps' pattern; if a fixed mask explains it, mixtures of slices are sound
_ROUNDS = 20


def first_copy(tensor: BlockedTensor, layout: Layout, seed: int) -> Copy:
    glimpse, tensor.glimpse, base = tensor.glimpse, None, None
    if glimpse is not None and tensor.meter.allows(2):
        if layout.mask is not None:
            return masked_copy(tensor, glimpse, layout, seed)
        if _can_use(tensor, glimpse, layout):
            copy, whole = _from_sample(tensor, glimpse, layout, seed)
            if whole:
                decide("A sample of slices, solved in memory, explains the others as well.")
                return copy
            if copy.target.lost < tensor.variation / 2:
                base = stronger(copy.tucker.form, fills.TRUSTED * copy.target.lost)
    return fills.fill(tensor, layout, seed, base=base)


def masked_copy(tensor: BlockedTensor, glimpse: Glimpse, layout: Layout, seed: int) -> Copy:
    """Compressed in the one mode that the mask lacks."""
    (mode,), mask, widths = compressed(layout.ranks), np.asarray(layout.mask), layout.widths or ()
    bases: list[Array | None] = [None] * tensor.ndim
    if costs.is_fixed(tensor):
        decide("The mask is fixed along a mode, so it commutes with compressing that mode.")
        tensor.known_energy = None  # after centring, it may lack digits
        bases[mode] = basis_from(
            tensor, glimpse.mixtures, mask, mode, widths[mode] or 0, layout.ranks[mode] or 0
        )
        return exact_copy(tensor, bases, layout)
    # Gaps that move are first filled with the mean of their fibre.
    length, means, hints = tensor.shape[mode], np.asarray(glimpse.means), glimpse.mixtures
    bases[mode] = np.full((length, 1), length**-0.5)
    base = Tucker(means * length**0.5, list(bases))
    if coverage.survey(tensor).explained < _STEADY and glimpse.sample.size:
        means = means if glimpse.mode == mode else means.take(glimpse.rows, glimpse.mode)
        hints = np.nan_to_num(glimpse.sample - means)
    bases[mode] = basis_from(tensor.misfit(base), hints, mask, mode, (widths[mode] or 0) - 1)
    return fills.fill(tensor, layout, seed, base=base, bases=bases)


def basis_from(
    tensor: BlockedTensor, hints: Array, mask: Array, mode: int, width: int, rank: int = 0
) -> Array:
    """From some of the tensor's fibres along the mode; or else from some slices, and a pass."""
    rng = np.random.default_rng(mode)
    if hints.shape[mode] == tensor.shape[mode]:
        return _spanning(unfold(hints, mode), rank, width)
    root = np.sqrt(mask)
    rows = orthonormal(unfold(per_weight(hints, root), mode).T)
    rows = widen(rows, min(width, len(rows)), rng)
    against = per_weight(fold(rows.T, tensor.shape, mode), root)
    return _spanning(tensor.views([None] * tensor.ndim, [(mode,)], [against])[0], rank, width)


def _spanning(columns: Array, rank: int, width: int) -> Array:
    """Their leading directions: few more than the rank, if little lies beyond it."""
    basis = leading(columns, width)
    squares = np.square(basis.T @ columns).sum(axis=1)
    clear = 0 < rank < width and squares[rank] < copies.CLEAR / 2 * squares[rank - 1]
    return np.ascontiguousarray(basis[:, : rank + 2]) if clear else basis


def exact_copy(tensor: BlockedTensor, bases: list[Array | None], layout: Layout) -> Copy:
    """From one pass. A model in these bases is as far from it as from the data."""
    wide = Tucker(tensor.project(bases), bases)
    target = Target.copy(tensor, wide, mask=layout.mask)
    lost = tensor.energy - target.tensor.energy
    target = replace(target, lost=max(lost, 0.0))
    model, distance = copies.truncated(target, layout.ranks)
    exact = can_subtract(tensor, lost / (tensor.energy or 1))
    return Copy(target, State(model, math.sqrt(distance / (tensor.energy or 1)), exact, 0.0))


def _can_use(tensor: BlockedTensor, glimpse: Glimpse, layout: Layout) -> bool:
    """Whether the sample decides a model, and the equations of the other slices fit in memory."""
    rank, seen = layout.ranks[glimpse.mode], glimpse.sample == glimpse.sample
    if not (rank and seen.size and tensor.meter.allows(2)) or tensor.is_weighted:
        return False
    if None in layout.ranks or 8 * tensor.shape[glimpse.mode] * rank**2 > tensor.budget.room:
        return False
    # The rows of the other modes must each be seen often, or the fills of the sample are slow.
    counts = [unfold(seen, mode).sum(axis=1) for mode in range(tensor.ndim)]
    return all(n.min() > max(n.mean() / 2, 20 * r) for n, r in zip(counts, layout.ranks))  # type: ignore[operator]


def _from_sample(
    tensor: BlockedTensor, glimpse: Glimpse, layout: Layout, seed: int
) -> tuple[Copy, bool]:
    """The sample's model, with rows for all slices from one pass; and whether it lacks nothing."""
    mode, sample = glimpse.mode, as_blocked(glimpse.sample)
    sample.accept_gaps()
    sample.checks_range = False
    ranks, widths = (capped(each or (), sample.shape) for each in layout[:2])
    with noting(None):
        model, variance, clear = _solved(sample, Layout(ranks, widths), seed)
    overfit = parameters(model) / sample.count
    factors = list(model.factors)
    factors[mode] = np.zeros((tensor.shape[mode], model.rank(mode)))
    grams, rhs = tensor.row_equations(Tucker(model.core, factors), mode)
    prior = variance * sample.shape[mode] * np.eye(model.rank(mode))  # as the sample's rows spread
    factors[mode] = rows = solve_rows(grams + prior, rhs, 0 * rhs, nonnegative=False)
    explained = np.vecdot(rows, 2 * rhs - times(rows, grams))
    rounding = uncertainty(tensor) * tensor.energy
    distance = max(tensor.energy - explained.sum(), rounding)

    # An event that the sample missed leaves its slices further from the model than the others.
    counts, mean = np.maximum(glimpse.counts, 1), distance / tensor.count
    if glimpse.squares is None:
        alike = mean <= sample.distance(model) / sample.count * (1 + 3 * overfit)
    else:
        allowed = mean * (1 + 4 * overfit + 6 * np.sqrt(2 / counts))
        alike = bool(((glimpse.squares - explained - rounding) / counts <= allowed).all())
    model = _padded(orthonormalized(Tucker(model.core, factors)), layout.ranks)
    target = Target.copy(tensor, model, lost=distance, weight=tensor.count / tensor.size)
    state = State(model, math.sqrt(distance / (tensor.energy or 1)), False, math.inf)
    return Copy(target, state), clear and alike


def _padded(model: Tucker, ranks: Ranks) -> Tucker:
    rng, sizes = np.random.default_rng(0), model.core.shape
    core = np.pad(model.core, [(0, (rank or n) - n) for rank, n in zip(ranks, sizes)])
    return Tucker(core, [widen(np.asarray(f), n, rng) for f, n in zip(model.factors, core.shape)])


def _solved(sample: BlockedTensor, layout: Layout, seed: int) -> tuple[Tucker, float, bool]:
    """A Tucker model of a tensor in memory, without the components that noise would give.

    Also the variance of its residual, and whether that holds little but noise.
    """
    copy, before = fills.fill(sample, layout, seed), math.inf
    for _ in range(_ROUNDS):
        if (distance := copy.tucker.objective or 0.0) > before:
            break  # a component has grown too local for an even fill, so the last model stands
        model, variance, weight = copy.tucker.form, distance / sample.count, copy.target.weight
        noise = 4 * variance * parameters(model) / min(model.core.shape)
        gain = distance - copy.tucker.error**2 * sample.energy
        model = stronger(model, max(noise, fills.TRUSTED * gain) / weight)
        weakest, spare = copy.margins()
        clear = spare <= max(copies.CLEAR * weakest, noise / weight) and gain < distance / 5
        if (exact := distance < 1e-15 * sample.energy) or distance > 0.98 * before:
            break
        copy, before = fills.refined(sample, model, copy.target, layout), distance
    return model, variance, clear or exact
