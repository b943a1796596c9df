"""What quantising a core would cost in bits and in error, from its coefficients' sizes alone."""

import numpy as np

from dtensor.kernels.compiled import jit
from dtensor.kernels.products import Array

_SHIFT = 20  # a bin is an eighth of an octave of a float32
_MIDDLES = ((np.arange(255 << 3, dtype=np.int32) << _SHIFT) + (1 << _SHIFT - 1)).view(np.float32)


def bits(squares: Array) -> Array:
    """Bits, plus the error's worth in bits, of coefficients whose squares are in squared steps."""
    u = 3.4 * squares
    return 0.5 * np.log2(1 + u) + 1.8 * np.square(u / (u + 3))


def _errors(squares: Array) -> Array:
    """The squared error in squared steps: all of a coefficient that is dropped, or else a third."""
    return 1 / 3 + (squares - 1 / 3) / (1 + (np.minimum(squares, 1e30) / 1.6) ** 4)


class Spectrum:
    """A histogram of a core's magnitudes."""

    def __init__(self, core: Array) -> None:
        tallies = np.zeros((4, 2048), np.int64)  # neighbours often share a bin, and would wait
        _tally(core.reshape(-1), tallies)
        counts = tallies.sum(axis=0)[: len(_MIDDLES)]
        self.counts, self.sizes = counts[counts > 0], _MIDDLES[counts > 0].astype(float)

    def cost(self, step: float) -> float:
        return float(self.counts @ bits(np.square(self.sizes / step)))

    def error(self, step: float) -> float:
        return float(self.counts @ _errors(np.square(self.sizes / step))) * step * step

    def step_for(self, error: float) -> float:
        """The step that leaves this sum of squared errors, or that drops everything."""
        low = np.sqrt(error / self.counts.sum())
        high = max(4 * self.sizes[-1], low)
        for _ in range(18):
            middle = np.sqrt(low * high)
            low, high = (middle, high) if self.error(middle) < error else (low, middle)
        return float(low)


@jit
def _tally(x: Array, counts: Array) -> None:
    for at in range(len(x)):
        counts[at & 3, np.uint64(np.float32(x[at]).view(np.int32) >> _SHIFT & 2047)] += 1
