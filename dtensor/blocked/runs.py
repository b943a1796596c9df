"""A run: consecutive tiles that one thread reads, answers and adds up, as a single task."""

import itertools
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from dask.task_spec import DataNode, Task, TaskRef

from dtensor.blocked.placement import places_of
from dtensor.blocked.questions import Question
from dtensor.blocked.shelf import Shelf, Terms
from dtensor.blocked.sources import Source
from dtensor.blocked.tasks import Job, Share, answer_after, merge
from dtensor.blocked.tiling import Tiles
from dtensor.kernels import buffers
from dtensor.kernels.products import Array, Box, volume
from dtensor.kernels.reading import Reading

AHEAD = 2
"""Tiles of distant storage that are on their way while a thread works on another."""


class Step(NamedTuple):
    """All that one tile takes."""

    read: Any
    """The values, or a task or reference that gives them."""
    functions: Sequence[Callable[[Any], Any]]
    job: Job

    @property
    def needs(self) -> frozenset[Any]:
        """The keys of the tasks that the read refers to."""
        if isinstance(self.read, TaskRef):
            return frozenset([self.read.key])
        return frozenset(self.read.dependencies if isinstance(self.read, Task) else ())


class Recipe(NamedTuple):
    """From which any tile's step follows, here or on a worker."""

    source: Source
    question: Question
    reading: Reading
    checked: bool

    def steps(self, tiles: Iterable[Box]) -> Iterator[Step]:
        source, question = self.source, self.question
        outputs = question.outputs(source.shape)
        for box in tiles:
            given = question.arguments(box), places_of(question, outputs, box)
            job = Job(box, question.kernel, *given, self.reading, self.checked)
            yield Step(*source.stages(box), job)


@dataclass(frozen=True)
class Run:
    """Not a tuple, which Dask would look into."""

    tiles: Tiles
    first: int
    """The number of its first tile in the pass."""
    distant: bool
    terms: Terms | None
    needs: Sequence[Any] = ()
    steps: Sequence[Step] | bytes = ()
    """Perhaps pickled, and left out if the task is given a recipe."""


def perform(
    run: Run,
    inputs: Sequence[Any],
    shelf: Shelf | None = None,
    check: Callable[[int], None] | None = None,
    lay: Callable[[Share], Share] | None = None,
    steps: Iterable[Step] | None = None,
) -> Share:
    """The sum of the run's shares, each passed through `lay`. `inputs` are what it `needs`.

    Before each tile, `check` is told how many entries will be read. It raises if nobody wants
    the result any more.
    """
    given = dict(zip(run.needs, inputs))
    if steps is None:
        steps = pickle.loads(run.steps) if isinstance(run.steps, bytes) else run.steps

    def fetch(number: int, step: Step) -> tuple[Step, Any, dict[str, Any]]:
        box, held = step.job.box, {"held": (("", number),)}
        kept = shelf.take(box) if shelf and run.terms else None
        if check is not None:
            check(volume(box) if kept is None else 0)
        if kept is not None:
            return step, kept, {"spared": volume(box), **held}
        values = _evaluated(step.read, given)
        return (
            step,
            values,
            held if shelf and run.terms and shelf.offer(box, values, run.terms) else {},
        )

    def share(step: Step, values: Any, notes: dict[str, Any]) -> Share:
        result = answer_after(values, step.functions, step.job)._replace(**notes)
        return result if lay is None else lay(result)

    several, numbered = len(run.tiles) > 1, enumerate(steps, run.first)
    with buffers.reusing() if several else nullcontext():
        if not (run.distant and several):
            return merge(share(*fetch(*each)) for each in numbered)
        with closing(_ahead(fetch, numbered)) as fetched:
            return merge(itertools.starmap(share, fetched))


def perform_remotely(run: Run, inputs: Sequence[Any], recipe: bytes | None) -> Share:
    """`perform`, in a task on a cluster."""
    from distributed import Reschedule, get_worker

    worker = get_worker()
    task = worker.state.tasks.get(worker.get_current_task())

    def check(_: int) -> None:
        if task is not None and task.state == "cancelled":
            raise Reschedule  # unlike an error, harmless if the task is wanted again meanwhile

    shelf = cast(
        "Shelf | None", run.terms and worker.data.get(shelf_key(run.terms, worker.address))
    )
    if shelf and run.terms:
        shelf.trim(run.terms.capacity)
    steps = None if recipe is None else pickle.loads(recipe).steps(run.tiles)
    share = perform(run, inputs, shelf, check, None, steps)
    return share._replace(held=tuple((worker.address, number) for _, number in share.held))


def shelf_key(terms: Terms, worker: str) -> tuple[str, str]:
    return terms.name, worker


def _evaluated(read: Any, given: Mapping[Any, Any]) -> Array:
    if isinstance(read, TaskRef):
        return given[read.key]
    return read(given) if isinstance(read, Task | DataNode) else read


def _ahead(function: Callable[..., Any], arguments: Iterator[tuple[Any, ...]]) -> Any:
    """`starmap`, with the next few calls under way in other threads."""
    pool = ThreadPoolExecutor(AHEAD, "dtensor-read")
    pending: deque[Future[Any]] = deque()
    try:
        for each in arguments:
            pending.append(pool.submit(copy_context().run, function, *each))
            if len(pending) > AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
