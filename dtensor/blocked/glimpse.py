"""What a survey keeps of the values, so that its pass is also the first of the fit."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked.derived import steps_between
from dtensor.blocked.questions import Output
from dtensor.blocked.sources import Source
from dtensor.blocked.totals import Part, Placed, Tile
from dtensor.kernels import cells
from dtensor.kernels.products import Array, Box, contract, whole_box

_MIXTURES = 4  # of each run of slices; a tile then adds to a few of them, and not to all
_PER_PARAMETER = 500  # entries in a sample; its model is then near the data's, with most missing


class Glimpse(NamedTuple):
    """Two short tensors that differ from the data only along `mode`."""

    mode: int
    mixtures: Array
    """Random sums of slices. They miss no event, but need gaps that stay in place."""
    rows: Array
    sample: Array
    """The slices at `rows`, with NaN in their gaps. There may be none."""
    squares: Array | None
    counts: Array
    """Each slice's squared norm, if that is known, and the number of its observed entries."""
    means: Array | None = None
    """Of the fibres along the mode of the gaps' pattern."""

    def through(self, source: Source, base: Source) -> "Glimpse":
        """Of `source`, which centres or scales the `base` that this was taken from."""

        def mapped(values: Array, rows: Any = None) -> Array:
            box = whole_box(values.shape)
            box = box if rows is None else _along(box, self.mode, rows)
            for step in steps_between(base, source, box):
                values = step(values)
            return np.asarray(values)

        # Offsets would add one direction to the mixtures' span, so only the scaling counts.
        mixtures = mapped(self.mixtures) - mapped(0 * self.mixtures)
        means = None if self.means is None else mapped(self.means)
        sample = mapped(self.sample, self.rows) if self.sample.size else self.sample
        return self._replace(mixtures=mixtures, sample=sample, squares=None, means=means)


class Plan:
    """For a model of about `rank`, and arrays of at most `nbytes`."""

    def __init__(self, shape: Sequence[int], rank: int, nbytes: float) -> None:
        self.shape, self.mode = shape, int(np.argmax(shape))
        length, rng = shape[self.mode], np.random.default_rng(0)
        entries = np.prod(shape, dtype=float) / length
        most = int(min(nbytes / 8 / entries, length / 2))
        self.runs = min(-(-(3 * rank + 2) // _MIXTURES), most // _MIXTURES)
        self.is_useful = self.runs * _MIXTURES > rank
        self.signs = rng.standard_normal((length, _MIXTURES))
        wanted = max(2 * rank + 4, _PER_PARAMETER * rank * (sum(shape) - length) / entries)
        count = int(min(wanted, most, length / 3))
        count *= count >= rank + 4
        # One slice at random from each stretch, since even steps could follow a cycle.
        edges = np.arange(count + 1) * length // max(count, 1)
        self.rows = rng.integers(edges[:-1], edges[1:])

    def part(self, weighted: bool) -> Part:
        def output(length: int, rows: Any) -> Placed:
            return Placed.along(_along(self.shape, self.mode, length), self.mode, rows)

        outputs = output(self.runs * _MIXTURES, self._mixed), output(len(self.rows), self._sampled)
        squares = Output.keeping(self.shape, (self.mode,))
        return Part(partial(_take, self.mode, weighted), (*outputs, squares), self._cut)

    def result(
        self, mixtures: Array, sample: Array, squares: Array, counts: list[Array]
    ) -> Glimpse:
        per_slice = squares.ravel(), counts[self.mode].ravel()
        return Glimpse(self.mode, mixtures, self.rows, sample, *per_slice)

    def _runs(self, rows: slice) -> Array:
        return np.arange(rows.start, rows.stop) * self.runs // self.shape[self.mode]

    def _mixed(self, rows: slice) -> slice:
        runs = self._runs(rows)
        return slice(int(runs[0]) * _MIXTURES, int(runs[-1] + 1) * _MIXTURES)

    def _sampled(self, rows: slice) -> slice:
        return slice(*self.rows.searchsorted([rows.start, rows.stop]).tolist())

    def _cut(self, box: Box) -> tuple[Array, Array]:
        rows = box[self.mode]
        runs = self._runs(rows)
        chosen = runs[:, None] == np.arange(runs[0], runs[-1] + 1)
        matrix = (chosen[:, :, None] * self.signs[rows, None, :]).reshape(len(runs), -1)
        return matrix, self.rows[self._sampled(rows)] - rows.start


def _along(items: Sequence[Any], mode: int, item: Any) -> tuple[Any, ...]:
    return (*items[:mode], item, *items[mode + 1 :])


def _take(mode: int, weighted: bool, tile: Tile, matrix: Array, rows: Array) -> list[Array]:
    values = tile.weighted(tile.values) if weighted else tile.values
    sample = np.where(tile.seen.take(rows, mode), tile.values.take(rows, mode), np.nan)
    squares = cells.total(cells.Squares(tile.values), tile.block, (mode,))
    return [contract(values, matrix, mode), sample, squares]
