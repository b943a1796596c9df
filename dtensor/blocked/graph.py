"""Jobs to task graphs, and task graphs to whichever scheduler is active."""

import math
import sys
import threading
import uuid
from collections import ChainMap, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import dask
import dask.threaded
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.local import get_async, synchronous_executor
from dask.optimization import cull
from dask.system import CPU_COUNT
from dask.task_spec import List, Task, TaskRef

from dtensor.blocked import forks, waiting
from dtensor.blocked.sources import Source
from dtensor.blocked.tasks import Job, Share, answer, answer_checked, arrays_in, merge, share_bytes
from dtensor.kernels.products import volume

_FAN_IN = 8
_MOST_RESULTS = 64  # that the client receives from one graph
_MOST_TILES = 4096  # in one graph
_BATCH_BYTES, _MOST_BATCH = 2**28, 32  # of tiles in one task
_TASKS_PER_THREAD = 6  # so that all finish at about the same time
_GRAPH_BYTES = 6 * 10**6  # of arguments in one graph; distributed warns from 10 MB
_TASK_BYTES = 400  # a pickled task, apart from its arrays
_HEAVY_SHARE = 2**20  # bytes; lighter ones cost less to send than to merge
_INTERPRETER = 200 * 10**6  # a worker's memory once it has imported everything


Lay = Callable[[Share], Share]


class Load(NamedTuple):
    """The size of a pass, and what it may hold at a time."""

    tiles: int
    room: int
    """Bytes of partial results, in each process."""
    threads: int
    """Tiles, if they are read in this process."""
    brief: bool = False
    """Whether results should come in small instalments, for a checkpoint."""


class _Graph(NamedTuple):
    tasks: dict[Any, Any]
    results: dict[Any, list[Job]]
    """Each result's key, with the jobs whose shares it sums."""


