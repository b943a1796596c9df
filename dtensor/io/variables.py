"""Named variables: choosing one of a file's, and attaching its labels."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dtensor.io.chunking import chunked
from dtensor.io.extras import is_from, require
from dtensor.io.packing import FILLS, PACKING, RANGES, SCALING, packing_of
from dtensor.io.stored import Stored

BOUNDS = ("dtensor_max_error", "dtensor_rmse", "dtensor_max_abs_error")
"""The attributes with which `compress` records a variable's bound."""
# Attributes of the CF conventions that name supporting variables.
_REFERENCES = ("coordinates", "bounds", "climatology", "grid_mapping", "cell_measures")


class SeveralArrays(ValueError):
    names: list[str]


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
    error = SeveralArrays(
        f"{where} holds several arrays: {held}. Pick one with dt.open(path, variable=NAME), "
        "or --variable NAME on the command line."
    )
    error.names = list(tensors)
    raise error


def data_variables(arrays: Mapping[str, Any]) -> list[str]:
    """The numeric arrays of 2 or more modes that are not coordinates or their bounds."""
    supporting = {
        word.rpartition("/")[2]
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


def listing(arrays: Iterable[tuple[Any, Any]]) -> str:
    """Names and shapes, for a message."""
    return ", ".join(f"{str(name)!r} {tuple(shape)}" for name, shape in arrays) or "none"


def members(group: Any, broken: dict[str, str] | None = None) -> dict[str, Any]:
    """The arrays at any depth of a Zarr or h5py group, by path.

    `broken` receives the external links that lead nowhere, each with its target.
    """
    if is_from(group, "zarr", "Group"):
        found = dict(group.members(max_depth=None))
    else:
        found = dict(_linked(group, "", {group}, {} if broken is None else broken))
    return {k: found[k] for k in sorted(found) if getattr(found[k], "shape", None) is not None}


def _linked(group: Any, prefix: str, seen: set[Any], broken: dict[str, str]) -> Iterator[Any]:
    """Each object of an h5py group once, those in other files included."""
    for key in group:
        link = group.get(key, getlink=True)
        if is_from(link, "h5py", "SoftLink"):
            continue
        if (node := group.get(key)) is None:
            broken[prefix + key] = f"{link.path} in {link.filename}"
        elif node not in seen:
            seen.add(node)
            yield prefix + key, node
            if is_from(node, "h5py", "Group"):
                yield from _linked(node, f"{prefix}{key}/", seen, broken)


def labelled(
    stored: Stored, name: str, dims: Any, attrs: Mapping[str, Any], coords: Mapping[str, Any]
) -> Any:
    """A DataArray of decoded values. Each coordinate is its (dims, raw values, attributes)."""
    xr = require("xarray", "files")
    decoded = {key: _decode(xr, key, *coords[key]) for key in sorted(coords)}
    decoded = {key: c for key, c in decoded.items() if set(c.dims) <= set(dims)}
    attrs = {k: v for k, v in attrs.items() if k not in (*PACKING, "coordinates")}
    name = f"{name}_values" if name in dims else name
    # Compressed chunks are slow to decode, so a small region must not take in its neighbours.
    chunks = stored.chunks if stored.chunks and attrs.keys() & BOUNDS else "auto"
    return xr.DataArray(chunked(stored, chunks), decoded, tuple(dims), name, attrs)


def _decode(xr: Any, name: str, dims: Any, values: Any, attrs: Mapping[str, Any]) -> Any:
    if not hasattr(values, "dask"):
        values = np.asarray(values)
        values = values.astype(object) if values.dtype.kind == "T" else values
    # A label outside its valid range, as a longitude may be, still names a place.
    usable = packing_of({k: v for k, v in attrs.items() if k not in RANGES}, values.dtype, name)
    attrs = {k: v for k, v in attrs.items() if k not in (*SCALING, *FILLS, "coordinates")}
    attrs |= {k: np.squeeze(v)[()] for k, v in usable.items()}
    alone = xr.Dataset({"labels": (dims, values, attrs)})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xr.SerializationWarning)
        try:
            return xr.decode_cf(alone).variables["labels"]
        except (ValueError, OverflowError):  # "months since" names no dates; keep the numbers
            return xr.decode_cf(alone, decode_times=False).variables["labels"]
