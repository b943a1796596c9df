"""Putting the chunks of a dask array together into a tile."""

import itertools
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dtensor.io.coordinates import from_scipy, is_scipy_sparse
from dtensor.kernels import buffers
from dtensor.kernels.products import Array, Box
from dtensor.kernels.sparse import Entries


def join(chunks: list[Any], edges: list[Array]) -> Array | Entries:
    """`chunks` come in C order, and `edges` say where they begin and end in the tile."""
    shape = tuple(int(e[-1]) for e in edges)
    chunks = [from_scipy(chunk) if is_scipy_sparse(chunk) else chunk for chunk in chunks]
    if all(hasattr(chunk, "asformat") for chunk in chunks):
        parts = [Entries.of(chunk) for chunk in chunks]
        corners = list(itertools.product(*(e[:-1].tolist() for e in edges)))
        coords = [
            np.concatenate([p.coords[m].astype(np.int64) + c[m] for p, c in zip(parts, corners)])
            for m in range(len(edges))
        ]
        data = np.concatenate([part.data for part in parts])
        return Entries(coords, data, shape, parts[0].absent_missing)
    chunks = [chunk.todense() if hasattr(chunk, "asformat") else chunk for chunk in chunks]
    cuts = [list(itertools.starmap(slice, itertools.pairwise(e.tolist()))) for e in edges]
    pairs = list(zip(itertools.product(*cuts), chunks))
    if all(_lies_at(chunk, box, chunks[0]) for box, chunk in pairs):
        return as_strided(chunks[0], shape, chunks[0].strides, writeable=False)
    masked = any(isinstance(chunk, np.ma.MaskedArray) for chunk in chunks)
    # Dask does not hold a chunk to its array's dtype.
    dtype = np.result_type(*{np.asarray(chunk).dtype for chunk in chunks})
    tile = (np.ma if masked else buffers).empty(shape, dtype)
    for box, chunk in pairs:
        tile[box] = chunk
    return tile


def cropped(chunk: Any, box: Box) -> Any:
    """A copy of a part, so that the chunk can go."""
    return chunk[box].copy()


def _lies_at(chunk: Any, box: Box, first: Any) -> bool:
    """Whether it is the window `box` of an array that begins with `first`, as from `from_array`."""
    if type(chunk) is not np.ndarray or chunk.base is None or chunk.base is not first.base:
        return False
    offset = sum(rows.start * stride for rows, stride in zip(box, first.strides))
    layout = tuple(rows.stop - rows.start for rows in box), first.strides, first.dtype
    moved = chunk.ctypes.data - first.ctypes.data
    return moved == offset and (chunk.shape, chunk.strides, chunk.dtype) == layout
