"""Coding an array of integers, each by the magnitude that its earlier neighbours lead us to expect.

The array has three modes, and is walked in C order. Under a trellis its entries are *levels*: a
state machine, which each row starts afresh, allows either even levels or zero and odd ones.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from dtensor.compression import queues
from dtensor.compression.jit import exact
from dtensor.compression.wire import Damaged, Reader, Writer
from dtensor.kernels.products import Array

# Offsets of the neighbours. The first two are in the entry's own row.
TAPS = np.array(
    [(0, 0, -1), (0, 0, -2)]
    + [(0, -1, k) for k in (-2, -1, 0, 1, 2)]
    + [(0, -2, k) for k in (-1, 0, 1)]
    + [(-1, j, k) for j in (-1, 0, 1) for k in (-1, 0, 1)]
    + [(0, -3, 0), (0, -4, 0), (-2, 0, 0), (-3, 0, 0), (-4, 0, 0)]
)
NEXT_STATE = np.array([[0, 2], [2, 0], [1, 3], [3, 1]])  # by state and parity; 2 and 3 are odd
_DEPTH, _MARGIN = 5, 2  # planes that the taps reach, and columns beyond a row's ends
_WIDE_SHARE = np.float32(0.1875)
_CLASSES = 128  # of the expected magnitude
_ONE = 127 << 23  # the bits of a float32 1
_SAMPLE = 6000


class Model(NamedTuple):
    """How an entry's context follows from its neighbours."""

    weights: Array
    """Of the taps, as float32."""
    shift: int
    """A class is this many low bits of the expectation wide: 23 for an octave."""
    floor: int
    """Expectations below 2 ** -floor share the first class."""
    trellis: bool


def prior(shift: int, floor: int, trellis: bool, context: int) -> Array:
    """The tokens' chances, before any has been seen in this context."""
    octaves, part = divmod((context | 1) << shift - 1, 1 << 23)  # the middle of the class
    mean = math.ldexp(1 + part / (1 << 23), min(octaves - floor, 31))
    return queues.tail(mean / 2 if trellis else mean, 0.3 if context % 2 else 0.6)


def as_three_modes(x: Array) -> Array:
    """A view with leading modes of size 1 added, or leading modes merged."""
    return x.reshape(-1, *(1, 1, *x.shape)[-2:])


def fitted(x: Array, trellis: bool, unit: float = 1.0) -> Model:
    """The model for the integers near `x / unit`, by weighted least squares on a sample."""
    from scipy.optimize import nnls

    design, target, busy = _examples(x, x.dtype.type(unit), _SAMPLE)
    weights = np.ones(len(TAPS))
    if len(target) > 2 * len(TAPS):
        level = design.mean(axis=1)
        for _ in range(2):
            trust = 1 / np.sqrt((level + 0.05) * (level + 1))
            rows = design * trust[:, None]
            # Outliers are clipped, and the ridge draws the weights towards each other.
            gram = rows.T @ rows + 10 * np.eye(len(TAPS))
            rhs = rows.T @ np.minimum(target * trust, 6) + 10 / len(TAPS)
            lower = np.linalg.cholesky(gram)
            weights = nnls(lower.T, np.linalg.solve(lower, rhs), maxiter=1000)[0] + 1e-9
            level = design @ (0.9 * weights + 0.1 / len(TAPS))
    roots = np.rint(15 * np.sqrt(weights / weights.max()))
    shift, floor = (22, 8) if busy > 20_000 else (23, 6) if busy > 1000 else (23, 3)
    return Model((roots * roots).astype(np.float32), shift, floor, trellis)


def write(out: Writer, x: Array, model: Model | None = None) -> None:
    """Code int32 `x`, whose shape the reader knows."""
    x = as_three_modes(np.ascontiguousarray(x))
    model = model or fitted(x, False)
    roots = np.sqrt(model.weights).astype(np.uint8)
    out.extend((roots[::2] << 4 | roots[1::2]).tobytes())
    out.integers(model.shift, model.floor)
    values, contexts = np.empty(x.size, np.int32), np.empty(x.size, np.uint8)
    _walk(x, *model, values, contexts, np.zeros(0, np.int64))
    queues.write(out, values, contexts, partial(prior, *model[1:]), True)


