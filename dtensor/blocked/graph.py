"""Jobs to task graphs, and task graphs to whichever scheduler is active."""

import math
import sys
import uuid
from collections import ChainMap, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import dask
import dask.threaded
import numpy as np
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.optimization import cull
from dask.system import CPU_COUNT
from dask.task_spec import List, Task, TaskRef

from dtensor.blocked.sources import Source
from dtensor.blocked.tasks import Job, Share, answer, merge

_FAN_IN = 8
_MOST_RESULTS = 64  # that the client receives from one graph
_MOST_TILES = 4096  # in one graph
_GRAPH_BYTES = 6 * 10**6  # of factors in one graph; distributed warns from 10 MB


class Scheduler:
    """The scheduler that Dask has active, as far as it concerns one source."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._get = get_scheduler() or dask.threaded.get
        self.client = getattr(self._get, "__self__", None)
        if self.client is not None and source.local:
            # Sending an array to the workers costs more than a pass over it here.
            self._get, self.client = dask.threaded.get, None
        distributed = sys.modules.get("distributed")
        if not (distributed and isinstance(self.client, distributed.Client)):
            self.client = None
        self.threads = dask.config.get("num_workers", None) or CPU_COUNT
        """That share one process's memory."""
        self.workers = 1
        if self.client is not None:
            threads = self.client.nthreads().values()
            self.threads, self.workers = max(threads, default=1), max(len(threads), 1)

    def run(
        self, jobs: Iterable[Job], label: str, room: int, advance: Callable[[int], None]
    ) -> Iterator[Share]:
        """Sums of the jobs' shares, in a fixed order. `advance` is told of entries read."""
        parts = self._parts(jobs, room * self.workers)
        graphs = (self._graph(part, label) for part in parts)
        if self.client is not None:
            yield from self._on_cluster(graphs, advance)
        else:
            for graph, results, entries in graphs:
                yield from self._on_threads(graph, results, entries, advance)

    def _parts(self, jobs: Iterable[Job], room: int) -> Iterator[list[Job]]:
        """Cut a pass into graphs of bounded size, whose partial results fit in `room`."""
        part: list[Job] = []
        held, carried = 0, dict[int, int]()
        for job in jobs:
            size = sum(math.prod(b - a for a, b in bounds) for _, bounds in job.places)
            size *= job.reading.dtype.itemsize
            arrays = _arrays(job.arguments) if self.client is not None else {}
            busy = len(part) >= self.threads * self.workers
            full = len(part) >= _MOST_TILES or (held + size > room and busy)
            if part and (full or sum((carried | arrays).values()) > _GRAPH_BYTES):
                yield part
                part, held, carried = [], 0, {}
            part.append(job)
            held += size
            carried |= arrays
        yield part

    def _graph(self, jobs: list[Job], label: str) -> tuple[dict, list, dict[Any, int]]:
        """The graph, the keys of its results, and how many entries each key stands for."""
        token = uuid.uuid4().hex  # a scheduler answers a reused key with its old value
        tasks, entries = {}, {}
        for number, job in enumerate(jobs):
            key: Any = (f"{label}-{token}", number)
            tasks[key] = Task(key, answer, self.source.read(job.box), job)
            entries[key] = math.prod(rows.stop - rows.start for rows in job.box)
        level = list(tasks)
        while len(level) > _MOST_RESULTS:
            groups = [level[i : i + _FAN_IN] for i in range(0, len(level), _FAN_IN)]
            level = []
            for group in groups:
                key = (f"{label}_sum-{token}", len(tasks))
                tasks[key] = Task(key, merge, List(*map(TaskRef, group)))
                entries[key] = sum(entries[k] for k in group)
                level.append(key)
        if self.source.graph:
            tasks = cull(ChainMap(tasks, self.source.graph), level)[0]  # type: ignore[arg-type]
        return tasks, level, entries

    def _on_threads(
        self, graph: dict, results: list, entries: dict[Any, int], advance: Callable[[int], None]
    ) -> Iterator[Share]:
        def finished(key: Any, *_: Any) -> None:
            if key in entries and graph[key].func is answer:
                advance(entries[key])

        callbacks = [*Callback.active, (None, None, None, finished, None)]
        shares = deque(self._get(graph, results, callbacks=callbacks))
        while shares:
            yield shares.popleft()

    def _on_cluster(
        self, graphs: Iterator[tuple[dict, list, dict[Any, int]]], advance: Callable[[int], None]
    ) -> Iterator[Share]:
        pending: deque[tuple[Any, int]] = deque()

        def collect(leave: int) -> Iterator[Share]:
            while len(pending) > leave:
                share = pending[0][0].result()
                advance(pending.popleft()[1])
                yield share

        try:
            for graph, results, entries in graphs:
                # The next graph is sent before the last is collected, so that no worker waits.
                futures = self._get(graph, results, sync=False)
                pending.extend(zip(futures, (entries[key] for key in results)))
                del futures
                yield from collect(len(results))
            yield from collect(0)
        finally:
            for future, _ in pending:
                future.release()


def _arrays(arguments: Any) -> dict[int, int]:
    """The bytes of each distinct array among nested arguments."""
    if isinstance(arguments, np.ndarray):
        return {id(arguments): arguments.nbytes}
    if isinstance(arguments, Sequence) and not isinstance(arguments, str):
        return {key: size for item in arguments for key, size in _arrays(item).items()}
    return {}
