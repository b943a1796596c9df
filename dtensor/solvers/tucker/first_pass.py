"""What the default Tucker contracts with before it has read anything whole."""

from collections.abc import Sequence

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.dense import Modes
from dtensor.kernels.products import Array, energy, project, storage_axes, unfold
from dtensor.kernels.subspaces import is_small, leading, orthonormal, outside, power_step
from dtensor.solvers.driver import can_subtract
from dtensor.solvers.tucker.schedule import view_bytes
from dtensor.solvers.tucker.truncation import Ranks
from dtensor.solvers.tucker.updates import PROBES

_FIBRES_PER_COLUMN = 128
_FEWEST_PER_COLUMN = 16  # fewer, as a long mode allows, miss more than random columns do


def sampled_bases(
    tensor: BlockedTensor,
    sets: Sequence[Modes],
    ranks: Ranks,
    widths: Ranks,
    rng: np.random.Generator,
) -> tuple[dict[int, Array], float]:
    """Bases for the modes in one of `sets`, with room for probes. Empty if no sample will do.

    Also the share by which white noise would leave the error above its best, with these bases.
    """
    if tensor.is_loaded:  # all its fibres cost less than another sweep
        whole = tensor.project([None] * tensor.ndim).astype(np.float64, copy=False)
        if all(is_small(unfold(whole, m), 4 * (widths[m] or 0)) for m in sets[0]):
            return {m: leading(unfold(whole, m), widths[m] or 0) for m in sets[0]}, 0.0
    counts = {modes: count for modes in sets if (count := _fibre_count(tensor, modes, ranks))}

    def cost(modes: Modes) -> tuple[bool, int]:
        """The first view gets the most work, so should be small. Else sample the shorter mode."""
        share = view_bytes(tensor, widths, modes) / tensor.precision.itemsize / tensor.size
        return share > 0.25, tensor.shape[modes[0]]

    modes = min(counts, key=cost, default=())
    if any(counts[modes] < _FEWEST_PER_COLUMN * (ranks[mode] or 0) for mode in modes):
        return {}, 0.0
    bases, excess = {}, 0.0
    for mode in modes:
        width, rank = widths[mode] or 0, ranks[mode] or 0
        fibres = tensor.fibres(mode, counts[modes], rng)
        bases[mode], missed = _from_fibres(fibres, width)
        if missed > 0.02 and _is_spiky(fibres):
            return {}, 0.0
        if width < tensor.shape[mode]:
            excess += rank / (2 * max(fibres.shape[1] - rank, 1))
            bases[mode] = bases[mode][:, : max(width - PROBES, 1)]
            if not can_subtract(tensor, missed):
                tensor.require_double()
    return bases, excess


def _fibre_count(tensor: BlockedTensor, modes: Modes, ranks: Ranks) -> int:
    # Under a tight limit, a whole pass does more good than a sample.
    limit = tensor.meter.limit
    if (limit <= 3 and limit % 1 < 0.25) or not all(map(tensor.can_sample, modes)):
        return 0
    if len(modes) > 1 and not tensor.source.resident:  # each would need chunks of its own
        return 0
    rank, length = max(ranks[m] or 0 for m in modes), max(tensor.shape[m] for m in modes)
    most = max(min(tensor.budget.room // 32, tensor.size // 16 // len(modes)), 2**16) // length
    count = min(_FIBRES_PER_COLUMN * rank * len(modes), most)
    return count if count >= 2 * rank else 0


def _is_spiky(fibres: Array) -> bool:
    """Whether a few fibres hold most of the sample, which then says little about the others."""
    squares = np.einsum("if,if->f", fibres, fibres).astype(np.float64)
    shares = squares / (squares.sum() or 1)
    return not 0 < shares @ shares < 20 / len(shares)


def _from_fibres(fibres: Array, width: int) -> tuple[Array, float]:
    """A basis, and the share of the fibres' squared norm that it misses."""
    few = fibres[:, :: max(1, fibres.shape[1] // (3 * width))].astype(np.float64)
    basis, total = leading(few, width), energy(fibres)
    if few.shape == fibres.shape:
        image = basis.T @ few
    else:
        image = power_step(fibres, basis).astype(np.float64)
        basis = leading(image, width)
    return basis, 1 - energy(image) / total if total else 1.0


def with_scouts(
    bases: Sequence[Array | None],
    ranks: Ranks,
    view: Array,
    contracted: Modes,
    rng: np.random.Generator,
) -> list[Array | None]:
    """`bases`, the last spare columns of the kept modes replaced with what the probes found.

    A sample cannot show an event that lies between its fibres. The probes see it, but too
    faintly to compete for a place in a basis, so it is given one for the next pass.
    """
    if len(contracted) == 1:
        seen = np.moveaxis(np.moveaxis(view, contracted[0], 0)[-PROBES:].copy(), 0, contracted[0])
    else:
        # One random mixture stands for a mode's basis, and its probes for all that lies outside.
        mixtures: list[Array | None] = [None] * view.ndim
        for mode in contracted:
            width = view.shape[mode]
            left_out = len(np.asarray(bases[mode])) - width + PROBES
            probes = np.eye(width)[:, -PROBES:] * np.sqrt(left_out / PROBES)
            mixtures[mode] = np.column_stack([rng.standard_normal(width), probes]).astype(
                view.dtype
            )
        seen = project(view, mixtures)
    order = storage_axes(seen.strides)
    scouted = list(bases)
    for mode, (basis, rank) in enumerate(zip(bases, ranks)):
        if basis is None or rank is None or mode in contracted:
            continue
        if rank + PROBES <= basis.shape[1] < len(basis):
            basis, fibres = basis[:, :-PROBES], unfold(seen.transpose(order), order.index(mode))
            found = rng.standard_normal((len(basis), PROBES))
            for _ in range(2):
                found = orthonormal(outside(found, basis)).astype(fibres.dtype)
                found = fibres @ (fibres.T @ found)
            scouted[mode] = orthonormal(np.hstack([basis, outside(found, basis)]))
    return scouted