def batch_size(tiles: int, nbytes: int, threads: int) -> int:
    """Tiles to a task. A cluster spends milliseconds on each task, as on a small tile."""
    return max(1, min(_BATCH_BYTES // nbytes, tiles // (_TASKS_PER_THREAD * threads), _MOST_BATCH))


class Scheduler:
    """The scheduler that Dask has active, as far as it concerns one source."""

    def __init__(self, source: Source, wait: bool = True) -> None:
        """If `wait`, a cluster without workers is asked for one, to learn what they are like."""
        self.source = source
        chosen = dask.config.get("scheduler", None)
        # Asking Dask would import distributed, which takes longer than many fits.
        asked = get_scheduler() if chosen or "distributed" in sys.modules else None
        self._get = asked or dask.threaded.get
        self.client: Any = getattr(self._get, "__self__", None)
        if not isinstance(self.client, getattr(sys.modules.get("distributed"), "Client", ())):
            self.client = None
        elif source.local or self.client in forks.inherited:
            # Sending an array to the workers costs more than a pass over it here.
            self._get, self.client = dask.threaded.get, None
        pool = dask.config.get("pool", None) if self._get is dask.threaded.get else chosen
        self._pool = pool if isinstance(pool, Executor) else None
        owner = threading.current_thread().name.rpartition("_")[0]
        if owner == getattr(self._pool, "_thread_name_prefix", None):
            self._pool = synchronous_executor  # fits that fill a pool would wait for each other
        threads = getattr(self._pool, "_max_workers", None) or dask.config.get("num_workers", None)
        self.threads = threads or CPU_COUNT
        """That share one process's memory."""
        self.workers, self.remote = 1, self.client is not None
        self.memory_limit = math.inf
        """Of the smallest worker."""
        if self.client is not None:
            while not (workers := self.client.scheduler_info(n_workers=-1)["workers"]) and wait:
                # An adaptive cluster needs a task.
                waiting.result(self.client.submit(int, pure=False))
            self.workers = max(len(workers), 1)
            self.threads = max((w["nthreads"] for w in workers.values()), default=1)
            limits = (w["memory_limit"] or math.inf for w in workers.values())
            self.memory_limit = min(limits, default=math.inf)

    @property
    def memory(self) -> float:
        """What a worker can use before it starts to spill and pause."""
        return max(0.7 * self.memory_limit - _INTERPRETER, 0.1 * self.memory_limit)

    def run(
        self,
        jobs: Iterable[Job],
        label: str,
        load: Load,
        advance: Callable[[int], None],
        lay: Lay | None = None,
    ) -> Generator[tuple[Share, int], None, None]:
        """Sums of consecutive jobs' shares, with their number. `advance` is told of entries read.

        Where tasks run in this process, each passes its share through `lay`.
        Closing the generator withdraws all that it has sent to a cluster.
        """
        lay = lay if self._get is dask.threaded.get else None
        graphs = (self._graph(part, label, load.tiles, lay) for part in self._parts(jobs, load))
        if self.client is not None:
            yield from self._on_cluster(graphs, label, advance)
        else:
            for graph in graphs:
                yield from self._on_threads(graph, load.threads, advance)

    def each(self, function: Callable[[Any], Any], boxes: Sequence[Any], label: str) -> list[Any]:
        """`function` of the values in each of a few boxes."""
        name = f"{label}-{uuid.uuid4().hex}"
        tasks = {
            (name, i): Task((name, i), function, self.source.read(box))
            for i, box in enumerate(boxes)
        }
        graph = self._with_reads(tasks, list(tasks))
        if self.client is None:
            return list(self._compute(graph, list(tasks), self.threads))
        with waiting.seceded():
            return [*map(waiting.result, self._submit(graph, list(tasks)))]

    def _parts(self, jobs: Iterable[Job], load: Load) -> Iterator[list[Job]]:
        """Cut a pass into graphs of bounded size, whose partial results fit in memory."""
        threads = self.threads * self.workers if self.client else load.threads
        # A cluster's results arrive one by one. On threads, they all come when the graph ends.
        brief = load.brief and self.client is None and not self.source.entangled
        most = 2 * threads if brief else _MOST_TILES
        part: list[Job] = []
        held, carried, seen = 0, 0, dict[int, Any]()
        for job in jobs:
            size, arrays, tasks = share_bytes(job.places, job.reading), {}, 0
            if self.client is not None:
                arrays = {id(a): a for a in arrays_in((job.arguments, self.source.cargo(job.box)))}
                tasks = _TASK_BYTES * (1 + self.source.tasks(job.box))
            new = tasks + sum(a.nbytes for key, a in arrays.items() if key not in seen)
            full = held + size > load.room * self.workers and len(part) >= threads
            if part and (full or len(part) >= most or carried + new > _GRAPH_BYTES):
                yield part
                part, held, carried, seen = [], 0, 0, {}
                new = tasks + sum(a.nbytes for a in arrays.values())
                most = min(most + threads, 32 * threads) if brief else most
            part.append(job)
            held, carried = held + size, carried + new
            seen |= arrays
        if part:
            yield part

    def _graph(self, jobs: list[Job], label: str, tiles: int, lay: Lay | None) -> _Graph:
        token = uuid.uuid4().hex  # a scheduler answers a reused key with its old value
        tasks: dict[Any, Any] = {}
        level: dict[Any, list[Job]] = {}
        count, upstream = 1, self.source.upstream
        if self.client is not None and not self.source.sparse and (not upstream or upstream.nests):
            nbytes = volume(jobs[0].box) * self.source.dtype.itemsize
            count = batch_size(tiles, nbytes, self.threads * self.workers)
        for batch in (jobs[i : i + count] for i in range(0, len(jobs), count)):
            key: Any = (f"{label}-{token}", len(tasks))
            # Nested tasks run in turn, so a batch holds one tile at a time.
            nested = [self._task(key, job) for job in batch]
            nested = [Task(key, lay, task) for task in nested] if lay else nested
            tasks[key] = nested[0] if len(batch) == 1 else Task(key, merge, List(*nested))
            level[key] = batch
        while self.client is not None and self._worth_merging(list(level.values())):
            below, keys, level = level, list(level), {}
            for group in (keys[i : i + _FAN_IN] for i in range(0, len(keys), _FAN_IN)):
                key = (f"{label}_sum-{token}", len(tasks))
                tasks[key] = Task(key, merge, List(*map(TaskRef, group)))
                level[key] = [job for k in group for job in below[k]]
        return _Graph(self._with_reads(tasks, list(level)), level)

    def _task(self, key: Any, job: Job) -> Task:
        if job.checked:
            return Task(key, answer_checked, *self.source.stages(job.box), job)
        return Task(key, answer, self.source.read(job.box), job)

    def _worth_merging(self, results: list[list[Job]]) -> bool:
        """Whether workers should add up neighbours, so that the client receives less."""
        if len(results) <= _FAN_IN * 2:
            return False

        def nbytes(groups: list[list[Job]]) -> int:
            places = {place for jobs in groups for job in jobs for place in job.places}
            return share_bytes(places, results[0][0].reading)

        one, merged = nbytes(results[:1]), nbytes(results[:_FAN_IN])
        if merged > _FAN_IN * _HEAVY_SHARE and merged > _FAN_IN * one / 2:
            return False  # laid side by side, they would only make one large message
        return len(results) > _MOST_RESULTS or (one > _HEAVY_SHARE and self.workers > 2)

    def _with_reads(self, tasks: dict[Any, Any], keys: list[Any]) -> dict[Any, Any]:
        if (upstream := self.source.upstream) is None:
            return tasks
        return cull(ChainMap(tasks, upstream.graph), keys)[0]  # type: ignore[arg-type]

    def _compute(self, tasks: dict[Any, Any], keys: list[Any], threads: int, **options: Any) -> Any:
        """Without a cluster, and at most `threads` tasks at a time."""
        if self._pool is not None:
            return get_async(self._pool.submit, threads, tasks, keys, **options)
        options |= {"num_workers": threads} if threads < self.threads else {}
        return self._get(tasks, keys, **options)

    def _submit(self, tasks: dict[Any, Any], keys: list[Any]) -> list[Any]:
        """Futures. Layers carry the annotations, and Dask would hash a plain dict."""
        upstream = self.source.upstream
        own, overall = (upstream.annotations, upstream.overall) if upstream else ({}, {})
        groups: dict[str, tuple[dict[Any, Any], Any]] = {}
        for key, task in tasks.items():
            note = own.get(key, overall)
            groups.setdefault(str(id(note)), ({}, note))[0][key] = task
        layers = {n: MaterializedLayer(part, overall | note) for n, (part, note) in groups.items()}
        return self._get(HighLevelGraph(layers, {n: set() for n in layers}), keys, sync=False)

    def _on_threads(
        self, graph: _Graph, threads: int, advance: Callable[[int], None]
    ) -> Iterator[tuple[Share, int]]:
        def finished(key: Any, *_: Any) -> None:
            if key in graph.results:
                advance(volume(graph.results[key][0].box))

        callbacks = [*Callback.active, (None, None, None, finished, None)]
        shares = deque(
            self._compute(graph.tasks, list(graph.results), threads, callbacks=callbacks)
        )
        while shares:
            yield shares.popleft(), 1

    def _on_cluster(
        self, graphs: Iterator[_Graph], label: str, advance: Callable[[int], None]
    ) -> Iterator[tuple[Share, int]]:
        from distributed import span

        pending: deque[tuple[Any, list[Job]]] = deque()

        def collect() -> tuple[Share, int]:
            share = waiting.result(pending[0][0])
            future, jobs = pending.popleft()
            future.release()
            advance(sum(volume(job.box) for job in jobs))
            return share, len(jobs)

        try:
            with waiting.seceded(), span("dtensor", *label.split("_", 1)):
                for tasks, results in graphs:
                    pending.extend(zip(self._submit(tasks, list(results)), results.values()))
                    # Enough stays sent that no worker waits while the next graph is built.
                    while len(pending) > max(len(results), 2 * self.threads * self.workers):
                        yield collect()
                while pending:
                    yield collect()
        finally:
            for future, _ in pending:
                future.release()
