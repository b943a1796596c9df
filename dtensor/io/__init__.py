"""Files, tables and other libraries' arrays, as lazy arrays."""

from dtensor.io.arrays import as_array, as_dask
from dtensor.io.stored import Stored

__all__ = ["Stored", "as_array", "as_dask"]
