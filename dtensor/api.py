"""The two main calls: check the options, wrap the input, pick a solver."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dtensor import options
from dtensor.blocked import BlockedTensor
from dtensor.fitting import Controls, ConvergenceWarning, Fit
from dtensor.kernels.forms import Kruskal
from dtensor.models import CPModel, TuckerModel
from dtensor.solvers.cp.als import normalized
from dtensor.solvers.cp.choice import CP_METHODS, cp_solver
from dtensor.solvers.cp.degeneracy import cancelling
from dtensor.solvers.problem import CpProblem, TuckerProblem
from dtensor.solvers.tucker.bounded import FIRST_RANK
from dtensor.solvers.tucker.choice import TUCKER_METHODS, tucker_solver


class DegeneracyWarning(UserWarning):
    """CP components have grown large and cancel each other."""


def tucker(
    x: Any,
    rank: Any = None,
    *,
    max_error: float | None = None,
    method: Any = "auto",
    nonnegative: Any = False,
    init: Any = None,
    tol: float | None = None,
    max_sweeps: int | None = None,
    max_passes: float | None = None,
    memory: int | str | None = None,
    seed: int = 0,
    progress: bool | None = None,
    callback: Callable[[TuckerModel], Any] | None = None,
) -> TuckerModel:
    """Fit a Tucker model: a small core, times one orthonormal factor per mode.

    Parameters
    ----------
    x : array or path
        A dask, NumPy, memory-mapped, Zarr, h5py or xarray array of order 2 or more, or a path
        that `dtensor.open` reads. It is never changed, nor loaded whole unless it is small.
    rank : int, sequence or mapping
        One integer for all modes (capped at their sizes), one entry per mode, or a mapping from
        dimension name. `None`, or a name left out, leaves that mode uncompressed.
    max_error : float
        Instead of `rank`: a guaranteed bound on ‖X − model‖ / ‖X‖, met by as small a model as
        can be found.
    method : {"auto", "hosvd", "hooi", "one-pass"}
    init : model, (core, factors) or list of factors, optional
    tol : float, optional
        Stop when a sweep lowers the error by less than this share of it; 0 runs all
        `max_sweeps`. The default depends on the method.
    max_sweeps : int, optional
    max_passes : float, optional
        Read no more than this many times the data's size.
    memory : int or str, optional
        A budget for working memory, such as ``"4GB"``.
    seed : int
    progress : bool, optional
        By default a bar shows in a terminal or a notebook.
    callback : callable, optional
        Called with the model after each sweep. A true result stops the fit.

    Examples
    --------
    >>> import dtensor as dt
    >>> x, _ = dt.synthetic.tucker((60, 50, 40), (4, 3, 2), noise=0.1)
    >>> core, factors = dt.tucker(x, max_error=0.11)
    >>> core.shape
    (4, 3, 2)
    """
    if (rank is None) == (max_error is None):
        raise TypeError("Give either rank or max_error, and not both.")
    name, settings = options.method(method, TUCKER_METHODS)
    controls = Controls(tol, max_sweeps, max_passes, seed, memory, progress, callback)
    fit = Fit(x, "tucker", name, controls)
    tensor = fit.tensor
    core, factors = (None, None) if init is None else options.initial(init, tensor.shape)
    if max_error is None:
        ranks = options.tucker_ranks(rank, tensor.shape, fit.dims)
        _require_model(tensor, [r or n for r, n in zip(ranks, tensor.shape)], ranks)
        if factors is not None:
            options.check_widths(factors, ranks)
    else:
        max_error = _check_bound(max_error, tensor)
        first = FIRST_RANK if factors is None else [f if f is None else f.shape[1] for f in factors]
        ranks = options.tucker_ranks(first, tensor.shape, fit.dims)
    positive = options.modes(nonnegative, "nonnegative", tensor.ndim, fit.dims)
    problem = TuckerProblem(ranks, seed, max_error, factors, core, positive)
    model = fit.run(lambda: tucker_solver(tensor, problem, name, settings))
    if max_error is not None:
        _check_bound_met(model, max_error)
    return model


def cp(
    x: Any,
    rank: int,
    *,
    method: Any = "auto",
    nonnegative: Any = False,
    starts: int | None = None,
    init: Any = None,
    tol: float | None = None,
    max_sweeps: int | None = None,
    max_passes: float | None = None,
    memory: int | str | None = None,
    seed: int = 0,
    progress: bool | None = None,
    callback: Callable[[CPModel], Any] | None = None,
) -> CPModel:
    """Fit a CP model: a weighted sum of `rank` outer products.

    Parameters
    ----------
    x : array or path
    rank : int
    method : {"auto", "als"}
    starts : int, optional
        How many starts to try, keeping the best. By default "auto" tries up to four on a
        compressed copy, which costs no reads, and other methods try one.
    init : model, (weights, factors) or list of factors, optional
    tol, max_sweeps, max_passes, memory, seed, progress, callback
        As for `tucker`.

    Examples
    --------
    >>> import dtensor as dt
    >>> x, _ = dt.synthetic.cp((60, 50, 40), 3, noise=0.1)
    >>> round(dt.cp(x, 3).error, 2)
    0.1
    """
    rank = options.integer(rank, "rank")
    starts = None if starts is None else options.integer(starts, "starts")
    name, settings = options.method(method, CP_METHODS)
    controls = Controls(tol, max_sweeps, max_passes, seed, memory, progress, callback)
    fit = Fit(x, "cp", name, controls)
    tensor = fit.tensor
    _require_model(tensor, [tensor.ndim, rank, rank], [rank] * tensor.ndim)
    start = None if init is None else _cp_start(init, tensor.shape, rank)
    positive = options.modes(nonnegative, "nonnegative", tensor.ndim, fit.dims)
    problem = CpProblem(rank, seed, starts, start, positive)
    model = fit.run(lambda: cp_solver(tensor, problem, name, settings))
    if components := cancelling(model.form):
        warnings.warn(
            f"Components {components} have grown large and cancel each other, so they have no "
            "meaning one by one. The model as a whole is valid. Try a lower rank.",
            DegeneracyWarning,
            stacklevel=2,
        )
    return model


def _require_model(tensor: BlockedTensor, core: Sequence[int], ranks: Sequence[int | None]) -> None:
    entries = math.prod(core) + sum(r * n for r, n in zip(ranks, tensor.shape) if r)
    tensor.budget.require(8 * entries, "a model of this rank")


def _check_bound(max_error: Any, tensor: BlockedTensor) -> float:
    bound = options.number(max_error, "max_error")
    reach = max(10 * float(np.finfo(tensor.dtype).eps), 1e-14)
    if bound < reach:
        raise ValueError(
            f"max_error={bound:g} is below what a {tensor.dtype} model can guarantee, which is "
            f"{reach:.1e}."
        )
    if bound >= 1:
        raise ValueError(f"max_error is a relative error, so it must be below 1, not {bound:g}.")
    return bound


def _check_bound_met(model: TuckerModel, max_error: float) -> None:
    assert model.report is not None
    reached = model.report.error_estimate if model.error is None else model.error
    if reached is not None and reached > max_error:
        reason = model.report.stop_reason
        message = (
            f"The fit stopped ({reason}) at error {reached:.3g}, above max_error={max_error:g}."
        )
        if reason != "callback":
            raise ValueError(f"{message} Raise that limit, or max_error.")
        warnings.warn(message, ConvergenceWarning, stacklevel=3)


def _cp_start(init: Any, shape: Sequence[int], rank: int) -> Kruskal:
    weights, factors = options.initial(init, shape)
    options.check_widths(factors, [rank] * len(shape))
    if weights is not None and weights.shape != (rank,):
        raise ValueError(f"The weights of init have shape {weights.shape}, but need ({rank},).")
    arrays = [np.asarray(f) for f in factors]
    if weights is None:
        return normalized(arrays)
    start = normalized([arrays[0] * np.where(weights < 0, -1, 1), *arrays[1:]])
    return Kruskal(start.weights * np.abs(weights), start.factors)
