"""How raw values become numbers to compute with, and what can be wrong with them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dtensor.kernels.products import Array, Box

SAFE_ENERGY = (2.0**-60, 2.0**100)
"""Squared norms in this range neither underflow nor overflow, even in float32."""


class Reading(NamedTuple):
    """What a pass does to each value, whatever its question."""

    dtype: np.dtype
    scale: float = 1.0
    """A power of two, so that scaling is exact."""
    measure: bool = False
    """Whether to sum the squared norm on the way."""
    gaps: bool = False
    """Whether missing values are expected."""
    strays: int = 0
    """If they are not: how many may be listed, and read as zeros, before a pass gives up."""


class GapFound(ValueError):
    """A read met a NaN or a masked entry."""


def _first(flags: Array, box: Box) -> tuple[int, ...]:
    index = np.unravel_index(np.argmax(flags), flags.shape)
    return tuple(int(i + rows.start) for i, rows in zip(index, box))


def _gap(flags: Array, box: Box) -> GapFound:
    return GapFound(
        f"The tensor has a missing value (NaN or masked) at index {_first(flags, box)}."
    )


def unmasked(values: Array, box: Box) -> Array:
    """The plain array behind a block. NumPy's products would use a masked array's hidden values."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise _gap(np.ma.getmaskarray(values), box)
    return np.asarray(values)


def peak(values: Array, box: Box) -> float:
    """The largest magnitude in a block. Raises, naming an index, if any value is not finite."""
    top = max(abs(float(values.max())), abs(float(values.min())))
    if np.isfinite(top):
        return top
    if (infinite := np.isinf(values)).any():
        raise ValueError(f"The tensor has an infinite value at index {_first(infinite, box)}.")
    raise _gap(np.isnan(values), box)


def stored_peak(data: Array, coords: Sequence[Array], box: Box) -> float:
    """`peak` for the stored entries of a sparse block."""
    if (bad := ~np.isfinite(data)).any():
        entry = np.argmax(bad)
        index = tuple(int(along[entry]) + rows.start for along, rows in zip(coords, box))
        if np.isinf(data[entry]):
            raise ValueError(f"The tensor has an infinite value at index {index}.")
        raise ValueError(
            f"The sparse tensor stores NaN at index {index}, but its absent entries are zeros. "
            "It cannot have both zeros and gaps unstored: store the zeros, with fill_value=nan."
        )
    return max(float(data.max(initial=0)), -float(data.min(initial=0)))
