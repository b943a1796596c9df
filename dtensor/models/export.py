"""Writing a model's dense tensor to Zarr or .npy, out of core and all or nothing."""

import json
import math
import os
import re
import shutil
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import zarr
from dask.array.core import normalize_chunks
from dask.utils import format_bytes

from dtensor.kernels.products import boxes, run_shape
from dtensor.models.base import Model
from dtensor.storage.folder import check_writable

_MARK = "dtensor_reconstruction"
_BLOCK_BYTES = 2**24
_ARRAY_FILE = re.compile(r"zarr\.json|c(/\d+)*")


def export(model: Model, path: Path, *, overwrite: bool) -> None:
    """Write the reconstruction beside `path`, and move it there once it is whole.

    A name that ends in .npy gives a NumPy file, and any other a Zarr array.
    """
    npy = path.suffix.lower() == ".npy"
    path = path.resolve()
    check_writable(path.parent)
    _check_replaceable(path, npy, overwrite)
    needed = math.prod(model.shape) * model.dtype.itemsize
    if needed > (free := shutil.disk_usage(next(p for p in path.parents if p.exists())).free):
        raise OSError(
            f"The reconstruction needs {format_bytes(needed)}, and the disk has "
            f"{format_bytes(free)} free."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        ".partial", f"{path.name}.", path.parent, ignore_cleanup_errors=True
    ) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        (_write_npy if npy else _write_zarr)(model, new)
        _check_replaceable(path, npy, overwrite)  # writing may have taken hours
        try:
            if path.is_dir():
                path.rename(old)
            new.replace(path)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)


def _check_replaceable(path: Path, npy: bool, overwrite: bool) -> None:
    if not path.exists() or (not npy and path.is_dir() and not any(path.iterdir())):
        return
    if not (_is_npy(path) if npy else _is_reconstruction(path)):
        wanted = "a .npy file" if npy else "just an earlier reconstruction"
        raise FileExistsError(
            f"{path} exists and is not {wanted}, so it is never overwritten. Choose another path."
        )
    if not overwrite:
        raise FileExistsError(f"{path} exists. To replace it, pass --overwrite.")


def _is_npy(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return np.lib.format.MAGIC_PREFIX.startswith(file.read(6))


def _is_reconstruction(path: Path) -> bool:
    try:
        marked = json.loads((path / "zarr.json").read_bytes())["attributes"][_MARK]
    except (OSError, ValueError, KeyError, TypeError):
        return False
    names = (entry.relative_to(path).as_posix() for entry in path.rglob("*"))
    return marked is True and all(map(_ARRAY_FILE.fullmatch, names))


def _write_npy(model: Model, path: Path) -> None:
    block = run_shape(model.shape, _BLOCK_BYTES // model.dtype.itemsize)
    header = {"descr": model.dtype.str, "fortran_order": False, "shape": model.shape}
    # Plain writes, because a memory map holds its pages and dies of SIGBUS on a full disk.
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for box in boxes(model.shape, block):
            file.write(np.ascontiguousarray(model[box]).data)
        file.flush()
        os.fsync(file.fileno())


def _write_zarr(model: Model, path: Path) -> None:
    chunks = normalize_chunks("auto", model.shape, _BLOCK_BYTES, model.dtype)
    array = zarr.create_array(
        path,
        shape=model.shape,
        dtype=model.dtype,
        chunks=tuple(sizes[0] for sizes in chunks),
        dimension_names=[str(dim) for dim in model.labels.dims] if model.labels else None,
        attributes={_MARK: True},
        zarr_format=3,
    )
    # Zarr reads absent chunks as zeros, so what a killed run leaves must not open at all.
    hidden = (path / "zarr.json").rename(path / "unfinished")
    da.store(model.to_dask(array.chunks), array, lock=False)  # type: ignore[arg-type]
    hidden.rename(path / "zarr.json")
