"""A first pass over stored data that may be the last.

Some modes take their bases from a sample, and the pass contracts those. The others are fitted on
the view, so the model's error is exact. White noise turns a basis from m fibres enough to add a
share r/2m to that error.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.blocked.pencils import Draw
from dtensor.blocked.sampling import MOST_SHARE
from dtensor.kernels.dense import Modes
from dtensor.kernels.products import Array, energy
from dtensor.kernels.subspaces import improve, orthonormal, outside, power_step, widen
from dtensor.solvers import costs
from dtensor.solvers.driver import can_subtract
from dtensor.solvers.tucker.schedule import pass_cost, view_bytes
from dtensor.solvers.tucker.truncation import Ranks, compressed

_LOSS = 3e-4  # of the error, that a sample aims to leave
_ENOUGH = 8e-4  # and that it must, for a fit to end in one read
_SHARE = 0.19  # of the data, that it may read for that
_FLAT = 1.15  # the fall over a few directions of white noise


class Plan(NamedTuple):
    modes: Modes
    """That the sample gives bases for, and the pass contracts."""
    draws: list[Draw]

    @property
    def reads(self) -> float:
        return sum(draw.reads for draw in self.draws)

    def loss(self, ranks: Ranks) -> float:
        """Of the error, under white noise."""
        pairs = [(mode, draw) for draw in self.draws for mode in draw.modes]
        return sum((ranks[m] or 0) / draw.fibres(m) for m, draw in pairs) / 2


def plan(tensor: BlockedTensor, ranks: Ranks, widths: Ranks) -> Plan | None:
    """`None` if no sample will do, or if a second pass would cost no read."""
    if not tensor.is_read_anew or tensor.has_gaps:
        return None
    widest, plans = max(w or 0 for w in widths), list[Plan]()

    def sampled(modes: Modes, most: float) -> Plan:
        fibres = math.ceil(sum(ranks[mode] or 0 for mode in modes) / 2 / _LOSS)
        return Plan(modes, tensor.draws(modes, fibres, most))

    def cost(each: Plan) -> tuple[bool, float]:
        sample = each.reads * costs.reading(tensor, 3 * widest)
        return each.loss(ranks) > _ENOUGH, pass_cost(tensor, widths, each.modes) + sample

    order = [m for m in compressed(ranks) if sampled((m,), 0).reads <= MOST_SHARE]
    order.sort(key=lambda mode: cost(sampled((mode,), _SHARE)))
    for count in range(1, min(len(order), tensor.ndim - 1) + 1):
        for last in order[count - 1 :]:
            modes = tuple(sorted([*order[: count - 1], last]))
            if view_bytes(tensor, widths, modes) <= tensor.budget.room:
                plans.append(sampled(modes, _SHARE))
    plans = [each for each in plans if each.reads <= MOST_SHARE]
    if not plans:
        return None
    best = min(plans, key=cost)
    best = sampled(best.modes, _SHARE / 2) if cost(best)[0] else best
    # A sample must not take the place of a second pass.
    allows = tensor.meter.allows
    return best if allows(1 + best.reads) and allows(2) == allows(2 + best.reads) else None


class Sample:
    """What has been drawn: for each mode, columns with its fibres' directions and strengths."""

    def __init__(self, tensor: BlockedTensor, rng: np.random.Generator) -> None:
        self.tensor, self.rng, self.reads = tensor, rng, 0.0
        self.columns: dict[int, Array] = {}

    def add(self, chosen: Plan, widths: Ranks) -> None:
        self.reads += chosen.reads
        for draw in chosen.draws:
            width = max(widths[mode] or 0 for mode in draw.modes)
            spectra, total = self.tensor.spectra(draw, width, self.rng)
            for mode, columns in zip(draw.modes, spectra):
                self.columns[mode] = np.hstack([self.columns.get(mode, columns[:, :0]), columns])
                if total and not can_subtract(self.tensor, 1 - energy(columns) / total):
                    self.tensor.require_double()

    def add_rest(self, modes: Modes, widths: Ranks) -> None:
        """As much more as may be read, since real data differs from place to place."""
        tensor, left = self.tensor, _SHARE - self.reads
        more = Plan(modes, tensor.draws(modes, tensor.size, left))
        if more.reads <= left and tensor.meter.allows(2 + more.reads):
            self.add(more, widths)

    def basis(self, mode: int, width: int) -> Array:
        columns = self.columns[mode]
        strongest = columns[:, np.argsort(-np.square(columns).sum(axis=0))[:width]]
        start = widen(orthonormal(power_step(columns, strongest)), width, self.rng)
        return improve(columns, start, width, 1e-4 * energy(outside(columns, start)))

    def is_clear(self, bases: Mapping[int, Array], ranks: Ranks) -> bool:
        """Whether what lies beyond the ranks is weak, or as flat as noise."""
        for mode, basis in bases.items():
            squares, rank = np.square(basis.T @ self.columns[mode]).sum(axis=1), ranks[mode] or 0
            weakest, beyond = squares[rank - 1], squares[rank:].max(initial=0)
            flat = (beyond if weakest > 2 * beyond else weakest) <= _FLAT * squares[-1]
            if beyond > weakest / 10 and not flat:
                return False
        return True
