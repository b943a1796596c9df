"""MATLAB's .mat files, with cell arrays and the dense and sparse tensors of Tensor Toolbox.

Each format is first turned into a tree: a struct or an object is a dict, a cell array is a
`_Cell`, text is a str, and a numeric array is itself.
"""

import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dtensor.io.chunking import chunked
from dtensor.io.coordinates import from_scipy, from_subscripts, is_scipy_sparse
from dtensor.io.extras import require
from dtensor.io.hdf5_dataset import Hdf5Dataset, hdf5_file
from dtensor.io.stored import Reversed
from dtensor.io.variables import choose, listing, text

_NUMERIC = {"double", "single", "logical"}
_NUMERIC |= {f"{u}int{8 << n}" for u in ("", "u") for n in range(4)}
_MODELS = ("ktensor", "ttensor")  # one of their parts would pass for the data
_DATA_CLASSES = ("tensor", "sptensor", "table", "timetable", "dataset")


class _Cell(NamedTuple):
    grid: tuple[int, ...]
    items: list[Any]
    """In MATLAB's order."""


class _Unreadable(NamedTuple):
    kind: str


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    load: Callable[[], Any]
    tensor: bool
    """Whether it could be the file's data."""
    cells: bool = False


def open_mat5(path: Path, variable: str | None) -> Any:
    """Formats 5 to 7 compress each variable whole, so it is read at once."""
    import scipy.io

    def load(names: list[str] | None) -> dict[str, Any]:
        read = partial(scipy.io.loadmat, path, variable_names=names, appendmat=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Duplicate variable name")  # of nameless objects
            warnings.simplefilter("error", np.exceptions.ComplexWarning)
            try:  # MATLAB stores whole-numbered doubles in a narrower type
                found = read(mat_dtype=True)
            except np.exceptions.ComplexWarning:
                found = read()
        return {_name(k, v): _tree(v) for k, v in found.items() if not k.startswith("__")}

    damage = OSError, IndexError, TypeError, ValueError, zlib.error, scipy.io.matlab.MatReadError
    try:
        tree = (variable and load([variable.strip("/").split("/")[0]])) or load(None)
    except damage as error:
        raise ValueError(f"{path} is a truncated or damaged .mat file: {error}") from error
    return _open_entry(path, tree, variable)


def _name(key: str, value: Any) -> str:
    """Older SciPy files an object of a `classdef` class under "None", with its name inside."""
    return text(value["s0"].item()) if key == "None" and "s0" in (value.dtype.names or ()) else key


def _tree(value: Any) -> Any:
    kind = getattr(value, "classname", None)
    if type(value).__name__ == "MatlabOpaque":
        return _Unreadable(str(text(value["s2" if "s2" in value.dtype.names else "_Class"].item())))
    if kind in _MODELS or type(value).__name__ == "MatlabFunction" or not hasattr(value, "dtype"):
        return _Unreadable(kind or "function")
    if value.dtype.names:  # a struct array has a cell for each field
        fields = {name: np.asarray(value[name]) for name in value.dtype.names}
        return {name: _tree(f.item() if value.size == 1 else f) for name, f in fields.items()}
    if value.dtype.kind == "O":
        return _Cell(value.shape, [_tree(item) for item in value.ravel("F")])
    if value.dtype.kind == "U":
        return "".join(value.ravel())
    return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder())


def open_mat73(path: Path, variable: str | None) -> Any:
    """Format 7.3 is HDF5, with the modes reversed."""
    with hdf5_file(path) as file:
        names = [name for name in file if not name.startswith("#")]
        wanted = {(variable or "").strip("/").split("/")[0]}.intersection(names) or names
        return _open_entry(path, {name: _tree73(file[name]) for name in wanted}, variable)


def _tree73(node: Any) -> Any:
    kind = text(node.attrs.get("MATLAB_class", ""))
    if kind in _MODELS or node.attrs.get("MATLAB_object_decode") in (1, 3):
        return _Unreadable(kind)
    if "MATLAB_empty" in node.attrs:
        return np.empty((0, 0))
    if "MATLAB_sparse" in node.attrs:
        from scipy.sparse import csc_array

        parts: list[Any] = [node[key][:] if key in node else [] for key in ("data", "ir", "jc")]
        return csc_array(tuple(parts), (int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1))
    if not hasattr(node, "shape"):
        return {name: _tree73(child) for name, child in node.items()}
    if node.dtype.kind == "O":  # references
        return _Cell(node.shape[::-1], [_tree73(node.file[ref]) for ref in node[()].ravel()])
    if kind == "char":
        return "".join(map(chr, node[()].ravel()))
    return Reversed(Hdf5Dataset(node, borrowed=False)) if kind in _NUMERIC else _Unreadable(kind)


