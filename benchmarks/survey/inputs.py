"""Tensors of a given size: CP components, and 5% noise."""

import math
from collections.abc import Sequence

import numpy as np

from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array, boxes, run_shape

ENTRIES = {"small": 1e5, "usual": 2.5e7, "large": 2.5e8}
CUBE = (None,) * 3


def generate(
    sides: Sequence[int | None], entries: float, rank: int, decay: float = 0, signed: bool = True
) -> Array:
    """`None` is a mode that grows with `entries`.

    If `decay` is not 0 there are 150 components, the r-th of weight r to minus that power.
    """
    fixed = math.prod(n for n in sides if n)
    shape = [n or round((entries / fixed) ** (1 / sides.count(None))) for n in sides]
    rng, count = np.random.default_rng(0), 150 if decay else rank
    weights = np.arange(1.0, count + 1) ** -decay
    factors = [rng.standard_normal((n, count)) for n in shape]
    form = Kruskal(weights / np.linalg.norm(weights), factors if signed else [*map(abs, factors)])
    x = np.empty(shape)
    for box in boxes(shape, run_shape(shape, 2**22)):
        x[box] = form.cut(box).dense() + 0.05 * rng.standard_normal(x[box].shape, np.float32)
    return x


def with_gaps(x: Array, share: float = 0.2) -> Array:
    x, rng = x.copy(), np.random.default_rng(1)
    for part in x:
        part[rng.random(part.shape, np.float32) < share] = np.nan
    return x
