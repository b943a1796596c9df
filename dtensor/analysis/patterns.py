"""A model as a sum of terms, each a series along one mode times a pattern over the others."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask
import numpy as np

from dtensor.analysis.weighted import kept_weights, parts
from dtensor.blocked import as_blocked
from dtensor.blocked.budget import DEFAULT_AIM
from dtensor.formats.canonical import largest_signs
from dtensor.formats.factored import Factored
from dtensor.formats.indexing import check_memory
from dtensor.formats.units import Preprocessing, restore
from dtensor.formats.weights import weighting
from dtensor.kernels.cells import kept_shape
from dtensor.kernels.forms import Form, Tucker, in_double
from dtensor.kernels.gaps import design_matrix
from dtensor.kernels.products import Array, fold, unfold


class Terms(NamedTuple):
    series: Array
    """A column for each term."""
    patterns: Array
    """The terms along the first axis, and then the other modes."""
    shares: Array


def labelled(model: Factored, mode: int, standardized: bool, weight: Any) -> tuple[Any, Any]:
    """See `Model.series` and `Model.patterns`."""
    series, patterns, shares = terms(model, mode, standardized, weight)
    labels = model._labels_or_default()
    pair = labels.label_factor(series, mode), labels.label_patterns(patterns, mode)
    share = {labels.unused("share"): (labels.unused("component"), shares)}
    return pair[0].assign_coords(share), pair[1].assign_coords(share)


def terms(model: Factored, mode: int, standardized: bool, weight: Any) -> Terms:
    scale = (model.preprocessing or Preprocessing()).scale
    if scale is not None and 1 < scale.shape[mode] < scale.size:
        raise ValueError(
            "The model was scaled within this mode and others together, so it has no patterns "
            "in the data's units. Scale within one or the other."
        )
    form = in_double(model.form)
    size = float(np.abs(form.head).max()) or 1.0  # set aside, so that squares stay in range
    series, patterns = _split(type(form)(form.head / size, form.factors), mode)
    seen = [~mask for mask in model.unobserved]
    along, across = _metric([*_weights(model, weight), *seen], model.shape, mode)
    left: Any = np.linalg.qr(series * np.sqrt(along)[:, None], mode="r")
    right: Any = np.linalg.qr((patterns * np.sqrt(across)).T, mode="r")

    if form.factors[mode] is None or (isinstance(form, Tucker) and not model.nonnegative):
        axes, lengths, _ = np.linalg.svd(left @ right.T)
        turn = np.linalg.pinv(left, rtol=1e-14) @ axes
        signs = largest_signs(((series * (along > 0)[:, None]) @ turn).T)
        series, patterns = series @ (turn * signs), (axes * signs).T @ left @ patterns
        lengths = np.pad(lengths, (0, len(patterns) - len(lengths)))
    else:  # such components mean something as they are
        norms = np.linalg.norm(left, axis=0)
        series, patterns = series / np.where(norms > 0, norms, 1), patterns * norms[:, None]
        lengths = norms * np.linalg.norm(right, axis=0)
    shares = lengths**2 / (np.square(left @ right.T).sum() or 1) * _explained(model)

    spread = math.sqrt(along.sum()) if standardized else 1.0
    patterns *= size / spread
    shape = [1 if m == mode else n for m, n in enumerate(model.shape)]
    own = scale is not None and scale.shape[mode] > 1
    series = (series * spread).T.reshape(-1, *kept_shape(model.shape, [mode]))
    series = restore(series, model.dtype, None, scale if own else None, [])
    patterns = restore(patterns.reshape(-1, *shape), model.dtype, None, None if own else scale, [])
    series, patterns = series.reshape(len(series), -1).T, patterns.squeeze(1 + mode)
    along, across = _metric(seen, model.shape, mode)
    series[along == 0], patterns[:, across.reshape(patterns.shape[1:]) == 0] = np.nan, np.nan
    return Terms(series, patterns, shares)


def _split(form: Form, mode: int) -> tuple[Array, Array]:
    """Two matrices whose product is the model's unfolding."""
    series = form.factors[mode]
    if series is None:
        series, rest = np.linalg.qr(unfold(form.head, mode))
        form = Tucker(fold(rest, form.head.shape, mode), form.factors)
    others = math.prod(n for m, n in enumerate(form.shape) if m != mode)
    check_memory(3 * 8 * series.shape[1] * others, "Lower the rank, or choose a longer mode.")
    return series, design_matrix(form, mode)


def _weights(model: Factored, weight: Any) -> list[Any]:
    if weight is None:
        return list(kept_weights(model))
    blank = as_blocked(np.broadcast_to(0.0, model.shape), DEFAULT_AIM)
    return parts(weighting(weight, blank, model.labels))


def _metric(arrays: Sequence[Any], shape: Sequence[int], mode: int) -> tuple[Array, Array]:
    """A weight for each row of the unfolding, and one for each column.

    They are exact unless an array varies along `mode` and others together. That one is averaged.
    """
    others = tuple(m for m in range(len(shape)) if m != mode)
    along, across = np.ones(shape[mode]), np.ones([shape[m] for m in others])
    for array in arrays:
        rows, columns = dask.compute(array.mean(others), array.mean(mode))
        along, across = along * rows / rows.max(), across * columns / columns.max()
    return along / along[along > 0].mean(), across.ravel()


def _explained(model: Factored) -> float:
    """The share of the data that the whole model explains, or 1 if nothing is known of that."""
    if (explained := model.explained_variance) is not None:
        return explained
    return 1 - model.report.history[-1] ** 2 if model.report and model.report.history else 1.0
