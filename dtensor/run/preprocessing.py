"""Centring across modes and scaling within them (Bro and Smilde, 2003), without a copy."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor, coverage
from dtensor.blocked.derived import unchanged
from dtensor.blocked.glimpse import Glimpse
from dtensor.blocked.tensor import Gaps
from dtensor.blocked.totals import Tile, summed, together, totals
from dtensor.formats.units import Preprocessing, refuse_filling_zeros
from dtensor.kernels import cells
from dtensor.kernels.dense import Modes
from dtensor.kernels.products import Array
from dtensor.kernels.reading import GapFound

_CANCELLED = 1e-7  # a difference of sums of squares below this share of them has too few digits
_ROUNDING = 1e-27  # squared deviations below this share of the squares are those of a constant


class Prepared(NamedTuple):
    tensor: BlockedTensor
    preprocessing: Preprocessing
    norm: float | None = None
    """Of the data as it came."""
    survey: tuple[Gaps, float, Glimpse | None] | None = None
    """If the pass has also surveyed gaps: those, the new squared norm, and the data's glimpse."""


def prepare(
    tensor: BlockedTensor,
    center: Modes,
    scale: Modes,
    weighted: Callable[[BlockedTensor], BlockedTensor] = unchanged,
    rank: int = 0,
) -> Prepared:
    """The lazy tensor without its mean across `center`, and with slices of `scale` of unit size.

    This costs one pass. Scaling costs a second where it shares a mode with centring, or where
    some slice varies far less than its mean. If it meets a gap, both tensors accept gaps.
    Means and sizes are those of `weighted(tensor)`. For a default fit of some `rank`, a few stray
    gaps are left to its solver, and many are surveyed in the same pass.
    """
    if not center and not scale:
        return Prepared(tensor, Preprocessing())
    if center:
        refuse_filling_zeros(tensor)
    grid = tuple(m for m in range(tensor.ndim) if m not in center) if center else scale
    for modes, what in (grid, "the offsets" if center else "the scales"), (scale, "the scales"):
        nbytes = 3 * 8 * math.prod(tensor.shape[m] for m in modes)
        tensor.budget.require(nbytes, what, "centre across more modes and scale within fewer")

    measured = weighted(tensor)
    keeps: list[list[Modes]] = [[grid, scale], [grid], [scale], [()]]
    few, survey = tensor.few_gaps if rank and not tensor.is_sparse else 0, None
    shares = bool(few and center and not tensor.is_small)
    try:
        if shares and tensor.has_gaps:
            raise GapFound
        terms = partial(_moments, most=few if shares else math.inf)
        answers, unit = together(measured, [summed(measured, terms, keeps)])
    except GapFound:
        survey = coverage.Survey(tensor, rank)
        answers, unit = together(measured, [summed(measured, _moments, keeps), *survey.parts])
    counts, slice_counts, sums, squares, missing = answers[0]
    if tensor.is_sparse and not tensor.has_gaps:
        slice_counts = np.full(squares.shape, tensor.size / squares.size)
    elif missing.any() and (survey or missing.item() > few or tensor.is_small):
        tensor.accept_gaps()

    offset = spread = None
    if center:
        offset = _means(sums, counts) / unit
    if scale:
        deviations = squares
        if offset is not None:
            nested = set(scale) <= set(grid)
            if nested:
                deviations = squares - _explained(sums, counts, scale)
            if not nested or (deviations < _CANCELLED * squares).any():
                offset, deviations = _about(measured, offset, counts, grid, scale)
            deviations = np.where(deviations > _ROUNDING * squares, deviations, 0.0)
        spread = np.sqrt(_means(deviations, slice_counts)) / unit
    preprocessing = Preprocessing(center, scale, offset, spread)
    prepared = Prepared(preprocessing.apply(tensor), preprocessing, math.sqrt(squares.sum()) / unit)
    left = float(squares.sum() - _explained(sums, counts, ()).sum())
    if survey is None or unit != 1 or left < _CANCELLED * squares.sum():
        return prepared
    gaps, _, glimpse = survey.findings(answers[1:])
    left = left if spread is None else float(slice_counts[spread > 0].sum())
    return prepared._replace(survey=(gaps._replace(mean=0.0), left, glimpse))


def _moments(tile: Tile, offset: Array | None = None, most: float = math.inf) -> list[Any]:
    """Gives up at more than `most` gaps, or at far more than this tile's share of those."""
    values = tile.values
    missing = 0 if tile.complete else values.size - np.count_nonzero(tile.seen)
    if missing > most or (most < math.inf and missing > values.size / 50):
        raise GapFound("The tensor has many missing values.")
    if offset is not None:
        values = tile.masked(values - cells.spread(offset * tile.unit, tile.block))
    return [
        tile.seen,
        values,
        cells.Squares(values),
        ~tile.seen if missing else np.broadcast_to(0, values.shape),
    ]


def _means(sums: Array, counts: Array) -> Array:
    """Where nothing was observed, the mean of everything."""
    return np.where(
        counts > 0, sums / np.where(counts > 0, counts, 1), sums.sum() / (counts.sum() or 1)
    )


def _explained(sums: Array, counts: Array, scale: Modes) -> Array:
    """The part of each slice's sum of squares that its means account for."""
    return cells.total(sums * _means(sums, counts), sums, scale)


def _about(
    tensor: BlockedTensor, offset: Array, counts: Array, grid: Modes, scale: Modes
) -> tuple[Array, Array]:
    """The offsets without their rounding errors, and each slice's squared deviations from them."""
    keeps = [[], [grid], [scale]]
    (sums, squares), unit = totals(tensor, _moments, keeps, lambda box: (cells.cut(offset, box),))
    if set(scale) <= set(grid):
        squares = squares - _explained(sums, counts, scale)
    return offset + sums / np.where(counts > 0, counts, 1) / unit, squares
