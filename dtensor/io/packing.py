"""The CF attributes that change values: packing, fill values and valid ranges."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from dtensor.io.extras import require
from dtensor.io.stored import Region, Stored

SCALING = ("scale_factor", "add_offset")
FILLS = ("_FillValue", "missing_value")
RANGES = ("valid_range", "valid_min", "valid_max")
PACKING = (*SCALING, *FILLS, *RANGES, "_Unsigned")


def packing_of(attrs: Mapping[str, Any], dtype: np.dtype, name: str) -> dict[str, Any]:
    """The attributes that change values, as numbers. A warning names those of no use."""
    found: dict[str, Any] = {}
    given = [key for key in PACKING[:-1] if attrs.get(key) is not None]
    for key in given if dtype.kind in "biuf" else ():
        if (numbers := _numbers(key, attrs[key], dtype)) is not None:
            found[key] = numbers
        else:
            warnings.warn(
                f"The attribute {key}={attrs[key]!r} of {name} does not suit its {dtype} values, "
                "and is not used.",
                stacklevel=2,
            )
    if any(key in given and key not in found for key in SCALING):  # half of it would mislead
        found = {key: value for key, value in found.items() if key not in SCALING}
    if np.ravel(attrs.get("_Unsigned", "")).astype(str).tolist() in (["true"], ["True"]):
        found |= {"_Unsigned": "true"} if dtype.kind == "i" else {}
    # A fill value of NaN changes nothing.
    return {key: value for key, value in found.items() if np.any(value == value)}


def _numbers(key: str, value: Any, dtype: np.dtype) -> Any:
    numbers = np.ravel(value)
    try:
        if numbers.dtype.kind not in "iuf":  # some writers quote their numbers
            numbers = numbers.astype(float)
    except (ValueError, TypeError):
        return None
    if key in FILLS:
        return numbers
    if numbers.size != (2 if key == "valid_range" else 1):
        return None
    if key in SCALING:
        return numbers[0] if np.isfinite(numbers[0]) else None
    return numbers.astype(dtype) if is_exact(numbers, dtype) else None


def is_exact(numbers: Any, dtype: np.dtype) -> bool:
    """Whether `dtype` holds these numbers, which is netCDF4's condition for using them."""
    numbers = np.ravel(numbers)
    with np.errstate(all="ignore"):
        return numbers.dtype.kind in "iuf" and np.array_equal(numbers.astype(dtype), numbers, True)


class Unpacked(Stored):
    """Raw values scaled by xarray, with NaN for fill values and outside the valid range."""

    def __init__(self, source: Stored, packing: Mapping[str, Any]) -> None:
        self.source, self.inner = source, source.inner
        self.scaling = {key: packing[key] for key in SCALING if key in packing}
        self.unsigned = "_Unsigned" in packing
        self.fills = [fill for key in FILLS for fill in packing.get(key, ())]
        if source.dtype.kind == "f":  # a float64 attribute of 1e20 equals no float32 value
            with np.errstate(over="ignore"):
                self.fills = list(np.array(self.fills, source.dtype))
        bounds = packing.get("valid_range", (packing.get("valid_min"), packing.get("valid_max")))
        self.low, self.high = (b if b is None else self._meant(np.ravel(b))[0] for b in bounds)
        dtype = self._scaled(self._meant(np.zeros(1, source.dtype))).dtype
        if not packing.keys().isdisjoint(FILLS + RANGES):
            dtype = np.result_type(dtype, np.float32)
        super().__init__(source.name, source.shape, dtype, source.chunks, source.axes)

    def _meant(self, raw: np.ndarray) -> np.ndarray:
        return raw.view(raw.dtype.str.replace("i", "u")) if self.unsigned else raw

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        if not self.scaling:
            return values
        xr = require("xarray", "files")
        # xarray would compute in the integer type of a whole scale factor.
        scaling = {k: v if v.dtype.kind == "f" else float(v) for k, v in self.scaling.items()}
        packed = xr.Dataset({"x": ([f"mode{n}" for n in range(values.ndim)], values, scaling)})
        return xr.decode_cf(packed)["x"].values

    def _read(self, region: Region) -> np.ndarray:
        raw = self.source._read(region)
        meant = self._meant(raw)
        values = self._scaled(meant).astype(self.dtype)
        for fill in self.fills:
            values[(raw if fill < 0 else meant) == fill] = np.nan
        if self.low is not None:
            values[meant < self.low] = np.nan
        if self.high is not None:
            values[meant > self.high] = np.nan
        return values


def unpacked(stored: Stored, attrs: Mapping[str, Any]) -> Stored:
    """The values that `stored` stands for."""
    packing = packing_of(attrs, stored.dtype, stored.name)
    return Unpacked(stored, packing) if packing else stored
