"""One block's share of a sketched MTTKRP, X(n) S SᵀM, and of a sample of entries."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from dtensor.kernels.dense import DenseBlock
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.gaps import misfit, with_nan
from dtensor.kernels.products import Array, Box
from dtensor.kernels.reading import peak
from dtensor.kernels.sparse import SparseBlock

Block = DenseBlock | SparseBlock
Index = Sequence[Array]
"""Positions, as one array of indices per mode."""

_PIECE = 2**17  # entries that are gathered and multiplied while they are in the cache


def terms(factors: Sequence[Array], positions: Index) -> Array:
    """The rows of the factors' Khatri-Rao product at `positions`."""
    return reduce(np.multiply, [f.take(i, axis=0) for f, i in zip(factors, positions)])


def sampled_mttkrp(
    block: Block, box: Box | None, mode: int, index: Index, rows: Array
) -> list[Array]:
    """The fibres along `mode` at `index`, as columns, times `rows`."""
    if isinstance(block, SparseBlock):
        found, places, numbers = _matches(_across(block, mode), index)
        merged = np.zeros(rows.shape)
        np.add.at(merged, numbers, rows)
        return [_scatter(block, mode, found, merged, places)]
    _check(block, box)
    pieces = _pieces(len(rows), block.values.shape[mode])
    return [_product(block, mode, (([i[p] for i in index], rows[p]) for p in pieces))]


def sampled_misfit(
    values: Array, scale: float, model: Kruskal, mode: int, index: Index, rows: Array
) -> Array:
    """`sampled_mttkrp` of scale·values − model, with zeros in the gaps."""
    fibres, total = np.moveaxis(values, mode, -1), np.zeros((values.shape[mode], rows.shape[1]))
    others = [f for m, f in enumerate(model.factors) if m != mode]
    for piece in _pieces(len(rows), values.shape[mode]):
        places = [i[piece] for i in index]
        part = Kruskal(model.weights, [terms(others, places), model.factors[mode]])
        total += np.asarray(misfit(with_nan(fibres[tuple(places)]), part, scale)).T @ rows[piece]
    return total


def hashed_mttkrp(
    block: Block, mode: int, buckets: Index, signs: Sequence[Array], sketch: Array
) -> list[Array]:
    """X(n) S `sketch`, where S is the TensorSketch of the other modes' buckets and signs."""
    signed = np.concatenate([sketch, -sketch])

    def places(index: Index) -> Array:
        bucket = sum(b[i] for b, i in zip(buckets, index)) % len(sketch)
        negative = np.less(math.prod(s[i] for s, i in zip(signs, index)), 0)
        return bucket + len(sketch) * negative

    if isinstance(block, SparseBlock):
        return [_scatter(block, mode, slice(None), signed, places(_across(block, mode)))]
    sizes = [len(b) for b in buckets]
    pieces = _pieces(math.prod(sizes), max(block.values.shape[mode], sketch.shape[1]))
    indices = (np.unravel_index(np.arange(p.start, p.stop), sizes) for p in pieces)
    return [_product(block, mode, ((index, signed[places(index)]) for index in indices))]


def entries(block: Block, box: Box | None, index: Index) -> list[Array]:
    """The values at `index`."""
    if isinstance(block, SparseBlock):
        found, places, numbers = _matches(block.coords, index)
        return [np.bincount(places, block.data[found], len(numbers))[numbers]]
    _check(block, box)
    stacked = DenseBlock(block.values[None], block.reading)  # whose first fibres are entries
    (values,) = stacked.fibres(0, index)
    block.energy = stacked.energy
    return [values[0]]


def _check(block: DenseBlock, box: Box | None) -> None:
    """A tile that came from storage was read whole, so all of it must be finite."""
    if box is not None and block.reading.measure and block.values.dtype.kind == "f":
        peak(block.values, box)


def _pieces(count: int, length: int) -> Iterator[slice]:
    step = max(_PIECE // length, 8)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _product(block: DenseBlock, mode: int, pieces: Iterable[tuple[Index, Array]]) -> Array:
    total: Array = np.zeros(())
    norm = 0.0
    for index, rows in pieces:
        (fibres,) = block.fibres(mode, index)
        total = total + fibres @ rows.astype(fibres.dtype, copy=False)
        norm += block.energy or 0.0
    block.energy = norm
    return total


def _across(block: SparseBlock, mode: int) -> Index:
    return [index for m, index in enumerate(block.coords) if m != mode]


def _matches(coords: Index, index: Index) -> tuple[Array, Array, Array]:
    """Numbers the distinct positions of `index`, mode by mode so that nothing overflows.

    Returns which of `coords` are among them, the numbers of those, and the numbers of `index`.
    """
    found = np.arange(len(coords[0]))
    places, numbers = np.zeros_like(found), np.zeros(len(index[0]), np.int64)
    for stored, wanted in zip(coords, index):
        keys, numbers = np.unique(wanted * len(wanted) + numbers, return_inverse=True)
        key = stored[found].astype(np.int64) * len(wanted) + places
        places = np.searchsorted(keys[:-1], key)
        hit = keys[places] == key
        found, places = found[hit], places[hit]
    return found, places, numbers


def _scatter(block: SparseBlock, mode: int, found: Any, rows: Array, places: Array) -> Array:
    """Each found entry times its place's row, added up by its index along `mode`."""
    from scipy.sparse import coo_array

    where = (block.coords[mode][found], places)
    return coo_array((block.data[found], where), (block.shape[mode], len(rows))) @ rows
