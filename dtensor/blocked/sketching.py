"""Sampling in two stages, chunks and then positions in them, so that other chunks stay unread.

A *pencil* is a row of chunks along one mode: the least that must be read for a whole fibre.
"""

import math
from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import tiling
from dtensor.blocked.questions import Output, Question
from dtensor.blocked.sources import Source
from dtensor.blocked.tensor import BlockedTensor
from dtensor.kernels import sketches
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array, Box, volume
from dtensor.kernels.sketches import Index

_GATHER = 2**18  # entries in memory that are worth a task of their own
_Pencils = dict[tuple[int, ...], tuple[Index, Array]]
"""From each pencil's corner to its fibres' indices inside it, and their rows."""


class Draw(NamedTuple):
    """Positions in a grid. Weighted sums over them estimate sums over the grid without bias."""

    positions: Index
    weights: Array


def chunk_edges(source: Source) -> list[Array]:
    """The grid of what must be read whole. Memory has none, so it counts as one chunk."""
    return [np.array([0, n]) for n in source.shape] if source.local else source.edges


def draw(
    edges: Sequence[Array],
    scores: Sequence[Array],
    chunks: int,
    count: int,
    rng: np.random.Generator,
) -> Draw:
    """`count` positions in at most `chunks` cells of a grid, in proportion to products of `scores`.

    Each mode draws a chunk by its share of the scores, and then an index by its share of that
    chunk's. Both stages are Latin hypercubes, which cover every mode evenly.
    """
    cell = np.arange(count) * chunks // count
    crowd = np.bincount(cell)
    first = np.cumsum(crowd) - crowd
    index, chance = [], np.ones(count)
    for bounds, score in zip(edges, scores):
        total = np.concatenate([[0.0], np.cumsum(score)])
        marks = total[bounds]
        spots = (rng.permutation(chunks) + rng.random(chunks)) * (total[-1] / chunks)
        chunk = _interval(marks, spots)[cell]
        stratum = np.argsort(cell + rng.random(count), kind="stable") - first[cell]
        within = (stratum + rng.random(count)) / crowd[cell]
        spots = marks[chunk] + within * (marks[chunk + 1] - marks[chunk])
        index.append(_interval(total, spots))
        chance *= score[index[-1]] / total[-1]
    return Draw(index, 1 / (count * chance))


def _interval(marks: Array, spots: Array) -> Array:
    """Between which two of the ascending `marks` each spot lies."""
    return np.searchsorted(marks, np.minimum(spots, np.nextafter(marks[-1], 0)), "right") - 1


def sampled_mttkrp(
    tensor: BlockedTensor, mode: int, index: Index, rows: Array, model: Kruskal | None = None
) -> Array:
    """The fibres along `mode` at `index`, times `rows`. Reads only the pencils that hold them.

    With a `model`, they are the fibres of the tensor's `misfit`.
    """
    if model is not None and tensor.source.resident:  # a tile's misfit would be formed whole
        tensor.meter.charge(len(rows) * tensor.shape[mode] / tensor.size)
        return sketches.sampled_misfit(tensor.source.array, tensor.scale, model, mode, index, rows)
    tensor = tensor if model is None else tensor.misfit(model)
    source = tensor.source
    if source.local:
        return _from_memory(tensor, mode, index, rows)
    edges = [e for m, e in enumerate(source.edges) if m != mode]
    pencils: _Pencils = {}
    boxes = []
    for across, members, local in _groups(edges, index):
        pencils[_corner(across)] = local, rows[members]
        nbytes = volume(across) * tensor.shape[mode] * source.dtype.itemsize
        cuts = [1] * tensor.ndim
        cuts[mode] = math.ceil(nbytes / _tile_bytes(tensor))
        boxes += [(*across[:mode], b[mode], *across[mode:]) for b in tiling.tiles(source, cuts)]
    question = _Sampled(mode, rows.shape[1], pencils)
    return _ask(tensor, question, boxes, sum(map(volume, boxes)))


