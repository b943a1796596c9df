"""Everything in a compressed store but the coded chunks, as xarray writes it."""

import json
from collections.abc import Hashable, Mapping
from typing import Any

import dask.array as da
import numpy as np
from zarr.storage import MemoryStore

from dtensor.compression.bounds import Bound
from dtensor.compression.codec import TuckerCodec
from dtensor.compression.wire import VERSION
from dtensor.formats.portable import portable, quiet_zarr
from dtensor.io.variables import BOUNDS

MARK = "dtensor_compressed"


def files_of(
    dataset: Any, bounds: Mapping[Hashable, Bound], chunks: Mapping[Hashable, tuple[int, ...]]
) -> dict[str, bytes]:
    """By name, in the order to write them: a store does not open until it has the last."""
    dataset, encoding = portable(dataset).assign_attrs({MARK: VERSION}), {}
    for name, bound in bounds.items():
        variable = dataset.variables[name]
        attrs = {key: value for key, value in variable.attrs.items() if key not in BOUNDS}
        blank = da.empty(
            variable.shape, chunks=-1, name=f"blank-{name}", dtype=variable.dtype.newbyteorder("=")
        )
        dataset[name] = variable.copy(data=blank)
        dataset[name].attrs = attrs | {f"dtensor_{bound.kind}": bound.size}
        encoding[name] = {"serializer": TuckerCodec(), "compressors": None, "chunks": chunks[name]}
    for name in dataset.variables.keys() - bounds.keys():
        dataset.variables[name].load()
    found: dict[str, Any] = {}
    with quiet_zarr():
        dataset.to_zarr(
            MemoryStore(found), encoding=encoding, compute=False, zarr_format=3, safe_chunks=False
        )
    files = {key: content.to_bytes() for key, content in found.items()}
    last = sorted((key for key in files if key.endswith("zarr.json")), key=len, reverse=True)
    for key in last:
        files[key] = json.dumps(json.loads(files.pop(key)), separators=(",", ":")).encode()
    return files


def fills_of(variable: Any) -> list[float]:
    """The values that mark gaps in a variable that xarray has not decoded."""
    given = [variable.attrs.get(key, ()) for key in ("_FillValue", "missing_value")]
    numbers = np.concatenate([np.ravel(fill) for fill in given]).astype(float)
    if variable.dtype.kind == "f":
        with np.errstate(over="ignore"):
            numbers = numbers.astype(variable.dtype)
    return list(np.unique(numbers[np.isfinite(numbers)]))
