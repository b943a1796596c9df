"""One block's share of any loss, and of its derivatives with respect to a model.

A model's *parts* are its factors that are not `None`, and then its core if it has one. CP weights
must be ones. By the chain rule, a part's gradient is the tensor of the entries' own derivatives,
contracted with the other parts. The same contraction of the entries' curvatures with the squares
of the parts gives the diagonal of the Gauss-Newton matrix; for Tucker, but for cross terms.
"""

import math
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from dtensor.kernels.dense import DenseBlock
from dtensor.kernels.forms import Form, Kruskal, Tucker
from dtensor.kernels.gaps import GappyBlock, design_matrix
from dtensor.kernels.products import (
    Array,
    Box,
    boxes,
    contract_columns,
    energy,
    inner_along,
    project,
    run_shape,
    unfold,
    without,
)
from dtensor.kernels.reading import Reading
from dtensor.kernels.sparse import Entries, SparseBlock

CAN_LIST = find_spec("numba") is not None
"""Whether dense data can be worked on by its nonzeros, which takes an optional library."""
RUN = 2**19  # nonzeros that are worked on at once
_PIECE = 2**14  # dense entries that are, so that the loss's temporaries stay in the cache
_SLAB, _DESIGN = 2**22, 2**19  # the most entries that are unfolded at once, and of their design
_SPARSE = 12  # entries per nonzero; with more, listing the nonzeros of a dense block pays
_PLAIN = Reading(np.dtype(np.float64))


def parts(form: Form) -> list[Array]:
    factors = [f for f in form.factors if f is not None]
    return [*factors, form.core] if isinstance(form, Tucker) else factors


def part_modes(form: Form) -> list[int | None]:
    """The mode of each part. `None` is the core."""
    modes: list[int | None] = [m for m, f in enumerate(form.factors) if f is not None]
    return [*modes, None] if isinstance(form, Tucker) else modes


def with_parts(form: Form, new: Sequence[Array]) -> Any:
    given = dict(zip(part_modes(form), new))
    factors: list[Any] = [given.get(mode) for mode in range(len(form.factors))]
    return type(form)(given.get(None, form.head), factors)


def squared(form: Form) -> Form:
    return with_parts(form, [np.square(part) for part in parts(form)])


def of_sum(form: Form) -> list[Array]:
    """The gradient of the sum of all the model's entries. Each broadcasts against its part."""
    sums = [f if f is None else f.sum(axis=0) for f in form.factors]
    if isinstance(form, Kruskal):
        return [math.prod(sums[:m] + sums[m + 1 :]) for m in range(len(sums))]  # type: ignore[arg-type,misc]
    columns = [(np.ones(n) if s is None else s)[:, None] for n, s in zip(form.core.shape, sums)]
    modes = [mode for mode, s in enumerate(sums) if s is not None]
    rows = [project(form.core, without(columns, mode)).ravel() for mode in modes]
    return [*rows, math.prod(np.ix_(*(column[:, 0] for column in columns)))]  # type: ignore[list-item]


def census(block: DenseBlock | SparseBlock, loss: Any, corner: Sequence[int]) -> list[Array]:
    """The number of nonzeros and their sum. Refuses an entry that is outside the loss's domain."""
    if isinstance(block, SparseBlock):
        values, entries = block.entries.data, block.entries
        wrong = loss.outside(values) & ~np.isnan(values)
        found = [index[np.argmax(wrong)] for index in entries.coords] if wrong.any() else None
        if found is None and not entries.absent_missing and loss.outside(np.zeros(1))[0]:
            values, wrong, found = np.zeros(1), np.ones(1, bool), _absent(entries)
    else:
        values = block.filled if isinstance(block, GappyBlock) else block.values
        wrong = loss.outside(values)
        if wrong.any():
            wrong &= block.observed if isinstance(block, GappyBlock) else values == values
        found = list(np.unravel_index(np.argmax(wrong), wrong.shape)) if wrong.any() else None
        _measure(block)
    if found is not None:
        index = tuple(int(i) + start for i, start in zip(found, corner))
        raise loss.refusal(float(values.flat[np.argmax(wrong)]), index)
    return [np.array([np.count_nonzero(values), values.sum(dtype=np.float64)])]


