"""Labels and reports as strict JSON plus numeric arrays, with no pickling.

What JSON cannot hold becomes {"$type": ..., ...}; docs/format.md lists the types.
"""

import datetime
import math
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from dtensor.io.extras import require
from dtensor.kernels.products import Array

_CFTIME_FIELDS = ("year", "month", "day", "hour", "minute", "second", "microsecond")


def encode(value: Any, arrays: dict[str, Array]) -> Any:
    """`value` as JSON. The numeric arrays inside it are added to `arrays`, and named."""

    def tagged(kind: str, content: Any, **more: Any) -> dict[str, Any]:
        return {"$type": kind, "value": encode(content, arrays), **more}

    if isinstance(value, np.ndarray | np.generic):
        return _encode_numpy(value, arrays)
    if isinstance(value, float) and not math.isfinite(value):
        return tagged("float", str(value))
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [encode(item, arrays) for item in value]
    if isinstance(value, tuple):
        return tagged("tuple", list(value))
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key != "$type" for key in value):
            return {key: encode(item, arrays) for key, item in value.items()}
        return tagged("dict", [list(pair) for pair in value.items()])
    if isinstance(value, bytes):
        return tagged("bytes", value.hex())
    if pandas := sys.modules.get("pandas"):
        if isinstance(value, pandas.Timestamp) or value is pandas.NaT:
            return tagged("timestamp", value.isoformat(), zone=getattr(value.tzinfo, "key", None))
        if isinstance(value, pandas.Interval):
            return tagged("interval", [value.left, value.right, value.closed])
        if isinstance(value, pandas.Period):
            return tagged("period", value.ordinal, freq=value.freqstr)
    if isinstance(value, datetime.date):
        kind = "datetime" if isinstance(value, datetime.datetime) else "date"
        return tagged(kind, value.isoformat())
    if isinstance(value, datetime.timedelta):
        return tagged("timedelta", [value.days, value.seconds, value.microseconds])
    if (cftime := sys.modules.get("cftime")) and isinstance(value, cftime.datetime):
        fields = [getattr(value, name) for name in _CFTIME_FIELDS]
        return tagged("cftime", fields, calendar=value.calendar, year_zero=value.has_year_zero)
    # An odd label must not cost the user a long fit.
    warnings.warn(f"Labels of type {type(value).__name__} are saved as text.", stacklevel=2)
    return str(value)


def _encode_numpy(value: Array | np.generic, arrays: dict[str, Array]) -> dict[str, Any]:
    array = np.asarray(value)
    if array.dtype.kind not in "biufcmMSU" or array.dtype.char in "gG":
        array = array.astype(float if array.dtype.kind == "f" else object)
    array = array.astype(array.dtype.newbyteorder("<"), copy=False)
    node = {"$type": "ndarray" if isinstance(value, np.ndarray) else "scalar"}
    plain = array.view("<i8") if array.dtype.kind in "mM" else array
    if plain.dtype.kind == "c" or (plain.dtype.kind in "biuf" and plain.size > 16):
        name = f"labels_{len(arrays)}"
        arrays[name] = plain
        return {**node, "dtype": array.dtype.str, "array": name}
    items = encode(plain.ravel().tolist(), arrays)
    return {**node, "dtype": array.dtype.str, "shape": list(array.shape), "value": items}


def decode(node: Any, arrays: Mapping[str, Array]) -> Any:
    """The inverse of `encode`."""
    if isinstance(node, list):
        return [decode(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    if "$type" not in node:
        return {key: decode(item, arrays) for key, item in node.items()}
    value = decode(node.get("value"), arrays)
    match node["$type"]:
        case "ndarray" | "scalar" as kind:
            dtype = np.dtype(node["dtype"])
            if "array" in node:
                array = arrays[node["array"]]
            else:
                plain = np.dtype("<i8") if dtype.kind in "mM" else dtype
                array = np.fromiter(value, plain, len(value)).reshape(node["shape"])
            array = array.view(dtype) if dtype.kind in "mM" else array
            return array if kind == "ndarray" else array[()]
        case "float":
            return float(value)
        case "tuple":
            return tuple(value)
        case "dict":
            return dict(value)
        case "bytes":
            return bytes.fromhex(value)
        case "date":
            return datetime.date.fromisoformat(value)
        case "datetime":
            return datetime.datetime.fromisoformat(value)
        case "timedelta":
            return datetime.timedelta(*value)
    return _decode_with_library(node, value)


def _decode_with_library(node: Mapping[str, Any], value: Any) -> Any:
    if node["$type"] == "cftime":
        cftime = require("cftime", "files")
        # xarray tells calendars apart by class, and `num2date` is the public way to that class.
        calendar = node["calendar"]
        kind = type(cftime.num2date(0, "days since 2000-01-01", calendar))
        return kind(*value, has_year_zero=node["year_zero"])
    pandas = require("pandas", "files")
    match node["$type"]:
        case "timestamp":
            moment = pandas.Timestamp(value)
            return moment.tz_convert(node["zone"]) if node["zone"] else moment
        case "interval":
            return pandas.Interval(*value)
        case "period":
            return pandas.Period(ordinal=value, freq=node["freq"])
    raise ValueError(f"Unknown type of label {node['$type']!r}.")
