"""Damped Gauss-Newton (Levenberg-Marquardt) for stacked models, its matrix never formed.

Only the gradient reads data, in one pass. The step comes from preconditioned conjugate
gradients on the factors' Gram matrices (Sorber, Van Barel and De Lathauwer, 2013).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array
from dtensor.kernels.rows import diagonal, plus_diagonal
from dtensor.kernels.subspaces import orthonormal
from dtensor.solvers.cp.als import Als, normalized, restacked, side_by_side
from dtensor.solvers.descent import Walk, along, distances, where
from dtensor.solvers.driver import share_of_error
from dtensor.solvers.target import Target

_CG_STEPS = 30
_CG_TOL = 1e-2
_FIRST_DAMPING = 1e-3
_FLATTEST = 1e-4  # the least curvature that is believed, as a share of the damping


class Point(NamedTuple):
    """Stacked models, as one pass has measured them."""

    model: Kruskal
    distance: Array
    objective: Array
    equations: list[Array]
    """What their next step is solved from: at least minus half their gradients."""


@dataclass
class GaussNewton:
    """Each walk carries its next step, and its `change` is what that step promises."""

    target: Target
    shrinkage: float = 0.0
    thorough: bool = False
    """Whether `change` must include what a flat valley holds, which damped steps hardly show."""
    als: Als | None = None
    """If sweeps cost no read. One after each step returns to the floor of a valley that bends."""

    def __call__(self, old: Walk) -> Walk:
        if "step" not in old.memory:
            damping = old.memory.get("damping", np.full(len(old.distance), _FIRST_DAMPING))
            return self._planned(self._evaluate(old.form), damping, old.falls)
        memory = old.memory
        moved = [f + step for f, step in zip(_balanced(old.form), memory["step"])]
        model = normalized(moved)
        trial = self._evaluate(self.als.sweep(model, old)[0] if self.als else model)
        fall = np.fmax(self._fall(old, trial), 0)
        agreement = np.minimum(fall / np.maximum(memory["promise"], fall + 1e-300), 1)
        change = np.where(fall > 0, np.maximum(0.2, 1 - (2 * agreement - 1) ** 3), 8)
        before = Point(old.form, old.distance, old.objective, memory["descent"])
        point = where(fall > 0, trial, before)
        return self._planned(point, memory["damping"] * change, np.column_stack([old.falls, fall]))

    def _fall(self, old: Walk, trial: Point) -> Array:
        return old.objective - trial.objective

    def _evaluate(self, model: Kruskal) -> Point:
        target, factors = self.target, _balanced(model)
        modes = [(mode,) for mode in range(len(factors))]
        products = target.tensor.mttkrp([side_by_side(f) for f in factors], modes)
        grams, descent = [f.mT @ f for f in factors], []
        for mode, factor in enumerate(factors):
            rhs = restacked(products[mode], factor)
            gram = math.prod(grams[:mode] + grams[mode + 1 :]) * self._emphasis(factor.shape[-1])
            descent.append(rhs - factor @ gram)
        cost = self.shrinkage * np.vecdot(model.weights, model.weights)
        explained = target.weight * np.einsum("bir,bir->b", factor, rhs + descent[-1]) + cost
        distance = distances(target, model, explained)
        return Point(model, distance, distance + cost, descent)

    def _emphasis(self, rank: int) -> Array:
        """The penalty on a component's squared weight acts as a larger product with itself."""
        return 1 + self.shrinkage / self.target.weight * np.eye(rank)

    def _solved(self, point: Point, damping: Array) -> tuple[list[Array], Array, Array]:
        emphasis = self._emphasis(point.model.weights.shape[-1])
        factors, most = _balanced(point.model), _CG_STEPS * (1 + 2 * self.thorough)
        step, promise, left = damped_step(factors, point.equations, damping, emphasis, most)
        return step, self.target.weight * promise, self.target.weight * left

    def _planned(self, point: Point, damping: Array, falls: Array) -> Walk:
        model, distance, objective, descent = point
        target, damping = self.target, damping.clip(1e-12, 1e12)
        step, promise, left = self._solved(point, damping)
        # A heavily damped step promises little, so the last one must have gained little too.
        gain = np.maximum(promise, falls[:, -1:].sum(axis=1) / 10)
        if self.thorough:
            # A valley shows only once the steep directions have settled.
            left = left if falls.shape[1] > 1 else promise / _FLATTEST
            gain = np.where(promise > target.doubt(distance.min()) / 100, np.fmax(gain, left), gain)
        change = share_of_error(gain, objective, target.total())
        change[gain <= 1e-30 * target.total()] = 0
        memory = {"descent": descent, "step": step, "promise": promise, "damping": damping}
        return Walk(model, distance, objective, change, falls, memory)


