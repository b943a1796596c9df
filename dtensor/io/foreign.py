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
from dtensor.io.urls import redacted
from dtensor.io.zarr_array import ZarrArray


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
        name = redacted(encoding.get("source", "the xarray variable"))
        super().__init__(name, variable.shape, variable.dtype, chunks, axes)
        self.variable = variable.copy(deep=False)
        self.variable._data, self.origin = _rewired(variable._data)

    def _read(self, region: Region) -> np.ndarray:
        if self.origin:
            self.origin.confirm()
        return self.variable[region].values


class _Origin:
    """The store or file behind a lazy array."""

    def __init__(self, name: str) -> None:
        self.name, self._process = redacted(name), os.getpid()
        self._file = Pinned(name) if os.path.isfile(name) else None

    def confirm(self) -> None:
        if self._file and os.getpid() != self._process:  # there xarray opens it again by name
            self._file.require_in_place()


class _Guarded:
    """Stands in a dask graph for an array that may be indexed in any way."""

    def __init__(self, array: Any, origin: _Origin) -> None:
        self._source, self._origin = array, origin
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, len(array.shape)

    def __getitem__(self, key: Any) -> np.ndarray:
        def read() -> np.ndarray:
            self._origin.confirm()
            return np.asarray(self._source[key])

        return retried(read, f"Cannot read {self._origin.name}", naming=Exception)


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
    function = getattr(getattr(layers.get(x.name), "task", None), "func", None)
    key = f"original-{x.name}"  # where `from_array` keeps what it was given
    if set(layers) <= {x.name, key} and function in (getter, getter_nofancy):
        source = stored(layers[key][key] if key in layers else _inlined(layers[x.name]))
        if source and source.shape == x.shape:
            return source

    changed = {}
    for name, layer in layers.items():
        if guard := _guard(_inlined(layer)):
            changed[name] = layer = copy.copy(layer)
            layer.indices = ((guard, None), *layer.indices[1:])
            vars(layer).pop("_cached_dict", None)
        elif isinstance(layer, MaterializedLayer):
            originals = (k for k in layer if isinstance(k, str) and k.startswith("original-"))
            if guards := {k: guard for k in originals if (guard := _guard(layer[k]))}:
                changed[name] = MaterializedLayer({**layer, **guards}, layer.annotations)
    if not changed:
        return x
    guarded = HighLevelGraph(layers | changed, graph.dependencies)
    return Array(guarded, x.name, x.chunks, meta=x._meta)


def _inlined(layer: Any) -> Any:
    """What `from_array(..., inline_array=True)` was given, if this is its layer."""
    indices = getattr(layer, "indices", None)
    return indices[0][0] if indices and indices[0][1] is None else None


def _guard(array: Any) -> Any:
    array = array.value if type(array).__name__ == "DataNode" else array
    if is_from(array, "h5py", "Dataset"):
        return Hdf5Dataset(array) if array.is_virtual or array.external else None
    array, origin = _rewired(array)
    return origin and _Guarded(array, origin)


def _rewired(x: Any) -> tuple[Any, _Origin | None]:
    """xarray's nested wrappers, copied if there is a Zarr array inside them to watch."""
    if is_from(x, "zarr", "Array") and type(x.store).__name__ != "MemoryStore":
        zarr = ZarrArray(x)
        return zarr.array, _Origin(zarr.name)
    if not type(x).__module__.startswith("xarray."):
        return x, None
    if isinstance(name := getattr(getattr(x, "datastore", None), "_filename", None), str):
        return x, _Origin(name)
    attribute = "array" if hasattr(x, "array") else "_array"
    inner, origin = _rewired(getattr(x, attribute, None))
    if inner is not getattr(x, attribute, None):
        x = copy.copy(x)
        setattr(x, attribute, inner)
    return x, origin
