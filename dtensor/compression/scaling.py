"""Between a chunk's values and numbers in [-1, 1], so that units and dtype matter nowhere else."""

import math
from typing import NamedTuple

import numpy as np

from dtensor.compression import filling
from dtensor.compression.jit import exact
from dtensor.kernels.products import Array


class Span(NamedTuple):
    """A chunk's least and largest value. No decoded value lies outside."""

    low: float
    high: float

    @property
    def centre(self) -> float:
        return self.low / 2 + self.high / 2

    @property
    def radius(self) -> float:
        return self.high / 2 - self.low / 2

    def restore(
        self, smooth: Array, dtype: np.dtype, levels: Array | None = None, step: float = 0.0
    ) -> Array:
        """The values for `smooth`, clipped to [-1, 1], plus `levels` times `step`."""
        out = np.empty(smooth.shape, _compiled(dtype))
        flat = np.zeros(0, np.int32) if levels is None else levels.ravel()
        mapping = *self, self.centre, self.radius, dtype.kind != "f"
        _restore(smooth.ravel(), flat, step, *mapping, out.reshape(-1))
        return out.astype(dtype, copy=False)

    def allowance(self, bound: float, dtype: np.dtype) -> float:
        """How far, in radii, a number may be off, for its value to be within `bound`."""
        largest = max(-self.low, self.high)
        if dtype.kind == "f":
            info = np.finfo(dtype)
            bound -= 0.51 * max(float(info.eps) * largest, float(info.smallest_subnormal))
        else:  # rounding forgives
            bound = math.floor(bound) + 0.5
        return min((bound - 1e-15 * largest) / self.radius, 4.0)


class Errors(NamedTuple):
    """In the data's units, over the entries that are not gaps."""

    rmse: float
    worst: float


class Chunk:
    """Contiguous values, with gaps where `gaps` is true."""

    def __init__(self, values: Array, gaps: Array | None) -> None:
        self.shape, self.dtype, self.gaps = values.shape, values.dtype, gaps
        self.values = values.astype(_compiled(values.dtype), copy=False)
        self.skipped = np.zeros(0, bool) if gaps is None else gaps.ravel()
        self.count = values.size - int(np.count_nonzero(self.skipped))
        self.observed = self.values if gaps is None else self.values[~gaps]
        ends = (self.observed.min(), self.observed.max()) if self.count else (0, 0)
        self.span = Span(*map(float, ends))

    def scaled(self, precision: type) -> Array:
        """Mapped to [-1, 1], with the gaps filled."""
        x: Array = np.empty(self.shape, precision)
        _normalise(self.values.ravel(), self.span.centre, self.span.radius, x.reshape(-1))
        if self.gaps is not None:
            filling.fill(x, self.gaps)
        return x

    def errors(self, decoded: Array) -> Errors:
        decoded = decoded.astype(self.values.dtype, copy=False).ravel()
        total, worst = _errors(self.values.ravel(), decoded, self.skipped, self.span.radius)
        return Errors(self.span.radius * math.sqrt(total / self.count), worst)


def _compiled(dtype: np.dtype) -> np.dtype:
    """Numba has no float16."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


@exact
def _normalise(values: Array, centre: float, radius: float, out: Array) -> None:
    scale = 1 / radius
    for at in range(len(out)):
        out[at] = (values[at] - centre) * scale


@exact
def _restore(
    smooth: Array,
    levels: Array,
    step: float,
    low: float,
    high: float,
    centre: float,
    radius: float,
    whole: bool,
    out: Array,
) -> None:
    for at in range(len(out)):
        value = min(max(np.float64(smooth[at]), -1.0), 1.0)
        if len(levels):
            value += step * levels[at]
        value = min(max(centre + radius * value, low), high)
        out[at] = np.rint(value) if whole else value


@exact
def _errors(values: Array, decoded: Array, skipped: Array, radius: float) -> tuple[float, float]:
    total, worst, scale = 0.0, 0.0, 1 / radius
    for at in range(len(values)):
        error = abs(np.float64(values[at]) - np.float64(decoded[at]))
        error = 0.0 if len(skipped) and skipped[at] else error
        total += (error * scale) ** 2
        worst = error if error > worst else worst
    return total, worst
