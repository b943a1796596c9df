"""Squared distances between data and a model, in the data's own units."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.blocked.questions import Output
from dtensor.blocked.totals import Tile, survey, totals
from dtensor.formats.factored import Factored
from dtensor.formats.units import Link, Preprocessing, hide, refuse_filling_zeros, times_rows
from dtensor.formats.values import Values
from dtensor.kernels import cells
from dtensor.kernels.dense import Modes
from dtensor.kernels.forms import Form, Kruskal, in_double
from dtensor.kernels.products import Array, Box, boxes, energy, expand, khatri_rao, run_shape
from dtensor.kernels.sparse import Entries

_PIECE_ENTRIES = 2**18


def squared_errors(
    model: Factored, tensor: BlockedTensor, keeps: Sequence[Modes]
) -> tuple[list[Array], list[Array], float]:
    """Sums of (x − model)² and of x² for each of `keeps`, from one pass, and their unit.

    Both leave out the gaps, and the places where the model gives NaN. They are of the values
    times the unit.
    """
    units = model.preprocessing or Preprocessing()
    form, link = in_double(model.form), model._link()
    zeros = tensor.is_sparse and not tensor.has_gaps
    if units.offset is not None:
        refuse_filling_zeros(tensor)
    tensor = hide(tensor, model.unobserved)
    if zeros and not any(keeps) and len(units.scaled) < 2 and link is None:
        # This keeps the digits of a close fit.
        form = _times_scale(form, units)
        sums, unit = survey(tensor, _distance, [Output((), ())] * 2, lambda box: (form.cut(box),))
        return sums[:1], sums[1:], unit

    def cut(box: Box) -> tuple[Any, ...]:
        return form.cut(box), cells.cut(units.offset, box), cells.cut(units.scale, box), link

    sums, unit = totals(tensor, _squares, [keeps, keeps, keeps if zeros else []], cut)
    distances, energies, stored = (sums[i * len(keeps) :][: len(keeps)] for i in range(3))
    for i, kept in enumerate(keeps if zeros else []):
        # The absent entries add the rest of the model's own squares.
        if link is None:
            whole = _scaled_energies(form, units, unit, kept, tensor)
        else:
            whole = _expanded_energies(Values(form, model._overlays(), link), kept) * unit**2
        distances[i] = distances[i] + np.maximum(whole - stored[i], 0)
    return distances, energies, unit


def error_and_norm(model: Factored, tensor: BlockedTensor) -> tuple[float, float]:
    """‖x − model‖ / ‖x‖, and ‖x‖, from one pass."""
    (distance,), (squares,), unit = squared_errors(model, tensor, [()])
    return relative(distance, squares).item(), math.sqrt(squares.item()) / unit


def _distance(tile: Tile, form: Form) -> list[Array]:
    return [*tile.kernels.residual(form.times(tile.unit)), np.array(energy(tile.values))]


def _times_scale(form: Form, units: Preprocessing) -> Form:
    """The model with the scale of one mode, if there is any, multiplied in."""
    if units.scale is None:
        return form
    (mode,), peak = units.scaled, units.scale.max() or 1.0
    return times_rows(form.times(peak), {mode: units.scale / peak})


def _scaled_energies(
    form: Form, units: Preprocessing, unit: float, kept: Modes, tensor: BlockedTensor
) -> Array:
    """`slice_energies` of the model times its scale and the unit."""
    if units.scale is None or len(units.scaled) < 2:
        return slice_energies(_times_scale(form, units).times(unit), kept)
    peak = units.scale.max() or 1.0
    form, scale = form.times(peak * unit), units.scale / peak
    modes = tuple(sorted({*kept, *units.scaled}))
    count = math.prod(form.shape[m] for m in modes) * max(form.head.shape)
    tensor.budget.require(8 * count, "the model's norm in every slice", "scale within one mode")
    each = slice_energies(form, modes)
    return cells.total(each * scale**2, each, kept)


def _expanded_energies(values: Values, kept: Modes) -> Array:
    """`slice_energies` of values that are not multilinear, and so must all be computed."""
    sums: Any = np.zeros(cells.kept_shape(values.shape, kept))
    for box in boxes(values.shape, run_shape(values.shape, _PIECE_ENTRIES)):
        piece, own = values[box], np.asarray(cells.cut(sums, box))
        own += cells.total(cells.Squares(piece), piece, kept)
    return sums


def _squares(tile: Tile, form: Form, offset: Any, scale: Any, link: Link) -> list[Any]:
    block, centred = tile.block, tile.values
    if link is not None:
        model = link(cells.evaluate(form, block)) * (tile.unit if scale is None else 1.0)
    else:
        model = cells.evaluate(form.times(tile.unit) if scale is None else form, block)
    if scale is not None:
        model *= cells.spread(scale * tile.unit, block)
    stored = [np.square(model)] if isinstance(block, Entries) else []
    if offset is not None:
        centred = centred - cells.spread(offset * tile.unit, block)
    residual = tile.masked(np.subtract(centred, model, out=model))
    return [cells.Squares(residual), cells.Squares(tile.values), *stored]


def slice_energies(form: Form, kept: Modes) -> Array:
    """The model's sum of squares over all but the kept modes, without expanding those."""
    shape = cells.kept_shape(form.shape, kept)
    if not kept:
        return np.full(shape, form.energy())
    others = [m for m in range(len(shape)) if m not in kept]
    if isinstance(form, Kruskal):
        rows = khatri_rao([form.factors[m] for m in kept]) * form.weights
        grams = (form.factors[m].T @ form.factors[m] for m in others)
        gram = math.prod(grams, start=np.ones((rows.shape[1],) * 2))
        return np.vecdot(rows @ gram, rows).reshape(shape)
    triangles: list[Any] = [
        None if f is None or m in kept else np.linalg.qr(f, mode="r")
        for m, f in enumerate(form.factors)
    ]
    core = expand(form.core, triangles).transpose(*others, *kept)
    inner = core.shape[len(others) :]
    core = np.asarray(np.linalg.qr(core.reshape(-1, np.prod(inner)), mode="r"))
    part = expand(core.reshape(-1, *inner), [None, *(form.factors[m] for m in kept)])
    return np.square(part).sum(axis=0).reshape(shape)


def relative(distances: Array, energies: Array) -> Array:
    """√(distances / energies), and 0 where both are 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(distances == 0, 0.0, np.sqrt(distances / energies))
