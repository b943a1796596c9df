"""Numba, without fast mathematics: a decoder must round exactly as its encoder did."""

from contextlib import suppress
from typing import Any

from numba import njit

from dtensor.kernels.compiled import _Cache


def jit(function: Any) -> Any:
    compiled: Any = njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # no folder is writable
        compiled._cache = _Cache(function)
    return compiled
