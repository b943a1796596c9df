"""Entropy coding of integers that are sorted into queues, one queue for each context.

A range coder in a library is quick only on long runs of symbols with one distribution, while a
good context depends on the symbols just before. So all queues are decoded first, and a walk over
the array then takes each entry from the queue that its context names.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from constriction import stream

from dtensor.compression.jit import exact
from dtensor.compression.wire import Damaged, Reader, Writer
from dtensor.kernels.products import Array

# A token is a magnitude below 8, or else a quarter of an octave. The bits below it go uncoded.
EDGES = np.array([*range(8), *((4 + n % 4) << (1 + n // 4) for n in range(113))], np.int64)
SPARE_BITS = np.array([int(width).bit_length() - 1 for width in np.diff(EDGES)], np.int64)
TOKENS = len(SPARE_BITS)
_PRIOR_WEIGHT = 24  # symbols
_FIRST_BATCH, _LAST_BATCH = 16, 2**14
_SPARSE = 12  # entries to a nonzero, from which runs of zeros are coded by their lengths

Prior = Callable[[int], Array]


@lru_cache(maxsize=1024)
def tail(mean: float, zeros: float = 0.6) -> Array:
    """The tokens' chances under a heavy-tailed law, by operations that round alike anywhere."""
    base = 1 + (EDGES[1:] - 1) / (6 * (mean + 0.35))
    cube = base * base * base
    beyond = np.concatenate([[1.0], mean / (mean + zeros) / (cube * cube)])
    return beyond[:-1] - beyond[1:]


def write(out: Writer, values: Array, contexts: Array, prior: Prior, signed: bool) -> None:
    """Code flat int32 `values`, each in the queue of its uint8 context."""
    sizes, nonzeros = np.zeros((2, int(contexts.max()) + 1), np.int64)
    _census(values, contexts, sizes, nonzeros)
    sparse = sizes >= _SPARSE * nonzeros
    starts = np.cumsum([0, *np.where(sparse, 2 * nonzeros, sizes)])
    tokens, spare = _to_tokens(values, contexts, sparse, starts, nonzeros, signed)
    out.integers(len(sizes), alphabet := int(tokens.max(initial=1)) + 1)
    for size, nonzero, runs in zip(sizes, nonzeros, sparse):
        out.integers(*([2 * size + 1, nonzero] if runs and size else [2 * size]))
    coder = stream.queue.RangeEncoder()
    for batch, model in _batches(tokens, sizes, np.where(sparse, nonzeros, -1), prior, alphabet):
        coder.encode(batch, model)
    out.block(coder.get_compressed().astype("<u4").tobytes())
    out.block(spare.tobytes())


