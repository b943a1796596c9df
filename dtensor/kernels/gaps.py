"""Dense blocks with missing values."""

import math
from functools import cached_property

import numpy as np

from dtensor.kernels import buffers
from dtensor.kernels.dense import DenseBlock
from dtensor.kernels.forms import Form, Tucker
from dtensor.kernels.products import (
    Array,
    boxes,
    energy,
    expand,
    khatri_rao,
    storage_axes,
    unfold,
    without,
)
from dtensor.kernels.reading import Reading
from dtensor.kernels.sparse import Entries

_PAIR_ENTRIES = 2**17  # of the products of pairs that are formed at once


def with_nan(values: Array) -> Array:
    """The block with NaN for masked entries."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return np.where(np.ma.getmaskarray(values), np.nan, values.data)
    return np.asarray(values)


def observed(values: Array | Entries) -> Array | Entries:
    if isinstance(values, Entries):
        return values._replace(data=np.ones(len(values.data)), absent_missing=False)
    return values == values


def misfit(values: Array | Entries, form: Form | None, weight: float) -> Array | Entries:
    """weight·values − form where observed, and zero in the gaps."""
    if isinstance(values, Entries):
        data = weight * values.data.astype(np.float64) - (values.evaluate(form) if form else 0)
        return values._replace(data=data, absent_missing=False)
    if form is not None and weight == 1:
        difference = np.subtract(values, model := form.dense(), out=model)
    else:
        difference = np.multiply(values, weight, dtype=np.float64)
        difference -= 0 if form is None else form.dense()
    return _zero_filled(difference, values == values, out=difference)


def _quick_squares(values: Array) -> float:
    """The sum of squares of floats. A NaN spoils it, and that is far quicker than testing each."""
    early = values.dtype.kind != "f" or np.isnan(values[(0,) * (values.ndim - 1)]).any()
    return math.nan if early else energy(values)


def empty_like(values: Array) -> Array:
    """In the same memory order, and recycled from tile to tile."""
    axes = storage_axes(values.strides)
    stored = buffers.empty([values.shape[axis] for axis in axes], values.dtype)
    return stored.transpose(np.argsort(axes))


def _zero_filled(values: Array, seen: Array, out: Array | None = None) -> Array:
    # Unlike a masked assignment, a product of the bits has no branch for gaps to mispredict.
    if values.itemsize > 8:
        return np.where(seen, values, 0)
    out = empty_like(values) if out is None else out
    bits = f"i{values.itemsize}"
    np.multiply(values.view(bits), seen, out=out.view(bits))
    return out


class GappyBlock(DenseBlock):
    """Contractions see zeros in the gaps. Distances and equations leave the gaps out."""

    weights: Array | None = None

    def __init__(self, values: Array, reading: Reading) -> None:
        self._raw = with_nan(values)
        self.squares = _quick_squares(self._raw)
        self.complete = self._raw.dtype.kind != "f" or not math.isnan(self.squares)
        filled = self._raw if self.complete else _zero_filled(self._raw, self.observed)
        super().__init__(filled, reading)
        self.filled = self.values
        """The values, with zeros in the gaps."""

    @cached_property
    def observed(self) -> Array:
        return np.broadcast_to(True, self._raw.shape) if self.complete else self._raw == self._raw

    @property
    def pattern(self) -> Array:
        """Each entry's weight in a distance."""
        return self.observed

    def residual(self, form: Form) -> list[Array]:
        if self.complete:
            return super().residual(form)
        whole = self._whole().transpose(self._position)
        return [np.array(energy((whole - form.dense()) * self.observed))]

    def whole(self) -> list[Array]:
        return [np.where(self.observed, super().whole()[0], np.nan)]

    def rows(self, form: Form, mode: int) -> list[Array]:
        """For each row of one factor, its normal equations over the entries observed in its slice.

        The Gram matrices come as their upper triangles.
        """
        shape = self.values.shape
        rank = form.rank(mode)
        pairs = rank * (rank + 1) // 2
        grams, rhs = np.zeros((pairs, shape[mode])), np.zeros((rank, shape[mode]))
        steps, room, norm = list(shape), max(_PAIR_ENTRIES // pairs, 256), 0.0
        for other in reversed(self._order):
            if other != mode:
                steps[other] = max(1, min(shape[other], room))
                room //= steps[other]
        for box in boxes(shape, steps):
            design = design_matrix(form.cut(box), mode)
            products = np.empty((pairs, design.shape[1]))
            for r, start in enumerate(np.cumsum([0, *range(rank, 1, -1)])):
                np.multiply(design[r], design[r:], out=products[start : start + rank - r])
            values = unfold(self._convert(self.values[box]), mode)
            grams += products @ unfold(self.pattern[box], mode).T.astype(np.float64)
            rhs += design @ values.T
            norm += energy(values) if self.reading.measure else 0.0
        self.energy = norm
        return [rhs.T, grams.T]


class WeightedBlock(GappyBlock):
    """Contractions see each value times its weight, and norms each square times it."""

    weights: Array

    def __init__(self, values: Array, weights: Array, reading: Reading) -> None:
        super().__init__(values, reading)
        self.weights = weights
        DenseBlock.__init__(self, self.filled * weights, reading)

    @property
    def energy(self) -> float:
        unit = self.reading.scale
        return float(np.sum((self.values * unit) * (self.filled * unit)))

    @energy.setter
    def energy(self, unweighted: float | None) -> None:
        """What the products measure on the way is of no use."""

    @cached_property
    def pattern(self) -> Array:
        return self.observed * self.weights

    def residual(self, form: Form) -> list[Array]:
        difference = np.multiply(self.filled, self.reading.scale, dtype=np.float64) - form.dense()
        return [np.array(np.sum(difference * difference * self.pattern))]

    def whole(self) -> list[Array]:
        return [np.multiply(self._raw, self.reading.scale, dtype=np.float64)]


def design_matrix(form: Form, mode: int) -> Array:
    """The matrix that a mode's factor multiplies to give the model's unfolding."""
    if isinstance(form, Tucker):
        return unfold(expand(form.core, without(form.factors, mode)), mode)
    others = [f for m, f in enumerate(form.factors) if m != mode]
    return np.ascontiguousarray((khatri_rao(others) * form.weights).T)
