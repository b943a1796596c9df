"""Loops over nonzeros, compiled by Numba on first use and cached on disk.

Indices and matrices come as tuples, whose lengths Numba treats as constants. No function checks
bounds, and all release the GIL.
"""

from typing import Any

import numpy as np
from numba import njit

from dtensor.kernels.products import Array

_compile: Any = njit(nogil=True, cache=True, fastmath={"contract", "reassoc"})


@_compile
def add_products(
    out: Array, rows: Array, data: Array, indices: tuple[Array, ...], factors: tuple[Array, ...]
) -> None:
    """MTTKRP: out[row] += value · the elementwise product of the factors' rows."""
    rank, last = out.shape[1], len(factors) - 1
    product = np.empty(rank)
    for e in range(len(data)):
        value, row = data[e], np.uint64(rows[e])
        i, j = np.uint64(indices[0][e]), np.uint64(indices[last][e])
        if last == 1:
            for r in range(rank):
                out[row, r] += value * factors[0][i, r] * factors[last][j, r]
            continue
        for r in range(rank):
            product[r] = value * factors[0][i, r]
        for m in range(1, last + 1):
            factor, k = factors[m], np.uint64(indices[m][e])
            for r in range(rank):
                product[r] *= factor[k, r]
        for r in range(rank):
            out[row, r] += product[r]


@_compile
def add_kroneckers(
    out: Array,
    first: int,
    rows: Array,
    data: Array,
    indices: tuple[Array, ...],
    factors: tuple[Array, ...],
) -> None:
    """out[row - first] += value · the Kronecker product of the factors' rows, for rows in `out`."""
    batch = 64
    last = factors[len(factors) - 1]
    width = last.shape[1]
    # Nonzeros are grouped by row, so that a row's sum is a small matrix product.
    ends = np.zeros(len(out) + 1, np.int64)
    for row in rows:
        if first <= row < first + len(out):
            ends[row - first + 1] += 1
    ends = np.cumsum(ends)
    order = np.empty(ends[-1], np.uint32)
    for e in range(len(rows)):
        if first <= rows[e] < first + len(out):
            order[ends[rows[e] - first]] = e
            ends[rows[e] - first] += 1
    left, right = np.empty((batch, out.shape[1] // width)), np.empty((batch, width))
    product = np.empty((left.shape[1], width))
    begin = 0
    for row in range(len(out)):
        for start in range(begin, ends[row], batch):
            count = min(batch, ends[row] - start)
            for b in range(count):
                e, size = order[start + b], 1
                left[b, 0] = data[e]
                for m in range(len(factors) - 1):
                    factor, i = factors[m], np.uint64(indices[m][e])
                    for p in range(size - 1, -1, -1):
                        value, base = left[b, p], np.uint64(p * factor.shape[1])
                        for r in range(np.uint64(factor.shape[1])):
                            left[b, base + r] = value * factor[i, r]
                    size *= factor.shape[1]
                j = np.uint64(indices[len(factors) - 1][e])
                for r in range(width):
                    right[b, r] = last[j, r]
            np.dot(left[:count].T, right[:count], product)
            flat = product.ravel()
            for r in range(len(flat)):
                out[row, r] += flat[r]
        begin = ends[row]


@_compile
def add_equations(grams: Array, rhs: Array, rows: Array, data: Array, design: Array) -> None:
    """Each entry's share of its row's normal equations, the Gram matrix as its upper triangle."""
    rank = design.shape[1]
    for e in range(len(data)):
        row, pair = rows[e], 0
        for r in range(rank):
            rhs[row, r] += data[e] * design[e, r]
            for s in range(r, rank):
                grams[row, pair] += design[e, r] * design[e, s]
                pair += 1
