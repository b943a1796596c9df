"""Adding a block with gaps to a stream's summary.

The block is completed by a model, and then absorbed like any other. As a rule the summary's own
subspaces give that model. If they predict the block badly, or it shows places that the past never
did, the past and the block are fitted together, and both are completed anew.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from dtensor.blocked import BlockedTensor, coverage
from dtensor.blocked.sources import as_source
from dtensor.formats.lazy import reconstruct
from dtensor.formats.values import Values
from dtensor.formats.weights import absorbed
from dtensor.io import as_dask
from dtensor.kernels.cells import kept_shape
from dtensor.kernels.forms import Tucker
from dtensor.kernels.gaps import with_nan
from dtensor.kernels.products import Array, Box, contract, unfold, without
from dtensor.kernels.rows import least_squares, times
from dtensor.kernels.subspaces import leading
from dtensor.online import unseen
from dtensor.online.past import Past, summary_ranks
from dtensor.online.unseen import Unseen
from dtensor.solvers.completion import completed
from dtensor.solvers.driver import iterate
from dtensor.solvers.problem import TuckerProblem
from dtensor.solvers.tucker import choice, growth
from dtensor.solvers.tucker.truncation import capped, dropped_energy

_HARMLESS = 0.25  # of the usual residual; fills that add less error are not worth a fit
_DIRECTIONS = 32  # that predict the slices of an uncompressed mode
_SWEEPS = 12  # at most, of a fit that only fills


def absorb(
    past: Past, tensor: BlockedTensor, block: Unseen, whole: Unseen, mode: int, plan: growth.Plan
) -> Past:
    """The `past` with its next summary. `block` and `whole` are of the tensor, and of both."""
    along = _along(past, whole, tensor, mode, plan)
    box = _last(tensor, mode)
    blanks = unseen.cut(whole.masks(along), box)
    # The residual of a share ρ of the entries, over ρ, is an unbiased estimate of the whole one.
    odds = unseen.unmarked(blanks, tensor.shape) / block.count - 1 if block.count else 0.0
    step = min(whole.places / whole.count, 1 + odds)
    refit = partial(_refitted, past, tensor, block, whole, mode, plan, along, step)
    if not past.blocks or along != past.along or _reveals(past.unseen, block, mode):
        return refit()
    model, filled = None, tensor
    if block.count < unseen.unmarked(blanks, tensor.shape):
        # Each slice has its own equations, so a long block may get fewer spare columns.
        width = math.isqrt(tensor.budget.room // 8 // tensor.shape[mode])
        if width < (plan.ranks[mode] or 1):
            return refit()
        noise = _noise(past)
        model, residual = predicted(past.form, noise, tensor, mode, width)
        usual = (noise * tensor.scale) ** 2 * block.count + 1e-14 * tensor.energy
        if odds * (residual - usual) > _HARMLESS * usual:
            return refit()
    if block.missing:
        filled = completed(tensor, model, np.full([1] * tensor.ndim, step), blanks)
    plan = plan._replace(ranks=summary_ranks(plan.ranks, along))
    form, missed = filled.attempt(
        lambda: growth.absorb(past.form, past.missed, _kept(filled), mode, plan)
    )
    return replace(past, form=form, missed=math.hypot(past.missed, missed / math.sqrt(step)))


def predicted(
    past: Tucker, noise: float, tensor: BlockedTensor, mode: int, width: int
) -> tuple[Tucker, float]:
    """New slices in the subspaces of an orthonormal model, and their scaled squared residual.

    Each slice's row has at most `width` entries, and the Gaussian prior that the past's rows
    suggest, so that a slice with few observations is filled with little more than they show.
    """
    core, factors = past.times(tensor.scale).core, list[Any](past.factors)
    if factors[mode] is None:
        slices = unfold(core, mode)
        core = contract(core, leading(slices, min(*slices.shape, _DIRECTIONS)), mode)
    core = core.take(range(min(width, core.shape[mode])), mode)
    factors[mode] = rows = np.zeros((tensor.shape[mode], core.shape[mode]))
    grams, rhs = tensor.row_equations(Tucker(core, factors), mode)
    prior = (noise * tensor.scale) ** 2 * past.shape[mode] + 1e-14 * grams.max()
    factors[mode] = rows = least_squares(grams + prior * np.eye(core.shape[mode]), rhs, rows)
    residual = tensor.energy - float(np.vdot(rows, 2 * rhs - times(rows, grams)))
    return Tucker(core, factors).times(1 / tensor.scale), residual


def densified(tensor: BlockedTensor) -> BlockedTensor:
    """A block that can be completed. Fills would make a sparse one dense anyway."""
    if not tensor.is_sparse:
        return tensor
    what = "a sparse block among data with gaps, which a stream fills"
    tensor.budget.require(8 * tensor.size, what, "give smaller blocks")
    values = tensor.project([None] * tensor.ndim) / tensor.scale
    if tensor.has_gaps:
        values[tensor.observed().project([None] * tensor.ndim) == 0] = np.nan
    return _beside(tensor, values)


def _along(
    past: Past, whole: Unseen, tensor: BlockedTensor, mode: int, plan: growth.Plan
) -> int | None:
    """The only mode to compress, if the summary can and should keep land as it is."""
    if (along := whole.land) is None or not (rank := plan.ranks[along]):
        return None
    width = 2 * (rank + plan.spare)  # while a block is joined
    saves = along == mode or not past.blocks or whole.shape[along] > width
    return along if saves and 8 * width * whole.fibres[along].size <= tensor.budget.room else None


def _reveals(past: Unseen, block: Unseen, mode: int) -> bool:
    """Whether the block has observations where the past counts as unobserved."""
    pairs = [(mask, block.slices.get(m)) for m, mask in past.slices.items() if m != mode]
    if past.land == mode:
        pairs.append((past.fibres[mode], block.fibres.get(mode)))
    return any(new is None or (old > new).any() for old, new in pairs)


def _noise(past: Past) -> float:
    """The root mean square of what a model of the stream's ranks leaves of a block."""
    ranks, unit = summary_ranks(past.ranks, past.along), past.unit
    left = (past.missed / unit) ** 2 + dropped_energy(past.form.core / unit, ranks)
    return max(unit * math.sqrt(left / past.unseen.places), past.noise)


