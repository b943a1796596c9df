"""Choosing a few fibres that are cheap to read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dtensor.blocked.questions import Fibres
from dtensor.blocked.sources import Source
from dtensor.blocked.tiling import tiles
from dtensor.kernels.products import Array, Box

MOST_SHARE = 0.25
USUAL_SHARE = 1 / 16
_MOST_PENCILS = 16  # that a sample needs; it reads up to four times as many
_TASKS, _LEAST_BYTES = 1024, 2**22  # of a sample's tiles, so that many workers can share it
_RUN = 8  # neighbours in memory come with the same cache line


class Sample(NamedTuple):
    question: Fibres
    boxes: list[Box] | None
    share: float
    """Of the data that it reads."""


def can_sample(source: Source, mode: int) -> bool:
    """Whether a whole fibre along `mode` can be had for a small share of a pass."""
    if source.sparse:
        return False
    if source.resident:
        return source.size / source.shape[mode] >= 1 / MOST_SHARE
    return largest_pencil(source.edges, mode) <= MOST_SHARE


def largest_pencil(edges: Sequence[Array], mode: int) -> float:
    """The share of the data in the largest row of chunks along `mode`."""
    return float(math.prod(np.diff(e).max() / e[-1] for m, e in enumerate(edges) if m != mode))


def grid(source: Source, mode: int, share: float) -> list[Array]:
    """A grid of whole chunks, whose rows along `mode` each hold `share` of the data or more."""
    edges = list(source.edges)
    for m in (m for m in reversed(source.axes) if m != mode):
        while len(edges[m]) > 2 and largest_pencil(edges, mode) < share:
            edges[m] = np.append(edges[m][:-1:2], edges[m][-1])
        if 2 * (edges[m][-1] - edges[m][-2]) < edges[m][1]:  # a sliver holds too little variety
            edges[m] = edges[m][:-1]
    return edges


def choose_fibres(
    source: Source,
    mode: int,
    count: int,
    tile_bytes: int,
    rng: np.random.Generator,
    apart: bool = False,
) -> Sample:
    """About `count` fibres along `mode`, spread over the tensor as widely as is cheap."""
    others = [m for m in range(len(source.shape)) if m != mode]
    total = source.size // source.shape[mode]
    count = min(count, int(total * MOST_SHARE))
    if source.resident:
        # Runs lie along the outer modes, whatever the layout, so that the sample is the same.
        outer = () if apart else (0, len(source.shape) - 1)
        runs = [min(_RUN, source.shape[m]) if m in outer and count > 1024 else 1 for m in others]
        cells = [source.shape[m] // run for m, run in zip(others, runs)]
        picked = spread(math.prod(cells), count // math.prod(runs), rng)
        offsets = np.indices(runs).reshape(len(runs), -1)
        index = [
            (cell[:, None] * run + offset).ravel()
            for cell, run, offset in zip(np.unravel_index(picked, cells), runs, offsets)
        ]
        return Sample(Fibres(mode, {(): index}), None, len(index[0]) / total)

    edges = grid(source, mode, count / total / _MOST_PENCILS)
    cells = [len(edges[m]) - 1 for m in others]
    available = math.prod(cells)
    needed = math.ceil(count * available / total)
    wanted = max(needed, min(int(available * USUAL_SHARE), 4 * needed), 1)
    depth = source.size * source.dtype.itemsize / available / tile_bytes
    depth = max(depth, min(_TASKS / wanted, depth * tile_bytes / _LEAST_BYTES))
    cuts = [math.ceil(depth) if m == mode else 1 for m in range(len(source.shape))]
    along = [box[mode] for box in tiles(source, cuts)]
    pencils, boxes, read = {}, [], 0
    for cell in zip(*np.unravel_index(spread(available, wanted, rng), cells)):
        rows = [slice(*edges[m][i : i + 2].tolist()) for m, i in zip(others, cell)]
        sizes = [r.stop - r.start for r in rows]
        if read + math.prod(sizes) > total * MOST_SHARE:
            continue
        read += math.prod(sizes)
        picked = spread(math.prod(sizes), -(-count // wanted), rng)
        pencils[tuple(r.start for r in rows)] = np.unravel_index(picked, sizes)
        boxes += [(*rows[:mode], part, *rows[mode:]) for part in along]
    return Sample(Fibres(mode, dict(pencils)), boxes, read / total)


def spread(population: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Distinct numbers below `population`, one from each of `count` equal ranges."""
    edges = np.linspace(0, population, min(max(count, 1), population) + 1).astype(np.int64)
    return rng.integers(edges[:-1], edges[1:])
