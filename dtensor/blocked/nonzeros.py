"""A sample of a tensor's nonzero entries that does not depend on its chunks."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from dtensor.blocked.blocks import plain
from dtensor.blocked.graph import Scheduler
from dtensor.blocked.questions import Question
from dtensor.blocked.tensor import BlockedTensor
from dtensor.kernels.products import Array, boxes, run_shape
from dtensor.kernels.sparse import Entries

_RUN = 2**20  # entries that are looked at together


def sample(tensor: BlockedTensor, share: float, seed: int) -> Entries:
    """About `share` of the observed nonzeros, in C order and the data's own units; one pass.

    Each index of each mode has a random ticket, and the sum of an entry's tickets decides.
    """
    rng = np.random.default_rng([seed, 2])
    tickets = [rng.integers(2**32, size=n, dtype=np.uint32) for n in tensor.shape]
    highest = min(math.ceil(share * 2**32), 2**32 - 1)
    drawn = tensor.mapped(
        _drawn,
        lambda box: ([t[rows] for t, rows in zip(tickets, box)], highest, [r.start for r in box]),
    )
    drawn.meter.charge(1)
    source, found = drawn.source, []
    scheduler = Scheduler(source)
    tiles = drawn.tiles(Question(), scheduler)
    batch = 4 * scheduler.threads * scheduler.workers
    for start in range(0, len(tiles), batch):
        found += scheduler.each(plain, tiles[start : start + batch], f"{tensor.name}_sample")
    whole = _joined(found, tensor.shape)
    order = np.lexsort(whole.coords[::-1])
    return whole._replace(coords=[index[order] for index in whole.coords], data=whole.data[order])


def _drawn(
    block: Array | Entries, tickets: list[Array], highest: int, corner: Sequence[int]
) -> Entries:
    """With their indices in the whole tensor."""
    found = []
    if isinstance(block, Entries):
        for run in block.runs(_RUN):
            sums = reduce(np.add, (t[index] for t, index in zip(tickets, run.coords)))
            kept = (sums <= highest) & (run.data != 0)
            coords = [index[kept].astype(np.int64) + at for index, at in zip(run.coords, corner)]
            found.append(Entries(coords, run.data[kept], (), False))
        return _joined(found, ())
    for box in boxes(block.shape, run_shape(block.shape, _RUN)):
        values = block[box]
        sums = reduce(np.add.outer, (t[rows] for t, rows in zip(tickets, box)))
        kept = (sums <= highest) & (values != 0) & (values == values)
        places = np.unravel_index(np.flatnonzero(kept), kept.shape)
        coords = [index + rows.start + at for index, rows, at in zip(places, box, corner)]
        found.append(Entries(coords, values[places], (), False))
    return _joined(found, ())


def _joined(found: Sequence[Entries], shape: tuple[int, ...]) -> Entries:
    coords = [np.concatenate(each) for each in zip(*(part.coords for part in found))]
    return Entries(coords, np.concatenate([part.data for part in found], dtype=float), shape, False)
