"""Which modes each pass of the default Tucker contracts. Decided from shapes and chunks alone."""

import math
from typing import NamedTuple

from dtensor.blocked import BlockedTensor
from dtensor.kernels.dense import Modes
from dtensor.solvers.tucker.truncation import HEAVY_CORE, Ranks, compressed, core_shape

_LONG = 4  # a mode is long if its slices have at most this many times its size


def view_bytes(tensor: BlockedTensor, widths: Ranks, contracted: Modes) -> int:
    sizes = (
        w if w and m in contracted else n for m, (n, w) in enumerate(zip(tensor.shape, widths))
    )
    return math.prod(sizes) * tensor.precision.itemsize


class Schedule(NamedTuple):
    """With neither field set, each pass gathers every mode's own view."""

    along: int | None = None
    """A long mode, which each pass updates and contracts."""
    sets: tuple[Modes, Modes] | None = None
    """The modes that passes contract in turn."""


def schedule(tensor: BlockedTensor, widths: Ranks) -> Schedule:
    mode = _long_mode(tensor, widths)
    return Schedule(sets=_alternation(tensor, widths)) if mode is None else Schedule(along=mode)


def _long_mode(tensor: BlockedTensor, widths: Ranks) -> int | None:
    """A mode with many small slices, which one pass can both update and contract."""
    mode = max(tensor.source.axes, key=lambda m: tensor.shape[m] if widths[m] else 0)
    length, width = tensor.shape[mode], widths[mode] or 0
    # Such a pass takes two products. In memory, that pays only if the other modes are short,
    # or if there is just one, whose sample would be thin.
    if tensor.source.resident and tensor.ndim > 2 and length < 8 * sorted(tensor.shape)[-2]:
        return None
    # Each tile returns `width` slices, so it should hold many more.
    many = _LONG * length**2 >= tensor.size and length >= 16 * width
    return mode if many and tensor.holds_slices(mode, 16 * width) else None


def _alternation(tensor: BlockedTensor, widths: Ranks) -> tuple[Modes, Modes] | None:
    """Two disjoint sets of modes, such that contracting either leaves a view that fits in memory.

    `None` if there are no such sets, as with three long modes or a very long one.
    """

    room = tensor.budget.room
    if tensor.is_sparse:  # a view is dense, so it must not outgrow the nonzeros by much
        room = min(room, max(2**23, tensor.source.nbytes if tensor.source.local else 0))

    def traffic(modes: Modes) -> float:
        return tensor.traffic([w if w and m in modes else 0 for m, w in enumerate(widths)])

    def cost(mode: int) -> tuple[float, int]:
        # Up to about 16 columns, a product is bound by memory rather than by arithmetic.
        flops = max(widths[mode] or 0, 16) / 16
        place = {tensor.ndim - 1: 0, 0: 1}.get(mode, 2)  # the outer modes need the fewest products
        return flops * (1 + 6 * traffic((mode,))), place

    def fits(modes: Modes) -> bool:
        if not modes or view_bytes(tensor, widths, modes) > room:
            return False
        # Partial results may be large only if the view itself is.
        least = view_bytes(tensor, widths, modes) / tensor.precision.itemsize
        return traffic(modes) <= max(0.5, max(2 * least, tensor.budget.room / 32) / tensor.size)

    def unwieldy(modes: Modes) -> bool:
        """In memory, work on a large view outweighs the pass. Two kept modes converge faster."""
        return len(modes) + 2 < tensor.ndim and traffic(modes) > 0.04

    sets: list[Modes] = [(), ()]
    for mode in sorted(compressed(widths), key=cost):
        unfit = [i for i in (0, 1) if not fits(sets[i])]
        if not unfit and tensor.source.resident:
            unfit = [i for i in (0, 1) if unwieldy(sets[i])]
        if unfit:
            i = min(unfit, key=lambda i: (len(sets[i]), -view_bytes(tensor, widths, sets[i])))
            sets[i] += (mode,)
    return (sets[0], sets[1]) if all(map(fits, sets)) else None


def core_is_heavy(tensor: BlockedTensor, widths: Ranks) -> bool:
    """Whether a sweep over a core of these widths costs a fair part of a pass."""
    entries = math.prod(core_shape(widths, tensor.shape))
    passing = tensor.size / (1000 if tensor.source.local else 100)
    return entries > max(2**17 if tensor.source.local else HEAVY_CORE, passing)


def random_widths(tensor: BlockedTensor, widths: Ranks, contracted: Modes) -> Ranks:
    """For a first pass with no sample: random columns miss more, so it takes more of them."""
    pairs = enumerate(zip(widths, tensor.shape))
    wider = [w and min(3 * w, n) if (m,) == contracted else w for m, (w, n) in pairs]
    return wider if view_bytes(tensor, wider, contracted) <= tensor.budget.room else widths


def oversized_views(tensor: BlockedTensor, widths: Ranks) -> list[int]:
    """The modes whose own view is too large, even with all the others contracted."""
    modes = compressed(widths)
    return [
        mode
        for mode in modes
        if view_bytes(tensor, widths, tuple(set(modes) - {mode})) > tensor.budget.room / 4
        and tensor.shape[mode] > 4 * (widths[mode] or 0)
    ]
