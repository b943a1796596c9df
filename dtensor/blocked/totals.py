"""Sums of any entrywise terms over chosen modes, all from one pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked.derived import Cut
from dtensor.blocked.passes import Rescaled
from dtensor.blocked.questions import Output, Question
from dtensor.blocked.tensor import BlockedTensor
from dtensor.kernels import cells
from dtensor.kernels.dense import Modes
from dtensor.kernels.products import Array, Box, energy
from dtensor.kernels.sparse import Entries, SparseBlock


class Tile(NamedTuple):
    """What a function of the terms is given."""

    block: Array | Entries
    values: Array
    """The dense or the stored values, in float64 and times `unit`, with zeros in the gaps."""
    seen: Array
    """Which of those are observed."""
    unit: float
    """A power of two that keeps the squares of `values` in range."""


Terms = Callable[..., Sequence[Array]]


def totals(
    tensor: BlockedTensor, terms: Terms, keeps: Sequence[Sequence[Modes]], cut: Cut | None = None
) -> tuple[list[Array], float]:
    """Each array of `terms(tile, *cut(box))`, summed down to each of its `keeps`; and the unit.

    The sums broadcast against the tensor. Gaps need not be known beforehand.
    """
    reader = tensor.mapped(_unchanged)
    if not reader.is_sparse:
        reader.accept_gaps()
    question = _Totals(tensor.shape, terms, keeps, cut)
    try:
        return reader.ask(question), reader.scale
    except Rescaled:
        return reader.ask(question), reader.scale


def _unchanged(block: Array | Entries) -> Array | Entries:
    return block


def _sum_terms(
    block: Any, terms: Terms, keeps: Sequence[Sequence[Modes]], arguments: tuple[Any, ...]
) -> list[Array]:
    unit = block.reading.scale
    if isinstance(block, SparseBlock):
        tile = Tile(block.entries, block.data, np.ones(len(block.data), bool), unit)
    else:
        values = np.multiply(block.values, unit, dtype=np.float64)
        tile = Tile(block.values, values, block._observed, unit)
    block.energy = energy(tile.values)
    arrays = terms(tile, *arguments)
    return [cells.total(a, tile.block, kept) for a, each in zip(arrays, keeps) for kept in each]


class _Totals(Question):
    def __init__(
        self, shape: Sequence[int], terms: Terms, keeps: Sequence[Sequence[Modes]], cut: Cut | None
    ) -> None:
        super().__init__()
        self.kernel, self.terms, self.keeps, self.cut = _sum_terms, terms, keeps, cut
        self.everything = tuple(slice(0, n) for n in shape)
        kept = {mode for each in keeps for modes in each for mode in modes}
        self.summed = tuple(mode for mode in range(len(shape)) if mode not in kept)
        # Tiles are planned as for a contraction with one column.
        self.factors = [None if m in kept else np.empty((0, 1)) for m in range(len(shape))]

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        return self.terms, self.keeps, self.cut(box or self.everything) if self.cut else ()

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        modes = range(len(shape))
        return [
            Output(cells.kept_shape(shape, kept), tuple(m if m in kept else None for m in modes))
            for each in self.keeps
            for kept in each
        ]