def read(source: Reader, total: int, prior: Prior, signed: bool) -> tuple[Array, Array]:
    """The queues end to end, and where each of 256 begins, with the end of the last."""
    count, alphabet = source.integer(256), source.integer(TOKENS, 2)
    sizes, listed = np.zeros(256, np.int64), np.full(256, -1)
    for context in range(count):
        sizes[context], runs = divmod(source.integer(2 * total + 1), 2)
        if runs:
            listed[context] = source.integer(sizes[context] // _SPARSE)
    words, spare = source.block(), source.block()
    if sizes.sum() != total or len(words) % 4:
        raise Damaged("its queues have the wrong sizes")
    tokens = np.empty(np.where(listed < 0, sizes, 2 * listed).sum(), np.int32)
    coder = stream.queue.RangeDecoder(np.frombuffer(words, "<u4").astype(np.uint32))
    try:
        for batch, model in _batches(tokens, sizes, listed, prior, alphabet):
            batch[:] = coder.decode(model, len(batch))
    except AssertionError as error:  # how constriction refuses a stream
        raise Damaged("its range code is invalid") from error
    values = np.zeros(total, np.int32)
    if not _from_tokens(tokens, np.frombuffer(spare, np.uint8), sizes, listed, signed, values):
        raise Damaged("its tokens do not fit their queues")
    return values, np.concatenate([[0], np.cumsum(sizes)])


def _batches(
    tokens: Array, sizes: Array, listed: Array, prior: Prior, alphabet: int
) -> Iterator[tuple[Array, Any]]:
    """Stretches of `tokens`, each with a distribution that is learnt from those before it."""
    at = 0
    for context in np.flatnonzero(sizes):
        size, nonzero, law = int(sizes[context]), int(listed[context]), prior(int(context))
        parts = [(size, law)]
        if nonzero >= 0:  # the lengths of runs, and then the magnitudes less one
            parts = [(nonzero, tail(size / (nonzero + 1))), (nonzero, tail(0.1))]
        for count, law in parts:
            seen, width, end = _PRIOR_WEIGHT * law[:alphabet] + 1e-4, _FIRST_BATCH, at + count
            while at < end:
                batch = tokens[at : min(at + width, end)]
                yield batch, stream.model.Categorical(seen, perfect=False)
                kept = 0.75 if width == _LAST_BATCH else 1.0
                seen = kept * seen + np.bincount(batch, minlength=alphabet)
                at, width = at + len(batch), min(2 * width, _LAST_BATCH)


@exact
def token_of(magnitude: int) -> int:
    # A float's exponent and first two bits count quarters of octaves.
    quarters = (np.float64(magnitude).view(np.int64) >> 50) - 4 * 1024
    return np.uint64(magnitude if magnitude < 8 else quarters)


@exact
def _census(values: Array, contexts: Array, sizes: Array, nonzeros: Array) -> None:
    for at in range(len(values)):
        sizes[contexts[at]] += 1
        if values[at]:
            nonzeros[contexts[at]] += 1


@exact
def _to_tokens(
    values: Array, contexts: Array, sparse: Array, cursor: Array, nonzeros: Array, signed: bool
) -> tuple[Array, Array]:
    """The queues' tokens, and their spare bits and signs. `cursor` has the queues' starts."""
    tokens, negative = np.empty(cursor[-1], np.int32), np.zeros(cursor[-1], np.uint8)
    runs = np.zeros(len(cursor), np.int64)
    for at in range(len(values)):
        context, value = contexts[at], values[at]
        place = cursor[context]
        if not sparse[context]:
            tokens[place] = abs(value)
            negative[place] = (value != 0) + (value < 0)
        elif value:
            tokens[place], runs[context] = runs[context], 0
            tokens[place + nonzeros[context]] = abs(value) - 1
            negative[place + nonzeros[context]] = 1 + (value < 0)
        else:
            runs[context] += 1
            continue
        cursor[context] = place + 1
    spare, used, held, bits = np.empty(4 * len(tokens) + 1, np.uint8), 0, 0, 0
    for at in range(len(tokens)):
        if tokens[at] >= 8:
            token = token_of(np.int64(tokens[at]))
            held |= (tokens[at] - EDGES[token]) << bits
            bits += SPARE_BITS[token]
            tokens[at] = token
        if signed:
            held |= np.int64(negative[at] == 2) << bits
            bits += negative[at] != 0
        while bits >= 8:
            spare[used] = held & 255
            used, held, bits = used + 1, held >> 8, bits - 8
    spare[used] = held
    return tokens, spare[: used + (bits > 0)]


@exact
def _from_tokens(
    tokens: Array, spare: Array, sizes: Array, listed: Array, signed: bool, values: Array
) -> bool:
    """The inverse of `_to_tokens`, into zeros. It overwrites the tokens."""
    at, start, used, held, bits = 0, 0, 0, 0, 0
    for context in range(len(sizes)):
        runs = max(listed[context], 0)
        count, place = 2 * runs if listed[context] >= 0 else sizes[context], start
        for n in range(count):
            while bits < 32:
                held |= (np.int64(spare[used]) if used < len(spare) else 0) << bits
                used, bits = used + 1, bits + 8
            value = np.int64(tokens[at + n])
            if value >= 8:
                width = SPARE_BITS[value]
                value = EDGES[value] + (held & ((1 << width) - 1))
                held, bits = held >> width, bits - width
            if n < runs:
                tokens[at + n] = value
                continue
            if runs:
                value += 1
                place += tokens[at + n - runs]
                if place >= start + sizes[context]:
                    return False
            if signed:
                width = np.int64(value != 0)
                value *= 1 - 2 * (held & 1)
                held, bits = held >> width, bits - width
            values[place] = value
            place += 1
        at, start = at + count, start + sizes[context]
    return used - bits // 8 == len(spare)
