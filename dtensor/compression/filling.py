"""Smooth values for gaps. They are never read back, so the cheapest to code are the best."""

import numpy as np

from dtensor.compression.contexts import as_three_modes
from dtensor.kernels.compiled import jit
from dtensor.kernels.products import Array

_SWEEPS = 3  # on the finest grid; each coarser one costs less and gets more


def fill(x: Array, gaps: Array) -> None:
    """Solve Laplace's equation in the gaps of contiguous `x`, roughly, from coarse to fine."""
    x, gaps = as_three_modes(x), as_three_modes(gaps)
    squares, pairs, edges = np.zeros((3, 3))
    _survey(x, gaps, squares, pairs, edges)
    roughness = squares / np.maximum(pairs, 1)
    # A mode that no gap ends along says nothing about the gaps, and would only blur them.
    roughness += 1e-6 * roughness.max() + 1e-30
    _fill(x, gaps, np.where(edges > 0, 1 / roughness, 0), _SWEEPS)


def _fill(x: Array, gaps: Array, stiffness: Array, sweeps: int) -> None:
    stiffness = np.where(np.array(x.shape) > 1, stiffness, 0)
    if not stiffness.any() or not gaps.any():
        x[gaps] = 0
        return
    stiffness = stiffness / stiffness.max()
    halved = (stiffness > 0.3).astype(np.int64)  # only strongly coupled modes may be coarsened
    shape = (x.shape + halved) >> halved
    coarse, counts = np.zeros(shape, x.dtype), np.zeros(shape, np.uint8)
    _coarsen(x, gaps, halved, coarse, counts)
    coarse /= np.maximum(counts, 1)
    _fill(coarse, counts == 0, stiffness / 4**halved, min(sweeps + 3, 20))
    _refine(x, gaps, coarse, halved)
    weights = np.array([*(0.4 * stiffness / stiffness.sum()), 0.2], x.dtype)
    for _ in range(sweeps):
        _relax(x, gaps, weights)


@jit
def _survey(x: Array, gaps: Array, squares: Array, pairs: Array, edges: Array) -> None:
    """For each mode, sum the squared differences of some neighbours, and count the gaps' ends."""
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            for mode in range(3):
                a, b, c = i - (mode == 0), j - (mode == 1), int(mode == 2)
                if a < 0 or b < 0:
                    continue
                own, other, ends = gaps[i, j, c:], gaps[a, b], 0
                for k in range(len(own)):
                    ends += own[k] != other[k]
                edges[mode] += ends
                for k in range((i + j) % 7, len(own), 7):
                    if not (own[k] or other[k]):
                        squares[mode] += (x[i, j, k + c] - x[a, b, k]) ** 2
                        pairs[mode] += 1


@jit
def _coarsen(x: Array, gaps: Array, halved: Array, sums: Array, counts: Array) -> None:
    a, b, c = halved[0], halved[1], halved[2]
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            total, count, row, gap = (
                sums[i >> a, j >> b],
                counts[i >> a, j >> b],
                x[i, j],
                gaps[i, j],
            )
            for k in range(len(row)):
                if not gap[k]:
                    total[np.uint64(k >> c)] += row[k]
                    count[np.uint64(k >> c)] += 1


@jit
def _refine(x: Array, gaps: Array, coarse: Array, halved: Array) -> None:
    a, b, c = halved[0], halved[1], halved[2]
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            row, gap, source = x[i, j], gaps[i, j], coarse[i >> a, j >> b]
            for k in range(len(row)):
                if gap[k]:
                    row[k] = source[np.uint64(k >> c)]


@jit
def _relax(x: Array, gaps: Array, weights: Array) -> None:
    """Move each gap most of the way to its neighbours' weighted mean."""
    planes, rows, size = x.shape
    a, b, c, own = weights[0], weights[1], weights[2], weights[3]
    line = np.empty(size + 2, x.dtype)
    for i in range(planes):
        for j in range(rows):
            row, gap = x[i, j], gaps[i, j]
            front, back = x[max(i - 1, 0), j], x[min(i + 1, planes - 1), j]
            up, down = x[i, max(j - 1, 0)], x[i, min(j + 1, rows - 1)]
            for k in range(size):
                line[k + 1] = row[k]
            line[0], line[-1] = row[0], row[-1]
            for k in range(size):
                across = a * (front[k] + back[k]) + b * (up[k] + down[k])
                line[k] = across + c * (line[k] + line[k + 2]) + own * line[k + 1]
            for k in range(size):
                row[k] = line[k] if gap[k] else row[k]
