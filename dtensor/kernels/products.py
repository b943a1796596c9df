"""Products of small dense tensors with matrices."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Factors = Sequence[Array | None]
"""One matrix per mode. `None` leaves the mode as it is."""
Box = tuple[slice, ...]
"""A range of indices in every mode."""


def around(x: Array, mode: int) -> Array:
    """`x` as (modes before, mode, modes after); a view if `x` is contiguous."""
    return x.reshape(math.prod(x.shape[:mode]), x.shape[mode], math.prod(x.shape[mode + 1 :]))


def unfold(x: Array, mode: int) -> Array:
    """The matrix whose columns are the fibres along `mode`, the other modes in C order."""
    folded = around(x, mode)
    return folded.swapaxes(0, 1).reshape(x.shape[mode], folded.shape[0] * folded.shape[2])


def fold(matrix: Array, shape: Sequence[int], mode: int) -> Array:
    """The inverse of `unfold`. The size of `mode` is the matrix's, whatever `shape` says."""
    others = [n for m, n in enumerate(shape) if m != mode]
    return np.ascontiguousarray(np.moveaxis(matrix.reshape(len(matrix), *others), 0, mode))


def contract(x: Array, matrix: Array, mode: int) -> Array:
    """x ×_mode matrixᵀ: the mode's size goes from the matrix's rows to its columns."""
    folded = around(x, mode)
    before, size, after = folded.shape
    if after == 1:
        product = folded[:, :, 0] @ matrix
    elif after <= 8 and size <= 64 and before > 256:  # one product with zeros beats many tiny ones
        product = folded.reshape(before, -1) @ np.kron(matrix, np.eye(after, dtype=matrix.dtype))
    else:
        product = matrix.T @ folded
    return product.reshape(*x.shape[:mode], matrix.shape[1], *x.shape[mode + 1 :])


def by_shrinkage(factors: Factors) -> list[tuple[int, Array]]:
    """(mode, matrix) pairs in the order that keeps the intermediates of `project` smallest."""
    pairs = [(mode, f) for mode, f in enumerate(factors) if f is not None]
    return sorted(pairs, key=lambda pair: pair[1].shape[1] / max(pair[1].shape[0], 1))


def project(x: Array, factors: Factors) -> Array:
    """x ×_n factors[n]ᵀ over all modes that have a factor."""
    for mode, matrix in by_shrinkage(factors):
        x = contract(x, matrix, mode)
    return x


def expand(core: Array, factors: Factors) -> Array:
    """core ×_n factors[n] over all modes that have a factor."""
    return project(core, [None if f is None else f.T for f in factors])


def without(factors: Factors, *modes: int) -> list[Array | None]:
    """`factors` with `None` for the given modes."""
    return [None if mode in modes else f for mode, f in enumerate(factors)]


def gram_matrices(factors: Factors) -> list[Array | None]:
    return [None if f is None else f.T @ f for f in factors]


def symmetric(triangles: Array) -> Array:
    """A stack of symmetric matrices, from a row for each that holds its upper triangle."""
    return triangles.take(_places(math.isqrt(2 * triangles.shape[-1])), axis=-1)


@cache
def _places(size: int) -> Array:
    place = np.zeros((size, size), int)
    place[np.triu_indices(size)] = np.arange(size * (size + 1) // 2)
    return np.maximum(place, place.T)


def khatri_rao(factors: Sequence[Array]) -> Array:
    """The column-wise Kronecker product, its rows in C order."""
    product = factors[0]
    for f in factors[1:]:
        product = (product[:, None, :] * f).reshape(len(product) * len(f), f.shape[1])
    return product


def energy(x: Array) -> float:
    """The squared Frobenius norm, summed in float64."""
    if x.size > 2**14 and not x.flags.forc:  # a window, perhaps, whose rows need no copy
        x = x.transpose(storage_axes(x.strides))
        if 32 <= x.shape[-1] <= 2**14 and not x.flags.c_contiguous:
            return float(np.vecdot(x, x).sum(dtype=np.float64))
    flat = x.ravel(order="K")
    if flat.dtype == np.float64:
        return float(flat @ flat)
    # Short dot products keep float32's rounding from piling up.
    whole = flat.size - flat.size % 1024
    rows, rest = flat[:whole].reshape(-1, 1024), flat[whole:]
    return float(np.vecdot(rows, rows).sum(dtype=np.float64)) + float(rest @ rest)


def only(factors: Factors, modes: Sequence[int]) -> list[Array | None]:
    """`factors` with `None` for all but the given modes."""
    return [f if mode in modes else None for mode, f in enumerate(factors)]


def contract_columns(partial: Array, factors: Factors) -> Array:
    """Contract modes of `partial` with their factors, column r meeting only `partial[..., r]`."""
    for mode in reversed(range(len(factors))):
        if (matrix := factors[mode]) is not None:
            axes = list(range(partial.ndim))
            rest = axes[:mode] + axes[mode + 1 :]
            partial = np.einsum(partial, axes, matrix, [mode, axes[-1]], rest)
    return partial


def inner_along(x: Array, y: Array, mode: int) -> Array:
    """unfold(x, mode) @ unfold(y, mode).T, for tensors that differ in size only along `mode`."""
    left, right = around(x, mode), around(y, mode)
    if left.shape[2] == 1:
        return left[:, :, 0].T @ right[:, :, 0]
    if left.shape[2] < max(4 * right.shape[1], 32):
        return unfold(x, mode) @ unfold(y, mode).T
    return (left @ right.mT).sum(axis=0)


def gram_along(x: Array, mode: int) -> Array:
    """unfold(x, mode) times its transpose, without a copy where slices are wide enough."""
    folded = around(x, mode)
    if folded.shape[2] == 1:
        return folded[:, :, 0].T @ folded[:, :, 0]
    step = 1 if folded.shape[2] >= 1024 else max(2**20 // folded[0].size, 1)
    parts = (unfold(folded[start : start + step], 1) for start in range(0, len(folded), step))
    return sum(part @ part.T for part in parts)  # type: ignore[return-value]


def storage_axes(strides: Sequence[int]) -> tuple[int, ...]:
    """The modes from slowest to fastest varying."""
    return tuple(sorted(range(len(strides)), key=lambda n: -abs(strides[n])))


def run_shape(shape: Sequence[int], entries: int) -> tuple[int, ...]:
    """The shape of blocks of at most `entries` entries that are contiguous in C order."""
    sizes: list[int] = []
    for size in reversed(shape):
        sizes.insert(0, max(1, min(size, entries)))
        entries //= max(1, size)
    return tuple(sizes)


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, n) for n in shape)


def volume(box: Box) -> int:
    return math.prod(rows.stop - rows.start for rows in box)


def boxes(shape: Sequence[int], steps: Sequence[int]) -> Iterator[Box]:
    """The boxes of a regular grid, in C order."""
    cuts = [[slice(i, i + step) for i in range(0, n, step)] for n, step in zip(shape, steps)]
    return itertools.product(*cuts)
