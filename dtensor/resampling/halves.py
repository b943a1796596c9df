"""Split-half analysis: do two halves of the samples agree?"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtensor import options
from dtensor.analysis import plot
from dtensor.formats.weights import Weighting, weighting
from dtensor.kernels.products import Array
from dtensor.models import CPModel
from dtensor.options import Seed, TensorLike
from dtensor.resampling.subsets import Subsets, aligned_with, check_options
from dtensor.run.job import Job


@dataclass(frozen=True, eq=False, repr=False)
class SplitHalf:
    """What `split_half` found.

    Attributes
    ----------
    congruence : ndarray
        Of shape (splits, rank): the product of the cosines between the two halves' columns, over
        all modes but the split one.
    models : tuple of pairs of CPModel
        For each split. All have the order and signs of the very first.
    rows : tuple of pairs of ndarray
        The slices that each was fitted to.
    mode : int
    """

    congruence: Array
    models: tuple[tuple[CPModel, CPModel], ...]
    rows: tuple[tuple[Array, Array], ...]
    mode: int

    @property
    def score(self) -> float:
        """The mean congruence, from 0 to 1. It falls once a component fits only its own half."""
        return float(self.congruence.mean())

    def plot(self) -> Any:
        """Draw all halves' factors over each other, and return the axes."""
        return plot.halves([model for pair in self.models for model in pair], self.mode)

    def __repr__(self) -> str:
        worst = self.congruence.min(axis=0).round(3).tolist()
        return f"SplitHalf(score={self.score:.3f}, splits={len(self.models)}, worst={worst})"


def split_half(
    x: TensorLike,
    rank: int,
    mode: Hashable = 0,
    *,
    splits: int = 3,
    weight: TensorLike | None = None,
    memory: int | str | None = None,
    seed: Seed = 0,
    **fitting: Any,
) -> SplitHalf:
    """Fit CP models to two random halves of the slices, and compare their other factors.

    The fits share nothing, not even a start, so components that agree belong to the population.
    Data that fits a quarter of `memory` is read once, and other data by every fit.

    Parameters
    ----------
    x : array or path
    rank : int
    mode : int or str
        The mode of the samples.
    splits : int
        How many times to split.
    weight, memory, seed, **fitting
        As for `cp`.

    Examples
    --------
    >>> import dtensor as dt
    >>> x, _ = dt.synthetic.cp((40, 30, 20), 3, noise=0.1)
    >>> split_half(x, 3, mode=0, splits=1).score > 0.99
    True
    """
    check_options(fitting, ["init"], "split_half")
    rank, splits = options.integer(rank, "rank"), options.integer(splits, "splits")
    rng, job = np.random.default_rng(options.seed(seed)), Job(x, "split_half", memory)
    (mode,) = job.modes([mode], "mode")
    if (count := job.tensor.shape[mode]) < 4:
        raise ValueError(f"Splitting needs at least 4 slices, and this mode has {count}.")
    weights = Weighting() if weight is None else weighting(weight, job.tensor, job.labels)
    subsets = Subsets(job, mode, weights)

    models, rows, congruence = list[Any](), list[Any](), []
    for _ in range(splits):
        rows.append(tuple(map(np.sort, np.array_split(rng.permutation(count), 2))))
        first, second = (
            subsets.fit(half, rank, memory=memory, seed=rng, **fitting) for half in rows[-1]
        )
        first = aligned_with(models[0][0], first, mode)[0] if models else first
        second, found = aligned_with(first, second, mode)
        models.append((first, second))
        congruence.append(found)
    return SplitHalf(np.array(congruence), tuple(models), tuple(rows), mode)
