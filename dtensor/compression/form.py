"""A chunk's values as a quantised Tucker form: its bytes, and the values that it stands for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dtensor.compression import bases, contexts
from dtensor.compression.bases import Basis
from dtensor.compression.scaling import Span
from dtensor.compression.wire import Damaged, Reader, Writer
from dtensor.kernels.products import Array

COARSE = 2.0**24  # steps, to a level of the coarse core


@dataclass(eq=False)
class Form:
    span: Span
    precision: np.dtype
    """Of the arithmetic."""
    bases: list[Basis]
    step: float
    levels: Array
    """The core, in steps. It ends with its last nonzero slice along modes that have a matrix."""
    coarse: Array | None = None
    """The part of the core that is too large for 32 bits."""
    model: contexts.Model | None = None
    correction_step: float = 0.0
    corrections: Array | None = None
    """For each entry, what brings it within a pointwise bound."""

    def smooth(self) -> Array:
        """The product of the core and the factors."""
        core = np.multiply(self.levels, self.step, dtype=self.precision, order="C")
        if self.coarse is not None:
            core += self.coarse * (COARSE * self.step)
        return bases.synthesise(core, self.bases)

    def values(self, dtype: np.dtype, smooth: Array | None = None) -> Array:
        smooth = self.smooth() if smooth is None else smooth
        return self.span.restore(smooth, dtype, self.corrections, self.correction_step)

    def write(self, out: Writer) -> None:
        out.real(self.step)
        out.integers(self.precision == np.float64)
        for basis, extent in zip(self.bases, self.levels.shape):
            basis.write(out)
            out.integers(*[extent] * basis.is_matrix)
        order = walking_order(self.levels.shape, self.bases)
        out.integers(*order)
        contexts.write(out, self.levels.transpose(order), self.model)
        out.integers(self.coarse is not None, self.corrections is not None)
        if self.coarse is not None:
            contexts.write(out, self.coarse)
        if self.corrections is not None:
            out.real(self.correction_step)
            contexts.write(out, self.corrections)

    @classmethod
    def read(cls, source: Reader, shape: tuple[int, ...], span: Span) -> "Form":
        step = source.real()
        precision = np.dtype(np.float64 if source.integer(1) else np.float32)
        factors, extents = [], []
        for size in shape:
            factors.append(Basis.read(source, size))
            extents.append(source.integer(size, 1) if factors[-1].is_matrix else size)
        order = [source.integer(len(shape) - 1) for _ in shape]
        if len(set(order)) < len(shape) or not 0 < step < 1e9:
            raise Damaged("its header is impossible")
        levels = contexts.read(source, tuple(extents[mode] for mode in order), True)
        form = cls(span, precision, factors, step, levels.transpose(np.argsort(order)))
        coarse, corrected = source.integer(1), source.integer(1)
        if coarse:
            form.coarse = contexts.read(source, tuple(extents))
        if corrected:
            form.correction_step, form.corrections = source.real(), contexts.read(source, shape)
        return form


def walking_order(shape: Sequence[int], factors: Sequence[Basis]) -> list[int]:
    """Of the core's modes. Short and learnt ones go first, since rows should be long and even."""
    return sorted(range(len(shape)), key=lambda m: (shape[m] >= 16, factors[m].directions is None))
