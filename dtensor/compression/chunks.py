"""One chunk as bytes, and back. docs/compression.md describes the format."""

import math
import zlib
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numcodecs import Zstd

from dtensor.compression import fitting, grid, masks
from dtensor.compression.form import Form
from dtensor.compression.scaling import Chunk, Errors, Span
from dtensor.compression.wire import VERSION, Damaged, Reader, Writer
from dtensor.kernels.products import Array

_MOST_MARKS = 16
_TIGHT = 0.6  # bits to an entry, from which a grid may be smaller than a Tucker form
_NO_ERRORS = Errors(0.0, 0.0)


class Method(IntEnum):
    ZSTD = 0
    SHUFFLED_ZSTD = 1
    CONSTANT = 2
    TUCKER = 3
    GRID = 4


class Encoded(NamedTuple):
    content: bytes
    entries: int
    """That are not gaps."""
    errors: Errors


def observe(values: Array, fills: Sequence[float] = ()) -> tuple[Chunk, list[tuple[Array, Array]]]:
    """The chunk, and each value that marks a gap with its places."""
    values = np.require(values, values.dtype.newbyteorder("="), ["C", "W"])
    marks = list(fills)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        marks += [np.nan, np.inf, -np.inf]
    found = [(m, np.isnan(values) if m != m else values == m) for m in marks]
    kept = [(np.array(m, values.dtype), places) for m, places in found if places.any()]
    gaps = np.logical_or.reduce([places for _, places in kept]) if kept else None
    return Chunk(values, gaps), kept


def is_smooth(chunk: Chunk) -> bool:
    """Whether its values vary, and float64 can stand for them."""
    largest = max(-chunk.span.low, chunk.span.high)
    return chunk.span.radius > 1e-300 and (chunk.dtype.kind == "f" or largest < 2**49)


def encode(values: Array, pointwise: bool, bound: float, fills: Sequence[float] = ()) -> Encoded:
    """The fewest bytes found that keep `bound`: on each error if `pointwise`, else on the RMSE."""
    chunk, marks = observe(values, fills)
    options: list[Encoded] = []

    def offer(method: Method, errors: Errors, body: Form | grid.Grid | None) -> None:
        if body and _collides(body, chunk, fills):
            return
        out = _header(method, values.shape)
        out.extend(gaps)
        if body is None:
            out.extend(_little(np.array(chunk.observed.flat[0] if chunk.count else 0, chunk.dtype)))
        else:
            out.real(chunk.span.low)
            out.real(chunk.span.high)
            body.write(out)
        options.append(Encoded(_sealed(out), chunk.count, errors))

    def least() -> int:
        return min((len(option.content) for option in options), default=values.nbytes + 2**10)

    gaps = Writer()
    gaps.integers(len(marks))
    for mark, places in marks:
        gaps.extend(_little(mark))
        masks.write(gaps, places)
    if not chunk.count or (chunk.span.radius == 0 and np.ptp(chunk.observed) == 0):
        offer(Method.CONSTANT, _NO_ERRORS, None)
    elif is_smooth(chunk):
        if bound and (fit := (fitting.pointwise if pointwise else fitting.average)(chunk, bound)):
            offer(Method.TUCKER, fit.errors, fit.form)
        if 8 * least() > _TIGHT * chunk.count and (
            found := grid.fit(chunk, pointwise, bound, least() - len(gaps))
        ):
            offer(Method.GRID, found[1], found[0])
    if not options or _may_pack(chunk.values, least()):
        options.append(Encoded(encode_exactly(values), chunk.count, _NO_ERRORS))
    return min(options, key=lambda option: len(option.content))


def encode_exactly(values: Array) -> bytes:
    raw = np.frombuffer(_little(values), np.uint8)
    layouts = {Method.ZSTD: raw}
    if values.itemsize > 1:
        layouts[Method.SHUFFLED_ZSTD] = np.ascontiguousarray(raw.reshape(-1, values.itemsize).T)
    packed = []
    for method, content in layouts.items():
        out = _header(method, values.shape)
        out.block(Zstd(3).encode(content))
        packed.append(_sealed(out))
    return min(packed, key=len)


def decode(content: bytes, most: Sequence[int], dtype: np.dtype) -> Array:
    """The chunk's values, whose shape is at most `most`."""
    if len(content) < 6 or _sealed(content[:-4]) != content:
        raise Damaged("its checksum is wrong")
    source, dtype = Reader(content[:-4]), dtype.newbyteorder("=")
    source.integer(VERSION, VERSION)
    method = source.integer(max(Method))
    shape = tuple(source.integer(size, 1) for size in most)
    if method <= Method.SHUFFLED_ZSTD:
        values = _unpack(source.block(), shape, dtype, method == Method.SHUFFLED_ZSTD)
    else:
        count = source.integer(_MOST_MARKS)
        marks = [(_value(source, dtype), masks.read(source, shape)) for _ in range(count)]
        if method == Method.CONSTANT:
            values = np.full(shape, _value(source, dtype))
        else:
            span = Span(source.real(), source.real())
            body = (Form if method == Method.TUCKER else grid.Grid).read(source, shape, span)
            with np.errstate(all="ignore"):
                values = body.values(dtype)
        for mark, places in marks:
            np.copyto(values, mark, where=places)
    source.finish()
    return values


def _collides(body: Form | grid.Grid, chunk: Chunk, fills: Sequence[float]) -> bool:
    """Whether a value would come back as a fill value, and so pass for a gap."""
    if not (inside := [fill for fill in fills if chunk.span.low < fill < chunk.span.high]):
        return False
    hits = np.isin(body.values(chunk.dtype), inside)
    return bool(np.any(hits if chunk.gaps is None else hits & ~chunk.gaps))


def _may_pack(values: Array, rival: int) -> bool:
    """Whether Zstandard might do with `rival` bytes, going by a stretch from the middle."""
    part = values.reshape(-1)[values.size // 2 :][: values.size // 16]
    return len(Zstd(1).encode(part)) < rival / 4 or 2 * rival > values.nbytes


def _unpack(packed: bytes, shape: tuple[int, ...], dtype: np.dtype, shuffled: bool) -> Array:
    raw: Array = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)
    try:
        Zstd().decode(packed, raw)
    except (RuntimeError, ValueError) as error:
        raise Damaged(f"Zstandard refuses it ({error})") from error
    raw = raw.reshape(dtype.itemsize, -1).T.copy() if shuffled else raw
    return raw.view(dtype.newbyteorder("<")).reshape(shape).astype(dtype, copy=False)


def _header(method: Method, shape: Sequence[int]) -> Writer:
    out = Writer()
    out.integers(VERSION, method, *shape)
    return out


def _sealed(content: bytes | Writer) -> bytes:
    return bytes(content) + zlib.crc32(content).to_bytes(4, "little")


def _little(values: Array) -> bytes:
    return values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()


def _value(source: Reader, dtype: np.dtype) -> Array:
    return np.frombuffer(source.take(dtype.itemsize), dtype.newbyteorder("<")).astype(dtype)[0]
