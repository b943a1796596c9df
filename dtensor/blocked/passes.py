"""One pass: a question put to every tile, and the shares summed into its answer."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.task_spec import Task

from dtensor.blocked.graph import Load, Scheduler
from dtensor.blocked.journal import Journal, Tally
from dtensor.blocked.questions import Output, Question
from dtensor.blocked.sources import Source
from dtensor.blocked.tasks import Job, Place, Share, answer
from dtensor.blocked.threads import serial_blas
from dtensor.kernels.products import Box
from dtensor.kernels.reading import Reading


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


def ask_directly(source: Source, question: Question, reading: Reading) -> Tally:
    """For an array in memory that is not worth a graph."""
    box = tuple(slice(0, n) for n in source.shape)
    values = source.read(box)
    values = values() if isinstance(values, Task) else values
    share = answer(values, Job(box, question.kernel, question.arguments(None), (), reading))
    arrays = dict(enumerate(share.blocks.values()))
    return Tally(reading.measure, [], 0, arrays, share.energy, share.peak)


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
    load: Load,
    advance: Callable[[int], None],
    added: Callable[[], None] | None,
) -> None:
    """Add the shares of the tiles that `tally` lacks to it, and call `added` after each."""
    outputs = question.outputs(scheduler.source.shape)
    places = [places_of(question, outputs, box) for box in tally.boxes]
    jobs = (
        Job(box, question.kernel, question.arguments(box), where, reading)
        for box, where in zip(tally.boxes[tally.done :], places[tally.done :])
    )
    # Only sums need float64; blocks that are merely laid side by side keep their precision.
    dtypes = [reading.dtype if len(set(p)) == len(p) else np.float64 for p in zip(*places)]
    arrays, filled = tally.arrays, {place for where in places[: tally.done] for place in where}

    def add(share: Share) -> None:
        for place, block in share.blocks.items():
            number, bounds = place
            if number not in arrays:
                arrays[number] = np.empty_like(block, dtypes[number], shape=outputs[number].shape)
                if added is not None:  # it may be saved before it is filled
                    arrays[number].fill(0)
            index: Any = (*(slice(*b) for b in bounds), ...)
            target = arrays[number][index]
            if place in filled:
                target += block
            else:
                target[...] = block
                filled.add(place)
        tally.energy, tally.peak = tally.energy + share.energy, max(tally.peak, share.peak)

    shares = scheduler.run(jobs, label, load, advance)
    with serial_blas(), np.errstate(all="ignore"), closing(shares):
        for share, count in shares:
            tally.sound = False
            add(share)
            tally.done += count
            tally.sound = True
            del share
            if added is not None:
                added()
