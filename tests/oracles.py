"""Naive dense formulas that share no code with the library, and inputs to test it on."""

import threading
import tracemalloc

import dask.array as da
import numpy as np
from scipy.optimize import linear_sum_assignment


def mode_product(x, matrix, mode):
    return np.moveaxis(np.tensordot(matrix, x, (1, mode)), 0, mode)


def unfolding(x, mode):
    return np.moveaxis(x, mode, 0).reshape(x.shape[mode], -1)


def dense(model):
    """The tensor of a (core, factors) or (weights, factors) pair."""
    head, factors = model
    head = np.asarray(head, np.float64)
    if head.ndim == 1:
        r = len(factors)
        operands = [a for n, f in enumerate(factors) for a in (f.astype(np.float64), [n, r])]
        return np.einsum(head, [r], *operands, list(range(r)), optimize=True)
    for mode, f in enumerate(factors):
        if f is not None:
            head = mode_product(head, f.astype(np.float64), mode)
    return head


def true_error(x, model):
    """Over the entries of `x` that are not NaN."""
    x = np.asarray(x, np.float64)
    scale = np.nanmax(np.abs(x))
    return np.sqrt(np.nansum(((x - dense(model)) / scale) ** 2) / np.nansum((x / scale) ** 2))


def st_hosvd(x, ranks):
    factors = []
    for mode, rank in enumerate(ranks):
        factors.append(np.linalg.svd(unfolding(x, mode), full_matrices=False)[0][:, :rank])
        x = mode_product(x, factors[-1].T, mode)
    return x, factors


def hooi(x, ranks, sweeps=30, factors=None):
    factors = list(factors or st_hosvd(x, ranks)[1])
    for _ in range(sweeps):
        for mode, rank in enumerate(ranks):
            y = x
            for other, f in enumerate(factors):
                if other != mode:
                    y = mode_product(y, f.T, other)
            factors[mode] = np.linalg.svd(unfolding(y, mode), full_matrices=False)[0][:, :rank]
    return mode_product(y, factors[-1].T, x.ndim - 1), factors


def mttkrp(x, factors, kept):
    r = x.ndim
    operands = [a for n, f in enumerate(factors) if n not in kept for a in (f, [n, r])]
    return np.einsum(x, list(range(r)), *operands, [*kept, r], optimize=True)


def als(x, factors, sweeps):
    factors = list(factors)
    for _ in range(sweeps):
        for mode in range(x.ndim):
            gram = np.prod([f.T @ f for n, f in enumerate(factors) if n != mode], axis=0)
            factors[mode] = np.linalg.solve(gram, mttkrp(x, factors, [mode]).T).T
    return np.ones(factors[0].shape[1]), factors


def congruence(factors, others):
    """The least product of cosines among optimally matched components."""
    unit = [[f / np.linalg.norm(f, axis=0) for f in fs] for fs in (factors, others)]
    scores = np.abs(np.prod([a.T @ b for a, b in zip(*unit)], axis=0))
    return scores[linear_sum_assignment(-scores)].min()


def low_rank(shape, ranks, noise=0.0, seed=0):
    """A Tucker tensor of unit mean square, plus noise."""
    rng = np.random.default_rng(seed)
    factors = [np.linalg.qr(rng.normal(size=(n, r)))[0] for n, r in zip(shape, ranks)]
    x = dense((rng.normal(size=ranks), factors))
    return np.ascontiguousarray(x / np.sqrt(np.mean(x**2)) + noise * rng.normal(size=shape))


def random_chunks(shape, rng):
    """Ragged chunks, some of size 1 or 0."""
    cuts = [np.sort(rng.integers(0, n + 1, rng.integers(0, 4))) for n in shape]
    return tuple(tuple(np.diff([0, *c, n]).tolist()) for c, n in zip(cuts, shape))


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class Counted:
    """An array behind dask that counts how much of it is read."""

    def __init__(self, values, chunks):
        self._values, self._read, self._lock = values, 0, threading.Lock()
        self.shape, self.dtype, self.ndim = values.shape, values.dtype, values.ndim
        meta = np.empty((0,) * values.ndim, values.dtype)
        self.dask = da.from_array(self, chunks, name=False, meta=meta)

    def __getitem__(self, box):
        block = self._values[box]
        with self._lock:
            self._read += block.size
        return block

    @property
    def passes(self):
        return self._read / self._values.size
