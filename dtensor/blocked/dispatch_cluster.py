"""A pass on a cluster: a few long runs for each thread, added up by the workers in a fixed tree.

The client's and the scheduler's work follows the number of threads, and not the data's size. A
task that is overdue is sent again, and either copy gives the same result.
"""

import statistics
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dask.task_spec import DataNode, List, Task, TaskRef

from dtensor.blocked import shipping, waiting
from dtensor.blocked.course import Course, Span, lengths
from dtensor.blocked.graph import MOST_TILES, Scheduler
from dtensor.blocked.runs import perform_remotely, shelf_key
from dtensor.blocked.shelf import Shelf
from dtensor.blocked.tasks import Share, arrays_in, merge

_RUN_BYTES = 2**33  # a lost run is repeated, and progress shows only as runs end
_INPUT_BYTES = 2**28  # of other tasks' results, which a run holds from its start to its end
_FAN_IN = 8
_MOST_RESULTS = 32  # that the client fetches one by one, however light
_LIGHT = 2**23  # bytes that cost less to send than a further task does
_LEAST_WAVE = 32  # runs in one graph
_LATE, _GRACE = 1.5, 0.2  # a task is overdue after so many times its usual time, plus seconds
_SOON = 1.1  # or so many times, once workers are idle
_MOST_COPIES = 3
_MANY = 8  # workers; fewer cannot spare one for a second copy while other runs wait


@dataclass(eq=False)
class _Node:
    """A run, or the sum of other nodes."""

    span: Span
    nbytes: int
    children: Sequence["_Node"] = ()
    parent: "_Node | None" = None
    holder: str | None = None
    """The worker that has kept its tiles."""
    copies: list[Any] = field(default_factory=list)
    result: Any = None
    """The future of the copy that finished first."""
    began: float | None = None
    """When its latest copy is likely to have found a thread."""


def sums_on_cluster(
    scheduler: Scheduler, course: Course, advance: Callable[[int], None]
) -> Generator[tuple[Share, int], None, None]:
    """Sums of consecutive tiles' shares, with their number. `advance` is told of entries read.

    Closing the generator withdraws all that it has sent.
    """
    from distributed import span

    with waiting.seceded(), span("dtensor", *course.label.split("_", 1)):
        dispatch = _Dispatch(scheduler, course, advance)
        try:
            yield from dispatch.sums()
        finally:
            for future in dispatch.futures:
                future.release()