def _balanced(model: Kruskal) -> list[Array]:
    share = model.weights[:, None, :] ** (1 / len(model.factors))
    return [f * share for f in model.factors]


def damped_step(
    factors: Sequence[Array],
    descent: Sequence[Array],
    damping: Array,
    emphasis: Array | float = 1,
    most: int = _CG_STEPS,
) -> tuple[list[Array], Array, Array]:
    """Solve (JᵀJ + damping·diag JᵀJ) step = descent. Also the falls that `conjugate` gives."""
    order, (count, _, rank) = len(factors), factors[0].shape
    # A mode's step lies in the span of its factor and its gradient, so long modes shrink to that.
    spans = [
        np.stack([orthonormal(both) for both in np.concatenate([f, d], axis=-1)])
        if f.shape[1] > max(4 * rank, 64)
        else None
        for f, d in zip(factors, descent)
    ]
    heights = [f.shape[1] if span is None else 2 * rank for f, span in zip(factors, spans)]
    point, residual = np.zeros((2, count, order, max(heights), rank))
    for mode, span in enumerate(spans):
        for stack, source in ((point, factors[mode]), (residual, descent[mode])):
            stack[:, mode, : heights[mode]] = source if span is None else span.mT @ source

    grams = point.mT @ point
    same = np.eye(order, dtype=bool)
    omitted = (same[:, None, :] | same[None, :, :])[..., None, None]
    # All Gram matrices but two, multiplied.
    pairs = np.where(omitted, 1.0, grams[:, None, None]).prod(axis=3) * emphasis
    blocks = pairs[:, same]
    pairs[:, same] = 0
    ridge = damping_terms(blocks, damping)
    blocks = plus_diagonal(blocks, ridge)
    preconditioner = np.linalg.inv(blocks)

    def image(direction: Array) -> Array:
        coupling = np.einsum("bnmrs,bmrs->bnrs", pairs, direction.mT @ point)
        return direction @ blocks + point @ coupling

    step, promise, left = conjugate(
        image, lambda r: r @ preconditioner, residual, ridge[:, :, None], most
    )
    steps = [step[:, mode, :height] for mode, height in enumerate(heights)]
    return [s if span is None else span @ s for s, span in zip(steps, spans)], promise, left


def damping_terms(blocks: Array, damping: Array) -> Array:
    """What Marquardt adds to the diagonals of these blocks of JᵀJ."""
    scales = diagonal(blocks)
    return along(damping, scales) * scales + 1e-30 * scales.max() + 1e-300


def conjugate(
    image: Callable[[Array], Array],
    smooth: Callable[[Array], Array],
    descent: Array,
    ridge: Array,
    most: int = 3 * _CG_STEPS,
) -> tuple[Array, Array, Array]:
    """Each model's step, by conjugate gradients. `image` applies a matrix that includes `ridge`.

    Also the fall that the step promises, and an estimate of the fall without the ridge.
    """

    def inner(a: Array, b: Array) -> Array:
        return along(np.vecdot(a.reshape(len(a), -1), b.reshape(len(a), -1)), a)

    residual, step = descent.copy(), np.zeros_like(descent)
    direction = smooth(residual)
    size = inner(residual, direction)
    enough = _CG_TOL**2 * size
    for _ in range(most):
        bent = image(direction)
        curvature = inner(direction, bent)
        length = size / np.where((curvature > 0) & (size > enough), curvature, np.inf)
        step += length * direction
        residual -= length * bent
        smoothed = smooth(residual)
        before, size = size, inner(residual, smoothed)
        if (size <= enough).all():
            break
        direction = smoothed + np.divide(size, before + 1e-300) * (length > 0) * direction
    slope, damped = inner(step, descent + residual).ravel(), inner(step, step * ridge).ravel()
    return step, slope + damped, slope / np.maximum(1 - damped / (slope + 1e-300), _FLATTEST)
