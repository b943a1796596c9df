"""A Zarr array as a stored array."""

import os
from functools import cached_property
from typing import Any

import numpy as np

from dtensor.io.distant import fetch, on_network
from dtensor.io.fast_zarr import accelerated, usable
from dtensor.io.faults import retried
from dtensor.io.plain_zarr import PlainChunks, parts
from dtensor.io.stored import Region, Stored
from dtensor.io.urls import redacted
from dtensor.kernels import buffers

_TINY = 2**18  # bytes of a chunk, below which zarrs gains more than its copy costs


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

    @cached_property
    def distant(self) -> bool:  # type: ignore[override]
        return on_network(self.folder.path) if self.folder else self._is_remote

    @property
    def scattered(self) -> bool:
        plain = (self.folder or self._is_remote) and self._plain
        return bool(plain and plain.nbytes >= _TINY)

    @property
    def _is_remote(self) -> bool:
        return getattr(self.array.store, "is_remote", False)

    def require_present(self) -> None:
        if self.folder:
            retried(lambda: self.array.store.confirm_absent([]), f"Cannot read {self.name}")

    def _read(self, region: Region) -> np.ndarray:
        folder, block = self.folder, None
        if region and all(s.step == 1 for s in region) and self.dtype.kind in "biuf":
            if self._is_remote:
                fetch(self.array, region, self._plain, block := self._blank(region))
            elif folder and folder.locate() == folder.path:
                block = self._from_folder(region, folder.path)
                block = block if folder.locate() == folder.path else None
        return np.asarray(self.array[region]) if block is None else block

    def _blank(self, region: Region) -> np.ndarray:
        return buffers.empty([rows.stop - rows.start for rows in region], self.dtype)

    def _from_folder(self, region: Region, root: str) -> np.ndarray | None:
        """None leaves the read to Zarr, which tells damage from a passing fault."""
        plain, key = self._plain, self.array.metadata.encode_chunk_key
        wanted = list(parts(region, self.chunks or ()))
        rust = (
            (plain is None or plain.nbytes < _TINY) and usable() and self._reader is not self.array
        )
        absent = []
        try:
            if rust:
                block = np.asarray(self._reader[region])
                absent = [p for p in wanted if not os.path.exists(f"{root}/{key(p.cell)}")]
            elif plain is not None and self.array.fill_value is not None:
                block = self._blank(region)
                for part in wanted:
                    try:
                        plain.load(f"{root}/{key(part.cell)}", part, block)
                    except FileNotFoundError:
                        block[part.place] = self.array.fill_value
                        absent.append(part)
            else:
                return None
        except (OSError, RuntimeError, ValueError):
            return None
        if absent:  # the folder was read behind the guard's back
            self.array.store.confirm_absent([key(part.cell) for part in absent])
        return block

    @cached_property
    def _plain(self) -> PlainChunks | None:
        return PlainChunks.of(self.array)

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