def _tree(course: Course, runs: list[_Node], workers: int) -> list[_Node]:
    """The nodes that the client fetches. Workers add up neighbours, where that saves it work."""
    level, room = runs, course.load.room
    # A checkpoint can save only what has reached the client.
    widest = max(len(runs) // 8, 1) if course.load.brief else len(runs)
    while len(level) > _FAN_IN // 2 and widest >= _FAN_IN // 2:
        fan = min(_FAN_IN, widest)
        groups = [level[i : i + fan] for i in range(0, len(level), fan)]
        spans = [Span(group[0].span.start, group[-1].span.stop) for group in groups]
        above = [_Node(s, course.placement.nbytes(*s), group) for s, group in zip(spans, groups)]
        before, after = (sum(node.nbytes for node in nodes) for nodes in (level, above))
        if len(level) <= _MOST_RESULTS and before <= 2 * _LIGHT:
            break
        if after > 0.7 * before and after > _LIGHT * len(above):
            break  # laid side by side, they would only make large messages
        if max(sum(node.nbytes for node in group) for group in groups) > room * min(workers / 2, 2):
            break
        for node in above:
            for child in node.children:
                child.parent = node
        level, widest = above, -(-widest // fan)
    return level


class _Dispatch:
    def __init__(self, scheduler: Scheduler, course: Course, advance: Callable[[int], None]):
        self.scheduler, self.course, self.advance = scheduler, course, advance
        self.threads = scheduler.threads * scheduler.workers
        self.token = uuid.uuid4().hex  # a scheduler answers a reused key with its old value
        self.recipe: Any = shipping.packed(course.recipe)
        self.unsent = deque(self._runs())
        self.tops = deque(_tree(course, list(self.unsent), scheduler.workers))
        self.futures: set[Any] = set()
        self.running: list[_Node] = []
        self.queued: deque[_Node] = deque()
        """Runs that have been sent, and presumably wait for a thread."""
        self.held: set[_Node] = set()
        """Whose results take room on the workers, or soon will."""
        self.paces: deque[float] = deque(maxlen=4 * self.threads)
        """Recent runs' seconds for each tile."""
        self.longest = max(node.span.stop - node.span.start for node in self.unsent)
        self.sent = 0
        self.vigil = waiting.Vigil(scheduler.client)

    def _runs(self) -> list[_Node]:
        course, keeper = self.course, self.course.keeper
        longest = course.longest(_RUN_BYTES, _INPUT_BYTES)
        if self.recipe is None and longest > 1:
            longest = min(longest, shipping.listable(course))
        sizes = list(lengths(len(course.tiles) - course.first, self.threads, longest))
        if keeper and course.terms and keeper.follows(course.tiles) and not course.first:
            before = keeper.lengths = keeper.lengths or sizes
            sizes = [min(longest, n - at) for n in before for at in range(0, n, longest)]
        nodes = [
            _Node(span, course.placement.nbytes(*span))
            for span in course.spans(course.first, iter(sizes))
        ]
        for node in nodes if keeper else ():
            holder = keeper and keeper.holder(course.tiles, *node.span)
            node.holder = holder if holder in self.scheduler.addresses else None
        return nodes

    def sums(self) -> Generator[tuple[Share, int], None, None]:
        began = time.monotonic()
        self._send_shelves()
        self._send_recipe()
        while self.tops:
            self._send_runs()
            # Looking less often in a long pass costs it a hundredth, and lets sums go together.
            time.sleep(min(max((time.monotonic() - began) / 100, 0.001), 0.1))
            ended, failed = self._look()
            parents = dict.fromkeys(node.parent for node in ended if node.parent)
            self._send([p for p in parents if all(c.result for c in p.children)], urgent=True)
            self._send(self._overdue(), urgent=True)
            while self.tops and self.tops[0].result:
                node = self.tops.popleft()
                yield self._fetch(node), node.span.stop - node.span.start
            if failed is not None:
                failed.result()  # which raises its error
            self.vigil.keep(bool(ended))

    def _send_shelves(self) -> None:
        keeper, terms = self.course.keeper, self.course.terms
        if keeper and terms and (new := self.scheduler.addresses - keeper.shelves.keys()):
            keys = {shelf_key(terms, address): address for address in new}
            tasks = {key: Task(key, Shelf) for key in keys}
            keeper.shelves.update(zip(keys.values(), self.scheduler.submit(tasks, keys, True)))

    def _send_recipe(self) -> None:
        """Once, for workers to fetch from each other, unless it is light enough for every task."""
        if self.recipe is None or len(self.recipe) * len(self.unsent) <= _LIGHT:
            return
        # One worker may still be busy with a tile that the last pass gave up on.
        count = min(self.scheduler.workers, 2)
        keys = [(f"{self.course.label}_factors-{self.token}", i) for i in range(count)]
        copies = self.scheduler.submit({key: DataNode(key, self.recipe) for key in keys}, {}, True)
        self.futures.update(copies)
        while not (done := [future for future in copies if future.done()]):
            time.sleep(0.001)
            self.vigil.keep(False)
        self.recipe = TaskRef(done[0].key)

    def _send_runs(self) -> None:
        """Enough that no worker waits, but no more than their sums have room for."""
        course = self.course
        # Upstream tasks that runs share are repeated for each graph, so those graphs are large.
        wave = max(2 * self.threads, _LEAST_WAVE) if course.self_contained else MOST_TILES
        if not self.unsent or len(self.queued) > max(self.threads * 3 // 2, wave // 8):
            return
        room = course.load.room * self.scheduler.workers - sum(node.nbytes for node in self.held)
        nodes: list[_Node] = []
        while self.unsent and len(nodes) < wave:
            room -= self.unsent[0].nbytes
            spare = len(self.held) + len(nodes) >= 2 * self.threads and (self.running or nodes)
            if room < 0 and spare:
                break
            nodes.append(self.unsent.popleft())
        self._send(nodes, urgent=False)

    def _send(self, nodes: Iterable[_Node], urgent: bool) -> None:
        tasks: dict[Any, tuple[_Node, Task]] = {}
        carried = 0
        for node in nodes:
            task, nbytes = self._task(node)
            if tasks and carried + nbytes > shipping.GRAPH_BYTES:
                self._submit(tasks, urgent)
                tasks, carried = {}, 0
            tasks[task.key], carried = (node, task), carried + nbytes
        if tasks:
            self._submit(tasks, urgent)

    def _submit(self, tasks: dict[Any, tuple[_Node, Task]], urgent: bool) -> None:
        holders = {key: node.holder for key, (node, _) in tasks.items() if node.holder}
        graph = {key: task for key, (_, task) in tasks.items()}
        futures = self.scheduler.submit(graph, holders, urgent)
        self.futures.update(futures)
        for (node, _), future in zip(tasks.values(), futures):
            if not node.copies:
                self.running.append(node)
                self.held.add(node)
            node.copies.append(future)
            node.began = time.monotonic() if node.children else None
            if not node.children:
                (self.queued.appendleft if urgent else self.queued.append)(node)
        self._start_queued()

    def _task(self, node: _Node) -> tuple[Task, int]:
        """And the bytes that it adds to a graph."""
        from distributed.protocol.pickle import dumps

        course, self.sent = self.course, self.sent + 1
        if node.children:
            key = self.scheduler.key(f"{course.label}_sum-{self.token}", self.sent)
            return Task(key, merge, List(*(TaskRef(c.result.key) for c in node.children))), 0
        # Dask learns durations by name, and would steal a quick run as if it were a slow read.
        name = f"{course.label}_kept" if node.holder else course.label
        key = self.scheduler.key(f"{name}-{self.token}", self.sent)
        run = course.run(node.span, listed=self.recipe is None)
        nbytes = run.tiles.bounds.nbytes
        if self.recipe is None:  # pickled here, the steps cost the scheduler nothing
            run = replace(run, steps=dumps(run.steps))
            nbytes += len(run.steps)
            if not course.self_contained:
                cargo = arrays_in([course.source.cargo(box) for box in run.tiles])
                nbytes = max(nbytes, sum(a.nbytes for a in {id(a): a for a in cargo}.values()))
        inputs = List(*map(TaskRef, run.needs))
        # A data producer waits on the scheduler for any free thread, wherever its inputs are.
        task = Task(
            key, perform_remotely, run, inputs, self.recipe, _data_producer=course.self_contained
        )
        return task, nbytes

    def _look(self) -> tuple[list[_Node], Any]:
        """The nodes that have ended since the last look, and a future that has failed."""
        ended, failed, now = [], None, time.monotonic()
        for node in self.running:
            for future in node.copies:
                if (status := future.status) == "finished":
                    node.result = future
                elif status in ("error", "cancelled"):
                    failed = failed or future
            if node.result:
                ended.append(node)
        if ended:
            self.running = [node for node in self.running if not node.result]
            self.queued = deque(node for node in self.queued if not node.result)
        for node in ended:
            for child in node.children:
                self._release(child)
            if not node.children:
                self.advance(entries := self.course.tiles.part(*node.span).entries)
                self.course.reads.append(0 if node.holder else entries)
                if node.began is not None and node.holder is None and len(node.copies) == 1:
                    self.paces.append((now - node.began) / (node.span.stop - node.span.start))
        if ended:
            self._start_queued()
        return ended, failed

    def _start_queued(self) -> None:
        busy = sum(node.began is not None and not node.children for node in self.running)
        for _ in range(min(self.threads - busy, len(self.queued))):
            self.queued.popleft().began = time.monotonic()

    def _overdue(self) -> list[_Node]:
        """Few at a time, since all are late if the storage is. Kept tiles stay where they are."""
        if not (self.paces and self.course.self_contained and self.scheduler.workers > 1):
            return []
        if self.queued and self.scheduler.workers < _MANY:
            return []
        spare = self.scheduler.workers >= _MANY and not self.queued
        now, pace = time.monotonic(), (_SOON if spare else _LATE) * statistics.median(self.paces)

        def late(node: _Node) -> bool:
            # A sum may have to wait for its worker to end a run.
            tiles = self.longest if node.children else node.span.stop - node.span.start
            allowed = (pace * tiles + _GRACE + node.nbytes / 1e8) * len(node.copies)
            return node.began is not None and now > node.began + allowed

        nodes = [n for n in self.running if not n.holder and len(n.copies) < _MOST_COPIES]
        again = sum(len(node.copies) > 1 and not late(node) for node in self.running)
        return [*filter(late, nodes)][: max(max(self.threads // 4, 2) - again, 0)]

    def _fetch(self, node: _Node) -> Share:
        share = waiting.result(node.result)
        self._release(node)
        return share

    def _release(self, node: _Node) -> None:
        """A copy that still runs is left to it. Withdrawn, its slow worker would take more."""
        self.held.discard(node)
        for future in node.copies:
            if future is node.result or future.done():
                self.futures.discard(future)
                future.release()
