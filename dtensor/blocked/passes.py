"""One pass: a question put to every tile, and the shares summed into its answer."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.task_spec import Task

from dtensor.blocked import checksums, sizing
from dtensor.blocked.budget import Budget
from dtensor.blocked.course import Course
from dtensor.blocked.dispatch_cluster import sums_on_cluster
from dtensor.blocked.dispatch_here import sums_here
from dtensor.blocked.graph import Scheduler
from dtensor.blocked.journal import Journal, Tally
from dtensor.blocked.keeping import Keeper
from dtensor.blocked.questions import Output, Question
from dtensor.blocked.runs import Recipe
from dtensor.blocked.sources import Source
from dtensor.blocked.tasks import Job, Place, Share, all_strays, answer, sum_type
from dtensor.blocked.threads import serial_blas
from dtensor.blocked.tiling import Tiles
from dtensor.kernels.products import Array, whole_box
from dtensor.kernels.reading import GapFound, Reading


class OutOfPasses(Exception):
    """The next read would exceed `max_passes`."""


class Rescaled(Exception):
    """The values proved too large or too small to square. The tensor now scales them."""


@dataclass
class Meter:
    """Counts passes. Limits and solvers go by all of them, whatever was kept and so not read."""

    limit: float = math.inf
    passes: float = 0.0
    watcher: Callable[[float], None] | None = None
    """Told the count, fractions of a pass included, as tiles finish."""
    journal: Journal | None = None
    """Where passes are recorded, if the fit has a checkpoint."""
    ledger: Any = None
    """The `Ledger` that then compares what they read."""
    keeper: Keeper | None = None
    spared: float = 0.0
    """The part of `passes` that was not read: it had been kept, or a gap ended the pass."""

    @property
    def reads(self) -> float:
        """Of the source, in passes."""
        return self.passes - self.spared

    @contextmanager
    def keeping(self, source: Source, budget: Budget) -> Iterator[None]:
        """Keep as much of `source` as the budget holds, for later passes."""
        if source.local or source.sparse:
            yield
            return
        self.keeper = keeper = Keeper(source, budget)
        try:
            yield
        finally:
            self.keeper = None
            keeper.close()

    @contextmanager
    def last(self, likely: bool) -> Iterator[None]:
        """Around a pass that is `likely` to be the last, and then keeps nothing."""
        keeper, self.keeper = self.keeper, None if likely else self.keeper
        try:
            yield
        finally:
            self.keeper = keeper

    def allows(self, share: float) -> bool:
        return self.passes + share <= self.limit + 1e-9

    def charge(self, share: float) -> None:
        if not self.allows(share):
            raise OutOfPasses
        self.show(self.passes)
        self.passes += share

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """For reads that are no part of the fit: they are not counted, limited or journalled."""
        before = self.passes, self.spared, self.journal
        self.passes, self.journal = 0.0, None
        try:
            yield
        finally:
            self.passes, self.spared, self.journal = before

    def show(self, passes: float) -> None:
        if self.watcher is not None:
            self.watcher(passes)


class Checksum(Question):
    """Asks for nothing but what every pass of a checkpointed fit sums."""

    kernel = "checksum"

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        return []


def ask_directly(source: Source, question: Question, reading: Reading) -> Tally:
    """For an array in memory that is not worth a graph."""
    values = source.read(box := whole_box(source.shape))
    values = values() if isinstance(values, Task) else values
    share = answer(values, Job(box, question.kernel, question.arguments(None), (), reading))
    arrays = dict(enumerate(share.blocks.values()))
    return Tally(reading.measure, [], 0, arrays, share.energy, share.peak, strays=share.strays)


def ask_tiles(
    scheduler: Scheduler,
    tally: Tally,
    question: Question,
    reading: Reading,
    label: str,
    budget: Budget,
    advance: Callable[[int], None],
    added: Callable[[], None] | None,
    keeper: Keeper | None = None,
) -> None:
    """Add the shares of the tiles that `tally` lacks to it, and call `added` after each."""
    source, tiles = scheduler.source, Tiles.of(tally.boxes)
    if tally.done == len(tiles):
        return
    recipe = Recipe(source, question, reading, tally.checksum is not None)
    load = sizing.load(source, budget, scheduler, tiles.largest, brief=added is not None)
    course = Course(recipe, tiles, tally.done, label, load, keeper)
    outputs, summed = question.outputs(source.shape), course.placement.summed
    total = _Total(tally, outputs, summed, reading.dtype, saved=added is not None)
    if scheduler.client is not None:
        shares = sums_on_cluster(scheduler, course, advance)
    else:
        shares = sums_here(scheduler, course, advance, None if added else total.lay)
    unread = tiles[tally.done :].entries + tally.spared
    try:
        with serial_blas(), np.errstate(all="ignore"), closing(shares):
            for share, count in shares:
                total.add(share, count)
                if keeper is not None:
                    keeper.note(tiles, share.held, tally.done == len(tiles))
                if tally.strays is not None and len(tally.strays) > reading.strays:
                    raise GapFound("The tensor has many missing values (NaN or masked).")
                del share
                if added is not None:
                    added()
    except GapFound:
        failing = 0 if scheduler.in_process else tiles.largest  # elsewhere it goes uncounted
        tally.spared = max(unread - sum(course.reads) - failing, 0)
        raise


class _Total:
    """Puts the tiles' shares into a tally's arrays."""

    def __init__(
        self,
        tally: Tally,
        outputs: list[Output],
        summed: list[bool],
        dtype: np.dtype,
        saved: bool,
    ) -> None:
        """If `saved`, the arrays may be written to a checkpoint before they are filled."""
        self.tally, self.outputs, self.dtype, self.saved = tally, outputs, dtype, saved
        self.summed, self.resumed = summed, tally.done > 0
        self.filled: set[Place] = set()
        self.allocating = threading.Lock()

    def lay(self, share: Share) -> Share:
        """Put in the blocks that no other tile adds to, from any thread. Returns the rest."""
        for place in [place for place in share.blocks if not self.summed[place[0]]]:
            self._put(place, share.blocks.pop(place))
        return share

    def add(self, share: Share, count: int) -> None:
        """Add the sum of the next `count` tiles' shares."""
        tally = self.tally
        tally.sound = False
        for place, block in share.blocks.items():
            self._put(place, block)
        tally.energy, tally.peak = tally.energy + share.energy, max(tally.peak, share.peak)
        if tally.checksum is not None and share.checksum is not None:
            tally.checksum = checksums.add(tally.checksum, share.checksum)
        if share.strays is not None:
            tally.strays = all_strays([tally.strays, share.strays])
        tally.done, tally.spared = tally.done + count, tally.spared + share.spared
        tally.sound = True

    def _put(self, place: Place, block: Array) -> None:
        (number, bounds), arrays = place, self.tally.arrays
        with self.allocating:
            if number not in arrays:
                # Only sums need float64; blocks that are laid side by side keep their precision.
                dtype = sum_type(block) if self.summed[number] else self.dtype
                arrays[number] = np.empty_like(block, dtype, shape=self.outputs[number].shape)
                if self.saved:
                    arrays[number].fill(0)
        index: Any = (*(slice(*b) for b in bounds), ...)
        if self.summed[number] and (self.resumed or place in self.filled):
            arrays[number][index] += block
        else:
            arrays[number][index] = block
            self.filled.add(place)
