"""Pairing labelled data with a model: by names and labels, or not at all."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dtensor.formats.labels import Labels, is_labelled, labels_of
from dtensor.formats.lookup import concatenated, is_distinct, positions, same
from dtensor.io import opened
from dtensor.kernels.forms import Tucker, take
from dtensor.kernels.products import Array

_BY_POSITION = "To pair them by position, pass plain arrays: x.data, or tuple(model)."


def in_mode_order(x: Any, labels: Labels | None) -> Any:
    """`x`, opened if it is a path or a table, with the dimensions of `labels` in their order."""
    x = opened(x)
    if labels is None or not is_labelled(x) or x.ndim != len(labels.dims):
        return x
    order = _order(labels.dims, x.dims)
    x = x if order == sorted(order) else x.transpose(*(x.dims[axis] for axis in order))
    unnamed = {old: new for old, new in zip(x.dims, labels.dims) if old != new and _is_unnamed(old)}
    return x.rename(unnamed) if unnamed else x


def aligned(x: Any, labels: Labels | None, free: int | None = None) -> Any:
    """`in_mode_order(x)`, with the same labels in the same order along every mode but `free`."""
    x = in_mode_order(x, labels)
    if labels is None or not is_labelled(x) or x.ndim != len(labels.dims):
        return x
    for mode, rows in matching_rows(labels, labels_of(x), free).items():
        _require_all(rows, labels, mode)
        flipped = np.all(np.diff(rows) == -1)  # a slice copies nothing
        x = x.isel({x.dims[mode]: slice(None, None, -1) if flipped else np.argsort(rows)})
    return x


def matching_rows(
    ours: Labels | None, theirs: Labels | None, free: int | None = None
) -> dict[int, Array]:
    """Our row for each of theirs, in every mode but `free` where the labels are not the same."""
    if ours is None or theirs is None or len(ours.dims) != len(theirs.dims):
        return {}
    found, bare = {}, set()
    for mode, dim in enumerate(ours.dims):
        if mode == free:
            continue
        if (keys := _keys(ours, theirs, mode)) is None:
            bare.add(dim)
        elif not same(*keys):
            if not is_distinct(keys[0]):
                raise ValueError(
                    f"The coordinate {dim!r} differs from the model's, whose labels repeat and so "
                    f"name no place. {_BY_POSITION}"
                )
            found[mode] = rows = positions(*keys, dim)
            if (unknown := rows < 0).any():
                raise ValueError(
                    f"The coordinate {dim!r} differs from the model's, which does not know "
                    f"{unknown.sum()} of the labels of {dim!r}, such as {keys[1][unknown][0]}. "
                    f"Select or assign the labels that it was fitted to. {_BY_POSITION}"
                )
    for name, grid in ours.coords.items():  # a curvilinear grid can be checked, but not reordered
        other = theirs.coords.get(name)
        if other is None or len(grid.dims) < 2 or not {*grid.dims} == {*other.dims} <= bare:
            continue
        values = other.values.transpose([other.dims.index(dim) for dim in grid.dims])
        if values.shape == grid.values.shape and not same(grid.values.ravel(), values.ravel()):
            raise ValueError(f"The coordinate {name!r} differs from the model's. {_BY_POSITION}")
    return found


def matched_model(model: Any, labels: Labels | None, *, whole: bool = False) -> Any:
    """A model, a pair or a list of factors, with its modes and rows in the order of `labels`.

    Rows that `labels` lacks are dropped, or refused if the model must stay `whole`. What needs no
    change is returned as it is, and anything else as bare arrays.
    """
    own = labels_of_model(model)
    if labels is None or own is None or len(own.dims) != len(labels.dims):
        return model
    head, factors = model if is_pair(model) else (None, model)
    order = _order(labels.dims, own.dims)
    own = replace(own, dims=tuple(own.dims[mode] for mode in order))
    factors = [None if factors[mode] is None else np.asarray(factors[mode]) for mode in order]
    rows = matching_rows(own, labels)
    for mode in rows if whole else ():
        _require_all(rows[mode], own, mode)
    if not rows and order == sorted(order) and not isinstance(model, list | tuple):
        return model
    if head is not None and np.ndim(head) == len(order):
        return tuple(take(Tucker(np.transpose(head, order), factors), rows))
    factors = [f[rows[m]] if m in rows and f is not None else f for m, f in enumerate(factors)]
    return (head, factors) if is_pair(model) else factors


def matched_factor(factor: Any, labels: Labels | None, mode: int) -> Any:
    """One factor, with its rows in the order of that mode of `labels`."""
    if labels is None or not is_labelled(factor := opened(factor)) or factor.ndim != 2:
        return factor
    factor = factor.T if factor.dims[1] == labels.dims[mode] != "dim_1" else factor
    factors = [factor if m == mode else None for m in range(len(labels.dims))]
    return matched_model(factors, labels)[mode]


def labels_of_model(model: Any) -> Labels | None:
    """A model's own, or those on the rows of factors given as DataArrays or DataFrames."""
    if not isinstance(model, list | tuple):
        return labels if isinstance(labels := getattr(model, "labels", None), Labels) else None
    factors = model[1] if is_pair(model) else model
    dims: list[Hashable] = [f"dim_{mode}" for mode in range(len(factors))]
    coords: dict[Hashable, Any] = {}
    levels: dict[Hashable, Any] = {}
    found = False
    for mode, factor in enumerate(factors):
        if hasattr(factor, "ndim") and is_labelled(factor := opened(factor)) and factor.ndim == 2:
            rows = factor.isel({factor.dims[1]: 0}, drop=True)
            if _is_unnamed(rows.dims[0]):
                rows = rows.rename({rows.dims[0]: dims[mode]})
            own = labels_of(rows)
            assert own is not None
            dims[mode], found = own.dims[0], True
            coords |= {name: c for name, c in own.coords.items() if c.dims}
            levels |= own.levels
    return Labels(tuple(dims), coords, levels=levels) if found else None