def _open_entry(path: Path, tree: dict[str, Any], variable: str | None) -> Any:
    entries = dict(entry for name, node in tree.items() for entry in _entries(name, node))
    tensors = [name for name, entry in entries.items() if entry.tensor]
    plain = [name for name in tensors if not entries[name].cells]
    if variable is None and len(plain) == 1 and len(tensors) == 2:
        # Slices in cells commonly come with a matrix that describes them, such as concentrations.
        chosen = max(tensors, key=lambda name: (len(entries[name].shape), name in plain))
        held = listing((name, entries[name].shape) for name in tensors)
        warnings.warn(
            f"{path} holds {held}. Opening {chosen!r}; variable= picks the other.", stacklevel=5
        )
        tensors = [chosen]
    return entries[choose(path, entries, variable, tensors)].load()


def _entries(name: str, node: Any) -> Iterator[tuple[str, _Entry]]:
    if hasattr(node, "shape"):
        yield name, _Entry(node.shape, partial(_load, node), _is_tensor(node.shape))
    elif isinstance(node, _Unreadable):
        problem = f"{name!r} is a MATLAB {node.kind} object. Save its values as a numeric array."
        yield name, _Entry((), partial(_refuse, problem), node.kind in _DATA_CLASSES)
    elif isinstance(node, _Cell):
        yield from _cell_entries(name, node)
    elif isinstance(node, dict):
        arrays = {key for key, field in node.items() if hasattr(field, "shape")}
        if {"size", "subs", "vals"} <= arrays:
            shape = tuple(int(n) for n in node["size"][:].ravel())
            yield name, _Entry(shape, partial(_sptensor, name, node, shape), _is_tensor(shape))
            return
        if {"size", "data"} <= arrays:  # a Tensor Toolbox tensor goes by its own name
            node = dict(node)
            yield from _entries(name, node.pop("data"))
        for key, field in node.items():
            yield from _entries(f"{name}/{key}", field)


def _cell_entries(name: str, cell: _Cell) -> Iterator[tuple[str, _Entry]]:
    """Slices of one shape are one tensor. Other cells are named by their number."""
    shapes = {getattr(item, "shape", None) for item in cell.items}
    if len(shapes) == 1 and (each := shapes.pop()) is not None:
        shape = (*each, *(n for n in cell.grid if n > 1))
        yield name, _Entry(shape, partial(_stacked, cell), _is_tensor(each), cells=True)
        return
    problem = (
        f"{name!r} is a cell array whose cells are not numeric arrays of one shape. "
        f"Name one of them, as '{name}/1'."
    )
    yield name, _Entry(cell.grid, partial(_refuse, problem), False)
    for number, item in enumerate(cell.items, 1):
        yield from _entries(f"{name}/{number}", item)


def _is_tensor(shape: tuple[int, ...]) -> bool:
    """MATLAB gives vectors and scalars two modes too."""
    return sum(n > 1 for n in shape) >= 2


def _refuse(problem: str) -> None:
    raise ValueError(problem)


def _load(array: Any) -> Any:
    return from_scipy(array) if is_scipy_sparse(array) else chunked(array)


def _stacked(cell: _Cell) -> Any:
    """As MATLAB's `cat`: the cell's modes follow those of its slices."""
    parts = [_load(item) for item in cell.items]
    if any(map(is_scipy_sparse, cell.items)):
        coo = require("sparse", "sparse").COO
        parts = [part if isinstance(part, coo) else coo(np.asarray(part)) for part in parts]
    for n in filter(lambda n: n > 1, cell.grid):
        parts = [np.stack(parts[i : i + n], -1) for i in range(0, len(parts), n)]
    return parts[0]


def _sptensor(name: str, fields: dict[str, Any], shape: tuple[int, ...]) -> Any:
    absent = np.nan if str(fields.get("type")) == "incomplete" else 0.0
    subs = fields["subs"][:].astype(np.int64) - 1
    return from_subscripts(subs, fields["vals"][:], shape, f"The sptensor {name!r}", absent)
