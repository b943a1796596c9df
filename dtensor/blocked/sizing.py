"""Fitting the tiles of a pass to the budget, and to the memory that the workers have."""

import math
from typing import NamedTuple

from dask.utils import format_bytes

from dtensor.blocked import tiling
from dtensor.blocked.budget import Budget
from dtensor.blocked.graph import Scheduler
from dtensor.blocked.questions import Question
from dtensor.blocked.sources import Source, origin
from dtensor.kernels.dense import Modes

_MOST_ROUNDS = 24  # tiles for each of a cluster's threads, if the data has no more to fill them


class Load(NamedTuple):
    """What a pass may hold at a time."""

    room: int
    """Bytes of partial results, in each process."""
    threads: int
    """Of each process, that may have a tile in hand."""
    brief: bool = False
    """Whether results should come in small instalments, for a checkpoint."""


class Tiling(NamedTuple):
    """All that the tiles of one source depend on."""

    nbytes: int
    threads: int
    widths: Modes
    summed: Modes
    whole: Modes


def plan(
    source: Source, budget: Budget, scheduler: Scheduler, question: Question, gaps: bool
) -> Tiling:
    threads = scheduler.threads * scheduler.workers
    most = _here(budget, scheduler).tile(scheduler.threads)
    if source.resident and source.dtype.itemsize >= 4 and not gaps:  # read in place, never held
        most += most + most // 4
    if origin(source).distant:  # others are on their way meanwhile
        most //= 2
    # Each thread gets equally many tiles, so that none idles at the end. The more workers, the
    # likelier a slow one, whose last tile must then be a small part of the pass.
    least = min(max(scheduler.workers, 2), _MOST_ROUNDS)
    rounds = max(least, math.ceil(source.nbytes / threads / (most - most // 16)))
    even = max(source.nbytes // (rounds * threads), 2**21)
    nbytes = min(most, even + even // 16)
    if gaps:  # such a block is copied, with zeros in the gaps
        nbytes = min(nbytes // 4, 2**21 * source.dtype.itemsize)
    widths = [0 if f is None else f.shape[1] for f in question.factors] or [0] * len(source.shape)
    return Tiling(nbytes, scheduler.threads, tuple(widths), tuple(question.summed), question.whole)


def cuts(source: Source, plan: Tiling) -> list[int]:
    if source.sparse:
        return tiling.sparse_cuts(source, plan.threads, plan.whole)
    return tiling.plan_cuts(
        source, plan.nbytes, plan.widths, plan.summed, plan.whole, not source.local
    )


def load(source: Source, budget: Budget, scheduler: Scheduler, largest: int, brief: bool) -> Load:
    """Tiles that chunks or whole fibres have made too large are read fewer at a time.

    The `largest` has that many entries.
    """
    threads = scheduler.threads
    if not (source.local or source.sparse):
        nbytes = largest * source.dtype.itemsize
        _require_of_workers(nbytes, scheduler, "a tile", 'use smaller chunks or method="auto"')
        if not budget.allows(threads * nbytes):
            threads = max(1, min(threads, budget.limit // (4 * nbytes)))
    return Load(_here(budget, scheduler).room, threads, brief)


def require_chunk(source: Source, budget: Budget, scheduler: Scheduler) -> None:
    """Refuse chunks that no tiling can make fit."""
    if source.local or source.sparse:
        return
    nbytes = math.prod(source.chunk_shape) * source.dtype.itemsize
    what = f"a chunk of shape {source.chunk_shape}"
    _require_of_workers(nbytes, scheduler, what, "use smaller chunks")
    if (budget.strict or not scheduler.remote) and nbytes > budget.aim and nbytes > budget.limit:
        raise budget.refusal(f"Reading {what} takes {format_bytes(nbytes)}", "use smaller chunks")


def _require_of_workers(nbytes: int, scheduler: Scheduler, what: str, remedy: str) -> None:
    needed = 2 * nbytes * scheduler.threads
    if needed > scheduler.memory:
        raise MemoryError(
            f"A worker with {scheduler.threads} thread(s) needs {format_bytes(needed)} to read "
            f"{what} ({format_bytes(nbytes)}), but can use only "
            f"{format_bytes(int(scheduler.memory))} of its "
            f"{format_bytes(int(scheduler.memory_limit))}. Give the workers more memory or fewer "
            f"threads, or {remedy}."
        )


def _here(budget: Budget, scheduler: Scheduler) -> Budget:
    return Budget(int(min(budget.aim, scheduler.memory)))
