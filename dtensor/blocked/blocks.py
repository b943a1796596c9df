"""From what a read gives to the block that answers questions about it."""

from typing import Any, NamedTuple

import numpy as np

from dtensor.io.coordinates import from_scipy, is_scipy_sparse
from dtensor.kernels import cells
from dtensor.kernels.dense import DenseBlock
from dtensor.kernels.gaps import GappyBlock, WeightedBlock, with_nan
from dtensor.kernels.products import Array, Box, boxes, energy, run_shape, storage_axes
from dtensor.kernels.reading import GapFound, Reading, unmasked
from dtensor.kernels.sparse import Entries, SparseBlock

_PIECE = 2**16  # entries
PAIRS = np.dtype([("value", np.float64), ("weight", np.float64)])
"""Of an array that is read together with its weights."""


class Weighted(NamedTuple):
    values: Any
    weights: Array
    """From 0 to 1. They broadcast against the values."""


def split(values: Any) -> tuple[Any, Array | None]:
    """A block's values, and its weights if it has any."""
    if isinstance(values, Weighted):
        return values
    if getattr(values, "dtype", None) == PAIRS:
        return values["value"], values["weight"]
    return values, None


def plain(values: Any) -> Array | Entries:
    """A block as an ndarray with NaN in its gaps, or as its stored entries."""
    values = split(values)[0]
    if isinstance(values, Entries):
        return values
    values = from_scipy(values) if is_scipy_sparse(values) else values
    return Entries.of(values) if hasattr(values, "asformat") else with_nan(values)


def as_block(values: Any, reading: Reading, box: Box) -> DenseBlock | SparseBlock:
    values, weights = split(values)
    if isinstance(values, np.ndarray) and not reading.gaps and weights is None:
        return DenseBlock(unmasked(values, box), reading)
    values = plain(values)
    if not isinstance(values, Entries):
        if weights is not None:
            return WeightedBlock(values, weights, reading)
        return (GappyBlock if reading.gaps else DenseBlock)(values, reading)
    if values.absent_missing != reading.gaps:
        if values.absent_missing:
            raise GapFound("The sparse tensor's absent entries are missing (fill_value is NaN).")
        raise ValueError("The tensor has gaps, but also sparse chunks whose absent entries are 0.")
    return SparseBlock(values, reading, None if weights is None else cells.spread(weights, values))


@np.errstate(all="ignore")
def without_strays(values: Any, box: Box, most: int) -> tuple[Array, Array] | None:
    """A dense block whose gaps hold the mean of their neighbours, if there are at `most` so many.

    Also a row for each gap, with its place and that value.
    """
    if (
        not isinstance(values, np.ndarray)
        or (places := _gaps(values := with_nan(values), most)) is None
    ):
        return None
    around = []
    for mode, size in enumerate(values.shape):
        for step in -1, 1:
            moved = (places[mode] + step).clip(0, size - 1)
            around.append(values[(*places[:mode], moved, *places[mode + 1 :])])
    seen = np.isfinite(around)
    fills = np.where(seen, around, 0).sum(axis=0, dtype=np.float64) / np.maximum(
        seen.sum(axis=0), 1
    )
    if not (near := seen.any(axis=0)).all():
        fills[~near] = fills[near].mean() if near.any() else 0
    filled = with_values(values, places, fills)
    places = tuple(index + rows.start for index, rows in zip(places, box))
    return filled, np.column_stack([*places, fills.astype(values.dtype)])


def _gaps(values: Array, most: int) -> tuple[Array, ...] | None:
    """Only a piece whose squared norm is NaN is searched, since that is far quicker to tell."""
    axes, found, count = storage_axes(values.strides), [], 0
    stored = values.transpose(axes)
    for part in boxes(stored.shape, run_shape(stored.shape, _PIECE)):
        if np.isnan(energy(piece := stored[part])):
            if (count := count + int(np.count_nonzero(gaps := np.isnan(piece)))) > most:
                return None
            index = np.unravel_index(np.flatnonzero(gaps), piece.shape)
            found.append(np.array(index).T + [rows.start for rows in part])
    return tuple(np.concatenate(found).T[np.argsort(axes)]) if count else None


def with_values(block: Array, places: tuple[Array, ...], values: Array) -> Array:
    """A block with these values at its own `places`."""
    if len(values):
        block = np.array(block, order="K")
        block[places] = values
    return block
