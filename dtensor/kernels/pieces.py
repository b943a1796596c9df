"""Multiplying a large block in cache-sized pieces, as views that BLAS can read in place."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from dtensor.kernels import buffers
from dtensor.kernels.products import Array, boxes, energy, run_shape

# A piece is cast, multiplied and measured while in the cache. Smaller ones contend for the GIL.
PIECE_BYTES = 2**22
_UNPACKED_FLOPS = 10**6  # OpenBLAS multiplies matrices up to this size without copying them


def contract(
    x: Array, matrix: Array, axis: int, convert: Callable[[Array], Array] | None, measure: bool
) -> tuple[Array, float]:
    """`products.contract` of `convert(x)`, and if `measure` its squared norm.

    The axes of `x` are in storage order, and it may be a window of a larger array.
    """
    out = buffers.empty((*x.shape[:axis], matrix.shape[1], *x.shape[axis + 1 :]), matrix.dtype)
    source, target = _as_matrices([x, out], axis)
    steps, step = _piece_shape(source, matrix, convert is not None or measure)
    norm = 0.0
    for *batch, rows, columns in boxes(source.shape, steps):
        piece, part = source[*batch, rows, columns], target[*batch, :, columns]
        piece = piece if convert is None else convert(piece)
        norm += energy(piece) if measure else 0.0  # first, since it fills the cache fastest
        if rows.start:
            part += _multiply(matrix[rows].T, piece, np.empty_like(part), step)
        else:
            _multiply(matrix[rows].T, piece, part, step)
    return out, norm


def _as_matrices(arrays: Sequence[Array], axis: int) -> list[Array]:
    """Views as stacks of matrices, with a row for each index of `axis`, and the most columns."""
    shape = arrays[0].shape
    stop = len(shape) if math.prod(shape[axis + 1 :]) > 1 else axis
    first = axis + 1 if stop > axis else 0
    while True:  # a single axis always merges
        try:
            merged = [
                np.reshape(a, (*a.shape[:first], -1, *a.shape[stop:]), copy=False) for a in arrays
            ]
        except ValueError:
            first += 1
        else:
            return [
                np.moveaxis(a, (axis if stop > axis else first + 1, first), (-2, -1))
                for a in merged
            ]


def _piece_shape(matrices: Array, matrix: Array, bounded: bool) -> tuple[list[int], int]:
    """The shape of a piece, which fits the cache if `bounded`, and the columns of one product."""
    *batch, size, columns = matrices.shape
    down, across = map(abs, matrices.strides[-2:])
    entries = PIECE_BYTES // matrix.itemsize if bounded else matrices.size
    height = size if size <= 4096 or not bounded else 2048
    width = max(entries // height, 1)
    if across < down and bounded:  # short rows would stream slowly
        width = min(max(width, 1024), 8192)
    step = _UNPACKED_FLOPS // (height * matrix.shape[1]) // 16 * 16
    if step < 32 or down > 2**13:  # packing pays for rows that lie far apart
        step = columns
    width = columns if width >= columns else (width - width % step) or width
    return [*run_shape(batch, entries // (height * width)), height, width], step


def _multiply(left: Array, right: Array, out: Array, step: int) -> Array:
    """`np.matmul`, as a stack of products with `step` columns each."""
    if (columns := right.shape[-1]) <= step:
        return np.matmul(left, right, out=out)

    def stacked(a: Array) -> Array:
        return a[..., : columns - rest].reshape(*a.shape[:-1], -1, step).swapaxes(-2, -3)

    if rest := columns % step:
        np.matmul(left, right[..., -rest:], out=out[..., -rest:])
    np.matmul(left, stacked(right), out=stacked(out))
    return out
