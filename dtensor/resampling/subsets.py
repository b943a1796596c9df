"""Fits to some of a tensor's slices, and the pairing of their components."""

import inspect
from collections.abc import Collection
from functools import reduce
from typing import Any

import numpy as np

from dtensor.analysis.diagnostics import factor_match_score
from dtensor.analysis.weighted import parts
from dtensor.api import cp
from dtensor.formats.canonical import unit_columns
from dtensor.formats.units import Preprocessing
from dtensor.formats.weights import Weighting
from dtensor.io import as_dask
from dtensor.kernels.gaps import with_nan
from dtensor.kernels.products import Array
from dtensor.models import CPModel
from dtensor.run.job import Job


class Subsets:
    """A job's data, read once and kept if there is room, to be cut along `mode`."""

    def __init__(self, job: Job, mode: int, weights: Weighting) -> None:
        source, self.labels, self.mode, self.weights = job.tensor.source, job.labels, mode, weights
        fetched = not source.local and source.nbytes <= job.tensor.budget.room
        self.is_copy = fetched or (source.local and job.tensor.is_small)
        """Whether further reads count as none, as for a fit that keeps a small tensor."""
        self.array = source.array if source.local else as_dask(source.array)
        if fetched:
            self.array = self.array.compute()
        if isinstance(self.array, np.ndarray):
            self.array = with_nan(self.array)

    def fit(
        self, rows: Array, rank: int, units: Preprocessing | None = None, **options: Any
    ) -> CPModel:
        """To those slices, in the given `units`."""

        def cut(array: Any) -> Any:
            return (
                array
                if array.shape[self.mode] == 1
                else array[(slice(None),) * self.mode + (rows,)]
            )

        x = cut(self.array)
        if units is not None and units.offset is not None:
            x = x - cut(units.offset)
        if units is not None and units.scale is not None:
            x = x / cut(np.where(units.scale > 0, units.scale, np.inf))
        if self.labels is not None:
            x = self.labels.taking(self.mode, rows).label_tensor(x)
        weight = reduce(np.multiply, map(cut, parts(self.weights)), self.weights.peak)
        return cp(x, rank, weight=weight if np.ndim(weight) or weight != 1 else None, **options)


def check_options(given: Collection[str], refused: Collection[str], call: str) -> None:
    """Before any read: those that are handed on must be options of `cp` that suit many fits."""
    allowed = {*inspect.signature(cp).parameters} - {"x", "rank", "checkpoint", *refused}
    for name in given:
        if name not in allowed:
            raise TypeError(
                f"{call} takes no {name}. It hands on to cp: {', '.join(sorted(allowed))}."
            )


def aligned_with(reference: CPModel, model: CPModel, mode: int) -> tuple[CPModel, Array]:
    """`model` in the order and signs of `reference`, judged by all modes but `mode`.

    Also each component's congruence: the product of its columns' cosines in those modes.
    """
    _, (_, order) = factor_match_score(
        reference.form, model.form, weights=False, skip=mode, return_matching=True
    )
    factors = [f[:, order] for f in model.factors]
    cosines = np.ones((model.ndim, len(order)))
    for other in (m for m in range(model.ndim) if m != mode):
        ours, theirs = (unit_columns(f)[0] for f in (reference.factors[other], factors[other]))
        cosines[other] = np.vecdot(ours, theirs)
    signs = np.where(cosines < 0, -1, 1)
    # An odd sign goes to `mode` if that may have one, or else back to the least sure column.
    doubts = np.where(cosines < 0, cosines, -np.inf)
    carrier = doubts.argmax(axis=0) if mode in model.nonnegative else mode
    signs[carrier, np.arange(len(order))] *= signs.prod(axis=0)
    factors = [f * each.astype(model.dtype) for f, each in zip(factors, signs)]
    congruence = np.abs(cosines.prod(axis=0)).clip(max=1)
    return CPModel(model.weights[order], factors, **model._context()), congruence
