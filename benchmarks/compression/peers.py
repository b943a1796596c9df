"""SPERR and SZ3, through hdf5plugin, at their best: any axis order, and gaps filled for free."""

import itertools
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np
from numpy.typing import NDArray as Array
from scipy import ndimage

from benchmarks.compression.cases import errors

PEERS = ("SPERR", "SZ3")
_LARGEST = 2**25  # entries in a chunk; SPERR's own tools cut at 256 a side
_TRIAL = 2**23  # entries above which the axis order is chosen on a part


def smoothly_filled(x: Array) -> Array:
    """As floats, with each gap near the mean of its neighbours in its own slice."""
    x = x.astype(np.result_type(x.dtype, np.float32))
    for plane in x:
        gaps = np.isnan(plane)
        if gaps.all():
            plane[:] = np.nanmean(x)
        elif gaps.any():
            plane[:] = plane[tuple(ndimage.distance_transform_edt(gaps, None, False, True))]
            for width in [8] * 10 + [4] * 10 + [2] * 10 + [1] * 20:
                plane[gaps] = ndimage.gaussian_filter(plane, width, mode="nearest")[gaps]
    return x


def measure(peer: str, x: Array, filled: Array, kind: str, bound: float) -> dict[str, float]:
    """The bytes of the peer's file and of its chunks alone, and its seconds."""
    part = tuple(slice(n // 2 - 64, n // 2 + 64) if x.size > _TRIAL else slice(n) for n in x.shape)
    swaps = (True, False) if peer == "SPERR" else (False,)

    def size(layout: tuple[Any, bool]) -> float:
        run = _run(peer, x[part], filled[part], kind, bound, *layout)
        # A layout that misses the RMSE is charged for it, at the usual rate of exchange.
        return run["chunks"] * (run[kind] / bound if kind == "rmse" else 1)

    layout = min(itertools.product(itertools.permutations(range(x.ndim)), swaps), key=size)
    runs, setting = [], bound
    for _ in range(6):
        runs.append(_run(peer, x, filled, kind, setting, *layout))
        if kind != "rmse":
            return runs[0]
        if len(runs) > 1 and abs(math.log(runs[-1][kind] / bound)) < 0.1:
            break
        ratio = bound / runs[-1][kind]
        setting *= ratio if abs(math.log(ratio)) > 0.02 else 1.05
    return _at(bound, *sorted(runs, key=lambda run: abs(math.log(run[kind] / bound)))[:2])


def _at(rmse: float, near: dict[str, float], far: dict[str, float]) -> dict[str, float]:
    """Neither peer can aim at an RMSE exactly, so two close runs are interpolated."""
    span = math.log(far["rmse"] / near["rmse"])
    share = float(np.clip(math.log(rmse / near["rmse"]) / span, -2, 1)) if span else 0
    sizes = {key: near[key] * (far[key] / near[key]) ** share for key in ("bytes", "chunks")}
    return near | sizes | {"rmse": rmse}


def _run(
    peer: str, x: Array, filled: Array, kind: str, setting: float, order: Any, swap: bool
) -> dict[str, float]:
    options: Any
    if peer == "SZ3":
        options = hdf5plugin.SZ3(absolute=setting * (2.5 if kind == "rmse" else 1))
    elif kind == "rmse":
        ratio = 20 * math.log10(float(np.ptp(filled)) / setting)
        options = hdf5plugin.Sperr(peak_signal_to_noise_ratio=ratio, swap=swap)
    else:
        options = hdf5plugin.Sperr(absolute=setting, swap=swap)
    data = np.ascontiguousarray(filled.transpose(order))
    chunks = [-(-n // -(-n // 300)) if data.size > _LARGEST else n for n in data.shape]
    with tempfile.TemporaryDirectory() as folder:
        path, began = Path(folder, "x.h5"), time.perf_counter()
        with h5py.File(path, "w", libver="latest") as file:
            file.create_dataset("x", data=data, chunks=tuple(chunks), **options)
        written = time.perf_counter()
        with h5py.File(path) as file:
            data, payload = file["x"][...], file["x"].id.get_storage_size()
        seconds = {"encode": written - began, "decode": time.perf_counter() - written}
        sizes = {"bytes": path.stat().st_size, "chunks": payload}
    return sizes | seconds | errors(x, data.transpose(np.argsort(order)))
