"""Columns of indices and values to a sparse tensor, in little more memory than the result."""

import math
from typing import Any

import numpy as np

from dtensor.io.extras import is_from, require


def index_dtype(largest: int) -> type[np.signedinteger]:
    return np.int32 if largest < 2**31 else np.int64


def to_coo(columns: list[np.ndarray], shape: tuple[int, ...], fill_value: float = 0.0) -> Any:
    """A sorted `sparse.COO` with duplicates summed and explicit zeros kept.

    `columns` holds 0-based indices for each mode, then the values. It is used up, so that
    each array is freed as soon as it has served.
    """
    sparse = require("sparse", "sparse")
    linear = math.prod(shape) < 2**63  # then one key sorts several times as fast
    if linear:
        key = columns.pop(0).astype(np.int64)
        for size in shape[1:]:
            key *= size
            key += columns.pop(0)
        columns.insert(0, key)
        del key
    if not linear or np.any(columns[0][1:] <= columns[0][:-1]):
        _sort_and_sum(columns)
    values = columns.pop()
    coords = np.empty((len(shape), len(values)), index_dtype(max(shape)))
    for mode in reversed(range(len(shape))):
        if linear:
            np.divmod(columns[0], shape[mode], out=(columns[0], coords[mode]), casting="unsafe")
        else:
            coords[mode] = columns.pop()
    columns.clear()
    return sparse.COO(
        coords, values, shape, has_duplicates=False, sorted=True, fill_value=fill_value
    )


def from_subscripts(
    subs: np.ndarray, vals: np.ndarray, shape: Any, name: str, fill_value: float = 0.0
) -> Any:
    """From a row of 0-based indices for each value, as Tensor Toolbox keeps them."""
    shape = tuple(map(int, shape))
    if subs.size != vals.size * len(shape):
        raise ValueError(f"{name} has subscripts of shape {subs.shape} for {vals.size} values.")
    subs = subs.reshape(-1, len(shape)).astype(np.int64, copy=False)
    if len(subs) and (subs.min() < 0 or np.any(subs.max(axis=0) >= shape)):
        raise ValueError(f"{name} has subscripts outside its shape, {shape}.")
    return to_coo([*subs.T, vals.ravel().astype(np.result_type(vals, 0.0))], shape, fill_value)


def is_scipy_sparse(x: Any) -> bool:
    return is_from(x, "scipy.sparse", "sparray", "spmatrix")


def from_scipy(x: Any) -> Any:
    """A SciPy sparse array or matrix, of any format, as a `sparse.COO`."""
    x = x.tocoo()
    return to_coo([*x.coords, x.data], x.shape)


def _sort_and_sum(columns: list[np.ndarray]) -> None:
    order = np.argsort(columns[0]) if len(columns) == 2 else np.lexsort(columns[-2::-1])
    for n in range(len(columns)):
        columns[n] = columns[n][order]
    first = np.zeros(len(order), bool)
    del order
    first[:1] = True
    for n in range(len(columns) - 1):
        first[1:] |= columns[n][1:] != columns[n][:-1]
    if not first.all():
        columns[-1] = np.add.reduceat(columns[-1], np.flatnonzero(first))
        for n in range(len(columns) - 1):
            columns[n] = columns[n][first]
