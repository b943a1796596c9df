"""From what a read gives to the block that answers questions about it."""

from typing import Any, NamedTuple

import numpy as np

from dtensor.io.coordinates import from_scipy, is_scipy_sparse
from dtensor.kernels import cells
from dtensor.kernels.dense import DenseBlock
from dtensor.kernels.gaps import GappyBlock, WeightedBlock, with_nan
from dtensor.kernels.products import Array, Box
from dtensor.kernels.reading import GapFound, Reading, unmasked
from dtensor.kernels.sparse import Entries, SparseBlock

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


def without_strays(values: Any, box: Box, most: int) -> tuple[Array, Array] | None:
    """A dense block with zeros in its gaps, and their places; if there are at `most` so many."""
    if not isinstance(values, np.ndarray):
        return None
    filled = with_nan(values)
    if np.count_nonzero(gaps := np.isnan(filled)) > most:
        return None
    places = np.unravel_index(np.flatnonzero(gaps), gaps.shape)
    filled = np.array(filled, order="K")
    filled[places] = 0
    return filled, np.column_stack(places) + [rows.start for rows in box]
