"""Stored and in-memory arrays as dask arrays, with nothing read, copied or hashed."""

import itertools
import math
import uuid
from typing import Any

import numpy as np

from dtensor.io.stored import Stored
from dtensor.kernels.products import storage_axes


def chunked(x: Any, chunks: Any = "auto") -> Any:
    """See `as_dask`. `x` is a `Stored`, an ndarray, a sparse array or a dask array."""
    import dask.array as da
    from dask.array.core import normalize_chunks, slices_from_chunks

    auto = isinstance(chunks, str) and chunks == "auto"
    if hasattr(x, "__dask_graph__"):
        return x if auto else x.rechunk(chunks)
    if auto:
        chunks = _aligned_chunks(x) if isinstance(x, Stored | np.ndarray) else -1
    chunks = normalize_chunks(chunks, x.shape, dtype=x.dtype)
    name = f"read-{uuid.uuid4().hex}"
    if isinstance(x, Stored):
        meta = np.empty((0,) * x.ndim, x.dtype)
        return da.from_array(x, chunks, name=name, fancy=False, meta=meta)
    if hasattr(da.Array, "expr"):  # under array.query-planning, no array is made from a graph
        return da.from_array(x, chunks, asarray=False)
    # `from_array` would copy; these blocks are views, and each travels alone to its worker.
    keys = itertools.product([name], *(range(len(sizes)) for sizes in chunks))
    blocks = {key: x[region] for key, region in zip(keys, slices_from_chunks(chunks))}
    return da.Array(blocks, name, chunks, meta=x)


def _aligned_chunks(x: Stored | np.ndarray) -> tuple[int, ...]:
    """Whole storage chunks, grouped along the fastest-varying modes first."""
    import dask
    from dask.utils import parse_bytes

    unit, axes = (x.chunks, x.axes) if isinstance(x, Stored) else (None, storage_axes(x.strides))
    shape = [max(n, 1) for n in x.shape]
    chunks = [min(c, n) for c, n in zip(unit or (1,) * x.ndim, shape)]
    limit = parse_bytes(dask.config.get("array.chunk-size")) // max(x.dtype.itemsize, 1)
    for mode in reversed(axes):
        chunks[mode] = min(shape[mode], chunks[mode] * max(limit // math.prod(chunks), 1))
    return tuple(chunks)
