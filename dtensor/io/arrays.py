"""Every accepted input as one of four kinds of array, with nothing read, copied or hashed."""

import itertools
import math
import os
import sys
import uuid
from collections.abc import Iterable
from typing import Any

import numpy as np

from dtensor.io.stored import (
    Hdf5Dataset,
    LazyVariable,
    Stored,
    ZarrArray,
    from_memmap,
)
from dtensor.kernels.products import storage_axes


def as_array(x: Any) -> Any:
    """`x` as an ndarray (perhaps masked), a sparse array, a dask array or a `Stored`.

    Parameters
    ----------
    x : path, URL or array
        Anything `dtensor.open` reads; a NumPy, masked, memory-mapped, Zarr, h5py, dask,
        xarray or pydata sparse array; or nested lists. Labels are dropped.
    """
    if isinstance(x, np.ma.MaskedArray):
        return x
    if isinstance(x, np.ndarray):
        return from_memmap(x) or np.asarray(x)
    if isinstance(x, Stored) or _is(x, "sparse", "SparseArray"):
        return x
    if isinstance(x, str | os.PathLike):
        from dtensor.io.files import open

        return as_array(open(x))
    if _is(x, "xarray", "DataArray", "Variable"):
        return _from_xarray(getattr(x, "variable", x))
    if _is(x, "zarr", "Array"):
        return ZarrArray(x)
    if _is(x, "h5py", "Dataset"):
        return Hdf5Dataset(x)
    _refuse_containers(x)
    if hasattr(x, "__dask_graph__") and hasattr(x, "chunks"):
        return _source(x) or x
    if isinstance(x, list | tuple) and any(isinstance(part, np.ma.MaskedArray) for part in x):
        return np.ma.stack(x)
    return np.asarray(x)


def as_dask(x: Any, chunks: Any = "auto") -> Any:
    """Any input of `as_array` as a dask array.

    Parameters
    ----------
    x : path, URL or array
    chunks : "auto", or chunks as Dask takes them
        "auto" groups whole storage chunks up to Dask's ``array.chunk-size``. It leaves a
        computed dask array as it is, and a sparse array in one piece.
    """
    import dask.array as da
    from dask.array.core import normalize_chunks, slices_from_chunks

    x = as_array(x)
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
    # `from_array` would copy; these blocks are views, and each travels alone to its worker.
    keys = itertools.product([name], *(range(len(sizes)) for sizes in chunks))
    blocks = {key: x[region] for key, region in zip(keys, slices_from_chunks(chunks))}
    return da.Array(blocks, name, chunks, meta=x)


def listing(arrays: Iterable[tuple[Any, Any]]) -> str:
    """Names and shapes, for a message."""
    return ", ".join(f"{str(name)!r} {tuple(shape)}" for name, shape in arrays) or "none"


def members(group: Any) -> dict[str, Any]:
    """The arrays at any depth of a Zarr or h5py group, by path."""
    found: dict[str, Any] = {}
    if _is(group, "zarr", "Group"):
        found.update(group.members(max_depth=None))
    else:
        group.visititems(found.__setitem__)
    return {k: found[k] for k in sorted(found) if getattr(found[k], "shape", None) is not None}


def _is(x: Any, module: str, *classes: str) -> bool:
    """`isinstance` without the import: no object comes from a library that is not loaded."""
    return isinstance(x, tuple(getattr(sys.modules.get(module), name, ()) for name in classes))


def _refuse_containers(x: Any) -> None:
    """Refuse what `np.asarray` would misread."""
    if _is(x, "netCDF4", "Variable", "Dataset"):
        raise TypeError("Open a netCDF file with dt.open(path, variable=...) or with xarray.")
    if _is(x, "scipy.sparse", "sparray", "spmatrix"):
        raise TypeError("Convert a SciPy sparse array with sparse.COO.from_scipy_sparse(x).")
    if _is(x, "xarray", "Dataset", "DataTree"):
        arrays = x.data_vars
    elif _is(x, "zarr", "Group") or _is(x, "h5py", "Group"):
        arrays = members(x)
    elif isinstance(x, np.lib.npyio.NpzFile):
        raise TypeError(f"Got an .npz archive; pass one of its arrays, as x[name]: {x.files}.")
    else:
        return
    raise TypeError(
        f"Got a {type(x).__name__}, which is a collection of arrays. Pass one of them, as "
        f"x[name]: {listing((name, array.shape) for name, array in arrays.items())}."
    )


def _from_xarray(variable: Any) -> Any:
    # xarray has no public way to ask whether `.data` would read a file.
    if _is(variable._data, "xarray.core.indexing", "ExplicitlyIndexed") and not variable._in_memory:
        return LazyVariable(variable)
    return as_array(variable.data)


def _source(x: Any) -> Stored | None:
    """The stored array that the dask array `x` does nothing but read, if there is one."""
    from dask.array.core import getter, getter_nofancy

    layers = getattr(x.__dask_graph__(), "layers", {})
    read, key = layers.get(x.name), f"original-{x.name}"
    if getattr(getattr(read, "task", None), "func", None) not in (getter, getter_nofancy):
        return None
    if set(layers) == {x.name, key}:
        source = layers[key][key]
    elif len(layers) == 1:  # from_array(..., inline_array=True)
        source = layers[x.name].indices[0][0]
    else:
        return None
    if isinstance(source, Stored) or _is(source, "zarr", "Array") or _is(source, "h5py", "Dataset"):
        return as_array(source) if source.shape == x.shape else None
    return None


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
