"""pandas tables as labelled tensors."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import numpy as np

from dtensor import options
from dtensor.io.coordinates import to_coo
from dtensor.io.extras import require


def from_frame(
    df: Any,
    modes: Sequence[Hashable],
    value: Hashable | None = None,
    *,
    absent: Literal["zero", "missing"] = "zero",
    duplicates: Literal["error", "sum", "mean"] = "error",
) -> Any:
    """Make a sparse tensor from a table with one row per entry.

    Parameters
    ----------
    df : pandas.DataFrame
    modes : sequence of names
        The columns or index levels that become modes. A mode's labels are its sorted
        distinct values, or a categorical's categories. A row with no label is an error.
    value : name, optional
        The numeric column that holds the entries. By default, rows are counted.
    absent : {"zero", "missing"}
        What a combination with no row stands for: zero (counts, sales) or an unknown value
        (ratings, measurements). A NaN in `value` is allowed only with "missing".
    duplicates : {"error", "sum", "mean"}
        What to do with values that share all their labels.

    Returns
    -------
    xarray.DataArray
        It wraps a `sparse.COO`, and has the labels as coordinates.

    Examples
    --------
    >>> import pandas as pd
    >>> mail = pd.DataFrame({"sender": ["b", "a", "b"], "day": [1, 2, 1]})
    >>> from_frame(mail, modes=["sender", "day"]).data.todense()
    array([[0., 1.],
           [2., 0.]])
    """
    pd, xr = require("pandas", "sparse"), require("xarray", "sparse")
    if not isinstance(df, pd.DataFrame):
        raise TypeError(f"Expected a pandas DataFrame, but got a {type(df).__name__}.")
    options.choice(absent, "absent", ("zero", "missing"))
    options.choice(duplicates, "duplicates", ("error", "sum", "mean"))
    if isinstance(modes, str) or len(modes) < 2 or len({*modes, value}) != len(modes) + 1:
        raise ValueError(f"modes must list two or more different columns, not `value`: {modes!r}.")
    if len(df) == 0:
        raise ValueError("The table has no rows.")

    codes, labels = zip(*(_encode(pd, _column(df, mode)) for mode in modes))
    shape = tuple(map(len, labels))
    values = np.ones(len(df)) if value is None else _values(_column(df, value), absent)
    seen = ~np.isnan(values)
    codes, values = tuple(column[seen] for column in codes), values[seen]
    tensor = to_coo([*codes, values], shape, np.nan if absent == "missing" else 0.0)
    if value is not None and tensor.nnz < len(values) and duplicates != "sum":
        counts = to_coo([*codes, np.ones(len(values))], shape).data
        if duplicates == "error":
            where = tensor.coords[:, counts.argmax()]
            example = ", ".join(f"{m}={names[i]}" for m, names, i in zip(modes, labels, where))
            raise ValueError(
                f"{counts.max():.0f} rows have {example}. Say how to combine rows that share "
                "their labels, with duplicates='sum' or duplicates='mean'."
            )
        tensor.data /= counts
    coords = {str(mode): (str(mode), names) for mode, names in zip(modes, labels)}
    return xr.DataArray(tensor, coords, list(coords), "count" if value is None else value)


def from_pandas(table: Any) -> Any:
    """A DataFrame as a labelled matrix, and a Series as one slice. Long tables are refused."""
    xr = require("xarray", "files")
    columns = table if table.ndim == 2 else table.to_frame()
    advice = "For a table with one row per entry, use dt.from_frame(df, modes, value)."
    for name, dtype in columns.dtypes.items():
        if dtype.kind not in "biuf":
            raise TypeError(f"Column {name!r} has dtype {dtype}, not real numbers. {advice}")
    if columns.shape[1] == 1 and table.index.nlevels > 1:
        raise ValueError(
            f"The table is one column with {table.index.nlevels} index levels. {advice}"
        )
    if all(isinstance(dtype, np.dtype) and dtype.kind != "b" for dtype in columns.dtypes):
        values = table.to_numpy()
    else:
        values = table.to_numpy(float, na_value=np.nan)
    names = [axis.name for axis in table.axes]
    dims = [f"dim_{n}" if a is None or names.count(a) > 1 else str(a) for n, a in enumerate(names)]
    array = xr.DataArray(values, dims=dims)
    for dim, axis in zip(dims, table.axes):
        if axis.nlevels > 1:
            axis = axis.set_names([str(a or f"{dim}_{n}") for n, a in enumerate(axis.names)])
            array = array.assign_coords(xr.Coordinates.from_pandas_multiindex(axis, dim))
        else:
            array = array.assign_coords({dim: (dim, axis)})
    return array


def _column(df: Any, name: Hashable) -> Any:
    if name in df.columns:
        if df[name].ndim > 1:
            raise ValueError(f"The table has several columns named {name!r}.")
        return df[name]
    if name is not None and name in df.index.names:
        return df.index.get_level_values(name).to_series(index=df.index)
    raise ValueError(f"The table has no column {name!r}. Its columns: {list(df.columns)}.")


def _encode(pd: Any, column: Any) -> tuple[np.ndarray, Any]:
    """Each row's position along the mode, and the mode's labels."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, labels = column.cat.codes.to_numpy(), column.cat.categories
    else:
        codes, labels = pd.factorize(column, sort=True)
    if np.any(codes < 0):
        raise ValueError(
            f"Column {column.name!r} has no label in {np.sum(codes < 0)} row(s), first at index "
            f"{column.index[codes.argmin()]}. Drop those rows (df.dropna) or label them."
        )
    return codes, labels if getattr(labels, "tz", None) else labels.to_numpy()


def _values(column: Any, absent: str) -> np.ndarray:
    if column.dtype.kind not in "biuf":
        raise TypeError(
            f"Column {column.name!r} has dtype {column.dtype}, but values must be real numbers. "
            "Convert it with pd.to_numeric."
        )
    values = column.to_numpy(np.float32 if column.dtype == np.float32 else float, na_value=np.nan)
    if absent == "zero" and (gaps := np.isnan(values)).any():
        raise ValueError(
            f"Column {column.name!r} is NaN in {gaps.sum()} row(s), first at index "
            f"{column.index[gaps.argmax()]}. Fill or drop those rows, or pass absent='missing'."
        )
    return values
