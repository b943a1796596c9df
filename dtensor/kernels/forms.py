"""The two factored forms of a tensor, as bare arrays."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from dtensor.kernels.products import Array, Box, Factors, energy, expand, gram_matrices, khatri_rao


class Tucker(NamedTuple):
    """core ×₁ factors[0] … ×_N factors[N-1]. A mode whose factor is `None` is uncompressed."""

    core: Array
    factors: Factors

    @property
    def head(self) -> Array:
        return self.core

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(n if f is None else len(f) for n, f in zip(self.core.shape, self.factors))

    def rank(self, mode: int) -> int:
        return self.core.shape[mode]

    def cut(self, box: Box) -> Self:
        """The part of the tensor inside `box`, as views."""
        inner = tuple(rows if f is None else slice(None) for rows, f in zip(box, self.factors))
        factors = [None if f is None else f[rows] for rows, f in zip(box, self.factors)]
        return type(self)(self.core[inner], factors)

    def dense(self) -> Array:
        """A new array, even if no mode is compressed."""
        values = expand(self.core, self.factors)
        return values.copy() if values is self.core else values

    def energy(self) -> float:
        """The squared norm."""
        return float(np.vdot(self.core, expand(self.core, gram_matrices(self.factors))))

    def times(self, scale: float) -> Self:
        return self if scale == 1 else type(self)(self.core * np.float64(scale), self.factors)


class Kruskal(NamedTuple):
    """The sum over r of weights[r] times the outer product of the factors' columns r."""

    weights: Array
    factors: Sequence[Array]

    @property
    def head(self) -> Array:
        return self.weights

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(f) for f in self.factors)

    def rank(self, mode: int) -> int:
        return len(self.weights)

    def cut(self, box: Box) -> Self:
        """The part of the tensor inside `box`, as views."""
        return type(self)(self.weights, [f[rows] for rows, f in zip(box, self.factors)])

    def dense(self) -> Array:
        # One product of two Khatri-Rao halves, split where they are smallest.
        shape = self.shape
        split = min(
            range(len(shape) - 1, 0, -1), key=lambda n: math.prod(shape[:n]) + math.prod(shape[n:])
        )
        left, right = khatri_rao(self.factors[:split]), khatri_rao(self.factors[split:])
        return np.reshape((left * self.weights) @ right.T, shape)

    def energy(self) -> float:
        """The squared norm."""
        return float(self.weights @ np.prod([f.T @ f for f in self.factors], axis=0) @ self.weights)

    def times(self, scale: float) -> Self:
        return type(self)(self.weights * np.float64(scale), self.factors)


Form = Tucker | Kruskal
"""Each has a small `head`, which is its core or weights, and the same methods."""


def in_double(form: Form) -> Any:
    factors: list[Any] = [f if f is None else np.asarray(f, np.float64) for f in form.factors]
    return type(form)(np.asarray(form.head, np.float64), factors)


def take(form: Form, rows: Mapping[int, Array | slice]) -> Form:
    """The form of the given rows of some modes."""
    head, factors = form.head, list[Any](form.factors)
    for mode, wanted in rows.items():
        if factors[mode] is None:
            head = head[(slice(None),) * mode + (wanted,)]
        else:
            factors[mode] = factors[mode][wanted]
    return type(form)(head, factors)


def stable_energy(form: Form) -> float:
    """The squared norm, true even where it is tiny beside the factors; Gram matrices lose that."""
    triangles: list[Any] = [f if f is None else np.linalg.qr(f, mode="r") for f in form.factors]
    if isinstance(form, Tucker):
        return energy(expand(form.core, triangles))
    product: Any = form.weights[None]
    for triangle in triangles[:-1]:
        product = np.linalg.qr(khatri_rao([product, triangle]), mode="r")
    return energy(product @ triangles[-1].T)
