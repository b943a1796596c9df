"""Arrays that stay in storage: small handles that any process can read slices through."""

import math
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from dtensor.io.fast_zarr import accelerated
from dtensor.kernels.products import storage_axes

Region = tuple[slice, ...]


class Stored(ABC):
    """An array in storage, read a region at a time. It pickles without its data.

    Attributes
    ----------
    name : str
        Where the array is, for messages.
    shape, dtype, ndim
        As for an ndarray. The byte order is the stored one.
    chunks : tuple of int, or None
        The shape of a storage chunk (of a shard, if sharded); None if contiguous.
    inner : tuple of int, or None
        The shape of the chunks inside a shard, which can be read one by one.
    axes : tuple of int
        The modes, from the slowest to the fastest varying in storage.
    """

    inner: tuple[int, ...] | None = None

    def __init__(
        self,
        name: str,
        shape: Iterable[int],
        dtype: Any,
        chunks: Iterable[int] | None = None,
        axes: Iterable[int] | None = None,
    ) -> None:
        self.name = name
        self.shape = tuple(map(int, shape))
        self.ndim = len(self.shape)
        self.dtype = np.dtype(dtype)
        self.chunks = None if chunks is None else tuple(map(int, chunks))
        self.axes = tuple(range(self.ndim) if axes is None else axes)

    def __getitem__(self, key: Any) -> np.ndarray:
        """Read a region. The result may be read-only, and need not be contiguous."""
        key = key if isinstance(key, tuple) else (key,)
        key += (slice(None),) * (self.ndim - len(key))
        # Dask merges a later selection into the read, so integers and steps arrive here too.
        picked = [range(n)[k] for n, k in zip(self.shape, key, strict=True)]
        spans = [range(p, p + 1) if isinstance(p, int) else p for p in picked]
        if all(spans):
            forward = [s if s.step > 0 else s[::-1] for s in spans]
            region = tuple(slice(s[0], s[-1] + 1, s.step) for s in forward)
            try:
                block = self._read(region)
            except MemoryError:
                raise
            except Exception as error:  # each codec has its own exceptions, and none names the file
                where = ", ".join(f"{s.start}:{s.stop}" for s in region)
                raise OSError(f"Cannot read [{where}] of {self.name}: {error}") from error
        else:
            block = np.empty([len(s) for s in spans], self.dtype)
        rest = [0 if isinstance(p, int) else slice(None, None, np.sign(p.step)) for p in picked]
        return block[(*rest, ...)]

    @abstractmethod
    def _read(self, region: Region) -> np.ndarray:
        """Read one non-empty, ascending, in-bounds slice per mode."""

    def __repr__(self) -> str:
        return f"<Stored {self.name} shape={self.shape} dtype={self.dtype} chunks={self.chunks}>"


class Mapped(Stored):
    """Raw values in a local file; `offset` is the byte at which entry (0, ..., 0) starts.

    Each read makes its own mapping, so its pages leave resident memory with the result.
    """

    def __init__(
        self, path: str, shape: tuple[int, ...], dtype: Any, offset: int, strides: tuple[int, ...]
    ) -> None:
        self.path, self.offset, self.strides = os.path.abspath(path), offset, strides
        super().__init__(self.path, shape, dtype, axes=storage_axes(strides))

    @classmethod
    def contiguous(cls, path: str, shape: tuple[int, ...], dtype: Any, offset: int) -> "Mapped":
        """Values in C order."""
        strides = tuple(dtype.itemsize * math.prod(shape[n + 1 :]) for n in range(len(shape)))
        return cls(path, shape, dtype, offset, strides)

    def _read(self, region: Region) -> np.ndarray:
        shape = [len(range(s.start, s.stop, s.step)) for s in region]
        strides = [s.step * stride for s, stride in zip(region, self.strides)]
        origin = self.offset + sum(s.start * stride for s, stride in zip(region, self.strides))
        reach = [(n - 1) * stride for n, stride in zip(shape, strides)]
        start = origin + sum(r for r in reach if r < 0)
        start -= start % mmap.ALLOCATIONGRANULARITY
        stop = origin + sum(r for r in reach if r > 0) + self.dtype.itemsize
        with open(self.path, "rb") as file:
            pages = mmap.mmap(file.fileno(), stop - start, access=mmap.ACCESS_READ, offset=start)
        return np.ndarray(shape, self.dtype, pages, origin - start, strides)


def from_memmap(x: np.ndarray) -> Mapped | None:
    """The file behind `x`, or None unless reopening that file gives the same values."""
    root: Any = x
    while (base := getattr(root, "base", None)) is not None and not isinstance(base, mmap.mmap):
        root = base
    if base is None or not isinstance(root, np.memmap) or root.mode == "c" or not root.filename:
        return None
    path = os.fspath(root.filename)
    if not os.path.isfile(path) or _unlinked(byte_bounds(root)[0]):
        return None
    offset = root.offset + x.ctypes.data - root.ctypes.data
    return Mapped(path, x.shape, x.dtype, offset, x.strides)


