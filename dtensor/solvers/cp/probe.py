"""A fixed sample of entries, read once, that estimates the error of any CP model."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor, sketching
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array, energy

_ENTRIES = 2**15  # tell apart errors that differ by about 0.1%
_CHUNKS = 64
_PIECE = 2**16


def terms(factors: Sequence[Array], positions: Sequence[Array]) -> Array:
    """The rows of the factors' Khatri-Rao product at `positions`."""
    return reduce(np.multiply, [f.take(i, axis=0) for f, i in zip(factors, positions)])


class Probe(NamedTuple):
    positions: Sequence[Array]
    values: Array

    def error(self, model: Kruskal) -> float:
        """The relative error on these entries."""
        distance, step = 0.0, max(_PIECE // len(model.weights), 1)
        for start in range(0, len(self.values), step):
            part = slice(start, start + step)
            fitted = terms(model.factors, [i[part] for i in self.positions]) @ model.weights
            distance += energy(fitted - self.values[part])
        # Zeros alone say nothing, so no model may seem better than another on them.
        return math.sqrt(distance / norm) if (norm := energy(self.values)) else 1.0


def read_probe(tensor: BlockedTensor, share: float, most: float, rng: np.random.Generator) -> Probe:
    """Entries drawn uniformly, from `share` of the chunks if those are many, in `most` passes."""
    count = min(_ENTRIES, tensor.budget.room // (8 * (tensor.ndim + 1)))
    edges = sketching.chunk_edges(tensor.source)
    available = math.prod(len(e) - 1 for e in edges)
    share = min(max(share, _CHUNKS / available), most)
    if tensor.source.local:
        count = min(count, max(int(share * tensor.size), 1))
    sparing = share < 1 and not tensor.source.local
    if sparing:
        chunks = min(max(int(share * available), 1), count)
    else:
        chunks, edges = 1, [e[[0, -1]] for e in edges]
    if count >= tensor.size and not sparing:
        index = list(np.indices(tensor.shape).reshape(tensor.ndim, -1))
    else:
        index = list(sketching.draw(edges, list(map(np.ones, tensor.shape)), chunks, count, rng)[0])
    return Probe(index, sketching.entries(tensor, index, sparing))
