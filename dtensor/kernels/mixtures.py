"""Expectation maximisation for Poisson CP, on `LANES` models at once, compiled by Numba.

A *table* has the rows of all modes one after another. Row i holds, for each component and within
that for each model, the share of all counts that index i gives to the component. With the models
innermost, every operation is on whole vector registers, and each nonzero is fetched once for all.
"""

import numpy as np

from dtensor.kernels.compiled import jit
from dtensor.kernels.lanes import LANES, load, spread, store
from dtensor.kernels.products import Array


@jit
def expect(out: Array, rates: Array, table: Array, rows: Array, ends: Array, data: Array) -> None:
    """Split each count among the components, and add the parts to its `rows` of `out`.

    The counts come in runs that stop at `ends`, within which only the last row differs.
    """
    rank, last, start = table.shape[1] // LANES, rows.shape[1] - 1, 0
    shared, sums = np.empty((2, rank * LANES), np.float32)
    for end in ends:
        for r in range(rank):
            product = load(table, rows[start, 0] * rank + r)
            for m in range(1, last):
                product = product * load(table, rows[start, m] * rank + r)
            store(shared, r, product)
            store(sums, r, spread(0.0))
        for e in range(start, end):
            at, rate = rows[e, last] * rank, spread(1e-30)
            for r in range(rank):
                rate = rate + load(shared, r) * load(table, at + r)
            store(rates, e, rate)
            ratio = spread(data[e]) / rate
            for r in range(rank):
                part = load(shared, r) * load(table, at + r) * ratio
                store(sums, r, load(sums, r) + part)
                store(out, at + r, load(out, at + r) + part)
        for m in range(last):
            at = rows[start, m] * rank
            for r in range(rank):
                store(out, at + r, load(out, at + r) + load(sums, r))
        start = end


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
