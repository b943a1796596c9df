"""A local file or folder, known by what it is and not only by its name."""

import errno
import os
import socket
import stat
import weakref
import zlib
from typing import Any

_MOST_HELD = 128  # descriptors, of the 256 or 1024 that a process commonly gets
_END_BYTES = 2**16
_holders: "weakref.WeakSet[Pinned]" = weakref.WeakSet()


class Pinned:
    """What `path` names now, or what `descriptor` is open on, which was once named `path`."""

    def __init__(self, path: str | os.PathLike[str], descriptor: int | None = None) -> None:
        self.path, self.host = os.path.realpath(path), socket.gethostname()
        status = os.stat(self.path if descriptor is None else descriptor)
        self.identity, self.size = (status.st_dev, status.st_ino), status.st_size
        self._modified, self._held = status.st_mtime_ns, None
        named = os.path.exists(self.path) and os.path.samestat(status, os.stat(self.path))
        self._ends = _ends(self.path) if named else None
        if named and os.name == "posix" and len(_holders) < _MOST_HELD:
            # Holding it keeps it readable, and its inode from being given to another file.
            self._held = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._held)
            _holders.add(self)

    def locate(self) -> str:
        """A path that leads to it from this process."""
        if not os.path.exists(self.path):
            reason = f"Moved, deleted or not mounted on {socket.gethostname()}"
            raise FileNotFoundError(errno.ENOENT, reason, self.path)
        if self.in_place():
            return self.path
        if self._held is not None and os.path.exists(held := f"/dev/fd/{self._held}"):
            return held
        raise self.replaced()

    def in_place(self) -> bool:
        """Whether its name still leads to it or, on another machine, to a copy."""
        status = os.stat(self.path)
        if socket.gethostname() == self.host:
            return (status.st_dev, status.st_ino) == self.identity
        return status.st_ino == self.identity[1] or _ends(self.path) == self._ends

    def require_in_place(self) -> None:
        if self.locate() != self.path:
            raise self.replaced()

    def replaced(self) -> OSError:
        return FileNotFoundError(f"{self.path} is no longer what was opened under that name.")

    def modified(self) -> bool:
        status = os.stat(self.locate())
        return (status.st_size, status.st_mtime_ns) != (self.size, self._modified)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_held": None}


def _ends(path: str) -> tuple[int, ...]:
    """A file's size and a checksum of both its ends. Inodes mean nothing between machines."""
    if not stat.S_ISREG((status := os.stat(path)).st_mode):
        return ()
    with open(path, "rb", buffering=0) as file:
        head = file.read(_END_BYTES)
        file.seek(max(status.st_size - _END_BYTES, 0))
        return status.st_size, zlib.crc32(head + file.read(_END_BYTES))