def joined(old: Labels | None, new: Labels | None, mode: int) -> Labels | None:
    """A stream's labels after an aligned block. Coordinates along `mode` that it lacks go."""
    if old is None:
        return None
    dim, coords = old.dims[mode], {}
    for name, past in old.coords.items():
        fresh = None if new is None else new.coords.get(name)
        if dim not in past.dims:
            coords[name] = past
        elif fresh is not None and {*fresh.dims} == {*past.dims}:
            added = fresh.values.transpose([fresh.dims.index(d) for d in past.dims])
            values = concatenated(past.values, added, past.dims.index(dim), name)
            coords[name] = past._replace(values=values)
    levels = {d: names for d, names in old.levels.items() if set(names) <= set(coords)}
    return replace(old, coords=coords, levels=levels)


def is_pair(model: Any) -> bool:
    if not isinstance(model, list | tuple):
        return True
    nested = len(model) == 2 and isinstance(model[1], list | tuple)
    return nested and all(f is None or np.ndim(f) == 2 for f in model[1])


def _is_unnamed(dim: Hashable) -> bool:
    return isinstance(dim, str) and dim.startswith("dim_") and dim[4:].isdecimal()


def _order(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> list[int]:
    """Their axis for each of our modes. Only a dimension without a name goes by position."""
    if tuple(ours) != tuple(theirs) and set(ours) == set(theirs):
        return [theirs.index(dim) for dim in ours]
    for a, b in zip(ours, theirs):
        named = [dim for dim in (a, b) if not _is_unnamed(dim)]
        if a != b and (len(named) == 2 or any(dim in ours and dim in theirs for dim in named)):
            raise ValueError(
                f"The dimensions {tuple(theirs)} are not {tuple(ours)} in any order. Rename "
                f"them. {_BY_POSITION}"
            )
    return list(range(len(ours)))


def _keys(ours: Labels, theirs: Labels, mode: int) -> tuple[Any, Any] | None:
    """What names the rows of a mode on both sides: the index, or else the shared coordinates."""
    import pandas

    first, second = ours.index(mode), theirs.index(mode)
    if first is not None and second is not None:
        return first, second
    along = [
        {name: c.values for name, c in side.coords.items() if c.dims == (side.dims[mode],)}
        for side in (ours, theirs)
    ]
    if not (shared := [name for name in along[0] if name in along[1]]):
        return None
    first, second = (pandas.MultiIndex.from_arrays([a[n] for n in shared]) for a in along)
    return first, second


def _require_all(rows: Array, labels: Labels, mode: int) -> None:
    dim = labels.dims[mode]
    size = next(len(c.values) for c in labels.coords.values() if c.dims == (dim,))
    if len(rows) != size or len(np.unique(rows)) != size:
        raise ValueError(
            f"The coordinate {dim!r} differs from the model's: it has {len(np.unique(rows))} of "
            f"its {size} labels, in {len(rows)} places, but needs each of them once."
        )
