"""Coding where the gaps are, exactly."""

import numpy as np

from dtensor.compression import queues
from dtensor.compression.contexts import as_three_modes
from dtensor.compression.jit import exact
from dtensor.compression.wire import Damaged, Reader, Writer
from dtensor.kernels.products import Array


def collapsed(mask: Array) -> Array:
    """With size 1 along each mode that it does not vary along, as land does not in time."""
    for mode in range(mask.ndim):
        first = mask.take([0], mode)
        if np.array_equal(first, mask.take([-1], mode)) and (mask == first).all():
            mask = first
    return mask


def write(out: Writer, mask: Array) -> None:
    mask = collapsed(mask)
    out.integers(*(size > 1 for size in mask.shape))
    bits = as_three_modes(np.ascontiguousarray(mask.squeeze()).view(np.uint8))
    values, contexts = np.empty(mask.size, np.int32), np.empty(mask.size, np.uint8)
    _walk(bits, values, contexts, np.zeros(0, np.int64))
    queues.write(out, values, contexts, _prior, False)


def read(source: Reader, shape: tuple[int, ...]) -> Array:
    """A mask that broadcasts to `shape`."""
    mask = np.zeros([size if source.integer(1) else 1 for size in shape], np.uint8)
    values, starts = queues.read(source, mask.size, _prior, False)
    if not _walk(as_three_modes(mask.squeeze()), values, np.zeros(0, np.uint8), starts):
        raise Damaged("a mask's queue runs out")
    return mask.view(bool)


def _prior(context: int) -> Array:
    return np.array([0.05, 0.05] + [0] * (queues.TOKENS - 2))


@exact
def _walk(bits: Array, values: Array, contexts: Array, starts: Array) -> bool:
    """As `contexts._walk`. A context is the pattern of eight neighbours."""
    planes, rows, size = bits.shape
    cursor, decoding, at = starts.copy(), len(starts) > 0, 0
    blank, patterns = np.zeros(size, np.uint8), np.empty(size, np.uint8)
    for i in range(planes):
        for j in range(rows):
            row, up = bits[i, j], bits[i, j - 1] if j else blank
            old, old_down = (bits[i - 1, j], bits[i - 1, min(j + 1, rows - 1)]) if i else (up, up)
            for k in range(size):
                after = np.uint64(min(k + 1, size - 1))
                pattern = up[k] | up[after] << 1 | up[np.uint64(max(k - 1, 0))] << 2
                if i:
                    pattern |= old[k] << 3 | old[after] << 4 | old_down[k] << 5
                    pattern |= old[np.uint64(max(k - 1, 0))] << 6
                else:
                    pattern |= up[k] * 120
                patterns[k] = pattern
            left = 0
            for k in range(size):
                context = np.uint64(patterns[k] | left << 7)
                # The likelier bit is coded as 0, since only zeros form cheap runs.
                likely = (left + (context & 1) + (context >> 3 & 1)) >= 2
                if decoding:
                    place = cursor[context]
                    if place >= starts[context + np.uint64(1)]:
                        return False
                    cursor[context] = place + 1
                    row[k] = (values[place] != 0) != likely
                else:
                    values[at], contexts[at] = row[k] != likely, context
                    at += 1
                left = np.int64(row[k])
    return True
