"""NumPy's indexing of a factored tensor, computing only what is asked for."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dtensor.kernels.forms import Form, Kruskal, Tucker, take
from dtensor.kernels.products import Array

_BATCH = 2**21  # entries in an intermediate when gathering scattered points
_SURELY_FITS = 2**28  # bytes
_POINTS = object()  # where an index array stood in a key


def select(form: Form, key: Any) -> Any:
    """`form.dense()[key]`.

    The wanted entries are computed as a tensor of the same order. NumPy then indexes that with
    a key of the same structure, and so applies its own rules for the result's axes.
    """
    box, points, template = _parse(key, form.shape)
    form = form.cut(box)
    try:
        spread = np.broadcast_shapes(*(rows.shape for rows in points.values()))
    except ValueError:
        shapes = " ".join(str(rows.shape) for rows in points.values())
        raise IndexError(f"Index arrays of shapes {shapes} cannot be broadcast.") from None
    count = math.prod(spread)
    sliced = math.prod(n for mode, n in enumerate(form.shape) if mode not in points)
    check_memory(count * sliced * form.head.itemsize)

    distinct = {mode: np.unique(rows, return_inverse=True) for mode, rows in points.items()}
    if math.prod(len(rows) for rows, _ in distinct.values()) <= count:
        # The points fill a grid, as with one index array or `np.ix_`.
        form = take(form, {mode: rows for mode, (rows, _) in distinct.items()})
        places = [inverse for _, inverse in distinct.values()]
    else:
        flat = {mode: np.broadcast_to(rows, spread).ravel() for mode, rows in points.items()}
        form = _merge_cp(form, flat) if isinstance(form, Kruskal) else _merge_tucker(form, flat)
        places = [np.arange(count).reshape(spread), *[np.array(0)] * (len(points) - 1)]

    part = form.dense()
    return part[tuple(places.pop(0) if item is _POINTS else item for item in template)]


def _parse(key: Any, shape: Sequence[int]) -> tuple[tuple[slice, ...], dict[int, Array], list[Any]]:
    """A slice for every mode, the index arrays by mode, and the key for the computed part."""
    items = [_as_index(item) for item in (key if isinstance(key, tuple) else (key,))]
    used = sum(map(_modes_used, items))
    if sum(item is Ellipsis for item in items) > 1:
        raise IndexError("An index can have only one ellipsis.")
    if used > len(shape):
        raise IndexError(f"Too many indices: {used}, for a model with {len(shape)} modes.")

    box = [slice(None)] * len(shape)
    points: dict[int, Array] = {}
    template: list[Any] = []
    mode = 0
    for item in items:
        width = _modes_used(item)
        if width == 0:
            template.append(item)
        elif isinstance(item, slice):
            box[mode] = item
            template.append(slice(None))
        elif item.dtype == bool:
            covered = tuple(shape[mode : mode + width])
            if item.shape != covered:
                raise IndexError(f"A mask of shape {item.shape} is on modes of shape {covered}.")
            points.update(enumerate(item.nonzero(), mode))
            template += [_POINTS] * width
        elif item.ndim == 0:
            row = int(_in_bounds(item, mode, shape[mode]))
            box[mode] = slice(row, row + 1)
            template.append(0)
        else:
            points[mode] = _in_bounds(item, mode, shape[mode])
            template.append(_POINTS)
        mode += len(shape) - used if item is Ellipsis else width
    return tuple(box), points, template


def _as_index(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    array = np.asarray(item)
    if array.size == 0 and not isinstance(item, np.ndarray):
        return array.astype(np.intp)
    if array.dtype.kind not in "biu":
        raise IndexError(
            "A model is indexed by integers, slices, ..., None, and integer or boolean arrays, "
            f"not by {array.dtype.name}. To select by label, use sel()."
        )
    return array


def _modes_used(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1


def _in_bounds(rows: Array, mode: int, size: int) -> Array:
    outside = (rows < -size) | (rows >= size)
    if outside.any():
        raise IndexError(f"Index {rows[outside][0]} is outside mode {mode}, of size {size}.")
    return rows.astype(np.intp) % size


def check_memory(nbytes: int, remedy: str = "Index a smaller part, or use to_dask().") -> None:
    if nbytes <= _SURELY_FITS:
        return
    from dask.utils import format_bytes
    from distributed.system import memory_limit  # knows a batch job's or container's limit

    if nbytes > (limit := memory_limit()):
        raise MemoryError(
            f"The result needs {format_bytes(nbytes)}, and this machine has "
            f"{format_bytes(limit)}. {remedy}"
        )


def _merge_cp(form: Kruskal, points: Mapping[int, Array]) -> Kruskal:
    """The form whose first indexed mode runs over the points, the others having size 1."""
    factors = list(form.factors)
    merged = np.ones((1, len(form.weights)), form.weights.dtype)
    for mode, rows in points.items():
        factors[mode], merged = np.ones_like(form.weights)[None], merged * factors[mode][rows]
    factors[min(points)] = merged
    return Kruskal(form.weights, factors)


def _merge_tucker(form: Tucker, points: Mapping[int, Array]) -> Tucker:
    """As `_merge_cp`: each point contracts the core with its own factor rows."""
    plain = [mode for mode in points if form.factors[mode] is None]
    compressed = {mode: f for mode in points if (f := form.factors[mode]) is not None}
    core = np.moveaxis(form.core, [*plain, *compressed], range(len(points)))
    count, rest = len(points[min(points)]), core.shape[len(points) :]
    merged = np.empty((count, *rest), core.dtype)
    step = max(1, _BATCH // max(1, math.prod(core.shape[max(len(plain), 1) :])))
    for start in range(0, count, step):
        batch = slice(start, start + step)
        rows = [f[points[mode][batch]] for mode, f in compressed.items()]
        if plain:
            part = core[tuple(points[mode][batch] for mode in plain)]
        else:
            part = np.tensordot(rows.pop(0), core, 1)
        for matrix in rows:
            part = np.einsum("pr,pr...->p...", matrix, part)
        merged[batch] = part
    first, *others = points
    core = np.expand_dims(np.moveaxis(merged, 0, first), others)
    return Tucker(core, [None if mode in points else f for mode, f in enumerate(form.factors)])
