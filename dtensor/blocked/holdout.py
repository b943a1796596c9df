"""Entries set aside to score models. Which they are depends on the shape and the seed alone."""

from typing import Any

import numpy as np

from dtensor.blocked.tensor import BlockedTensor
from dtensor.kernels import cells
from dtensor.kernels.products import Array, Box
from dtensor.kernels.sparse import Entries

_MOST = 2**17  # entries of a dense tensor
_AMPLE = 2**12  # entries; they show a component that explains 1% of what is left
_USUAL_SHARE, _LEAST_SHARE = 0.05, 0.002
_TICKETS = 2**32


class Holdout:
    """A dense tensor's are listed in `places`. A sparse one's are too many, so a hash picks them.

    Each index of each mode has a random ticket, and an entry is held out if the sum of its
    tickets, modulo their range, is among the lowest `share`.
    """

    def __init__(self, tensor: BlockedTensor, share: float | None, seed: int) -> None:
        rng = np.random.default_rng([seed, 1])
        if share is None:
            ample = max(_AMPLE / tensor.size, _LEAST_SHARE)
            share = _USUAL_SHARE if tensor.is_sparse else min(_USUAL_SHARE, ample)
        self.share, self.tickets = share, []
        self.places: tuple[Array, ...] = ()
        if tensor.is_sparse:
            self.tickets = [rng.integers(_TICKETS, size=n, dtype=np.uint32) for n in tensor.shape]
        else:
            count = min(max(round(share * tensor.size), 1), _MOST)
            chosen = np.sort(rng.choice(tensor.size, count, replace=False, shuffle=False))
            self.places, self.share = np.unravel_index(chosen, tensor.shape), count / tensor.size

    def cut(self, box: Box) -> tuple[Any, Any]:
        """For `held_in`: a box's tickets and the share, or its places and their numbers."""
        if self.tickets:
            return [tickets[rows] for tickets, rows in zip(self.tickets, box)], self.share
        numbers = np.arange(*self.places[0].searchsorted([box[0].start, box[0].stop]))
        for index, rows in zip(self.places[1:], box[1:]):
            numbers = numbers[(index[numbers] >= rows.start) & (index[numbers] < rows.stop)]
        return tuple(index[numbers] - rows.start for index, rows in zip(self.places, box)), numbers

    def replaced(self, tensor: BlockedTensor, values: Array | float) -> BlockedTensor:
        """The tensor with other values at the held-out places. A sparse one just loses them."""

        def cut(box: Box) -> tuple[Any, ...]:
            held = self.cut(box)
            return held, values[held[1]] if isinstance(values, np.ndarray) else values

        return tensor.mapped(_replace, cut)

    def hidden(self, tensor: BlockedTensor) -> BlockedTensor:
        """The tensor with gaps at the held-out places, or zeros if it is sparse with zeros."""
        training = self.replaced(tensor, np.nan)
        if not tensor.is_sparse:
            training.accept_gaps()
        return training


def held_in(block: Array | Entries, held: tuple[Any, Any] | None) -> Any:
    """An index of the held-out ones among a block's values."""
    if held is None:
        return (np.empty(0, np.intp),) * (1 if isinstance(block, Entries) else block.ndim)
    if not isinstance(block, Entries):
        return held[0]
    tickets, share = held
    drawn = np.zeros(len(block.data), np.uint32)
    for own, index in zip(tickets, block.coords):
        drawn += own[index]
    return drawn < share * _TICKETS


def _replace(block: Array | Entries, held: tuple[Any, Any], values: Any) -> Array | Entries:
    places = held_in(block, held)
    if isinstance(block, Entries):
        return cells.keep(block, ~places)
    block = np.array(block, np.float64)
    block[places] = values
    return block
