"""Cutting an array into chunks to code, and into boxes of chunks to read."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from dtensor.io import Stored

_MOST, _LEAST = 5 * 2**20, 2**18  # entries in a chunk; larger ones gain little
_SIDE = 512  # a longer mode can have no learnt factor
_BOX_BYTES = 2**27
_RUN_BYTES = 2**13  # in one piece of a file without chunks


class Layout(NamedTuple):
    chunk: tuple[int, ...]
    box: tuple[int, ...]
    """Whole chunks, and whole chunks of the source, so that a pass reads nothing twice."""


def layout_of(x: Any) -> Layout:
    """For anything that `as_array` returns."""
    shape, unit = x.shape, _unit(x)
    ideal = _cut(shape, shape)
    box = [n if c == n else min(max(c // u, 1) * u, n) for n, c, u in zip(shape, ideal, unit)]
    while math.prod(box) * x.dtype.itemsize > _BOX_BYTES:
        if not (several := [m for m in range(x.ndim) if box[m] > unit[m]]):
            break
        mode = max(several, key=box.__getitem__)
        box[mode] = max(box[mode] * 7 // 8 // unit[mode], 1) * unit[mode]
    return Layout(_cut(box, shape), tuple(box))


def _unit(x: Any) -> list[int]:
    """The least that can be read at no extra cost."""
    if hasattr(x, "__dask_graph__"):
        return [max(sizes) for sizes in x.chunks]
    if isinstance(x, Stored) and x.chunks:
        return list(x.inner or x.chunks)
    unit, run = [1] * x.ndim, _RUN_BYTES // x.dtype.itemsize
    for mode in reversed(x.axes) if isinstance(x, Stored) else ():
        unit[mode] = max(min(x.shape[mode], run), 1)
        run //= x.shape[mode]
    return unit


def _cut(box: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """Chunks as near to cubes as will tile the box."""
    chunk = list(box)
    while True:
        size = math.prod(chunk)
        shorter = {m: _shorter(chunk[m], box[m], shape[m]) for m, n in enumerate(chunk) if n > 1}
        if size <= _MOST:
            shorter = {
                m: n
                for m, n in shorter.items()
                if chunk[m] > _SIDE and size // chunk[m] * n >= _LEAST
            }
        if not shorter:
            return tuple(chunk)
        mode = max(shorter, key=lambda m: chunk[m] * shorter[m])
        chunk[mode] = shorter[mode]


def _shorter(side: int, box: int, size: int) -> int:
    """The next side that tiles a box. Only at the array's end may a chunk be cut short."""
    parts = -(-box // side)
    if box < size:
        return box // next(n for n in range(parts + 1, box + 1) if box % n == 0)
    even = -(-box // (parts + 1 + parts // 16))
    rounded = -(-even // 8) * 8  # keeps to the blocks of pictures
    return min(rounded if 32 < rounded < side else even, side - 1)
