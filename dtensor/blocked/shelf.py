"""The values that one process keeps of a source, so that later passes need not read them."""

import threading
from typing import Any, NamedTuple

import numpy as np

from dtensor.kernels import buffers
from dtensor.kernels.products import Array, Box, storage_axes, volume


class Terms(NamedTuple):
    """On which a pass may use the shelves."""

    name: str
    capacity: int
    """Bytes, in each process."""
    generation: int
    """Its tiles displace those of a lower one that they overlap. Samples have 0."""


class _Piece(NamedTuple):
    values: Array
    generation: int


class Shelf:
    """Disjoint boxes of dense values. Once full it stays as it is, since passes go in circles."""

    def __init__(self) -> None:
        self._pieces: list[_Piece] = []
        self._bounds = np.empty((0, 1, 2), np.int64)
        self._lock = threading.Lock()
        self.nbytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that spills it, or hands it on, has nothing to write: the source has it all."""
        return Shelf, ()

    def take(self, box: Box) -> Array | None:
        """The values in `box`, if all of them are here."""
        own = _bounds(box)
        with self._lock:
            numbers, common = self._overlaps(own)
            pieces, corners = (
                [self._pieces[n].values for n in numbers],
                self._bounds[numbers, :, :1],
            )
        if not pieces or np.diff(common).prod(axis=1).sum() < volume(box):
            return None
        parts = [values[_box(at)] for values, at in zip(pieces, common - corners)]
        if len(parts) == 1:
            return parts[0]
        dtype, axes = (
            np.result_type(*{part.dtype for part in parts}),
            storage_axes(parts[0].strides),
        )
        tile = buffers.empty(np.diff(own).ravel()[list(axes)].tolist(), dtype)
        tile = tile.transpose(np.argsort(axes))
        for part, at in zip(parts, common - own[:, :1]):
            tile[_box(at)] = part
        return tile

    def offer(self, box: Box, values: Any, terms: Terms) -> bool:
        """Keep a copy, if it is a plain array and there is room. Returns whether it was kept."""
        if isinstance(values, np.ma.MaskedArray) and not np.ma.is_masked(values):
            values = values.data
        if type(values) not in (np.ndarray, np.memmap):
            return False
        own = _bounds(box)
        with self._lock:
            numbers = self._overlaps(own)[0]
            if any(self._pieces[n].generation >= terms.generation for n in numbers):
                return False
            self._drop(numbers)
            if self.nbytes + values.nbytes > terms.capacity:
                return False
            # The read itself may be a mapping of a file, or a buffer that the next tile needs.
            copy = np.array(values, order="K")
            copy.flags.writeable = False
            self._bounds = np.concatenate([self._bounds, [own]]) if self._pieces else own[None]
            self._pieces.append(_Piece(copy, terms.generation))
            self.nbytes += copy.nbytes
        return True

    def trim(self, capacity: int) -> None:
        with self._lock:
            if self.nbytes > capacity:
                sizes = np.cumsum([piece.values.nbytes for piece in self._pieces])
                self._drop(np.flatnonzero(sizes > capacity))

    def _overlaps(self, own: Array) -> tuple[Array, Array]:
        """The pieces that meet these bounds, and the bounds of what they have in common."""
        low = np.maximum(self._bounds[..., 0], own[:, 0])
        high = np.minimum(self._bounds[..., 1], own[:, 1])
        numbers = np.flatnonzero((low < high).all(axis=1))
        return numbers, np.stack([low[numbers], high[numbers]], axis=-1)

    def _drop(self, numbers: Array) -> None:
        if len(numbers):
            self._bounds = np.delete(self._bounds, numbers, axis=0)
            for number in numbers[::-1]:
                self.nbytes -= self._pieces.pop(number).values.nbytes


def _bounds(box: Box) -> Array:
    return np.array([(rows.start, rows.stop) for rows in box], np.int64)


def _box(bounds: Array) -> Box:
    return tuple(slice(*pair) for pair in bounds.tolist())
