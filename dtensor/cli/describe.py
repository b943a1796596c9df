"""Data and models as rows of text, for the command line."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from dask.utils import format_bytes

from dtensor.io.urls import redacted
from dtensor.models import Model
from dtensor.models.summary import error_text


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
    return of_tensor(x) | {"chunks": chunks}


def of_model(model: Model) -> dict[str, object]:
    report, rank = model.report, model.rank
    return {
        "model": type(model).__name__.removesuffix("Model"),
        **of_tensor(model),
        "rank": rank if isinstance(rank, int) else ",".join(map(str, rank)).lower(),
        "parameters": f"{model.size:,} (compression {model.compression_ratio:,.1f}x)",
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
            print(f"{name:<11}{redacted(value) if '://' in str(value) else value}")
