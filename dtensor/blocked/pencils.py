"""A sample of stored data that is too large to fetch: whole pencils, which workers condense.

A pencil is a row of chunks along one mode, so it holds whole fibres.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import sampling
from dtensor.blocked.questions import Output, Question
from dtensor.blocked.sources import Source
from dtensor.kernels.dense import Modes
from dtensor.kernels.products import Array, Box

_FEW, _MANY = 8, 24  # pencils: real data differs from place to place, but each is a task
_MOST = 128


class Draw(NamedTuple):
    """Pencils that serve one or more modes."""

    modes: Modes
    edges: list[Array]
    """Of the grid that they are drawn from."""
    window: Modes
    """The shape of what a task keeps of one, if it cannot hold it all."""
    number: int
    reads: float
    """The share of the data that they hold, at most."""

    def fibres(self, mode: int) -> int:
        return self.number * math.prod(self.window) // self.window[mode]

    def boxes(self, rng: np.random.Generator) -> tuple[list[Box], int]:
        """The windows, and the entries of their pencils."""
        grid = [len(edges) - 1 for edges in self.edges]
        cells = np.unravel_index(sampling.spread(math.prod(grid), self.number, rng), grid)
        lows, highs = (np.array([e[c + i] for e, c in zip(self.edges, cells)]).T for i in (0, 1))
        sizes = np.minimum(highs - lows, self.window)
        starts = rng.integers(lows, highs - sizes, endpoint=True)
        boxes = [tuple(map(slice, a.tolist(), b.tolist())) for a, b in zip(starts, starts + sizes)]
        return boxes, int((highs - lows).prod(axis=1).sum())


def draws(source: Source, modes: Modes, fibres: int, most: float, entries: int) -> list[Draw]:
    """For so many `fibres` along each of `modes`, within `most` reads as far as chunks allow.

    A task can hold so many `entries`. Modes that each chunk spans need no pencils of their own.
    """
    spanned = tuple(mode for mode in modes if len(source.edges[mode]) == 2)
    groups: list[Modes] = [(mode,) for mode in modes if mode not in spanned] or [()]
    groups[0] += spanned
    if math.prod(source.shape[mode] for mode in groups[0]) > entries:
        groups = [(mode,) for mode in modes]
    return [_draw(source, group, fibres, most / len(groups), entries) for group in groups]


def _draw(source: Source, modes: Modes, fibres: int, most: float, entries: int) -> Draw:
    wanted = fibres * max(source.shape[mode] for mode in modes)
    least = min(wanted / _MANY, most * source.size / _MANY, entries / 2)
    edges = sampling.grid(source, modes[0], least / source.size)
    edges[modes[0]] = edges[modes[0]][[0, -1]]
    window = [int(np.diff(e).max()) for e in edges]
    each, others = math.prod(window) / source.size, set(range(len(window))) - set(modes)
    while math.prod(window) > entries:
        mode = max(sorted(others), key=window.__getitem__)
        if window[mode] == 1 or not source.crops:
            return Draw(modes, edges, tuple(window), 1, math.inf)
        window[mode] = max(window[mode] * entries // math.prod(window), window[mode] // 2)
    needed = min(math.ceil(wanted / math.prod(window)), int(most / each), _MOST)
    number = max(needed, min(_FEW, int(min(most, sampling.USUAL_SHARE) / each)), 1)
    return Draw(modes, edges, tuple(window), number, number * each)


class Spectra(Question):
    """For each mode and pencil, a few columns with nearly the Gram matrix of its fibres.

    The last output is the pencils' squared norm.
    """

    kernel = "spectra"

    def __init__(self, modes: Modes, width: int, pencils: Sequence[Box]) -> None:
        self.whole, self.width = modes, width
        self.corners = np.array([[rows.start for rows in box] for box in pencils])
        self._numbers = {tuple(corner): n for n, corner in enumerate(self.corners.tolist())}

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        return self.whole, self.width

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        columns = self.width * len(self.corners)
        return [*(Output((shape[m], columns), (m, None)) for m in self.whole), Output((), ())]

    def place(self, output: Output, box: Box) -> Box:
        start = self.width * self._numbers[tuple(rows.start for rows in box)]
        return (slice(0, output.shape[0]), slice(start, start + self.width)) if output.shape else ()
