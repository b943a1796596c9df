"""HDF5 files through h5py, and netCDF files through xarray."""

from pathlib import Path
from typing import Any

import numpy as np

from dtensor.io.arrays import members
from dtensor.io.extras import require
from dtensor.io.stored import Hdf5Dataset, LazyVariable, Mapped, Stored
from dtensor.io.variables import (
    choose,
    data_variables,
    labelled,
    text,
    unpacked,
    with_dimensions,
)

# Spelled out, because `xarray.open_groups` ignores decode_cf=False.
_UNDECODED = dict.fromkeys(
    ["mask_and_scale", "decode_times", "decode_timedelta", "decode_coords", "concat_characters"],
    False,
)


def open_hdf5(path: Path, variable: str | None) -> Any:
    with hdf5_file(path) as file:
        arrays = members(file)
        marks = {key for node in (file, *arrays.values()) for key in node.attrs}
        if marks.isdisjoint({"_NCProperties", "_Netcdf4Dimid", "_nc3_strict"}):
            if variable and hasattr(linked := file.get(variable), "shape"):
                arrays[variable.strip("/")] = linked  # a listing does not follow links
            return _open_dataset(arrays[choose(path, arrays, variable, data_variables(arrays))])
    return open_netcdf(path, variable)


def hdf5_file(path: Path) -> Any:
    try:
        return require("h5py", "files").File(path, "r")
    except OSError as error:
        raise ValueError(f"Cannot open the HDF5 file {path}: {error}") from error


def stored_dataset(dataset: Any) -> Stored:
    """Contiguous plain values are mapped, since h5py reads on one thread at a time."""
    h5py = require("h5py", "files")
    plain = dataset.dtype.kind in "iuf" and dataset.id.get_type() == h5py.h5t.py_create(
        dataset.dtype
    )
    if plain and dataset.id.get_storage_size() and (offset := dataset.id.get_offset()):
        return Mapped.contiguous(dataset.file.filename, dataset.shape, dataset.dtype, offset)
    return Hdf5Dataset(dataset)


def _open_dataset(dataset: Any) -> Any:
    stored = stored_dataset(dataset)
    if not any(dim.label or len(dim) for dim in dataset.dims):
        return unpacked(stored, dataset.attrs)
    dims: list[str] = []
    coords = {}
    for mode, dim in enumerate(dataset.dims):
        scale = dim[0] if len(dim) else None
        name = dim.label or (scale.name.rpartition("/")[2] if scale else "")
        dims.append(name if name and name not in dims else f"dim_{mode}")
        if scale and scale.shape == (dataset.shape[mode],):
            values = scale.asstr()[:] if scale.dtype.kind in "OS" else scale[:]
            coords[dims[-1]] = (dims[-1], values, _attributes(scale))
    name = dataset.name.rpartition("/")[2]
    return with_dimensions(stored, name, dims, _attributes(dataset), coords)


def _attributes(dataset: Any) -> dict[str, Any]:
    internal = ("CLASS", "NAME", "REFERENCE_LIST", "DIMENSION_LIST", "DIMENSION_LABELS")
    return {key: text(dataset.attrs[key]) for key in dataset.attrs if key not in internal}


def open_netcdf(path: Path, variable: str | None) -> Any:
    xr, netcdf = require("xarray", "files"), require("netCDF4", "files")
    try:
        groups = xr.open_groups(path, engine="netcdf4", cache=False, **_UNDECODED)
    except OSError as error:
        raise ValueError(f"Cannot open the netCDF file {path}: {error}") from error
    try:
        arrays = {
            f"{group}/{name}".strip("/"): array
            for group, dataset in groups.items()
            for name, array in dataset.variables.items()
        }
        _check_length(path, groups["/"])
        chosen = choose(path, arrays, variable, data_variables(arrays))
        group, _, name = f"/{chosen}".rpartition("/")
        dataset, raw = groups[group or "/"], arrays[chosen]
        for dim in raw.dims:  # a group may take its coordinates from the root
            inherited = dim in arrays and arrays[dim].shape == (raw.sizes[dim],)
            if inherited and dim not in dataset.variables:
                dataset = dataset.assign_coords({dim: arrays[dim]})
        # Entries never written hold netCDF's default fill value, which no attribute declares.
        if raw.dtype.kind == "f" or ("scale_factor" in raw.attrs and raw.dtype.itemsize > 1):
            fill = raw.dtype.type(netcdf.default_fillvals[raw.dtype.str[1:]])
            dataset.variables[name].attrs.setdefault("_FillValue", fill)
        return labelled(dataset, name, LazyVariable(raw, f"{chosen!r} in {path}"))
    finally:
        for dataset in groups.values():
            dataset.close()  # xarray opens it again for a read


def _check_length(path: Path, dataset: Any) -> None:
    """The netCDF library reads zeros past the end of a classic file, with no error."""
    with path.open("rb") as file:
        magic = file.read(4)
    if not magic.startswith(b"CDF"):
        return

    def field(value: Any) -> int:  # a count, then the bytes padded to a multiple of 4
        return 4 + -(-(len(value) if isinstance(value, str) else np.array(value).nbytes) // 4) * 4

    def attributes(owner: Any) -> int:
        return 8 + sum(field(key) + 4 + field(value) for key, value in owner.attrs.items())

    # The least that the format allows; writers may leave room after the header.
    needed = 24 + attributes(dataset) + sum(field(dim) + 4 for dim in dataset.sizes)
    for name, array in dataset.variables.items():
        needed += field(name) + 4 * array.ndim + attributes(array) + array.nbytes
        needed += 16 if magic[3] == 1 else 20
    if (size := path.stat().st_size) < needed:
        raise ValueError(f"{path} is truncated: it has {size:,} bytes, of at least {needed:,}.")
