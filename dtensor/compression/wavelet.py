"""The wavelet of Cohen, Daubechies and Feauveau (9/7), scaled to be nearly orthonormal."""

from collections.abc import Sequence

import numpy as np

from dtensor.compression import spare
from dtensor.kernels.compiled import jit
from dtensor.kernels.products import Array, around

_SHORTEST = 8  # entries that are still split


def _filters() -> tuple[Array, Array]:
    """For the split and the merge: the taps, from the centre outwards, of even and odd outputs."""
    split, eye = np.eye(20), np.eye(20)
    lifts = (-1.586134342059924, -0.052980118572961, 0.882911075530934, 0.443506852043971)
    neighbours, odd = np.eye(20, k=1) + np.eye(20, k=-1), np.arange(20)[:, None] % 2
    for n, lift in enumerate(lifts):
        split = (eye + lift * (odd != n % 2) * neighbours) @ split
    split *= 1.149604398860241 ** (1 - 2 * odd)
    merge = np.linalg.inv(split)
    return np.array([split[10, 10:15], split[11, 11:16]]), np.array(
        [merge[10, 10:15], merge[11, 11:16]]
    )


_SPLIT, _MERGE = _filters()


def split(x: Array, modes: Sequence[int]) -> Array:
    """Split all of `modes` in halves, then the smooth corner again, and so on.

    `x` is not changed, but is itself the result if no mode is long enough.
    """
    modes, corner = _level(x.shape, modes)
    if not modes:
        return x
    x = np.ascontiguousarray(x)
    buffers = [np.empty_like(x) for _ in modes[:2]]
    for n, mode in enumerate(modes):
        x = _filtered(x, buffers[n % 2], mode, False)
    x[corner] = split(x[corner], modes)
    return x


def merge(x: Array, modes: Sequence[int]) -> Array:
    """The inverse of `split`. It may overwrite `x`."""
    modes, corner = _level(x.shape, modes)
    if not modes:
        return x
    x = np.ascontiguousarray(x)
    x[corner] = merge(x[corner], modes)
    other = np.empty_like(x)
    for mode in modes:
        x, other = _filtered(x, other, mode, True), x
    return x


def _level(shape: Sequence[int], modes: Sequence[int]) -> tuple[list[int], tuple[slice, ...]]:
    modes = [mode for mode in modes if shape[mode] >= _SHORTEST]
    return modes, tuple(slice((n + 1) // 2 if m in modes else n) for m, n in enumerate(shape))


def _filtered(x: Array, out: Array, mode: int, merging: bool) -> Array:
    _, size, width = around(x, mode).shape
    # The ends are mirrored. Split coefficients lie with all the even ones first.
    mirrored, places = size - 1 - abs(size - 1 - abs(np.arange(-4, size + 4))), np.arange(size)
    apart = places // 2 + places % 2 * ((size + 1) // 2)
    sources, targets = (apart[mirrored], places) if merging else (mirrored, apart)
    taps = (_MERGE if merging else _SPLIT).astype(x.dtype)
    if width == 1:
        each = np.ascontiguousarray(taps[places % 2].T)
        a, b = x.reshape(-1, size), out.reshape(-1, size)
        parts = spare.halves(len(a), x.size)
        spare.each(lambda s: _along_rows(a[s], b[s], each, sources, merging), parts)
    else:
        a, b = around(x, mode), around(out, mode)
        parts = spare.halves(size, x.size)
        spare.each(lambda s: _across_rows(a, b, taps, sources, targets, s.start, s.stop), parts)
    return out


@jit
def _across_rows(
    x: Array, out: Array, taps: Array, sources: Array, targets: Array, start: int, stop: int
) -> None:
    for b in range(len(x)):
        for p in range(start, stop):
            odd, target = p & 1, np.uint64(targets[p])
            t0, t1, t2, t3, t4 = (
                taps[odd, 0],
                taps[odd, 1],
                taps[odd, 2],
                taps[odd, 3],
                taps[odd, 4],
            )
            a4, a3, a2, a1 = sources[p], sources[p + 1], sources[p + 2], sources[p + 3]
            c1, c2, c3, c4 = sources[p + 5], sources[p + 6], sources[p + 7], sources[p + 8]
            own = sources[p + 4]
            for k in range(x.shape[2]):
                near = t1 * (x[b, a1, k] + x[b, c1, k]) + t2 * (x[b, a2, k] + x[b, c2, k])
                far = t3 * (x[b, a3, k] + x[b, c3, k]) + t4 * (x[b, a4, k] + x[b, c4, k])
                out[b, target, k] = t0 * x[b, own, k] + near + far


@jit
def _along_rows(x: Array, out: Array, each: Array, sources: Array, merging: bool) -> None:
    """`each` has a column of taps for each output."""
    size = x.shape[1]
    half = (size + 1) // 2
    line, result = np.empty(size + 8, x.dtype), np.empty(size, x.dtype)
    for b in range(len(x)):
        for p in range(4):
            line[p], line[size + 4 + p] = x[b, sources[p]], x[b, sources[size + 4 + p]]
        if merging:
            line[size + 3] = x[b, half - 1]
            for m in range(size // 2):
                line[2 * m + 4], line[2 * m + 5] = x[b, m], x[b, np.uint64(half + m)]
        else:
            for p in range(size):
                line[p + 4] = x[b, p]
        for p in range(size):
            near = each[1, p] * (line[p + 3] + line[p + 5]) + each[2, p] * (
                line[p + 2] + line[p + 6]
            )
            far = each[3, p] * (line[p + 1] + line[p + 7]) + each[4, p] * (line[p] + line[p + 8])
            result[p] = each[0, p] * line[p + 4] + near + far
        if merging:
            for p in range(size):
                out[b, p] = result[p]
        else:
            out[b, half - 1] = result[size - 1]
            for m in range(size // 2):
                out[b, m], out[b, np.uint64(half + m)] = result[2 * m], result[2 * m + 1]
