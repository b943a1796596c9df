"""Which modes each pass of the default Tucker contracts: whichever cost the least per sweep."""

import math
from typing import NamedTuple

from dtensor.blocked import BlockedTensor
from dtensor.kernels.dense import Modes
from dtensor.solvers import costs
from dtensor.solvers.tucker.truncation import Ranks, compressed, core_shape

_LONG = 4  # times a mode's size; in larger slices, the random rows that it starts from find little
_PRODUCTS = 8  # with a view, to merge it and until its modes have converged
_SIMULTANEOUS = 3  # passes that update all modes at once gain what one sweep does


class Schedule(NamedTuple):
    """With neither field set, each pass gathers every mode's own view."""

    along: int | None = None
    """A long mode, which each pass updates and contracts."""
    sets: tuple[Modes, Modes] | None = None
    """The modes that passes contract in turn."""

    def __str__(self) -> str:
        if self.along is not None:
            return f"updates mode {self.along} and contracts it"
        if self.sets is not None:
            return "contracts modes {} or {}, in turn".format(*map(list, self.sets))
        return "updates all modes at once"


def view_bytes(tensor: BlockedTensor, widths: Ranks, contracted: Modes) -> int:
    kept = [w if m in contracted else None for m, w in enumerate(widths)]
    return math.prod(core_shape(kept, tensor.shape)) * tensor.precision.itemsize


def sweep_costs(tensor: BlockedTensor, widths: Ranks) -> dict[Schedule, float]:
    """Of the schedules that fit in memory."""
    modes = compressed(widths)
    widest = max(widths[m] or 0 for m in modes)

    def work(*contracted: int) -> float:
        return _work(view_bytes(tensor, widths, contracted) / tensor.precision.itemsize, widest)

    own = sum(work(*(set(modes) - {mode})) for mode in modes)
    options = {Schedule(): _SIMULTANEOUS * (costs.reading(tensor, 2 * widest) + own)}
    if sets := _alternation(tensor, widths):
        updated = 2 - sum(map(len, sets)) / len(modes)  # in sweeps
        options[Schedule(sets=sets)] = sum(pass_cost(tensor, widths, s) for s in sets) / updated
    mode = max(tensor.source.axes, key=lambda m: tensor.shape[m] if widths[m] else 0)
    width = widths[mode] or 0
    long = _LONG * tensor.shape[mode] ** 2 >= tensor.size and not tensor.is_loaded
    # Each tile returns `width` slices, so it must have room for many more.
    if long and tensor.shape[mode] >= 16 * width and tensor.holds_slices(mode, 16 * width):
        options[Schedule(along=mode)] = costs.reading(tensor, 2 * width) + work(mode)
    elif len(modes) == 1 and not tensor.is_loaded and tensor.holds_slices(mode, width):
        # A whole power step in each pass is worth the merging: otherwise one takes two passes.
        options[Schedule(along=mode)] = costs.reading(tensor, 2 * width) + 2 * work(mode)
    return options


def _work(entries: float, columns: int) -> float:
    return _PRODUCTS * entries * (costs.FETCH + columns)


def pass_cost(tensor: BlockedTensor, widths: Ranks, modes: Modes) -> float:
    """Of a pass that contracts `modes`, with the work on all its tiles' partial results."""
    merged = tensor.size * tensor.traffic([(m in modes and w) or 0 for m, w in enumerate(widths)])
    columns = min(widths[m] or 0 for m in modes)
    return costs.reading(tensor, columns) + _work(merged, columns)


def _alternation(tensor: BlockedTensor, widths: Ranks) -> tuple[Modes, Modes] | None:
    """Two disjoint sets of modes, such that contracting either leaves a view that fits in memory.

    `None` if there are no such sets, as with three long modes or a very long one.
    """

    def place(mode: int) -> tuple[float, int]:
        """Among equals, the outer modes need the fewest products."""
        return pass_cost(tensor, widths, (mode,)), {tensor.ndim - 1: 0, 0: 1}.get(mode, 2)

    def fits(modes: Modes) -> bool:
        return bool(modes) and view_bytes(tensor, widths, modes) <= tensor.budget.room

    def unwieldy(modes: Modes) -> bool:
        """Whether the view costs more than the read, and would still keep two modes if smaller."""
        read = costs.reading(tensor, min(widths[m] or 0 for m in modes))
        too_much = pass_cost(tensor, widths, modes) - read > costs.reading(tensor, 0)
        return too_much and len(modes) + 2 < tensor.ndim

    sets: list[Modes] = [(), ()]
    for mode in sorted(compressed(widths), key=place):
        short = [i for i in (0, 1) if not fits(sets[i])] or [i for i in (0, 1) if unwieldy(sets[i])]
        if short:
            i = min(short, key=lambda i: (len(sets[i]), -view_bytes(tensor, widths, sets[i])))
            sets[i] += (mode,)
    return (sets[0], sets[1]) if all(map(fits, sets)) else None


def core_is_heavy(tensor: BlockedTensor, ranks: Ranks) -> bool:
    """Whether iterating on a core of these ranks costs more than another pass."""
    sizes = core_shape(ranks, tensor.shape)
    columns = max(r or 0 for r in ranks)
    sweep = 2 * len(sizes) * math.prod(sizes) * columns
    return not costs.affords(tensor, 50 * sweep, columns)


def oversized_views(tensor: BlockedTensor, widths: Ranks) -> list[int]:
    """The modes whose own view is too large, even with all the others contracted."""
    modes = compressed(widths)
    return [
        mode
        for mode in modes
        if view_bytes(tensor, widths, tuple(set(modes) - {mode})) > tensor.budget.room / 4
        and tensor.shape[mode] > 4 * (widths[mode] or 0)
    ]
