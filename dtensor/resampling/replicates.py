"""The bootstrap of a CP model, over the slices of one mode."""

import math
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr, stdtrit
from tqdm.auto import tqdm

from dtensor import options
from dtensor.analysis import absent, plot, weighted
from dtensor.blocked import as_blocked
from dtensor.kernels.forms import take
from dtensor.kernels.products import Array
from dtensor.models import CPModel
from dtensor.options import Seed, TensorLike
from dtensor.resampling.shared import shared_fits
from dtensor.resampling.subsets import Subsets, aligned_with, check_options
from dtensor.run.cautions import OverfitWarning, UnobservedWarning
from dtensor.run.progress import interactive

_FROM_THE_MODEL = ("center", "scale", "init", "starts")


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap:
    """Replicates of a CP model, with its order and signs. The first axis runs over them.

    Attributes
    ----------
    model : CPModel
    mode : int
        The one that was resampled.
    factors : list of ndarray
        Of shape (n, I, rank), and `None` for `mode`, where each replicate has other slices.
    weights : ndarray
        Of shape (n, rank).
    congruence : ndarray
        Of shape (n, rank): the product of each component's cosines with the model's. Where it is
        often low, the component is not determined, and its intervals mean little.
    passes : float
        The data read, divided by its size.
    """

    model: CPModel
    mode: int
    factors: list[Array | None]
    weights: Array
    congruence: Array
    passes: float

    def interval(self, mode: Hashable = None, level: float = 0.95) -> tuple[Any, Any]:
        """The lower and upper limits for each entry of one factor, or by default for the weights.

        They are percentiles, widened as Student's t is for few slices, and labelled if the
        model is. Each holds for its own entry, and not for all at once.
        """
        if not 0 < options.number(level, "level") < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level}.")
        number = None if mode is None else self.model._mode(mode)
        values = self.weights if number is None else self.factors[number]
        if values is None:
            raise ValueError(
                "That mode was resampled, so the replicates hold different slices of it. Ask for "
                "another mode, or resample another."
            )
        count = self.model.shape[self.mode]
        tail = ndtr(math.sqrt(count / (count - 1)) * stdtrit(count - 1, (1 - level) / 2))
        quantile = np.nanquantile if np.isnan(values).any() else np.quantile
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # rows of NaN
            low, high = quantile(values, [tail, 1 - tail], axis=0, method="weibull")
        if number is None or (labels := self.model.labels) is None:
            return low, high
        return labels.label_factor(low, number), labels.label_factor(high, number)

    def plot(self, level: float = 0.95) -> Any:
        """Draw the model's factors with their intervals, and return the axes."""
        modes = [mode for mode in range(self.model.ndim) if mode != self.mode]
        return plot.intervals(self.model, {mode: self.interval(mode, level) for mode in modes})

    def __repr__(self) -> str:
        typical = np.median(self.congruence, axis=0).round(3).tolist()
        return (
            f"Bootstrap(n={len(self.weights)}, mode={self.mode}, passes={self.passes:.3g}, "
            f"median congruence={typical})"
        )


def bootstrap(
    model: CPModel,
    x: TensorLike,
    mode: Hashable = 0,
    n: int = 200,
    *,
    weight: TensorLike | None = None,
    memory: int | str | None = None,
    seed: Seed = 0,
    progress: bool | None = None,
    **fitting: Any,
) -> Bootstrap:
    """Refit a CP model to `n` samples of its slices, drawn with replacement.

    The slices must be independent. The replicates have the model's loss, weights and
    non-negativity, and its very offsets and scales.

    Least-squares fits of complete data share one compression, made in three passes, or else their
    passes. Any other replicate is a fit of its own. Data that fits a quarter of `memory` is read
    only once.

    Parameters
    ----------
    model : CPModel
    x : array or path
        The data that it was fitted to.
    mode : int or str
        The mode of the samples.
    n : int
    weight, memory, seed, progress
        As for `cp`.
    **fitting
        Options of `cp` that the fit had and a model does not keep: `constraints`, `ridge`, `l1`
        or `fixed`.

    Examples
    --------
    >>> import dtensor as dt
    >>> x, _ = dt.synthetic.cp((40, 30, 20), 3, noise=0.1)
    >>> low, high = bootstrap(dt.cp(x, 3), x, mode=0, n=100).interval(1)
    >>> low.shape, bool(np.all(low < high))
    ((30, 3), True)
    """
    if not isinstance(model, CPModel):
        raise TypeError(
            f"bootstrap takes a CPModel, not a {type(model).__name__}. Tucker factors can be "
            "rotated freely, so their entries have no intervals."
        )
    check_options(fitting, _FROM_THE_MODEL, "bootstrap")
    if model.loss is not None and "loss" not in fitting:
        absent.required(model.loss)
    mode, n = model._mode(mode), options.integer(n, "n", 2)
    if (count := model.shape[mode]) < 3:
        raise ValueError(f"Resampling needs at least 3 slices, and this mode has {count}.")
    job, weights = weighted.against(model, x, weight, memory)
    kept = 8 * n * (model.size + count)
    job.tensor.budget.require(kept, "the replicates", "ask for fewer")
    draws = np.sort(np.random.default_rng(options.seed(seed)).integers(count, size=(n, count)))
    subsets = Subsets(job, mode, weights)
    tensor = (
        as_blocked(subsets.array, options.memory_bytes(memory)) if subsets.is_copy else job.tensor
    )

    shared = not fitting and model.loss is None and weights.rest is None
    fits = shared_fits(model, tensor, weights, mode, draws) if shared else None
    fits = fits or _separate_fits(model, subsets, draws, memory=memory, **fitting)
    factors = [None if m == mode else np.empty((n, *f.shape)) for m, f in enumerate(model.factors)]
    sizes, congruence, passes = np.empty((n, model.rank)), np.empty((n, model.rank)), 0.0
    shown = interactive() if progress is None else progress
    for b, fit in enumerate(tqdm(fits, "bootstrap", n, leave=False, disable=not shown)):
        replicate, congruence[b] = aligned_with(model, fit, mode)
        sizes[b], passes = replicate.weights, passes + (fit.report.passes if fit.report else 0)
        for other, stack in enumerate(factors):
            if stack is not None:
                stack[b] = replicate._observed_factor(other)
    passes = 1.0 if subsets.is_copy else round(passes + tensor.meter.passes, 9)
    return Bootstrap(model, mode, factors, sizes, congruence, passes)


def _separate_fits(
    model: CPModel, subsets: Subsets, draws: Array, **fitting: Any
) -> Iterator[CPModel]:
    # A replicate differs little from its start, so the usual tolerance would stop it part way.
    tol = min(max(0.01 / math.prod(model.shape), 1e-8), 1e-5)
    own = {"nonnegative": model.nonnegative, "loss": model.loss or "squared", "tol": tol}
    for rows in draws:
        start = tuple(take(model.form, {subsets.mode: rows}))
        with warnings.catch_warnings():
            for kind in UnobservedWarning, OverfitWarning:  # the model's own fit has given them
                warnings.simplefilter("ignore", kind)
            fit = subsets.fit(
                rows, model.rank, model.preprocessing, init=start, progress=False, **own | fitting
            )
        yield fit
