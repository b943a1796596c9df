"""What a worker runs: one tile's share of a question, and the sum of several shares."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import checksums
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
    spared: int = 0
    """The entries that came from a shelf, and not from the source."""
    held: tuple[tuple[str, int], ...] = ()
    """The tiles that are on a shelf: its worker, and their number in the pass."""


def arrays_in(value: Any) -> Iterator[Array]:
    """The arrays among nested arguments."""
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from arrays_in(item)


def answer(values: Any, job: Job) -> Share:
    """Run the job's kernel on a tile, checking the values on the way."""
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


def answer_after(values: Any, functions: Sequence[Callable[[Any], Any]], job: Job) -> Share:
    """`answer`, for what `functions` make of the values. A checksum is of those that were read."""
    with np.errstate(all="ignore"):
        checksum = checksums.of_tile(plain(values), job.box) if job.checked else None
    for function in functions:
        values = function(values)
    share = answer(values, job) if job.places else Share({}, 0.0, 0.0)
    return share._replace(checksum=checksum)


def merge(shares: Iterable[Share]) -> Share:
    """Add shares block by block, in order. It holds only one of them at a time."""
    blocks: dict[Place, Array] = {}
    own: set[Place] = set()
    rest = []
    for share in shares:
        _add(blocks, own, share.blocks)
        rest.append(share._replace(blocks={}))
        del share
    sums = [share.checksum for share in rest if share.checksum is not None]
    with np.errstate(all="ignore"):
        checksum = reduce(checksums.add, sums) if sums else None
    return Share(
        blocks,
        sum(share.energy for share in rest),
        max(share.peak for share in rest),
        checksum,
        all_strays(share.strays for share in rest),
        sum(share.spared for share in rest),
        tuple(tile for share in rest for tile in share.held),
    )


def sum_type(block: Array) -> Any:
    """A large block keeps its type: its roundings average out, and converting it is slow."""
    return block.dtype if block.size >= 2**16 else np.float64


def _add(blocks: dict[Place, Array], own: set[Place], more: dict[Place, Array]) -> None:
    """Only the blocks in `own` were made here, and so may be changed."""
    with np.errstate(all="ignore"):
        for place, block in more.items():
            if place in own:
                blocks[place] += block
            elif place in blocks:
                blocks[place] = np.add(blocks[place], block, dtype=sum_type(block))
                own.add(place)
            else:
                blocks[place] = block


def all_strays(lists: Iterable[Array | None]) -> Array | None:
    found = [places for places in lists if places is not None]
    return np.concatenate(found) if found else None
