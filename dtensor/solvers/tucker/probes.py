"""What another pass would gain, as the last one shows it.

Probes are random columns beside a basis that the pass contracts with. A model leans on them as far
as the basis lacks its directions, and they are a fair sample of all that lies outside that basis.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, unfold
from dtensor.kernels.subspaces import leading, widen
from dtensor.solvers import costs
from dtensor.solvers.driver import relative_gain
from dtensor.solvers.tucker.truncation import Ranks, compressed, rotate

COUNT = 4
_DISTINCT = 3  # times the strongest direction beyond the ranks; a weaker one is no component


class Left(NamedTuple):
    gain: float
    """The share of the error that updating the probed modes would gain."""
    event: float
    """The share that a component could gain which their bases lack, if it would enter the model."""
    turn: float
    """The largest squared angle through which a distinct direction would turn."""


def with_probes(basis: Array, rank: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """The basis with probes in its last places beyond `rank`, and those probes."""
    width = basis.shape[1]
    count = 0 if width == len(basis) else max(min(COUNT, width - rank), 0)
    basis = widen(basis[:, : width - count], width, rng)
    return basis, basis[:, width - count :]


def spare_in_order(wide: Tucker, ranks: Ranks) -> Tucker:
    """The same model, with each mode's strongest spare direction first among those."""
    rotations: list[Any] = [rank and np.eye(size) for rank, size in zip(ranks, wide.core.shape)]
    for mode in compressed(ranks):
        if len(rest := unfold(wide.core, mode)[ranks[mode] :]):
            rotations[mode][-len(rest) :, -len(rest) :] = leading(rest, len(rest))
    return rotate(wide, rotations)


def left_to_gain(
    tensor: BlockedTensor,
    wide: Tucker,
    ranks: Ranks,
    probes: Mapping[int, Array],
    error: float,
    sampled: bool,
) -> Left:
    """For a model with its `spare_in_order`. Bases that were `sampled` may lack anything."""
    kept, modes = wide.core[tuple(map(slice, ranks))], compressed(ranks)
    strengths = {mode: np.square(unfold(kept, mode)).sum(axis=1) for mode in modes}
    beyond = (unfold(wide.core, mode)[kept.shape[mode] :][:1] for mode in modes)
    event = spare = max(float(np.vdot(row, row)) for row in beyond)
    gain = turn = 0.0
    for mode, columns in probes.items():
        factor, distinct = np.asarray(wide.factors[mode]), strengths[mode] > _DISTINCT * spare
        length, width = factor.shape
        if width == length:
            continue
        if not columns.size:
            return Left(math.inf, 0.0, 0.0)
        leaning = np.square(columns.T @ factor[:, : len(distinct) + 1]).mean(axis=0)
        *angles, next_angle = leaning * (length - width)
        gain += float(np.dot(angles, strengths[mode] * (distinct | (not sampled))))
        turn = max(turn, np.max(angles, where=distinct, initial=0))
        # What a basis lacks is seen only by chance, and so looks this much weaker.
        event *= length / (width - np.count_nonzero(distinct)) if sampled else 1 + next_angle
    distance, weakest = error**2 * tensor.energy, min(map(min, strengths.values()))
    # So few columns can show a thirtieth of their due. Noise shows more than any event below it.
    margin = 1 if not sampled else 30 if spare > 2 * costs.noise(tensor, distance) else 2
    enters = min(margin * event, 1.2 * distance) > (weakest if sampled else max(weakest, 2 * spare))
    event = min(event, distance) * enters
    return Left(relative_gain(tensor, gain, error), relative_gain(tensor, event, error), turn)
