"""All the variables of a file, or of a series of files."""

import warnings
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from dtensor.io import files
from dtensor.io.extras import is_from, require
from dtensor.io.faults import retried
from dtensor.io.series import Paths, joined, paths_of
from dtensor.io.urls import redacted
from dtensor.io.variables import SeveralArrays


def open_dataset(paths: Paths, along: Hashable = None) -> Any:
    """A lazy `xarray.Dataset`; or the array, where the file has one and no labels."""
    names = paths_of(paths)
    pieces = [_open_one(name) for name in names]
    return pieces[0] if len(pieces) == 1 else joined(pieces, names, along)


def _open_one(path: str) -> Any:
    xr = require("xarray", "files")
    try:
        only = files.open(path)
        if not is_from(only, "xarray", "DataArray"):
            return only
        arrays = {only.name: only}
    except SeveralArrays as several:
        if nested := [name for name in several.names if "/" in name]:
            raise ValueError(
                f"{redacted(path)} has arrays in groups, such as {nested[0]!r}. Take them one at "
                "a time, with dt.open(path, variable=NAME) or --variable NAME."
            ) from None
        arrays = {name: files.open(path, name) for name in several.names}
    labelled = all(isinstance(array, xr.DataArray) for array in arrays.values())
    dataset = _as_xarray_sees_it(xr, path) if labelled else None
    if dataset is None or not arrays.keys() <= dataset.keys():
        return xr.Dataset({name: _with_dims(name, array) for name, array in arrays.items()})
    # Our readers notice damage and apply valid ranges, but turn netCDF's integers into floats.
    for name, array in arrays.items():
        if dataset[name].dtype.kind == "f":
            dataset[name] = array.variable
        elif dataset[name].dtype.kind in "iu":
            dataset[name] = dataset[name].variable.chunk(array.chunksizes)
    return dataset


def _as_xarray_sees_it(xr: Any, path: str) -> Any:
    """For the global attributes and the small variables. `None` if xarray cannot open it."""
    zarr = "://" in path or Path(path).expanduser().is_dir()
    settings = {"engine": "zarr" if zarr else "netcdf4", "decode_timedelta": False, "cache": False}
    for dates in True, False:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return retried(
                    lambda dates=dates: xr.open_dataset(path, decode_times=dates, **settings),  # type: ignore[misc]
                    f"Cannot open {path}",
                    pauses=None if "://" in path else (),
                )
        except (ValueError, KeyError, OverflowError, OSError):
            continue
    return None


def _with_dims(name: Any, array: Any) -> Any:
    return array if hasattr(array, "dims") else ([f"{name}_{m}" for m in range(array.ndim)], array)
