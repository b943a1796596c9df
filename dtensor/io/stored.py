"""Arrays that stay in storage: small handles that any process can read slices through."""

import math
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from dtensor.io.faults import retried
from dtensor.io.pinned import Pinned
from dtensor.kernels.products import storage_axes

Region = tuple[slice, ...]

_MAPS = "/proc/self/maps"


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

    @property
    def distant(self) -> bool:
        """Whether requests take long to answer, so that many should be under way at once."""
        return getattr(getattr(self, "source", None), "distant", False)  # of what it wraps

    @property
    def scattered(self) -> bool:
        """Whether each chunk is an object of its own, which is decoded straight into a region."""
        return getattr(getattr(self, "source", None), "scattered", False)

    def require_present(self) -> None:
        """Raise if its local storage has gone. No values are read."""
        if isinstance(source := getattr(self, "source", None), Stored):
            source.require_present()
        elif isinstance(file := getattr(self, "file", None), Pinned):
            file.locate()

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
            where = ", ".join(f"{s.start}:{s.stop}" for s in region)
            # Each codec has its own exceptions, and none names the file.
            failure = f"Cannot read [{where}] of {self.name}"
            block = retried(lambda: self._read(region), failure, naming=Exception)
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

    header = b""
    """What the file begins with, for as long as its values are laid out as they were."""

    def __init__(
        self,
        file: Pinned,
        shape: tuple[int, ...],
        dtype: Any,
        offset: int,
        strides: tuple[int, ...],
    ) -> None:
        self.file, self.offset, self.strides = file, offset, strides
        super().__init__(file.path, shape, dtype, axes=storage_axes(strides))

    @classmethod
    def contiguous(cls, file: Pinned, shape: tuple[int, ...], dtype: Any, offset: int) -> "Mapped":
        """Values in C order."""
        strides = tuple(dtype.itemsize * math.prod(shape[n + 1 :]) for n in range(len(shape)))
        return cls(file, shape, dtype, offset, strides)

    def _read(self, region: Region) -> np.ndarray:
        shape = [len(range(s.start, s.stop, s.step)) for s in region]
        strides = [s.step * stride for s, stride in zip(region, self.strides)]
        origin = self.offset + sum(s.start * stride for s, stride in zip(region, self.strides))
        reach = [(n - 1) * stride for n, stride in zip(shape, strides)]
        start = origin + sum(r for r in reach if r < 0)
        start -= start % mmap.ALLOCATIONGRANULARITY
        stop = origin + sum(r for r in reach if r > 0) + self.dtype.itemsize
        with open(self.file.locate(), "rb", buffering=0) as file:
            file.seek(0)
            if file.read(len(self.header)) != self.header:
                raise ValueError("it has been rewritten with another shape or type.")
            pages = mmap.mmap(file.fileno(), stop - start, access=mmap.ACCESS_READ, offset=start)
        return np.ndarray(shape, self.dtype, pages, origin - start, strides)


def from_memmap(x: np.ndarray) -> Mapped | None:
    """The file behind `x`, or None unless reopening that file gives the same values."""
    root: Any = x
    while (base := getattr(root, "base", None)) is not None and not isinstance(base, mmap.mmap):
        root = base
    if base is None or not isinstance(root, np.memmap) or root.mode == "c" or not root.filename:
        return None
    path = _present_name(byte_bounds(root)[0]) or os.fspath(root.filename)
    if not os.path.isfile(path) or os.path.getsize(path) != base.size():
        return None
    offset = root.offset + x.ctypes.data - root.ctypes.data
    stored = Mapped(Pinned(path), x.shape, x.dtype, offset, x.strides)
    if not os.path.exists(_MAPS):  # then only the values can tell that the name has moved on
        sample = tuple(slice(None, None, n // 2 + 1) for n in x.shape)
        return stored if stored[sample].tobytes() == x[sample].tobytes() else None
    return stored


def _present_name(address: int) -> str | None:
    """Of the file mapped here, which Linux follows as it is renamed or deleted."""
    if os.path.exists(_MAPS):
        with open(_MAPS, "rb") as maps:
            for line in maps:
                start, stop = (int(end, 16) for end in line.split(None, 1)[0].split(b"-"))
                if start <= address < stop:
                    return os.fsdecode(line.split(None, 5)[-1].removesuffix(b"\n"))
    return None


class Reversed(Stored):
    """Another stored array with its modes in reverse, as Fortran and MATLAB write them."""

    def __init__(self, source: Stored) -> None:
        chunks = source.chunks and source.chunks[::-1]
        axes = [source.ndim - 1 - n for n in source.axes]
        super().__init__(source.name, source.shape[::-1], source.dtype, chunks, axes)
        self.source = source

    def _read(self, region: Region) -> np.ndarray:
        return self.source._read(region[::-1]).T
