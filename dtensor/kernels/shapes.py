"""Least squares under shape constraints, compiled by Numba. Each works on rows, in place."""

import numpy as np

from dtensor.kernels.compiled import jit
from dtensor.kernels.products import Array


@jit
def _rising(values: Array, weights: Array, lowest: float, out: Array) -> Array:
    """Isotonic regression into `out`, by pooling adjacent violators.

    Returns, for each length, how much of the weighted squares the fit of that prefix explains.
    """
    size, top = len(values), 0
    sums, masses, ends = np.zeros(size + 1), np.zeros(size + 1), np.zeros(size + 1, np.int64)
    explained = np.zeros(size + 1)
    for i in range(size):
        total, mass = values[i] * weights[i], weights[i]
        while top and sums[top] * mass >= total * masses[top]:
            total, mass, top = total + sums[top], mass + masses[top], top - 1
        level = max(total / mass, lowest)
        explained[i + 1] = explained[ends[top]] + level * (2 * total - level * mass)
        top += 1
        sums[top], masses[top], ends[top] = total, mass, i + 1
    level = lowest
    for pool in range(1, top + 1):
        level = max(sums[pool] / masses[pool], level)
        for i in range(ends[pool - 1], ends[pool]):
            out[i] = level
    return explained


@jit
def unimodal(rows: Array, weights: Array, lowest: float) -> None:
    """The nearest rows that rise and then fall, in linear time (Stout, 2008)."""
    for n in range(len(rows)):
        out = rows[n]
        values, backwards, reverse = out.copy(), out[::-1].copy(), weights[n, ::-1].copy()
        spare = np.empty(len(out))
        left = _rising(values, weights[n], lowest, spare)
        right = _rising(backwards, reverse, lowest, spare)
        size, peak = len(out), 0
        for i in range(size + 1):
            if left[i] + right[size - i] > left[peak] + right[size - peak]:
                peak = i
        _rising(values[:peak], weights[n, :peak], lowest, out)
        _rising(backwards[: size - peak], reverse, lowest, spare)
        for i in range(peak, size):
            out[i] = spare[size - 1 - i]


@jit
def simplex(rows: Array, grams: Array, rhs: Array) -> None:
    """Lower x G xᵀ − 2 x rhsᵀ for rows x on the simplex, by the best trades between two entries.

    There is one Gram matrix for each row, or one for all.
    """
    rank = rows.shape[1]
    slope = np.empty(rank)
    for n in range(len(rows)):
        x, gram, first = rows[n], grams[n % len(grams)], 0.0
        for r in range(rank):
            slope[r] = -rhs[n, r]
            for s in range(rank):
                slope[r] += gram[r, s] * x[s]
        for _ in range(10 * rank):
            best, up, down, amount = 0.0, 0, 0, 0.0
            for r in range(rank):
                for s in range(rank):
                    gap = slope[s] - slope[r]
                    if gap > 0 and x[s] > 0:
                        bend = max(gram[r, r] + gram[s, s] - 2 * gram[r, s], 1e-300)
                        moved = min(gap / bend, x[s])
                        gain = moved * (2 * gap - moved * bend)
                        if gain > best:
                            best, up, down, amount = gain, r, s, moved
            first = max(first, best)
            if best <= 1e-6 * first:
                break
            x[up], x[down] = x[up] + amount, x[down] - amount
            for r in range(rank):
                slope[r] += amount * (gram[r, up] - gram[r, down])


@jit
def _banded_solve(bands: Array, weights: Array, values: Array, held: Array, out: Array) -> None:
    """(K + diag(weights)) out = weights · values, with zeros where `held`, by L D Lᵀ."""
    size, width = bands.shape
    factor = np.zeros((size, width))  # D, and then the entries to the left of the diagonal of L
    for i in range(size):
        factor[i, 0], out[i] = 1.0, 0.0
        if held[i]:
            continue
        pivot, total, reach = bands[i, 0] + weights[i], weights[i] * values[i], min(width - 1, i)
        for k in range(reach, 0, -1):
            entry = 0.0 if held[i - k] else bands[i, k]
            for j in range(k + 1, reach + 1):
                entry -= factor[i, j] * factor[i - j, 0] * factor[i - k, j - k]
            factor[i, k] = entry / factor[i - k, 0]
            pivot, total = pivot - factor[i, k] * entry, total - factor[i, k] * out[i - k]
        factor[i, 0], out[i] = pivot, total
    for i in range(size - 1, -1, -1):
        out[i] /= factor[i, 0]
        for k in range(1, min(width, size - i)):
            out[i] -= factor[i + k, k] * out[i + k]


@jit
def smooth(rows: Array, weights: Array, bands: Array, nonnegative: bool) -> None:
    """Minimise Σ weights · (x − row)² + x K xᵀ, where bands[i, k] is K[i, i − k].

    Bounds are met by block principal pivoting (Júdice and Pires, 1994).
    """
    size, width = bands.shape
    for n in range(len(rows)):
        out = rows[n]
        values, held, fewest, patience = out.copy(), np.zeros(size, np.bool_), size + 1, 0
        wrong = np.empty(size, np.int64)
        for _ in range(10 * size + 10):
            _banded_solve(bands, weights[n], values, held, out)
            count = 0
            for i in range(size if nonnegative else 0):
                slope = -weights[n, i] * values[i]
                for k in range(1, width):
                    slope += bands[i, k] * out[i - k] if i >= k else 0.0
                    slope += bands[i + k, k] * out[i + k] if i + k < size else 0.0
                if slope < 0 if held[i] else out[i] < 0:
                    wrong[count], count = i, count + 1
            if not count:
                break
            fewest, patience = min(fewest, count), 10 if count < fewest else patience - 1
            for j in range(0 if patience > 0 else count - 1, count):  # one at a time cannot cycle
                held[wrong[j]] = not held[wrong[j]]
        for i in range(size if nonnegative else 0):
            out[i] = max(out[i], 0.0)