def _from_memory(tensor: BlockedTensor, mode: int, index: Index, rows: Array) -> Array:
    order = np.lexsort(index[::-1])  # neighbours share pages and cache lines
    pencil: _Pencils = {(): ([i[order] for i in index], rows[order])}
    question, length = _Sampled(mode, rows.shape[1], pencil), tensor.shape[mode]
    if tensor.is_sparse:  # finding the fibres takes a look at every nonzero
        return _ask(tensor, question, None, tensor.size)
    read = len(rows) * length
    parts = min(read // _GATHER, length // 128) // 2 * 2
    whole = [slice(0, n) for n in tensor.shape]
    cuts = starmap(slice, pairwise(np.linspace(0, length, parts + 1, dtype=int).tolist()))
    boxes = [(*whole[:mode], part, *whole[mode + 1 :]) for part in cuts]
    return _ask(tensor, question, boxes or None, read)


def hashed_mttkrp(
    tensor: BlockedTensor, mode: int, buckets: Index, signs: Sequence[Array], sketch: Array
) -> Array:
    """X(n) S `sketch`, for the TensorSketch S of the other modes' buckets and signs; one pass."""
    return tensor.ask(_Hashed(mode, buckets, signs, sketch))[0]


def entries(tensor: BlockedTensor, index: Index, sparing: bool) -> Array:
    """The values at `index`. If `sparing`, no chunk is read that holds none of them."""
    source = tensor.source
    if source.local:
        return _ask(tensor, _Entries({(): index}), None, len(index[0]))
    edges = source.edges
    if not sparing:
        cuts = tiling.plan_cuts(source, _tile_bytes(tensor), [0] * tensor.ndim)
        edges = tiling.grid(source, cuts)
    boxes, members, local = zip(*_groups(edges, index))
    question = _Entries(dict(zip(map(_corner, boxes), local)))
    values = np.empty(len(index[0]))
    values[np.concatenate(members)] = _ask(tensor, question, list(boxes), sum(map(volume, boxes)))
    return values


def _ask(tensor: BlockedTensor, question: Question, boxes: list[Box] | None, read: int) -> Array:
    return tensor.ask(question, boxes, read / tensor.size)[0].astype(np.float64, copy=False)


def _tile_bytes(tensor: BlockedTensor) -> int:
    return min(2**24, tensor.budget.room // 16)


def _corner(box: Box | None) -> tuple[int, ...]:
    return tuple(rows.start for rows in box or ())


def _groups(edges: Sequence[Array], index: Index) -> list[tuple[Box, Array, Index]]:
    """For each cell that holds positions: its box, their numbers, and their indices inside it."""
    cells = [np.searchsorted(e, i, "right") - 1 for e, i in zip(edges, index)]
    number = np.ravel_multi_index(cells, [len(e) - 1 for e in edges])
    order = np.argsort(number, kind="stable")
    groups: list[tuple[Box, Array, Index]] = []
    for members in np.split(order, np.flatnonzero(np.diff(number[order])) + 1):
        box = tuple(slice(*e[c[members[0]] :][:2].tolist()) for e, c in zip(edges, cells))
        groups.append((box, members, [i[members] - rows.start for i, rows in zip(index, box)]))
    return groups


class _AlongMode(Question):
    """A question whose answer has a row for each index of one mode."""

    def __init__(self, mode: int, rank: int) -> None:
        self.mode, self.rank = mode, rank

    def across(self, box: Box) -> Box:
        return box[: self.mode] + box[self.mode + 1 :]

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        return [Output((shape[self.mode], self.rank), (self.mode, None))]


class _Sampled(_AlongMode):
    kernel = staticmethod(sketches.sampled_mttkrp)

    def __init__(self, mode: int, rank: int, pencils: _Pencils) -> None:
        super().__init__(mode, rank)
        self.pencils = pencils

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        if box is None or () in self.pencils:  # in memory, where tiles only share out the mode
            return None, self.mode, *self.pencils[()]
        return box, self.mode, *self.pencils[_corner(self.across(box))]


class _Hashed(_AlongMode):
    kernel = staticmethod(sketches.hashed_mttkrp)

    def __init__(self, mode: int, buckets: Index, signs: Sequence[Array], sketch: Array) -> None:
        super().__init__(mode, sketch.shape[1])
        self.hashes, self.sketch = (buckets, signs), sketch

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        if box is None:
            return self.mode, *self.hashes, self.sketch
        cut = [[h[rows] for h, rows in zip(kind, self.across(box))] for kind in self.hashes]
        return self.mode, *cut, self.sketch


class _Entries(Question):
    kernel = staticmethod(sketches.entries)

    def __init__(self, tiles: dict[Any, Index]) -> None:
        self.tiles = tiles
        ends = np.cumsum([len(index[0]) for index in tiles.values()]).tolist()
        self.spans, self.count = dict(zip(tiles, map(slice, [0, *ends], ends))), ends[-1]

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        return box, self.tiles[_corner(box)]

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        return [Output((self.count,), (None,))]

    def place(self, output: Output, box: Box) -> Box:
        return (self.spans[_corner(box)],)
