"""Where a tensor's gaps lie, and which fibres and slices have no observation at all."""

import math
from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np
from scipy.special import pdtrc

from dtensor.blocked import glimpse, totals
from dtensor.blocked.questions import Output
from dtensor.blocked.tensor import BlockedTensor, Gaps
from dtensor.kernels import cells
from dtensor.kernels.cells import kept_shape
from dtensor.kernels.dense import DenseBlock, Modes
from dtensor.kernels.gaps import empty_like
from dtensor.kernels.products import Array, energy
from dtensor.kernels.reading import Reading
from dtensor.kernels.sparse import Entries

_CHANCE = 1e-6  # how often scattered gaps may be mistaken for a region
_UNEVEN = 0.15  # the spread of the fibres' densities, over their mean, that slows an even fill


def survey(tensor: BlockedTensor, rank: int = 0) -> Gaps:
    """The tensor's `gaps`. The first call costs one pass, and takes a glimpse for a `rank`."""
    if tensor.gaps is None:
        plan = Survey(tensor, rank)
        answers, unit = totals.together(tensor, plan.parts)
        tensor.gaps, tensor.known_energy, tensor.glimpse = plan.findings(answers)
        tensor.scale = unit
    return tensor.gaps


class Survey:
    """What the pass asks, and what follows from its answers.

    Fibres are counted along the modes for which one number each fits the memory budget. A sparse
    tensor's never are.
    """

    def __init__(self, tensor: BlockedTensor, rank: int = 0) -> None:
        self.tensor, self.along = tensor, _counted_modes(tensor)
        modes, weighted = range(tensor.ndim), tensor.is_weighted
        keeps = [(m,) for m in modes] + [_others(tensor.shape, mode) for mode in self.along]
        outputs = [Output((7,), (None,)), *(Output.keeping(tensor.shape, kept) for kept in keeps)]
        self.parts = [totals.Part(partial(_counts, keeps, weighted), outputs)]
        self._glimpse = None
        if rank and not (tensor.is_sparse or tensor.is_free):
            plan = glimpse.Plan(tensor.shape, rank, tensor.copy_room)
            if plan.is_useful:
                self._glimpse = plan
                # Gaps that move are best filled first with their fibre's mean. Time is usually
                # the longest mode, or the first.
                timely = [_others(tensor.shape, m) for m in self.along if m in (0, self.along[0])]
                outputs = [Output.keeping(tensor.shape, kept) for kept in timely]
                sums = totals.Part(partial(_sums, timely, weighted), outputs)
                self.parts += [plan.part(weighted), sums]

    def findings(self, answers: list[list[Array]]) -> tuple[Gaps, float, glimpse.Glimpse | None]:
        """The gaps, the squared norm, and the glimpse."""
        tensor, shape = self.tensor, self.tensor.shape
        (number, mass, inertia, total, squares, *moments), *counts = answers[0]
        if not (count := round(number)):
            raise ValueError("The tensor has no observed entries: all are NaN or masked.")
        slices, fibres = counts[: tensor.ndim], dict(zip(self.along, counts[tensor.ndim :]))
        masks = _unobserved(tensor, slices, fibres, count)
        sizes = [_unmarked(masks, shape, [mode]) for mode in range(tensor.ndim)]
        shares = np.concatenate([n[n > 0] / size[n > 0] for n, size in zip(slices, sizes)])
        effective = min(3 * moments[0] ** 2 / moments[1], count) if moments[1] > 0 else count
        densities = float(shares.min()), mass / float(sizes[0].sum()), float(shares.max())
        pattern = _pattern(shape, masks, slices, fibres, inertia)
        gaps = Gaps(count, total / mass, tuple(masks), densities, effective, *pattern, mass)
        if self._glimpse is None:
            return gaps, squares, None
        seen = self._glimpse.result(*answers[1], slices)  # type: ignore[call-arg, arg-type]
        if gaps.pattern is None:
            return gaps, squares, seen
        means = np.full(gaps.pattern.shape, gaps.mean)
        (masses,) = (each for each in fibres.values() if each.shape == means.shape)
        for sums in (each for each in answers[2] if each.shape == means.shape):
            np.divide(sums, masses, out=means, where=masses > 0)
        return gaps, squares, seen._replace(means=means)


def unobserved(tensor: BlockedTensor) -> Sequence[Array]:
    """`Gaps.unobserved`, as far as a survey or the list of stray gaps has shown it."""
    if (strays := tensor.strays) is None:
        return tensor.gaps.unobserved if tensor.gaps else ()
    count = len(strays.data)

    def counts(kept: Modes) -> Array:
        missing = cells.total(np.ones(count), strays, kept)
        return tensor.size / missing.size - missing

    modes = [mode for mode in _counted_modes(tensor) if tensor.shape[mode] <= count]
    fibres = {mode: counts(_others(tensor.shape, mode)) for mode in modes}
    slices = [counts((mode,)) for mode in range(tensor.ndim)]
    return _unobserved(tensor, slices, fibres, tensor.size - count)


def _others(shape: Sequence[int], mode: int) -> Modes:
    return tuple(m for m in range(len(shape)) if m != mode)


def _counted_modes(tensor: BlockedTensor) -> list[int]:
    shape, budget, needed = tensor.shape, tensor.budget, 0
    along: list[int] = []
    if tensor.ndim > 2 and not tensor.is_sparse:
        for mode in sorted(range(tensor.ndim), key=lambda m: (m != tensor.time, -shape[m])):
            needed += 8 * tensor.size // shape[mode]
            if shape[mode] > 1 and (needed <= budget.room if along else budget.allows(needed)):
                along.append(mode)
    return along


