"""Large arrays whose memory the next tile can use again.

Fresh pages can cost as much as the arithmetic on them, and a Dask worker's allocator gives back
all that is freed at once.
"""

import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_LEAST = 2**17  # bytes; the allocator reuses smaller blocks itself
_PAGE = 4096  # some processors copy from a file three times as slowly to just past a page's start


class _Pool:
    def __init__(self) -> None:
        self.free: list[NDArray[Any]] = []
        self._taking = threading.Lock()

    def take(self, nbytes: int) -> NDArray[Any]:
        with self._taking:  # buffers come back at any time, but only to the end of the list
            sizes = [len(buffer) for buffer in self.free[:]]
            if ample := [size for size in sizes if nbytes <= size <= 2 * nbytes]:
                return self.free.pop(sizes.index(min(ample)))
            if outgrown := [size for size in sizes if nbytes / 4 <= size < nbytes]:
                del self.free[sizes.index(max(outgrown))]
        return _aligned(nbytes)


def _aligned(nbytes: int) -> NDArray[Any]:
    buffer = np.empty(nbytes + _PAGE, np.uint8)
    return buffer[-buffer.ctypes.data % _PAGE :][:nbytes]


_pool: ContextVar[_Pool | None] = ContextVar("buffers", default=None)


@contextmanager
def reusing() -> Iterator[None]:
    """Within this, `empty` recycles memory. All of it is given up at the end."""
    token = _pool.set(_Pool())
    try:
        yield
    finally:
        _pool.reset(token)


def empty(shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """`np.empty`. Its memory is handed out again only once no view of it is left."""
    pool, dtype, count = _pool.get(), np.dtype(dtype), math.prod(shape)
    if count * dtype.itemsize < _LEAST or dtype.hasobject:
        return np.empty(shape, dtype)
    if pool is None:
        return _aligned(count * dtype.itemsize).view(dtype).reshape(shape)
    buffer = pool.take(count * dtype.itemsize)
    # Through a memoryview, so that NumPy makes this array the base of every view.
    array = np.frombuffer(buffer.data, dtype, count)
    weakref.finalize(array, _give_back, weakref.ref(pool), buffer)
    return array.reshape(shape)


def _give_back(owner: "weakref.ref[_Pool]", buffer: NDArray[Any]) -> None:
    if (pool := owner()) is not None:
        pool.free.append(buffer)
