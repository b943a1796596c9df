"""Entrywise work between a block and small arrays that broadcast against it.

A block is an ndarray or `Entries`. Its *terms* are an array with a number for each of its values.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from dtensor.kernels.products import Array, Box
from dtensor.kernels.sparse import Entries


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


def total(terms: Array, block: Array | Entries, kept: Sequence[int]) -> Array:
    """The sum of `terms` over all but the kept modes, which stay as axes of size 1."""
    shape = kept_shape(block.shape, kept)
    if not isinstance(block, Entries):
        others = tuple(mode for mode in range(block.ndim) if mode not in kept)
        return terms.sum(axis=others, dtype=np.float64, keepdims=True)
    cells = np.zeros(len(terms), np.intp)
    for mode in sorted(kept):
        cells = cells * shape[mode] + block.coords[mode].astype(np.intp)
    return np.bincount(cells, terms, math.prod(shape)).astype(np.float64).reshape(shape)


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
    values = np.array(block.data if isinstance(block, Entries) else block, np.float64)
    if offset is not None:
        values -= spread(offset, block)
    if scale is not None:
        values /= spread(np.where(scale > 0, scale, np.inf), block)
    return block._replace(data=values) if isinstance(block, Entries) else values
