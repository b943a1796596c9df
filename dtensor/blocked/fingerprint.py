"""Telling tensors apart by content that is cheap to read."""

import hashlib
from typing import Any

import numpy as np

from dtensor.blocked.blocks import plain
from dtensor.blocked.graph import Scheduler
from dtensor.blocked.journal import agree, marks
from dtensor.blocked.sources import Source
from dtensor.kernels.products import Array
from dtensor.kernels.sparse import Entries

_MOST_CHUNKS = 8
_GOLDEN = 0.6180339887498949  # its multiples spread evenly, and follow no row of the chunk grid


class OtherData(ValueError):
    """A read gave other values than an earlier one of the same fit."""


def layout(source: Source) -> dict[str, Any]:
    """What shows without a read."""
    found: dict[str, Any] = {"shape": source.shape, "dtype": source.dtype.name}
    if not source.local:
        chunks = (np.diff(edges).tolist() for edges in source.edges)
        found["chunks"] = tuple(c[0] if set(c[:-1]) <= {max(c)} else tuple(c) for c in chunks)
    return found


def content(source: Source) -> str | Array:
    """A hash of a tensor in memory. Else marks of a few chunks, which a generator may round."""
    if source.local:
        digest = hashlib.sha256()
        values = source.read(tuple(slice(0, n) for n in source.shape))
        for piece in [values] if source.sparse else np.lib.Arrayterator(values, 2**21):
            for array in _arrays(piece):
                digest.update(np.ascontiguousarray(array).view(np.uint8).data)
        return digest.hexdigest()
    grid = [len(edges) - 1 for edges in source.edges]
    total = int(np.prod(grid))
    picked = (np.arange(min(1 + total // 32, _MOST_CHUNKS)) * _GOLDEN % 1 * total).astype(int)
    boxes = [
        tuple(slice(*edges[i : i + 2].tolist()) for edges, i in zip(source.edges, cell))
        for cell in zip(*np.unravel_index(picked, grid))
    ]
    return np.concatenate(Scheduler(source).each(_marks, boxes, "dtensor_fingerprint"))


def same_content(saved: Any, content: str | Array, source: Source) -> bool:
    if isinstance(content, str):
        return saved == content
    return agree(np.array(saved), content, 1e-5 if source.dtype.itemsize < 8 else 1e-11)


def _arrays(values: Any) -> list[Array]:
    block = plain(values)
    return [*block.coords, block.data] if isinstance(block, Entries) else [block]


def _marks(values: Any) -> Array:
    return np.array([marks(array) for array in _arrays(values)])
