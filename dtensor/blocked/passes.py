"""One pass: a question put to every tile, and the shares summed into its answer."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.task_spec import Task

from dtensor.blocked.graph import Scheduler
from dtensor.blocked.questions import Question
from dtensor.blocked.sources import Source
from dtensor.blocked.tasks import Job, Share, answer
from dtensor.blocked.threads import serial_blas
from dtensor.kernels.products import Array, Box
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

    def allows(self, share: float) -> bool:
        return self.passes + share <= self.limit + 1e-9

    def charge(self, share: float) -> None:
        if not self.allows(share):
            raise OutOfPasses
        self.show(self.passes)
        self.passes += share

    def show(self, passes: float) -> None:
        if self.watcher is not None:
            self.watcher(passes)


Answer = tuple[list[Array], float, float]
"""The outputs, the squared norm of what was read, and the peak (see `Share`)."""


def ask_directly(source: Source, question: Question, reading: Reading) -> Answer:
    """For an array in memory that is not worth a graph."""
    box = tuple(slice(0, n) for n in source.shape)
    values = source.read(box)
    values = values() if isinstance(values, Task) else values
    share = answer(values, Job(box, question.kernel, question.arguments(None), (), reading))
    return list(share.blocks.values()), share.energy, share.peak


def ask_tiles(
    scheduler: Scheduler,
    boxes: list[Box],
    question: Question,
    reading: Reading,
    label: str,
    room: int,
    advance: Callable[[int], None],
) -> Answer:
    outputs = question.outputs(scheduler.source.shape)
    places = [
        [
            (number, tuple((rows.start, rows.stop) for rows in question.place(output, box)))
            for number, output in enumerate(outputs)
        ]
        for box in boxes
    ]
    jobs: Iterator[Job] = (
        Job(box, question.kernel, question.arguments(box), where, reading)
        for box, where in zip(boxes, places)
    )
    # Only sums need float64; blocks that are merely laid side by side keep their precision.
    dtypes = [reading.dtype if len(set(p)) == len(p) else np.float64 for p in zip(*places)]
    arrays: dict[int, Array] = {}
    filled = set()
    energy = peak = 0.0

    def add(share: Share) -> None:
        for place, block in share.blocks.items():
            number, bounds = place
            if number not in arrays:
                arrays[number] = np.empty_like(block, dtypes[number], shape=outputs[number].shape)
            index: Any = (*(slice(*b) for b in bounds), ...)
            target = arrays[number][index]
            if place in filled:
                target += block
            else:
                target[...] = block
                filled.add(place)

    with serial_blas(), np.errstate(all="ignore"):
        for share in scheduler.run(jobs, label, room, advance):
            add(share)
            energy, peak = energy + share.energy, max(peak, share.peak)
    return [arrays[number] for number in range(len(outputs))], energy, peak
