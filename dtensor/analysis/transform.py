"""The factor rows that best fit new slices."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from dtensor.analysis import absent, deviance, weighted
from dtensor.blocked import BlockedTensor, serial_blas
from dtensor.blocked.derived import unchanged
from dtensor.blocked.questions import Output
from dtensor.blocked.totals import Tile, survey
from dtensor.formats.factored import Factored
from dtensor.formats.labels import is_labelled
from dtensor.formats.matching import in_mode_order, matching_rows
from dtensor.formats.units import Preprocessing, hide, rows_of, times_rows
from dtensor.formats.weights import Weighting, absorbed
from dtensor.io import as_array, as_dask, opened
from dtensor.kernels.forms import Form, Tucker, in_double, take
from dtensor.kernels.products import Array, expand, gram_matrices, inner_along, symmetric, without
from dtensor.kernels.rows import solve_rows
from dtensor.run.job import Job
from dtensor.run.preprocessing import prepare


class NewSlices:
    """New data as the fit saw its own, and the model that lacks only their rows of one factor."""

    def __init__(self, model: Factored, new: Any, mode: int, weight: Any) -> None:
        given, weight = opened(new), opened(weight)
        new = _with_mode(model, given, mode)
        weighted.check_pairing(model, new, weight, by_label=False)
        if new is not given and not is_labelled(weight) and np.ndim(weight) >= model.ndim - mode:
            weight = as_dask(weight)[..., None, *[slice(None)] * (model.ndim - 1 - mode)]
        job = Job(in_mode_order(new, model.labels))
        self.model, self.mode, self.labels = model, mode, job.labels
        self.dtype = np.result_type(model.dtype, job.tensor.dtype)
        rows = matching_rows(model.labels, job.labels, mode)
        needed = [len(rows[m]) if m in rows else n for m, n in enumerate(model.shape)]
        job.require_slices(needed, mode, "The new data")
        tensor, self.loss = job.tensor, model.loss and absent.required(model.loss)
        if rows and tensor.is_sparse and not tensor.has_gaps:
            tensor, rows = _with_zeros(tensor, rows, model.shape)
        weights = weighted.weights_for_new(model, job, weight, mode, rows)
        weights = replace(weights, profiles=tuple(_padded(p, tensor) for p in weights.profiles))
        self.peak = weights.peak

        form = take(_design(in_double(model.form), mode, tensor), rows)
        self.size = 1.0 if self.loss else float(np.abs(form.head).max()) or 1.0
        """Of the model. It is set aside, so that Gram matrices stay in range in any units."""
        roots = weights.roots() if not self.loss and weighted.must_absorb(weights, tensor) else {}
        with serial_blas():
            tensor = _as_fitted(model, tensor, mode, rows, weights, roots)
        self.row_weights = roots.pop(mode, np.ones(1)).ravel() ** 2
        """Those that the tensor does not carry."""
        self.tensor = absorbed(tensor, roots)
        self.form = times_rows(type(form)(form.head / self.size, list[Any](form.factors)), roots)

    def solve(self) -> Array:
        """The best rows, in the model's units."""
        nonnegative = self.mode in self.model.nonnegative
        with serial_blas():
            if self.loss:
                return deviance.best_rows(self.tensor, self.form, self.mode, self.loss, nonnegative)
            gram, rhs, unit = _equations(self.tensor, self.form, self.mode)
            scores = solve_rows(gram, rhs, np.zeros_like(rhs), nonnegative)
        if gram.ndim == 3:
            scores[~gram.any(axis=(1, 2))] = np.nan
        scores[np.broadcast_to(self.row_weights == 0, len(scores))] = np.nan
        return scores / (unit * self.size)

    def labelled(self, values: Array) -> Any:
        """A number or a row for each slice."""
        values = values.astype(self.dtype) if values.ndim == 2 else values
        if self.labels is None:
            return values
        label = self.labels.label_factor if values.ndim == 2 else self.labels.label_rows
        return label(values, self.mode)


def transform(model: Factored, new: Any, mode: int, weight: Any = None) -> Any:
    """See `Model.transform`."""
    slices = NewSlices(model, new, mode, weight)
    return slices.labelled(slices.solve())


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


def _with_zeros(
    tensor: BlockedTensor, rows: dict[int, Array], shape: tuple[int, ...]
) -> tuple[BlockedTensor, dict[int, Array]]:
    """The labels that a sparse tensor lacks are slices of zeros. They are put at its end."""
    import sparse

    array, rows = tensor.source.array, dict(rows)
    for mode, found in rows.items():
        if len(lacking := np.setdiff1d(np.arange(shape[mode]), found)):
            sizes = tuple(len(lacking) if m == mode else n for m, n in enumerate(array.shape))
            zeros = sparse.zeros(sizes, array.dtype)
            array = np.concatenate([array, zeros if tensor.source.local else as_dask(zeros)], mode)
            rows[mode] = np.concatenate([found, lacking])
    return Job(array).tensor, rows


def _padded(profile: Array, tensor: BlockedTensor) -> Array:
    """Slices of zeros that came without a weight count in full."""
    more = [(0, size - n if n > 1 else 0) for n, size in zip(profile.shape, tensor.shape)]
    return np.pad(profile, more, constant_values=1)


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
    model: Factored,
    tensor: BlockedTensor,
    mode: int,
    rows: dict[int, Array],
    weights: Weighting,
    roots: dict[int, Array],
) -> BlockedTensor:
    """Weighted but for the `roots`, with the unobserved places hidden, centred and scaled."""
    masks = [rows_of(mask, rows) for mask in model.unobserved if mask.shape[mode] == 1]
    tensor = hide(weights.apply(tensor, profiles=not roots), weighted.uncovered(masks, roots))
    units = model.preprocessing or Preprocessing()
    center = () if mode in units.centered else units.centered
    scale = units.scaled if mode in units.scaled else ()
    if units.centered and not center:
        tensor = Preprocessing(offset=rows_of(units.offset, rows)).apply(tensor)
    tensor = prepare(tensor, center, scale, weights.apply if roots else unchanged).tensor
    if units.scaled and not scale:
        tensor = Preprocessing(scale=rows_of(units.scale, rows)).apply(tensor)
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
