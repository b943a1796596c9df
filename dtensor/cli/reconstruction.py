"""The lazy tensor that `dtensor reconstruct` writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import dtensor
from dtensor import options
from dtensor.cli import inputs
from dtensor.compression.metadata import MARK
from dtensor.formats.labels import labels_of
from dtensor.formats.lazy import in_modest_chunks
from dtensor.formats.matching import aligned
from dtensor.io.series import paths_of
from dtensor.io.variables import BOUNDS
from dtensor.models.export import block_shape

Region = Sequence[tuple[int | str, slice]]


def dtype_named(name: str | None) -> np.dtype | None:
    known = [np.dtype(code).name for code in "fdebBhHiIqQ"]
    options.choice(name or known[0], "--dtype", known)
    return None if name is None else np.dtype(name)


def tensor(
    source: str,
    variable: str | None = None,
    along: int | str | None = None,
    fill: bool = False,
    region: Region = (),
    residual: list[str] | None = None,
) -> Any:
    """A dask array, or a DataArray or Dataset of them."""
    if inputs.is_model(source):
        if variable is not None and residual is None:
            raise ValueError("A model is one array. Here --variable picks the data of --residual.")
        model = dtensor.load(source).filled() if fill else dtensor.load(source)
        chunks = block_shape(model.shape, model.dtype)
        x: Any = model.to_xarray(chunks) if model.labels else model.to_dask(chunks)
        if residual:
            data = model.residual(inputs.array(paths_of(residual), variable, along))
            x = x.copy(data=data) if model.labels else data
    else:
        x = _compressed(source, variable, fill, whole=not residual)
        if residual:
            data = in_modest_chunks(
                aligned(inputs.array(paths_of(residual), variable, along), labels_of(x))
            )
            if data.shape != x.shape:
                raise ValueError(f"The data has shape {data.shape}, and the store {x.shape}.")
            kind = np.result_type(data.dtype, x.dtype, np.float32)
            x = x.copy(data=data.astype(kind) - x.data)
            x.attrs = {key: value for key, value in x.attrs.items() if key not in BOUNDS}
    return _cut(x, region)


def _compressed(source: str, variable: str | None, fill: bool, whole: bool) -> Any:
    x = inputs.array([source], variable, whole=whole)
    if not getattr(x, "attrs", {}).keys() & {MARK, *BOUNDS}:
        raise ValueError(f"{source} is not a dtensor model, nor a compressed store.")
    if fill:
        raise ValueError("--fill needs a model. A compressed store has no values for its gaps.")
    x.attrs.pop(MARK, None)
    return x


def _cut(x: Any, region: Region) -> Any:
    fields = list(x.data_vars.values()) if hasattr(x, "data_vars") else [x]
    largest = max(fields, key=lambda field: field.ndim)  # its modes give positions their meaning
    dims, parts = getattr(largest, "dims", None), {}
    for key, part in region:
        mode = options.mode(key, "--region", largest.ndim, dims)
        if mode in parts:
            raise ValueError(f"--region names the mode {key!r} twice.")
        if not range(largest.shape[mode])[part]:
            raise ValueError(
                f"--region leaves nothing of mode {key!r}, of size {largest.shape[mode]}."
            )
        parts[mode] = part
    if dims:
        return x.isel({dims[mode]: part for mode, part in parts.items()})
    return x[tuple(parts.get(mode, slice(None)) for mode in range(x.ndim))]
