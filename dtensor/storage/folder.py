"""A folder on a local disk or behind an fsspec URL, with the few operations that a bundle needs."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.local import LocalFileSystem
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore

from dtensor.io.faults import retried
from dtensor.io.urls import redacted
from dtensor.options import Location

StorageOptions = Mapping[str, Any] | None


class Folder:
    """Names are relative to the folder, and separated by "/".

    Every fault of storage or the network is an `OSError`, and reads are retried first.
    """

    def __init__(self, path: Location, storage_options: StorageOptions = None) -> None:
        self.name = os.fspath(path)
        """As given, with any credentials. Show `str(folder)` instead."""
        if not self.name:
            raise ValueError("The path is empty.")
        if "://" in self.name:
            connect = partial(fsspec.url_to_fs, self.name, **(storage_options or {}))
            self.fs, self.root = retried(connect, f"Cannot open {self}")
        else:
            self.fs = LocalFileSystem()
            self.root = Path(self.name).expanduser().resolve().as_posix()
        self.is_local = isinstance(self.fs, LocalFileSystem)
        self.fs.invalidate_cache()

    def __str__(self) -> str:
        return redacted(self.name) if "://" in self.name else self.name

    def _full(self, name: str) -> str:
        return f"{self.root.rstrip('/')}/{name}"

    def _ask(self, question: Callable[[], Any]) -> Any:
        """The answer, or `None` if the path is absent."""
        try:
            return retried(question, f"Cannot read {self}")
        except OSError as error:
            absent = isinstance(error, FileNotFoundError)
            if absent or isinstance(error.__cause__, NotADirectoryError | IsADirectoryError):
                return None
            raise

    def kind(self) -> str | None:
        """What is at the path: "file", "directory" or `None`. fsspec's own tests hide faults."""
        return self._ask(lambda: self.fs.info(self.root)["type"])

    def entries(self) -> list[str]:
        """The names directly inside; none if the folder does not exist."""
        if self.kind() in (None, "file"):
            return []
        found = (e.rstrip("/") for e in self._ask(lambda: self.fs.ls(self.root, False)) or ())
        return [entry.rpartition("/")[2] for entry in found if entry != self.root]

    def read(self, name: str) -> bytes | None:
        """A file's content, or `None` if there is no such file."""
        return self._ask(lambda: self.fs.cat_file(self._full(name)))

    def store(self, name: str, *, read_only: bool) -> Store:
        """A subfolder as a Zarr store."""
        if self.is_local:
            return LocalStore(self._full(name), read_only=read_only)
        fs = AsyncFileSystemWrapper(self.fs, asynchronous=True)
        return FsspecStore(fs, read_only, self._full(name))

    def replace(self, name: str, content: bytes, *, scratch: str) -> None:
        """Replace a file in one step, once everything in the subfolder `scratch` is durable."""
        if not self.is_local:
            self.fs.pipe_file(self._full(name), content)  # object stores put whole objects
            return
        draft = Path(self._full(scratch), f"zarr.{uuid.uuid4().hex}.partial")
        draft.write_bytes(content)
        for path in [*draft.parent.rglob("*"), draft.parent, Path(self.root)]:
            _flush(path)
        draft.replace(self._full(name))
        _flush(Path(self.root))

    def files(self, name: str) -> list[str]:
        """The files at any depth in a subfolder."""
        self.fs.invalidate_cache()
        found = self._ask(lambda: self.fs.find(self._full(name))) or ()
        return [file.removeprefix(self._full("")) for file in found]

    def remove(self, name: str) -> None:
        """Delete a file."""
        retried(lambda: self.fs.rm_file(self._full(name)), f"Cannot write {self}", pauses=())

    def prune(self, name: str) -> None:
        """Delete a subfolder and those in it, as far as they are empty."""
        if self.is_local:
            for directory, _, _ in os.walk(self._full(name), topdown=False):
                with suppress(OSError):
                    os.rmdir(directory)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Create the folder, and keep other writers waiting where the file system has locks."""
        if self.is_local:
            os.makedirs(self.root, exist_ok=True)
        if not self.is_local or os.name != "posix":
            yield
            return
        import fcntl

        descriptor = os.open(self.root, os.O_RDONLY)
        try:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def check_writable(path: Path) -> None:
    """Refuse a local folder that can be neither created nor written in."""
    nearest = next(p for p in (path, *path.parents) if p.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"Cannot write in {path}: {nearest} is a file.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"There is no permission to write in {nearest}.")


def _flush(path: Path) -> None:
    if path.is_dir():
        with suppress(OSError):  # not every file system can flush a directory
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    else:
        with path.open("rb+") as file:
            os.fsync(file.fileno())
