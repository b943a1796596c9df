"""A chunk's values rounded to a grid, and coded by their differences.

Near lossless, this beats any transform on data that is exactly constant in places: a still
background, or the zeros around a brain.
"""

import math
from dataclasses import dataclass

import numpy as np

from dtensor.compression import contexts
from dtensor.compression.scaling import Chunk, Errors, Span
from dtensor.compression.wire import Reader, Writer
from dtensor.kernels.products import Array

_FINEST = 1e-8  # of the radius, for levels and their differences to fit in 32 bits
_MOST_MODES = 3  # that are differenced
_SAMPLED, _SLABS = 2**16, 4


@dataclass(eq=False)
class Grid:
    span: Span
    step: float
    levels: Array
    """Steps above the least value."""
    modes: tuple[int, ...] = ()

    def values(self, dtype: np.dtype) -> Array:
        lowest = np.full(self.levels.shape, -1, np.float32)
        return self.span.restore(lowest, dtype, self.levels, self.step)

    def write(self, out: Writer) -> None:
        out.real(self.step)
        out.integers(*(mode in self.modes for mode in range(self.levels.ndim)))
        differences = self.levels
        for mode in self.modes:
            differences = np.diff(differences, axis=mode, prepend=np.int32(0))
        contexts.write(out, differences)

    @classmethod
    def read(cls, source: Reader, shape: tuple[int, ...], span: Span) -> "Grid":
        step, modes = source.real(), tuple(m for m in range(len(shape)) if source.integer(1))
        levels = contexts.read(source, shape)
        for mode in modes:
            np.cumsum(levels, axis=mode, out=levels)
        return cls(span, step, levels, modes)


def fit(chunk: Chunk, pointwise: bool, bound: float, rival: int) -> tuple[Grid, Errors] | None:
    """A grid that keeps the bound, if a sample says that it may take under `rival` bytes."""
    radius, whole = chunk.span.radius, chunk.dtype.kind != "f"
    step = 2 * chunk.span.allowance(bound, chunk.dtype)
    if not pointwise:
        step = min(math.sqrt(12) * bound / radius, 8.0)
    exact = 1 / radius if whole else 0.0
    if (step := max(step, exact)) < _FINEST:
        return None
    precision = np.float32 if step > 1e-3 else np.float64
    step -= 8 * float(np.finfo(precision).eps) * (step > exact)
    part = Chunk(_sample(chunk.values), None if chunk.gaps is None else _sample(chunk.gaps))
    part.span = chunk.span
    sample = part.scaled(precision)
    if not pointwise:  # entries that lie on the grid leave more error to the rest
        off = np.mean(np.square(_levels(sample, step) * step - sample - 1))
        step *= min(step / max(math.sqrt(12 * off), step / 3), 3) if step > exact else 1
    modes, size = _best_modes(Grid(chunk.span, step, _levels(sample, step)))
    if size * chunk.values.size / sample.size > 1.3 * rival:
        return None
    x = chunk.scaled(precision)
    for _ in range(4):
        grid = Grid(chunk.span, step, _levels(x, step), modes)
        errors = chunk.errors(grid.values(chunk.dtype))
        if (found := errors.worst if pointwise else errors.rmse) <= bound:
            return grid, errors
        step = max(0.995 * step * bound / found, exact, _FINEST)
    return None


def _levels(x: Array, step: float) -> Array:
    levels = x + 1
    levels /= step
    return np.rint(levels, out=levels).astype(np.int32)


def _sample(x: Array) -> Array:
    """A few slabs spread along the longest mode, and of those along the next, until it is small."""
    for mode in np.argsort(x.shape, kind="stable")[::-1]:
        size = x.shape[mode]
        depth = max(_SAMPLED * size // (x.size * _SLABS), 8)
        if depth * _SLABS < size:
            starts = (2 * np.arange(_SLABS) + 1) * (size - depth) // (2 * _SLABS)
            x = x.take((starts[:, None] + np.arange(depth)).ravel(), mode)
    return x


def _best_modes(grid: Grid) -> tuple[tuple[int, ...], int]:
    """The modes to difference, added one by one while that helps, and the bytes that they give."""
    differences = grid.levels
    while len(grid.modes) < _MOST_MODES:
        others = [m for m, n in enumerate(differences.shape) if n > 1 and m not in grid.modes]
        trials = {mode: np.diff(differences, axis=mode) for mode in others}
        costs = {mode: _roughness(trial) for mode, trial in trials.items()}
        if not costs or min(costs.values()) >= _roughness(differences) * 1.1:
            break
        mode = min(costs, key=costs.__getitem__)
        if grid.modes and _size(trials[mode]) >= _size(differences):
            break
        grid.modes, differences = (*grid.modes, mode), trials[mode]
    return grid.modes, math.ceil(_size(differences) * grid.levels.size)


def _roughness(x: Array) -> float:
    return float(np.log1p(np.abs(x), dtype=np.float32).mean())


def _size(x: Array) -> float:
    """Bytes to an entry."""
    contexts.write(out := Writer(), x)
    return len(out) / x.size
