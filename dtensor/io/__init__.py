"""Files, tables and other libraries' arrays, as lazy arrays."""

from dtensor.io.arrays import as_array, as_dask, opened
from dtensor.io.files import open
from dtensor.io.frame import from_frame
from dtensor.io.stored import Stored

__all__ = ["Stored", "as_array", "as_dask", "from_frame", "open", "opened"]
