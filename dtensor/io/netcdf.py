"""netCDF files, decoded by netCDF4."""

import mmap
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dtensor.io.chunking import chunked
from dtensor.io.extras import require
from dtensor.io.packing import FILLS, PACKING, SCALING, is_exact, unpacked
from dtensor.io.pinned import Pinned
from dtensor.io.stored import Region, Stored
from dtensor.io.variables import choose, data_variables, labelled


class _Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    attrs: dict[str, Any]


class NetcdfVariable(Stored):
    """A variable's values, as stored or as netCDF4 decodes them, with NaN for what it masks."""

    def __init__(self, file: Pinned, variable: Any, decode: bool) -> None:
        self.file, self.decode = file, decode
        self.key = posixpath.join(variable.group().path, variable.name)
        variable.set_auto_maskandscale(decode)
        dtype = variable[(slice(0, 0),) * variable.ndim].dtype
        if decode and dtype.kind in "iu":  # any of them may be masked
            declared = not set(FILLS).isdisjoint(variable.ncattrs())
            dtype = np.result_type(dtype, np.float32 if declared else np.float64)
        chunks = variable.chunking() if isinstance(variable.chunking(), list) else None
        name = f"{self.key.strip('/')!r} in {file.path}"
        super().__init__(name, variable.shape, dtype.newbyteorder("="), chunks)

    def _read(self, region: Region) -> np.ndarray:
        with _dataset(self.file) as root:
            variable = root[self.key]
            if any(n < m for n, m in zip(variable.shape, self.shape, strict=True)):
                raise ValueError(f"it has been rewritten, with shape {variable.shape}.")
            variable.set_auto_maskandscale(self.decode)
            block = variable[region]
        values = np.ma.getdata(block).astype(self.dtype, copy=False)
        if np.ma.is_masked(block):
            values[block.mask] = np.nan
        return values


@contextmanager
def _dataset(file: Pinned) -> Iterator[Any]:
    """The file, opened through a memory map.

    Opened by name, a classic file reads as zeros past its end, and a netCDF-4 file shares state
    with the process's other handles on it, which can crash the library when one is closed.
    """
    netcdf = require("netCDF4", "files")
    with open(file.locate(), "rb") as stream:
        image = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    # The library is not thread-safe, and xarray may be using it too.
    with require("xarray.backends.netCDF4_", "files").NETCDF4_PYTHON_LOCK:
        try:
            root = netcdf.Dataset("image", memory=image)
        except OSError:
            if image[:3] != b"CDF" or len(image) != file.size:
                raise
            # It reads a header in blocks, past the end of a file with few values.
            root = netcdf.Dataset("image", memory=image[:] + os.urandom(2**14))
        with root:
            yield root


def open_netcdf(path: Path, variable: str | None) -> Any:
    file = Pinned(path)
    try:
        if _last_values(file) != _last_values(file):  # they came from the random padding
            raise ValueError(f"{path} is truncated.")
        with _dataset(file) as root:
            found = dict(_variables(root))
            headers = {name: _header(each) for name, each in found.items()}
            chosen = choose(path, headers, variable, data_variables(headers))
            array, attrs = found[chosen], headers[chosen].attrs
            coords = {c.name: _coordinate(file, c) for c in _coordinates(array, found)}
            stored, name, dims = _decoded(file, array, attrs), array.name, array.dimensions
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", error)
        raise ValueError(
            f"Cannot open the netCDF file {path}: truncated or damaged ({cause})."
        ) from error
    return labelled(stored, name, dims, attrs, coords)


def default_fill(dtype: np.dtype) -> dict[str, Any]:
    """What entries never written hold, though no attribute declares it. Bytes have none."""
    fill = require("netCDF4", "files").default_fillvals.get(dtype.str[1:])
    return {"_FillValue": dtype.type(fill)} if fill and dtype.itemsize > 1 else {}


def _last_values(file: Pinned) -> list[bytes]:
    """Of each variable in a classic file, which has no record of its own length."""
    with _dataset(file) as root:
        if not root.data_model.startswith("NETCDF3"):
            return []
        root.set_auto_maskandscale(False)
        root.set_auto_chartostring(False)
        return [np.array(v[(-1,) * v.ndim]).tobytes() for v in root.variables.values() if v.size]


def _variables(group: Any) -> Iterator[tuple[str, Any]]:
    for name, variable in group.variables.items():
        yield posixpath.join(group.path, name).strip("/"), variable
    for child in group.groups.values():
        yield from _variables(child)


def _header(variable: Any) -> _Header:
    ragged = isinstance(variable.datatype, require("netCDF4", "files").VLType)
    attrs = {}
    for key in variable.ncattrs():
        with suppress(KeyError, AttributeError):  # of a type that netCDF4 cannot read
            attrs[key] = variable.getncattr(key)
    return _Header(variable.shape, np.dtype(object if ragged else variable.dtype), attrs)


def _decoded(file: Pinned, variable: Any, attrs: dict[str, Any]) -> Stored:
    """netCDF4 decodes, unless an attribute is one that it would drop or fail on."""
    dtype = _header(variable).dtype

    def usable(key: str) -> bool:
        value = np.asarray(attrs[key])
        if key in SCALING:
            return value.dtype.kind == "f" and value.size == 1 and bool(np.isfinite(value))
        sized = key in FILLS or value.size == (2 if key == "valid_range" else 1)
        return sized and is_exact(value, dtype)

    if dtype.kind in "iuf" and all(usable(key) for key in PACKING[:-1] if key in attrs):
        return NetcdfVariable(file, variable, decode=True)
    return unpacked(NetcdfVariable(file, variable, decode=False), default_fill(dtype) | attrs)


def _coordinates(variable: Any, found: dict[str, Any]) -> Iterator[Any]:
    """Each is the nearest of its name, looking outwards from the variable's group (CF 2.7)."""

    def places(each: Any) -> dict[str, str]:
        return {dim.name: dim.group().path for dim in each.get_dims()}

    own, group = places(variable), Path(variable.group().path)
    for name in (*own, *str(getattr(variable, "coordinates", "")).split()):
        for outer in (group, *group.parents):
            other = found.get(posixpath.normpath(posixpath.join(outer.as_posix(), name)).strip("/"))
            if other is None or other is variable:
                continue
            # A group may define a dimension of its own under a name that is in use further out.
            if all(own.get(dim, place) == place for dim, place in places(other).items()):
                yield other
                break


def _coordinate(file: Pinned, variable: Any) -> tuple[Any, Any, dict[str, Any]]:
    header = _header(variable)
    if variable.ndim > 1 and header.dtype.kind in "iuf":
        values = chunked(NetcdfVariable(file, variable, decode=False))
    else:
        variable.set_auto_maskandscale(False)
        variable.set_auto_chartostring(False)
        values = variable[...]
    return variable.dimensions, values, header.attrs