def read(source: Reader, shape: tuple[int, ...], trellis: bool = False) -> Array:
    packed = np.frombuffer(source.take(len(TAPS) // 2), np.uint8)
    roots = np.stack([packed >> 4, packed & 15], axis=1).ravel().astype(np.float32)
    model = Model(roots * roots, source.integer(23, 21), source.integer(16), trellis)
    x = np.empty(shape, np.int32)
    values, starts = queues.read(source, x.size, partial(prior, *model[1:]), True)
    if not _walk(as_three_modes(x), *model, values, np.zeros(0, np.uint8), starts):
        raise Damaged("a queue runs out")
    return x


@exact
def history(x: Array) -> tuple[Array, Array, Array]:
    """The latest planes' magnitudes, which of their rows have any, and a far-reaching average."""
    planes, rows, width = min(len(x), _DEPTH), x.shape[1], x.shape[2] + 2 * _MARGIN
    recent = np.zeros((planes, rows, width), np.float32)
    return recent, np.zeros((planes, rows), np.bool_), np.zeros((rows, width), np.float32)


@exact
def begin(out: Array, wide: Array, i: int, j: int) -> None:
    """Carry the far-reaching average on to row (i, j), and put its share in `out`."""
    above = max(j - 1, 0)
    own, below = (j, min(j + 1, len(wide) - 1)) if i else (above, above)
    for k in range(len(out)):
        near = wide[above, k + 1] + wide[above, k + 3] + wide[own, k + 2] + wide[below, k + 2]
        out[k] = near * np.float32(0.25)
    for k in range(len(out)):
        wide[j, k + 2] = out[k]
        out[k] *= _WIDE_SHARE


@exact
def expect(
    out: Array, past: tuple[Array, Array, Array], weights: Array, i: int, j: int
) -> tuple[np.float32, np.float32]:
    """Add to `out` what the taps in earlier rows expect of row (i, j).

    Returns the weights of the two entries to the left.
    """
    recent, busy, wide = past
    rows, size = len(wide), len(out)
    total = weights[0] + weights[1] + np.float32(1e-3)
    for t in range(2, len(TAPS)):
        if i + TAPS[t, 0] >= 0 and 0 <= j + TAPS[t, 1] < rows:
            total += weights[t]
    share = (np.float32(1) - _WIDE_SHARE) / total
    for t in range(2, len(TAPS)):
        plane, row = i + TAPS[t, 0], j + TAPS[t, 1]
        if weights[t] and plane >= 0 and 0 <= row < rows and busy[plane % _DEPTH, row]:
            weight, start = weights[t] * share, np.uint64(_MARGIN + TAPS[t, 2])
            for k in range(np.uint64(size)):
                out[k] += weight * recent[plane % _DEPTH, row, start + k]
    return weights[0] * share, weights[1] * share


@exact
def remember(row: Array, past: tuple[Array, Array, Array], i: int, j: int) -> None:
    recent, busy, wide = past
    magnitudes, average, seen = recent[i % _DEPTH, j], wide[j], 0
    for k in range(len(row)):
        seen |= row[k]
        magnitudes[k + _MARGIN] = abs(np.float32(row[k]))
    for k in range(len(average)):
        # The constant keeps it from decaying into subnormal numbers, which are slow.
        new = np.float32(0.125) * magnitudes[k] + np.float32(1e-9)
        average[k] = np.float32(0.875) * average[k] + new
    average[1], average[-2] = average[2], average[-3]
    busy[i % _DEPTH, j] = seen != 0


@exact
def class_of(expected: np.float32, shift: int, floor: int) -> int:
    above = np.int64(np.float32(expected).view(np.int32)) - (_ONE - (floor << 23))
    return min(max(above, 0) >> shift, _CLASSES - 1)


@exact
def _walk(
    x: Array,
    weights: Array,
    shift: int,
    floor: int,
    trellis: bool,
    values: Array,
    contexts: Array,
    starts: Array,
) -> bool:
    """Fill `values` and `contexts` from `x`; or, given the queues' `starts`, `x` from `values`."""
    past, expected = history(x), np.empty(x.shape[2], np.float32)
    cursor, decoding, at = starts.copy(), len(starts) > 0, np.uint64(0)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            begin(expected, past[2], i, j)
            first, second = expect(expected, past, weights, i, j)
            row, state, left, before = x[i, j], 0, np.float32(0), np.float32(0)
            for k in range(len(row)):
                odd = state >> 1
                mean = (expected[k] + second * before) + first * left
                context = np.uint64(2 * class_of(mean, shift, floor) + odd)
                if decoding:
                    place = cursor[context]
                    if place >= starts[context + np.uint64(1)]:
                        return False
                    cursor[context] = place + 1
                    level = value = np.int64(values[np.uint64(place)])
                    if trellis:
                        level = 2 * value - odd * ((value > 0) - (value < 0))
                    row[k] = level
                else:
                    level = value = np.int64(row[k])
                    if trellis:
                        value = (level + (level > 0)) >> 1
                    values[at], contexts[at] = value, context
                    at += np.uint64(1)
                before = left
                if level == 0 and state == 0:  # a branch, which lets the processor run ahead
                    left = np.float32(0)
                else:
                    left = np.float32(abs(level))
                    state = NEXT_STATE[state, value & 1] if trellis else 0
            remember(row, past, i, j)
    return True


@exact
def _examples(x: Array, unit: float, wanted: int) -> tuple[Array, Array, float]:
    """Magnitudes at scattered places with a nonzero neighbour, and a guess at all nonzeros."""
    planes, rows, size = x.shape
    design, target = np.zeros((wanted, len(TAPS))), np.zeros(wanted)
    found, tried, nonzero, place = 0, 0, 0, 0
    while found < wanted and tried < min(x.size, min(4 * wanted, 2000 + x.size // 64)):
        place = (place + 1_000_000_007) % x.size  # a prime, so no place comes twice
        i, j, k = place // (rows * size), place // size % rows, place % size
        own = _rounded(x[i, j, k] / unit)
        tried, nonzero, total, known = tried + 1, nonzero + (own > 0), 0.0, 0
        for t in range(len(TAPS)):
            a, b, c = i + TAPS[t, 0], j + TAPS[t, 1], k + TAPS[t, 2]
            inside = a >= 0 and 0 <= b < rows and 0 <= c < size
            design[found, t] = _rounded(x[a, b, c] / unit) if inside else -1.0
            total, known = total + max(design[found, t], 0.0), known + inside
        if total:
            mean = total / known
            for t in range(len(TAPS)):
                if design[found, t] < 0:
                    design[found, t] = mean
            target[found] = own
            found += 1
    return design[:found], target[:found], nonzero / tried * planes * rows * size


@exact
def _rounded(value: float) -> float:
    return abs(value) if abs(value) >= 1 else 0.0
