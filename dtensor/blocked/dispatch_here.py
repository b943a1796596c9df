"""A pass without a cluster: its runs as one graph after another."""

import itertools
import threading
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from typing import Any

from dask.callbacks import Callback
from dask.task_spec import List, Task, TaskRef

from dtensor.blocked.course import Course, Span, lengths
from dtensor.blocked.graph import MOST_TILES, Scheduler
from dtensor.blocked.runs import perform
from dtensor.blocked.tasks import Share

_RUN_BYTES = 2**30  # a task costs little here, and progress shows only as it ends


def sums_here(
    scheduler: Scheduler,
    course: Course,
    advance: Callable[[int], None],
    lay: Callable[[Share], Share] | None,
) -> Generator[tuple[Share, int], None, None]:
    """Each run's sum in turn, with its number of tiles. `advance` is told of entries read.

    Where tasks run in this process, each tile's share passes through `lay`.
    """
    stopped = threading.Event()

    def check(entries: int) -> None:
        if stopped.is_set():  # Dask leaves the other threads running after an error or Ctrl-C
            raise CancelledError
        course.reads.append(entries)

    shelf = course.keeper and course.keeper.shelf
    hooks = (shelf, check, lay) if scheduler.in_process else ()
    try:
        for spans in _parts(course, scheduler.in_process and lay is not None):
            yield from _computed(scheduler, course, spans, hooks, advance)
    finally:
        stopped.set()


def _computed(
    scheduler: Scheduler,
    course: Course,
    spans: list[Span],
    hooks: tuple[Any, ...],
    advance: Callable[[int], None],
) -> Iterator[tuple[Share, int]]:
    name, tasks, entries = f"{course.label}-{uuid.uuid4().hex}", {}, {}
    for span in spans:
        key, run = scheduler.key(name, span.start), course.run(span)
        tasks[key] = Task(key, perform, run, List(*map(TaskRef, run.needs)), *hooks)
        entries[key] = run.tiles.entries

    def finished(key: Any, *_: Any) -> None:
        if key in entries:
            advance(entries[key])

    callbacks = [*Callback.active, (None, None, None, finished, None)]
    shares = deque(scheduler.compute(tasks, course.load.threads, callbacks=callbacks))
    for start, stop in spans:
        yield shares.popleft(), stop - start


def _parts(course: Course, laid: bool) -> Iterator[list[Span]]:
    """The runs of each graph. Their sums all come when it ends, so they must fit in memory."""
    load, longest = course.load, course.longest(_RUN_BYTES * (1 + 3 * course.distant), 0)
    for start, stop in _instalments(course):
        sizes: Iterator[int]
        if course.distant:  # each run begins with a wait
            length = min(-(-(stop - start) // load.threads), longest)
            sizes = (min(length, stop - at) for at in range(start, stop, length))
        else:
            sizes = lengths(stop - start, load.threads, longest)
        part: list[Span] = []
        held = 0
        for span in course.spans(start, sizes, laid):
            nbytes = course.placement.nbytes(*span, laid)
            if held + nbytes > load.room and len(part) >= load.threads:
                # Whole rounds, or some threads would idle through the last.
                whole = len(part) - len(part) % load.threads
                yield part[:whole]
                part = part[whole:]
                held = sum(course.placement.nbytes(*each, laid) for each in part)
            part.append(span)
            held += nbytes
        yield part


def _instalments(course: Course) -> Iterator[Span]:
    """For a checkpoint they begin small, so that even a brief job saves something."""
    threads, start, end = course.load.threads, course.first, len(course.tiles)
    brief = course.load.brief and not course.source.entangled
    for rounds in itertools.count(2):
        if start >= end:
            return
        stop = min(start + (min(rounds, 32) * threads if brief else MOST_TILES), end)
        yield Span(start, stop)
        start = stop
