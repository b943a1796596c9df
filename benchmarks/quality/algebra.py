"""Tensor algebra in plain NumPy, for the references and for judging fits. It uses no dtensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray as Array
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array


@dataclass(frozen=True)
class Entries:
    """Some entries of a tensor. The others are zeros, or else missing."""

    indices: Array  # one row per mode
    values: Array
    shape: tuple[int, ...]
    missing: bool = False

    @cached_property
    def by_row(self) -> list[csr_array]:
        """For each mode, the matrix that sums over a slice's entries, weighted by their values."""
        count = len(self.values)
        return [
            csr_array((self.values, (rows, np.arange(count))), (size, count))
            for rows, size in zip(self.indices, self.shape)
        ]


Tensor = Array | Entries


class Model(NamedTuple):
    core: Array  # for CP, the vector of weights
    factors: list[Array]

    @property
    def is_cp(self) -> bool:
        return self.core.ndim == 1

    def dense(self) -> Array:
        if not self.is_cp:
            return multiply(self.core, self.factors)
        first, *others = self.factors
        flat = (first * self.core) @ khatri_rao(others, len(self.core)).T
        return flat.reshape([len(f) for f in self.factors])

    def at(self, indices: Array) -> Array:
        rows = [f[i] for f, i in zip(self.factors, indices)]
        if self.is_cp:
            return math.prod(rows) @ self.core
        return np.sum((rows[0] @ unfold(self.core, 0)) * _kronecker_rows(rows[1:]), axis=1)

    def squared_norm(self) -> float:
        grams = [f.T @ f for f in self.factors]
        if self.is_cp:
            return float(self.core @ math.prod(grams) @ self.core)
        return float(np.vdot(self.core, multiply(self.core, grams)))


def unfold(x: Array, mode: int) -> Array:
    return np.moveaxis(x, mode, 0).reshape(x.shape[mode], -1)


def multiply(x: Array, matrices: Sequence[Array | None]) -> Array:
    """The product of `x` with a matrix along each mode that has one."""
    for mode, matrix in enumerate(matrices):
        if matrix is not None:
            before, size, after = x.shape[:mode], x.shape[mode], x.shape[mode + 1 :]
            if after:
                x = matrix @ x.reshape(math.prod(before), size, -1)
            else:
                x = x.reshape(-1, size) @ matrix.T
            x = x.reshape(*before, len(matrix), *after)
    return x


def khatri_rao(factors: Sequence[Array], rank: int) -> Array:
    product = factors[0] if factors else np.ones((1, rank))
    for factor in factors[1:]:
        product = (product[:, None] * factor).reshape(-1, rank)
    return product


def mttkrp(x: Tensor, factors: Sequence[Array], mode: int) -> Array:
    if isinstance(x, Entries):
        return x.by_row[mode] @ math.prod(_other_rows(x, factors, mode))
    size, rank = factors[mode].shape
    left, right = khatri_rao(factors[:mode], rank), khatri_rao(factors[mode + 1 :], rank)
    if len(right) >= len(left):
        partial = (x.reshape(-1, len(right)) @ right).reshape(-1, size, rank)
        return np.einsum("air,ar->ir", partial, left)
    partial = (left.T @ x.reshape(len(left), -1)).reshape(rank, size, -1)
    return np.einsum("rib,br->ir", partial, right)


def project(x: Tensor, factors: Sequence[Array], mode: int) -> Array:
    """The unfolding along `mode` of `x` times the other factors, transposed."""
    if isinstance(x, Entries):
        return x.by_row[mode] @ _kronecker_rows(_other_rows(x, factors, mode))
    return unfold(multiply(x, [None if n == mode else f.T for n, f in enumerate(factors)]), mode)


def _other_rows(x: Entries, factors: Sequence[Array], mode: int) -> list[Array]:
    return [f.take(x.indices[n], axis=0) for n, f in enumerate(factors) if n != mode]


def _kronecker_rows(rows: Sequence[Array]) -> Array:
    product = rows[0]
    for row in rows[1:]:
        product = (product[:, :, None] * row[:, None]).reshape(len(row), -1)
    return product


def error(x: Tensor, model: Model) -> float:
    """‖X − model‖ / ‖X‖ over the observed entries, in float64."""
    if isinstance(x, Entries):
        fitted = model.at(x.indices)
        absent = 0 if x.missing else max(model.squared_norm() - fitted @ fitted, 0)
        return math.sqrt((np.sum((x.values - fitted) ** 2) + absent) / (x.values @ x.values))
    first, *others = model.factors
    residual = energy = 0.0
    step = max(4_000_000 // x[0].size, 1)
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        slab, fitted = x[rows].astype(np.float64), Model(model.core, [first[rows], *others]).dense()
        gaps = np.isnan(slab)
        slab[gaps] = fitted[gaps] = 0
        fitted -= slab
        residual, energy = residual + np.vdot(fitted, fitted), energy + np.vdot(slab, slab)
    return math.sqrt(residual / energy)


def normalized(model: Model) -> Model:
    """A CP model with unit columns."""
    norms = [np.linalg.norm(f, axis=0) for f in model.factors]
    factors = [f / np.where(n > 0, n, 1) for f, n in zip(model.factors, norms)]
    return Model(model.core * math.prod(norms), factors)


def match(a: Model, b: Model) -> float:
    """1 for the same components, or for Tucker the same subspaces.

    For CP, the mean over paired components of the product of their columns' cosines. For Tucker,
    the product over modes of the mean cosine of the principal angles.
    """
    if not a.is_cp:
        bases = [(np.linalg.qr(f).Q, np.linalg.qr(g).Q) for f, g in zip(a.factors, b.factors)]
        return float(math.prod(np.linalg.svdvals(f.T @ g).mean() for f, g in bases))
    cosines = abs(math.prod(f.T @ g for f, g in zip(normalized(a).factors, normalized(b).factors)))
    return float(cosines[linear_sum_assignment(cosines, maximize=True)].mean())


def inflation(model: Model) -> float:
    """The components' squared norms over the CP model's. Far above 1, they cancel."""
    return float(np.sum(normalized(model).core ** 2)) / (model.squared_norm() or 1)
