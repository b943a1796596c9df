"""The tensors and the bounds."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray as Array

from benchmarks import datasets

# As shares of a tensor's standard deviation.
BOUNDS = {
    "rmse": {"loose": 0.1, "middle": 0.02, "tight": 0.004},
    "max_abs_error": {"loose": 0.3, "middle": 0.06, "tight": 0.012},
}
SMALL = ("amino", "heat-budget")
TUNED_ON = ("pines", "sst", "mri", "video")


def _heat_budget(folder: Path) -> list[Array]:
    import xarray

    path = folder / "climate" / datasets.CLIMATE["esku"][0]
    with xarray.open_dataset(path, decode_times=False) as data:
        return [field.values for field in data.data_vars.values() if field.ndim == 3]


# A case is one or more arrays, each compressed alone to its own bound.
CASES: dict[str, Callable[[Path], list[Array]]] = {
    "pines": lambda _: [datasets.indian_pines().astype(np.uint16)],
    "sst": lambda folder: [datasets.climate(folder, "sst", "sst")],
    "mri": lambda folder: [datasets.mri(folder)],
    "amino": lambda folder: [datasets.amino(folder)],
    "sst-packed": lambda folder: [datasets.climate(folder, "packed", "sst")],
    "ocean-temperature": lambda folder: [datasets.climate(folder, "levitus", "TEMP")],
    "ocean-salinity": lambda folder: [datasets.climate(folder, "levitus", "SALT")],
    "heat-budget": _heat_budget,
    "video": lambda folder: [datasets.video(folder)],
}


def spread(x: Array) -> float:
    """The standard deviation, from at most 64 or so slices of a large tensor."""
    return float(np.nanstd(x[:: 1 + x.size // 2**25], dtype=np.float64))


def errors(x: Array, y: Array) -> dict[str, float]:
    """Of `y`, where `x` has values."""
    total, count, worst = 0.0, 0, 0.0
    for ours, theirs in zip(x, y):
        difference = (ours.astype(np.float64) - theirs)[~np.isnan(ours)]
        total, count = total + difference @ difference, count + difference.size
        worst = max(worst, np.abs(difference).max(initial=0))
    return {"rmse": float(np.sqrt(total / count)), "max_abs_error": float(worst)}
