"""A factored tensor as a dask array."""

import math
import uuid
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.utils import parse_bytes

from dtensor.formats.units import Link, restore
from dtensor.formats.values import Values
from dtensor.io import as_array
from dtensor.io.chunking import chunked
from dtensor.kernels.forms import Form, Tucker
from dtensor.kernels.products import Array

_RESIDUAL_BYTES = 2**25


def sliceable(values: Values, chunks: Any) -> da.Array:
    """The dense tensor, read as if from a file, so that Dask merges a later slice into the read.

    Unlike `reconstruct`, this sends the whole model to each worker.
    """
    meta = np.empty((0,) * values.ndim, values.dtype)
    return da.from_array(values, chunks, name=f"reconstruct-{uuid.uuid4().hex}", meta=meta)


def in_modest_chunks(x: Any) -> da.Array:
    """Data as a dask array whose chunks stay small when they are converted to float64."""
    array, limit = as_array(x), parse_bytes(dask.config.get("array.chunk-size"))
    own = getattr(getattr(x, "variable", None), "_data", x)  # xarray's `data` might read
    if isinstance(own, da.Array) and 8 * math.prod(own.chunksize) <= limit:
        return chunked(array, own.chunks)
    limit = min(limit, _RESIDUAL_BYTES) * array.dtype.itemsize // 8
    with dask.config.set({"array.chunk-size": limit}):
        return chunked(array)


def reconstruct(values: Values, chunks: Any) -> da.Array:
    """The dense tensor, in tasks that each get only the factor rows of their own block."""
    form = values.form
    first, order = form.head, len(form.factors)
    chunks = normalize_chunks(chunks, form.shape, dtype=first.dtype)
    # Index n is mode n of the result, and the indices from `order` up are summed over.
    if isinstance(form, Tucker):
        inner = [n if f is None else order + n for n, f in enumerate(form.factors)]
        first_index = inner
    else:
        inner, first_index = [order] * order, [order]

    def operand(x: Array | None, index: list[int]) -> tuple[Any, Any]:
        if x is None:
            return None, None
        cuts = tuple(
            chunks[i] if i < order and size == form.shape[i] else (size,)
            for i, size in zip(index, x.shape)
        )
        return chunked(x, cuts), index

    operands = [*operand(first, first_index)]
    for mode, factor in enumerate(form.factors):
        operands += operand(factor, [mode, inner[mode]])
    for overlay in values.overlays:
        operands += operand(overlay, list(range(order)))
    return da.blockwise(
        _block,
        tuple(range(order)),
        *operands,
        kind=type(form),
        order=order,
        link=values.link,
        name=f"reconstruct-{uuid.uuid4().hex}",
        meta=np.empty((0,) * order, first.dtype),
        align_arrays=False,
        concatenate=True,
    )


def _block(first: Array, *rest: Any, kind: type[Form], order: int, link: Link) -> Array:
    values = kind(first, rest[:order]).dense()
    offset, scale, *masks = rest[order:]
    return restore(values, first.dtype, offset, scale, masks, link)
