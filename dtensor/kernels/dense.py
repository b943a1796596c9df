"""One dense block's share of each question that a pass can ask."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from dtensor.kernels import products
from dtensor.kernels.forms import Form, Kruskal, Tucker
from dtensor.kernels.products import Array, Factors, boxes, energy, only, without
from dtensor.kernels.reading import Reading

Modes = tuple[int, ...]

# A piece is cast, measured and multiplied while in the cache. Smaller ones contend for the GIL.
_PIECE_BYTES = 2**21
_UNPACKED_FLOPS = 10**6  # OpenBLAS multiplies matrices up to this size without copying them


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
        self._order = list(range(values.ndim))
        if not values.flags.c_contiguous:
            self._order.sort(key=lambda mode: -abs(values.strides[mode]))
        self._position = [self._order.index(mode) for mode in range(values.ndim)]
        self._stored = values.transpose(self._order)
        self._ready = values.dtype == reading.dtype and reading.scale == 1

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
            mode, matrix = products.by_shrinkage(only(factors, modes))[0]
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
            while math.prod(shape[low : high + 1]) < 4 * matrices[low].shape[1]:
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

    def fibres(self, mode: int, index: Sequence[Array]) -> list[Array]:
        """The fibres along `mode` at the given indices of the other modes, as columns."""
        sample = self._convert(np.moveaxis(self.values, mode, -1)[tuple(index)]).T
        self.energy = energy(sample)
        return [sample]

    def residual(self, form: Form) -> list[Array]:
        """The squared distance to `form`, from the differences themselves."""
        factors = [form.factors[m] for m in self._order]
        if isinstance(form, Tucker):
            form = Tucker(np.ascontiguousarray(form.core.transpose(self._order)), factors)
        else:
            form = Kruskal(form.weights, [form.factors[m] for m in self._order])
        steps, room = [], _PIECE_BYTES // 8
        for size in reversed(self._stored.shape):
            steps.append(max(1, min(size, room, 2048)))
            room //= steps[-1]
        distance = norm = 0.0
        for box in boxes(self._stored.shape, steps[::-1]):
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
        if self._ready and not measure and x.nbytes <= _PIECE_BYTES:
            return products.contract(x, matrix, axis)
        out = np.empty((*x.shape[:axis], matrix.shape[1], *x.shape[axis + 1 :]), matrix.dtype)
        try:
            folded = np.reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], -1), copy=False)
        except ValueError:  # a window of a larger array: take slabs, which are views or small
            steps, across, norm = list(x.shape), 0 if axis else 1, 0.0
            steps[across] = max(1, _PIECE_BYTES * x.shape[across] // x.nbytes)
            for box in boxes(x.shape, steps):
                slab = out[(*box[:axis], slice(None), *box[axis + 1 :])]
                product = np.empty(slab.shape, out.dtype)
                norm += self._multiply(product, products.around(x[box], axis), matrix, measure)
                slab[...] = product
        else:
            norm = self._multiply(out, folded, matrix, measure)
        if measure:
            self.energy = norm
        return out

    def _multiply(self, out: Array, folded: Array, matrix: Array, measure: bool) -> float:
        """Contract the middle axis of `folded` into `out`. Returns its squared norm, if asked."""
        size = folded.shape[1]
        target = out.reshape(len(folded), matrix.shape[1], -1)
        if self._ready and not measure and folded.shape[2] > 1:
            np.matmul(matrix.T, folded, out=target)
            return 0.0
        entries = _PIECE_BYTES // matrix.itemsize
        height = size if size <= 4096 else 2048
        width = min(folded.shape[2], max(entries // height, 1024), 8192)
        depth = max(1, entries // (height * width))
        batch = _UNPACKED_FLOPS // (height * matrix.shape[1]) // 8 * 8
        if width == 1 and 0 < batch < depth:
            depth -= depth % batch
        norm = 0.0
        for first, rows, last in boxes(folded.shape, (depth, height, width)):
            piece, part = self._convert(folded[first, rows, last]), target[first, :, last]
            if measure and (piece.flags.c_contiguous or width < 32):
                norm += energy(piece)
            elif measure:
                norm += float(np.vecdot(piece, piece).sum(dtype=np.float64))
            if rows.start:
                part += products.contract(piece, matrix[rows], 1)
            elif width > 1:
                np.matmul(matrix[rows].T, piece, out=part)
            else:
                stack = len(piece) // batch if batch and len(piece) % batch == 0 else 1
                product = part.reshape(stack, -1, matrix.shape[1])
                np.matmul(piece.reshape(stack, -1, piece.shape[1]), matrix[rows], out=product)
        return norm
