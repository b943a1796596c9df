"""A start for sparse counts, whose likelihood has many maxima.

Poisson CP is a mixture: each count picks a component, and then an index in each mode. So EM fits
it from the nonzeros alone (Hofmann, 1999). Several models run at once, and then copies of the best
each trade one component for one that another model found.
"""

import math
from itertools import pairwise

import numpy as np

from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array
from dtensor.kernels.sparse import Entries, aligned_zeros
from dtensor.solvers.cp.als import normalized

_ROUNDS = 3, 5  # of trades, the fewest and the most
_VISITS = 2**17  # nonzeros that one step of each round visits, in all
_MOMENTUM = 0.7
_LEAST_PRIOR = 1e-5  # keeps a share that has vanished able to return, and products in range


def most_nonzeros(shape: tuple[int, ...], rank: int, nbytes: int) -> int:
    """How many a search can take with `nbytes` for its tables, if each may have rows of its own."""
    rows = nbytes // (7 * 64 * rank)
    return 2**17 if sum(shape) <= rows else min(max(rows // len(shape), 256), 2**17)


class Topics:
    """Shares are arrays of (rows, components, models); see `kernels.mixtures`."""

    def __init__(self, counts: Entries) -> None:
        from dtensor.kernels import mixtures  # Numba is slow to import

        self._kernels, self.shape = mixtures, counts.shape
        self.used, numbers = zip(*(np.unique(i, return_inverse=True) for i in counts.coords))
        self.edges = np.cumsum([0, *map(len, self.used)])
        self.modes = [slice(*pair) for pair in pairwise(self.edges)]
        # With the longest mode last, the most nonzeros share their other rows.
        modes = np.argsort(np.diff(self.edges), kind="stable")
        rows = np.column_stack([numbers[mode] + self.edges[mode] for mode in modes])
        order = np.lexsort(rows.T[::-1])
        self.rows = rows[order].astype(np.int32)
        self.ends = 1 + np.flatnonzero(np.diff(self.rows[:, :-1], axis=0, append=-1).any(axis=1))
        shares = np.maximum(counts.data / counts.data.sum(), 1e-20)
        self.data = shares[order].astype(np.float32)
        self.even = np.concatenate([np.bincount(i, shares) for i in numbers]).astype(np.float32)

    def search(self, rank: int, total: float, rng: np.random.Generator) -> Kruskal:
        """The best model found, with entries that sum to `total`."""
        lanes = self._kernels.LANES
        draws = rng.standard_exponential((len(self.even), rank, lanes), np.float32)
        pool, scores = self.climb(draws * (self.even / rank)[:, None, None], 28, 1.0, 0.75)
        best, score = pool[..., scores.argmax()], scores.max()
        for _ in range(np.clip(_VISITS // len(self.data), *_ROUNDS) if rank > 1 else 0):
            shares = np.repeat(best[..., None], lanes, axis=2)
            others = pool.reshape(len(pool), -1)
            light = _chances(1 / (best.sum(axis=0) + 1e-20))
            old = rng.choice(rank, lanes - 1, p=light)
            new = rng.choice(others.shape[1], lanes - 1, p=_chances(self.novelty(others, best)))
            shares[:, old, np.arange(1, lanes)] = others[:, new]
            shares, scores = self.climb(shares, 14, 0.3, 0.55)
            if scores.max() > score:
                best, score = shares[..., scores.argmax()], scores.max()
        return self.model(best, total)

    def climb(self, shares: Array, steps: int, prior: float, decay: float) -> tuple[Array, Array]:
        """EM with momentum. Returns the shares, and each model's mean log-likelihood.

        A `prior` that fades keeps early steps from settling each row's component for good.
        """
        kernels, rank = self._kernels, shares.shape[1]
        table, new, old = aligned_zeros((3, len(shares), rank * kernels.LANES), np.float32)
        new[...] = shares.reshape(new.shape)
        rates = aligned_zeros((len(self.data), kernels.LANES), np.float32)
        for step in range(steps):
            added = self.even * np.float32((prior * decay**step + _LEAST_PRIOR) / rank)
            reach = _MOMENTUM if 1 < step < steps - 1 else 0.0
            kernels.maximize(table, new, old, reach, added, self.even, self.edges)
            old, new = new, old
            new.fill(0)
            kernels.expect(new, rates, table, self.rows, self.ends, self.data)
        return new.reshape(shares.shape), self.data @ np.log(rates, out=rates)

    def novelty(self, components: Array, model: Array) -> Array:
        """Each component's weight, times its squared distance from the nearest of the model's."""
        a, b = (np.sqrt(len(self.modes) * s / (s.sum(axis=0) + 1e-20)) for s in (components, model))
        overlap = math.prod(a[rows].T @ b[rows] for rows in self.modes)
        return components.sum(axis=0) * np.square(1 - np.max(overlap, axis=1))

    def model(self, shares: Array, total: float) -> Kruskal:
        shares = shares + _LEAST_PRIOR * self.even[:, None].astype(np.float64)
        factors = [np.zeros((n, shares.shape[1])) for n in self.shape]
        for factor, used, rows in zip(factors, self.used, self.modes):
            factor[used] = shares[rows] / shares[rows].sum(axis=0)
        norms, factors = normalized(factors)  # type: ignore[assignment]
        return Kruskal(total * _chances(shares.sum(axis=0)) * norms, factors)


def _chances(sizes: Array) -> Array:
    sizes = sizes.astype(np.float64) + 1e-30
    return sizes / sizes.sum()
