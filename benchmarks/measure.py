"""Time, memory and error, measured the same way for every library."""

import math
import os
import platform
import time
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from dtensor.kernels.forms import Form, Kruskal
from dtensor.kernels.products import Array

Row = dict[str, Any]
_PROCESS = Path("/proc/self")


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    result = call()
    return result, time.perf_counter() - began


def best_of(call: Callable[[], Any], budget: float, least: int = 1) -> tuple[Any, Row]:
    """The result, and the best of `least` to ten times; no more start after `budget` seconds."""
    if _PROCESS.exists():
        (_PROCESS / "clear_refs").write_text("5")  # resets the peak
    before, result = peak_mb(), None
    times: list[float] = []
    while len(times) < least or (sum(times) < budget and len(times) < 10):
        del result
        result, spent = timed(call)
        times.append(spent)
    peak = peak_mb()
    added = peak and before and peak - before
    return result, {"seconds": min(times), "runs": times, "peak_mb": peak, "added_mb": added}


def seconds(call: Callable[[], Any]) -> float:
    return best_of(call, 0.5, least=2)[1]["seconds"]


def product(x: Array, columns: int) -> float:
    """The time of one bare product along the longest mode, with all BLAS threads."""
    matrix = x.reshape(max(x.shape), -1)
    return seconds(partial(np.matmul, np.ones((columns, len(matrix)), x.dtype), matrix))


def peak_mb() -> float | None:
    """This process's peak resident memory; Linux only."""
    if not _PROCESS.exists():
        return None
    return int((_PROCESS / "status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def error(path: Path, model: Form) -> float:
    """‖X − model‖ / ‖X‖ over observed entries, in float64, by code that no library shares."""
    x = np.load(path, mmap_mode="r")
    small = np.asarray(model[0], np.float64)
    factors = [np.asarray(f, np.float64) for f in model.factors]
    is_cp, model_sq = isinstance(model, Kruskal), _squared_norm(small, factors)
    data_sq = inner = 0.0
    step = max(1, 2**20 // x[0].size)
    for start in range(0, len(x), step):
        slab = np.asarray(x[start : start + step], np.float64)
        rows = [factors[0][start : start + step], *factors[1:]]
        if (gaps := np.isnan(slab)).any():
            slab = np.where(gaps, 0, slab)
            model_sq -= np.sum((_expand(small, rows, is_cp) * gaps) ** 2)
        data_sq += np.vdot(slab, slab)
        if is_cp:
            terms = slab.reshape(-1, slab.shape[-1]) @ rows[-1]
            for f in rows[-2::-1]:
                terms = np.einsum("air,ir->ar", terms.reshape(-1, *f.shape), f)
            inner += terms[0] @ small
        else:
            inner += np.vdot(small, _reduce(slab, rows))
    return math.sqrt(max(data_sq - 2 * inner + model_sq, 0) / data_sq)


def sparse_error(x: Any, model: Form) -> float:
    """The same for a `sparse.COO` whose absent entries are zeros."""
    small, factors = model
    inner = 0.0
    for start in range(0, x.nnz, 2048):
        first, *rows = (f[index[start : start + 2048]] for f, index in zip(factors, x.coords))
        if isinstance(model, Kruskal):
            values = math.prod(rows, start=first) @ small
        else:
            values = np.tensordot(first, small, 1)
            for row in rows:
                values = np.einsum("er,er...->e...", row, values)
        inner += values @ x.data[start : start + 2048]
    return math.sqrt(max(1 + (_squared_norm(small, factors) - 2 * inner) / (x.data @ x.data), 0))


def _squared_norm(small: Array, factors: Any) -> float:
    grams = [f.T @ f for f in factors]
    if small.ndim == 1:
        return small @ math.prod(grams) @ small
    return np.vdot(small, _reduce(small, grams))


def _expand(small: Array, factors: list[Array], is_cp: bool) -> Array:
    if not is_cp:
        return _reduce(small, [f.T for f in factors])
    for f in factors[:-1]:
        small = small[..., None, :] * f
    return small @ factors[-1].T


def _reduce(x: Array, matrices: list[Array]) -> Array:
    for matrix in reversed(matrices):
        x = np.tensordot(matrix, x, axes=(0, -1))
    return x


def machine() -> Row:
    """What a figure must be quoted with."""
    names = {"dask-dtensor", "dask", "numpy", "scipy", "zarr", "tensorly", "pyttb", "pygenten"}
    names |= {"numba", "sparse"}
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "platform": platform.platform(),
        "processor": next(models, platform.processor()),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "versions": {d.name: d.version for d in metadata.distributions() if d.name in names},
        "environment": {k: v for k, v in os.environ.items() if k.startswith(("OPENBLAS", "OMP_"))},
    }
