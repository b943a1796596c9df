"""Telling an absent Zarr chunk, which holds the fill value, from an absent store."""

import json
import os
from pathlib import Path
from typing import Any

import zarr
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath, WrapperStore, ZipStore

from dtensor.io.pinned import Pinned
from dtensor.io.urls import redacted


def watched(array: Any) -> Any:
    """The same Zarr array, but raising where Zarr would read a lost store as its fill value."""
    store = array.store
    if isinstance(store, Watched) or is_unfinished_zip(store):
        return array
    guard = Watched(array)
    path = StorePath(guard, "" if guard.folder else array.path)
    return zarr.Array(zarr.AsyncArray(array.metadata, path))


def is_unfinished_zip(store: Any) -> bool:
    return isinstance(store, ZipStore) and not store.read_only


class Watched(WrapperStore[Any]):
    """The store of one array. A local one is pinned, and a folder is rooted at the array."""

    def __init__(self, array: Any) -> None:
        store, self.shape = array.store, array.shape
        self.name = redacted(array.store_path)
        self.folder = self.archive = None
        self.document = "zarr.json" if array.metadata.zarr_format == 3 else ".zarray"
        if type(store) is LocalStore:
            self.folder = Pinned(store.root / array.path)
        elif type(store) is FsspecStore and type(vars(store.fs).get("sync_fs")) is LocalFileSystem:
            self.folder = Pinned(Path(store.path, array.path))
        else:
            self.document = f"{array.path}/{self.document}".lstrip("/")
            if type(store) is ZipStore:
                file = getattr(getattr(store, "_zf", None), "fp", None)
                self.archive = Pinned(store.path, file and file.fileno())
                store = store if file else None
        self._given, self._process = None if self.folder else store, os.getpid()
        self.is_remote = not (self.folder or self.archive or type(store) is MemoryStore)

    @property
    def _store(self) -> Any:  # type: ignore[override]
        if self.folder:
            return LocalStore(self.folder.locate(), read_only=True)
        if self.archive and self._process != os.getpid():  # forks share a position in the file
            self._given, self._process = None, os.getpid()
        if self.archive and not (self._given and getattr(self._given, "_zf", None).fp):  # type: ignore[union-attr]
            store = ZipStore(self.archive.locate(), mode="r")
            store._sync_open()
            self._given = store
        return self._given

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if self.archive and not os.path.exists(self.archive.path):
            self.archive.locate()
        value = await self._store.get(key, prototype, byte_range)
        if value is None and self.folder:
            self.confirm_absent([key])
        elif value is None:
            document = await _uncached(self._store).get(self.document, prototype)
            self._confirm(None if document is None else document.to_bytes())
        return value

    def confirm_absent(self, keys: list[str]) -> None:
        """Raise unless these chunks, which a local folder lacks, were just never written."""
        assert self.folder is not None
        root = Path(self.folder.locate())
        for part in {part for key in keys for part in (Path(key), *Path(key).parents)}:
            if (root / part).is_symlink() and not (root / part).exists():
                target = os.readlink(root / part)
                raise FileNotFoundError(f"{part} of {self} links to {target}, which is absent.")
        document = root / self.document
        self._confirm(document.read_bytes() if document.exists() else None)

    def _confirm(self, document: bytes | None) -> None:
        if document is None:
            raise FileNotFoundError(f"The store {self} was moved, deleted or unmounted.")
        shape = json.loads(document).get("shape", ())
        if len(shape) != len(self.shape) or any(n < m for n, m in zip(shape, self.shape)):
            raise FileNotFoundError(f"{self} had shape {self.shape}, and now has {tuple(shape)}.")

    def __getstate__(self) -> dict[str, Any]:
        # A ZipStore opens its file as it is unpickled, on the scheduler too.
        return self.__dict__ | ({"_given": None} if self.archive else {})

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__


def _uncached(store: Any) -> Any:
    """A cache, as of "simplecache::s3://...", would vouch for a store that is gone."""
    fs = getattr(store, "fs", None)
    if not isinstance(cache := getattr(fs, "sync_fs", fs), CachingFileSystem):
        return store
    if not ((fs := cache.fs).async_impl and fs.asynchronous):
        fs = AsyncFileSystemWrapper(fs, asynchronous=True)
    return FsspecStore(fs, True, store.path)
