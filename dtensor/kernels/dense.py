"""One dense block's share of each question that a pass can ask."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dtensor.kernels import pieces, products
from dtensor.kernels.forms import Form, Kruskal
from dtensor.kernels.pieces import PIECE_BYTES
from dtensor.kernels.products import Array, Factors, boxes, energy, run_shape, storage_axes, without
from dtensor.kernels.reading import SAFE_ENERGY, Reading
from dtensor.kernels.subspaces import condensed, orthonormal

Modes = tuple[int, ...]
_FIRST_FIBRES = 16  # for each column, from which a power step on all fibres starts


class DenseBlock:
    """A block of any real dtype and memory layout. It is never changed, nor cast whole.

    Methods take factors already cut to the block's rows, and return one array per output.
    """

    def __init__(self, values: Array, reading: Reading) -> None:
        self.values = values
        self.reading = reading
        self.energy: float | None = None
        """The squared norm, once a method has run, if the reading asks for it."""
        # Products run in storage order, so that a transposed block needs no copy.
        axes = range(values.ndim) if values.flags.c_contiguous else storage_axes(values.strides)
        self._order = list(axes)
        self._position = [self._order.index(mode) for mode in range(values.ndim)]
        self._stored = values.transpose(self._order)
        strides = [stride for stride, n in zip(values.strides, values.shape) if n > 1]
        in_place = min(strides, default=values.itemsize) == values.itemsize  # as BLAS needs
        self._ready = in_place and values.dtype == reading.dtype and reading.scale == 1

    def project(
        self, factors: Factors, keeps: Sequence[Modes], against: Sequence[Array | None]
    ) -> list[Array]:
        """For each entry of `keeps`, the block contracted in all other modes that have a factor.

        Where `against` has a tensor, the one kept mode's unfolding is multiplied with it.
        """
        factors = self._cast(factors)

        def start(modes: list[int]) -> tuple[Modes, Callable[[Modes], Array]]:
            if not modes:
                return (), lambda kept: self._whole().transpose(self._position)
            # Among equals, the fastest varying mode streams best.
            stored = [factors[m] if m in modes else None for m in reversed(self._order)]
            place, matrix = products.by_shrinkage(stored)[0]
            mode = self._order[-1 - place]
            partial = self._contract(self._stored, matrix, self._position[mode])

            def finish(kept: Modes) -> Array:
                rest = without(factors, mode, *kept)
                result = products.project(partial, [rest[m] for m in self._order])
                return result.transpose(self._position)

            return (mode,), finish

        views = self._share(factors, keeps, start)
        return [
            view if w is None else products.inner_along(view, w.astype(view.dtype), kept[0])
            for view, kept, w in zip(views, keeps, against)
        ]

    def mttkrp(self, factors: Factors, keeps: Sequence[Modes]) -> list[Array]:
        """For each entry of `keeps`, the kept modes against the others' Khatri-Rao product."""
        factors = self._cast(factors)
        shape, order = self._stored.shape, self._order

        def start(modes: list[int]) -> tuple[Modes, Callable[[Modes], Array]]:
            matrices = {self._position[m]: f for m in modes if (f := factors[m]) is not None}
            low = high = max(matrices, key=lambda p: (shape[p], p))
            # A short mode would barely shrink the block, so it takes its neighbours along.
            # But the fewer it takes, the more outputs can share the product.
            rank = matrices[low].shape[1]
            enough = 4 * rank if len(keeps) == 1 else min(4 * rank, max(rank, 48))
            while math.prod(shape[low : high + 1]) < enough:
                if high + 1 in matrices:
                    high += 1
                elif low - 1 in matrices:
                    low -= 1
                else:
                    break
            fused = self._stored.reshape(*shape[:low], -1, *shape[high + 1 :])
            matrix = products.khatri_rao([matrices[p] for p in range(low, high + 1)])
            left = order[:low] + order[high + 1 :]
            axes = [p + (p >= low) for p in sorted(range(len(left)), key=left.__getitem__)]
            partial = self._contract(fused, matrix, low).transpose(*axes, low)

            def finish(kept: Modes) -> Array:
                rest = [None if m in kept else factors[m] for m in sorted(left)]
                return products.contract_columns(partial, rest)

            return tuple(order[low : high + 1]), finish

        return self._share(factors, keeps, start)

    def whole(self) -> list[Array]:
        return [self._whole().transpose(self._position)]

    def gram(self, mode: int, basis: Array | None) -> list[Array]:
        """The Gram matrix of the fibres along `mode`, which the block spans, in `basis`."""
        folded = products.around(self._stored, self._position[mode])
        size = folded.shape[1]
        total, norm = np.zeros((size, size)), 0.0
        width = min(folded.shape[2], 2048)
        for box in boxes(folded.shape, (max(1, 2048 // width), size, width)):
            fibres = products.unfold(self._convert(folded[box]), 1)
            norm += energy(fibres)
            if basis is not None:
                fibres = basis.T @ fibres
            total += fibres @ fibres.T
        self.energy = norm
        return [total]

    def power_step(self, mode: int, rows: Array) -> list[Array]:
        """Y = X(n) rows(n)ᵀ, and X ×_n Yᵀ. The block spans all other modes."""
        axis, dtype = self._position[mode], self.reading.dtype
        matrix = np.ascontiguousarray(products.unfold(rows.transpose(self._order), axis), dtype)
        steps = list(self._stored.shape)
        image = np.empty((len(matrix), steps[axis]), dtype)
        total, norm = np.zeros(matrix.shape), 0.0
        steps[axis] = max(PIECE_BYTES // matrix[0].nbytes, 4 * len(matrix))
        for box in boxes(self._stored.shape, steps):
            slices = products.unfold(self._convert(self._stored[box]), axis)
            total += np.matmul(matrix, slices.T, out=image[:, box[axis]]) @ slices
            norm += energy(slices) if self.reading.measure else 0.0
        self.energy = norm
        return [image.T, products.fold(total, self._stored.shape, axis).transpose(self._position)]

    def fibres(self, mode: int, index: Sequence[Array]) -> list[Array]:
        """The fibres along `mode` at the given indices of the other modes, as columns."""
        sample = self._convert(np.moveaxis(self.values, mode, -1)[tuple(index)]).T
        self.energy = energy(sample)
        return [sample]

    def spectra(self, modes: Modes, width: int) -> list[Array]:
        """For modes that the block spans, its fibres `condensed`. Then its squared norm."""
        x, found = np.ascontiguousarray(self._whole()), []
        for axis in (self._position[mode] for mode in modes):
            folded, count = products.around(x, axis), x.size // x.shape[axis]
            columns = min(width, x.shape[axis], count)
            found.append(image := np.zeros((x.shape[axis], width)))
            if not SAFE_ENERGY[0] < self.measured() < SAFE_ENERGY[1]:
                image += 0 * self.measured()  # the pass deals with such values
                continue
            # By their squared norms, since most of a block may be empty.
            shares = np.einsum("anb,anb->ab", folded, folded).cumsum(dtype=np.float64)
            marks = np.linspace(0, shares[-1], _FIRST_FIBRES * columns + 2)[1:-1]
            picked = shares.searchsorted(marks) if count > len(marks) else np.arange(count)
            few = folded[picked // folded.shape[2], :, picked % folded.shape[2]].T
            basis = orthonormal(condensed(few, columns)).astype(x.dtype)
            rows = products.unfold(products.contract(x, basis, axis), axis)
            rows = orthonormal(rows.T.astype(np.float64)).T.astype(x.dtype)
            image[:, :columns] = products.inner_along(x, products.fold(rows, x.shape, axis), axis)
        return [*found, np.array(self.measured())]

    def measured(self) -> float:
        """The squared norm."""
        if self.energy is None:
            self._whole()
        return self.energy or 0.0

    def residual(self, form: Form) -> list[Array]:
        """The squared distance to `form`, from the differences themselves."""
        head = form.head if isinstance(form, Kruskal) else form.head.transpose(self._order)
        factors: list[Any] = [form.factors[m] for m in self._order]
        form = type(form)(np.ascontiguousarray(head), factors)
        steps = run_shape([min(size, 2048) for size in self._stored.shape], PIECE_BYTES // 16)
        distance = norm = 0.0
        for box in boxes(self._stored.shape, steps):
            piece = self._convert(self._stored[box])
            distance += energy(form.cut(box).dense() - piece)
            norm += energy(piece) if self.reading.measure else 0.0
        self.energy = norm
        return [np.array(distance)]

    @staticmethod
    def _share(
        factors: Factors,
        keeps: Sequence[Modes],
        start: Callable[[list[int]], tuple[Modes, Callable[[Modes], Array]]],
    ) -> list[Array]:
        """A dimension tree: outputs that contract the same mode share that first, large product."""
        results: dict[Modes, Array] = {}
        for kept in keeps:
            if kept not in results:
                modes = [m for m, f in enumerate(factors) if f is not None and m not in kept]
                done, finish = start(modes)
                for other in keeps:
                    fits = set(done).isdisjoint(other) if done else other == kept
                    if fits and other not in results:
                        results[other] = finish(other)
        return [results[kept] for kept in keeps]

    def _cast(self, factors: Factors) -> list[Array | None]:
        dtype = self.reading.dtype
        return [None if f is None else np.ascontiguousarray(f, dtype) for f in factors]

    def _convert(self, piece: Array) -> Array:
        if self._ready:
            return piece
        piece = piece.astype(self.reading.dtype)
        if self.reading.scale != 1:
            piece *= self.reading.scale
        return piece

    def _whole(self) -> Array:
        whole = self._convert(self._stored)
        self.energy = energy(whole)
        return whole

    def _contract(self, x: Array, matrix: Array, axis: int) -> Array:
        """`products.contract` on the raw values, which are cast and measured piece by piece."""
        measure = self.reading.measure and self.energy is None
        if self._ready and not measure and x.nbytes <= PIECE_BYTES:
            return products.contract(x, matrix, axis)
        out, norm = pieces.contract(
            x, matrix, axis, None if self._ready else self._convert, measure
        )
        if measure:
            self.energy = norm
        return out
