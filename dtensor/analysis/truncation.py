"""A Tucker model's spectra, and smaller models from it. Neither reads data."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from dtensor import options
from dtensor.blocked import Budget
from dtensor.formats.canonical import from_form
from dtensor.formats.factored import Factored, M
from dtensor.formats.report import Report
from dtensor.formats.units import times_rows
from dtensor.kernels import cells
from dtensor.kernels.forms import Tucker, in_double
from dtensor.kernels.products import Array, boxes, energy, run_shape, unfold
from dtensor.solvers.problem import TuckerProblem
from dtensor.solvers.target import Target
from dtensor.solvers.tucker import masked
from dtensor.solvers.tucker.blocks import orthonormalized
from dtensor.solvers.tucker.truncation import (
    Ranks,
    best_rotations,
    corner,
    dropped_energy,
    rotate,
    shrink,
)

_TOL = 1e-4  # of the energy that truncation drops
_LEAST_ROOT = 1e-6  # rows that count for nothing must still be divided by it
_PIECE_ENTRIES = 2**20  # of a model with land, expanded at once


def _orthonormal(model: Factored, roots: Mapping[int, Array]) -> tuple[Tucker, float]:
    """The model times `roots`, orthonormal and with a core whose peak is 1; and the former peak."""
    form: Any = times_rows(in_double(model.form), roots)
    core, factors = orthonormalized(form)
    size = float(np.abs(core).max()) or 1.0
    return Tucker(core / size, factors), size


def spectra(model: Factored) -> list[Array]:
    """See `TuckerModel.spectra`."""
    form, size = _orthonormal(model, {})
    if model.unobserved:
        return [size * _observed_spectrum(form, model.unobserved, m) for m in range(model.ndim)]
    return [size * np.linalg.svdvals(unfold(form.core, mode)) for mode in range(model.ndim)]


def _observed_spectrum(form: Tucker, masks: Sequence[Array], mode: int) -> Array:
    """Of the model with zeros under the masks, within the span of the mode's factor.

    A mask that varies along the mode moves a little out of that span. The values share that too.
    """
    varying = np.broadcast_shapes(*(mask.shape for mask in masks))
    part = Tucker(form.core, [f if n > 1 else None for f, n in zip(form.factors, varying)])
    count, length = min(unfold(form.core, mode).shape), part.shape[mode]
    fibres = [1 if m == mode else n for m, n in enumerate(part.shape)]
    steps = list(run_shape(fibres, max(_PIECE_ENTRIES // length, 1)))
    steps[mode] = length
    triangle: Any = np.zeros((0, form.rank(mode)))
    total, basis = 0.0, part.factors[mode]
    for box in boxes(part.shape, steps):
        hidden = reduce(np.logical_or, [np.asarray(cells.cut(mask, box)) for mask in masks])
        piece = unfold(np.where(hidden, 0, part.cut(box).dense()), mode).T
        total += energy(piece)
        rows = piece if basis is None else piece @ basis
        triangle = np.linalg.qr(np.vstack([triangle, rows]), mode="r")
    values = np.linalg.svdvals(triangle)[:count]
    return values * math.sqrt(total / (energy(values) or 1))


def truncate(model: M, rank: Any, max_error: float | None) -> M:
    """See `TuckerModel.truncate`."""
    if (rank is None) == (max_error is None):
        raise TypeError("Give either rank or max_error, and not both.")
    if model.nonnegative:
        raise ValueError("Truncation would make this model's factors negative. Fit a lower rank.")
    began = time.perf_counter()
    roots, mask, peak = _measure(model)
    wide, size = _orthonormal(model, roots)
    target = masked.as_target(wide, mask, Budget())
    total, unit = target.tensor.energy, size * math.sqrt(peak)
    if max_error is None:
        small, lost = _to_ranks(wide, target, _lower_ranks(model, rank))
    else:
        bound = options.number(max_error, "max_error")
        small, lost = _to_bound(wide, target, _affordable(model, bound, unit, total))
    error, report = _account(model, math.sqrt(lost) * unit, math.sqrt(lost / (total or 1)))
    if roots:
        form: Any = times_rows(small, {mode: 1 / root for mode, root in roots.items()})
        small = orthonormalized(form)
    report = replace(report, seconds=time.perf_counter() - began)
    context: dict[str, Any] = model._context() | {"error": error, "report": report}
    return from_form(type(model), small.times(size), dtype=model.dtype, **context)


def _measure(model: Factored) -> tuple[dict[int, Array], Array | None, float]:
    """What is known of the entries' weights: roots along single modes, a joint mask, and a peak."""
    profiles: dict[int, Array] = {}
    joint, peak = [], math.prod(float(array.max()) for array in model.weighting or ())
    for array in *(model.weighting or ()), *(~mask for mask in model.unobserved):
        array = array / float(array.max() or 1)
        if array.size > max(array.shape):
            joint.append(array)
        elif array.size > 1:
            mode = int(np.argmax(array.shape))
            profiles[mode] = profiles.get(mode, 1) * array
    roots = {mode: np.sqrt(each).clip(_LEAST_ROOT) for mode, each in profiles.items()}
    # A mask in further modes would multiply the size. Leaving it out only overstates the loss.
    joint = [a for a in joint if np.less_equal(a.shape, joint[0].shape).all()]
    return roots, reduce(np.multiply, joint) if joint else None, peak


