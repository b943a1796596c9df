"""What a worker runs: one tile's share of a question, and the sum of several shares."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import checksums
from dtensor.blocked.allocator import reuse_pages
from dtensor.blocked.blocks import as_block, plain, without_strays
from dtensor.kernels.dense import DenseBlock
from dtensor.kernels.products import Array, Box
from dtensor.kernels.reading import SAFE_ENERGY, GapFound, Reading, peak, stored_peak
from dtensor.kernels.sparse import SparseBlock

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
    checked: bool = False
    """Whether its share must have a checksum."""


class Share(NamedTuple):
    blocks: dict[Place, Array]
    energy: float
    peak: float
    """The largest magnitude among tiles whose squared norm is outside the safe range."""
    checksum: Array | None = None
    strays: Array | None = None
    """The places, one in each row, of the gaps that were read as zeros."""


def share_bytes(places: Iterable[Place], reading: Reading) -> int:
    entries = sum(math.prod(b - a for a, b in bounds) for _, bounds in places)
    return entries * reading.dtype.itemsize


def arrays_in(value: Any) -> Iterator[Array]:
    """The arrays among nested arguments."""
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from arrays_in(item)


def answer(values: Any, job: Job) -> Share:
    """Run the job's kernel on a tile, checking the values on the way."""
    reuse_pages()
    try:
        return _answer(values, job)
    except GapFound:
        if not job.reading.strays or not (
            found := without_strays(values, job.box, job.reading.strays)
        ):
            raise
    return _answer(found[0], job)._replace(strays=found[1])


def _answer(values: Any, job: Job) -> Share:
    with np.errstate(all="ignore"):
        block = as_block(values, job.reading, job.box)
        kernel = getattr(type(block), job.kernel) if isinstance(job.kernel, str) else job.kernel
        results = kernel(block, *job.arguments)
        energy = block.energy or 0.0
        if job.reading.measure:
            suspect = not SAFE_ENERGY[0] < energy < SAFE_ENERGY[1]
        else:  # a value that is not finite spoils every output, so one will do
            suspect = not math.isfinite(results[0].sum())
    top = 0.0
    if suspect and isinstance(block, SparseBlock):
        top = stored_peak(block.entries.data, block.coords, job.box)
    elif suspect and isinstance(block, DenseBlock):
        top = peak(block.values, job.box)
    places = job.places or [(number, ()) for number in range(len(results))]
    return Share(dict(zip(places, results)), energy, top)


def answer_checked(values: Any, steps: Sequence[Callable[[Any], Any]], job: Job) -> Share:
    """`answer`, with the checksum of the values as they were before `steps`."""
    with np.errstate(all="ignore"):
        checksum = checksums.of_tile(plain(values), job.box)
    for step in steps:
        values = step(values)
    share = answer(values, job) if job.places else Share({}, 0.0, 0.0)
    return share._replace(checksum=checksum)


def merge(shares: Sequence[Share]) -> Share:
    """Add shares block by block, in order and in float64."""
    blocks: dict[Place, Array] = {}
    with np.errstate(all="ignore"):
        for share in shares:
            for place, block in share.blocks.items():
                if place in blocks:
                    block = np.add(blocks[place], block, dtype=np.float64)
                blocks[place] = block
        sums = [share.checksum for share in shares if share.checksum is not None]
        checksum = reduce(checksums.add, sums) if sums else None
    energy, top = sum(s.energy for s in shares), max(s.peak for s in shares)
    return Share(blocks, energy, top, checksum, all_strays(s.strays for s in shares))


def all_strays(lists: Iterable[Array | None]) -> Array | None:
    found = [places for places in lists if places is not None]
    return np.concatenate(found) if found else None
