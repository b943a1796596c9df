"""Zarr arrays and groups, plain or written by xarray."""

import struct
from base64 import b64decode
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dtensor.io.arrays import as_dask, members
from dtensor.io.stored import ZarrArray
from dtensor.io.variables import choose, data_variables, unpacked, with_dimensions


def open_zarr(
    where: Path | str, variable: str | None, storage_options: dict[str, Any] | None = None
) -> Any:
    node = _open_node(where, storage_options)
    if "dtensor" in node.attrs and not hasattr(node, "shape"):
        raise ValueError(f"{where} is a saved dtensor model, not a tensor. Use dt.load(path).")
    if hasattr(node, "shape"):
        if variable is not None:
            raise ValueError(f"{where} is a single array, so leave out variable={variable!r}.")
        # A path into an xarray store: the labels are in the group above.
        above, _, name = str(where).replace("\\", "/").rstrip("/").rpartition("/")
        parent = None
        if _dimensions(node):
            with suppress(OSError, ValueError):
                parent = _open_node(type(where)(above), storage_options)
        return _open_array(node, name, parent)
    # Plain HTTP cannot list a store, but it can fetch a named member.
    named = node.get(variable.strip("/")) if variable else None
    arrays = {str(variable).strip("/"): named} if hasattr(named, "shape") else members(node)
    path = choose(where, arrays, variable, data_variables(arrays))
    above, _, name = path.rpartition("/")
    return _open_array(arrays[path], name, node[above] if above else node)


def _open_node(where: Path | str, storage_options: dict[str, Any] | None) -> Any:
    import zarr
    from zarr.storage import ZipStore

    zipped = isinstance(where, Path) and where.is_file()
    store = ZipStore(where, mode="r") if zipped else where
    try:
        return zarr.open(store, mode="r", storage_options=storage_options or None)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"There is no Zarr store at {where}. Other formats are read from local files only."
        ) from error
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"Cannot open the Zarr store {where}: {error}") from error


def _dimensions(array: Any) -> tuple[str, ...] | None:
    dims = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(dims) if dims and all(dims) else None


def _open_array(array: Any, name: str, group: Any) -> Any:
    stored, dims, attrs = ZarrArray(array), _dimensions(array), _attributes(array)
    if not dims or not find_spec("xarray"):
        return unpacked(stored, attrs)
    coords = {}
    for key in (*dims, *attrs.get("coordinates", "").split()) if group is not None else ():
        labels: Any = group.get(key)
        if key != name and hasattr(labels, "shape") and (_dimensions(labels) or not labels.ndim):
            values = labels[...] if labels.ndim < 2 else as_dask(labels)
            coords[key] = (_dimensions(labels) or (), values, _attributes(labels))
    return with_dimensions(stored, name.removesuffix(".zarr"), dims, attrs, coords)


def _attributes(array: Any) -> dict[str, Any]:
    """The attributes, with the fill value taken from where xarray keeps it."""
    attrs = dict(array.attrs)
    if attrs.pop("_ARRAY_DIMENSIONS", None) and array.metadata.zarr_format == 2:
        attrs.setdefault("_FillValue", array.fill_value)
    if isinstance(fill := attrs.get("_FillValue"), str) and array.dtype.kind == "f":
        encoded = len(fill) == 12 and fill.endswith("=")  # else a word, such as "NaN"
        attrs["_FillValue"] = struct.unpack("<d", b64decode(fill))[0] if encoded else float(fill)
    return {key: value for key, value in attrs.items() if value is not None}
