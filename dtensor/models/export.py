"""Writing a lazy dense tensor to netCDF, Zarr or .npy, out of core and all or nothing."""

import math
import os
import shutil
import threading
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import zarr
from dask.array.core import normalize_chunks
from dask.utils import format_bytes

from dtensor.formats.portable import portable, quiet_zarr
from dtensor.io.extras import is_from, require
from dtensor.io.packing import PACKING
from dtensor.kernels.products import Array
from dtensor.storage import staging

_MARK = "dtensor_reconstruction"
_BLOCK_BYTES = 2**24
_NETCDF = (".nc", ".nc4", ".cdf")


def block_shape(shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    """Of the pieces to compute a model in."""
    return tuple(sizes[0] for sizes in normalize_chunks("auto", shape, _BLOCK_BYTES, dtype))


def export(x: Any, path: Path, *, overwrite: bool, dtype: np.dtype | None = None) -> None:
    """Write a dask array, or a DataArray or Dataset of them, in the format that `path` names.

    Any name but .npy and netCDF's gives Zarr: a group if there are labels, and else an array.
    """
    suffix = path.suffix.lower()
    if is_from(x, "xarray", "DataArray"):
        x = x.to_dataset(name="data" if x.name is None else str(x.name))
    if hasattr(x, "data_vars"):
        fields = {n: v for n, v in x.data_vars.items() if v.chunks and v.dtype.kind in "iuf"}
        x = x.assign({name: _field(field, dtype) for name, field in fields.items()})
        if suffix == ".npy":
            if len(fields) != 1:
                raise ValueError(f"A .npy file holds one array. Pick a --variable: {list(fields)}.")
            x = x[next(iter(fields))].data
    else:
        x = _prepared(x, dtype)
    if suffix == ".npy":
        write, ours, what = _write_npy, _is_npy, "a .npy file"
    elif suffix in _NETCDF:
        require("netCDF4", "files")
        write, ours, what = _write_netcdf, _is_our_netcdf, "an earlier reconstruction"
    else:
        write, what = _write_zarr, "just an earlier reconstruction"
        ours = partial(staging.is_marked_store, mark=_MARK)
    staging.check_replaceable(path, ours, what, overwrite)
    free = shutil.disk_usage(next(p for p in path.resolve().parents if p.exists())).free
    if x.nbytes > free:
        raise OSError(
            f"The reconstruction needs {format_bytes(x.nbytes)}, and the disk has "
            f"{format_bytes(free)} free."
        )
    with staging.staged(path, ours, what, overwrite) as scratch:
        write(x, scratch)


def _field(field: Any, dtype: np.dtype | None) -> Any:
    """A reader would mask the values that leave the input's valid range."""
    variable = field.variable.copy(data=_prepared(field.data, dtype))
    variable.attrs = {k: v for k, v in field.attrs.items() if k not in (*PACKING, "actual_range")}
    return variable


def _prepared(x: da.Array, dtype: np.dtype | None) -> da.Array:
    """In that dtype, and in blocks of one size, as Zarr needs."""
    # netCDF warns of a byte order that is spelled out, as Zarr's is, and `astype` would keep it.
    native = dtype or np.dtype(x.dtype.name)
    convert = np.asarray if dtype is None else _cast
    x = x.map_blocks(convert, native, dtype=native, meta=np.empty((0,) * x.ndim, native))
    return x.rechunk(x.chunksize)


def _cast(values: Array, dtype: np.dtype) -> Array:
    """Integers are rounded, and stop at the ends of their range."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            cast = values.astype(dtype)
        if (np.isinf(cast) & np.isfinite(values)).any():
            raise ValueError(f"Some values are too large for {dtype}.")
        return cast
    if np.isnan(values).any():
        raise ValueError(f"There are gaps, and {dtype} has no NaN. Use a float dtype, or --fill.")
    limits = np.iinfo(dtype)
    return np.clip(
        np.rint(values, dtype=float), limits.min, np.nextafter(limits.max + 1.0, 0)
    ).astype(dtype)


def _is_npy(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return np.lib.format.MAGIC_PREFIX.startswith(file.read(6))


def _is_our_netcdf(path: Path) -> bool:
    try:
        with require("netCDF4", "files").Dataset(path) as file:
            return _MARK in file.ncattrs()
    except OSError:
        return False


class _Npy:
    """Takes blocks by plain writes: a memory map holds its pages, and dies on a full disk."""

    def __init__(self, file: Any, x: da.Array) -> None:
        header = {"descr": x.dtype.str, "fortran_order": False, "shape": x.shape}
        np.lib.format.write_array_header_1_0(file, header)
        self.file, self.start, self.shape = file, file.tell(), x.shape
        self.strides = [x.itemsize * math.prod(x.shape[m + 1 :]) for m in range(x.ndim)]

    def __setitem__(self, box: tuple[slice, ...], block: Array) -> None:
        # From the last mode that the block does not span, its values lie in one piece.
        split = max((m for m, n in enumerate(block.shape) if n < self.shape[m]), default=0)
        corner = self.start + sum(part.start * step for part, step in zip(box, self.strides))
        for index in np.ndindex(block.shape[:split]):
            self.file.seek(corner + sum(i * step for i, step in zip(index, self.strides)))
            self.file.write(np.ascontiguousarray(block[index]).data)


def _write_npy(x: da.Array, path: Path) -> None:
    with path.open("wb") as file:
        da.store(x, _Npy(file, x), lock=threading.Lock(), scheduler="threads")  # type: ignore[arg-type]
        file.flush()
        os.fsync(file.fileno())


def _write_netcdf(x: Any, path: Path) -> None:
    if not hasattr(x, "data_vars"):
        x = require("xarray", "files").Dataset({"data": ([f"dim_{m}" for m in range(x.ndim)], x)})
    encoding = {
        name: {"zlib": True, "complevel": 1, "chunksizes": field.data.chunksize}
        for name, field in x.data_vars.items()
        if field.chunks
    }
    portable(x).assign_attrs({_MARK: 1}).to_netcdf(path, engine="netcdf4", encoding=encoding)


def _write_zarr(x: Any, path: Path) -> None:
    if hasattr(x, "data_vars"):
        dataset = portable(x).assign_attrs({_MARK: True})
        with quiet_zarr():
            writing = dataset.to_zarr(path, zarr_format=3, compute=False, align_chunks=True)
    else:
        array = zarr.create_array(
            path,
            shape=x.shape,
            dtype=x.dtype,
            chunks=x.chunksize,
            attributes={_MARK: True},
            zarr_format=3,
        )
        writing = da.store(x, array, lock=False, compute=False)  # type: ignore[arg-type]
    # Zarr reads absent chunks as zeros, so what a killed run leaves must not open at all.
    hidden = [file.rename(file.with_name("unfinished")) for file in list(path.rglob("zarr.json"))]
    writing.compute()
    for file in reversed(hidden):
        file.rename(file.with_name("zarr.json"))
