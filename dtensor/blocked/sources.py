"""Where blocks come from: an array in memory, a store, or a Dask graph."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from operator import getitem
from typing import Any

import dask
import numpy as np
from dask.blockwise import Blockwise
from dask.core import flatten
from dask.task_spec import DataNode, List, Task

from dtensor.blocked.joining import cropped, join
from dtensor.blocked.upstream import Upstream, annotations_of, computes
from dtensor.io import Stored, as_array, as_dask
from dtensor.kernels.products import Array, Box, storage_axes, volume
from dtensor.kernels.sparse import Entries

_OWN_TASKS = 16  # that one chunk may need, if it shares none with others
_LISTABLE = 10**6  # chunks
_SPARSE_RUNS = 240  # divides evenly among most numbers of threads


class Source:
    """An array with a grid of storage chunks, and a way to read any box of whole chunks."""

    local = False
    """Whether it is in this process's memory."""
    resident = False
    """Whether any box of it is a free view."""
    sparse = False
    absent_missing = False
    scattered = False
    """Whether its chunks are separate objects, so that no order of reading them is better."""
    distant = False
    """Whether a read spends most of its time waiting."""
    crops = False
    """Whether a box may cut through chunks, of which a read then holds few at a time."""
    worthwhile = 2**26
    """The bytes past which a larger tile saves nothing."""
    steps = ""
    """The functions that values pass through as they are read."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.shape: tuple[int, ...] = tuple(array.shape)
        self.dtype: np.dtype = np.dtype(array.dtype)
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize
        self.extents: dict[tuple[int, int], int] = {}
        """Of the largest part, if a mode is cut into so many. Plans ask that again and again."""

    @property
    def axes(self) -> Sequence[int]:
        """The modes, from slowest to fastest varying in storage."""
        return range(len(self.shape))

    @cached_property
    def edges(self) -> list[Array]:
        """For each mode, where its chunks begin and end."""
        return [np.append(np.arange(0, n, c), n) for n, c in zip(self.shape, self._chunk())]

    @property
    def upstream(self) -> Upstream | None:
        """The tasks that reads may refer to."""
        return None

    def read(self, box: Box) -> Any:
        """A task argument that evaluates to the values in `box`."""
        raise NotImplementedError

    def stages(self, box: Box) -> tuple[Any, list[Callable[[Any], Any]]]:
        """`read`, as the read of the input itself and the functions that follow it."""
        return self.read(box), []

    def cargo(self, box: Box) -> Any:
        """The arrays, perhaps nested, that a read of `box` takes to its worker."""
        return ()

    def given(self) -> Any:
        """The arguments of `steps`."""
        return ()

    def tasks(self, box: Box) -> int:
        """How many tasks a read of `box` nests."""
        return 1

    @property
    def entangled(self) -> bool:
        """Whether chunks share much upstream work, which each graph of a pass would repeat."""
        return False

    @property
    def worth_keeping(self) -> bool:
        """Whether a copy of its values would save anything."""
        return not (self.local or self.sparse)

    @cached_property
    def chunk_shape(self) -> tuple[int, ...]:
        """The largest extent of a chunk in each mode."""
        return tuple(int(np.diff(edges).max()) for edges in self.edges)

    def _spans(self, box: Box) -> list[tuple[int, int]]:
        """For each mode, the range of the chunks that a box touches."""
        return [
            (int(e.searchsorted(r.start, "right")) - 1, int(e.searchsorted(r.stop)))
            for e, r in zip(self.edges, box)
        ]

    def _chunk(self) -> Sequence[int]:
        """Contiguous storage has no chunks, but is read best in runs of some length."""
        chunk, run = [1] * len(self.shape), 2**13 if self.resident else 2**16
        run //= self.dtype.itemsize
        for mode in reversed(self.axes):
            chunk[mode] = min(self.shape[mode], max(run, 1))
            run = -(-run // self.shape[mode])
        return chunk


def origin(source: Source) -> Source:
    """The source that is read, before any function of its values."""
    return origin(base) if (base := getattr(source, "base", None)) else source


class InMemory(Source):
    local = resident = True
    worthwhile = 2**28

    @property
    def axes(self) -> Sequence[int]:
        return storage_axes(self.array.strides)

    def read(self, box: Box) -> Any:
        return self.array[box]


class SparseInMemory(Source):
    """Its chunks are runs of the first mode's slices, with about equally many nonzeros."""

    local = sparse = True

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        entries = Entries.of(array)
        if np.any(entries.coords[0][1:] < entries.coords[0][:-1]):
            order = np.argsort(entries.coords[0], kind="stable")
            entries = entries._replace(
                coords=[index[order] for index in entries.coords], data=entries.data[order]
            )
        self.entries = entries._replace(data=np.ascontiguousarray(entries.data, np.float64))
        self.absent_missing = entries.absent_missing
        self.nbytes = len(entries.data) * 8 * (1 + len(self.shape))
        self._tiles: dict[tuple[int, int], Entries] = {}

    @cached_property
    def edges(self) -> list[Array]:
        first = self.entries.coords[0]
        marks: Any = (
            first[np.arange(_SPARSE_RUNS) * len(first) // _SPARSE_RUNS] if len(first) else []
        )
        cuts = np.unique(np.array([0, *marks[1:], self.shape[0]], np.int64))
        return [cuts, *(np.array([0, n]) for n in self.shape[1:])]

    def span(self, rows: slice) -> slice:
        """The stored entries in some of the first mode's slices."""
        first = self.entries.coords[0]
        low, high = np.array([rows.start, rows.stop - 1], first.dtype)
        return slice(first.searchsorted(low), first.searchsorted(high, "right"))

    def read(self, box: Box) -> Any:
        rows = box[0]
        if (rows.start, rows.stop) not in self._tiles:
            if any(rows.start < stop and start < rows.stop for start, stop in self._tiles):
                self._tiles.clear()  # one tiling at a time, since each copies the first indices
            span = self.span(rows)
            coords = [index[span] for index in self.entries.coords]
            coords[0] = coords[0] - rows.start if rows.start else coords[0]
            shape = (rows.stop - rows.start, *self.shape[1:])
            tile = Entries(coords, self.entries.data[span], shape, self.absent_missing)
            self._tiles[rows.start, rows.stop] = tile
        return self._tiles[rows.start, rows.stop]


class InStore(Source):
    crops = True

    def __init__(self, array: Any, most: float) -> None:
        """A shard of more than `most` bytes is read by its inner chunks."""
        super().__init__(array)
        self._unit, self.distant = array.chunks, array.distant
        self.scattered = array.scattered
        if array.inner and math.prod(array.chunks) * self.dtype.itemsize > most:
            self._unit = array.inner

    @property
    def axes(self) -> Sequence[int]:
        return self.array.axes

    def read(self, box: Box) -> Any:
        spans = self._spans(box)
        hull = math.prod(int(e[high] - e[low]) for e, (low, high) in zip(self.edges, spans))
        if hull == volume(box) or not self.array.chunks:
            return Task(None, getitem, self.array, box)
        # A store would fetch all chunks at once, and hold them whole.
        mode = max(range(len(box)), key=lambda m: spans[m][1] - spans[m][0])
        inner = self.edges[mode][slice(*spans[mode])][1:].tolist()
        step = math.ceil(len(inner) * volume(box) / hull) or 1
        marks = [box[mode].start, *inner[step - 1 :: step], box[mode].stop]
        parts = [
            (*box[:mode], slice(*pair), *box[mode + 1 :]) for pair in itertools.pairwise(marks)
        ]
        edges = [
            np.array(marks if m == mode else (r.start, r.stop)) - r.start for m, r in enumerate(box)
        ]
        return Task(None, join, List(*(Task(None, getitem, self.array, p) for p in parts)), edges)

    def _chunk(self) -> Sequence[int]:
        return self._unit or super()._chunk()


class InGraph(Source):
    worthwhile = 2**23  # joining chunks costs a copy

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self.sparse = hasattr(array._meta, "asformat")
        self.absent_missing = self.sparse and bool(np.isnan(array._meta.fill_value))

    @cached_property
    def upstream(self) -> Upstream:
        return Upstream(self.array)

    @property
    def _chunks(self) -> Sequence[Sequence[int]]:
        """Only an expression's can change as it is optimised, which lists all its tasks."""
        return (self.upstream.array if hasattr(self.array, "optimize") else self.array).chunks

    @cached_property
    def edges(self) -> list[Array]:
        return [np.unique(np.cumsum((0, *sizes))) for sizes in self._chunks]

    @cached_property
    def _numbers(self) -> list[Array]:
        """Dask's index of each chunk that is not empty."""
        return [np.flatnonzero(sizes) for sizes in self._chunks]

    @cached_property
    def _name(self) -> Hashable:
        return next(flatten(self.upstream.array.__dask_keys__()))[0]

    @cached_property
    def entangled(self) -> bool:
        if math.prod(map(len, self._chunks)) > _LISTABLE:  # `plan` must not wait for its tasks
            layers = getattr(self.array.__dask_graph__(), "layers", {}).values()
            return any(len(layer) > 1 and not isinstance(layer, Blockwise) for layer in layers)
        first = self._keys(tuple(slice(0, 1) for _ in self.shape))
        return len(self.upstream.needed(first)) > _OWN_TASKS

    @cached_property
    def worth_keeping(self) -> bool:  # type: ignore[override]
        """Not if its chunks are in memory already, as after `persist`."""
        layers = getattr(self.array.__dask_graph__(), "layers", {})
        if self.sparse or len(layers) != 1:
            return not self.sparse
        (only,) = layers.values()
        # Listing a Blockwise layer's tasks could take hours.
        return isinstance(only, Blockwise) or any(map(computes, only.values()))

    @cached_property
    def crops(self) -> bool:  # type: ignore[override]
        """Not if other tasks give the chunks, which a read would all hold from its start."""
        if math.prod(map(len, self._chunks)) > _LISTABLE:
            return not self.entangled
        first = self.upstream.node(*self._keys(tuple(slice(0, 1) for _ in self.shape)))
        return self.upstream.nests and isinstance(first, Task | DataNode) and not self.entangled

    @cached_property
    def _embeds(self) -> bool:
        return any(isinstance(n, DataNode | np.ndarray) for n in self.upstream.graph.values())

    def cargo(self, box: Box) -> Any:
        if not self._embeds or self.entangled:
            return ()
        nodes = self.upstream.needed(self._keys(box)).values()
        return [node.value if isinstance(node, DataNode) else node for node in nodes]

    def tasks(self, box: Box) -> int:
        return math.prod(high - low for low, high in self._spans(box))

    def _keys(self, box: Box) -> list[Any]:
        numbers = [n[low:high].tolist() for n, (low, high) in zip(self._numbers, self._spans(box))]
        return [(self._name, *index) for index in itertools.product(*numbers)]

    def read(self, box: Box) -> Any:
        spans, chunks = self._spans(box), [self.upstream.node(key) for key in self._keys(box)]
        whole = [e[low : high + 1] - r.start for e, (low, high), r in zip(self.edges, spans, box)]
        edges = [e.clip(0, rows.stop - rows.start) for e, rows in zip(whole, box)]
        if not all(map(np.array_equal, whole, edges)):
            cuts = [map(slice, e[:-1] - w[:-1], e[1:] - w[:-1]) for e, w in zip(edges, whole)]
            chunks = [Task(None, cropped, *pair) for pair in zip(chunks, itertools.product(*cuts))]
        return chunks[0] if len(chunks) == 1 else Task(None, join, List(*chunks), edges)


def as_source(x: Any, shard_bytes: float = math.inf) -> Source:
    """Wrap any accepted input, refusing what its metadata shows to be no real tensor."""
    array = as_array(x)
    if np.dtype(array.dtype).kind not in "biuf":
        raise TypeError(f"The tensor must hold real numbers, but its dtype is {array.dtype}.")
    if any(math.isnan(n) for n in array.shape):
        raise ValueError(
            "The dask array has unknown chunk sizes. Call x.compute_chunk_sizes() first."
        )
    if len(array.shape) < 2:
        raise ValueError(
            f"A tensor needs at least 2 modes, but the shape is {array.shape}. "
            "Reshape it so that each mode is an axis."
        )
    if 0 in array.shape:
        raise ValueError(
            f"Mode {array.shape.index(0)} has size 0 (the shape is {array.shape}), so there is "
            "nothing to decompose. Check the selection that made it."
        )
    if isinstance(array, np.ndarray):
        return InMemory(array)
    if isinstance(array, Stored):
        lazy = getattr(getattr(x, "variable", x), "_data", x)  # xarray's `data` might read
        if not (notes := annotations_of(lazy)):
            return InStore(array, shard_bytes)
        with dask.annotate(**notes):  # as where only some workers see the store
            return InGraph(as_dask(array, lazy.chunks))
    if dask.is_dask_collection(array):
        return InGraph(array)
    return SparseInMemory(array)
