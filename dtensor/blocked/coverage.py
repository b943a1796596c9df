"""Where a tensor's gaps lie, and which fibres and slices have no observation at all."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from scipy.special import pdtrc

from dtensor.blocked import totals
from dtensor.blocked.questions import Output
from dtensor.blocked.tensor import BlockedTensor, Gaps
from dtensor.kernels import cells
from dtensor.kernels.cells import kept_shape
from dtensor.kernels.dense import DenseBlock, Modes
from dtensor.kernels.products import Array, energy
from dtensor.kernels.reading import Reading
from dtensor.kernels.sparse import Entries

_CHANCE = 1e-6  # how often scattered gaps may be mistaken for a region


def survey(tensor: BlockedTensor) -> Gaps:
    """The tensor's `gaps`. The first call costs one pass.

    Fibres along a mode count as unobserved only if more are empty than scattered gaps explain,
    and if one number per fibre fits the memory budget. A sparse tensor's never do.
    """
    if tensor.gaps is not None:
        return tensor.gaps
    shape, modes, budget = tensor.shape, range(tensor.ndim), tensor.budget
    along: list[int] = []
    needed = 0
    if tensor.ndim > 2 and not tensor.is_sparse:
        # Long modes first: land, found along time, then needs no explaining along depth.
        for mode in sorted(modes, key=lambda m: -shape[m]):
            needed += 8 * tensor.size // shape[mode]
            if shape[mode] > 1 and (needed <= budget.room if along else budget.allows(needed)):
                along.append(mode)
    keeps = [(m,) for m in modes] + [tuple(m for m in modes if m != mode) for mode in along]
    outputs = [Output((6,), (None,)), *(Output.keeping(shape, kept) for kept in keeps)]
    ((number, mass, total, squares, *moments), *counts), unit = totals.survey(
        tensor, _counts, outputs, lambda _: (keeps,)
    )
    if not (count := round(number)):
        raise ValueError("The tensor has no observed entries: all are NaN or masked.")

    slices = counts[: tensor.ndim]
    masks = [each == 0 for each in slices if not each.all()]
    for mode, each in zip(along, counts[tensor.ndim :]):
        if each.all():
            continue
        lengths = _unmarked(masks, shape, [m for m in modes if m != mode])
        empty = (each == 0) & (lengths > 0)
        if found := np.count_nonzero(empty):
            gaps = 1 - count / lengths.sum()
            if pdtrc(found - 1, np.sum(gaps ** lengths[lengths > 0])) < _CHANCE:
                masks.append(empty)
    sizes = [_unmarked(masks, shape, [mode]) for mode in modes]
    shares = np.concatenate([each[each > 0] / size[each > 0] for each, size in zip(slices, sizes)])
    effective = min(3 * moments[0] ** 2 / moments[1], count) if moments[1] > 0 else count
    densities = float(shares.min()), mass / float(sizes[0].sum()), float(shares.max())
    gaps = Gaps(count, total / mass, tuple(masks), densities, effective)
    return tensor.surveyed(gaps, squares, unit)


def _counts(tile: totals.Tile, keeps: Sequence[Modes]) -> list[Array]:
    number, pattern, weighted = (
        np.count_nonzero(tile.seen),
        *map(tile.weighted, (tile.seen, tile.values)),
    )
    mass, total = number if pattern is tile.seen else pattern.sum(), weighted.sum()
    deviations = tile.weighted(np.square(tile.masked(tile.values - total / (mass or 1))))
    squares = np.vdot(weighted, tile.values)
    moments = np.array([number, mass, total, squares, deviations.sum(), energy(deviations)])
    if isinstance(tile.block, Entries) or tile.complete:
        return [moments, *(cells.total(pattern, tile.block, kept) for kept in keeps)]
    ones = [np.ones((n, 1)) for n in tile.block.shape]
    seen = DenseBlock(pattern, Reading(np.dtype(np.float64)))
    return [moments, *seen.project(ones, keeps, [None] * len(keeps))]


def _unmarked(masks: Sequence[Array], shape: Sequence[int], kept: list[int]) -> Array:
    """For each index of the kept modes, how many of its entries no mask marks."""
    axes = list(range(len(shape)))
    operands: list = [np.ones([1] * len(shape)), axes]
    for mask in masks:
        operands += [(~mask).astype(np.float64), axes]
    counts = np.einsum(*operands, kept, optimize="greedy")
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
