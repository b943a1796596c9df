"""Finding labels among others, whatever type each side keeps them in."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from dtensor.kernels.products import Array


def positions(known: Any, wanted: Any, dim: Hashable = None) -> Array:
    """Where each wanted label is among the known ones, which are distinct; -1 if nowhere."""
    import pandas

    known, wanted = _plain(known), _plain(wanted)
    if known.nlevels > 1 and known.nlevels == wanted.nlevels:
        if None not in known.names and set(known.names) == set(wanted.names):
            wanted = wanted.reorder_levels(known.names)
        levels = [
            known.get_level_values(n).factorize(use_na_sentinel=False) for n in range(known.nlevels)
        ]
        codes = [positions(v, wanted.get_level_values(n), dim) for n, (_, v) in enumerate(levels)]
        known = pandas.MultiIndex.from_arrays([own for own, _ in levels])
        return known.get_indexer(pandas.MultiIndex.from_arrays(codes))
    ours, theirs = _comparable(known, wanted)
    if not ours.is_unique or len(ours.dropna()) < len(known.dropna()):
        ours, theirs = known, wanted  # the conversion lost what tells them apart
    rows = np.array(ours.get_indexer(theirs))
    if wanted.nlevels == 1:
        rows[theirs.isna() & ~wanted.isna()] = -1
    if _may_round(ours, theirs):
        rows[rows < 0] = _rounded(np.asarray(ours, float), np.asarray(theirs[rows < 0], float))
    if len(rows) and rows.max() < 0 and len(wanted.dropna()) and _kind(ours) != _kind(theirs):
        raise ValueError(
            f"The labels of {dim!r} are {_kind(known)}, such as {known[0]!r}, and cannot be "
            f"matched with {_kind(wanted)}, such as {wanted[0]!r}."
        )
    return rows


def same(first: Any, second: Any) -> bool:
    """Whether two sequences have the same labels in the same order. They may repeat."""
    if getattr(first, "nlevels", 0) == 1 and first.dtype == second.dtype and first.equals(second):
        return True
    first, second = _plain(first), _plain(second)
    if len(first) != len(second) or first.nlevels != second.nlevels:
        return False
    if first.nlevels > 1:
        pairs = (
            (first.get_level_values(n), second.get_level_values(n)) for n in range(first.nlevels)
        )
        return first.names == second.names and all(same(*pair) for pair in pairs)
    a, b = _comparable(first, second)
    if len({labels.nunique() for labels in (first, second, a, b)}) > 1:
        return False  # one type cannot tell them apart
    if a.equals(b):
        return a.isna().sum() == first.isna().sum() == second.isna().sum()
    if not _may_round(a, b):
        return False
    a, b = np.asarray(a, float), np.asarray(b, float)
    return bool(np.all(_close(a, b, a) | (np.isnan(a) & np.isnan(b))))


def is_distinct(labels: Any) -> bool:
    return _plain(labels).is_unique


def concatenated(old: Array, new: Array, axis: int, name: Hashable) -> Array:
    """Labels joined in the type of the old ones. NumPy alone would turn dates into integers."""
    kinds = {old.dtype.kind, new.dtype.kind}
    if kinds <= set("iuf") or (len(kinds) == 1 and kinds != {"O"}):
        return np.concatenate([old, new], axis)
    first, second = _plain(old.ravel()), _plain(new.ravel())
    if _kind(first) == _kind(second) and (kinds == {"O"} or _kind(first) == "text"):
        return np.concatenate(
            [np.asarray(first).reshape(old.shape), np.asarray(second).reshape(new.shape)], axis
        )
    _, converted = _comparable(first, second)
    if old.dtype.kind not in "iufmM" or _kind(first) != _kind(converted) or converted.hasnans:
        raise ValueError(
            f"The block's coordinate {name!r} holds {_kind(second)} ({new.dtype}), but the "
            f"stream's holds {_kind(first)} ({old.dtype}). Convert it."
        )
    return np.concatenate([old, np.asarray(converted).reshape(new.shape)], axis)


def _plain(labels: Any) -> Any:
    """As a pandas index of text, numbers, times or tuples, without categories or nullable types."""
    import pandas

    if not getattr(getattr(labels, "dtype", None), "isnative", True):
        labels = np.asarray(labels)  # pandas cannot look up numbers in the other byte order
    if not isinstance(labels, pandas.Index):
        values = labels if hasattr(labels, "dtype") else list(labels)
        if isinstance(values, np.ndarray) and values.dtype.kind in "iuf":
            wide = np.float32 if values.dtype == np.float16 else values.dtype.newbyteorder("=")
            values = values.astype(wide, copy=False)
        labels = pandas.Index(values)
    if labels.nlevels > 1:
        return labels
    if isinstance(labels, pandas.MultiIndex):
        return _plain(labels.get_level_values(0))
    if isinstance(labels.dtype, np.dtype) and labels.dtype.kind in "iufmM":
        return labels
    items = [x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in labels]
    return pandas.Index([np.nan if x is pandas.NA else x for x in items])


def _kind(labels: Any) -> str:
    inferred = labels.dropna().inferred_type
    if inferred in ("datetime64", "datetime", "date"):
        return "dates with a time zone" if getattr(labels, "tz", None) else "dates"
    if len(labels) and hasattr(labels[0], "calendar"):
        return "calendar dates"
    if labels.dtype.kind in "iuf" or inferred == "interval":  # pandas finds a number in its bin
        return "numbers"
    return {"string": "text", "timedelta64": "durations", "period": "periods"}.get(
        inferred, "objects"
    )


def _comparable(first: Any, second: Any) -> tuple[Any, Any]:
    """Both in one type, if their types can spell the same labels. What cannot is missing."""
    import pandas

    kinds = {_kind(first), _kind(second)}

    def converted(labels: Any) -> Any:
        if kinds == {"numbers", "text"} and _kind(labels) == "text":
            return pandas.to_numeric(labels, errors="coerce")
        if "dates" in kinds and kinds <= {"dates", "text"}:
            return pandas.to_datetime(labels, errors="coerce", format="ISO8601")
        if "calendar dates" in kinds and kinds <= {"calendar dates", "dates"}:
            dates = pandas.to_datetime(labels) if _kind(labels) == "dates" else labels
            return pandas.Index([date.isoformat() for date in dates])
        return labels

    return converted(first), converted(second)


def _may_round(first: Any, second: Any) -> bool:
    kinds = {first.dtype.kind, second.dtype.kind}
    return "f" in kinds and kinds <= set("iuf")


def _rounded(known: Array, wanted: Array) -> Array:
    """The positions of numbers that differ from known ones only by rounding."""
    order = np.argsort(known)[: np.count_nonzero(~np.isnan(known))]
    if not len(order):
        return np.full(len(wanted), -1)
    ascending = known[order]
    nearest = order[np.searchsorted((ascending[1:] + ascending[:-1]) / 2, wanted)]
    return np.where(_close(known[nearest], wanted, known), nearest, -1)


def _close(a: Array, b: Array, grid: Array) -> Array:
    """One is the other in float32, or they agree as `arange` and `linspace` do."""
    distinct = np.unique(grid[np.isfinite(grid)])
    step = np.diff(distinct).min(initial=np.inf)
    noise = min(1e-12 * np.abs(distinct).max(initial=0), step / 1000)
    with np.errstate(over="ignore", invalid="ignore"):
        single = (a.astype(np.float32) == b) | (a == b.astype(np.float32))
        return (single & (np.abs(a - b) < step / 4)) | (np.abs(a - b) <= noise) | (a == b)
