"""Loops over nonzeros, compiled by Numba on first use and cached on disk if that is possible.

Indices and matrices come as tuples, whose lengths Numba treats as constants. No function checks
bounds, and all release the GIL.
"""

from contextlib import suppress
from typing import Any

import numpy as np
from numba import njit
from numba.core.caching import FunctionCache

from dtensor.kernels.products import Array


class _Cache(FunctionCache):
    """Numba's own ends the program if the disk is full, or a file is another user's."""

    def load_overload(self, *arguments: Any) -> Any:
        with suppress(OSError):
            return super().load_overload(*arguments)

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError):
            super().save_overload(*arguments)


def jit(function: Any, exact: bool = False) -> Any:
    """Unless `exact`, sums may be reordered, and division by zero is not checked."""
    fast: dict[str, Any] = {"fastmath": {"contract", "reassoc"}, "error_model": "numpy"}
    compiled: Any = njit(nogil=True, **({} if exact else fast))(function)
    # No folder may be writable. A shared one such as /tmp will not do: the cache holds code.
    with suppress(RuntimeError):
        compiled._cache = _Cache(function)
    return compiled


@jit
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


@jit
def sum_products(out: Array, indices: tuple[Array, ...], factors: tuple[Array, ...]) -> None:
    """A CP model at some places: out[e] = the sum of the elementwise product of the rows."""
    rank, last = factors[0].shape[1], len(factors) - 1
    for e in range(len(out)):
        total = 0.0
        for r in range(rank):
            product = factors[last][np.uint64(indices[last][e]), r]
            for m in range(last):
                product *= factors[m][np.uint64(indices[m][e]), r]
            total += product
        out[e] = total


@jit
def group(rows: Array, count: int) -> tuple[Array, Array]:
    """A stable counting sort: the order of the entries, and where each row begins and ends."""
    bounds = np.zeros(count + 2, np.int64)
    for row in rows:
        bounds[np.int64(row) + 2] += 1
    bounds = np.cumsum(bounds)
    order = np.empty(len(rows), np.uint32)
    for e, row in enumerate(rows):
        order[bounds[np.int64(row) + 1]] = e
        bounds[np.int64(row) + 1] += 1
    return order, bounds[:-1]


@jit
def add_kroneckers(
    out: Array,
    order: Array,
    bounds: Array,
    data: Array,
    indices: tuple[Array, ...],
    factors: tuple[Array, ...],
) -> None:
    """out[row] += value · the Kronecker product of the factors' rows, for entries as in `group`.

    A run of entries with the same row of the first factor is summed before it meets that row.
    Both that sum and the sum over runs are small matrix products.
    """
    batch, last = 64, len(factors) - 1
    first, firsts, final, finals = factors[0], indices[0], factors[last], indices[last]
    second, seconds = factors[min(1, last)], indices[min(1, last)]
    width, tail = first.shape[1], final.shape[1] if last else 1
    inner = out.shape[1] // width
    heads, sums = np.empty((batch, width)), np.empty((batch, inner))
    middles, tails = np.empty((batch, inner // tail)), np.empty((batch, tail))
    run, product = np.empty((inner // tail, tail)), np.empty((width, inner))
    flat_run, flat = run.ravel(), product.ravel()
    for row in range(len(out)):
        at, end, runs = bounds[row], bounds[row + 1], 0
        while at < end:
            head, count = firsts[order[at]], 0
            for r in range(width):
                heads[runs, r] = first[np.uint64(head), r]
            if last < 2:
                for r in range(inner):
                    sums[runs, r] = 0
            while at < end and count < batch and firsts[order[at]] == head:
                e = order[at]
                at, value, j = at + 1, data[e], np.uint64(finals[e])
                if last < 2:
                    for r in range(tail):
                        sums[runs, r] += value * final[j, r] if last else value
                    continue
                i, size = np.uint64(seconds[e]), second.shape[1]
                for r in range(size):
                    middles[count, r] = second[i, r]
                for r in range(tail):
                    tails[count, r] = value * final[j, r]
                for m in range(2, last):
                    factor, i = factors[m], np.uint64(indices[m][e])
                    for p in range(size - 1, -1, -1):
                        value, base = middles[count, p], np.uint64(p * factor.shape[1])
                        for k in range(np.uint64(factor.shape[1])):
                            middles[count, base + k] = value * factor[i, k]
                    size *= factor.shape[1]
                count += 1
            if last >= 2:
                np.dot(middles[:count].T, tails[:count], run)
                for r in range(inner):
                    sums[runs, r] = flat_run[r]
            runs += 1
            if runs == batch or at == end:
                np.dot(heads[:runs].T, sums[:runs], product)
                for r in range(len(flat)):
                    out[row, r] += flat[r]
                runs = 0


@jit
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
