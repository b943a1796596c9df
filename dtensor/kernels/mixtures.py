"""Expectation maximisation for Poisson CP, on `LANES` models at once, compiled by Numba.

A *table* has the rows of all modes one after another. Row i holds, for each component and within
that for each model, the share of all counts that index i gives to the component. With the models
innermost, every operation is on whole vector registers, and each nonzero is fetched once for all.
"""

import numpy as np

from dtensor.kernels.compiled import jit
from dtensor.kernels.products import Array

LANES = 16


@jit
def expect(out: Array, rates: Array, table: Array, rows: tuple[Array, ...], data: Array) -> None:
    """Split each count among the components, and add the parts to its rows of `out`."""
    width = table.shape[1]
    parts, sums = np.empty(width, np.float32), np.empty(LANES, np.float32)
    for e in range(len(data)):
        first, second = rows[0][e], rows[1][e]
        for k in range(width):
            parts[k] = table[first, k] * table[second, k]
        for m in range(2, len(rows)):
            row = rows[m][e]
            for k in range(width):
                parts[k] *= table[row, k]
        for lane in range(LANES):
            sums[lane] = np.float32(1e-30)
        for r in range(width // LANES):
            for lane in range(LANES):
                sums[lane] += parts[np.uint64(r * LANES + lane)]
        for lane in range(LANES):
            rates[e, lane], sums[lane] = sums[lane], data[e] / sums[lane]
        for r in range(width // LANES):
            for lane in range(LANES):
                parts[np.uint64(r * LANES + lane)] *= sums[lane]
        for m in range(len(rows)):
            row = rows[m][e]
            for k in range(width):
                out[row, k] += parts[k]


@jit
def maximize(
    out: Array, new: Array, old: Array, reach: float, prior: Array, even: Array, edges: Array
) -> None:
    """The factors for shares that go on past `new` by `reach` times the step from `old`.

    Each row gains its `prior`, and is divided by its `even`: the factors are relative to a model
    of independent modes, so that products stay within float32. The first mode has the weights.
    """
    width, ahead, least = out.shape[1], np.float32(reach), np.float32(0.3)
    for mode in range(len(edges) - 1):
        sums = np.zeros(width, np.float32)
        for i in range(np.uint64(edges[mode]), np.uint64(edges[mode + 1])):
            added = prior[i]
            for k in range(width):
                share = max(new[i, k] + ahead * (new[i, k] - old[i, k]), least * new[i, k]) + added
                out[i, k] = share
                sums[k] += share
        if mode == 0:
            for lane in range(LANES):
                sums[lane::LANES] = sums[lane::LANES].sum()
        inverses = np.float32(1) / sums
        for i in range(np.uint64(edges[mode]), np.uint64(edges[mode + 1])):
            inverse = np.float32(1) / even[i]
            for k in range(width):
                out[i, k] *= inverses[k] * inverse