def _unlinked(address: int) -> bool:
    """Whether the file mapped here was deleted, as when another file took its name (Linux)."""
    if not os.path.exists("/proc/self/maps"):
        return False
    with open("/proc/self/maps", "rb") as maps:
        spans = [line.split()[0].split(b"-") for line in maps if line.endswith(b"(deleted)\n")]
    return any(int(start, 16) <= address < int(stop, 16) for start, stop in spans)


class Reversed(Stored):
    """Another stored array with its modes in reverse, as Fortran and MATLAB write them."""

    def __init__(self, source: Stored) -> None:
        chunks = source.chunks and source.chunks[::-1]
        axes = [source.ndim - 1 - n for n in source.axes]
        super().__init__(source.name, source.shape[::-1], source.dtype, chunks, axes)
        self.source = source

    def _read(self, region: Region) -> np.ndarray:
        return self.source._read(region[::-1]).T


class ZarrArray(Stored):
    """A Zarr array in any store."""

    def __init__(self, array: Any) -> None:
        import zarr
        from zarr.storage import LocalStore, ZipStore

        store = array.store
        if type(store) is LocalStore and not store.root.is_absolute():
            store = LocalStore(store.root.absolute(), read_only=True)
        elif type(store) is ZipStore and store.read_only:
            store = ZipStore(store.path.absolute(), mode="r")
        if store is not array.store:
            version = array.metadata.zarr_format
            array = zarr.open_array(store, path=array.path, mode="r", zarr_format=version)
        self.array = array
        axes = range(array.ndim)[:: -1 if array.order == "F" else 1]
        name = f"the Zarr array {array.store_path}"
        super().__init__(name, array.shape, array.dtype, array.shards or array.chunks, axes)
        self.inner = array.chunks if array.shards else None

    def _read(self, region: Region) -> np.ndarray:
        strided = any(rows.step != 1 for rows in region)
        return np.asarray((self.array if strided else self._reader)[region])

    @cached_property
    def _reader(self) -> Any:
        """Chosen in the process that reads, since a worker may lack the client's extras."""
        return accelerated(self.array)

    def __getstate__(self) -> dict[str, Any]:
        from zarr.storage import ZipStore

        # Unpickling would open the archive for writing again, which empties it.
        if isinstance(self.array.store, ZipStore) and not self.array.store.read_only:
            raise TypeError(f"Close {self.name} and open it with mode='r' to use it on a cluster.")
        return {name: value for name, value in self.__dict__.items() if name != "_reader"}


class Hdf5Dataset(Stored):
    """An h5py dataset: read through the caller's handle while that is open, else by file name."""

    def __init__(self, dataset: Any) -> None:
        file = dataset.file
        if file.mode != "r":
            file.flush()  # other processes see only what has reached the file
        self.dataset, self.key, self.path = dataset, dataset.name, _hdf5_path(file)
        name = f"the HDF5 dataset {self.key} in {self.path or file.filename}"
        super().__init__(name, dataset.shape, dataset.dtype, dataset.chunks)

    def _read(self, region: Region) -> np.ndarray:
        with self._opened() as dataset:
            return np.asarray(dataset[region])

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import h5py

        if self.dataset:  # false once its file is closed
            yield self.dataset
            return
        advice = "Close the file, and give its path or a dataset opened from it with mode 'r'."
        if self.path is None or self.key is None:
            raise OSError(f"it cannot be opened again by name. {advice}")
        try:
            file = h5py.File(self.path, "r")
        except BlockingIOError:  # the caller holds it open for writing, and has flushed it
            try:
                file = h5py.File(self.path, "r", locking=False)
            except OSError as error:
                raise OSError(f"the file is open for writing. {advice}") from error
        with file:
            yield file[self.key]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"dataset": None}


def _hdf5_path(file: Any) -> str | None:
    """The absolute path that leads to this very file, if there is one."""
    path = os.path.abspath(file.filename)
    if file.driver in ("core", "fileobj") or not os.path.isfile(path):
        return None
    if file.driver == "sec2" and os.name == "posix":
        same = os.path.samestat(os.fstat(file.id.get_vfd_handle()), os.stat(path))
        return path if same else None
    return path


class LazyVariable(Stored):
    """An xarray variable that its backend reads, unpacks and masks on demand."""

    def __init__(self, variable: Any, name: str | None = None) -> None:
        encoding = variable.encoding
        sizes = encoding.get("preferred_chunks", {})  # by dimension, in storage order
        inner, sizes = sizes, dict(zip(sizes, encoding.get("shards") or sizes.values()))
        chunks = axes = None
        if sizes and set(variable.dims) <= set(sizes):
            chunks = [sizes[dim] for dim in variable.dims]
            self.inner = tuple(inner[dim] for dim in variable.dims)
            axes = [variable.dims.index(dim) for dim in sizes if dim in variable.dims]
        name = name or encoding.get("source", "the xarray variable")
        super().__init__(name, variable.shape, variable.dtype, chunks, axes)
        self.variable = variable

    def _read(self, region: Region) -> np.ndarray:
        return self.variable[region].values
