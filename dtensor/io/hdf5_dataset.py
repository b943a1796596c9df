"""An h5py dataset as a stored array, with the other files that hold its values."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from dtensor.io.extras import require
from dtensor.io.pinned import Pinned
from dtensor.io.stored import Mapped, Region, Stored

_ADVICE = "Close the file, and give its path or a dataset opened from it with mode 'r'."


class _Part(NamedTuple):
    """Another file that a dataset refers to. HDF5 reads fill values or zeros for what it lacks."""

    name: str
    file: Pinned
    source: "Hdf5Dataset | None" = None
    """Of a virtual dataset; else the file holds raw values."""
    bounds: Any = None
    """The first and last index that the source fills, if they are known."""
    size: int = 0


class Hdf5Dataset(Stored):
    """Read through the caller's handle while that is open, else by opening its file again."""

    def __init__(self, dataset: Any, *, borrowed: bool = True) -> None:
        """A dataset that is not `borrowed` is our own, and its file is about to be closed."""
        file = dataset.file
        self.writable = file.mode != "r"
        if self.writable:
            file.flush()  # other processes see only what has reached the file
        self.dataset, self.key = dataset if borrowed else None, dataset.name
        self.path, self.file = os.path.abspath(file.filename), _pinned(file)
        name = f"the HDF5 dataset {self.key} in {self.path if self.file else file.filename}"
        super().__init__(name, dataset.shape, dataset.dtype, dataset.chunks)
        self.parts = [*self._sources(dataset), *self._raw_files(dataset)]
        # Contiguous plain values are mapped, since h5py reads on one thread at a time.
        self.mapped = None
        if self.file and not (borrowed or self.writable or self.parts) and _is_plain(dataset):
            offset = dataset.id.get_offset()
            self.mapped = Mapped.contiguous(self.file, self.shape, self.dtype, offset)

    def _read(self, region: Region) -> np.ndarray:
        if self.mapped and not self.mapped.file.modified():
            return self.mapped._read(region)
        self._confirm_parts(region)
        with self._opened() as dataset:
            try:
                block = np.asarray(dataset[region])
            except OSError as error:  # without a system error it is damage, which will not pass
                raise (error if error.errno else ValueError(error)) from None
        self._confirm_parts(region)
        return block

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import h5py

        if self.dataset:  # false once its file is closed
            descriptor = None if self.writable else _descriptor(self.dataset.file)
            if self.file and descriptor and os.fstat(descriptor).st_size < self.file.size:
                raise EOFError("the file was truncated after it was opened.")
            yield self.dataset
            return
        if self.file is None or self.key is None:
            raise ValueError(f"it cannot be opened again by name. {_ADVICE}")
        with ExitStack() as stack:
            if self.parts or self.file.locate() == self.file.path:
                self.file.require_in_place()
                where: Any = self._route()
            else:
                where = stack.enter_context(open(self.file.locate(), "rb"))
            try:
                file = h5py.File(where, "r")
            except BlockingIOError:  # the caller holds it open for writing, and has flushed it
                try:
                    file = h5py.File(where, "r", locking=False)
                except OSError as error:
                    raise ValueError(f"the file is open for writing. {_ADVICE}") from error
            except OSError as error:
                raise OSError(f"{self.path}: {error}") from error
            if (dataset := stack.enter_context(file).get(self.key)) is None:
                raise FileNotFoundError(f"{self.key} is no longer in {self.path}.")
            grown = [n >= m for n, m in zip(dataset.shape, self.shape, strict=True)]
            if dataset.dtype != self.dtype or not all(grown):
                raise ValueError(f"{self.path} has been rewritten with another shape or type.")
            yield dataset

    def _route(self) -> str:
        """The name that it was opened by, since HDF5 looks for its parts beside that name."""
        if self.file is None or os.path.realpath(self.path) == self.file.path:
            return self.path
        return self.file.path

    def _find(self, name: str, virtual: bool) -> str:
        """The file that HDF5 takes `name` for, in this process."""
        beside = os.path.dirname(self._route())
        prefix = os.environ.get("HDF5_VDS_PREFIX" if virtual else "HDF5_EXTFILE_PREFIX", "")
        prefixes = prefix.replace("${ORIGIN}", beside).split(os.pathsep)
        places = [os.path.join(prefixes[0], name)]
        if virtual:
            resolved = os.path.dirname(os.path.realpath(self.path))
            folders = [*filter(None, prefixes), beside, "", resolved]
            short = os.path.basename(name) if os.path.isabs(name) else name
            places = [name] * os.path.isabs(name) + [os.path.join(f, short) for f in folders]
        if found := next(filter(os.path.isfile, places), None):
            return found
        raise FileNotFoundError(f"The values of {self.name} are in {name}, which is absent.")

    def _sources(self, dataset: Any) -> Iterator[_Part]:
        h5py, seen = require("h5py", "files"), {}
        layout = dataset.id.get_create_plist()
        for n in range(layout.get_virtual_count() if dataset.is_virtual else 0):
            name, key = layout.get_virtual_filename(n), layout.get_virtual_dsetname(n)
            if "%b" in name + key:  # a pattern: the files that exist give the dataset its shape
                continue
            name, key = name.replace("%%", "%"), key.replace("%%", "%")
            if (name, key) not in seen:
                with ExitStack() as stack:
                    file = dataset.file
                    if name != ".":
                        file = stack.enter_context(hdf5_file(self._find(name, True)))
                    if not isinstance(source := file.get(key), h5py.Dataset):
                        raise FileNotFoundError(
                            f"The values of {self.name} are in {key} of {name}, which is absent."
                        )
                    seen[name, key] = _pinned(file), Hdf5Dataset(source, borrowed=False)
            pinned, source = seen[name, key]
            if pinned is not None:
                space = layout.get_virtual_vspace(n)
                yield _Part(name, pinned, source, _bounds(space))

    def _raw_files(self, dataset: Any) -> Iterator[_Part]:
        left = math.prod(self.shape) * self.dtype.itemsize
        for name, offset, size in dataset.external or ():
            if (used := min(size, left)) > 0:
                yield _Part(name, Pinned(self._find(name, False)), size=offset + used)
            left -= used

    def _confirm_parts(self, region: Region | None = None) -> None:
        for name, file, source, bounds, size in self.parts:
            spans = zip(region, *bounds) if region and bounds else ()
            if any(rows.stop <= first or last < rows.start for rows, first, last in spans):
                continue
            if name != ".":
                file.require_in_place()
                if os.path.realpath(self._find(name, source is not None)) != file.path:
                    raise file.replaced()
            if source is None and (found := os.path.getsize(file.path)) < size:
                raise EOFError(f"{file.path} is truncated: it has {found:,} bytes of {size:,}.")
            if source is not None:
                if name != "." and source.file and source.file.modified():
                    with source._opened():  # it raises if the dataset has gone or shrunk
                        pass
                source._confirm_parts()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"dataset": None}


def hdf5_file(path: str | os.PathLike[str]) -> Any:
    try:
        return require("h5py", "files").File(path, "r")
    except OSError as error:
        raise ValueError(f"Cannot open the HDF5 file {path}: {error}") from error


def _descriptor(file: Any) -> int | None:
    return file.id.get_vfd_handle() if file.driver == "sec2" and os.name == "posix" else None


def _pinned(file: Any) -> Pinned | None:
    descriptor = _descriptor(file)
    named = file.driver not in ("core", "fileobj") and os.path.isfile(file.filename)
    return Pinned(file.filename, descriptor) if descriptor or named else None


def _is_plain(dataset: Any) -> bool:
    if dataset.dtype.kind not in "iuf" or not dataset.id.get_storage_size():
        return False
    native = require("h5py", "files").h5t.py_create(dataset.dtype)
    return bool(dataset.id.get_offset()) and dataset.id.get_type() == native


def _bounds(space: Any) -> Any:
    try:
        return space.get_select_bounds()
    except (RuntimeError, ValueError):  # an unlimited selection has none
        return None
