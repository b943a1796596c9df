"""Trellis-coded quantisation, which weighs each error against its bits.

Two quantisers take turns by the parity of their indices, and Viterbi's algorithm finds the
cheapest path along each row.
"""

from functools import cache

import numpy as np

from dtensor.compression.contexts import Model, begin, class_of, expect, history, prior, remember
from dtensor.compression.jit import exact
from dtensor.compression.queues import SPARE_BITS, token_of
from dtensor.kernels.products import Array

_PRICE = 0.33  # of a bit, in squared steps
_SKIPPED = 16  # in place of a choice
_NEGLIGIBLE = 0.8  # steps; a stretch of smaller coefficients is not worth a search


def quantise(core: Array, step: float, model: Model) -> Array:
    """The levels, as int32, for a contiguous `core` of three modes."""
    levels = np.zeros(core.shape, np.int32)
    seen = _priors(model.shift, model.floor).copy()
    _search(core, core.dtype.type(1 / step), *model[:3], seen, levels)
    return levels


@cache
def _priors(shift: int, floor: int) -> Array:
    """What each context is taken to have seen of each token, at the start."""
    return 32 * np.array([prior(shift, floor, True, context) for context in range(256)]) + 1e-4


@exact
def _search(
    core: Array, scale: float, weights: Array, shift: int, floor: int, seen: Array, levels: Array
) -> None:
    size = core.shape[2]
    past, expected = history(levels), np.empty(size, np.float32)
    classes, choices = np.empty(size, np.uint8), np.empty(size, np.uint8)
    costs, fresh = np.empty(seen.shape, np.float32), np.ones(len(seen), np.bool_)
    guesses = np.zeros(size + 2, np.float32)
    sizes, coded, due = np.empty(size, core.dtype), 0, 0
    for i in range(core.shape[0]):
        for j in range(core.shape[1]):
            if coded >= due:
                _reprice(seen, fresh, costs)
                due = coded + min(coded // 2 + 100, 50_000)
            begin(expected, past[2], i, j)
            source, row, large = core[i, j], levels[i, j], 0
            for k in range(size):
                sizes[k] = abs(source[k] * scale)
                large += sizes[k] > _NEGLIGIBLE
            if not large and j % 16:  # a sample of the empty rows teaches as much as all
                remember(row, past, i, j)
                continue
            first, second = expect(expected, past, weights, i, j)
            # The levels to the left are not chosen yet, so the coefficients stand in for them.
            for k in range(size):
                guesses[k + 2] = sizes[k] if sizes[k] > 1.1 else 0
            for k in range(size):
                mean = expected[k] + first * guesses[k + 1] + second * guesses[k]
                classes[k] = 2 * class_of(mean, shift, floor)
            if large:
                state = _viterbi(sizes, classes, costs, choices)
                _trace(source, sizes, classes, choices, state, row, seen, fresh)
                coded += size
            else:
                for k in range(size):
                    seen[classes[k], 0] += 16
            remember(row, past, i, j)


@exact
def _reprice(seen: Array, fresh: Array, costs: Array) -> None:
    for context in range(len(seen)):
        if not fresh[context]:
            continue
        total, fresh[context] = 0.0, False
        for token in range(seen.shape[1]):
            total += seen[context, token]
        for token in range(seen.shape[1]):
            bits = np.log2(total / seen[context, token]) + SPARE_BITS[token] + (token > 0)
            costs[context, token] = _PRICE * bits


@exact
def _candidates(size: float, odd: int) -> tuple[int, int]:
    """The indices around a coefficient in the even or the odd quantiser, by parity."""
    below = np.int64((size + odd) * 0.5)
    return below + (below & 1), below + 1 - (below & 1)


@exact
def _error(size: float, index: int, odd: int) -> float:
    return (size - max(2 * index - odd, 0)) ** 2


@exact
def _viterbi(sizes: Array, classes: Array, costs: Array, choices: Array) -> int:
    """Bit s of a choice tells which way into state s was cheaper. Returns the last state."""
    never = 1e30
    c0, c1, c2, c3 = 0.0, never, never, never
    for k in range(len(sizes)):
        size, context = sizes[k], np.int64(classes[k])
        if size < _NEGLIGIBLE and min(c1, min(c2, c3)) > c0 + 1.5:
            c1, c2, c3, choices[k] = never, never, never, _SKIPPED
            continue
        even, uneven = _candidates(size, 0)
        a0 = _error(size, even, 0) + costs[context, token_of(even)]
        a1 = _error(size, uneven, 0) + costs[context, token_of(uneven)]
        even, uneven = _candidates(size, 1)
        b0 = _error(size, even, 1) + costs[context + 1, token_of(even)]
        b1 = _error(size, uneven, 1) + costs[context + 1, token_of(uneven)]
        choices[k] = (
            (c1 + a1 < c0 + a0)
            | (c3 + b1 < c2 + b0) << 1
            | (c0 + a1 < c1 + a0) << 2
            | (c2 + b1 < c3 + b0) << 3
        )
        c0, c1, c2, c3 = (
            min(c0 + a0, c1 + a1),
            min(c2 + b0, c3 + b1),
            min(c1 + a0, c0 + a1),
            min(c3 + b0, c2 + b1),
        )
    best = min(min(c0, c1), min(c2, c3))
    return 0 if c0 == best else 1 if c1 == best else 2 if c2 == best else 3


@exact
def _trace(
    source: Array,
    sizes: Array,
    classes: Array,
    choices: Array,
    state: int,
    row: Array,
    seen: Array,
    fresh: Array,
) -> None:
    """Follow the choices backwards, writing the levels and counting their tokens."""
    for k in range(len(row) - 1, -1, -1):
        if choices[k] == _SKIPPED:
            if k % 4 == 0:
                seen[classes[k], 0] += 4
            continue
        parity = choices[k] >> state & 1
        odd = state & 1
        state = 2 * odd + (state >> 1 ^ parity)
        even, uneven = _candidates(sizes[k], odd)
        index, context = uneven if parity else even, np.uint64(classes[k] + odd)
        level = max(2 * index - odd, 0)
        row[k] = -level if source[k] < 0 else level
        seen[context, np.uint64(token_of(index))] += 1
        fresh[context] = True
