"""Every accepted input as one of four kinds of array, with nothing read, copied or hashed."""

from typing import Any

import numpy as np

from dtensor.io import files
from dtensor.io.chunking import chunked
from dtensor.io.coordinates import from_scipy, from_subscripts, is_scipy_sparse
from dtensor.io.extras import is_from
from dtensor.io.foreign import LazyVariable, from_dask, stored
from dtensor.io.frame import from_pandas
from dtensor.io.series import is_paths
from dtensor.io.stored import from_memmap
from dtensor.io.variables import listing, members


def opened(x: Any) -> Any:
    """What paths or a pandas table hold, with its labels. Anything else is returned as it is."""
    if is_paths(x):
        return files.open(x)
    return from_pandas(x) if is_from(x, "pandas", "DataFrame", "Series") else x


def as_array(x: Any) -> Any:
    """`x` as an ndarray (perhaps masked), a sparse array, a dask array or a `Stored`.

    Parameters
    ----------
    x : path, URL or array
        Anything `dtensor.open` reads; a NumPy, masked, memory-mapped, Zarr, h5py, dask, xarray,
        pandas, pyttb, SciPy sparse or pydata sparse array; or nested lists. Labels are dropped.
    """
    x = opened(x)
    if isinstance(x, np.ma.MaskedArray) or is_from(x, "sparse", "SparseArray"):
        return x
    if isinstance(x, np.ndarray):
        return from_memmap(x) or np.asarray(x)
    if is_from(x, "xarray", "DataArray", "Variable"):
        return _from_xarray(getattr(x, "variable", x))
    if is_scipy_sparse(x):
        return from_scipy(x)
    if type(x).__module__.startswith("pyttb."):
        return _from_pyttb(x)
    if source := stored(x):
        return source
    _refuse_containers(x)
    if hasattr(x, "__dask_graph__") and hasattr(x, "chunks"):
        if is_scipy_sparse(x._meta):
            x = x.map_blocks(from_scipy, meta=from_scipy(x._meta))
        return from_dask(x)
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
    return chunked(as_array(x), chunks)


def _refuse_containers(x: Any) -> None:
    """Refuse what `np.asarray` would misread."""
    if is_from(x, "netCDF4", "Variable", "Dataset"):
        raise TypeError("Open a netCDF file with dt.open(path, variable=...) or with xarray.")
    if is_from(x, "xarray", "Dataset", "DataTree"):
        arrays = x.data_vars
    elif is_from(x, "zarr", "Group") or is_from(x, "h5py", "Group"):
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
    lazy = is_from(variable._data, "xarray.core.indexing", "ExplicitlyIndexed")
    return LazyVariable(variable) if lazy and not variable._in_memory else as_array(variable.data)


def _from_pyttb(x: Any) -> Any:
    if is_from(x, "pyttb", "tensor", "tenmat"):
        return as_array(x.data)
    if is_from(x, "pyttb", "sptensor", "sptenmat"):
        return from_subscripts(x.subs, x.vals, x.shape, "The pyttb tensor")
    raise TypeError(
        f"Got a pyttb {type(x).__name__}, which is a model and not data. Pass x.full() for its "
        "dense tensor, or give it as init."
    )
