"""HDF5 files, through h5py."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from dtensor.io.chunking import chunked
from dtensor.io.hdf5_dataset import Hdf5Dataset, hdf5_file
from dtensor.io.netcdf import default_fill, open_netcdf
from dtensor.io.packing import unpacked
from dtensor.io.variables import choose, data_variables, labelled, members, text

_NETCDF_MARKS = {"_NCProperties", "_Netcdf4Dimid", "_Netcdf4Coordinates", "_nc3_strict"}
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_INTERNAL = {"CLASS", "NAME", "REFERENCE_LIST", "DIMENSION_LIST", "DIMENSION_LABELS"}


def open_hdf5(path: Path, variable: str | None) -> Any:
    with hdf5_file(path) as file:
        broken: dict[str, str] = {}
        arrays, wanted = members(file, broken), (variable or "").strip("/")
        if wanted and hasattr(named := file.get(wanted), "shape"):
            arrays[wanted] = named  # a listing leaves out an array's second names
        elif lost := [k for k in broken if not wanted or f"{wanted}/".startswith(f"{k}/")]:
            raise FileNotFoundError(
                f"{lost[0]!r} in {path} is a link to {broken[lost[0]]}, which is absent. To open "
                "another array of the file, name it as the variable."
            )
        netcdf = _is_netcdf(file, arrays)
        # The netCDF library cannot tell us whether other files that hold values are there.
        spread = broken or any(
            a.is_virtual or a.external or a.file != file for a in arrays.values()
        )
        if spread or not netcdf:
            dataset = arrays[choose(path, arrays, variable, data_variables(arrays))]
            return _open_dataset(dataset, default_fill(dataset.dtype) if netcdf else {})
    return open_netcdf(path, variable)


def _is_netcdf(file: Any, arrays: dict[str, Any]) -> bool:
    """Early writers left no mark but bare dimensions, and netCDF's own fill values."""
    if any(not _NETCDF_MARKS.isdisjoint(node.attrs) for node in (file, *arrays.values())):
        return True
    return any(map(_is_bare, arrays.values())) or any(
        array.fillvalue == default_fill(array.dtype).get("_FillValue")
        for array in arrays.values()
        if "DIMENSION_LIST" in array.attrs and array.dtype.kind in "iuf"
    )


def _is_bare(scale: Any) -> bool:
    return str(text(scale.attrs.get("NAME", ""))).startswith(_BARE_DIMENSION)


def _open_dataset(dataset: Any, defaults: dict[str, Any]) -> Any:
    attrs = defaults | _attributes(dataset)
    stored = unpacked(Hdf5Dataset(dataset, borrowed=False), attrs)
    if not any(dim.label or len(dim) for dim in dataset.dims):
        return chunked(stored)
    dims: list[str] = []
    coords = {}
    for mode, dim in enumerate(dataset.dims):
        scale = dim[0] if len(dim) else None
        name = dim.label or (scale.name.rpartition("/")[2] if scale else "")
        dims.append(name if name and name not in dims else f"dim_{mode}")
        if scale and scale.shape == (dataset.shape[mode],) and not _is_bare(scale):
            words = scale.dtype.kind in "OS"
            values = scale.asstr("utf-8", "replace")[:] if words else Hdf5Dataset(scale)[:]
            coords[dims[-1]] = ((dims[-1],), values, _attributes(scale))
    return labelled(stored, dataset.name.rpartition("/")[2], dims, attrs, coords)


def _attributes(dataset: Any) -> dict[str, Any]:
    attrs = {}
    for key in dataset.attrs:
        if key not in _INTERNAL | _NETCDF_MARKS:
            with suppress(OSError, TypeError):  # of a type that h5py cannot read
                attrs[key] = text(dataset.attrs[key])
    return attrs
