"""MATLAB's .mat files, with the dense and sparse tensors of Tensor Toolbox."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dtensor.io.arrays import as_array, as_dask
from dtensor.io.coordinates import to_coo
from dtensor.io.extras import require
from dtensor.io.hdf5 import hdf5_file, stored_dataset
from dtensor.io.stored import Reversed
from dtensor.io.variables import choose, text

_CLASSES = {"double": "f8", "single": "f4", "logical": "?"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    load: Callable[[], Any]


def open_mat5(path: Path, variable: str | None) -> Any:
    """Formats 5 to 7 compress each variable whole, so the chosen one is read at once."""
    import scipy.io

    def load(name: str, dtype: str | None = None) -> Any:
        value = scipy.io.loadmat(path, variable_names=[name], appendmat=False)[name]
        # MATLAB stores whole-numbered doubles in a narrower type.
        return value.astype(dtype, copy=False) if dtype and value.dtype.kind != "c" else value

    try:
        entries = {}
        for name, shape, kind in scipy.io.whosmat(path, appendmat=False):
            if kind in _CLASSES or kind == "sparse":
                entries[name] = _Entry(shape, partial(load, name, _CLASSES.get(kind)))
            elif kind in ("struct", "object") and (variable or name).split("/")[0] == name:
                entries.update(_fields(name, load(name)))
        return _open_entry(path, entries, variable)
    except (OSError, IndexError, zlib.error, scipy.io.matlab.MatReadError) as error:
        raise ValueError(f"{path} is a truncated or damaged .mat file: {error}") from error


def _fields(name: str, value: Any) -> Iterator[tuple[str, _Entry]]:
    """The numeric arrays at any depth of a struct or an object."""
    if getattr(value, "classname", None) in ("ktensor", "ttensor"):
        return  # models: one of their parts would pass for the data
    if value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _fields(f"{name}/{field}", value[field].item())
    elif value.dtype.kind in "biufc":
        yield name, _Entry(value.shape, lambda: value)


def open_mat73(path: Path, variable: str | None) -> Any:
    """Format 7.3 is HDF5, with the modes reversed."""
    with hdf5_file(path) as file:
        return _open_entry(path, dict(_datasets(file)), variable)


def _datasets(group: Any) -> Iterator[tuple[str, _Entry]]:
    for key, node in group.items():
        name, kind = node.name.strip("/"), text(node.attrs.get("MATLAB_class"))
        if key.startswith("#") or kind in ("ktensor", "ttensor") or "MATLAB_empty" in node.attrs:
            continue
        if "MATLAB_sparse" in node.attrs:
            shape = (int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1)
            yield name, _Entry(shape, partial(_sparse_matrix, node, shape))
        elif not hasattr(node, "shape"):
            yield from _datasets(node)
        elif kind in _CLASSES:
            yield name, _Entry(node.shape[::-1], partial(Reversed, stored_dataset(node)))


def _sparse_matrix(group: Any, shape: tuple[int, int]) -> Any:
    from scipy.sparse import csc_array

    parts: list[Any] = [group[key][:] if key in group else [] for key in ("data", "ir", "jc")]
    return csc_array(tuple(parts), shape=shape)


def _open_entry(path: Path, entries: dict[str, _Entry], variable: str | None) -> Any:
    # A Tensor Toolbox object is one tensor, under the object's name.
    for name in [key.removesuffix("/size") for key in entries if key.endswith("/size")]:
        if {f"{name}/subs", f"{name}/vals"} <= set(entries):
            size, subs, vals = (entries.pop(f"{name}/{key}") for key in ("size", "subs", "vals"))
            shape = tuple(int(n) for n in _values(size).ravel())
            entries[name] = _Entry(shape, partial(_sptensor, subs, vals, shape))
        elif f"{name}/data" in entries:
            entries[name] = entries.pop(f"{name}/data")
    # MATLAB gives vectors and scalars two modes too.
    tensors = [name for name, entry in entries.items() if sum(n > 1 for n in entry.shape) >= 2]
    value = entries[choose(path, entries, variable, tensors)].load()
    if hasattr(value, "tocsc") and not hasattr(value, "fill_value"):
        return require("sparse", "sparse").COO.from_scipy_sparse(value)
    return value if hasattr(value, "nnz") else as_dask(value)


def _values(entry: _Entry) -> np.ndarray:
    return np.asarray(as_array(entry.load())[:])


def _sptensor(subs: _Entry, vals: _Entry, shape: tuple[int, ...]) -> Any:
    columns = [*(_values(subs).T.astype(np.int64) - 1), _values(vals).ravel().astype(float)]
    return to_coo(columns, shape)
