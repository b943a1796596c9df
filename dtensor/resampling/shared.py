"""Least-squares replicates that share their reads.

Drawing a slice k times is the same as scaling it by √k. So a replicate's products with the data
are the data's own, with scaled rows, and one product serves a whole stack of replicates.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dtensor.analysis import weighted
from dtensor.blocked import BlockedTensor, serial_blas
from dtensor.blocked.totals import Tile, totals
from dtensor.formats.units import times_rows
from dtensor.formats.weights import Weighting
from dtensor.kernels import cells
from dtensor.kernels.dense import Modes
from dtensor.kernels.forms import Kruskal, in_double
from dtensor.kernels.products import Array
from dtensor.models import CPModel
from dtensor.objectives.constraints import NonNegative
from dtensor.objectives.penalties import Penalties
from dtensor.resampling.views import compressed
from dtensor.run.cautions import ConvergenceWarning
from dtensor.solvers.cp.als import Als, normalized
from dtensor.solvers.cp.gauss_newton import GaussNewton
from dtensor.solvers.descent import Momentum, Step, Walk, stacked, take, unstacked
from dtensor.solvers.target import Target

_COPIES = 30  # of its factors, that a step holds for each replicate
_MOST_NEWTON_STEPS, _MOST_SWEEPS = 100, 1000
_FEW = 0.05  # of the replicates; so few that stop early hardly move an interval
_LEFT = 1e-3  # of the noise's variance: a replicate moves by about that variance per parameter


def shared_fits(
    model: CPModel, tensor: BlockedTensor, weights: Weighting, mode: int, draws: Array
) -> Iterator[CPModel] | None:
    """A model for each row of `draws`, or `None` if the data has gaps."""
    tensor, roots = weighted.as_fitted(model, tensor, weights)
    if tensor.has_gaps:
        return None
    (squares, missing), unit = totals(tensor, _squares, [[(mode,)], [()]])
    if missing.any():
        return None
    tensor.scale, tensor.checks_range = unit, False
    start: Any = times_rows(in_double(model.form), roots).times(unit)
    with serial_blas():
        views = compressed(tensor, start, mode)
    shrinkage = model.report.details.get("shrinkage", [0])[-1] if model.report else 0
    penalties = Penalties(dict.fromkeys(model.nonnegative, NonNegative()), shrinkage=shrinkage or 0)
    inverses = {m: np.divide(1, r, out=0 * r, where=r > 0) for m, r in roots.items()}

    def fits() -> Iterator[CPModel]:
        size = max(tensor.budget.workspace // (8 * _COPIES * model.size), 1)
        for batch in np.array_split(draws, math.ceil(len(draws) / size)):
            counts = np.array([np.bincount(rows, minlength=len(rows)) for rows in batch])
            drawn = _Drawn(views or tensor, mode, counts, squares.ravel())
            with serial_blas():
                ends = _descend(drawn, _starts(start, mode, counts), penalties)
                if views and not views.stand_for(ends):
                    ends = _descend(replace(drawn, data=tensor), ends, penalties)
            for end in unstacked(ends):
                sizes, factors = normalized(list[Any](times_rows(end, inverses).factors))
                yield CPModel(end.weights * sizes / unit, factors, unobserved=model.unobserved)

    return fits()


def _squares(tile: Tile) -> list[Any]:
    gaps = np.broadcast_to(0, tile.values.shape) if tile.seen.all() else ~tile.seen
    return [cells.Squares(tile.values), gaps]


@dataclass
class _Drawn:
    """A stack of resampled tensors. Each meets only the columns of its own model."""

    data: Any
    mode: int
    counts: Array
    """How often each replicate has drawn each slice."""
    squares: Array
    """Of each slice."""

    has_gaps, is_free = False, True
    is_sparse = True  # asks the dimension tree for one mode at a time

    def __post_init__(self) -> None:
        self.shape, self.budget = self.data.shape, self.data.budget
        self.ndim = len(self.shape)

    def mttkrp(self, factors: Sequence[Array], keeps: Sequence[Modes]) -> list[Array]:
        rank = factors[0].shape[1] // len(self.counts)
        roots = np.repeat(np.sqrt(self.counts.T), rank, axis=1)
        factors = [f * roots if m == self.mode else f for m, f in enumerate(factors)]
        products = self.data.mttkrp(factors, keeps)
        return [p * roots if kept == (self.mode,) else p for p, kept in zip(products, keeps)]


class _Stack(Target):
    """Each model has its own data, and so its own total. Distances never take a read."""

    tensor: Any

    def total(self) -> Any:
        return self.tensor.counts @ self.tensor.squares * (1 + 1e-10)  # keeps distances positive

    def subtracts(self, distance: float, model: Any = None) -> bool:
        return True

    def doubt(self, distance: float) -> Any:
        return 1e-15 * self.total()


def _starts(model: Kruskal, mode: int, counts: Array) -> Kruskal:
    factors = [np.broadcast_to(f, (len(counts), *f.shape)) for f in model.factors]
    factors[mode] = factors[mode] * np.sqrt(counts)[..., None]
    sizes, units = normalized(factors)
    return Kruskal(sizes * model.weights, units)


def _descend(drawn: _Drawn, starts: Kruskal, penalties: Penalties) -> Kruskal:
    """Each replicate drops out of the stack once it has converged."""
    count = len(drawn.counts)
    walk, numbers = Walk.start(starts), np.arange(count)
    tensor: Any = replace(drawn)
    target, tol = _Stack.of(tensor), max(_LEFT / math.prod(drawn.shape), 1e-11)
    step: Step = Momentum(Als(target, penalties))
    if penalties.smooth:
        step = GaussNewton(target, penalties.shrinkage)
    ends: dict[int, Kruskal] = {}
    for _ in range(_MOST_NEWTON_STEPS if penalties.smooth else _MOST_SWEEPS):
        walk = step(walk)
        if (over := walk.change < tol).any():
            ends |= zip(numbers[over], unstacked(take(walk, over).form))
            walk, numbers = take(walk, ~over), numbers[~over]
            tensor.counts = drawn.counts[numbers]
        if over.all():
            break
    else:
        ends |= zip(numbers, unstacked(walk.form))
    if len(numbers) > _FEW * count:
        warnings.warn(
            f"{len(numbers)} of {count} replicates did not converge, so the intervals may be too "
            "narrow. Some components are poorly determined; try a lower rank.",
            ConvergenceWarning,
            stacklevel=5,
        )
    return stacked([ends[number] for number in range(count)])
