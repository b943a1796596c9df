"""The cost model: what sweeps, copies and passes cost, and so which of them a default spends.

Costs are in multiply-adds, and follow from shapes alone. They never depend on a clock, on the
workers, or on a limit that is not reached, so neither does the model.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor, coverage
from dtensor.kernels.products import Array
from dtensor.solvers.decisions import decide
from dtensor.solvers.target import Target

Ranks = Sequence[int | None]

_ROUND = 2**32  # that one descent may take before it reports back; some tenths of a second
FETCH = 16  # multiply-adds that take as long as fetching an entry from memory
_READ = 160  # or as reading one from storage
_PASS = 2**25  # or as setting up a pass, and Python's part in a sweep
_NONZERO = 16  # dense entries that cost as much as a nonzero, whose rows are fetched at random
_MOST_STARTS = 8  # at once; Python's time for a step then equals the arithmetic on a usual copy
_SAVING = 2  # a copy must cut a sweep's work by this, to repay the passes that make and mend it
_FEW = 10  # observations per parameter; with fewer, least squares predicts clearly worse


class Layout(NamedTuple):
    """How a default fit compresses its data."""

    ranks: Ranks
    """Of the Tucker model that the copy is made for."""
    widths: Ranks | None
    """Of the copy. `None` if none would pay."""
    mask: Array | None = None
    """The gaps' pattern, which the copy keeps by leaving the modes in which it varies whole."""
    corrected: bool = False
    """Whether the fit converges on corrected copies, rather than on the data itself."""


def layout(tensor: BlockedTensor, ranks: Ranks, parameters: int) -> Layout:
    if tensor.has_gaps and not _can_fill(tensor, parameters):
        return Layout(ranks, None)
    if tensor.has_gaps and (found := masked(tensor, ranks)):
        return found
    if is_thin(tensor, parameters + _core(tensor, ranks)):
        return Layout(ranks, None)  # a Tucker model could not fill the gaps
    return _compressed(tensor, ranks)


def masked(tensor: BlockedTensor, ranks: Ranks) -> Layout | None:
    """With the gaps' pattern as weights, which commute with contracting the mode that they lack."""
    if (mask := coverage.survey(tensor).pattern) is None:
        return None
    modes = [m for m, n in enumerate(mask.shape) if n < tensor.shape[m] and ranks[m]]
    if not modes:
        return None
    (mode,) = modes
    rank = ranks[mode] or 0
    width = min(3 * rank + 2, widest(tensor, mask, mode))
    if width < rank + 2:
        if (needed := 8 * (rank + 2) * mask.size) > tensor.copy_room:
            decide(f"A copy with the mask would save passes, but {needed:,} bytes do not fit.")
        return None
    ranks, widths = ([n if m == mode else None for m in range(tensor.ndim)] for n in (rank, width))
    return Layout(ranks, widths, mask, not tensor.is_free)


def widest(tensor: BlockedTensor, mask: Array, mode: int) -> int:
    """The most slices that a copy which keeps the mask may have."""
    length = tensor.shape[mode]
    return int(
        min(length / _SAVING if tensor.is_free else length - 1, tensor.copy_room / 8 / mask.size)
    )


def is_fixed(tensor: BlockedTensor) -> bool:
    """Whether all slices along one mode are known to have the same gaps and weights."""
    if (gaps := tensor.gaps) is None or gaps.pattern is None or gaps.explained < 1 - 1e-12:
        return False
    return all(np.less_equal(mask.shape, gaps.pattern.shape).all() for mask in gaps.unobserved)


def without_mask(tensor: BlockedTensor, ranks: Ranks) -> Layout:
    """The `layout` of complete data, which takes no read."""
    return _compressed(tensor, ranks)


def _can_fill(tensor: BlockedTensor, parameters: int) -> bool:
    """Whether the errors of a fill average out. They do not if a few entries hold the signal."""
    gaps = coverage.survey(tensor)
    odds = 1 / gaps.densities[1] - 1
    return not tensor.is_sparse and 2 * odds * parameters < gaps.effective


