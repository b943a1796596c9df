"""Whichever scheduler is active, and how a graph gets to it."""

import math
import sys
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import dask
import dask.threaded
from dask.base import get_scheduler
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.local import get_async, get_sync, synchronous_executor
from dask.system import CPU_COUNT
from dask.task_spec import Task

from dtensor.blocked import forks, waiting
from dtensor.blocked.sources import Source

MOST_TILES = 4096
"""In a graph that lists them."""
_INTERPRETER = 200 * 10**6  # a worker's memory once it has imported everything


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
        self.addresses: set[str] = set()
        if self.client is not None:
            while not (workers := self.client.scheduler_info(n_workers=-1)["workers"]) and wait:
                # An adaptive cluster needs a task.
                waiting.result(self.client.submit(int, pure=False))
            self.workers, self.addresses = max(len(workers), 1), set(workers)
            self.threads = max((w["nthreads"] for w in workers.values()), default=1)
            limits = (w["memory_limit"] or math.inf for w in workers.values())
            self.memory_limit = min(limits, default=math.inf)

    @property
    def memory(self) -> float:
        """What a worker can use before it starts to spill and pause."""
        return max(0.7 * self.memory_limit - _INTERPRETER, 0.1 * self.memory_limit)

    @property
    def in_process(self) -> bool:
        """Whether tasks share this process's objects."""
        if self._pool is not None:
            return self._pool is synchronous_executor or isinstance(self._pool, ThreadPoolExecutor)
        return self._get in (dask.threaded.get, get_sync)

    @staticmethod
    def key(name: str, number: int) -> tuple[str, int]:
        """Among equal tasks, Dask starts with the key that sorts last as text."""
        return name, 10**9 - 1 - number

    def each(self, function: Callable[[Any], Any], boxes: Sequence[Any], label: str) -> list[Any]:
        """`function` of the values in each of a few boxes."""
        name = f"{label}-{uuid.uuid4().hex}"
        tasks = {
            (name, i): Task((name, i), function, self.source.read(box))
            for i, box in enumerate(boxes)
        }
        if self.client is None:
            return list(self.compute(tasks, self.threads))
        with waiting.seceded(), ExitStack() as stack:
            futures = self.submit(tasks, {})
            for future in futures:
                stack.callback(future.release)
            return [*map(waiting.result, futures)]

    def compute(self, tasks: dict[Any, Any], threads: int, **options: Any) -> Any:
        """Their results, without a cluster, and from at most `threads` tasks at a time."""
        graph, keys = self._with_reads(tasks), list(tasks)
        if self._pool is not None:
            return get_async(self._pool.submit, threads, graph, keys, **options)
        options |= {"num_workers": threads} if threads < self.threads else {}
        return self._get(graph, keys, **options)

    def submit(
        self, tasks: dict[Any, Any], places: Mapping[Any, str], urgent: bool = False
    ) -> list[Any]:
        """Their futures. They queue behind ours unless `urgent`, and prefer workers in `places`."""
        upstream = self.source.upstream
        own, overall = (upstream.annotations, upstream.overall) if upstream else ({}, {})
        overall = overall | ({"priority": overall.get("priority", 0) + 1} if urgent else {})
        preferring = {w: {"workers": [w], "allow_other_workers": True} for w in places.values()}
        # Layers carry the annotations, and Dask would hash a plain dict.
        groups: dict[str, tuple[dict[Any, Any], Any]] = {}
        for key, task in self._with_reads(tasks).items():
            note = preferring[places[key]] if key in places else own.get(key, overall)
            groups.setdefault(str(id(note)), ({}, note))[0][key] = task
        layers = {n: MaterializedLayer(part, overall | note) for n, (part, note) in groups.items()}
        graph = HighLevelGraph(layers, {n: set() for n in layers})
        return self._get(graph, list(tasks), sync=False, fifo_timeout=0)

    def _with_reads(self, tasks: dict[Any, Any]) -> dict[Any, Any]:
        if (upstream := self.source.upstream) is None:
            return tasks
        return upstream.needed(key for task in tasks.values() for key in task.dependencies) | tasks
