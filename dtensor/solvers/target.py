"""What a descent runs on: the data itself, or a compressed copy that stands in for it."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Form, Tucker
from dtensor.kernels.products import Array, Factors, energy, only, without
from dtensor.kernels.subspaces import outside
from dtensor.solvers.driver import can_subtract, magnification, uncertainty

_PULL = 0.01  # times the Bayesian prior that unobserved values are like the observed ones
_DIGITS = 1e-6  # of a distance that a descent must see change, where a residual costs no read


@dataclass(frozen=True)
class Target:
    """A model M lies at the distance `lost` + `weight` · ‖√`mask` · (T − M)‖² from it.

    T is `tensor`, expanded in the orthonormal `bases` of the modes that have one.
    """

    tensor: BlockedTensor
    bases: Factors
    lost: float = 0.0
    weight: float = 1.0
    mask: Array | None = None
    """Weights from 0 to 1, of size 1 along every mode with a basis. `tensor` holds T times them."""

    @classmethod
    def of(cls, tensor: BlockedTensor) -> Self:
        return cls(tensor, [None] * tensor.ndim)

    @classmethod
    def copy(cls, data: BlockedTensor, wide: Tucker, **fields: Any) -> Self:
        core = np.ascontiguousarray(wide.core, np.float64)
        tensor = data.holding(core)
        tensor.known_energy = masked_energy(core, fields.get("mask"))
        return cls(tensor, wide.factors, **fields)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(n if q is None else len(q) for n, q in zip(self.tensor.shape, self.bases))

    @property
    def has_gaps(self) -> bool:
        return self.mask is not None or self.tensor.has_gaps

    @cached_property
    def observed(self) -> BlockedTensor:
        """The pattern of gaps, as a tensor."""
        return self.tensor.observed() if self.mask is None else self.tensor.holding(self.mask)

    def total(self) -> float:
        """The distance of the zero model."""
        return self.lost + self.weight * self.tensor.energy

    def mean_fibre(self) -> Array:
        """Of a copy with a mask."""
        mask = np.asarray(self.mask)
        places = tuple(mode for mode, n in enumerate(mask.shape) if n > 1)
        return self.tensor.source.array.sum(axis=places, keepdims=True) / mask.sum()

    @cached_property
    def anchored(self) -> Self:
        """With a very light pull towards the mean where the mask is zero.

        Without it, a model grows without bound there for the last digits of its error.
        """
        if self.mask is None or self.mask.all() or self.lost <= 0:
            return self
        values, mean = self.tensor.source.array, self.mean_fibre()
        variation = self.weight * masked_energy(values - self.mask * mean, self.mask)
        pull = _PULL * self.lost / (variation + self.lost) * (self.mask == 0)
        wide = Tucker(values + pull * mean, self.bases)
        return self.copy(
            self.tensor, wide, lost=self.lost, weight=self.weight, mask=self.mask + pull
        )

    def in_coordinates(self, modes: Collection[int]) -> tuple[Self, Factors]:
        """The target for models whose factors in `modes` are coordinates, and their bases."""
        return replace(self, bases=without(self.bases, *modes)), only(self.bases, [*modes])

    def distance(self, model: Form, explained: float, exactly: bool = False) -> float:
        """Given 2⟨T, M⟩ − ‖M‖². Where that would leave too few digits, it forms the residual."""
        if self.subtracts(distance := self.total() - explained, model) and not exactly:
            return distance
        if not self.tensor.meter.allows(1):
            return max(distance, self.doubt(math.inf))
        inner = coordinates(model, self.bases)
        if self.mask is None:
            distance = self.tensor.distance(inner)
        else:
            distance = masked_energy(
                self.tensor.source.array - self.mask * inner.dense(), self.mask
            )
        factors: list[Any] = list(model.factors)
        for mode, basis in enumerate(self.bases):  # the parts of the model outside the bases
            if basis is not None and factors[mode] is not None:
                factors[mode] = outside(factors[mode], basis)
                distance += self._energy(model._replace(factors=factors), mode)
                factors[mode] = inner.factors[mode]
        return self.lost + self.weight * distance

    def _energy(self, model: Form, mode: int) -> float:
        """Under the mask, which `mode` lacks."""
        if self.mask is None:
            return max(model.energy(), 0)
        values = model._replace(factors=shortened(model.factors, [mode])).dense()
        return float(np.vdot(values, values * self.mask))

    def subtracts(self, distance: float, model: Form | None = None) -> bool:
        share = distance / total if (total := self.total()) else 1.0
        share /= magnification(model, total) if model else 1
        if self.tensor.is_free:
            return share * _DIGITS > uncertainty(self.tensor)
        return can_subtract(self.tensor, share)

    def doubt(self, distance: float) -> float:
        """The rounding error of a distance."""
        rounding = uncertainty(self.tensor) / 4 * self.total()
        if self.subtracts(distance):
            return rounding
        return rounding * (math.sqrt(max(distance, 0) / self.total()) + uncertainty(self.tensor))


def shortened(factors: Factors, modes: Collection[int]) -> list[Any]:
    """With square factors in `modes` that have the same Gram matrices."""
    return [
        np.linalg.qr(f, mode="r") if f is not None and mode in modes else f
        for mode, f in enumerate(factors)
    ]


def per_weight(values: Array, mask: Array) -> Array:
    """`values` over `mask`, and zero where that is."""
    return values * np.divide(1, mask, out=np.zeros(mask.shape), where=mask > 0)


def masked_energy(values: Array, mask: Array | None) -> float:
    """The weighted squared norm of the tensor that `values` holds times `mask`."""
    return energy(values) if mask is None else float(np.vdot(values, per_weight(values, mask)))


def coordinates(model: Any, bases: Factors) -> Any:
    """The model's projection, with each factor that has a basis in its coordinates."""
    return model._replace(
        factors=[f if q is None else q.T @ f for q, f in zip(bases, model.factors)]
    )


def expanded(model: Any, bases: Factors) -> Any:
    """The inverse of `coordinates`."""
    return model._replace(factors=[f if q is None else q @ f for q, f in zip(bases, model.factors)])
