"""Judging new slices against a model: are they of its kind, and within its range?"""

from typing import Any, NamedTuple

import numpy as np

from dtensor.analysis.transform import NewSlices
from dtensor.formats import misfit
from dtensor.formats.factored import Factored
from dtensor.kernels.products import Array, unfold


class Screening(NamedTuple):
    """See `Model.screen`."""

    scores: Any
    residual: Any
    leverage: Any


def screen(model: Factored, new: Any, mode: int, weight: Any) -> Screening:
    slices = NewSlices(model, new, mode, weight)
    scores = slices.solve()
    found = scores, _residuals(slices, scores), _leverages(model, mode, scores)
    return Screening(*map(slices.labelled, found))


def _residuals(slices: NewSlices, scores: Array) -> Array:
    """From the differences themselves: the normal equations would lose a small one's digits."""
    rows, factors = np.nan_to_num(scores) * slices.size, list[Any](slices.form.factors)
    factors[slices.mode] = rows
    kind: Any = type(slices.model)
    fitted = kind(slices.form.head, factors, loss=slices.loss)
    (distances,), _, unit = misfit.squared_errors(fitted, slices.tensor, [(slices.mode,)])
    squares = distances.ravel() / unit / unit
    return np.where(np.isnan(scores[:, 0]), np.nan, squares * slices.peak * slices.row_weights)


def _leverages(model: Factored, mode: int, scores: Array) -> Array:
    whole = model.factors[mode] is None
    factor = unfold(model.form.head, mode) if whole else np.nan_to_num(model._observed_factor(mode))
    triangle = np.asarray(np.linalg.qr(factor.astype(np.float64), mode="r"))
    whitened = scores @ np.linalg.pinv(triangle, rtol=10 * np.finfo(model.dtype).eps)
    return np.vecdot(whitened, whitened)
