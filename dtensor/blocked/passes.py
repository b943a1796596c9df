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
from dtensor.blocked.graph import Scheduler
from dtensor.blocked.journal import Journal, Tally
from dtensor.blocked.questions import Output, Question
from dtensor.blocked.sources import Source
from dtensor.blocked.tasks import Job, Place, Share, all_strays, answer
from dtensor.blocked.threads import serial_blas
from dtensor.kernels.products import Array, Box, volume, whole_box
from dtensor.kernels.reading import GapFound, Reading


class OutOfPasses(Exception):
    """The next read would exceed `max_passes`."""


class Rescaled(Exception):
    """The values proved too large or too small to square. The tensor now scales them."""


@dataclass
class Meter:
    """Counts the data read, in passes."""

    limit: float = math.inf
    passes: float = 0.0
    watcher: Callable[[float], None] | None = None
    """Told the count, fractions of a pass included, as tiles finish."""
    journal: Journal | None = None
    """Where passes are recorded, if the fit has a checkpoint."""
    ledger: Any = None
    """The `Ledger` that then compares what they read."""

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
        passes, journal = self.passes, self.journal
        self.passes, self.journal = 0.0, None
        try:
            yield
        finally:
            self.passes, self.journal = passes, journal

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


def places_of(question: Question, outputs: list[Output], box: Box) -> list[Place]:
    """Where in each output a tile's share goes."""
    return [
        (number, tuple((rows.start, rows.stop) for rows in question.place(output, box)))
        for number, output in enumerate(outputs)
    ]


def ask_tiles(
    scheduler: Scheduler,
    tally: Tally,
    question: Question,
    reading: Reading,
    label: str,
    budget: Budget,
    advance: Callable[[int], None],
    added: Callable[[], None] | None,
) -> None:
    """Add the shares of the tiles that `tally` lacks to it, and call `added` after each."""
    outputs = question.outputs(scheduler.source.shape)
    places = [places_of(question, outputs, box) for box in tally.boxes]
    checked = tally.checksum is not None
    jobs = (
        Job(box, question.kernel, question.arguments(box), where, reading, checked)
        for box, where in zip(tally.boxes[tally.done :], places[tally.done :])
    )
    total = _Total(tally, outputs, places, reading.dtype, saved=added is not None)
    largest = max(map(volume, tally.boxes))
    load = sizing.load(scheduler.source, budget, scheduler, len(places), largest, total.saved)
    shares = scheduler.run(jobs, label, load, advance, None if added else total.lay)
    with serial_blas(), np.errstate(all="ignore"), closing(shares):
        for share, count in shares:
            total.add(share, count)
            if tally.strays is not None and len(tally.strays) > reading.strays:
                raise GapFound("The tensor has many missing values (NaN or masked).")
            del share
            if added is not None:
                added()


class _Total:
    """Puts the tiles' shares into a tally's arrays."""

    def __init__(
        self,
        tally: Tally,
        outputs: list[Output],
        places: list[list[Place]],
        dtype: np.dtype,
        saved: bool,
    ) -> None:
        """If `saved`, the arrays may be written to a checkpoint before they are filled."""
        self.tally, self.outputs, self.dtype, self.saved = tally, outputs, dtype, saved
        self.summed = [len(set(each)) < len(each) for each in zip(*places)]
        self.filled = {place for where in places[: tally.done] for place in where}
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
        tally.done += count
        tally.sound = True

    def _put(self, place: Place, block: Array) -> None:
        (number, bounds), arrays = place, self.tally.arrays
        with self.allocating:
            if number not in arrays:
                # Only sums need float64; blocks that are laid side by side keep their precision.
                dtype = np.float64 if self.summed[number] else self.dtype
                arrays[number] = np.empty_like(block, dtype, shape=self.outputs[number].shape)
                if self.saved:
                    arrays[number].fill(0)
        index: Any = (*(slice(*b) for b in bounds), ...)
        if place in self.filled:
            arrays[number][index] += block
        else:
            arrays[number][index] = block
            self.filled.add(place)
