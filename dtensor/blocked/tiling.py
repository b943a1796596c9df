"""Grouping storage chunks into tiles, each the work of one task."""

import bisect
import itertools
import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from dtensor.blocked.sources import Source
from dtensor.kernels.products import Array, Box

_FACTOR_ENTRIES = 2**18  # the most of one factor that a task should carry


def plan_cuts(
    source: Source,
    tile_bytes: int,
    widths: Sequence[int],
    summed: Sequence[int] = (),
    whole: Sequence[int] = (),
) -> list[int]:
    """Into how many parts to cut each mode.

    `widths` are the columns that each mode is contracted to (0 if it is not), and `summed` the
    modes that no output keeps. A tile first grows where contraction would otherwise barely
    shrink it, and then in storage order. It always spans the modes in `whole`.
    """
    shape = source.shape
    cuts = [1 if mode in whole else len(e) - 1 for mode, e in enumerate(source.edges)]

    def extent(mode: int, count: int = 0) -> float:
        """Of the largest tile, since whole chunks seldom divide evenly."""
        if source.resident:
            return shape[mode] / (count or cuts[mode])
        return largest(mode, count or cuts[mode])

    @cache
    def largest(mode: int, count: int) -> int:
        return int(np.diff(_edges(source, mode, count)).max())

    def grow(mode: int, limit: int) -> bool:
        across = math.prod(extent(m) for m in range(len(shape)) if m != mode)
        most = limit / source.dtype.itemsize / across
        if widths[mode] and not source.resident:
            most = min(most, _FACTOR_ENTRIES / widths[mode])
        counts = range((cuts[mode] + 1) // 2, cuts[mode])
        fewer = counts.start + bisect.bisect(counts, False, key=lambda n: extent(mode, n) <= most)
        grown, cuts[mode] = fewer < cuts[mode], fewer
        return grown

    def wanted(mode: int) -> float:
        if mode in summed and source.resident:
            innermost = [m for m in source.axes if m in summed][-1]
            return math.inf if mode == innermost else widths[mode] / 2
        return (16 if mode in summed else 4) * widths[mode]

    growing = [mode for mode in source.axes if widths[mode]]
    while growing := [mode for mode in growing if extent(mode) < wanted(mode)]:
        mode = max(reversed(growing), key=lambda m: widths[m] / extent(m))
        if not grow(mode, tile_bytes):
            growing.remove(mode)
    # In memory any box is cheap to read, so tiles span summed modes, and their shares stay small.
    for mode in sorted(source.axes, key=lambda m: source.resident and m in summed)[::-1]:
        while grow(mode, min(tile_bytes, source.worthwhile)):
            pass
    return cuts


def sparse_cuts(source: Source, threads: int, whole: Sequence[int]) -> list[int]:
    """In memory, one tile per thread, since each has whole factors for output. Else the chunks."""
    cuts = [1 if mode in whole else len(e) - 1 for mode, e in enumerate(source.edges)]
    if source.local:
        cuts[0] = min(cuts[0], threads * math.ceil(source.nbytes / threads / 2**33))
    return cuts


def grid(source: Source, cuts: Sequence[int]) -> list[Array]:
    """For each mode, where the tiles begin and end."""
    return [_edges(source, mode, count) for mode, count in enumerate(cuts)]


def _edges(source: Source, mode: int, count: int) -> Array:
    edges = source.edges[mode]
    if count >= len(edges) - 1:
        return edges
    if source.sparse:  # its chunks are equal in nonzeros, not size
        return edges[np.linspace(0, len(edges) - 1, count + 1).round().astype(int)]
    nearest = np.interp(np.linspace(0, edges[-1], count + 1), edges, np.arange(len(edges)))
    return np.unique(edges[nearest.round().astype(int)])


def tiles(source: Source, cuts: Sequence[int], summed: Sequence[int] = ()) -> list[Box]:
    """The tiles, ordered so that those which add into the same block of an output are adjacent."""
    bounds = (itertools.pairwise(edges.tolist()) for edges in grid(source, cuts))
    ranges = [list(itertools.starmap(slice, pairs)) for pairs in bounds]
    order = sorted(source.axes, key=lambda mode: mode in summed)
    position = [order.index(mode) for mode in range(len(order))]
    return [
        tuple(box[p] for p in position) for box in itertools.product(*(ranges[m] for m in order))
    ]
