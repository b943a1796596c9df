"""FROSTT coordinate text, perhaps under a header of sizes, and Tensor Toolbox text."""

import gzip
import itertools
import math
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dtensor.io.chunking import chunked
from dtensor.io.coordinates import index_dtype, to_coo
from dtensor.io.extras import require

_BLOCK = 2**20  # characters parsed at a time
_LARGEST_INDEX = 2**53  # beyond it, an index written as a float is not exact
# What a spreadsheet writes for a formula that failed would pass for a comment.
_FAILED_CELL = re.compile(r"^[^#%\n]*(#(?:N/A|NAME\?|(?:DIV/0|NULL|NUM|REF|VALUE)!))", re.MULTILINE)
_TOOLBOX = ("tensor", "sptensor", "ktensor", "ttensor", "matrix")


class _Header(NamedTuple):
    lines: int = 0
    kind: str = "sptensor"
    shape: tuple[int, ...] | None = None
    entries: int | None = None
    base: int | None = None


def open_tns(path: Path, gzipped: bool) -> Any:
    opener = gzip.open if gzipped else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            lines = ((n, line) for n, line in enumerate(file, 1) if _fields(line))
            top = list(itertools.islice(lines, 5))
            header = _header(top, path)
            file.seek(0)
            for _ in range(header.lines):
                file.readline()
            if header.kind != "sptensor":
                return _dense(file, header, path)
            require("sparse", "sparse")  # before a long read, not after it
            columns: list[np.ndarray] = []
            for block in _blocks(file, path, header):
                _append(columns, block)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is a truncated or damaged gzip file: {error}") from error
    if header.shape is None:
        if not columns:
            raise ValueError(f"{path} holds no entries.")
        _check_unambiguous(columns, top[0][1], f"{path}, line {top[0][0]}")
    return _sparse(columns, header, path)


def _header(top: list[tuple[int, str]], path: Path) -> _Header:
    """What the first lines that are not blank or comments say, before the first entry."""
    rows = [_fields(line) for _, line in top]
    counts = [[int(f) for f in row] if all(map(str.isdecimal, row)) else [] for row in rows]
    counts += [[]] * 4
    if rows and (kind := rows[0][0]) in _TOOLBOX:
        if kind in ("ktensor", "ttensor"):
            raise ValueError(
                f"{path} is Tensor Toolbox text of a {kind}, which is a model and not data. "
                "Read it with pyttb.import_data, and convert it with from_pyttb."
            )
        _, order, shape, entries = counts[:4]
        if order != [len(shape)] or (kind == "sptensor" and len(entries) != 1):
            raise ValueError(
                f"{path}: after {kind!r}, Tensor Toolbox text has a line with the order, one with "
                "the sizes and, if it is sparse, one with the number of entries."
            )
        if kind != "sptensor":
            return _Header(top[2][0], kind, tuple(shape))
        base = 0 if "indices-start-at-zero" in rows[0] else None
        return _Header(top[3][0], kind, tuple(shape), entries[0], base)
    first, second, third = counts[:3]
    if len(first) in (1, 2) and first[0] == len(second) >= 2:  # the order, and perhaps a count
        count = first[1:] or third * (len(third) == 1)
        last = 2 if count and len(first) == 1 else 1
        return _Header(top[last][0], shape=tuple(second), entries=count[0] if count else None)
    if len(first) >= 2 and {len(row) for row in rows[1:]} == {len(first) + 1}:
        number, line = top[0]
        # It may instead be an entry with an empty cell.
        if not re.fullmatch(r"\d+([ \t,;]|  +)(\d+\1)*\d+ *\n", line):
            raise ValueError(
                f"{path}, line {number}: a column is empty or no number: {line[:80]!r}"
            )
        return _Header(number, shape=tuple(first))
    return _Header()


def _dense(file: Any, header: _Header, path: Path) -> Any:
    assert header.shape is not None
    parts = [np.empty(0)]
    while chunk := file.read(_BLOCK) + file.readline():
        try:
            parts.append(np.array(re.sub("[#%].*", "", chunk).split(), float))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    values = np.concatenate(parts)
    if len(values) != (needed := math.prod(header.shape)):
        raise ValueError(f"{path} has {len(values):,} values, but {header.shape} needs {needed:,}.")
    return chunked(values.reshape(header.shape, order="C" if header.kind == "matrix" else "F"))


def _sparse(columns: list[np.ndarray], header: _Header, path: Path) -> Any:
    if not columns:
        columns += [*(np.empty(0, np.int32) for _ in header.shape or ()), np.empty(0)]
    if header.entries not in (None, count := len(columns[-1])):
        raise ValueError(f"{path} has {count:,} entries, but its header says {header.entries:,}.")
    modes = range(len(columns) - 1)
    lowest = min(int(columns[mode].min(initial=1)) for mode in modes)
    base = lowest if header.base is None else header.base
    for mode in modes:
        columns[mode] -= base
    reach = tuple(int(columns[mode].max(initial=-1)) + 1 for mode in modes)
    if any(n > size for n, size in zip(reach, header.shape or reach)):
        raise ValueError(
            f"{path}: the header up to line {header.lines} gives the sizes {header.shape}, but "
            f"the indices, counted from {base}, need {reach}."
        )
    return to_coo(columns, header.shape or reach)


def _ends_in_separator(line: str) -> bool:
    return line.rstrip(" \n").endswith((",", ";", "\t")) and "#" not in line


def _check_unambiguous(columns: list[np.ndarray], line: str, where: str) -> None:
    """Refuse a first line that could as well be something other than a whole entry."""
    *indices, values = columns
    if not _fields(line)[-1].isdecimal():
        return
    if _ends_in_separator(line) and values.min() >= 0 and not np.any(values % 1):
        raise ValueError(
            f"{where}: {line.rstrip()[:80]!r} ends with a separator, so its value may be missing. "
            "Give the value, or remove the empty last column."
        )
    if values[0] == len(values) - 1 > 1 and all(index[0] == index.max() for index in indices):
        raise ValueError(
            f"{where}: {line.rstrip()[:80]!r} could be an entry, or the sizes and the number of "
            "entries. Write an entry's value with a decimal point, or the sizes alone."
        )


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


def _blocks(file: Any, path: Path, header: _Header) -> Iterator[np.ndarray]:
    """Records of `index` and `value`, a block of whole lines at a time."""
    start, order = header.lines + 1, len(header.shape or ())
    while chunk := file.read(_BLOCK) + file.readline():
        if "#" in chunk and (cell := _FAILED_CELL.search(chunk)):
            number = start + chunk.count("\n", 0, cell.start())
            raise ValueError(f"{path}, line {number}: {cell[1]!r} is not a number.")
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
    line = line.partition("#")[0].strip(" \t\n\ufeff\x1a")
    if line.startswith("%"):
        return []
    fields = [field.strip().strip('"') for field in line.split(_delimiter(line))]
    while fields and not fields[-1]:  # spreadsheets pad rows with separators
        fields.pop()
    return [] if fields and fields[0].startswith("#") else fields


def _order(line: str, where: str) -> int:
    if len(fields := _fields(line)) < 3:
        raise ValueError(
            f"{where}: expected two or more indices and a value, but found {line[:80]!r}. "
            "Start a comment or a heading with #."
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
        raise ValueError(f"{len(fields)} columns, where an entry has {order + 1}")
    for field, index in zip(fields, numbers[:-1]):
        if not (index.is_integer() and 0 <= index < _LARGEST_INDEX):
            raise ValueError(f"the index {field} is not a whole number from 0 to 2^53")
    return numbers[:-1], numbers[-1]
