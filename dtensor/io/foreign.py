"""Lazy arrays that xarray or Dask opened, guarded as our own are against lost storage."""

import copy
import os
from typing import Any

import numpy as np

from dtensor.io.extras import is_from
from dtensor.io.faults import retried
from dtensor.io.hdf5_dataset import Hdf5Dataset
from dtensor.io.pinned import Pinned
from dtensor.io.stored import Region, Stored
from dtensor.io.zarr_array import ZarrArray
from dtensor.urls import redacted


class LazyVariable(Stored):
    """An xarray variable that its backend reads, unpacks and masks on demand."""

    def __init__(self, variable: Any) -> None:
        encoding = variable.encoding
        preferred = encoding.get("preferred_chunks", {})  # by dimension, in storage order
        inner = {dim: int(np.max(size)) for dim, size in preferred.items()}
        sizes = dict(zip(inner, encoding.get("shards") or inner.values()))
        chunks = axes = None
        if sizes and set(variable.dims) <= set(sizes):
            chunks = [sizes[dim] for dim in variable.dims]
            self.inner = tuple(inner[dim] for dim in variable.dims)
            axes = [variable.dims.index(dim) for dim in sizes if dim in variable.dims]
        source = str(encoding.get("source", "the xarray variable"))
        super().__init__(redacted(source), variable.shape, variable.dtype, chunks, axes)
        self.variable, self._process = variable.copy(deep=False), os.getpid()
        if found := _rewired(variable._data):
            self.variable._data, self.name = found
        self.file = Pinned(source) if os.path.isfile(source) else None

    def _read(self, region: Region) -> np.ndarray:
        if self.file and os.getpid() != self._process:  # there xarray opens it again by name
            self.file.require_in_place()
        return self.variable[region].values


class _Retrying:
    """Stands in a dask graph for an array that may be indexed in any way."""

    def __init__(self, array: Any, name: str) -> None:
        self._source, self._name = array, name
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, len(array.shape)

    def __getitem__(self, key: Any) -> np.ndarray:
        failure = f"Cannot read {self._name}"
        return retried(lambda: np.asarray(self._source[key]), failure, naming=Exception)


def stored(x: Any) -> Stored | None:
    """`x` as a `Stored`, if it is one, a Zarr array or an h5py dataset."""
    if is_from(x, "zarr", "Array"):
        return ZarrArray(x)
    if is_from(x, "h5py", "Dataset"):
        return Hdf5Dataset(x)
    return x if isinstance(x, Stored) else None


def from_dask(x: Any) -> Any:
    """The stored array that `x` does nothing but read; else `x`, with its stores guarded."""
    from dask.array import Array
    from dask.array.core import getter, getter_nofancy
    from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

    graph = x.__dask_graph__()
    layers = dict(getattr(graph, "layers", {}))
    reads = {}  # what each call of `from_array` was given
    for name, layer in layers.items():
        if (key := f"original-{name}") in layers:
            reads[name] = layers[key].get(key)
        elif getattr(layer, "indices", None) and layer.indices[0][1] is None:  # inline_array=True
            reads[name] = layer.indices[0][0]

    function = getattr(getattr(layers.get(x.name), "task", None), "func", None)
    alone = set(layers) <= {x.name, f"original-{x.name}"} and function in (getter, getter_nofancy)
    if alone and (source := stored(reads.get(x.name))) and source.shape == x.shape:
        return source

    guards = {name: guard for name, array in reads.items() if (guard := _guard(array))}
    for name, guard in guards.items():
        if (key := f"original-{name}") in layers:
            layers[key] = MaterializedLayer({key: guard}, layers[key].annotations)
        else:
            layer = layers[name] = copy.copy(layers[name])
            layer.indices = ((guard, None), *layer.indices[1:])
            vars(layer).pop("_cached_dict", None)
    if not guards:
        return x
    return Array(HighLevelGraph(layers, graph.dependencies), x.name, x.chunks, meta=x._meta)


def _guard(array: Any) -> Any:
    if is_from(array, "h5py", "Dataset"):
        return Hdf5Dataset(array) if array.is_virtual or array.external else None
    found = _rewired(array)
    return found and _Retrying(*found)


def _rewired(x: Any) -> tuple[Any, str] | None:
    """A copy of xarray's nested wrappers with the Zarr array inside them watched, and its name."""
    if is_from(x, "zarr", "Array"):
        zarr = ZarrArray(x)
        return None if zarr.array is x else (zarr.array, zarr.name)
    if type(x).__module__.startswith("xarray."):
        for attribute in ("array", "_array"):
            if found := _rewired(getattr(x, attribute, None)):
                wrapper = copy.copy(x)
                setattr(wrapper, attribute, found[0])
                return wrapper, found[1]
    return None
