"""Several files as one array: lists and globs."""

import glob
import os
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from dtensor import options
from dtensor.io.extras import is_from, require
from dtensor.io.urls import redacted

Paths = options.Location | Sequence[options.Location]


def is_paths(x: Any) -> TypeGuard[Paths]:
    several = isinstance(x, list | tuple) and len(x) > 0
    return all(isinstance(item, str | os.PathLike) for item in (x if several else [x]))


def paths_of(paths: Paths) -> list[str]:
    """With each local glob expanded, in the order of the numbers in the names: 2 before 10."""
    found = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        name = os.fspath(path).removeprefix("file://")
        local = os.path.expanduser(name)
        if "://" in name or not re.search(r"[*?\[]", name) or os.path.lexists(local):
            found.append(name)
        elif matches := glob.glob(local, recursive=True):
            found += sorted(matches, key=_natural)
        else:
            raise FileNotFoundError(f"No file matches {name}.")
    if not found:
        raise ValueError("The list of files is empty.")
    return found


def bytes_on_disk(paths: Sequence[str]) -> int | None:
    """Of these files and folders together, if all are local."""
    if not paths or any("://" in path for path in paths):
        return None
    roots = [Path(path).expanduser() for path in paths]
    files = (file for root in roots for file in (root, *root.rglob("*")))
    return sum(file.stat().st_size for file in files if file.is_file())


def joined(pieces: Sequence[Any], paths: Sequence[str], along: Hashable = None) -> Any:
    """Arrays, or Datasets, as one. See `dtensor.open`."""
    names = [redacted(path) if "://" in path else path for path in paths]
    labelled = [is_from(piece, "xarray", "DataArray", "Dataset") for piece in pieces]
    if all(labelled):
        return _join_labelled(list(pieces), names, along)
    if any(labelled):
        which = names[labelled.index(True)], names[labelled.index(False)]
        raise ValueError(
            "{} has dimension names and {} has none, so they cannot be joined.".format(*which)
        )
    first = pieces[0]
    mode = None if along is None else options.mode(along, "along", first.ndim, None)
    for name, piece in zip(names, pieces):
        sizes = enumerate(zip(piece.shape, first.shape))
        if piece.ndim != first.ndim or any(a != b for m, (a, b) in sizes if m != mode):
            raise ValueError(
                f"{name} has shape {piece.shape}, and {names[0]} has {first.shape}. Arrays without "
                "labels are stacked, unless along= (--along) names a mode to continue."
            )
    return np.stack(pieces) if mode is None else np.concatenate(pieces, mode)


def _natural(name: str) -> list[Any]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]


def _join_labelled(pieces: list[Any], names: list[str], along: Hashable) -> Any:
    xr, first = require("xarray", "files"), pieces[0]
    for name, piece in zip(names, pieces):
        if (own := _contents(piece)) != (wanted := _contents(first)):
            key = next(k for k in [*wanted, *own] if own.get(k) != wanted.get(k))
            raise ValueError(
                f"The files do not match in {key!r}: {names[0]} has {wanted.get(key, 'none')}, "
                f"and {name} has {own.get(key, 'none')}."
            )
    if isinstance(along, int) and hasattr(first, "ndim"):
        along = first.dims[options.mode(along, "along", first.ndim, first.dims)]
    dim = _changing(pieces) if along is None else along
    if dim in first.coords and first[dim].ndim <= 1 and first[dim].dtype.kind not in "US":
        labels = [np.atleast_1d(piece[dim].values) for piece in pieces]
        falling = any(len(run) > 1 and run[0] > run[-1] for run in labels)
        if not isinstance(labels[0][0], str):
            order = sorted(range(len(pieces)), key=lambda n: labels[n][0], reverse=falling)
            pieces = [pieces[n] for n in order]
    # Variables that lack the dimension, such as a land mask, must agree and are kept once.
    each = (
        {"data_vars": "minimal" if dim in first.dims else "all"}
        if hasattr(first, "data_vars")
        else {}
    )
    try:
        whole = xr.concat(
            pieces,
            dim,
            coords="different",
            compat="equals",
            join="exact",
            combine_attrs="drop_conflicts",
            **each,
        )
    except ValueError as error:
        raise ValueError(f"Cannot join the files along {dim!r}: {error}") from error
    if dim in whole.indexes and not (index := whole.indexes[dim]).is_unique:
        raise ValueError(f"The files overlap: {dim}={index[index.duplicated()][0]} occurs twice.")
    return whole


def _contents(piece: Any) -> dict[Hashable, str]:
    """What must agree for numbers to be comparable."""
    fields = piece.variables if hasattr(piece, "data_vars") else {"values": piece, **piece.coords}
    return {
        name: f"dimensions {sorted(map(str, field.dims))} and units {field.attrs.get('units')!r}"
        for name, field in fields.items()
    }


def _changing(pieces: list[Any]) -> Hashable:
    """The dimension, or else the single label, that differs from file to file."""
    first = pieces[0]

    def differs(name: Hashable) -> bool:
        return any(not piece[name].variable.equals(first[name].variable) for piece in pieces)

    found = [dim for dim in first.dims if differs(dim)]
    found = found or [name for name, c in first.coords.items() if not c.ndim and differs(name)][:1]
    if len(found) > 1 or not (found or not first.indexes):
        which = f"differ in {' and '.join(map(repr, found))}" if found else "have the same labels"
        raise ValueError(
            f"The files {which}. They must differ in one dimension; or along= (--along) can name "
            "a new one, to stack them."
        )
    return found[0] if found else "file"
