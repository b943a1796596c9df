"""Which block of each output a tile adds to, for all the tiles of a pass at once."""

import math

import numpy as np

from dtensor.blocked.questions import Output, Question
from dtensor.blocked.tasks import Place
from dtensor.blocked.tiling import Tiles
from dtensor.kernels.products import Array, Box


def places_of(question: Question, outputs: list[Output], box: Box) -> list[Place]:
    """Where in each output a tile's share goes."""
    return [
        (number, tuple((rows.start, rows.stop) for rows in question.place(output, box)))
        for number, output in enumerate(outputs)
    ]


class Placement:
    def __init__(
        self, question: Question, outputs: list[Output], tiles: Tiles, itemsize: int
    ) -> None:
        self._entries = np.empty((len(tiles), len(outputs)), np.int64)
        self._previous = np.full_like(self._entries, -1)
        """The last earlier tile that adds to the same block."""
        for number, output in enumerate(outputs):
            corners, self._entries[:, number] = _blocks(question, output, tiles)
            order = np.argsort(corners, kind="stable")
            again = np.diff(corners[order]) == 0
            self._previous[order[1:][again], number] = order[:-1][again]
        self.summed = [bool(each.max() >= 0) for each in self._previous.T]
        """For each output, whether several tiles add to one block."""
        self._itemsize = itemsize

    def nbytes(self, start: int, stop: int, summed_only: bool = False) -> int:
        """Of the sum of these tiles' shares. Blocks that have been added to are float64."""
        first = self._previous[start:stop] < start
        entries = (self._entries[start:stop] * first).sum(axis=0)
        sizes = np.where(first.all(axis=0), self._itemsize, 8)
        return int(entries @ (sizes * self.summed if summed_only else sizes))


def _blocks(question: Question, output: Output, tiles: Tiles) -> tuple[Array, Array]:
    """For each tile's block of an output: the flat index of its corner, and its entries."""
    if type(question).place is Question.place:
        axes = [axis for axis, mode in enumerate(output.modes) if mode is not None]
        bounds = tiles.bounds[:, [mode for mode in output.modes if mode is not None]]
    else:
        axes = list(range(len(output.shape)))
        listed = [[(r.start, r.stop) for r in question.place(output, box)] for box in tiles]
        bounds = np.array(listed, np.int64).reshape(len(tiles), len(axes), 2)
    strides = np.array([math.prod(output.shape[axis + 1 :]) for axis in axes], np.int64)
    across = math.prod(n for axis, n in enumerate(output.shape) if axis not in axes)
    return bounds[..., 0] @ strides, across * (bounds[..., 1] - bounds[..., 0]).prod(axis=1)
