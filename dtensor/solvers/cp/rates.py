"""What a sketching rate means for one tensor: how many fibres and chunks, at how much work."""

import math
from typing import NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.blocked.sketching import chunk_edges

PROJECTIONS = ("srht", "gaussian", "countsketch")
"""The sketches that mix all fibres, and so read everything."""

_FEWEST, _MOST = 2, 2**14  # fibres per component; the most leave an excess error of 0.003%
_AGGRESSIVE, _SPAN = 40, 27  # the first default rate in fibres per component; the last over it
_CHUNK_POWER = 2 / 3  # a share `rate` of the fibres comes from `rate` to this power of the chunks

# Work is counted in entries streamed from memory, of which these are worth as much.
_STORED, _GATHERED, _PER_FLOP, _PER_ROW, _PER_MODE = 16, 8, 1 / 16, 100, 2**20
_FILLED = 4  # to put zeros in a tile's gaps


class Size(NamedTuple):
    """Of the sketch of one mode's problem."""

    fibres: int
    pencils: int
    whole: bool
    """Whether it would take every fibre, so that the mode is not sketched."""
    share: float
    """Of the data that it reads, about."""


def sketch_size(tensor: BlockedTensor, mode: int, rank: int, rate: float) -> Size:
    total = tensor.size // tensor.shape[mode]
    affordable = tensor.budget.room // (8 * (3 * rank + 4 * tensor.ndim))
    fibres = max(min(math.ceil(rate * total), _MOST * rank, affordable), _FEWEST * rank)
    available = math.prod(len(e) - 1 for m, e in enumerate(chunk_edges(tensor.source)) if m != mode)
    if rate == 1 or fibres >= total:
        return Size(total, available, True, 1.0)
    pencils = min(math.ceil(max(rate, fibres / total) ** _CHUNK_POWER * available), fibres)
    share = fibres / total if tensor.source.resident else pencils / available
    return Size(fibres, pencils, False, share)


def default_rates(shape: tuple[int, ...], rank: int) -> tuple[float, ...]:
    """Four rates in geometric progression, and 1.

    J fibres leave a mode's error about rank / 2J above its optimum, so the rates follow from the
    longest mode, which has the fewest. The first reads at most an eighth of an exact sweep.
    """
    fewest = math.prod(shape) // max(shape)
    low = min(_AGGRESSIVE * rank / fewest, (0.25 / len(shape)) ** (1 / _CHUNK_POWER))
    rates = np.geomspace(low, min(_SPAN * low, 0.5), 4)
    return (*(float(f"{rate:.2g}") for rate in rates), 1.0)


def work(tensor: BlockedTensor, rank: int, rate: float, sketch: str) -> float:
    """What a sweep costs in reads and flops, from shapes alone."""
    entries = tensor.source.nbytes if tensor.is_sparse else tensor.size
    whole = entries * ((1 if tensor.source.local else _STORED) + rank * _PER_FLOP)
    if tensor.has_gaps:
        whole += entries * (_FILLED + rank * _PER_FLOP)
    if rate == 1 and tensor.has_gaps:  # their pattern is multiplied with every pair of columns
        return 5 * whole + entries * rank**2 * _PER_FLOP + tensor.ndim * _PER_MODE
    if rate == 1:
        return 2 * whole + tensor.ndim * _PER_MODE / 4
    total = tensor.ndim * float(_PER_MODE)
    if tensor.is_sparse:  # finding a sample costs more than using every nonzero
        return total + 4 * (tensor.ndim + 1) * whole
    for mode, length in enumerate(tensor.shape):
        size = sketch_size(tensor, mode, rank, rate)
        formed = tensor.has_gaps and tensor.source.local and not tensor.source.resident
        if size.whole or sketch in PROJECTIONS or formed:
            total += whole
        else:
            total += size.fibres * (length * (_GATHERED + rank * _PER_FLOP) + rank * _PER_ROW)
            total += 0 if tensor.source.local else size.share * tensor.size * _STORED
    return total
