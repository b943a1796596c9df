"""Entrywise work between a block and small arrays that broadcast against it.

A block is an ndarray or `Entries`. Its *terms* are an array with a number for each of its values.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from dtensor.kernels.forms import Form
from dtensor.kernels.products import Array, Box, project, storage_axes
from dtensor.kernels.sparse import Entries


class Squares(NamedTuple):
    """Terms that are the squares of `values`. They can be summed without being formed."""

    values: Array


def kept_shape(shape: Sequence[int], kept: Sequence[int]) -> tuple[int, ...]:
    """`shape` with 1 for all but the kept modes."""
    return tuple(n if mode in kept else 1 for mode, n in enumerate(shape))


def cut(array: Array | None, box: Box) -> Array | None:
    """The part of a broadcasting array that meets `box`."""
    if array is None:
        return None
    return array[tuple(rows if n > 1 else slice(None) for rows, n in zip(box, array.shape))]


def spread(array: Array, block: Array | Entries) -> Array:
    """`array` as terms, or as something that broadcasts to them."""
    if not isinstance(block, Entries):
        return array
    return array[tuple(index if n > 1 else 0 for index, n in zip(block.coords, array.shape))]


def evaluate(form: Form, block: Array | Entries) -> Array:
    """A model's values as terms, in a new array."""
    return block.evaluate(form) if isinstance(block, Entries) else form.dense()


def total(terms: Array | Squares, block: Array | Entries, kept: Sequence[int]) -> Array:
    """The sum of `terms` over all but the kept modes, which stay as axes of size 1."""
    shape = kept_shape(block.shape, kept)
    if not isinstance(block, Entries):
        terms = _begun(terms.values, kept) if isinstance(terms, Squares) else terms
        return _dense_total(terms, kept).reshape(shape)
    terms = np.square(terms.values) if isinstance(terms, Squares) else terms
    cells = np.zeros(len(terms), np.intp)
    for mode in sorted(kept):
        cells = cells * shape[mode] + block.coords[mode].astype(np.intp)
    return np.bincount(cells, terms, math.prod(shape)).astype(np.float64).reshape(shape)


def _begun(values: Array, kept: Sequence[int]) -> Array:
    """The squares, already summed along the fastest varying mode that allows it."""
    summed = [m for m in storage_axes(values.strides) if m not in kept and values.shape[m] > 1]
    if not summed:
        return np.square(values)
    mode, axes = summed[-1], list(range(values.ndim))
    if values.strides[mode] == values.itemsize:
        rows = np.moveaxis(values, mode, -1)
        return np.expand_dims(np.vecdot(rows, rows), mode)
    rest = axes[:mode] + axes[mode + 1 :]
    return np.expand_dims(np.einsum(values, axes, values, axes, rest), mode)


def _dense_total(terms: Array, kept: Sequence[int]) -> Array:
    if not any(terms.strides):  # a constant
        shape = kept_shape(terms.shape, kept)
        return np.full(shape, float(terms.flat[0]) * (terms.size // math.prod(shape)))
    if len(kept) == terms.ndim:
        return terms.astype(np.float64)
    # Products with ones are several times as fast as NumPy's sums.
    axes = storage_axes(terms.strides)
    ones = [None if mode in kept else np.ones((terms.shape[mode], 1)) for mode in axes]
    stored = np.asarray(terms.transpose(axes), np.float64)
    return project(stored, ones).transpose(np.argsort(axes))


def hide(block: Array | Entries, *masks: Array) -> Array | Entries:
    """The block with gaps wherever a mask is true."""
    hidden = reduce(np.logical_or, (spread(mask, block) for mask in masks))
    if isinstance(block, Entries):
        return keep(block, ~np.broadcast_to(hidden, block.data.shape))
    return np.where(hidden, np.nan, block)


def keep(block: Entries, wanted: Array) -> Entries:
    return block._replace(coords=[c[wanted] for c in block.coords], data=block.data[wanted])


def standardize(
    block: Array | Entries, offset: Array | None, scale: Array | None
) -> Array | Entries:
    """(block − offset) / scale in float64, and 0 where the scale is."""
    values = block.data if isinstance(block, Entries) else block
    shift = 0 if offset is None else spread(offset, block)
    values = np.subtract(values, shift, out=np.empty_like(values, np.float64), dtype=np.float64)
    if scale is not None:
        values /= spread(np.where(scale > 0, scale, np.inf), block)
    return block._replace(data=values) if isinstance(block, Entries) else values


def times(block: Array | Entries, *arrays: Array) -> Array | Entries:
    """The block times the arrays, in float64 unless it is float32."""
    values = block.data if isinstance(block, Entries) else block
    product = reduce(np.multiply, (spread(array, block) for array in arrays))
    dtype = (
        np.float32 if values.dtype == np.float32 and product.min(initial=1) > 1e-10 else np.float64
    )
    values = np.multiply(values, product.astype(dtype), dtype=dtype)
    return block._replace(data=values) if isinstance(block, Entries) else values


def inside(places: Sequence[Array], box: Box) -> tuple[tuple[Array, ...], Array]:
    """Those of some sorted places that lie in a box, counted from its corner; and their numbers."""
    numbers = np.arange(*places[0].searchsorted([box[0].start, box[0].stop]))
    for index, rows in zip(places[1:], box[1:]):
        numbers = numbers[(index[numbers] >= rows.start) & (index[numbers] < rows.stop)]
    return tuple(index[numbers] - rows.start for index, rows in zip(places, box)), numbers
