"""Zarr arrays and groups, plain or written by xarray."""

import struct
import warnings
from base64 import b64decode
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from dtensor.io.chunking import chunked
from dtensor.io.distant import REQUESTS
from dtensor.io.faults import retried
from dtensor.io.packing import RANGES, SCALING, unpacked
from dtensor.io.urls import redacted
from dtensor.io.variables import choose, data_variables, labelled, members
from dtensor.io.zarr_array import ZarrArray

Options = dict[str, Any] | None


def open_zarr(where: Path | str, variable: str | None, storage_options: Options = None) -> Any:
    shown = redacted(where) if isinstance(where, str) else str(where)
    array, name, groups = retried(
        lambda: _find(where, shown, variable, storage_options), f"Cannot open {shown}"
    )
    dims, attrs = _dimensions(array), _attributes(array)
    if _fill_is_zero(array):
        warnings.warn(
            f"The fill_value 0 of {shown} is Zarr's default, so zeros are read as values. If they "
            "mark gaps, give the array the attribute missing_value=0.",
            stacklevel=3,
        )
    if array.dtype.kind == "f":  # xarray keeps the range of packed values when it unpacks them
        for key in [k for k in RANGES if np.asarray(attrs.get(k, 0.0)).dtype.kind in "iu"]:
            warnings.warn(
                f"The attribute {key}={attrs.pop(key)} of {shown} is of integers, unlike its "
                "values, and is not used.",
                stacklevel=3,
            )
    stored = unpacked(ZarrArray(array), attrs)
    if not dims or not find_spec("xarray"):
        return chunked(stored)
    coords, sizes = {}, dict(zip(dims, array.shape))
    for key in {*dims, *str(attrs.get("coordinates", "")).split()} - {name}:
        labels = retried(partial(_nearest, groups, key, sizes), f"Cannot open {shown}")
        if labels is not None:
            source = ZarrArray(labels)
            values = source[()] if labels.ndim < 2 else chunked(source)
            coords[key] = (_dimensions(labels) or (), values, _attributes(labels))
    return labelled(stored, name.removesuffix(".zarr"), dims, attrs, coords)


def _find(
    where: Path | str, shown: str, variable: str | None, options: Options
) -> tuple[Any, str, list[Any]]:
    """The array, its name, and the groups around it from the nearest outwards."""
    node = _open_node(where, shown, options)
    if hasattr(node, "shape"):
        if variable is not None:
            raise ValueError(f"{shown} is a single array, so leave out variable={variable!r}.")
        # A path into an xarray store: the labels are in the groups above.
        name, groups = _split(where)[1], []
        with suppress(FileNotFoundError, PermissionError, ValueError):
            while _dimensions(node) and (above := _split(where)[0]) not in (None, where):
                groups.append(_open_node(where := above, shown, options))
        return node, name, [group for group in groups if not hasattr(group, "shape")]
    if "dtensor" in node.attrs:
        raise ValueError(f"{shown} is a saved dtensor model, not a tensor. Use dt.load(path).")
    # Plain HTTP cannot list a store, but it can fetch a named member.
    named = node.get(variable.strip("/")) if variable else None
    arrays = {str(variable).strip("/"): named} if hasattr(named, "shape") else members(node)
    path = PurePosixPath(choose(shown, arrays, variable, data_variables(arrays)))
    return arrays[str(path)], path.name, [node[str(p)] if p.name else node for p in path.parents]


def _split(where: Path | str) -> tuple[Any, str]:
    """The place above `where`, if there is one, and the last part of its path."""
    if isinstance(where, Path):
        return where.parent, where.name
    links = where.split("::")
    first = next(n for n, link in enumerate(links) if "://" in link)
    scheme, _, path = links[first].partition("://")
    name = redacted(links[first]).partition("://")[2].rstrip("/").rpartition("/")[2]
    above, slash, _ = path.rstrip("/").rpartition("/")
    in_archive = first + 1 < len(links)
    links[first] = f"{scheme}://{above}"
    return "::".join(links) if "?" not in path and (slash or in_archive) else None, name


def _open_node(where: Path | str, shown: str, options: Options) -> Any:
    import fsspec
    import zarr
    from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
    from zarr.storage import FsspecStore, ZipStore

    store: Any = where
    if str(where).startswith("s3://"):  # its driver would otherwise queue them ten at a time
        pool = {"max_pool_connections": REQUESTS} | (options or {}).get("config_kwargs", {})
        options = (options or {}) | {"config_kwargs": pool}
    if isinstance(where, Path) and where.is_file():
        store = ZipStore(where, mode="r")
    elif isinstance(where, str) and "::" in where:  # Zarr would make each link asynchronous
        fs, path = fsspec.url_to_fs(where, **(options or {}))
        store = FsspecStore(AsyncFileSystemWrapper(fs, asynchronous=True), True, path)
    try:
        return zarr.open(store, mode="r", storage_options=options if store is where else None)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            "There is no Zarr store there. Other formats are read from local files only."
        ) from error
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"Cannot open the Zarr store {shown}: {error}") from error


def _nearest(groups: list[Any], name: str, sizes: dict[str, int]) -> Any:
    """The coordinate of this name, which a group may take from those around it."""
    for found in (group.get(name) for group in groups):
        if hasattr(found, "shape") and (_dimensions(found) or not found.ndim):
            own = zip(_dimensions(found) or (), found.shape)
            return found if all(sizes.get(dim, n) == n for dim, n in own) else None
    return None


def _dimensions(array: Any) -> tuple[str, ...] | None:
    dims = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(dims) if dims and all(dims) else None


def _keeps_fill(array: Any) -> bool:
    """In format 2, xarray keeps `_FillValue` as the array's own fill value."""
    by_xarray = array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in array.attrs
    return by_xarray and "_FillValue" not in array.attrs


def _fill_is_zero(array: Any) -> bool:
    """Zarr's default marks no gap, except among packed values, whose writer chose it."""
    chosen = any(key in array.attrs for key in (*SCALING, "missing_value"))
    return _keeps_fill(array) and array.fill_value in (0, "", b"") and not chosen


def _attributes(array: Any) -> dict[str, Any]:
    """The attributes, with the fill value taken from where xarray keeps it."""
    attrs = {key: value for key, value in array.attrs.items() if key != "_ARRAY_DIMENSIONS"}
    unpacked_zero = array.fill_value in (0, "", b"") and attrs.keys().isdisjoint(SCALING)
    if _keeps_fill(array) and not unpacked_zero:
        attrs["_FillValue"] = array.fill_value
    fill = attrs.get("_FillValue")
    if isinstance(fill, str) and array.dtype.kind == "f" and len(fill) == 12 and fill[-1] == "=":
        attrs["_FillValue"] = struct.unpack("<d", b64decode(fill))[0]
    return {key: value for key, value in attrs.items() if value is not None}
