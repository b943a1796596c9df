"""One sparse block's share of each question. Time and memory follow the stored entries."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dtensor.kernels.dense import Modes
from dtensor.kernels.forms import Form, Tucker, in_double, stable_energy, take
from dtensor.kernels.products import Array, Factors, contract, energy, unfold
from dtensor.kernels.reading import Reading

_PIECE_ENTRIES = 2**18  # of the rows of a design matrix that are formed at once
_VIEW_ENTRIES = 2**20  # of the rows of a view that are formed at once
_CANCELLED = 1e-10  # a difference of squared norms this small has few digits left


class Entries(NamedTuple):
    """The stored entries of a sparse block, each place at most once."""

    coords: Sequence[Array]
    data: Array
    shape: tuple[int, ...]
    absent_missing: bool
    """Whether the other entries are missing, rather than zeros."""

    @classmethod
    def of(cls, array: Any) -> "Entries":
        """From a pydata sparse array, without a copy if it is in coordinate format."""
        array = array.asformat("coo")
        missing = bool(np.isnan(array.fill_value))
        if array.fill_value != 0 and not missing:
            raise ValueError(
                f"The sparse tensor's fill_value is {array.fill_value}. It must be 0 (absent "
                "entries are zeros) or NaN (they are missing)."
            )
        coords, data = array.coords, array.data
        if missing and (gaps := np.isnan(data)).any():
            coords, data = coords[:, ~gaps], data[~gaps]
        return cls([np.ascontiguousarray(index) for index in coords], data, array.shape, missing)

    def runs(self, length: int) -> Iterator["Entries"]:
        """At most `length` entries at a time, so that work on them takes little memory."""
        for start in range(0, max(len(self.data), 1), length):
            run = slice(start, start + length)
            yield self._replace(coords=[index[run] for index in self.coords], data=self.data[run])

    def designs(self, form: Form, mode: int) -> Iterator[tuple[slice, Array]]:
        """Piece by piece, the vector that each entry's row of one factor is multiplied with."""
        others = [m for m in range(len(self.shape)) if m != mode]
        width = math.prod(f.shape[1] for f in form.factors if f is not None)
        step = max(64, _PIECE_ENTRIES // (width if isinstance(form, Tucker) else len(form.weights)))
        for start in range(0, len(self.data), step):
            piece = slice(start, start + step)
            if not isinstance(form, Tucker):
                rows = (form.factors[m][self.coords[m][piece]] for m in others)
                yield piece, math.prod(rows, start=form.weights)
                continue
            whole = [m for m in others if form.factors[m] is None]
            rest = [m for m in others if m not in whole]
            count = len(self.data[piece])
            product = np.ones((count, 1))
            for m in rest:
                row = np.asarray(form.factors[m])[self.coords[m][piece]]
                product = (product[:, :, None] * row[:, None, :]).reshape(count, -1)
            core = form.core.transpose(*whole, *rest, mode)
            core = core[tuple(self.coords[m][piece] for m in whole)]
            if whole:
                yield piece, (product[:, None] @ core.reshape(count, -1, core.shape[-1]))[:, 0]
            else:
                yield piece, product @ core.reshape(-1, core.shape[-1])

    def evaluate(self, form: Form) -> Array:
        """The model's values at the stored places."""
        mode, factor = next((m, f) for m, f in enumerate(form.factors) if f is not None)
        values = np.empty(len(self.data))
        for piece, design in self.designs(form, mode):
            values[piece] = np.vecdot(design, factor[self.coords[mode][piece]])
        return values


class SparseBlock:
    """Has the methods of `DenseBlock`. If absent entries are missing, those of `GappyBlock`."""

    def __init__(self, entries: Entries, reading: Reading, weights: Array | None = None) -> None:
        from dtensor.kernels import compiled

        self._compiled = compiled
        self.entries, self.reading = entries, reading
        self.coords, self.shape = entries.coords, entries.shape
        self.data = np.ascontiguousarray(entries.data, np.float64)
        if reading.scale != 1:
            self.data = self.data * reading.scale
        self.filled, self.weights = self.data, weights
        """The values, and the weights that `data` holds them times."""
        if weights is not None:
            self.data = self.data * weights
        self.energy = float(self.data @ self.filled) if reading.measure else None

    def project(
        self, factors: Factors, keeps: Sequence[Modes], against: Sequence[Array | None]
    ) -> list[Array]:
        modes = [m for m, f in enumerate(factors) if f is not None]
        results: dict[Modes, Array] = {}
        for kept, w in zip(keeps, against):
            if w is not None and self._is_mostly_empty(factors, kept):
                out = results[kept] = np.zeros((self.shape[kept[0]], w.shape[kept[0]]))
                for piece, design in self.entries.designs(Tucker(w, factors), kept[0]):
                    np.add.at(out, self.coords[kept[0]][piece], self.data[piece, None] * design)
            elif w is not None:
                matrix = np.ascontiguousarray(unfold(w, kept[0]).T)
                views = (np.moveaxis(v, kept[0], 0) for _, v in self._slabs(factors, kept))
                pieces = (view.reshape(len(view), -1) @ matrix for view in views)
                results[kept] = np.concatenate(list(pieces))
            elif kept or len(modes) < len(factors):
                results[kept] = next(self._slabs(factors, kept, math.inf))[1]
            else:
                # A view with one mode kept costs far less per nonzero than the core itself.
                known = [k[0] for k, a in zip(keeps, against) if k in results and a is None]
                mode = min(known or modes, key=self.shape.__getitem__)
                factor = np.asarray(factors[mode])
                slabs = [(slice(None), results[mode,])] if known else self._slabs(factors, (mode,))
                results[kept] = sum(contract(v, factor[rows], mode) for rows, v in slabs)  # type: ignore[assignment]
        return [results[kept] for kept in keeps]

    def mttkrp(self, factors: Factors, keeps: Sequence[Modes]) -> list[Array]:
        results = []
        for kept in keeps:
            indices, matrices = self._operands(factors, kept)
            out = aligned_zeros((*(self.shape[m] for m in kept), matrices[0].shape[1]))
            flat = out.reshape(-1, out.shape[-1])
            self._compiled.add_products(flat, self._rows(kept), self.data, indices, matrices)
            results.append(out)
        return results

    def evaluate(self, form: Form) -> Array:
        """As `Entries.evaluate`, but compiled."""
        if isinstance(form, Tucker):
            return self.entries.evaluate(form)
        values, factors = np.empty(len(self.data)), list(form.factors)
        factors[0] = factors[0] * form.weights
        self._compiled.sum_products(values, *self._operands(factors, ()))
        return values

    def gram(self, mode: int, basis: Array | None) -> list[Array]:
        from scipy.sparse import csr_array

        others = tuple(m for m in range(len(self.shape)) if m != mode)
        distinct, numbers = np.unique(self._rows(others), return_inverse=True)
        shape = (len(distinct), self.shape[mode])
        fibres = csr_array((self.data, (numbers, self.coords[mode])), shape)
        if basis is None:
            return [(fibres.T @ fibres).toarray()]
        total = np.zeros(basis.shape)
        for start in range(0, shape[0], 2048):
            rotated = fibres[start : start + 2048] @ basis
            total += rotated.T @ rotated
        return [total]

    def residual(self, form: Form) -> list[Array]:
        form = in_double(form)
        model = self.entries.evaluate(form)
        if self.weights is not None:
            return [np.array(np.sum(self.weights * np.square(self.filled - model)))]
        distance = energy(self.data - model)
        if not self.entries.absent_missing:
            whole = stable_energy(form)
            distance += whole - energy(model)  # what the model has at the absent entries
            if distance < _CANCELLED * whole:
                distance = _distance(form, self.coords, self.data)
        return [np.array(distance)]

    def rows(self, form: Form, mode: int) -> list[Array]:
        rank = form.rank(mode)
        rhs = np.zeros((self.shape[mode], rank))
        grams = np.zeros((self.shape[mode], rank * (rank + 1) // 2))
        roots = None if self.weights is None else np.broadcast_to(self.weights**0.5, len(self.data))
        for piece, design in self.entries.designs(form, mode):
            rows, data = self.coords[mode][piece], self.filled[piece]
            if roots is not None:
                design, data = design * roots[piece, None], data * roots[piece]
            design = np.ascontiguousarray(design, np.float64)
            self._compiled.add_equations(grams, rhs, rows, data, design)
        return [rhs, grams]

    def _is_mostly_empty(self, factors: Factors, kept: Modes) -> bool:
        """Whether uncompressed modes give a view more rows than there are entries."""
        whole = [n for m, n in enumerate(self.shape) if factors[m] is None and m not in kept]
        return bool(whole) and self.shape[kept[0]] * math.prod(whole) > len(self.data)

    def _operands(self, factors: Factors, kept: Modes) -> tuple[tuple, tuple]:
        used = [(m, f) for m, f in enumerate(factors) if f is not None and m not in kept]
        # Numba needs one type per tuple, and counts a read-only array as another.
        return (
            tuple(_read_only(self.coords[m], self.coords[0].dtype) for m, _ in used),
            tuple(_read_only(_aligned(f), np.float64) for _, f in used),
        )

    def _rows(self, modes: Modes) -> Array:
        """Each entry's number in the C-ordered grid of `modes`."""
        if len(modes) == 1:
            return _read_only(self.coords[modes[0]], self.coords[0].dtype)
        rows = np.zeros(len(self.data), np.int64)
        for mode in modes:
            rows = rows * self.shape[mode] + self.coords[mode].astype(np.int64)
        return _read_only(rows, np.int64)

    def _slabs(
        self, factors: Factors, kept: Modes, most: float = _VIEW_ENTRIES
    ) -> Iterator[tuple[slice, Array]]:
        """A view in slabs of about `most` entries, cut along the first of `kept`."""
        free = (*kept, *(m for m, f in enumerate(factors) if f is None and m not in kept))
        indices, matrices = self._operands(factors, free)
        axes = np.argsort([*free, *(m for m in range(len(factors)) if m not in free)])
        sizes, widths = [self.shape[m] for m in free], [f.shape[1] for f in matrices]
        rows, inner = self._rows(free), math.prod(sizes[1:])
        length = sizes[0] if free else 1
        step = int(min(length, max(1, most / (inner * math.prod(widths)))))
        if matrices:
            order, bounds = self._compiled.group(rows, length * inner)
        for start in range(0, length, step):
            count = min(step, length - start)
            out = np.zeros((count * inner, math.prod(widths)))
            if matrices:
                own = bounds[start * inner :]
                self._compiled.add_kroneckers(out, order, own, self.data, indices, matrices)
            else:
                inside = (rows >= start * inner) & (rows < (start + count) * inner)
                out[rows[inside] - start * inner, 0] = self.data[inside]
            shape = [count, *sizes[1:], *widths] if free else widths
            yield slice(start, start + count), out.reshape(shape).transpose(axes)


def _distance(form: Form, coords: Sequence[Array], data: Array) -> float:
    """The squared distance to a sparse tensor of zeros, with no difference of norms.

    Empty slices are summed in factored form, and what is left is halved until it can be expanded.
    That is quick if the model is near the data, whose entries then fill a few boxes.
    """
    if not len(data):
        return stable_energy(form)
    distance, coords = 0.0, list(coords)
    for mode, size in enumerate(form.shape):
        used = np.zeros(size, bool)
        used[coords[mode]] = True
        if not used.all():
            distance += stable_energy(take(form, {mode: ~used}))
            form, coords[mode] = take(form, {mode: used}), (np.cumsum(used) - 1)[coords[mode]]
    if math.prod(form.shape) <= _PIECE_ENTRIES:
        difference = form.dense()
        difference[tuple(coords)] -= data
        return distance + energy(difference)
    mode = int(np.argmax(form.shape))
    middle = form.shape[mode] // 2
    for rows in slice(0, middle), slice(middle, form.shape[mode]):
        inside = (coords[mode] >= rows.start) & (coords[mode] < rows.stop)
        half = [index[inside] for index in coords]
        half[mode] -= rows.start
        distance += _distance(take(form, {mode: rows}), half, data[inside])
    return distance


def aligned_zeros(shape: Sequence[int], dtype: Any = np.float64) -> Array:
    """Rows are fetched at random, and one that straddles a further cache line costs far more."""
    spacious = np.zeros(math.prod(shape) + 16, dtype)
    start = -spacious.ctypes.data % 64 // spacious.itemsize
    return spacious[start : start + math.prod(shape)].reshape(shape)


def _aligned(matrix: Array) -> Array:
    copy = aligned_zeros(matrix.shape)
    copy[...] = matrix
    return copy


def _read_only(array: Array, dtype: Any) -> Array:
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view