def _compressed(tensor: BlockedTensor, ranks: Ranks) -> Layout:
    def pays(widths: Ranks) -> bool:
        return fits(tensor, widths) and _SAVING * _core(tensor, widths) <= _entries(tensor)

    # Each spare column multiplies the core, so a tensor of high order gets few. But they decide
    # between minima, so there are twice as many if a pass costs far less than the starts will.
    columns = max(rank or 0 for rank in ranks)
    usual = max(4, columns // 2 + 1) if tensor.ndim < 5 else 2
    most = columns + 2 * usual
    views = sum(tensor.shape) * most ** (tensor.ndim - 1) * tensor.is_sparse
    cheap = 32 * (_entries(tensor) + views) * most <= _ROUND
    for spare in usual * (1 + cheap), usual, 2:
        if pays(widths := [r and min(r + spare, n) for r, n in zip(ranks, tensor.shape)]):
            wider = [w and r and w + r for w, r in zip(widths, ranks)]
            return Layout(ranks, widths, None, not tensor.is_free and pays(wider))
    return Layout(ranks, None)


def land(tensor: BlockedTensor) -> Array | None:
    """Ones, with zeros in the fibres that are never observed; of size 1 along some mode."""
    masks = coverage.survey(tensor).unobserved if tensor.has_gaps else ()
    regions = [mask for mask in masks if sum(n > 1 for n in mask.shape) > 1]
    if not regions:
        return None
    along = [mode for mode, n in enumerate(regions[0].shape) if n == 1]
    seen = [~mask for mask in masks if all(mask.shape[mode] == 1 for mode in along)]
    return np.asarray(math.prod(seen), np.float64)


def is_thin(tensor: BlockedTensor, parameters: int) -> bool:
    """A fixed mask leaves nothing to predict, so it never makes a tensor thin."""
    return tensor.has_gaps and tensor.count < _FEW * parameters and not is_fixed(tensor)


def noise(tensor: BlockedTensor, distance: float) -> float:
    """Twice the squared norm of the best component of white noise, at this distance."""
    return 2 * distance / tensor.count * sum(map(math.sqrt, tensor.shape)) ** 2


def fits(tensor: BlockedTensor, widths: Ranks) -> bool:
    """Whether a core of these widths is no larger than the answer to a pass may be."""
    return 8 * _core(tensor, widths) <= tensor.budget.room


def _core(tensor: BlockedTensor, widths: Ranks) -> int:
    return math.prod(min(width or n, n) for width, n in zip(widths, tensor.shape))


def _entries(tensor: BlockedTensor) -> float:
    """What a product with one column costs."""
    if tensor.is_sparse:
        return min(tensor.size, _NONZERO * tensor.source.nbytes / (8 * (1 + tensor.ndim)))
    return tensor.size


def reading(tensor: BlockedTensor, columns: int) -> float:
    """One pass that multiplies the tensor with so many columns."""
    return _PASS + _entries(tensor) * ((FETCH if tensor.source.local else _READ) + columns)


def affords(tensor: BlockedTensor, cost: float, columns: int) -> bool:
    """Whether it is less than a round, or than a pass."""
    return cost <= max(_ROUND, reading(tensor, columns))


def sweep(target: Target, columns: int) -> float:
    """For one model. With gaps, their pattern is multiplied with every pair of columns too."""
    entries = _entries(target.tensor)
    pattern = entries * target.tensor.has_gaps if target.mask is None else target.mask.size
    return 2 * columns * (entries + pattern * (columns + 1) / 2) + sum(target.shape) * columns**2


def starts(target: Target, columns: int, together: bool = True) -> int:
    """How many to try, which need room if they step `together`. A trial takes some fifty steps."""
    affordable = _ROUND / (50 * sweep(target, columns))
    room = target.tensor.budget.workspace if together else math.inf
    return max(int(min(affordable, _MOST_STARTS, room / start_bytes(target, columns))), 1)


def start_bytes(target: Target, columns: int) -> int:
    """What one start holds at the peak, as measured. With gaps, each row has its own equations."""
    return 8 * sum(target.shape) * columns * (40 + 8 * columns if target.has_gaps else 28)


def steps(target: Target, columns: int, most: int) -> int:
    """How many a descent takes before it reports back: few, if each reads from storage."""
    affordable = _ROUND / sweep(target, columns) if target.tensor.source.local else 0
    return int(min(max(affordable, 3), most))
