"""Gauss-Newton for a dense target in memory that has gaps or weights.

Beside a large mean, components turn along a valley so flat that ALS takes thousands of sweeps, and
looks converged all the way.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array, contract_columns, khatri_rao, without
from dtensor.kernels.rows import diagonal, plus_diagonal, times
from dtensor.objectives.penalties import Penalties, Prior
from dtensor.solvers.cp.als import Als, exact_equations, fitted_prior
from dtensor.solvers.cp.gauss_newton import GaussNewton, Point, conjugate, damping_terms
from dtensor.solvers.descent import Walk, distances


class GappyNewton(GaussNewton):
    """All modes' rows lie one below the other, and stand for factors that hold the weights."""

    als: Als

    @property
    def penalties(self) -> Penalties:
        return self.als.penalties

    @cached_property
    def _weights(self) -> Array:
        return self.target.weight * self.target.observed.project([None] * len(self.target.shape))

    def _prior(self, model: Kruskal, distance: Array) -> Prior | None:
        return self.als.strength and fitted_prior(self.target, self.als.strength, model, distance)

    def _evaluate(self, model: Kruskal) -> Point:
        found = list(exact_equations(self.target, list(model.factors)))
        olds = [f * model.weights[:, None, :] for f in model.factors]
        _, gram, rhs = found[-1]
        explained = np.einsum("bir,bir->b", olds[-1], 2 * rhs - times(olds[-1], gram))
        distance = distances(self.target, model, explained)
        prior, rows = self._prior(model, distance), []
        for (mode, plain, rhs), old in zip(found, olds):
            gram, rhs = self.penalties.charged(prior, mode, plain, rhs, old, model.factors)
            blocks, charges = (
                np.broadcast_to(g if g.ndim > old.ndim else g[:, None], (*old.shape, old.shape[-1]))
                for g in (gram, gram - plain)
            )
            rows.append((rhs - times(old, gram), blocks, diagonal(charges)))
        equations = [np.concatenate(each, axis=1) for each in zip(*rows)]
        return Point(model, distance, distance + self.penalties.cost(model, prior), equations)

    def _fall(self, old: Walk, trial: Point) -> Array:
        """Under the prior that the step was planned for."""
        cost = self.penalties.cost(trial.model, self._prior(old.form, old.distance))
        return old.objective - trial.distance - cost

    def _solved(self, point: Point, damping: Array) -> tuple[list[Array], Array, Array]:
        (weights, factors), (descent, blocks, charges) = point.model, point.equations
        ridge, edges = damping_terms(blocks, damping), np.cumsum(self.target.shape)[:-1]
        preconditioner = np.linalg.inv(plus_diagonal(blocks, ridge))
        kind = MapCurvature if len(factors) == 3 and 1 in self._weights.shape else Curvature
        curvatures = [kind(units, self._weights) for units in zip(*factors)]

        def image(direction: Array) -> Array:
            curved = [curvature(rows) for curvature, rows in zip(curvatures, direction)]
            return np.stack(curved) + (charges + ridge) * direction

        step, *gains = conjugate(image, lambda rows: times(rows, preconditioner), descent, ridge)
        others = np.where(weights > 0, weights, np.inf)[:, None, :] ** (1 - 1 / len(factors))
        return np.split(step / others, edges, axis=1), gains[0], gains[1]


class Curvature:
    """JᵀWJ of one model. Both large products run along the longest mode."""

    def __init__(self, units: Sequence[Array], weights: Array) -> None:
        *self.rest, self.long = np.argsort([len(f) for f in units], kind="stable").tolist()
        self.units, self.weights = units, weights.transpose(*self.rest, self.long).copy()
        self.others = [units[mode] for mode in self.rest]
        self.design, self.edges = khatri_rao(self.others), np.cumsum([len(f) for f in units])[:-1]

    def __call__(self, rows: Array) -> Array:
        changes, others, last = np.split(rows, self.edges), self.others, self.units[self.long]
        turned = sum(
            khatri_rao([*others[:i], changes[mode], *others[i + 1 :]])
            for i, mode in enumerate(self.rest)
        )
        moved = np.hstack([turned, self.design]) @ np.hstack([last, changes[self.long]]).T
        shaped = moved.reshape(*map(len, others), -1)
        shaped *= self.weights
        partial = (moved @ last).reshape(*map(len, others), -1)
        found = {m: contract_columns(partial, without(others, i)) for i, m in enumerate(self.rest)}
        found[self.long] = moved.T @ self.design
        return np.vstack([found[mode] for mode in sorted(found)])


class MapCurvature:
    """The same for maps with one mask: three modes, and weights that vary in only two.

    The mask is multiplied with pairs of columns, and the model is never formed.
    """

    def __init__(self, units: Sequence[Array], weights: Array) -> None:
        along = weights.shape.index(1)
        self.modes = [along, *(mode for mode in range(3) if mode != along)]
        self.units, self.edges = [units[m] for m in self.modes], np.cumsum([*map(len, units)])[:-1]
        self.masks = [mask := weights.squeeze(along), mask.T]
        course, first, second = self.units
        self.gram, self.own = course.T @ course, self._met([first, second])
        self.whole = np.einsum("ir,is,irs->rs", first, first, self.own[0])

    def _met(self, others: Sequence[Array]) -> list[Array]:
        """For each of the two modes, the mask times the other's pairs of a unit and a column."""
        pairs = [f[:, :, None] * g[:, None, :] for f, g in zip(self.units[1:], others)][::-1]
        return [np.tensordot(mask, each, 1) for mask, each in zip(self.masks, pairs)]

    def __call__(self, rows: Array) -> Array:
        parts = np.split(rows, self.edges)
        (course, *places), (step, *steps) = self.units, [parts[mode] for mode in self.modes]
        turned, moved = course.T @ step, self._met(steps)
        whole = np.einsum(
            "ir,irs->rs", places[0], steps[0][:, None] * self.own[0] + places[0][:, None] * moved[0]
        )
        found = [step @ self.whole + course @ whole.T]
        for unit, change, own, other in zip(places, steps, self.own, moved):
            coupled = other * self.gram + own * turned
            found.append(times(change, own * self.gram) + times(unit, coupled.mT))
        return np.vstack([found[self.modes.index(mode)] for mode in range(3)])
