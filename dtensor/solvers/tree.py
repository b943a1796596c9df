"""The dimension tree: a whole sweep's contractions from two passes, at any order."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations, pairwise
from typing import Any

from dtensor.blocked import BlockedTensor
from dtensor.blocked.questions import Mttkrp, Question, RowEquations
from dtensor.kernels.dense import Modes
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array, contract_columns, only, project, without
from dtensor.solvers.outline import Outline, blank, blanks, held, projection


def projections(
    tensor: BlockedTensor, factors: list[Any], modes: Sequence[int]
) -> Iterator[tuple[int, Array]]:
    """For each mode in turn, the tensor contracted with all other factors.

    The caller replaces `factors[mode]` before it takes the next, which then uses the new value.
    """
    widths = [n if f is None else f.shape[1] for n, f in zip(tensor.shape, factors)]
    for group in _projection_groups(tensor, widths, modes):
        partial = tensor.project(without(factors, *group))
        for mode in group:
            rest = without(only(factors, group), mode)
            yield (
                mode,
                project(partial, [f if f is None else f.astype(partial.dtype) for f in rest]),
            )


def mttkrps(
    tensor: BlockedTensor, factors: list[Array], modes: Sequence[int]
) -> Iterator[tuple[int, Array]]:
    """Like `projections`, but with the Khatri-Rao product of the other factors."""
    for group in _mttkrp_groups(tensor, factors[0].shape[1], modes):
        (partial,) = tensor.mttkrp(factors, [group])
        for mode in group:
            rest = [None if m == mode else factors[m].astype(partial.dtype) for m in group]
            yield mode, contract_columns(partial, rest)


def projection_outline(tensor: BlockedTensor, ranks: Sequence[int | None], sweeps: int) -> Outline:
    """Of a Tucker method whose sweeps take `projections`."""
    sizes, factors = [r or n for r, n in zip(ranks, tensor.shape)], blanks(tensor.shape, ranks)
    groups = _projection_groups(tensor, sizes, [m for m, r in enumerate(ranks) if r])
    asked = [projection(without(factors, *group)) for group in groups]
    return Outline(asked, held(tensor.shape, ranks, 14, 10), len(asked), len(asked), sweeps)


def mttkrp_outline(tensor: BlockedTensor, rank: int, sweeps: int) -> Outline:
    """Of a CP method whose sweeps take `mttkrps`, or with gaps the equations of every row."""
    ranks, modes = [rank] * tensor.ndim, range(tensor.ndim)
    factors = blanks(tensor.shape, ranks)
    asked: list[Question]
    if tensor.has_gaps:
        asked = [RowEquations(Kruskal(blank(rank), factors), mode) for mode in modes]
    else:
        asked = [Mttkrp(factors, [group]) for group in _mttkrp_groups(tensor, rank, modes)]
    copies = 9 + 4 * rank * tensor.has_gaps
    return Outline(asked, held(tensor.shape, ranks, copies, 0), len(asked), len(asked), sweeps)


def _projection_groups(
    tensor: BlockedTensor, widths: Sequence[int], modes: Sequence[int]
) -> list[Modes]:
    def entries(group: Modes) -> int:
        return math.prod(n if m in group else widths[m] for m, n in enumerate(tensor.shape))

    return _groups(tensor, tuple(modes), entries)


def _mttkrp_groups(tensor: BlockedTensor, rank: int, modes: Sequence[int]) -> list[Modes]:
    def entries(group: Modes) -> int:
        return rank * math.prod(tensor.shape[m] for m in group)

    return _groups(tensor, tuple(modes), entries)


def _groups(tensor: BlockedTensor, modes: Modes, entries: Callable[[Modes], int]) -> list[Modes]:
    """The fewest runs of `modes`, one pass each, whose intermediates fit in memory."""
    # A sparse tensor's partial contractions are dense, and dearer than another pass.
    for splits in _splits(modes)[-1 if tensor.is_sparse else 0 :]:
        groups = min(splits, key=lambda groups: sum(map(entries, groups)))
        largest = 8 * max(map(entries, groups))
        if largest <= tensor.budget.room:
            return groups
    tensor.budget.require(largest, "the contraction of all modes but one")
    return groups


@cache
def _splits(modes: Modes) -> list[list[list[Modes]]]:
    """Ways to cut `modes` into two runs, into three, and into single modes."""
    counts = sorted({min(count, len(modes)) for count in (2, 3, len(modes))})
    return [
        [
            [modes[a:b] for a, b in pairwise((0, *cuts, len(modes)))]
            for cuts in combinations(range(1, len(modes)), count - 1)
        ]
        for count in counts
    ]
