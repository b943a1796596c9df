"""Fibres and slices with no observation, where a model has nothing to go on."""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy.special import pdtrc

from dtensor.blocked import BlockedTensor
from dtensor.kernels.cells import kept_shape
from dtensor.kernels.products import Array

_CHANCE = 1e-6  # how often scattered gaps may be mistaken for a region


def unobserved(tensor: BlockedTensor) -> tuple[Array, ...]:
    """Boolean arrays that broadcast against the tensor and mark its empty slices and fibres.

    Fibres along a mode count only if more are empty than scattered gaps explain, and if one
    number per fibre fits the memory budget. A sparse tensor's never do. This costs one pass.
    """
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
    counts = tensor.observed().views([np.ones((n, 1)) for n in shape], keeps)

    masks = [count == 0 for count in counts[: tensor.ndim] if not count.all()]
    for mode, count in zip(along, counts[tensor.ndim :]):
        if count.all():
            continue
        lengths = _unmarked(masks, shape, mode)
        empty = (count == 0) & (lengths > 0)
        if found := np.count_nonzero(empty):
            gaps = 1 - count.sum() / lengths.sum()
            if pdtrc(found - 1, np.sum(gaps ** lengths[lengths > 0])) < _CHANCE:
                masks.append(empty)
    return tuple(masks)


def _unmarked(masks: Sequence[Array], shape: Sequence[int], mode: int) -> Array:
    """For each fibre along `mode`, how many of its entries no mask marks."""
    axes = list(range(len(shape)))
    others = axes[:mode] + axes[mode + 1 :]
    operands: list = [np.ones(kept_shape(shape, [mode])), axes]
    for mask in masks:
        operands += [(~mask).astype(np.float64), axes]
    lengths = np.expand_dims(np.einsum(*operands, others, optimize="greedy"), mode)
    return np.broadcast_to(lengths, kept_shape(shape, others))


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


def message(masks: Sequence[Array], dims: Sequence[Hashable] | None = None) -> str:
    """For the warning that tells the user."""
    return (
        f"Nothing was observed in {describe(masks, dims)}. The model gives NaN there; "
        "model.filled() extrapolates instead."
    )