def _measure(block: DenseBlock) -> None:
    """Its squared norm, if the reading asks for that."""
    if block.reading.measure:
        values, scale = block.values, block.reading.scale
        pieces = (values[box] for box in boxes(values.shape, run_shape(values.shape, RUN)))
        block.energy = sum(energy(np.multiply(p, scale, dtype=np.float64)) for p in pieces)


def _absent(entries: Entries) -> list[int] | None:
    """The first place that has no stored entry."""
    coords, place = list(entries.coords), []
    for mode, size in enumerate(entries.shape):
        counts = np.bincount(coords[mode].astype(np.intp), minlength=min(size, len(coords[0]) + 1))
        short = np.flatnonzero(counts < float(math.prod(entries.shape[mode + 1 :])))
        if not len(short):
            return None
        place.append(int(short[0]))
        inside = coords[mode] == short[0]
        coords = [index[inside] for index in coords]
    return place


def slopes(
    block: DenseBlock | SparseBlock, form: Form, loss: Any, corner: Sequence[int] | None
) -> list[Array]:
    """The loss and the squared distance; then for each part, its gradient above its diagonal.

    With a `corner`, the block is checked as by `census`, and only the sums are wanted. The model
    and the loss are in the data's own units, and the distance in those of the reading.
    """
    if corner is not None:
        census(block, loss, corner)
    elif isinstance(block, DenseBlock):
        _measure(block)
    share = _Share(form, loss, block.reading.scale, derive=corner is None)
    if isinstance(block, SparseBlock):
        if block.entries.absent_missing or loss.slope_at_zero is not None:
            share.add_entries(block.entries, block.weights)
        else:
            share.add_dense(block.entries, None)
    elif isinstance(block, GappyBlock) and not (block.complete and block.weights is None):
        share.add_dense(block.filled, block.pattern)
    elif loss.slope_at_zero is not None and (few := _few_nonzeros(block.values)):
        share.add_entries(few, None)
    else:
        share.add_dense(block.values, None)
    return [share.sums, *share.slopes]


def _few_nonzeros(values: Array) -> Entries | None:
    if not CAN_LIST or _SPARSE * np.count_nonzero(stored := values != 0) > values.size:
        return None
    coords = np.unravel_index(np.flatnonzero(stored), values.shape)
    return Entries([np.ascontiguousarray(c) for c in coords], values[coords], values.shape, False)


