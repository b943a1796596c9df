"""Making a small core smaller, which reads no data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, Factors, contract, energy, project, unfold, without
from dtensor.kernels.subspaces import leading, random_basis

Ranks = Sequence[int | None]
"""One per mode; `None` leaves the mode uncompressed."""
HEAVY_CORE = 2**22
"""Entries beyond which sweeps over a core take seconds, and gain next to nothing on ST-HOSVD."""
_SEARCHED = 2**16  # rank tuples, that are compared at a time


def compressed(ranks: Ranks) -> list[int]:
    return [mode for mode, rank in enumerate(ranks) if rank is not None]


def capped(ranks: Ranks, shape: Sequence[int]) -> list[int | None]:
    return [r and min(r, n) for r, n in zip(ranks, shape)]


def core_shape(ranks: Ranks, shape: Sequence[int]) -> list[int]:
    return [rank or size for rank, size in zip(ranks, shape)]


def widths_of(factors: Factors) -> list[int | None]:
    return [None if f is None else f.shape[1] for f in factors]


def narrow(factors: Factors, ranks: Ranks) -> list[Array | None]:
    """The first `ranks` columns of each factor."""
    return [None if f is None else f[:, :rank] for f, rank in zip(factors, ranks)]


def corner(wide: Tucker, ranks: Ranks) -> Tucker:
    return Tucker(wide.core[tuple(map(slice, ranks))], narrow(wide.factors, ranks))


def stronger(model: Tucker, least: float) -> Tucker:
    """A model with ordered directions, without those whose squared norm is at most `least`."""

    def count(mode: int) -> int:
        return max(int(np.sum(np.square(unfold(model.core, mode)).sum(axis=1) > least)), 1)

    return corner(model, [f if f is None else count(m) for m, f in enumerate(model.factors)])


def rotate(wide: Tucker, rotations: Factors) -> Tucker:
    """The same tensor, its core in other orthonormal bases."""
    factors = [f if f is None or r is None else f @ r for f, r in zip(wide.factors, rotations)]
    return Tucker(project(wide.core, rotations), factors)


def best_rotations(
    core: Array, ranks: Ranks, tol: float, start: Factors | None = None
) -> list[Array | None]:
    """Square rotations whose first `ranks` columns capture the most of `core`.

    HOOI, from ST-HOSVD or from `start`, whichever is better, until a sweep gains less than `tol`.
    """
    rotations: list[Array | None] = [None] * core.ndim
    rest = core
    for mode in compressed(ranks):
        rotations[mode] = basis = leading(unfold(rest, mode), core.shape[mode])
        rest = contract(rest, basis[:, : ranks[mode]], mode)
    captured = energy(rest)
    if start is not None and (warm := energy(project(core, narrow(start, ranks)))) > captured:
        rotations, captured = list(start), warm
    if energy(core) - captured <= tol:
        return rotations
    return _hooi(core, ranks, rotations, tol, captured)[0]


def _hooi(
    core: Array, ranks: Ranks, rotations: list[Any], tol: float, captured: float, first: int = 0
) -> tuple[list[Array | None], float]:
    modes = compressed(ranks)
    for _ in range(1 if core.size > HEAVY_CORE else 50):
        for mode in modes[first:] + modes[:first]:
            view = unfold(project(core, without(narrow(rotations, ranks), mode)), mode)
            rotations[mode] = basis = leading(view, core.shape[mode])
        before, captured = captured, energy(basis[:, : ranks[mode]].T @ view)
        if captured - before <= max(tol, 1e-15 * captured):
            break
    return rotations, captured


def restarted(
    wide: Tucker, ranks: Ranks, tol: float, count: int, rng: np.random.Generator
) -> Tucker:
    """`wide`, whose corner is a local optimum, rotated to the best that `count` other starts find.

    HOOI cannot trade a component for a stronger one, since all modes must change at once. So each
    start takes on a few more directions, mixes them with the weaker half, and drops as many again.
    """
    modes, sizes = compressed(ranks), wide.core.shape

    def mix(rotations: list[Any], starts: Ranks, ends: Ranks) -> None:
        for mode in modes:
            if (part := rotations[mode][:, starts[mode] : ends[mode]]).size:
                part[...] = part @ random_basis(part.shape[1], part.shape[1], rng)

    for number in range(count):
        rotations: list[Any] = [r and np.eye(n) for r, n in zip(ranks, sizes)]
        first = number % len(modes)
        mix(rotations, ranks, sizes)
        for extra in range((4, 1, 2, 1, 3, 1, 2, 1)[number % 8], 0, -1):
            larger = capped([r and r + extra for r in ranks], sizes)
            rotations = _hooi(wide.core, larger, rotations, 30 * tol, 0.0, first)[0]
        if number:
            mix(rotations, [r and r // 2 for r in ranks], larger)
        rotations, captured = _hooi(wide.core, ranks, rotations, tol, 0.0, first)
        if captured > energy(corner(wide, ranks).core) + tol:
            wide = rotate(wide, rotations)
    return wide


def smallest_ranks(core: Array, sizes: Ranks, allowed: float) -> list[int | None]:
    """The ranks of the smallest model that drops at most `allowed` of the core's squared norm.

    `sizes` are the factors' lengths. All rank tuples are compared, since a budget split evenly
    over the modes can give a model many times too large.
    """
    modes = compressed(sizes)
    whole = tuple(mode for mode in range(core.ndim) if mode not in modes)
    squares = np.square(core).sum(axis=whole) if whole else np.square(core)
    lengths, slices = [sizes[mode] or 0 for mode in modes], core.size / squares.size
    ends = [np.arange(1, n + 1) for n in squares.shape]
    if squares.size > _SEARCHED:  # first among evenly spaced ranks, and then around the best
        steps = [math.ceil(n / _SEARCHED ** (1 / squares.ndim)) for n in squares.shape]
        coarse = [e[::-step][::-1] for e, step in zip(ends, steps)]
        near = _smallest(squares, coarse, lengths, slices, allowed)
        ends = [e[(abs(e - r) <= 4 * s) | (e == e[-1])] for e, r, s in zip(ends, near, steps)]
    best = dict(zip(modes, _smallest(squares, ends, lengths, slices, allowed)))
    return [*map(best.get, range(core.ndim))]


def _smallest(
    squares: Array, ends: list[Array], lengths: list[int], depth: float, allowed: float
) -> list[int]:
    """Among the ranks in `ends`. Each square stands for `depth` entries of the core."""
    for axis, each in enumerate(ends):
        if len(each) < squares.shape[axis]:
            bins = np.arange(each[-1])[:, None] < each
            squares = contract(squares, np.diff(bins, prepend=False).astype(squares.dtype), axis)
    squares = squares.astype(np.float64, copy=False)
    # What is dropped is summed, never found by subtraction: for each axis, the entries past
    # the rank in that axis and within it in all earlier ones.
    dropped = np.zeros(squares.shape)
    for axis in range(squares.ndim):
        later = tuple(range(axis + 1, squares.ndim))
        slices = np.moveaxis(squares.sum(axis=later, keepdims=True), axis, 0)
        tails = np.zeros_like(slices)
        tails[:-1] = np.cumsum(slices[:0:-1], axis=0)[::-1]
        dropped += np.moveaxis(tails, 0, axis)
        squares = np.cumsum(squares, axis=axis)
    grids = np.ix_(*(each.astype(float) for each in ends))
    size: Any = depth * math.prod(grids) + sum(grid * n for grid, n in zip(grids, lengths))
    size[dropped > max(allowed, 0.0)] = np.inf
    return [int(e[i]) for e, i in zip(ends, np.unravel_index(np.argmin(size), size.shape))]


def shrink(
    wide: Tucker, allowed: float, ordered: bool = False, sweeps: bool = True
) -> tuple[Tucker, list[int | None]]:
    """`wide` rotated, and the least ranks at which its corner drops at most `allowed`.

    With `sweeps`, HOOI at those ranks makes room for lower ones, as long as that works.
    """
    sizes = [None if f is None else len(f) for f in wide.factors]
    ranks = widths_of(wide.factors)
    identities = [None if r is None else np.eye(r) for r in ranks]
    sweeps = sweeps and wide.core.size <= HEAVY_CORE
    if sweeps or not ordered:
        wide = wide._replace(core=wide.core.astype(np.float64, copy=False))
    wide = wide if ordered else rotate(wide, best_rotations(wide.core, ranks, np.inf))
    while True:
        before, ranks = ranks, smallest_ranks(wide.core, sizes, allowed)
        if parameters(corner(wide, ranks)) >= parameters(corner(wide, before)):
            return wide, before
        if not sweeps:
            return wide, ranks
        captured = energy(corner(wide, ranks).core)
        wide = rotate(wide, _hooi(wide.core, ranks, list(identities), 1e-3 * allowed, captured)[0])


def parameters(model: Tucker) -> int:
    return model.core.size + sum(f.size for f in model.factors if f is not None)


def weakest(core: Array, ranks: Ranks) -> float:
    """The least squared norm that the last direction of any mode has in the core's corner."""
    kept = core[tuple(map(slice, ranks))]
    cut = [m for m in compressed(ranks) if kept.shape[m] < core.shape[m]] or compressed(ranks)
    return min(energy(kept.take(-1, mode)) for mode in cut)


def ambiguity(core: Array, ranks: Ranks) -> float:
    """What lies beyond the core's corner, over its `weakest` direction; at most 1.

    It is tiny if the rest of the data is noise. The modes then barely affect each other.
    """
    dropped, least = dropped_energy(core, ranks), weakest(core, ranks)
    return dropped / least if 0 < dropped < least else 1.0


def dropped_energy(core: Array, ranks: Ranks) -> float:
    """The squared norm outside the core's corner."""
    total = 0.0
    for mode in compressed(ranks):
        kept, rest = np.split(core, [ranks[mode] or 0], axis=mode)
        total, core = total + energy(rest), kept
    return total
