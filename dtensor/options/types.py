"""The types of the public calls' arguments."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike


class Shaped(Protocol):
    """A dask, Zarr, h5py, xarray, pandas, pyttb or sparse array."""

    @property
    def shape(self) -> tuple[Any, ...]: ...


Location: TypeAlias = str | os.PathLike[str]
TensorLike: TypeAlias = Shaped | ArrayLike | Location
Rank: TypeAlias = int | np.integer | Sequence[int | None] | Mapping[Any, int | None]
"""For all modes, for each, or by dimension name. `None` leaves a mode uncompressed."""
Modes: TypeAlias = bool | int | str | Iterable[Hashable] | None
"""`True` for all, or one or several numbers or dimension names."""
Seed: TypeAlias = int | np.random.Generator | None
