"""What a worker runs: one tile's share of a question, and the sum of several shares."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dtensor.kernels.dense import DenseBlock
from dtensor.kernels.products import Array, Box
from dtensor.kernels.reading import SAFE_ENERGY, Reading, peak, unmasked

Kernel = str | Callable[..., list[Array]]
"""The name of a block's method, or a function of a block. It returns one array per output."""
Place = tuple[int, tuple[tuple[int, int], ...]]
"""An output's number, and the bounds of a block of it."""


class Job(NamedTuple):
    box: Box
    kernel: Kernel
    arguments: tuple[Any, ...]
    places: Sequence[Place]
    reading: Reading


class Share(NamedTuple):
    blocks: dict[Place, Array]
    energy: float
    peak: float
    """The largest magnitude among tiles whose squared norm is outside the safe range."""


def answer(values: Array, job: Job) -> Share:
    """Run the job's kernel on a tile, checking the values on the way."""
    block = DenseBlock(unmasked(values, job.box), job.reading)
    with np.errstate(all="ignore"):
        kernel = getattr(type(block), job.kernel) if isinstance(job.kernel, str) else job.kernel
        results = kernel(block, *job.arguments)
        energy = block.energy or 0.0
        if job.reading.measure:
            suspect = not SAFE_ENERGY[0] < energy < SAFE_ENERGY[1]
        else:  # a value that is not finite spoils every column, so one would do
            suspect = not math.isfinite(results[0].sum())
    top = peak(block.values, job.box) if suspect else 0.0
    places = job.places or [(number, ()) for number in range(len(results))]
    return Share(dict(zip(places, results)), energy, top)


def merge(shares: Sequence[Share]) -> Share:
    """Add shares block by block, in order and in float64."""
    blocks: dict[Place, Array] = {}
    with np.errstate(all="ignore"):
        for share in shares:
            for place, block in share.blocks.items():
                if place in blocks:
                    block = np.add(blocks[place], block, dtype=np.float64)
                blocks[place] = block
    return Share(blocks, sum(s.energy for s in shares), max(s.peak for s in shares))
