"""Passes that run any function of the values: sums of entrywise terms, above all."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked.derived import Cut, unchanged
from dtensor.blocked.questions import Output, Question
from dtensor.blocked.tensor import BlockedTensor
from dtensor.kernels import cells
from dtensor.kernels.dense import Modes
from dtensor.kernels.products import Array, Box, energy, whole_box
from dtensor.kernels.reading import GapFound
from dtensor.kernels.sparse import Entries, SparseBlock


class Tile(NamedTuple):
    """What a survey's function is given."""

    block: Array | Entries
    values: Array
    """The dense or the stored values, in float64 and times `unit`, with zeros in the gaps."""
    seen: Array
    """Which of those are observed."""
    unit: float
    """A power of two that keeps the squares of `values` in range."""
    kernels: Any
    """The `GappyBlock` or `SparseBlock` of `values`."""

    @property
    def complete(self) -> bool:
        """Whether every entry counts in full."""
        whole = isinstance(self.block, Entries) or self.kernels.complete
        return whole and self.kernels.weights is None

    def weighted(self, terms: Any) -> Any:
        if (weights := self.kernels.weights) is None:
            return terms
        return weights * (np.square(terms.values) if isinstance(terms, cells.Squares) else terms)

    def squares(self) -> float:
        """The sum of the squares of `values`."""
        known = self.values is self.block and self.complete and hasattr(self.kernels, "squares")
        return self.kernels.squares if known else energy(self.values)

    def masked(self, terms: Array) -> Array:
        """`terms`, which this overwrites, with zeros in the gaps."""
        return terms if self.complete else np.multiply(terms, self.seen, out=terms)


Function = Callable[..., Sequence[Array]]


class Part(NamedTuple):
    """The sums over all tiles of `function(tile, *cut(box))`."""

    function: Function
    outputs: Sequence[Output]
    cut: Cut | None = None


class Placed(Output):
    """An output whose rows along one mode are not the tensor's own, but follow from them."""

    mode: int
    rows: Callable[[slice], slice]

    @classmethod
    def along(cls, shape: Sequence[int], mode: int, rows: Callable[[slice], slice]) -> "Placed":
        output = cls(tuple(shape), tuple(range(len(shape))))
        output.mode, output.rows = mode, rows
        return output


def together(tensor: BlockedTensor, parts: Sequence[Part]) -> tuple[list[list[Array]], float]:
    """The sums of each part, and the tiles' unit.

    This is one pass, whether or not the tensor turns out to have gaps.
    """
    reader = tensor.mapped(unchanged)
    if not reader.is_sparse:
        reader.accept_gaps()
    question = _Survey(tensor.shape, parts)

    def refuse(gap: GapFound) -> None:
        if reader.has_gaps:  # a part has given up
            raise gap

    sums = iter(reader.attempt(lambda: reader.ask(question), refuse))
    return [[next(sums) for _ in part.outputs] for part in parts], reader.scale


def survey(
    tensor: BlockedTensor, function: Function, outputs: Sequence[Output], cut: Cut | None = None
) -> tuple[list[Array], float]:
    """`together`, for one part."""
    (sums,), unit = together(tensor, [Part(function, outputs, cut)])
    return sums, unit


def totals(
    tensor: BlockedTensor, terms: Function, keeps: Sequence[Sequence[Modes]], cut: Cut | None = None
) -> tuple[list[Array], float]:
    """Each array of `terms(tile, *cut(box))`, summed down to each of its `keeps`; and the unit.

    The sums are weighted, if the tensor is, and broadcast against it.
    """
    return survey(tensor, *summed(tensor, terms, keeps, cut))


def summed(
    tensor: BlockedTensor, terms: Function, keeps: Sequence[Sequence[Modes]], cut: Cut | None = None
) -> Part:
    """`totals`, as a part of a pass."""
    outputs = [Output.keeping(tensor.shape, kept) for each in keeps for kept in each]
    return Part(partial(_sum_terms, terms, keeps), outputs, cut)


def _sum_terms(
    terms: Function, keeps: Sequence[Sequence[Modes]], tile: Tile, *arguments: Any
) -> list[Array]:
    pairs, weights = zip(terms(tile, *arguments), keeps), tile.kernels.weights
    if weights is None or isinstance(tile.block, Entries):
        weighted = ((tile.weighted(a), each) for a, each in pairs)
        return [cells.total(a, tile.block, kept) for a, each in weighted for kept in each]
    # Sums along modes where the weights do not vary come first, and leave little to multiply.
    varying, sums = {mode for mode, n in enumerate(weights.shape) if n > 1}, []
    for array, each in (pair for pair in pairs if pair[1]):
        part = weights * cells.total(array, tile.block, sorted(varying.union(*each)))
        sums += [cells.total(part, part, kept) for kept in each]
    return sums


def totals_of(block: Any, *calls: tuple[Function, tuple[Any, ...]]) -> list[Array]:
    unit = block.reading.scale
    if isinstance(block, SparseBlock):
        tile = Tile(block.entries, block.filled, np.ones(len(block.data), bool), unit, block)
    else:
        values = block.filled if unit == 1 else np.multiply(block.filled, unit, dtype=np.float64)
        tile = Tile(block.filled, np.asarray(values, np.float64), block.observed, unit, block)
    results = [each for function, arguments in calls for each in function(tile, *arguments)]
    block.energy = tile.squares()
    return results


class _Survey(Question):
    def __init__(self, shape: Sequence[int], parts: Sequence[Part]) -> None:
        self.kernel, self._parts = totals_of, parts
        self._outputs = outputs = [output for part in parts for output in part.outputs]
        self._everything = whole_box(shape)
        kept = {mode for output in outputs for mode in output.modes}
        self.summed = tuple(mode for mode in range(len(shape)) if mode not in kept)
        # Tiles are planned as for a contraction with one column.
        self.factors = [None if m in kept else np.empty((0, 1)) for m in range(len(shape))]

    def arguments(self, box: Box | None) -> tuple[Any, ...]:
        box = box or self._everything
        return tuple((function, cut(box) if cut else ()) for function, _, cut in self._parts)

    def place(self, output: Output, box: Box) -> Box:
        if isinstance(output, Placed):
            box = (*box[: output.mode], output.rows(box[output.mode]), *box[output.mode + 1 :])
        return super().place(output, box)

    def outputs(self, shape: Sequence[int]) -> list[Output]:
        return list(self._outputs)
