"""Named variables: choosing one of a file's, unpacking its values and attaching its labels."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from dtensor.io.arrays import as_dask, listing
from dtensor.io.extras import require
from dtensor.io.stored import Region, Stored

# Attributes of the CF conventions that change values, and that name supporting variables.
_PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
_REFERENCES = ("coordinates", "bounds", "climatology", "grid_mapping", "cell_measures")


def choose(
    where: Any, arrays: Mapping[str, Any], variable: str | None, tensors: Collection[str]
) -> str:
    """The name of the array asked for, or else of the only one among `tensors`."""
    if variable is None and len(tensors) == 1:
        return next(iter(tensors))
    if variable is not None and variable.strip("/") in arrays:
        return variable.strip("/")
    held = listing((name, arrays[name].shape) for name in tensors or arrays)
    if variable is not None:
        raise ValueError(f"{where} has no array named {variable!r}. Its arrays: {held}.")
    if not tensors:
        raise ValueError(f"{where} holds no numeric array of 2 or more modes. Its arrays: {held}.")
    raise ValueError(
        f"{where} holds several arrays: {held}. Pick one with dt.open(path, variable=NAME), "
        "or --variable NAME on the command line."
    )


def data_variables(arrays: Mapping[str, Any]) -> list[str]:
    """The numeric arrays of 2 or more modes that are not coordinates or their bounds."""
    supporting = {
        word
        for array in arrays.values()
        for key in _REFERENCES
        for word in str(text(array.attrs.get(key, ""))).split()
    }
    return [
        name
        for name, array in arrays.items()
        if len(array.shape) >= 2
        and array.dtype.kind in "biufc"
        and name.rpartition("/")[2] not in supporting
        and not (name.endswith(("_bnds", "_bounds")) and array.shape[1:] == (2,))
    ]


def text(value: Any) -> Any:
    """HDF5's fixed-length strings arrive as bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def packing_of(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that change values; a fill value of NaN changes none."""
    found = {key: text(attrs[key]) for key in _PACKING if attrs.get(key) is not None}
    for key, value in found.items():
        if isinstance(value, str) and key != "_Unsigned":
            found[key] = float(value)  # some writers quote their numbers
    return {key: value for key, value in found.items() if np.any(value == value)}


class Unpacked(Stored):
    """A stored array with scale and offset applied, and NaN for its fill values."""

    def __init__(self, source: Stored, packing: dict[str, Any]) -> None:
        self.source, self.packing = source, packing
        fills = [np.ravel(packing.pop(k)) for k in ("_FillValue", "missing_value") if k in packing]
        # Compared as stored: a float64 attribute of 1e20 equals no float32 value.
        kind = source.dtype if source.dtype.kind == "f" else None
        self.fills = np.unique(np.concatenate(fills or [np.empty(0)], dtype=kind))
        dtype = self._scale(np.zeros(1, source.dtype)).dtype
        dtype = np.result_type(dtype, np.float32) if fills else dtype
        super().__init__(source.name, source.shape, dtype, source.chunks, source.axes)

    def _scale(self, raw: np.ndarray) -> np.ndarray:
        if not self.packing:
            return raw
        xr = require("xarray", "files")
        packed = xr.Dataset({"x": ([f"mode{n}" for n in range(raw.ndim)], raw, self.packing)})
        return xr.decode_cf(packed)["x"].values

    def _read(self, region: Region) -> np.ndarray:
        raw = self.source._read(region)
        values = self._scale(raw).astype(self.dtype)
        for fill in self.fills:
            values[raw == fill] = np.nan
        return values


def unpacked(stored: Stored, attrs: Mapping[str, Any]) -> Any:
    """`stored` as a dask array of the values that it stands for."""
    packing = packing_of(attrs)
    return as_dask(Unpacked(stored, packing) if packing else stored)


def labelled(dataset: Any, name: str, stored: Stored) -> Any:
    """The variable `name` of an undecoded xarray Dataset, read through `stored`."""
    xr = require("xarray", "files")
    raw = dataset.variables[name]
    wanted = {*raw.dims, *raw.attrs.get("coordinates", "").split()} - {name}
    coords = {
        key: _decode(xr, key, dataset.variables[key]) for key in wanted & set(dataset.variables)
    }
    coords = {k: coords[k] for k in sorted(coords) if set(coords[k].dims) <= set(raw.dims)}
    attrs = {k: v for k, v in raw.attrs.items() if k not in (*_PACKING, "coordinates")}
    return xr.DataArray(unpacked(stored, raw.attrs), coords, raw.dims, name, attrs)


def _decode(xr: Any, name: str, coordinate: Any) -> Any:
    alone = xr.Dataset({name: coordinate})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xr.SerializationWarning)
        try:
            return xr.decode_cf(alone).variables[name]
        except ValueError:  # units such as "months since" name no dates; keep the numbers
            return xr.decode_cf(alone, decode_times=False).variables[name]


def with_dimensions(
    stored: Stored, name: str, dims: Any, attrs: Mapping[str, Any], coords: Mapping[str, Any]
) -> Any:
    """`labelled`, for an array that xarray cannot open itself."""
    xr = require("xarray", "files")
    name = f"{name}_values" if name in dims else name
    return labelled(xr.Dataset({name: (dims, as_dask(stored), attrs), **coords}), name, stored)