def _unobserved(
    tensor: BlockedTensor, slices: list[Array], fibres: dict[int, Array], count: int
) -> list[Array]:
    """The empty slices, and land: fibres that are empty along time, or else along one mode.

    Empty fibres along any other mode are clouds that happen to span one, and get filled. So are
    those that chance explains, and those that are fewer than the nearly empty ones.
    """
    masks, regions = [each == 0 for each in slices if not each.all()], []
    time = tensor.time if tensor.time is not None and tensor.shape[tensor.time] > 1 else None
    for mode, each in fibres.items():
        if each.all() or time not in (None, mode):
            continue
        lengths = _unmarked(masks, tensor.shape, _others(tensor.shape, mode))
        empty, gaps = (each == 0) & (lengths > 0), 1 - count / lengths.sum()
        found, rest = np.count_nonzero(empty), each[each > 0]
        rare = np.count_nonzero(rest < np.median(rest) / 4)
        rare *= mode != time and not tensor.is_weighted
        expected = np.sum(gaps ** lengths[lengths > 0])
        if found > rare and pdtrc(found - 1, expected) < _CHANCE:
            regions.append(((found - expected) * tensor.shape[mode], empty))
    # The longest mode comes first. Land found along it needs no explaining along depth.
    most = max((entries for entries, _ in regions), default=0)
    return masks + [empty for entries, empty in regions if entries > most / 2][:1]


def _pattern(
    shape: Sequence[int],
    masks: list[Array],
    slices: list[Array],
    fibres: dict[int, Array],
    inertia: float,
) -> tuple[Array | None, float, float]:
    """`Gaps.pattern` and the two fields after it, along the mode whose fibres differ the most."""
    best: tuple[float, tuple[Array | None, float, float]] = _UNEVEN**2, (None, 0.0, 1.0)
    empty = [mask for mask in masks if sum(n > 1 for n in mask.shape) == 1]
    land = [mask.shape for mask in masks if sum(n > 1 for n in mask.shape) > 1]
    for mode, each in fibres.items():
        length = np.count_nonzero(slices[mode])
        pattern = each / length
        explained = length * energy(pattern) / inertia
        densities = pattern[_unmarked(empty, shape, _others(shape, mode)) > 0]
        chance = (inertia / length - energy(pattern)) / densities.size / length
        spread = (densities.var() - chance) / densities.mean() ** 2
        if each.shape in land or (explained > 1 - 1e-9 and densities.min() < 1):
            spread += 1e9 * explained
        if spread > best[0]:
            best = spread, (pattern, explained, float(slices[mode].max() / pattern.sum()))
    return best[1]


def _counts(keeps: Sequence[Modes], weighted: bool, tile: totals.Tile) -> list[Array]:
    number = mass = inertia = float(np.count_nonzero(tile.seen))
    pattern, values = tile.seen, tile.values
    if weighted:
        pattern, values = tile.weighted(pattern), tile.weighted(values)
        mass, inertia = pattern.sum(), energy(pattern)
    total = cells.total(values, tile.block, ()).item()
    deviations = np.subtract(tile.values, total / (mass or 1), out=empty_like(tile.values))
    deviations *= deviations
    deviations *= pattern
    squares = float(np.sum(values * tile.values)) if weighted else tile.squares()
    moments = np.array(
        [number, mass, inertia, total, squares, deviations.sum(), energy(deviations)]
    )
    if isinstance(tile.block, Entries) or tile.complete:
        return [moments, *(cells.total(pattern, tile.block, kept) for kept in keeps)]
    ones = [np.ones((n, 1)) for n in tile.block.shape]
    # Counts within a tile are exact in float32, which is quicker.
    seen = DenseBlock(pattern, Reading(np.dtype(np.float64 if weighted else np.float32)))
    counts = seen.project(ones, keeps, [None] * len(keeps))
    return [moments, *(each.astype(np.float64) for each in counts)]


def _sums(keeps: Sequence[Modes], weighted: bool, tile: totals.Tile) -> list[Array]:
    values = tile.weighted(tile.values) if weighted else tile.values
    return [cells.total(values, tile.block, kept) for kept in keeps]


def _unmarked(masks: Sequence[Array], shape: Sequence[int], kept: Sequence[int]) -> Array:
    """For each index of the kept modes, how many of its entries no mask marks."""
    axes = list(range(len(shape)))
    operands: list = [np.ones([1] * len(shape)), axes]
    for mask in masks:
        operands += [(~mask).astype(np.float64), axes]
    counts = np.einsum(*operands, list(kept), optimize="greedy")
    others = [m for m in axes if m not in kept]
    uniform = math.prod(shape[m] for m in others if all(mask.shape[m] == 1 for mask in masks))
    return np.broadcast_to(float(uniform) * np.expand_dims(counts, others), kept_shape(shape, kept))


def describe(masks: Sequence[Array], dims: Sequence[Hashable] | None = None) -> str:
    """What the masks mark, as in "2 of 40 slices of mode 0 and 5 of 600 fibres along mode 2"."""
    parts = []
    for mask in masks:
        varying = [mode for mode, n in enumerate(mask.shape) if n > 1]
        names = [f"mode {m}" if dims is None else repr(dims[m]) for m in range(mask.ndim)]
        count = f"{np.count_nonzero(mask):,} of {mask.size:,}"
        if len(varying) == 1:
            parts.append(f"{count} slices of {names[varying[0]]}")
        else:
            along = " and ".join(name for m, name in enumerate(names) if m not in varying)
            parts.append(f"{count} fibres along {along}")
    return " and ".join(parts)
