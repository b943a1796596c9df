"""The weights of a tensor's entries: checked, and taken apart where they are a product."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import dask
import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.blocked.blocks import PAIRS, Weighted
from dtensor.blocked.derived import Derived, unchanged
from dtensor.blocked.sources import InGraph
from dtensor.formats.labels import Labels, is_labelled, labels_of
from dtensor.formats.matching import matching_rows
from dtensor.io import as_array, as_dask, opened
from dtensor.kernels import cells
from dtensor.kernels.gaps import with_nan
from dtensor.kernels.products import Array

_ROUNDING = 1e-6  # of the largest weight; in float32, the cosine of 90 degrees is -4e-8
_KEPT = 2**20  # weights that a model keeps, even if they are as many as the data


@dataclass(frozen=True, eq=False)
class Weighting:
    """The weights are `peak` times all the `profiles` and the `rest`, none of which exceeds 1.

    The arrays broadcast against the tensor. Each profile runs along one mode.
    """

    peak: float = 1.0
    profiles: tuple[Array, ...] = ()
    rest: Any = None
    """Boolean if it only marks gaps. It may be lazy."""

    @property
    def is_product(self) -> bool:
        """Whether the profiles say all but where the gaps are."""
        return self.rest is None or self.rest.dtype == bool

    def apply(self, tensor: BlockedTensor, profiles: bool = True) -> BlockedTensor:
        """The weighted tensor, but for the `peak`. Nothing is read."""
        rest, given = self.rest, tensor
        arrays = [*(self.profiles if profiles else ())]
        if tensor.is_sparse and not tensor.has_gaps and (rest is not None or arrays):
            raise ValueError(
                "The absent entries of this sparse tensor are zeros, so its weights must be a "
                "product of one weight per mode, with no ridge, l1, constraints or other loss. "
                "Give it fill_value=nan if those entries are missing."
            )
        if dask.is_dask_collection(rest):
            tensor = _read_with(tensor, rest)
        elif rest is not None:
            arrays.append(rest)
        if arrays:
            tensor = tensor.mapped(_weigh, lambda box: tuple(cells.cut(a, box) for a in arrays))
        if tensor is not given:
            tensor.accept_gaps()
            tensor.is_weighted = not self.is_product or (profiles and bool(self.profiles))
        return tensor

    def roots(self) -> dict[int, Array]:
        """By mode, the square root of its profile."""
        return {int(np.argmax(p.shape)): np.sqrt(p) for p in self.profiles}

    def identity(self) -> Any:
        """For a checkpoint."""
        rest = getattr(self.rest, "name", self.rest)
        if isinstance(rest, np.ndarray):
            rest = rest.astype(np.float32)
        return (
            self.peak
            if rest is None and not self.profiles
            else [np.array(self.peak), *self.profiles, rest]
        )

    def kept(self, shape: tuple[int, ...]) -> tuple[Array, ...] | None:
        """For a model: arrays whose product is the weights, unless those are too many."""
        rest = self.rest
        if rest is not None and rest.size == math.prod(shape) > _KEPT:
            return None
        arrays = [*self.profiles, *([] if rest is None else [np.array(rest, np.float64)])]
        if not arrays and self.peak == 1:
            return ()
        first, *others = arrays or [np.ones([1] * len(shape))]
        return first * self.peak, *others


def weighting(weight: Any, tensor: BlockedTensor, labels: Labels | None) -> Weighting:
    """From a user's `weight` for a tensor. Lazy weights are read, but the tensor is not."""
    w = _broadcasting(weight, tensor.shape, labels)
    if 8 * w.size <= tensor.budget.room or tensor.is_sparse:
        w = with_nan(w.compute() if dask.is_dask_collection(w) else w)
    low, peak = map(float, dask.compute(w.min(), w.max()))
    if not (math.isfinite(low + peak) and low >= -_ROUNDING * peak and peak > 0):
        _refuse(w, peak)
    for mode in range(w.ndim):
        first = w[(slice(None),) * mode + (slice(1),)]
        ends = w[(slice(None),) * mode + (slice(-1, None),)]
        if w.shape[mode] > 1 and (ends == first).all() and (w == first).all():
            w = first
    if dask.is_dask_collection(w) and 8 * w.size <= tensor.budget.room:
        w = w.compute()
    if w.dtype == bool or ((w == peak) | (w <= 0)).all():
        return Weighting(peak, (), None if low > 0 else w > 0)
    w = (w.astype(np.float64) / peak).clip(0)
    if found := _profiles(w):
        top = math.prod(float(p.max()) for p in found)
        profiles = tuple(p / p.max() for p in found if p.size > 1)
        holes = low <= 0 and ((w > 0) != reduce(np.multiply, _like(w, profiles)).astype(bool)).any()
        return Weighting(peak * top, profiles, w > 0 if holes else None)
    return Weighting(peak, (), w)


def _like(w: Any, arrays: Any) -> list[Any]:
    """The arrays, lazy if `w` is, so that their product is never held whole."""
    if not dask.is_dask_collection(w):
        return list(arrays)
    chunks = ([c if n > 1 else 1 for c, n in zip(w.chunks, a.shape)] for a in arrays)
    return [as_dask(a).rechunk(tuple(c)) for a, c in zip(arrays, chunks)]


