"""The tasks that make a dask array's chunks, as a pass runs them."""

import traceback
from collections.abc import Iterable
from typing import Any

import dask
import numpy as np
from dask._task_spec import convert_legacy_task
from dask.core import istask
from dask.optimization import cull
from dask.task_spec import Alias, DataNode, Task, TaskRef

from dtensor.io.faults import retried

_PLACEMENT = {"workers", "resources", "executor"}
_SCHEDULING = {*_PLACEMENT, "allow_other_workers", "retries", "priority"}


def annotations_of(x: Any) -> dict[str, Any]:
    """Those that bear on scheduling, if `x` is a dask array, for the tasks that end its graph."""
    layer = getattr(getattr(x, "dask", None), "layers", {}).get(getattr(x, "name", None))
    notes = getattr(layer, "annotations", None) or {}
    return {name: notes[name] for name in notes.keys() & _SCHEDULING}


def computes(node: Any) -> bool:
    """Whether a graph's node is a task, rather than data or a future."""
    return hasattr(node, "func") or (type(node) is tuple and bool(node) and callable(node[0]))


class Upstream:
    """A dask array's graph, with its annotations."""

    def __init__(self, x: Any) -> None:
        layers = getattr(x.__dask_graph__(), "layers", {}).values()
        notes = [(layer, layer.annotations) for layer in layers if layer.annotations]
        self.annotations = {
            key: note
            for layer, note in notes
            if _PLACEMENT & note.keys() or any(map(callable, note.values()))
            for key in layer
        }
        """Of the tasks that must keep their own, and so can be neither fused nor nested."""
        self.overall: dict[str, Any] = {}
        """The annotations of all other tasks, merged as Dask does when it fuses."""
        for name in "retries", "priority":
            if given := [n[name] for _, n in notes if name in n and not callable(n[name])]:
                self.overall[name] = max(given)
        if len(layers) != 1 and not self.annotations:
            x = x.optimize() if hasattr(x, "optimize") else dask.optimize(x)[0]
        self.array, graph = x, dict(x.__dask_graph__())
        self.graph = {key: _patient(key, node, graph) for key, node in graph.items()}
        self._barriers = {k for k, node in graph.items() if getattr(node, "block_fusion", False)}
        self.nests = not (self.annotations or self._barriers)
        """Whether every chunk that has a task is computed in its tile's own."""

    def needed(self, keys: Iterable[Any]) -> dict[Any, Any]:
        """The tasks for those of `keys` that are its own, with all that they depend on."""
        return cull(self.graph, list({key for key in keys if key in self.graph}))[0]

    def node(self, key: Any) -> Any:
        """A chunk's own task or data, to be nested in the kernel's: then chunks cannot pile up.

        A task that the cluster must place itself stays apart. The outputs of a P2P rechunk are
        each pinned to a worker, so a task that held two of them would be rescheduled for ever.
        """
        node = self.graph.get(key)
        while isinstance(node, Alias) and node.target != node.key:
            node = self.graph.get(node.target)
        if isinstance(node, np.ndarray):
            return DataNode(None, node)
        if isinstance(node, Task | DataNode) and node.key not in self.annotations:
            return node if self._barriers.isdisjoint(node.dependencies) else TaskRef(key)
        return TaskRef(key)


def _patient(key: Any, node: Any, graph: dict[Any, Any]) -> Any:
    if type(node) is tuple and istask(node):
        node = convert_legacy_task(key, node, graph)
    if type(node) is not Task:
        return node
    return _Patient(key, node.func, *node.args, _data_producer=node.data_producer, **node.kwargs)


class _Patient(Task):
    """A task that outlasts a passing fault of storage or the network."""

    __slots__ = ()

    def __call__(self, values: Any = ()) -> Any:
        def attempt() -> tuple[Any, OSError | None]:
            try:
                return Task.__call__(self, values), None
            except OSError as error:
                *_, (frame, _) = traceback.walk_tb(error.__traceback__)
                if frame.f_code is not retried.__code__:
                    raise
                return None, error  # one of our own readers, which has had its attempts

        result, error = retried(attempt, "Cannot compute a chunk of the dask array")
        if error is not None:
            raise error
        return result
