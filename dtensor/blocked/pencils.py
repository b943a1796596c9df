"""A sample of stored data that is too large to fetch: whole pencils, which workers condense.

A pencil is a row of chunks along one mode, so it holds whole fibres.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import sampling, tiling
from dtensor.blocked.budget import Budget
from dtensor.blocked.questions import Fibres, Output, Question
from dtensor.blocked.sources import Source
from dtensor.kernels.dense import DenseBlock, Modes
from dtensor.kernels.products import Array, Box, fold, unfold, volume

_FEW, _MANY = 8, 24  # pencils: real data differs from place to place, but each is a task
_TASKS, _LEAST_BYTES = 256, 2**23  # of the parts of long pencils


class Draw(NamedTuple):
    """Pencils that serve one or more modes."""

    modes: Modes
    edges: list[Array]
    """Of the grid that they are drawn from."""
    count: int
    share: float
    """Of the data that they hold, at most."""
    fits: bool
    """Whether a task can hold one."""
    fetched: int = 0
    """If not, how many of their fibres are fetched. If that would be too many, this is 0, and the
    pencils are read twice."""

    @property
    def reads(self) -> float:
        return self.share * (1 if self.fits or self.fetched else 2 + 1 / self.count)

    def fibres(self, source: Source, mode: int) -> float:
        return self.fetched or self.share * source.size / source.shape[mode]

    def boxes(self, rng: np.random.Generator) -> list[Box]:
        grid = [len(edges) - 1 for edges in self.edges]
        cells = zip(*np.unravel_index(sampling.spread(math.prod(grid), self.count, rng), grid))
        return [tuple(slice(*e[i : i + 2].tolist()) for e, i in zip(self.edges, c)) for c in cells]


def draws(source: Source, modes: Modes, fibres: int, most: float, entries: int) -> list[Draw]:
    """For so many `fibres` along each of `modes`, within `most` reads as far as chunks allow.

    A task can hold so many `entries`.
    """
    spanned = tuple(mode for mode in modes if len(source.edges[mode]) == 2)
    groups: list[Modes] = [(mode,) for mode in modes if mode not in spanned] or [()]
    groups[0] += spanned
    found = [_draw(source, group, fibres, most / len(groups), entries) for group in groups]
    if found[0].fits:
        return found
    return [_draw(source, (mode,), fibres, most / len(modes), entries) for mode in modes]


def _draw(source: Source, modes: Modes, fibres: int, most: float, entries: int) -> Draw:
    length = max(source.shape[mode] for mode in modes)
    share = min(fibres * length / source.size, most)
    edges = sampling.grid(source, modes[0], min(share / _MANY, entries / 2 / source.size))
    edges[modes[0]] = edges[modes[0]][[0, -1]]
    each = math.prod(int(np.diff(e).max()) for e in edges) / source.size
    fits, fetched = each * source.size <= entries * (1 + 1e-9), 0
    if not fits and (2 * fibres * length <= entries or 2 * max(share, each) + each > most):
        fetched = min(fibres, max(entries // 2 // length, 1))
    most = most if fits or fetched else (most - each) / 2
    varied = min(_FEW, int(min(most, sampling.USUAL_SHARE) / each)) * fits
    count = max(min(math.ceil(share / each), int(most / each)), varied, 1)
    fetched = min(fetched, int(count * each * source.size / length))
    return Draw(modes, edges, count, count * each, fits, fetched)


def picked(mode: int, pencils: Sequence[Box], count: int, rng: np.random.Generator) -> Fibres:
    """About `count` of their fibres."""
    index = {}
    for box in pencils:
        sizes = [rows.stop - rows.start for m, rows in enumerate(box) if m != mode]
        chosen = sampling.spread(math.prod(sizes), -(-count // len(pencils)), rng)
        index[_corner(mode, box)] = np.unravel_index(chosen, sizes)
    return Fibres(mode, dict(index))


def _corner(mode: int, box: Box) -> Modes:
    return tuple(rows.start for m, rows in enumerate(box) if m != mode)


class _Numbered(Question):
    """Its outputs have columns for each pencil in turn."""

    def __init__(self, mode: int, pencils: Sequence[Box], counts: Sequence[int]) -> None:
        self.mode, self.corners = mode, [_corner(mode, box) for box in pencils]
        ends = np.cumsum(counts).tolist()
        self._columns = dict(zip(self.corners, map(slice, [0, *ends], ends)))
        self.count = ends[-1]

    def columns(self, box: Box) -> slice:
        return self._columns[_corner(self.mode, box)]


class Spectra(_Numbered):
    """For each mode, a few columns with nearly the Gram matrix of a pencil's fibres.

    The last output is the pencils' squared norm.
    """

    kernel = "spectra"

    def __init__(self, modes: Modes, width: int, pencils: Sequence[Box]) -> None:
        super().__init__(modes[0], pencils, [width] * len(pencils))
        self.whole, self.width = modes, width

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        return self.whole, self.width

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        return [*(Output((shape[m], self.count), (m, None)) for m in self.whole), Output((), ())]

    def place(self, output: Output, box: Box) -> Box:
        return (slice(0, output.shape[0]), self.columns(box)) if output.shape else ()


class Coordinates(_Numbered):
    """BᵀF, for the pencils' fibres F and a basis B. The last output is their squared norm."""

    def __init__(self, mode: int, basis: Array, pencils: Sequence[Box]) -> None:
        lengths = [volume(box) // len(basis) for box in pencils]
        super().__init__(mode, pencils, lengths)
        self.kernel, self.basis = coordinates, basis

    def arguments(self, box: Any) -> tuple[Any, ...]:
        return self.mode, self.basis[box[self.mode]]

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        return [Output((self.basis.shape[1], self.count), (None, None)), Output((), ())]

    def place(self, output: Output, box: Box) -> Box:
        return (slice(0, output.shape[0]), self.columns(box)) if output.shape else ()


class Image(_Numbered):
    """FWᵀ, for `rows` W that are laid out as `Coordinates` are."""

    def __init__(self, mode: int, rows: Array, pencils: Sequence[Box]) -> None:
        lengths = [volume(box) // box[mode].stop for box in pencils]
        super().__init__(mode, pencils, lengths)
        self.kernel, self.rows = image, rows

    def arguments(self, box: Any) -> tuple[Any, ...]:
        return self.mode, self.rows[:, self.columns(box)]

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        return [Output((shape[self.mode], len(self.rows)), (self.mode, None))]


def coordinates(block: DenseBlock, mode: int, basis: Array) -> list[Array]:
    factors = [basis if m == mode else None for m in range(block.values.ndim)]
    (view,) = block.project(factors, [()], [None])
    return [unfold(view, mode), np.array(block.measured())]


def image(block: DenseBlock, mode: int, rows: Array) -> list[Array]:
    shape = block.values.shape
    return block.project([None] * len(shape), [(mode,)], [fold(rows, shape, mode)])


def parts(source: Source, mode: int, pencils: Sequence[Box], budget: Budget) -> list[Box]:
    """The pencils, cut along their mode so that many workers can share them."""
    nbytes = max(map(volume, pencils)) * source.dtype.itemsize
    count = math.ceil(
        max(nbytes / budget.tile(2), min(_TASKS / len(pencils), nbytes / _LEAST_BYTES))
    )
    cuts = [count if m == mode else 1 for m in range(len(source.shape))]
    along = [box[mode] for box in tiling.tiles(source, cuts)]
    return [(*box[:mode], rows, *box[mode + 1 :]) for box in pencils for rows in along]
