"""FROSTT coordinate text: on each line, one index per mode and then a value."""

import gzip
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dtensor.io.coordinates import index_dtype, to_coo
from dtensor.io.extras import require

_BLOCK = 2**20  # characters parsed at a time
_LARGEST_INDEX = 2**53  # beyond it, an index written as a float is not exact
_TOOLBOX = ("tensor", "sptensor", "ktensor", "ttensor", "matrix")


def open_tns(path: Path, gzipped: bool) -> Any:
    require("sparse", "sparse")  # before a long read, not after it
    columns: list[np.ndarray] = []
    try:
        with (gzip.open if gzipped else open)(
            path, "rt", encoding="utf-8-sig", errors="replace"
        ) as file:
            for block in _blocks(file, path):
                _append(columns, block)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is a truncated or damaged gzip file: {error}") from error
    if not columns:
        raise ValueError(f"{path} holds no entries.")
    modes = range(len(columns) - 1)
    base = min(1, *(int(columns[mode].min()) for mode in modes))
    for mode in modes:
        columns[mode] -= base
    return to_coo(columns, tuple(int(columns[mode].max()) + 1 for mode in modes))


def _append(columns: list[np.ndarray], block: np.ndarray) -> None:
    """Grow each column in place; joining pieces at the end would hold everything twice."""
    parts = [*block["index"].T, block["value"]]
    if not columns:
        columns.extend([*(np.empty(0, np.int32) for _ in parts[1:]), np.empty(0)])
    for n, part in enumerate(parts):
        if columns[n].dtype == np.int32:
            columns[n] = columns[n].astype(index_dtype(part.max() + 1), copy=False)
        columns[n].resize(len(columns[n]) + len(part), refcheck=False)
        columns[n][-len(part) :] = part


def _blocks(file: Any, path: Path) -> Iterator[np.ndarray]:
    """Records of `index` and `value`, a block of whole lines at a time."""
    start, order = 1, 0
    while chunk := file.read(_BLOCK) + file.readline():
        lines = chunk.removesuffix("\n").split("\n")
        if first := next(filter(_fields, lines), None):
            order = order or _order(first, f"{path}, line {start + lines.index(first)}")
            block = _parse_quickly(lines, order, _delimiter(first.partition("#")[0]))
            yield _parse_by_line(lines, order, path, start) if block is None else block
        start += len(lines)


def _delimiter(line: str) -> str | None:
    """A comma separates only where nothing else does: in `1 2 3 4,5` it is a decimal mark."""
    if ";" in line:
        return ";"
    return "," if "," in line and not re.search(r"[^\s,]\s+[^\s,]", line) else None


def _fields(line: str) -> list[str]:
    line = line.partition("#")[0].strip(" \t\ufeff\x1a")
    if line.startswith("%"):
        return []
    fields = [field.strip().strip('"') for field in line.split(_delimiter(line))]
    while fields and not fields[-1]:  # spreadsheets pad rows with separators
        fields.pop()
    return [] if fields and fields[0].startswith("#") else fields


def _order(line: str, where: str) -> int:
    fields = _fields(line)
    if len(fields) == 1 and fields[0] in _TOOLBOX:
        raise ValueError(
            f"{where}: this is Tensor Toolbox text (a {fields[0]}), not FROSTT coordinate text. "
            "Read it with pyttb.import_data, or save it from MATLAB as .mat."
        )
    if len(fields) < 3:
        raise ValueError(
            f"{where}: expected two or more indices and a value, but found {line[:80]!r}. "
            "Start a comment or a heading with #."
        )
    if line.partition("#")[0].rstrip().endswith((",", ";")) and fields[-1].isdigit():
        raise ValueError(
            f"{where}: {line[:80]!r} ends with a separator, so its value may be missing. "
            "Give the value, or remove the empty last column."
        )
    return len(fields) - 1


def _record(order: int, index: type) -> np.dtype:
    return np.dtype([("index", index, (order,)), ("value", float)])


def _parse_quickly(lines: list[str], order: int, delimiter: str | None) -> np.ndarray | None:
    """NumPy's C parser; None if any line needs a closer look."""
    for kind in (np.int64, np.float64):  # np.savetxt and MATLAB write indices as floats
        with suppress(ValueError, DeprecationWarning), warnings.catch_warnings():
            warnings.simplefilter("error", DeprecationWarning)  # older NumPy truncates 1.5 to 1
            block = np.loadtxt(lines, _record(order, kind), delimiter=delimiter, ndmin=1)
            index = block["index"]
            in_range = index.min() >= 0 and index.max() < _LARGEST_INDEX
            if in_range and (kind is np.int64 or np.all(index % 1 == 0)):
                return block
    return None


def _parse_by_line(lines: list[str], order: int, path: Path, start: int) -> np.ndarray:
    """Accept any mix of separators, and name the first bad line."""
    rows = []
    for number, line in enumerate(lines, start):
        if fields := _fields(line):
            try:
                rows.append(_row(fields, order))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}: {line[:80]!r}") from None
    return np.array(rows, _record(order, np.int64))


def _row(fields: list[str], order: int) -> tuple[list[float], float]:
    numbers = []
    for field in fields:
        try:
            numbers.append(float(field))
        except ValueError:
            advice = "write decimals with a point" if "," in field else "start a comment with #"
            raise ValueError(f"{field[:40]!r} is not a number ({advice})") from None
    if len(fields) != order + 1:
        raise ValueError(f"{len(fields)} columns, where the first entry has {order + 1}")
    for field, index in zip(fields, numbers[:-1]):
        if not (index.is_integer() and 0 <= index < _LARGEST_INDEX):
            raise ValueError(f"the index {field} is not a whole number from 0 to 2^53")
    return numbers[:-1], numbers[-1]
