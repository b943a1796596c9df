"""What error each variable may have, and how an average error is shared among its chunks."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dtensor import options
from dtensor.kernels.products import Array

Limit = float | Mapping[Hashable, float] | None
OCTAVES = np.arange(-24, 13)
"""The steps, as powers of 2 times its radius, at which a chunk's error is forecast."""


class Bound(NamedTuple):
    kind: str
    size: float

    def __str__(self) -> str:
        return f"{self.kind} {self.size:g}" if self.size else "exact"


EXACT = Bound("max_abs_error", 0.0)


class Survey(NamedTuple):
    """Of one chunk, apart from its gaps."""

    entries: int
    rms: float
    radius: float
    forecast: Array
    """The RMSE in radii, at each of the `OCTAVES`."""


def assign(
    limits: Mapping[str, Limit], numeric: Collection[Hashable], fields: Collection[Hashable]
) -> dict[Hashable, Bound]:
    """A number is for all `fields` that no mapping names. Those left out are kept exactly."""
    named: dict[Hashable, Bound] = {}
    defaults = []
    for kind, limit in limits.items():
        for name, size in limit.items() if isinstance(limit, Mapping) else ():
            if name not in numeric:
                known = ", ".join(map(repr, numeric)) or "none"
                raise ValueError(f"{kind} names {name!r}, but the numeric variables are: {known}.")
            if name in named:
                raise ValueError(f"{name!r} has two bounds, {named[name].kind} and {kind}.")
            named[name] = _bound(kind, size)
        if limit is not None and not isinstance(limit, Mapping):
            defaults.append(_bound(kind, limit))
    if len(defaults) > 1 or not (defaults or named):
        raise ValueError(
            "Give one bound: max_error (relative), rmse or max_abs_error (in the data's units). "
            "Several kinds need mappings from variable names."
        )
    return dict.fromkeys(fields, defaults[0] if defaults else EXACT) | named


def _bound(kind: str, size: float) -> Bound:
    size = options.number(size, kind)
    if kind == "max_error" and size >= 1:
        raise ValueError(
            f"max_error is relative, and must be below 1, not {size}. For 1%, give 0.01."
        )
    return Bound(kind, size)


def pooled(sizes: Sequence[float] | Array, counts: Sequence[int] | Array) -> float:
    """The root mean square of the whole, from those of its parts, in any units."""
    largest = float(np.max(sizes))
    if not largest:
        return 0.0
    return largest * math.sqrt(np.square(np.divide(sizes, largest)) @ counts / np.sum(counts))


def share_out(bound: Bound, surveys: Sequence[Survey]) -> Array:
    """Each chunk's RMSE: what one step for all would give it, which costs the fewest bits."""
    counts, rms, radii, forecasts = map(np.array, zip(*surveys))
    goal = bound.size * (pooled(rms, counts) if bound.kind == "max_error" else 1) * (1 - 1e-9)
    if len(surveys) == 1 or not goal or not radii.any():
        return np.full(len(surveys), goal)
    logs, rows = np.log2(np.maximum(forecasts, 1e-30)), np.arange(len(surveys))
    octaves = np.log2(np.maximum(radii, 1e-300))

    def errors(octave: float) -> Array:
        at = np.minimum(octave - octaves - OCTAVES[0], len(OCTAVES) - 1)
        below = np.clip(at.astype(int), 0, len(OCTAVES) - 2)
        slope = np.where(at < 0, 1, logs[rows, below + 1] - logs[rows, below])
        return radii * np.exp2(logs[rows, below] + slope * (at - below))

    low, high = math.log2(goal), math.log2(goal) + 40
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if pooled(errors(middle), counts) < goal else (low, middle)
    shares = errors(low)
    total = pooled(shares, counts)
    return shares / total * goal if total else np.full(len(surveys), goal)
