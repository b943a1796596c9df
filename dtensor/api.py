"""The two main calls: check the options, wrap the input, pick a solver."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dtensor import options
from dtensor.blocked import BlockedTensor
from dtensor.fitting import Controls, ConvergenceWarning, Fit
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array
from dtensor.models import CPModel, TuckerModel
from dtensor.solvers.cp.als import normalized
from dtensor.solvers.cp.choice import CP_METHODS, cp_solver
from dtensor.solvers.cp.degeneracy import cancelling
from dtensor.solvers.cp.updates import Penalties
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
    ridge: float | None = None,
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
    positive = fit.modes(nonnegative, "nonnegative")
    ridge = None if ridge is None else options.number(ridge, "ridge")
    fit.require(nonnegative=positive, max_error=max_error, init=factors, ridge=ridge)
    problem = TuckerProblem(ranks, seed, max_error, factors, core, positive, ridge)
    model = fit.run(lambda tensor: tucker_solver(tensor, problem, name, settings))
    if max_error is not None:
        _check_bound_met(model, max_error)
    return model


def cp(
    x: Any,
    rank: int,
    *,
    method: Any = "auto",
    nonnegative: Any = False,
    ridge: float | None = None,
    l1: float | Mapping[Any, float] = 0.0,
    fixed: Any = None,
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
    given = _fixed_factors(fixed, start, fit, rank)
    penalties = Penalties(
        nonnegative=tuple(m for m in fit.modes(nonnegative, "nonnegative") if m not in given),
        fixed=tuple(given),
        ridge=None if ridge is None else options.number(ridge, "ridge"),
        l1=_per_mode(l1, "l1", fit),
    )
    fit.require(nonnegative=penalties.nonnegative, fixed=given, ridge=ridge, l1=any(penalties.l1))
    problem = CpProblem(rank, seed, starts, start, penalties, given)
    model = fit.run(lambda tensor: cp_solver(tensor, problem, name, settings))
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


def _per_mode(value: Any, name: str, fit: Fit) -> tuple[float, ...]:
    """One number for all modes, or a mapping from some modes to theirs."""
    if not isinstance(value, Mapping):
        return (options.number(value, name),) * fit.tensor.ndim
    numbers = {m: options.number(v, name) for key, v in value.items() for m in fit.modes(key, name)}
    return tuple(numbers.get(mode, 0.0) for mode in range(fit.tensor.ndim))


def _fixed_factors(fixed: Any, start: Kruskal | None, fit: Fit, rank: int) -> dict[int, Array]:
    """From a mapping of modes to factors, or from modes whose factors `init` holds."""
    shape = fit.tensor.shape
    if isinstance(fixed, Mapping):
        given = {mode: f for key, f in fixed.items() for mode in fit.modes(key, "fixed")}
    elif (modes := fit.modes(fixed, "fixed")) and start is None:
        raise ValueError("fixed names modes, so it needs init. Or map each mode to its factor.")
    else:
        given = {mode: start.factors[mode] for mode in modes if start is not None}
    if len(given) == len(shape):
        raise ValueError("fixed covers every mode, which leaves nothing to fit.")
    for mode, factor in given.items():
        given[mode] = factor = np.array(factor, np.float64)
        if factor.shape != (shape[mode], rank) or not np.isfinite(factor).all():
            raise ValueError(
                f"The fixed factor of {options.mode_name(mode, fit.dims)} must be finite and of "
                f"shape {(shape[mode], rank)}, and its shape is {factor.shape}."
            )
    return {mode: normalized([factor]).factors[0] for mode, factor in given.items()}
