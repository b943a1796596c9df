"""A Zarr array as a stored array."""

import itertools
import os
from functools import cached_property
from typing import Any

import numpy as np

from dtensor.io.fast_zarr import accelerated, usable
from dtensor.io.stored import Region, Stored
from dtensor.io.urls import redacted


class ZarrArray(Stored):
    """A Zarr array in any store."""

    def __init__(self, array: Any) -> None:
        from dtensor.io.watched import watched  # it imports Zarr, which is slow to load

        axes = range(array.ndim)[:: -1 if array.order == "F" else 1]
        name = f"the Zarr array {redacted(array.store_path)}"
        super().__init__(name, array.shape, array.dtype, array.shards or array.chunks, axes)
        self.inner = array.chunks if array.shards else None
        self.array = watched(array)
        self.folder = getattr(self.array.store, "folder", None)

    def _read(self, region: Region) -> np.ndarray:
        folder = self.folder
        direct = folder and folder.locate() == folder.path and all(s.step == 1 for s in region)
        if not (direct and usable()) or self._reader is self.array:
            return np.asarray(self.array[region])
        try:
            block = np.asarray(self._reader[region])
        except (OSError, RuntimeError, ValueError):  # Zarr tells damage from a passing fault
            return np.asarray(self.array[region])
        # zarrs reads the folder itself, so what it found absent is looked up again.
        cells = [range(s.start // c, -(-s.stop // c)) for s, c in zip(region, self.chunks or ())]
        keys = map(self.array.metadata.encode_chunk_key, itertools.product(*cells))
        assert folder is not None
        if absent := [key for key in keys if not os.path.exists(f"{folder.path}/{key}")]:
            self.array.store.confirm_absent(absent)
        return block if folder.locate() == folder.path else np.asarray(self.array[region])

    @cached_property
    def _reader(self) -> Any:
        """Chosen in the process that reads, since a worker may lack the client's extras."""
        return accelerated(self.array, self.folder and self.folder.path)

    def __getstate__(self) -> dict[str, Any]:
        from dtensor.io.watched import is_unfinished_zip

        # Unpickling would open the archive for writing again, which empties it.
        if is_unfinished_zip(self.array.store):
            raise TypeError(f"Close {self.name} and open it with mode='r' to use it on a cluster.")
        return {name: value for name, value in self.__dict__.items() if name != "_reader"}
