"""Tucker-TS (Malik and Becker, 2018) for order 3: one pass of TensorSketch, then ALS on sketches.

The sketches are linear, so the online form adds each new block's to them, and carries ALS on from
the last model. Sketching is compiled and threaded, and the core's design matrix is never formed.
"""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from scipy import fft
from scipy.sparse.linalg import LinearOperator, cg

from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, contract, khatri_rao, unfold


@numba.njit(nogil=True, cache=True, fastmath=True)
def _sketch(x, hashes, long_hashes, signs, sketches, whole, size):  # type: ignore[no-untyped-def]
    """Add a block to all four sketches. They are twice as long as `size`, to spare a modulo."""
    (h0, h1, h2), (g0, g1, g2), (s0, s1, s2) = hashes, long_hashes, signs
    y0, y1, y2 = sketches
    signed = np.empty(x.shape[2], x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            fibre, sign = x[i, j], s0[i] * s1[j]
            along = y2[h0[i] + h1[j]]
            for k in range(len(fibre)):
                along[k] += sign * fibre[k]
                signed[k] = sign * s2[k] * fibre[k]
            # Each row carries its own sign too, which the caller takes off again.
            a, b, c = y0[i, h1[j] :], y1[j, h0[i] :], whole[(g0[i] + g1[j]) % size :]
            for k in range(len(fibre)):
                a[h2[k]] += signed[k]
                b[h2[k]] += signed[k]
                c[g2[k]] += signed[k]


def _folded(sketch: Array) -> Array:
    first, second = np.split(sketch, 2, axis=-1)
    return first + second


class TuckerTS:
    """Sketch sizes are `multiple`·∏R / min R for the factors, and `multiple`·∏R for the core."""

    def __init__(self, ranks: Sequence[int], multiple: int = 10, seed: int = 0) -> None:
        self.ranks, self.rng = tuple(ranks), np.random.default_rng(seed)
        self.long = multiple * math.prod(ranks)
        self.short = self.long // min(ranks)
        self.hashes, self.long_hashes = ([np.empty(0, np.uint32)] * 3 for _ in range(2))
        self.signs = [np.empty(0, np.float32)] * 3
        self.sketches = [np.empty((0, self.short))] * 3
        self.whole = np.zeros(self.long)
        self.core = self.rng.uniform(-1, 1, ranks)
        self.factors = [np.empty((0, r)) for r in ranks]
        self.iterations = 0

    def add(self, block: Array, mode: int = 0) -> "TuckerTS":
        """Sketch the first block, or new slices at the end of `mode`."""
        starts = [len(s) if m == mode else 0 for m, s in enumerate(self.signs)]
        for m, size in enumerate(block.shape):
            self._extend(m, starts[m] + size - len(self.signs[m]))

        def part(rows: Array) -> tuple[list[slice], list[Array], Array]:
            x = block[rows[0] : rows[-1] + 1]
            corner = [starts[0] + rows[0], *starts[1:]]
            box = [slice(start, start + n) for start, n in zip(corner, x.shape)]
            cuts = [
                tuple(a[r] for a, r in zip(arrays, box))
                for arrays in (self.hashes, self.long_hashes, self.signs)
            ]
            y0, y1 = (np.zeros((n, 2 * self.short), x.dtype) for n in x.shape[:2])
            y2, whole = np.zeros((2 * self.short, x.shape[2]), x.dtype), np.zeros(2 * self.long)
            _sketch(x, *cuts, (y0, y1, y2), whole, self.long)
            unsigned = [_folded(y) * s[:, None] for y, s in zip((y0, y1), cuts[2])]
            return box, [*unsigned, _folded(y2.T)], _folded(whole)

        threads = min(os.cpu_count() or 1, len(block))
        with ThreadPoolExecutor(threads) as pool:
            for box, sketches, whole in pool.map(part, np.array_split(range(len(block)), threads)):
                for m in range(3):
                    self.sketches[m][box[m]] += sketches[m]
                self.whole += whole
        return self

    def _extend(self, mode: int, count: int) -> None:
        if not count:
            return
        for arrays, fresh in (
            (self.hashes, self.rng.integers(self.short, size=count, dtype=np.uint32)),
            (self.long_hashes, self.rng.integers(self.long, size=count, dtype=np.uint32)),
            (self.signs, self.rng.choice(np.array([-1, 1], np.float32), count)),
            (self.sketches, np.zeros((count, self.short))),
            (self.factors, self.rng.uniform(-1, 1, (count, self.ranks[mode]))),
        ):
            arrays[mode] = np.concatenate([arrays[mode], fresh])

    def _spectrum(self, mode: int, hashes: Array, size: int) -> Array:
        """The Fourier transform of a factor's CountSketch."""
        sketch = np.zeros((size, self.ranks[mode]))
        np.add.at(sketch, hashes, self.signs[mode][:, None] * self.factors[mode])
        return fft.rfft(sketch, axis=0)

    def solve(self, first: int = 0, tol: float = 1e-3, most: int = 50) -> Tucker:
        """ALS, from the mode `first`, until the core's norm settles to within `tol`."""
        last = math.inf
        for _ in range(most):
            self.iterations += 1
            for mode in np.roll(range(3), -first):
                a, b = (self._spectrum(m, self.hashes[m], self.short) for m in {0, 1, 2} - {mode})
                spectrum = khatri_rao([a.T, b.T]).T @ unfold(self.core, mode).T
                design = fft.irfft(spectrum, self.short, axis=0)
                factor = self.sketches[mode] @ np.linalg.pinv(design).T
                self.factors[mode], triangle = np.linalg.qr(factor)
                self.core = contract(self.core, triangle.T, mode)
            self._solve_core()
            norm = float(np.linalg.norm(self.core))
            if abs(norm - last) < tol * norm:
                break
            last = norm
        return Tucker(self.core, list(self.factors))

    def _solve_core(self) -> None:
        a, b, c = (self._spectrum(m, h, self.long) for m, h in enumerate(self.long_hashes))
        pairs = np.ascontiguousarray(khatri_rao([b.T, c.T]).T)

        def forward(core: Array) -> Array:
            rows = pairs @ core.reshape(self.ranks[0], -1).T
            return fft.irfft(np.einsum("wr,wr->w", rows, a), self.long)

        weights = np.full(len(a), 2 / self.long)
        weights[[0, -1] if self.long % 2 == 0 else 0] /= 2

        def backward(sketch: Array) -> Array:
            return ((a.T * (weights * fft.rfft(sketch).conj())) @ pairs).real.ravel()

        size = self.core.size
        normal = LinearOperator((size, size), lambda core: backward(forward(core)), dtype=float)
        core, _ = cg(normal, backward(self.whole), self.core.ravel(), rtol=1e-3, maxiter=50)
        self.core = core.reshape(self.ranks)


def tucker_ts(x: Array, ranks: Sequence[int], multiple: int = 10, seed: int = 0) -> Tucker:
    """The batch form."""
    return TuckerTS(ranks, multiple, seed).add(x).solve()
