"""The labels of an xarray input, kept as plain data so that xarray stays optional."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dtensor.formats.lookup import is_distinct, positions
from dtensor.io.extras import is_from, require
from dtensor.io.urls import is_signed, redacted
from dtensor.kernels.products import Array

if TYPE_CHECKING:
    import xarray

# A model's values leave the data's range, and netCDF readers would then mask them.
_RANGES = ("valid_range", "valid_min", "valid_max", "actual_range")


class Coordinate(NamedTuple):
    """Labels along zero or more dimensions."""

    dims: tuple[Hashable, ...]
    values: Array
    attrs: Mapping[Hashable, Any]


@dataclass(frozen=True, eq=False)
class Labels:
    """Everything that an `xarray.DataArray` holds beside its values.

    Attributes
    ----------
    dims : tuple
        The name of each mode.
    coords : mapping of name to Coordinate
        Index and non-index coordinates.
    name, attrs
        The array's own.
    levels : mapping of name to tuple
        For each stacked dimension, the coordinates that make up its MultiIndex.
    """

    dims: tuple[Hashable, ...]
    coords: Mapping[Hashable, Coordinate] = field(default_factory=dict)
    name: Hashable = None
    attrs: Mapping[Hashable, Any] = field(default_factory=dict)
    levels: Mapping[Hashable, tuple[Hashable, ...]] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Labels(dims={self.dims}, coords={tuple(self.coords)}, name={self.name!r})"

    def label_tensor(self, data: Any) -> "xarray.DataArray":
        """`data`, which has the whole tensor's shape, with all the labels."""
        attrs = {name: value for name, value in self.attrs.items() if name not in _RANGES}
        return self._label(data, self.dims, self.dims, self.name).assign_attrs(attrs)

    def label_factor(self, factor: Array, mode: int) -> "xarray.DataArray":
        """`factor` with the labels of its mode on its rows."""
        rows, columns = self.dims[mode], self.unused("component")
        labelled = self._label(factor, (rows, columns), (rows,), None)
        return labelled.assign_coords({columns: np.arange(factor.shape[1])})

    def label_patterns(self, patterns: Array, mode: int) -> "xarray.DataArray":
        """An array for each component, with the labels of all other modes, and the data's units."""
        first, others = self.unused("component"), self.dims[:mode] + self.dims[mode + 1 :]
        labelled = self._label(patterns, (first, *others), others, self.name)
        labelled.attrs = {name: value for name, value in self.attrs.items() if name == "units"}
        return labelled.assign_coords({first: np.arange(len(patterns))})

    def unused(self, name: str) -> str:
        """`name`, or one like it that no dimension or coordinate has."""
        while name in self.dims or name in self.coords:
            name += "_"
        return name

    def without(self, mode: int) -> "Labels":
        """With no coordinates along one mode."""
        dim = self.dims[mode]
        coords = {name: c for name, c in self.coords.items() if dim not in c.dims}
        return replace(
            self, coords=coords, levels={d: n for d, n in self.levels.items() if d != dim}
        )

    def taking(self, mode: int, rows: Array) -> "Labels":
        """Those of some rows of one mode."""
        dim = self.dims[mode]
        cut = {
            name: c._replace(values=c.values.take(rows, c.dims.index(dim)))
            for name, c in self.coords.items()
            if dim in c.dims
        }
        return replace(self, coords={**self.coords, **cut})

    def label_rows(self, values: Array, mode: int) -> "xarray.DataArray":
        """`values`, one for each index of a mode, with its labels."""
        return self._label(values, (self.dims[mode],), (self.dims[mode],), None)

    def index(self, mode: int) -> Any:
        """The pandas index of a mode's labels, or `None` if it has none."""
        dim = self.dims[mode]
        if dim not in self.coords and dim not in self.levels:
            return None
        size = len(self.coords[self.levels.get(dim, (dim,))[0]].values)
        return self.label_rows(np.zeros(size), mode).indexes.get(dim)

    def locate(self, mode: int, wanted: Any, size: int) -> Array:
        """The positions of labels along a mode of this size, and -1 for unknown ones."""
        index = self.index(mode)
        if index is None:
            rows = np.asarray(wanted)
            if rows.size and rows.dtype.kind not in "iu":
                raise ValueError(f"{self.dims[mode]!r} has no labels, so it needs integers.")
            return np.where((rows >= 0) & (rows < size), rows.astype(np.intp), -1)
        if not is_distinct(index):
            raise ValueError(f"The labels of {self.dims[mode]!r} repeat, so they name no place.")
        return positions(index, wanted, self.dims[mode])

    def _label(
        self, data: Any, dims: Sequence[Hashable], along: Sequence[Hashable], name: Hashable
    ) -> "xarray.DataArray":
        xarray = require("xarray", "files")
        coords = {
            key: (c.dims, _with_own_type(c.values), c.attrs)
            for key, c in self.coords.items()
            if set(c.dims) <= set(along)
        }
        array = xarray.DataArray(data, dims=dims, coords=coords)
        array.name = name  # the constructor would take a dask array's key for a missing name
        stacked = {dim: list(levels) for dim, levels in self.levels.items() if dim in along}
        return array.set_index(stacked) if stacked else array


def _with_own_type(values: Array) -> Any:
    """Intervals, as from `groupby_bins`, in the index that can look up a number among them."""
    import pandas

    if values.dtype == object and pandas.api.types.infer_dtype(values) == "interval":
        return pandas.Index(list(values))
    return values


def is_labelled(x: object) -> bool:
    """Whether `x` is an `xarray.DataArray`, which it cannot be unless xarray is imported."""
    return is_from(x, "xarray", "DataArray")


def labels_of(x: Any) -> Labels | None:
    """A copy of the labels of `x` if it is an `xarray.DataArray`. Its values are not read."""
    if not is_labelled(x):
        return None
    levels = {
        dim: tuple(index.names) for dim in x.dims if hasattr(index := x.indexes.get(dim), "levels")
    }
    coords = {
        name: Coordinate(c.dims, _values(c), _without_credentials(c.attrs))
        for name, c in x.coords.variables.items()
        if name not in levels
    }
    name, attrs = _without_credentials((x.name, x.attrs))
    return Labels(tuple(x.dims), coords, name, attrs, levels)


def _values(coordinate: "xarray.Variable") -> Array:
    if getattr(coordinate.dtype, "tz", None) is not None:
        return np.array(list(coordinate.data), dtype=object)  # datetime64 would drop the zone
    values = np.array(coordinate.values)
    if values.dtype.kind in "OU" and values.size and "://" in str(values.flat[0]):
        values.flat[:] = _without_credentials(values.ravel().tolist())  # as of stacked files
    return values


def _without_credentials(value: Any) -> Any:
    """Names and attributes such as "source" and "history" can quote a signed URL."""
    if isinstance(value, dict):
        return {key: _without_credentials(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_credentials, value))
    return redacted(value) if is_signed(value) else copy.deepcopy(value)