def _profiles(w: Any) -> list[Array] | None:
    """One array per mode, whose product is `w` wherever that is not 0; if there are any."""
    profiles, seen = [np.ones([1] * w.ndim) for _ in w.shape], w > 0
    others = [tuple(m for m in range(w.ndim) if m != mode) for mode in range(w.ndim)]
    sums = dask.compute(*(w.sum(axis, keepdims=True) for axis in others))
    before = math.inf
    while True:  # iterative proportional fitting, which is exact at once unless there are holes
        for mode, axis in enumerate(others):
            rest = _like(w, profiles[:mode] + profiles[mode + 1 :])
            total = np.asarray(reduce(np.multiply, rest, seen).sum(axis, keepdims=True))
            profiles[mode] = sums[mode] / np.where(total > 0, total, 1)
        product = reduce(np.multiply, _like(w, profiles), seen)
        off = float((abs(product - w) / np.where(seen, w, 1)).max())
        if off <= _ROUNDING * 1e-4 or off > 0.8 * before:
            return profiles if off <= _ROUNDING else None
        before = off


def _broadcasting(weight: Any, shape: tuple[int, ...], labels: Labels | None) -> Any:
    """A NumPy or dask array of the tensor's order: by names and labels, or as NumPy broadcasts."""
    weight = opened(weight)
    if is_labelled(weight) and labels is not None:
        if unknown := [dim for dim in weight.dims if dim not in labels.dims]:
            raise ValueError(
                f"weight has the dimension {unknown[0]!r}, and the data only {labels.dims}."
            )
        lacking = [dim for dim in labels.dims if dim not in weight.dims]
        weight = weight.drop_vars(lacking, errors="ignore").expand_dims(lacking)
        weight = weight.transpose(*labels.dims)
        try:
            rows = matching_rows(labels_of(weight), labels)
        except ValueError as error:
            raise ValueError(f"The labels of weight do not cover the data's. {error}") from None
        weight = weight.isel({labels.dims[mode]: each for mode, each in rows.items()})
    if hasattr(weight, "asformat"):
        raise TypeError("weight cannot be sparse. To leave entries out, make them NaN in the data.")
    w = (
        np.asanyarray(weight)
        if np.ndim(weight) == 0 or isinstance(weight, list | tuple)
        else weight
    )
    w = w.values if is_labelled(w) and w.ndim == 0 else w
    w = w if isinstance(w, np.ndarray) else as_array(w)
    w = w if isinstance(w, np.ndarray) else as_dask(w)
    if w.dtype.kind not in "biuf":
        raise TypeError(f"weight must hold real numbers, but its dtype is {w.dtype}.")
    if w.ndim > len(shape) or any(n not in (1, m) for n, m in zip(w.shape[::-1], shape[::-1])):
        raise ValueError(
            f"weight has shape {w.shape}, which does not broadcast against the data's {shape}. "
            "Give it an axis of length 1 for each later mode, as in w[:, None], or dimension names."
        )
    w = w[(None,) * (len(shape) - w.ndim)]
    if isinstance(w, np.ndarray):  # what has been broadcast already need not be searched
        return w[tuple(slice(None if stride else 1) for stride in w.strides)]
    return w.map_blocks(with_nan, dtype=w.dtype) if hasattr(w._meta, "mask") else w


def _refuse(w: Any, peak: float) -> None:
    least = -_ROUNDING * peak if 0 < peak < math.inf else 0
    bad = ~(np.isfinite(w) & (w >= least))
    if not bad.any():
        raise ValueError("Every weight is 0, so there is nothing to fit.")
    index = tuple(map(int, np.unravel_index(int(bad.argmax()), w.shape)))
    raise ValueError(
        f"weight is {float(w[index]):g} at index {index}, but must be finite and not negative. "
        "A weight of 0 leaves an entry out."
    )


def _weigh(values: Any, *arrays: Array) -> Any:
    """A weight of 0 is a gap, whatever the value there."""
    if zeros := [a == 0 for a in arrays if not a.all()]:
        values = cells.hide(values, *zeros)
    weights = [a for a in arrays if a.dtype != bool]
    return Weighted(values, reduce(np.multiply, weights)) if weights else values


def _read_with(tensor: BlockedTensor, weights: Any) -> BlockedTensor:
    """The tensor, each of whose reads fetches its part of the lazy `weights`."""
    data = as_dask(tensor.source.array)
    chunks = tuple(c if n > 1 else 1 for c, n in zip(data.chunks, weights.shape))
    dtype = np.dtype(np.float64) if weights.dtype == bool else PAIRS
    pairs = data.map_blocks(_pair, weights.rechunk(chunks), meta=np.empty([0] * data.ndim, dtype))
    paired = tensor.mapped(unchanged)
    paired.source = Derived(InGraph(pairs), unchanged, None)
    return paired


def _pair(values: Array, weights: Array) -> Array:
    values = np.where(weights == 0, np.nan, with_nan(values))
    if weights.dtype == bool:
        return values.astype(np.float64, copy=False)
    pairs = np.empty(values.shape, PAIRS)
    pairs["value"], pairs["weight"] = values, weights
    return pairs


def absorbed(tensor: BlockedTensor, roots: Mapping[int, Array]) -> BlockedTensor:
    """The tensor times the roots of its weights. A model's rows must be scaled alike."""
    if not roots:
        return tensor
    return tensor.mapped(cells.times, lambda box: tuple(cells.cut(r, box) for r in roots.values()))
