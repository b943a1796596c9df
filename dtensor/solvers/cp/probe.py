"""A fixed sample of entries, read once, that estimates the error of any CP model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from dtensor.blocked import BlockedTensor, sketching
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array, energy
from dtensor.kernels.sketches import terms

_ENTRIES = 2**15  # tell apart errors that differ by about 0.1%
_CHUNKS = 64
_PIECE = 2**16


class Probe(NamedTuple):
    positions: Sequence[Array]
    values: Array
    """Times `roots`."""
    roots: Array | None = None
    """Of the entries' weights, if they have any."""

    @classmethod
    def carried(cls, carry: Mapping[str, Any]) -> Self:
        return cls(carry["positions"], carry["values"], carry.get("roots"))

    def cut(self, part: slice) -> Self:
        roots = None if self.roots is None else self.roots[part]
        return type(self)([i[part] for i in self.positions], self.values[part], roots)

    def design(self, factors: Sequence[Array]) -> Array:
        """The matrix that a model's weights multiply to give its own `values`."""
        rows = terms(factors, self.positions)
        return rows if self.roots is None else rows * self.roots[:, None]

    def error(self, model: Kruskal) -> float:
        """The relative error on these entries."""
        distance, step = 0.0, max(_PIECE // len(model.weights), 1)
        for start in range(0, len(self.values), step):
            part = self.cut(slice(start, start + step))
            distance += energy(part.design(model.factors) @ model.weights - part.values)
        # Zeros alone say nothing, so no model may seem better than another on them.
        return math.sqrt(distance / norm) if (norm := energy(self.values)) else 1.0


def read_probe(tensor: BlockedTensor, share: float, most: float, rng: np.random.Generator) -> Probe:
    """Entries drawn uniformly, from `share` of the chunks if those are many, in `most` passes."""
    count = round(_ENTRIES * min(tensor.size / tensor.count, 8))
    count = min(count, tensor.budget.room // (8 * (tensor.ndim + 1)))
    most /= 1 + tensor.has_gaps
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
    values = sketching.entries(tensor, index, sparing)
    if not tensor.has_gaps:
        return Probe(index, values)
    weights = sketching.entries(tensor.observed(), index, sparing)
    roots = np.sqrt(weights[seen := weights > 0])
    return Probe([i[seen] for i in index], values[seen] / roots, roots)
