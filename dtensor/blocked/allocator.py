"""Letting a worker reuse one tile's memory for the next.

Dask starts workers with a setting that makes glibc return freed memory at once. Every tile then
faults its pages in anew, which can take as long as the rest of its task. That setting is lifted
while tiles keep coming, and only if it is Dask's own.
"""

import ctypes
import threading
import time
from functools import cache
from typing import Any

_TRIM, _MMAP = -1, -3  # mallopt's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD
_DASKS = {_TRIM: 65536, _MMAP: 2**17}
_LIFTED = {_TRIM: 2**26, _MMAP: 2**25}  # as far as glibc raises them by itself
_IDLE_SECONDS = 2.0

_lifted = threading.Lock()
_last_tile = 0.0


@cache
def _libc() -> Any:
    try:
        with open("/proc/self/environ", "rb") as file:  # glibc read it as the process began
            settings = [s for s in file.read().split(b"\0") if s.startswith(b"MALLOC_")]
    except OSError:
        return None
    libc = ctypes.CDLL(None)
    ours = settings == [b"MALLOC_TRIM_THRESHOLD_=%d" % _DASKS[_TRIM]]
    return libc if ours and hasattr(libc, "malloc_trim") else None


def reuse_pages() -> None:
    global _last_tile
    if _libc() is not None:
        _last_tile = time.monotonic()
        if _lifted.acquire(blocking=False):
            threading.Thread(target=_lift_until_idle, daemon=True).start()


def _lift_until_idle() -> None:
    for setting in _LIFTED.items():
        _libc().mallopt(*setting)
    while (left := _last_tile + _IDLE_SECONDS - time.monotonic()) > 0:
        time.sleep(left)
    for setting in _DASKS.items():
        _libc().mallopt(*setting)
    _libc().malloc_trim(0)
    _lifted.release()
