"""Grouping storage chunks into tiles, each the work of one task."""

import itertools
import math
from collections.abc import Sequence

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

    def extent(mode: int) -> float:
        return shape[mode] / cuts[mode]

    def grow(mode: int, limit: int) -> bool:
        most = cuts[mode] * source.dtype.itemsize * source.size / math.prod(cuts) / limit
        if not source.resident:
            most = max(most, shape[mode] * widths[mode] / _FACTOR_ENTRIES)
        fewer = max(math.ceil(most), (cuts[mode] + 1) // 2)
        if fewer >= cuts[mode]:
            return False
        cuts[mode] = fewer
        return True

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
    found = []
    for edges, count in zip(source.edges, cuts):
        if count < len(edges) - 1 and source.sparse:  # its chunks are equal in nonzeros, not size
            edges = edges[np.linspace(0, len(edges) - 1, count + 1).round().astype(int)]
        elif count < len(edges) - 1:
            nearest = np.interp(np.linspace(0, edges[-1], count + 1), edges, np.arange(len(edges)))
            edges = np.unique(edges[nearest.round().astype(int)])
        found.append(edges)
    return found


def tiles(source: Source, cuts: Sequence[int], summed: Sequence[int] = ()) -> list[Box]:
    """The tiles, ordered so that those which add into the same block of an output are adjacent."""
    bounds = (itertools.pairwise(edges.tolist()) for edges in grid(source, cuts))
    ranges = [list(itertools.starmap(slice, pairs)) for pairs in bounds]
    order = sorted(source.axes, key=lambda mode: mode in summed)
    position = [order.index(mode) for mode in range(len(order))]
    return [
        tuple(box[p] for p in position) for box in itertools.product(*(ranges[m] for m in order))
    ]
