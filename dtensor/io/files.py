"""`dtensor.open`: tell what a path holds, and hand it to that format's reader."""

import errno
import os
import re
import zipfile
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from dtensor.io.hdf5 import open_hdf5
from dtensor.io.matlab import open_mat5, open_mat73
from dtensor.io.netcdf import open_netcdf
from dtensor.io.npy import open_npy
from dtensor.io.series import Paths, joined, paths_of
from dtensor.io.tns import open_tns
from dtensor.io.zarr_store import open_zarr

_READS = "dtensor reads Zarr, .npy, netCDF, HDF5, .mat (v5 to v7.3) and .tns"
_ZARR_MARKERS = {"zarr.json", ".zarray", ".zgroup"}
_HDF5 = b"\x89HDF\r\n\x1a\n"

# Formats that we name but do not read, by a pattern for their first bytes.
_OTHERS = {
    rb"\x80[\x02-\x05]": "a Python pickle, which is never loaded because it can run code",
    rb"II[*+]\x00|MM\x00[*+]": "a TIFF image",
    rb"\x89PNG": "a PNG image",
    rb"\xff\xd8\xff": "a JPEG image",
    rb"GIF8": "a GIF image",
    rb"RIFF....AVI ": "an AVI video",
    rb"....ftyp": "an MP4 or QuickTime video",
    rb"\x1aE\xdf\xa3": "a Matroska or WebM video",
    rb"GRIB": "a GRIB file (open it with xarray and pass the variable)",
    rb"\x0e\x03\x13\x01": "an HDF4 file",
    rb"SIMPLE  =": "a FITS file",
    rb".{344}n[+i]1\x00": "a NIfTI image",
    rb".{128}DICM": "a DICOM image",
    rb"PAR1": "a Parquet table (use dt.from_frame, or --modes on the command line)",
    rb"%PDF": "a PDF document",
    rb"%%MatrixMarket": "a Matrix Market file",
    rb"\x1f\x8b": "a gzip archive (unpack it; only .tns.gz is read packed)",
    rb"BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "a compressed archive (unpack it)",
    rb".{257}ustar": "a tar archive (unpack it)",
    rb"PK\x03\x04": "a damaged or incomplete zip archive",
    rb"version https://git-lfs": "a Git LFS pointer (run `git lfs pull` to get the data)",
    rb"(?i:\s*<(!doctype )?html)": "a web page, perhaps saved by a failed download",
    rb"\Z": "an empty file",
}


def open(
    path: Paths,
    variable: str | None = None,
    *,
    along: Hashable = None,
    storage_options: dict[str, Any] | None = None,
) -> Any:
    """Open a tensor in a file, lazily wherever the format allows.

    Parameters
    ----------
    path : str, path-like, or a list of them
        A Zarr store (a folder, a zip archive or an fsspec URL), or a local .npy, netCDF,
        HDF5, .mat or .tns (FROSTT or Tensor Toolbox) file. The files of a list, or of a local
        glob, are joined into one array.
    variable : str, optional
        The array's name, such as ``"sst"`` or ``"group/x"``, if the file holds several.
    along : str or int, optional
        The dimension or mode that several files continue, or a new name to stack them under. By
        default, labelled files continue the one dimension whose labels differ, in the order of
        those labels, and the others are stacked as a new first mode.
    storage_options : dict, optional
        Passed to fsspec for a URL.

    Returns
    -------
    dask.array.Array, xarray.DataArray or sparse.COO
        A dask-backed DataArray where the file has labels, and a COO where it is sparse.
        Packed values are unpacked, and fill values are NaN.

    Raises
    ------
    ValueError
        If the file is of another kind or damaged, or `variable` does not pick one array.
    """
    names = paths_of(path)
    pieces = [_open_one(name, variable, storage_options) for name in names]
    return pieces[0] if len(pieces) == 1 else joined(pieces, names, along)


def _open_one(name: str, variable: str | None, storage_options: dict[str, Any] | None) -> Any:
    if "://" in name:
        return open_zarr(name, variable, storage_options or None)
    if storage_options:
        raise ValueError(f"storage_options applies to URLs, but {name} is a local path.")
    file = Path(name).expanduser().absolute()
    if not file.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    if file.is_dir():
        if not any((file / marker).exists() for marker in _ZARR_MARKERS):
            raise ValueError(f"{file} is a folder, but not a Zarr store. {_READS}.")
        return open_zarr(file, variable)
    return _open_file(file, variable)


def _open_file(file: Path, variable: str | None) -> Any:
    with file.open("rb") as stream:
        head = stream.read(2**14)
    # HDF5 may follow a user block of 512 bytes, or twice that, and so on.
    hdf5 = any(head.startswith(_HDF5, start) for start in (0, *(512 << n for n in range(5))))
    if hdf5:
        return (open_mat73 if head.startswith(b"MATLAB") else open_hdf5)(file, variable)
    if head.startswith(b"MATLAB"):
        return open_mat5(file, variable)
    if re.match(rb"CDF[\x01\x02\x05]", head):
        return open_netcdf(file, variable)
    if head.startswith(b"PK") and zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
        if _ZARR_MARKERS.intersection(names):
            return open_zarr(file, variable)
        kind = "a zip archive with no Zarr store at its top level"
        if names and all(name.endswith(".npy") for name in names):
            kind = f"a NumPy .npz archive of {', '.join(names)} (pass np.load(path)[name])"
        raise ValueError(f"{file} is {kind}. {_READS}.")
    npy = head.startswith(b"\x93NUMPY")
    tns = file.name.lower().endswith((".tns", ".tns.gz", ".tns.txt"))
    gzipped = head.startswith(b"\x1f\x8b")
    other = next((v for k, v in _OTHERS.items() if re.match(k, head, re.DOTALL)), None)
    if not (npy or (tns and (gzipped or not other))):
        raise ValueError(f"{file} is {other or _unknown(head)}. {_READS}.")
    if variable is not None:
        raise ValueError(f"{file} holds one unnamed array, so leave out variable={variable!r}.")
    return open_npy(file) if npy else open_tns(file, gzipped)


def _unknown(head: bytes) -> str:
    if b"\x00" in head:
        return "a binary file of unknown format (for raw values, pass an np.memmap)"
    return (
        "a text file (for a table, use dt.from_frame, or --modes on the command line; "
        "name FROSTT coordinate text *.tns)"
    )
