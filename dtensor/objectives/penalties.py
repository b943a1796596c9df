"""The constraints and penalties of a CP fit, and the update of a factor under them.

Models have unit columns, and may be stacked along a leading axis.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array
from dtensor.kernels.rows import hals, least_squares, plus_diagonal
from dtensor.objectives.constraints import Constraint, NonNegative


class Prior(NamedTuple):
    """Gaussian priors on the columns, with the weights multiplied in. One entry per mode."""

    precisions: list[Array]
    levels: list[Array]
    """Which columns are pulled towards their own mean, rather than towards zero."""

    @classmethod
    def fitted(cls, model: Kruskal, noise: Array, most: float, multiple: float = 1.0) -> "Prior":
        """For entries whose variance around the model is `noise`, as each component counts it.

        Together, precisions stay below `most`, or a component that starts weak would die. A
        `multiple` above 1 is meant to do that: it scales all but the columns with a level.
        """
        squares = np.where(model.weights > 0, model.weights**2, np.inf)
        precisions, levels, most = [], [], most / len(model.factors)
        for factor in model.factors:
            variation = _variation(factor)
            # Only a column that carries a level is centred on it. A weak one would turn constant.
            levels.append(level := variation < 0.5)
            with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
                own = noise * factor.shape[-2] / squares
                centred = np.fmin(own / variation, most)
            plain = np.fmin(own, most) * max(multiple, 1)
            precisions.append(np.where(level, centred, plain))
        return cls(precisions, levels)

    def on_weights(self, factors: Sequence[Array], but: int = -1) -> Array:
        """The cost of each component per squared weight."""
        terms = [
            precision * np.where(level, _variation(factor), 1) * (mode != but)
            for mode, (precision, level, factor) in enumerate(zip(*self, factors))
        ]
        return np.sum(terms, axis=0)


def _variation(factor: Array) -> Array:
    """The share of each unit column that is not constant."""
    return np.maximum(1 - factor.sum(axis=-2) ** 2 / factor.shape[-2], 1e-12)


@dataclass(frozen=True)
class Penalties:
    """The objective is the loss plus `cost`, over models that meet the constraints."""

    constraints: Mapping[int, Constraint] = field(default_factory=dict)
    fixed: Mapping[int, Array] = field(default_factory=dict)
    """The factors that stay as they are, with unit columns."""
    ridge: float | None = None
    """On the squared norms of the factors, each component's weight spread evenly over them."""
    l1: tuple[float, ...] = ()
    """For each mode, on the 1-norm of its factor with the weights multiplied in."""
    shrinkage: float = 0.0
    """On the squared weights. A fit chooses it, to keep components from cancelling."""

    @property
    def nonnegative(self) -> tuple[int, ...]:
        return tuple(m for m, c in sorted(self.constraints.items()) if c.nonnegative)

    @property
    def shaped(self) -> set[int]:
        """The modes with a constraint other than plain non-negativity."""
        return {m for m, c in self.constraints.items() if not isinstance(c, NonNegative)}

    @property
    def ordered(self) -> bool:
        """Whether the components must keep their order."""
        return bool(self.fixed) or any(c.ordered for c in self.constraints.values())

    @property
    def charges(self) -> bool:
        """Whether the user asked for any `cost`."""
        return bool(self.ridge or any(self.l1) or any(c.charges for c in self.constraints.values()))

    def scales_freely(self, modes: Iterable[int]) -> bool:
        """Whether it is all the same to them if the rows of these modes' factors are scaled."""
        return not self.charges and self.shaped.isdisjoint(modes)

    @property
    def smooth(self) -> bool:
        """Whether the objective is a sum of squares in free factors, as Gauss-Newton needs."""
        return not (self.constraints or self.fixed or self.ridge or any(self.l1))

    def is_free(self, mode: int) -> bool:
        """Whether the objective is the same in any orthonormal basis of this mode."""
        return mode not in {*self.constraints, *self.fixed} and not any(self.l1[mode : mode + 1])

    def in_units(self, scale: float, order: int) -> "Penalties":
        """For the data times `scale`."""
        ridge = self.ridge and self.ridge * scale ** (1 - 1 / order) * scale ** (1 - 1 / order)
        return replace(self, ridge=ridge, l1=tuple(p * scale for p in self.l1))

    def times(self, factor: float) -> "Penalties":
        """For the loss times `factor`."""
        ridge = self.ridge and self.ridge * factor
        scaled = {mode: each.times(factor) for mode, each in self.constraints.items()}
        return replace(self, constraints=scaled, ridge=ridge, l1=tuple(p * factor for p in self.l1))

    def presented(self, model: Kruskal) -> Kruskal:
        """A model with unit columns, scaled as its constraints say that a user gets it."""
        weights, factors = model.weights, list(model.factors)
        for mode, constraint in self.constraints.items():
            factor, scales = constraint.presented(factors[mode])
            weights = (weights / scales).astype(weights.dtype)
            factors[mode] = factor.astype(weights.dtype, copy=False)
        return Kruskal(weights, factors)

    def cost(self, model: Kruskal, prior: Prior | None = None) -> Array:
        weights, factors = model
        each = self.shrinkage + self._roughness(factors)
        each = (each + (prior.on_weights(factors) if prior else 0)) * weights**2
        if self.ridge:
            each += self.ridge * len(factors) * weights ** (2 / len(factors))
        if any(self.l1):
            each += weights * self._sparsity(factors)
        return each.sum(axis=-1)

    def gradient(self, factors: Sequence[Array]) -> list[Array]:
        """Of the user's `cost`, for factors whose columns have the weights in their norms."""
        norms = [np.maximum(np.linalg.norm(f, axis=0), 1e-50) for f in factors]
        units, weights = [f / norm for f, norm in zip(factors, norms)], np.prod(norms, axis=0)
        gradients = []
        for mode, (unit, norm) in enumerate(zip(units, norms)):
            along = 2 * (self.ridge or 0) * weights ** (2 / len(factors))
            each = unit * (along + 2 * weights**2 * self._roughness(units, but=mode))
            if any(self.l1):
                signs = np.where(unit == 0, mode in self.nonnegative, np.sign(unit))
                each += weights * (unit * self._sparsity(units, but=mode) + self.l1[mode] * signs)
            if (constraint := self.constraints.get(mode)) and constraint.charges:
                each += 2 * weights**2 * constraint.pull(unit)
            gradients.append(each / norm)
        return gradients

    def _roughness(self, factors: Sequence[Array], but: int = -1) -> Array | float:
        """What the constraints charge for each component, per squared weight."""
        charged = [(factors[m], c) for m, c in self.constraints.items() if c.charges and m != but]
        return sum((factor * each.pull(factor)).sum(axis=-2) for factor, each in charged)

    def _sparsity(self, factors: Sequence[Array], but: int = -1) -> Array:
        pairs = enumerate(zip(self.l1, factors))
        return np.sum([p * np.abs(f).sum(axis=-2) * (m != but) for m, (p, f) in pairs], axis=0)

    def charged(
        self,
        prior: Prior | None,
        mode: int,
        gram: Array,
        rhs: Array,
        old: Array,
        factors: Sequence[Array],
    ) -> tuple[Array, Array]:
        """A factor's normal equations, with the quadratic penalties added."""
        if self.charges or self.shrinkage or prior:
            added = np.full((*old.shape[:-2], old.shape[-1]), self.shrinkage)
            added += self._roughness(factors, but=mode)
            if self.ridge and old.any():
                squares = np.square(old).sum(axis=-2)
                squares = np.maximum(squares, 1e-30 * squares.max())
                added += self.ridge * squares ** (1 / len(factors) - 1)
            if prior:
                added += prior.on_weights(factors, but=mode) + prior.precisions[mode]
                pull = prior.precisions[mode] * prior.levels[mode] * old.mean(axis=-2)
                rhs = rhs + pull[..., None, :]
            gram = plus_diagonal(gram, added if gram.ndim == old.ndim else added[..., None, :])
        return gram, rhs

    def solve(
        self,
        prior: Prior | None,
        mode: int,
        gram: Array,
        rhs: Array,
        old: Array,
        factors: Sequence[Array],
    ) -> Array:
        """The new factor, weights included, for the other `factors`."""
        gram, rhs = self.charged(prior, mode, gram, rhs, old, factors)
        constraint, sparse = self.constraints.get(mode), any(self.l1)
        if constraint is None and not sparse:
            return least_squares(gram, rhs, old)
        if constraint is not None and constraint.joint:
            return constraint.solve(gram, rhs, old)
        # The other modes' 1-norms grow with a component's weight, which is this column's 2-norm.
        group = self._sparsity(factors, but=mode) if sparse else None

        def proximal(column: Array, r: int, curvature: Array) -> Array:
            if sparse:
                column = np.sign(column) * (np.abs(column) - self.l1[mode] / 2 / curvature).clip(0)
            if constraint is not None:
                column = constraint.nearest(column, r, curvature)
            if group is not None:
                norm = np.linalg.norm(column, axis=-1, keepdims=True).clip(1e-300)
                column *= (norm - group[..., r, None] / (2 * curvature)).clip(0) / norm
            return column

        entrywise = constraint is None or constraint.entrywise or constraint.weighs
        return hals(gram, rhs, old, proximal, entrywise=entrywise)
