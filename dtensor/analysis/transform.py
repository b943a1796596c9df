"""Least-squares factor rows for new slices."""

import math
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor, serial_blas
from dtensor.blocked.questions import Output
from dtensor.blocked.totals import Tile, survey
from dtensor.formats.factored import Factored
from dtensor.formats.labels import is_labelled
from dtensor.formats.matching import in_mode_order, matching_rows
from dtensor.formats.units import Preprocessing, hide
from dtensor.io import as_array, as_dask, opened
from dtensor.kernels.forms import Form, Tucker, in_double, take
from dtensor.kernels.products import Array, expand, gram_matrices, inner_along, symmetric, without
from dtensor.kernels.rows import solve_rows
from dtensor.run.job import Job
from dtensor.run.preprocessing import prepare


def transform(model: Factored, new: Any, mode: int) -> Any:
    """See `Model.transform`."""
    job = Job(in_mode_order(_with_mode(model, opened(new), mode), model.labels))
    tensor, labels = job.tensor, job.labels
    rows = matching_rows(model.labels, labels, mode)
    needed = [len(rows[m]) if m in rows else n for m, n in enumerate(model.shape)]
    job.require_slices(needed, mode, "The new data")
    whole = _design(in_double(model.form), mode, tensor)
    # The size of the model is set aside, so that Gram matrices stay in range in any units.
    size = float(np.abs(whole.head).max()) or 1.0
    whole = type(whole)(whole.head / size, list[Any](whole.factors))
    form = take(whole, rows)

    with serial_blas():
        tensor = _as_fitted(model, tensor, mode, rows)
        gram, rhs, unit = _equations(tensor, form, mode)
        if tensor.is_sparse and not tensor.has_gaps:  # labels that it lacks are slices of zeros
            gram = _gram(whole, mode)
        nonnegative = mode in model.nonnegative
        scores = solve_rows(gram, rhs, np.zeros_like(rhs), nonnegative) / (unit * size)
    if gram.ndim == 3:
        scores[~gram.any(axis=(1, 2))] = np.nan
    scores = scores.astype(np.result_type(model.dtype, tensor.dtype))
    return scores if labels is None else labels.label_factor(scores, mode)


def _with_mode(model: Factored, new: Any, mode: int) -> Any:
    """`new`, with an axis for `mode` if it is one slice."""
    if is_labelled(new):
        dim = model._labels_or_default().dims[mode]
        single = new.ndim == model.ndim - 1 and dim not in new.dims
        if new.ndim == model.ndim - 1 and new.dims == tuple(f"dim_{n}" for n in range(new.ndim)):
            # Unnamed dimensions are numbered within the slice, and not within the model.
            others = [d for d in model._labels_or_default().dims if d != dim]
            new, single = new.rename(dict(zip(new.dims, others))), True
        return new.expand_dims(dim, mode) if single else new
    if len(as_array(new).shape) == model.ndim - 1:
        return as_dask(new)[(slice(None),) * mode + (None,)]
    return new


def _design(form: Form, mode: int, tensor: BlockedTensor) -> Form:
    """The form with a blank factor of the new length in `mode`."""
    head, factors = form.head, list[Any](form.factors)
    if factors[mode] is None:  # the unknowns are a whole slice of the core
        others = head.shape[:mode] + head.shape[mode + 1 :]
        count = math.prod(others)
        tensor.budget.require(8 * count**2, "the equations of a core slice", "compress that mode")
        head = np.moveaxis(np.eye(count).reshape(count, *others), 0, mode)
    rank = type(form)(head, factors).rank(mode)
    factors[mode] = np.broadcast_to(0.0, (tensor.shape[mode], rank))
    return type(form)(head, factors)


def _as_fitted(
    model: Factored, tensor: BlockedTensor, mode: int, rows: dict[int, Array]
) -> BlockedTensor:
    """The new data as the fit saw its own: with the unobserved places hidden, centred, scaled."""

    def matched(array: Any) -> Array:
        for m, wanted in rows.items():
            array = array.take(wanted, m) if array.shape[m] > 1 else array
        return array

    tensor = hide(tensor, [matched(mask) for mask in model.unobserved if mask.shape[mode] == 1])
    units = model.preprocessing or Preprocessing()
    center = () if mode in units.centered else units.centered
    scale = units.scaled if mode in units.scaled else ()
    if units.centered and not center:
        tensor = Preprocessing(offset=matched(units.offset)).apply(tensor)
    tensor = prepare(tensor, center, scale).tensor
    if units.scaled and not scale:
        tensor = Preprocessing(scale=matched(units.scale)).apply(tensor)
    return tensor


def _equations(tensor: BlockedTensor, form: Form, mode: int) -> tuple[Array, Array, float]:
    """One Gram matrix or one per row, the right sides, and the unit that the data was read in."""
    count, rank = np.asarray(form.factors[mode]).shape
    roomy = 8 * count * rank**2 <= tensor.budget.room / 8
    if roomy and not (tensor.is_sparse or tensor.source.local):
        # There is room for a matrix per row, so a late gap need not cost a second pass.
        shapes = (count, rank), (count, rank * (rank + 1) // 2), (count, 1)
        outputs = [Output(shape, (mode, None)) for shape in shapes]
        (rhs, triangles, gaps), unit = survey(
            tensor, _tile_equations, outputs, lambda box: (form.cut(box), mode)
        )
        return symmetric(triangles) if gaps.any() else _gram(form, mode), rhs, unit

    def ask() -> tuple[Array, Array, float]:
        if tensor.has_gaps:
            return *tensor.row_equations(form, mode), tensor.scale
        return _gram(form, mode), _rhs(tensor.views, tensor.mttkrp, form, mode), tensor.scale

    return tensor.attempt(ask)


def _tile_equations(tile: Tile, form: Form, mode: int) -> list[Array]:
    block, count = tile.kernels, tile.block.shape[mode]
    if not tile.complete:
        return [*block.rows(form, mode), np.ones((count, 1))]
    gram = _gram(form, mode)
    triangles = np.tile(gram[np.triu_indices(len(gram))], (count, 1))
    return [_rhs(block.project, block.mttkrp, form, mode), triangles, np.zeros((count, 1))]


def _gram(form: Form, mode: int) -> Array:
    grams = gram_matrices(without(form.factors, mode))
    if isinstance(form, Tucker):
        return inner_along(expand(form.core, grams), form.core, mode)
    return math.prod((g for g in grams if g is not None), start=np.outer(form.head, form.head))


def _rhs(project: Any, mttkrp: Any, form: Form, mode: int) -> Array:
    if isinstance(form, Tucker):
        return project(form.factors, [(mode,)], [form.core])[0]
    return mttkrp(form.factors, [(mode,)])[0] * form.weights
