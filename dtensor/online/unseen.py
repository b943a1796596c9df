"""The slices and fibres of a growing tensor in which nothing has been observed so far.

One block cannot tell land from a cloud. So every empty fibre is remembered until it is seen, and
the empty ones count as land while they are more than scattered gaps would explain.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import pdtrc

from dtensor.blocked import BlockedTensor
from dtensor.blocked.totals import Tile, totals
from dtensor.kernels import cells
from dtensor.kernels.products import Array, Box

_CHANCE = 1e-6  # how often scattered gaps may be mistaken for land
_SUSPECT = 0.1  # a chance at which more data may yet show land


@dataclass(frozen=True)
class Unseen:
    """The masks broadcast against the tensor. One that would mark nothing is left out."""

    shape: tuple[int, ...]
    missing: int = 0
    """The number of gaps."""
    slices: Mapping[int, Array] = field(default_factory=dict)
    """By their mode."""
    fibres: Mapping[int, Array] = field(default_factory=dict)
    """By the mode that they run along. The likeliest to be land come first."""

    @property
    def count(self) -> int:
        return math.prod(self.shape) - self.missing

    @property
    def land(self) -> int | None:
        """The mode along which a region of fibres is empty, if there is one."""
        return self._region(_CHANCE)

    def _region(self, chance: float) -> int | None:
        lengths = [n - np.count_nonzero(self.slices.get(m, 0)) for m, n in enumerate(self.shape)]
        for mode, empty in self.fibres.items():
            fibres = math.prod(lengths) // lengths[mode]
            found = fibres - np.count_nonzero(~empty)  # beyond those in empty slices
            expected = fibres * (1 - self.count / math.prod(lengths)) ** lengths[mode]
            if found and pdtrc(found - 1, expected) < chance:
                return mode
        return None

    def masks(self, along: int | None) -> list[Array]:
        """The empty slices, and the empty fibres `along` a mode. No two vary in the same mode."""
        if along is None:
            return list(self.slices.values())
        return [self.fibres[along], *(mask for m, mask in self.slices.items() if m == along)]

    @property
    def unobserved(self) -> list[Array]:
        """Where a model gives NaN."""
        return self.masks(self.land)

    @property
    def places(self) -> float:
        """The number of entries where it does not."""
        return unmarked(self.unobserved, self.shape)

    def joined(self, block: "Unseen", mode: int) -> "Unseen":
        """For this tensor, with another after it along `mode`."""

        def join(masks: Sequence[Mapping[int, Array]], key: int, kept: Sequence[int]) -> Array:
            shapes = (cells.kept_shape(part.shape, kept) for part in (self, block))
            pair = [each.get(key, np.zeros(shape, bool)) for each, shape in zip(masks, shapes)]
            return np.concatenate(pair, mode) if mode in kept else pair[0] & pair[1]

        modes, shape = range(len(self.shape)), list(self.shape)
        shape[mode] += block.shape[mode]
        slices = {m: join([self.slices, block.slices], m, [m]) for m in modes}
        pair, watched = (self.fibres, block.fibres), [*self.watched(mode), *block.fibres]
        fibres = {m: join(pair, m, _across(m, modes)) for m in watched}
        return Unseen(tuple(shape), self.missing + block.missing, _any(slices), _any(fibres))

    def watched(self, mode: int) -> list[int]:
        """The modes along which fibres may be land, for a block along `mode`.

        Empty fibres along any other are clouds, whose mask would grow with the stream.
        """
        kept = mode, self._region(_SUSPECT) if self.land is None else self.land
        return sorted((m for m in self.fibres if m in kept), key=lambda m: m != mode)


def census(tensor: BlockedTensor, mode: int, past: Unseen | None) -> tuple[Unseen, float]:
    """What a dense block along `mode` leaves unseen, and its norm, from one pass."""
    modes, shape = range(tensor.ndim), tensor.shape
    watched = past.watched(mode) if past else sorted(modes, key=lambda m: (m != mode, -shape[m]))
    if (time := tensor.time) is not None and not (past and time == mode):
        watched = [time]  # land is fixed in time, and may begin in any block along another mode
    along, needed = [], 0
    for m in watched if tensor.ndim > 2 else ():
        if tensor.budget.allows(needed := needed + 8 * tensor.size // shape[m]):
            along.append(m)
    keeps = [(m,) for m in modes] + [_across(m, modes) for m in along]
    (*counts, squares), unit = totals(tensor, _seen_and_squares, [keeps, [()]])
    slices = _any({m: each == 0 for m, each in zip(modes, counts)})
    fibres = _any({m: each == 0 for m, each in zip(along, counts[tensor.ndim :])})
    missing = tensor.size - round(counts[0].sum())
    return Unseen(shape, missing, slices, fibres), math.sqrt(squares.item()) / unit


def unmarked(masks: Sequence[Array], shape: Sequence[int]) -> int:
    """The entries outside `Unseen.masks`."""
    return round(math.prod(shape) * math.prod(1 - float(mask.mean()) for mask in masks))


def cut(masks: Sequence[Array], box: Box) -> list[Any]:
    return [cells.cut(mask, box) for mask in masks]


def _seen_and_squares(tile: Tile) -> list[Any]:
    return [tile.seen, cells.Squares(tile.values)]


def _across(mode: int, modes: range) -> tuple[int, ...]:
    return tuple(m for m in modes if m != mode)


def _any(masks: Mapping[int, Array]) -> dict[int, Array]:
    return {key: mask for key, mask in masks.items() if mask.any()}
