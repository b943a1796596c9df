"""The memory that a pass takes. Each term is an upper estimate."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from dtensor.blocked import sizing, tiling
from dtensor.blocked.budget import Budget
from dtensor.blocked.graph import Scheduler
from dtensor.blocked.placement import places_of
from dtensor.blocked.questions import Question
from dtensor.blocked.runs import AHEAD
from dtensor.blocked.sources import Source, origin
from dtensor.kernels.pieces import PIECE_BYTES
from dtensor.kernels.products import Box, volume

SCRATCH = PIECE_BYTES  # a kernel's cache-sized pieces
_RETAINED = 2**26  # freed memory that the allocator may keep
_BOOKKEEPING = 4000  # bytes for each tile: its box, job and task


class Read(Protocol):
    """How a tensor is read."""

    source: Source
    budget: Budget
    precision: np.dtype
    has_gaps: bool


class Footprint(NamedTuple):
    """Of one pass, in bytes."""

    tasks: int
    tile: tuple[int, ...]
    reading: int
    """For all the tiles that one process has in hand."""
    shares: int
    """Partial results that wait in one process to be summed."""
    answer: int


def of_pass(tensor: Read, question: Question, scheduler: Scheduler) -> Footprint:
    source, itemsize = tensor.source, tensor.precision.itemsize
    plan = sizing.plan(source, tensor.budget, scheduler, question, tensor.has_gaps)
    grid = tiling.grid(source, sizing.cuts(source, plan))  # the tiles may be too many to list
    tiles = math.prod(len(edges) - 1 for edges in grid)
    box = tuple(slice(0, int(np.diff(edges).max())) for edges in grid)
    load = sizing.load(source, tensor.budget, scheduler, volume(box), False)
    outputs = question.outputs(source.shape)
    places = places_of(question, outputs, box)
    share = itemsize * sum(math.prod(b - a for a, b in bounds) for _, bounds in places)
    sums = any(box[m].stop - box[m].start < source.shape[m] for m in question.summed)
    threads = min(load.threads, tiles)
    waiting = min(tiles * share, max(load.room, threads * share))
    if len(outputs) == 1 and not (sums or scheduler.remote):  # tasks put them in the answer
        waiting = 0
    return Footprint(
        tiles,
        tuple(rows.stop - rows.start for rows in box),
        threads * (_read(tensor, box) + _work(tensor, question, box) + 2 * share + SCRATCH),
        waiting + _BOOKKEEPING * tiles,
        (8 if sums else itemsize) * sum(math.prod(output.shape) for output in outputs),
    )


def of_worker(source: Source, each: Footprint) -> int:
    """Tiles that are joined from chunks leave holes in the heap, which stay resident."""
    entries = math.prod(each.tile)
    joined = entries > math.prod(source.chunk_shape)
    return each.reading + each.shares + joined * (_RETAINED + 2 * entries * source.dtype.itemsize)


def _read(tensor: Read, box: Box) -> int:
    """A tile is held as chunks and joined, or packed and unpacked; and again for each step."""
    source, entries = tensor.source, volume(box)
    if source.sparse:  # the size of a lazy chunk's nonzeros is unknown
        return source.nbytes // 4 if source.local else 0
    steps = source.steps.count("/") + tensor.has_gaps
    stored = entries * origin(source).dtype.itemsize
    copies = 1.25 + 2 * AHEAD if origin(source).distant else 2.25
    return 3 * 8 * entries * steps + (0 if source.local else round(copies * stored))


def _work(tensor: Read, question: Question, box: Box) -> int:
    """The tile after its first contraction, and that tile's rows of the factors."""
    pairs = [(r.stop - r.start, f.shape[1]) for r, f in zip(box, question.factors) if f is not None]
    shrinks = sorted(width / rows for rows, width in pairs)
    if tensor.source.sparse or not shrinks:
        return 0
    # A question with several outputs needs a second first contraction, along another mode.
    firsts = shrinks[: 2 if len(question.outputs(tensor.source.shape)) > 1 else 1]
    entries = 1.5 * min(sum(firsts), 4) * volume(box) + sum(rows * width for rows, width in pairs)
    return round(entries * tensor.precision.itemsize)
