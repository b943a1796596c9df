"""From the arguments of `tucker` and `cp` to a problem for a solver, before any read."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dtensor import options
from dtensor.blocked import BlockedTensor
from dtensor.formats.matching import is_pair, matched_factor, matched_model
from dtensor.formats.peers import unwrap
from dtensor.io.extras import is_from
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array
from dtensor.objectives import CONSTRAINTS, as_loss
from dtensor.objectives.constraints import Constraint, NonNegative
from dtensor.objectives.losses import Loss
from dtensor.objectives.penalties import Penalties
from dtensor.objectives.pinned import Pinned
from dtensor.run.fitting import Fit
from dtensor.solvers.cp.als import normalized
from dtensor.solvers.problem import CpProblem, TuckerProblem
from dtensor.solvers.tucker.bounded import FIRST_RANK
from dtensor.solvers.tucker.truncation import core_shape

_HIGHEST_RANK = 256  # above the tensor's own; steps take the cube of the rank, whatever the data


def tucker_problem(
    fit: Fit, rank: Any, max_error: Any, init: Any, nonnegative: Any, ridge: Any, loss: Any
) -> TuckerProblem:
    if (rank is None) == (max_error is None):
        raise TypeError("Give either rank or max_error, and not both.")
    tensor = fit.tensor
    core, factors = (None, None) if init is None else _initial(init, fit)
    if max_error is None:
        ranks = options.tucker_ranks(rank, tensor.shape, fit.dims)
        _require_model(tensor, core_shape(ranks, tensor.shape), ranks)
        if factors is not None:
            _check_widths(factors, ranks)
    else:
        max_error = _check_bound(max_error, tensor)
        first = FIRST_RANK if factors is None else [f if f is None else f.shape[1] for f in factors]
        ranks = options.tucker_ranks(first, tensor.shape, fit.dims)
    if core is not None and core.shape != (needed := tuple(core_shape(ranks, tensor.shape))):
        raise ValueError(f"The core of init has shape {core.shape}, but needs {needed}.")
    positive = _nonnegative(nonnegative, loss := as_loss(loss), fit)
    ridge = None if ridge is None else options.number(ridge, "ridge")
    fit.require(loss=loss, max_error=max_error, ridge=ridge)
    # Other losses have their own solver, which takes non-negative factors with any data.
    fit.require(nonnegative=positive and not loss, init=factors)
    return TuckerProblem(ranks, fit.seed, max_error, factors, core, positive, ridge, loss)


def cp_problem(
    fit: Fit,
    rank: Any,
    starts: Any,
    init: Any,
    nonnegative: Any,
    ridge: Any,
    l1: Any,
    fixed: Any,
    constraints: Any,
    loss: Any,
) -> CpProblem:
    rank = options.integer(rank, "rank")
    starts = None if starts is None else options.integer(starts, "starts")
    tensor = fit.tensor
    _require_model(tensor, [tensor.ndim, tensor.ndim, rank, rank], [rank] * tensor.ndim)
    if rank > max(enough := tensor.size // max(tensor.shape), _HIGHEST_RANK):
        raise ValueError(
            f"rank={rank:,} is more than any tensor of shape {tensor.shape} has: {enough:,} "
            "components fit it exactly. Lower the rank."
        )
    start = None if init is None else _cp_start(init, fit, rank)
    given = _fixed_factors(fixed, start, fit, rank)
    positive = _nonnegative(nonnegative, loss := as_loss(loss), fit)
    penalties = Penalties(
        *_with_known(_constraints(constraints, positive, fit, rank), given, loss, fit),
        None if ridge is None else options.number(ridge, "ridge"),
        _per_mode(l1, "l1", fit),
        0.0 if ridge is not None else _shrinkage(init),
    )
    _check_sparsity(penalties, fit)
    fit.require(loss=loss)
    fit.require(nonnegative=penalties.nonnegative, constraints=constraints, fixed=given)
    fit.require(ridge=ridge, l1=any(penalties.l1), init=start)
    return CpProblem(rank, fit.seed, starts, start, penalties, loss)


def _shrinkage(init: Any) -> float:
    """A fit that carries on from a model keeps what held its components back."""
    details = getattr(getattr(init, "report", None), "details", {})
    return details.get("shrinkage", [None])[-1] or 0.0


def _nonnegative(value: Any, loss: Loss | None, fit: Fit) -> tuple[int, ...]:
    """The modes that were asked for, or all if the loss needs that."""
    modes = fit.modes(value, "nonnegative")
    if loss is None or not loss.nonnegative:
        return modes
    if fit.center or fit.scale:
        raise ValueError(
            f"loss={loss.name or loss!r} models {loss.domain} as they are, so it cannot be "
            "combined with center or scale."
        )
    return tuple(range(fit.tensor.ndim))


def _constraints(
    value: Any, nonnegative: Sequence[int], fit: Fit, rank: int
) -> dict[int, Constraint]:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"constraints must map modes to constraints, not be {value!r}.")
    found: dict[int, Constraint] = {}
    for key, each in (value or {}).items():
        constraint = options.named(each, "Each constraint", CONSTRAINTS, Constraint)
        for mode in fit.modes(key, "constraints"):
            name = options.mode_name(mode, fit.dims)
            constraint.check(fit.tensor.shape[mode], rank, name)
            if found.setdefault(mode, constraint) != constraint:
                raise ValueError(
                    f"There are two constraints on {name}: {found[mode]} and {constraint}. Give "
                    "one that projects onto both."
                )
    for mode in nonnegative:
        if (both := found.get(mode, NonNegative()).and_nonnegative()) is None:
            raise ValueError(
                f"The factor of {options.mode_name(mode, fit.dims)} must be non-negative, and "
                f"{found[mode]} does not say that it is. Make it project onto non-negative "
                "columns, and give it nonnegative = True."
            )
        found[mode] = both
    return dict(sorted(found.items()))


def _with_known(
    constraints: dict[int, Constraint], given: dict[int, Array], loss: Loss | None, fit: Fit
) -> tuple[dict[int, Constraint], dict[int, Array]]:
    """The constraints, among them those that hold some columns, and the factors held whole."""
    whole = {mode: factor for mode, factor in given.items() if not np.isnan(factor).any()}
    if len(whole) == fit.tensor.ndim:
        raise ValueError("fixed covers every mode, which leaves nothing to fit.")
    for mode, factor in given.items():
        name, rest = options.mode_name(mode, fit.dims), constraints.pop(mode, None)
        if loss is not None and loss.nonnegative and (factor < 0).any():
            raise ValueError(
                f"loss={loss.name or loss!r} needs non-negative factors, but the fixed one of "
                f"{name} has negative entries."
            )
        if mode not in whole:
            if rest is not None and rest.joint:
                raise ValueError(f"{rest} binds all columns of {name}, so fixed cannot hold some.")
            constraints[mode] = Pinned(factor, rest)
    return constraints, whole


def _check_sparsity(penalties: Penalties, fit: Fit) -> None:
    """Thresholding and then projecting is the minimum under both only in the simplest cases."""
    for mode, each in penalties.constraints.items():
        own = penalties.l1[mode] and not each.entrywise
        if own or (any(penalties.l1) and (each.joint or each.charges)):
            what = "fixed columns" if isinstance(each, Pinned) else each
            raise ValueError(
                f"l1 cannot be combined with {what} on {options.mode_name(mode, fit.dims)}."
            )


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


def _cp_start(init: Any, fit: Fit, rank: int) -> Kruskal:
    weights, factors = _initial(init, fit)
    _check_widths(factors, [rank] * len(factors))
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
    if isinstance(fixed, Mapping):
        given = {
            mode: matched_factor(_as_columns(f), fit.labels, mode)
            for key, f in fixed.items()
            for mode in fit.modes(key, "fixed")
        }
    elif (modes := fit.modes(fixed, "fixed")) and start is None:
        raise ValueError("fixed names modes, so it needs init. Or map each mode to its factor.")
    else:
        given = {mode: start.factors[mode] for mode in modes if start is not None}
    columns = {mode: _known_columns(factor, mode, fit, rank) for mode, factor in given.items()}
    return {mode: factor for mode, factor in columns.items() if not np.isnan(factor).all()}


def _as_columns(factor: Any) -> Any:
    """One labelled column as a labelled matrix, so that its rows are matched by label too."""
    if is_from(factor, "pandas", "Series"):
        return factor.to_frame()
    if is_from(factor, "xarray", "DataArray") and factor.ndim == 1:
        return factor.expand_dims("component", -1)
    return factor


def _known_columns(value: Any, mode: int, fit: Fit, rank: int) -> Array:
    """With unit norm, and NaN for the columns that are free: those of NaN, and any not given."""
    size, given = fit.tensor.shape[mode], np.array(value, np.float64)
    factor = given[:, None] if given.ndim == 1 else given
    fits = factor.ndim == 2 and len(factor) == size and factor.shape[1] <= rank
    if not fits or not (np.isfinite(factor).all(axis=0) | np.isnan(factor).all(axis=0)).all():
        raise ValueError(
            f"The fixed factor of {options.mode_name(mode, fit.dims)} must be of shape "
            f"{(size, rank)} or have fewer columns, each finite or all NaN. Its shape is "
            f"{given.shape}."
        )
    known, whole = np.flatnonzero(~np.isnan(factor[0])), np.full((size, rank), np.nan)
    whole[:, known] = normalized([factor[:, known]]).factors[0]
    return whole


def _initial(init: Any, fit: Fit) -> tuple[Array | None, list[Array | None]]:
    """The core or weights, if given, and the factors, of a model, a pair or a list of factors."""
    head, init, shape = None, unwrap(matched_model(init, fit.labels)), fit.tensor.shape
    if isinstance(init, str) or not hasattr(init, "__iter__"):
        raise TypeError(
            f"init must be a model, a (core or weights, factors) pair or a list of factors, "
            f"not {init!r}. For another random start, change seed."
        )
    factors = list(init)
    if is_pair(factors):
        head, factors = factors[0], list(factors[1])
    if len(factors) != len(shape):
        raise ValueError(f"init has {len(factors)} factors, but the tensor has {len(shape)} modes.")
    arrays = [None if f is None else np.array(f, dtype=np.float64) for f in factors]
    for mode, (f, size) in enumerate(zip(arrays, shape)):
        if f is not None and (f.ndim != 2 or len(f) != size):
            raise ValueError(f"Factor {mode} of init has shape {f.shape}, but needs {size} rows.")
    head = None if head is None else np.array(head, dtype=np.float64)
    if not all(np.isfinite(a).all() for a in (head, *arrays) if a is not None):
        raise ValueError("init holds values that are not finite.")
    return head, arrays


def _check_widths(factors: Sequence[Array | None], ranks: Sequence[int | None]) -> None:
    widths = tuple(None if f is None else f.shape[1] for f in factors)
    if widths != tuple(ranks):
        raise ValueError(f"The factors of init have {widths} columns, but need {tuple(ranks)}.")
