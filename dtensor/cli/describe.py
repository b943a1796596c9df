"""Data and models as rows of text, for the command line."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from dask.utils import format_bytes

from dtensor.io.series import bytes_on_disk
from dtensor.io.urls import redacted
from dtensor.io.variables import BOUNDS
from dtensor.models import Model
from dtensor.models.summary import error_text, parameters_text, size_text


def of_tensor(x: Any) -> dict[str, object]:
    dims = getattr(x if hasattr(x, "dims") else getattr(x, "labels", None), "dims", None)
    return {
        "shape": _by(x.shape),
        "dims": dims and ", ".join(map(str, dims)),
        "dtype": x.dtype,
        "dense": format_bytes(math.prod(x.shape) * x.dtype.itemsize),
    }


def of_data(x: Any) -> dict[str, object]:
    chunks = getattr(x, "chunks", None)
    if chunks:
        chunks = _by([max(sizes) if isinstance(sizes, tuple) else sizes for sizes in chunks])
    bounds = [(k, v) for k, v in getattr(x, "attrs", {}).items() if k in BOUNDS]
    bound = ", ".join(f"{key.removeprefix('dtensor_')} {size}" for key, size in bounds)
    return of_tensor(x) | {"chunks": chunks, "bound": bound or None}


def of_arrays(arrays: Mapping[Any, Any], path: str) -> dict[str, object]:
    """One array in full, or a line for each. Only a compressed store's files are counted."""
    each = {name: of_data(x) for name, x in arrays.items()}
    rows: dict[str, object] = {
        name: ", ".join(str(row[key]) for key in ("shape", "dtype", "bound") if row[key])
        for name, row in each.items()
    }
    rows = rows if len(each) > 1 else next(iter(each.values()))
    return rows | (of_files(path) if any(row["bound"] for row in each.values()) else {})


def of_files(output: str, inputs: Sequence[str] = (), x: Any = None) -> dict[str, object]:
    """The bytes at `output`, against those of the files `inputs` and of their array `x`."""
    nbytes = bytes_on_disk([output])
    return {
        "on disk": nbytes and size_text(nbytes, getattr(x, "nbytes", None), bytes_on_disk(inputs))
    }


def of_model(model: Model) -> dict[str, object]:
    report, rank = model.report, model.rank
    return {
        "model": type(model).__name__.removesuffix("Model"),
        **of_tensor(model),
        "rank": rank if isinstance(rank, int) else ",".join(map(str, rank)).lower(),
        "parameters": parameters_text(model),
        "error": error_text(model, 6),
        "fit": report
        and f"{report.method}, {report.stop_reason}; sweeps {report.sweeps}, "
        f"passes {report.passes:.3g}, {report.seconds:.2f} s",
    }


def _by(sizes: Sequence[int]) -> str:
    return " x ".join(map(str, sizes))


def show(rows: Mapping[str, object]) -> None:
    for name, value in rows.items():
        if value is not None:
            print(f"{name:<10} {redacted(value) if '://' in str(value) else value}")
