"""What the default Tucker contracts with before it has read anything whole."""

from collections.abc import Sequence

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.blocked.sampling import MOST_SHARE
from dtensor.kernels.dense import Modes
from dtensor.kernels.products import Array, energy, project, storage_axes, unfold
from dtensor.kernels.subspaces import condensed, leading, orthonormal, outside
from dtensor.solvers.decisions import decide
from dtensor.solvers.driver import can_subtract
from dtensor.solvers.tucker.truncation import Ranks
from dtensor.solvers.tucker.updates import PROBES

_FIBRES_PER_COLUMN = 128  # with white noise, the first pass then ends 0.4% above the best


def sampled_bases(
    tensor: BlockedTensor,
    sets: Sequence[Modes],
    ranks: Ranks,
    widths: Ranks,
    rng: np.random.Generator,
) -> dict[int, Array]:
    """Bases for the modes in one of `sets`, with room for probes. Empty if no sample will do."""
    counts = {modes: count for modes in sets if (count := _fibre_count(tensor, modes, ranks))}
    # A sample shows the most of a short mode.
    modes = min(counts, key=lambda modes: tensor.shape[modes[0]], default=())
    bases = {}
    for mode in modes:
        width = widths[mode] or 0
        fibres = tensor.fibres(mode, counts[modes], rng)
        bases[mode], total = leading(image := condensed(fibres, width), width), energy(fibres)
        if width < tensor.shape[mode]:
            bases[mode] = bases[mode][:, : max(width - PROBES, 1)]
            if total and not can_subtract(tensor, 1 - energy(image) / total):
                tensor.require_double()
    decide(f"The first pass starts from {'a sample of fibres' if bases else 'random columns'}.")
    return bases


def _fibre_count(tensor: BlockedTensor, modes: Modes, ranks: Ranks) -> int:
    # A sample must not take the place of the second pass.
    if not (tensor.meter.allows(2 + MOST_SHARE) and all(map(tensor.can_sample, modes))):
        return 0
    if len(modes) > 1 and not tensor.source.resident:  # each would need chunks of its own
        return 0
    rank, length = max(ranks[m] or 0 for m in modes), max(tensor.shape[m] for m in modes)
    most = max(min(tensor.budget.room // 32, tensor.size // 16 // len(modes)), 2**16) // length
    count = min(_FIBRES_PER_COLUMN * rank * len(modes), most)
    return count if count >= 2 * rank else 0


def with_residual_directions(
    bases: Sequence[Array | None],
    ranks: Ranks,
    view: Array,
    contracted: Modes,
    rng: np.random.Generator,
) -> list[Array | None]:
    """`bases`, with what the probes found among the first spare columns of the kept modes.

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
    extended = list(bases)
    for mode, (basis, rank) in enumerate(zip(bases, ranks)):
        if basis is None or rank is None or mode in contracted:
            continue
        if rank + PROBES <= basis.shape[1] < len(basis):
            basis, fibres = basis[:, :-PROBES], unfold(seen.transpose(order), order.index(mode))
            found = rng.standard_normal((len(basis), PROBES))
            for _ in range(2):
                found = orthonormal(outside(found, basis)).astype(fibres.dtype)
                found = fibres @ (fibres.T @ found)
            found = orthonormal(np.hstack([basis, outside(found, basis)]))[:, -PROBES:]
            extended[mode] = np.hstack([basis[:, : rank + 1], found, basis[:, rank + 1 :]])
    return extended