class _Share:
    def __init__(self, form: Form, loss: Any, scale: float, derive: bool) -> None:
        self.form, self.loss, self.scale = form, loss, scale
        self.forms = [form, squared(form)] if derive else []
        self.sums = np.zeros(2)
        self.slopes = [np.zeros((2, *part.shape)) for part in parts(form)] if derive else []

    def _terms(self, data: Array, model: Array, weights: Array | None) -> list[Array]:
        """Adds to the sums, and returns the entries' gradients and curvatures."""
        terms = self.loss.terms(data, model)
        residual = (self.loss.mean(model) - data).ravel()
        residual = residual if self.scale == 1 else residual * self.scale
        if weights is None:
            self.sums += terms[0].sum(), residual @ residual
            return list(terms[1:])
        self.sums += np.vdot(terms[0], weights), (residual * weights.ravel()) @ residual
        return [each * weights for each in terms[1:]]

    def add_entries(self, entries: Entries, weights: Array | None) -> None:
        """If the others are zeros, all entries are first taken for zeros, in factored form."""
        slope = 0.0 if entries.absent_missing else self.loss.slope_at_zero
        if not entries.absent_missing:
            form, linear = self.form, of_sum(self.form)
            self.sums += slope * np.sum(linear[0] * parts(form)[0]), form.times(self.scale).energy()
            for out, each in zip(self.slopes, linear):
                out[0] += slope * each
        weights = None if weights is None else np.broadcast_to(weights, len(entries.data))
        for number, run in enumerate(entries.runs(RUN)):
            block = SparseBlock(run, _PLAIN)
            model, own = block.evaluate(self.form), slice(number * RUN, (number + 1) * RUN)
            terms = self._terms(block.data, model, None if weights is None else weights[own])
            if not entries.absent_missing:
                self.sums -= slope * model.sum(), energy(model * self.scale)
                terms[0] = terms[0] - slope
            for order, (form, data) in enumerate(zip(self.forms, terms)):
                contracted = _contracted(SparseBlock(run._replace(data=data), _PLAIN), form)
                for out, each in zip(self.slopes, contracted):
                    out[order] += each

    def add_dense(self, values: Array | Entries, pattern: Array | None) -> None:
        """Slab by slab, as a matrix whose model is one factor times its design matrix."""
        shape, modes = values.shape, part_modes(self.form)
        lead = max((m for m in modes if m is not None), key=lambda m: shape[m] / self.form.rank(m))
        columns = max(min(_SLAB // shape[lead], _DESIGN // self.form.rank(lead)), 1)
        steps = list(run_shape([n for m, n in enumerate(shape) if m != lead], columns))
        steps.insert(lead, shape[lead])
        for box in boxes(shape, steps):
            forms = [form.cut(box) for form in self.forms or [self.form]]
            slab = _filled(values, box) if isinstance(values, Entries) else values[box]
            weights = None if pattern is None else unfold(pattern[box], lead)
            products = self._products(unfold(slab, lead), weights, forms, lead)
            for order, (form, (left, right)) in enumerate(zip(forms, products)):
                for out, mode, each in zip(self.slopes, modes, _finished(left, right, form, lead)):
                    out[order][_place(form, mode, box)] += each

    def _products(
        self, matrix: Array, weights: Array | None, forms: list[Form], lead: int
    ) -> list[tuple[Array, Array]]:
        """D Bᵀ and Aᵀ D, for the gradients and the curvatures D of the matrix A B."""
        pairs = [(np.asarray(form.factors[lead]), design_matrix(form, lead)) for form in forms]
        sums = [(np.zeros(a.shape), np.zeros(b.shape)) for a, b in pairs[: len(self.forms)]]
        width = min(matrix.shape[1], max(_PIECE // len(matrix), 256))
        for rows, columns in boxes(matrix.shape, (_PIECE // width, width)):
            data = np.ascontiguousarray(matrix[rows, columns], np.float64)
            model, own = pairs[0][0][rows] @ pairs[0][1][:, columns], None
            if weights is not None:
                own = np.ascontiguousarray(weights[rows, columns], np.float64)
                data = data + (own == 0) * (model + 1e-100)  # any loss is finite at a perfect fit
            terms = self._terms(data, model, own)
            for (factor, design), (left, right), each in zip(pairs, sums, terms):
                left[rows] += each @ design[:, columns].T
                right[:, columns] += factor[rows].T @ each
        return sums


def _contracted(block: SparseBlock, form: Form) -> list[Array]:
    """For each part, the block contracted with all the others."""
    keeps = [() if mode is None else (mode,) for mode in part_modes(form)]
    if isinstance(form, Kruskal):
        return block.mttkrp(form.factors, keeps)
    return block.project(form.factors, keeps, [form.core if kept else None for kept in keeps])


def _finished(left: Array, right: Array, form: Form, lead: int) -> Iterator[Array]:
    """`_contracted`, from `_products`."""
    others = without(form.factors, lead)
    partial = right.reshape(len(right), *(n for m, n in enumerate(form.shape) if m != lead))
    if isinstance(form, Kruskal):
        partial, rest = np.moveaxis(partial, 0, -1), others[:lead] + others[lead + 1 :]
        for mode in range(len(others)):
            kept = mode - (mode > lead)
            yield left if mode == lead else contract_columns(partial, without(rest, kept))
        return
    partial = np.ascontiguousarray(np.moveaxis(partial, 0, lead))
    for part in part_modes(form):
        if part is None:
            yield project(partial, others)
        elif part == lead:
            yield left
        else:
            yield inner_along(project(partial, without(others, part)), form.core, part)


def _place(form: Form, mode: int | None, box: Box) -> Any:
    if mode is not None:
        return box[mode]
    return tuple(rows if f is None else slice(None) for rows, f in zip(box, form.factors))


def _filled(entries: Entries, box: Box) -> Array:
    """A box of a sparse block, with its zeros."""
    spans = [range(n)[rows] for n, rows in zip(entries.shape, box)]
    inside = np.ones(len(entries.data), bool)
    for index, span, size in zip(entries.coords, spans, entries.shape):
        if len(span) < size:
            inside &= (index >= span.start) & (index < span.stop)
    values = np.zeros([len(span) for span in spans])
    places = (index[inside].astype(np.intp) - s.start for index, s in zip(entries.coords, spans))
    values[tuple(places)] = entries.data[inside]
    return values
