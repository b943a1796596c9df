"""Grouping storage chunks into tiles, which are read and multiplied one at a time."""

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dtensor.blocked.sources import Source, origin
from dtensor.kernels.products import Array, Box

_FACTOR_ENTRIES = 2**18  # the most of one factor that a task should carry
_CACHED_BYTES = 2**23  # a tile that is still in the cache when it has been read
_MANY_TILES = 2**14


class Tiles(Sequence[Box]):
    """Boxes in one array, since a pass may have a million."""

    def __init__(self, bounds: Array) -> None:
        self.bounds = bounds
        """For each box and mode, where it begins and ends."""

    @classmethod
    def of(cls, boxes: Iterable[Box]) -> "Tiles":
        if isinstance(boxes, Tiles):
            return boxes
        bounds = [[(rows.start, rows.stop) for rows in box] for box in boxes]
        return cls(np.array(bounds, np.int64) if bounds else np.empty((0, 0, 2), np.int64))

    def __len__(self) -> int:
        return len(self.bounds)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Tiles(self.bounds[index])
        return tuple(slice(*pair) for pair in self.bounds[index].tolist())

    def __iter__(self) -> Iterator[Box]:
        return (tuple(slice(*pair) for pair in box.tolist()) for box in self.bounds)

    def part(self, start: int, stop: int) -> "Tiles":
        return self[start:stop]

    @property
    def entries(self) -> int:
        return int(self._volumes().sum())

    @property
    def largest(self) -> int:
        """The most entries in one."""
        return int(self._volumes().max())

    def span(self, mode: int, size: int) -> bool:
        """Whether each holds whole fibres along a mode of this size."""
        return bool((self.bounds[:, mode] == (0, size)).all())

    def _volumes(self) -> Array:
        """In floats, since a sparse tensor's box may have more entries than int64 can count."""
        return (self.bounds[..., 1] - self.bounds[..., 0]).prod(axis=1, dtype=np.float64)


def plan_cuts(
    source: Source,
    tile_bytes: int,
    widths: Sequence[int],
    summed: Sequence[int] = (),
    whole: Sequence[int] = (),
    in_runs: bool = False,
) -> list[int]:
    """Into how many parts to cut each mode.

    `widths` are the columns that each mode is contracted to (0 if it is not), and `summed` the
    modes that no output keeps. A tile first grows where contraction would otherwise barely
    shrink it, and then in storage order. It always spans the modes in `whole`.

    Shares that are added up `in_runs` cost less than joining chunks, so such tiles stay smaller.
    """
    shape = source.shape
    cuts = [1 if mode in whole else len(e) - 1 for mode, e in enumerate(source.edges)]

    def extent(mode: int, count: int = 0) -> float:
        """Of the largest tile, since whole chunks seldom divide evenly."""
        if source.resident:
            return shape[mode] / (count or cuts[mode])
        known, key = origin(source).extents, (mode, count or cuts[mode])
        if key not in known:
            known[key] = int(np.diff(_edges(source, *key)).max())
        return known[key]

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
        return (16 if mode in summed and not in_runs else 4) * widths[mode]

    growing = [mode for mode in source.axes if widths[mode]]
    while growing := [mode for mode in growing if extent(mode) < wanted(mode)]:
        mode = max(reversed(growing), key=lambda m: widths[m] / extent(m))
        if not grow(mode, tile_bytes):
            growing.remove(mode)
    # In memory any box is cheap to read, so tiles span summed modes, and their shares stay small.
    order = sorted(source.axes, key=lambda m: source.resident and m in summed)[::-1]
    enough = source.worthwhile
    if in_runs and (root := origin(source)).scattered:
        order = list(source.axes)  # each chunk then has a contiguous place to be decoded in
        if not root.distant:
            enough = min(enough, max(_CACHED_BYTES, source.nbytes // _MANY_TILES))
    for mode in order:
        while grow(mode, min(tile_bytes, enough)):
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


def tiles(source: Source, cuts: Sequence[int], summed: Sequence[int] = ()) -> Tiles:
    """The tiles, ordered so that those which add into the same block of an output are adjacent."""
    edges = grid(source, cuts)
    order = sorted(source.axes, key=lambda mode: mode in summed)
    cells = np.indices([len(edges[mode]) - 1 for mode in order]).reshape(len(order), -1)
    bounds = np.empty((cells.shape[1], len(order), 2), np.int64)
    for mode, cell in zip(order, cells):
        bounds[:, mode, 0], bounds[:, mode, 1] = edges[mode][cell], edges[mode][cell + 1]
    return Tiles(bounds)