def _to_ranks(wide: Tucker, target: Target, ranks: Ranks) -> tuple[Tucker, float]:
    wide = rotate(wide, best_rotations(wide.core, ranks, math.inf))
    tol = _TOL * dropped_energy(wide.core, ranks)
    wide = rotate(wide, best_rotations(wide.core, ranks, tol))
    if target.mask is None:
        return corner(wide, ranks), dropped_energy(wide.core, ranks)
    return masked.fitted(target, TuckerProblem(ranks), [corner(wide, ranks)])


def _to_bound(wide: Tucker, target: Target, allowed: float) -> tuple[Tucker, float]:
    if target.mask is not None:
        return masked.smallest(target, wide, allowed)
    wide, ranks = shrink(wide, allowed)
    return corner(wide, ranks), dropped_energy(wide.core, ranks)


def _lower_ranks(model: Factored, rank: Any) -> list[int | None]:
    """`None`, or a name left out, keeps a mode as it is."""
    dims = model.labels.dims if model.labels else None
    wanted = options.tucker_ranks(rank, model.shape, dims)
    if isinstance(rank, int | np.integer):
        return [now and min(now, int(rank)) for now in model.rank]
    for mode, (new, now) in enumerate(zip(wanted, model.rank)):
        if new is not None and new > (now or 0):
            state = "is uncompressed" if now is None else f"has rank {now}"
            raise ValueError(
                f"Truncation cannot give {options.mode_name(mode, dims)} rank {new}: it {state}."
            )
    return [new or now for new, now in zip(wanted, model.rank)]


def _affordable(model: Factored, max_error: float, size: float, total: float) -> float:
    """What the model over `size`, whose squared norm is `total`, can lose within the bound."""
    error, report, units = model.error, model.report, model.preprocessing
    if model.weighting is None:
        raise ValueError(
            "This model was fitted with a weight for every entry, too many to keep, so no bound "
            "can be guaranteed. Truncate it to a rank."
        )
    if report is None or report.norm is None or not (error is not None or report.projection):
        raise ValueError(
            "This model's error on its data is not known, so no bound can be guaranteed. "
            "Truncate it to a rank."
        )
    norm, projection = report.norm, report.projection
    # As in a fit, the bound concerns the centred and scaled tensor.
    if units is not None or error is None:
        error = report.history[-1]
        if projection:
            norm = size * math.sqrt(total / (1 - error**2 or 1))
        elif report.objective and error and model.loss is None:
            norm = math.sqrt(report.objective) / error
        else:
            raise ValueError(
                "The norm of this model's centred or scaled data is not known, so no bound can "
                "be guaranteed. Truncate it to a rank, or fit again with max_error."
            )
    if max_error < error:
        raise ValueError(f"max_error={max_error:g} is below this model's own error, {error:.4g}.")
    bound = max(max_error - 2 * float(np.finfo(model.dtype).eps), error)
    # Unless what is dropped is orthogonal to the residual, the two errors may simply add.
    room = bound**2 - error**2 if projection else (bound - error) ** 2
    return room * (norm / size) ** 2


def _account(model: Factored, lost: float, share: float) -> tuple[float | None, Report]:
    """The error and report after losing a part of norm `lost`, which is `share` of the model."""
    old = model.report or Report("", "", (), 0.0, 0.0)
    report = Report("truncate", "converged", (), 0.0, 0.0, norm=old.norm, projection=old.projection)
    fitted = old.history[-1] if model.preprocessing and old.history else model.error
    fitted = old.error_estimate if fitted is None else fitted
    if fitted is not None:
        fitted = math.hypot(fitted, share * math.sqrt(max(1 - fitted**2, 0)))
        report = replace(report, history=(fitted,))
    scaled = model.preprocessing is not None and model.preprocessing.scaled
    if model.error is not None and old.norm is not None and old.projection and not scaled:
        return math.hypot(model.error, lost / (old.norm or 1)), report
    return None, replace(report, error_estimate=None if model.preprocessing else fitted)