def _refitted(
    past: Past,
    tensor: BlockedTensor,
    block: Unseen,
    whole: Unseen,
    mode: int,
    plan: growth.Plan,
    along: int | None,
    step: float,
) -> Past:
    """`absorb`, by a fit of the block together with slices that stand for the past."""
    ranks, blanks = summary_ranks(plan.ranks, along), whole.masks(along)
    joint, basis, mixing, gain = tensor, None, None, 1.0
    if past.blocks:
        # Along a compressed mode, the core's few slices are as good as all that they span.
        if ranks[mode] and whole.land in (None, mode) and past.unseen.land in (None, mode):
            basis = past.form.factors[mode]
        if basis is not None:
            rotation, gain = _evening(basis, plan.seed), math.sqrt(len(basis) / basis.shape[1])
            basis, mixing = basis @ rotation.T, rotation / gain
        joint = _joined(past, mixing, tensor, mode)
    held, box = joint.shape[mode] - tensor.shape[mode], _last(tensor, mode)
    if basis is not None:
        blanks = [mask for mask in blanks if mask.shape[mode] == 1]
    model, noise = None, past.noise
    if whole.count < unseen.unmarked(whole.masks(along), whole.shape) or past.blocks:
        model = joint.attempt(partial(_fitted, joint, plan))
        if block.count:
            distance = tensor.distance(model.cut(box).times(tensor.scale))
            noise = math.sqrt(distance / block.count) / tensor.scale

    old = (np.arange(joint.shape[mode]) < held).reshape(kept_shape(joint.shape, [mode]))
    filled = completed(joint, model, np.where(old, 1.0, step), blanks)
    if gain != 1:
        filled = absorbed(filled, {mode: np.where(old, gain, 1.0)})
    form, missed = filled.attempt(lambda: growth.summary(_kept(filled), plan._replace(ranks=ranks)))
    if joint is not tensor:
        tensor.meter.passes += joint.meter.passes if not joint.source.local else 1
    if basis is not None:
        factors = list[Any](form.factors)
        factors[mode] = np.vstack([basis @ factors[mode][:held], factors[mode][held:]])
        form = Tucker(form.core, factors)
    missed = math.hypot(past.missed, missed / math.sqrt(step))
    return replace(past, form=form, missed=missed, along=along, noise=noise)


def _fitted(tensor: BlockedTensor, plan: growth.Plan) -> Tucker:
    ranks = capped(plan.ranks, tensor.shape)
    coverage.survey(_kept(tensor), max(rank or 0 for rank in ranks))
    solver = choice.default(tensor, TuckerProblem(ranks, plan.seed))
    return iterate(solver, plan.tol, _SWEEPS).form.times(1 / tensor.scale)


def _evening(basis: Array, seed: int) -> Array:
    """A rotation that shares the mean evenly among a core's slices, and all else at random.

    They then look like the data's own slices, whose mean is a fit's first guess for their gaps.
    """
    width = basis.shape[1]
    rng = np.random.default_rng(seed)
    starts = basis.sum(axis=0), np.ones(width)
    old, new = (np.linalg.qr(np.column_stack([s, rng.normal(size=(width, width))])) for s in starts)
    return np.copysign(1, old.R[0, 0] * new.R[0, 0]) * new.Q @ old.Q.T


def _joined(past: Past, mixing: Array | None, tensor: BlockedTensor, mode: int) -> BlockedTensor:
    """The past, with gaps where it saw nothing, and then the block.

    With a `mixing`, the past is only those combinations of its core's slices.
    """
    form, seen = past.form, past.unseen
    masks = [*seen.slices.values(), *(f for m, f in seen.fibres.items() if m in (mode, seen.land))]
    if mixing is not None:
        form = Tucker(contract(form.core, mixing.T, mode), without(form.factors, mode))
        masks = [mask for mask in masks if mask.shape[mode] == 1 and not mask.all()]
    new = as_dask(densified(tensor).source.array).map_blocks(with_nan, dtype=np.float64)
    chunks = ["auto" if m == mode else each for m, each in enumerate(new.chunks)]
    old = reconstruct(Values(form, [None, None, *masks], None), tuple(chunks))
    joint = da.concatenate([old, new], mode)
    return _beside(tensor, joint.compute() if 2 * joint.nbytes <= tensor.budget.room else joint)


def _beside(tensor: BlockedTensor, values: Any) -> BlockedTensor:
    """A tensor with gaps, under the same budget."""
    other = BlockedTensor(as_source(values, tensor.budget.tile(2)), tensor.budget)
    other.accept_gaps()
    other.time = tensor.time
    return other


def _kept(tensor: BlockedTensor) -> BlockedTensor:
    if tensor.is_small:
        tensor.load()
    return tensor


def _last(tensor: BlockedTensor, mode: int) -> Box:
    """Where the block lies in a tensor that it ends."""
    return tuple(slice(-n if m == mode else None, None) for m, n in enumerate(tensor.shape))
