"""Damped Gauss-Newton (Levenberg-Marquardt) for stacked models, its matrix never formed.

Only the gradient reads data, in one pass. The step comes from preconditioned conjugate
gradients on the factors' Gram matrices (Sorber, Van Barel and De Lathauwer, 2013).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array
from dtensor.kernels.rows import diagonal, plus_diagonal
from dtensor.kernels.subspaces import orthonormal
from dtensor.solvers.cp.als import normalized, restacked, side_by_side
from dtensor.solvers.descent import Walk, along, distances, where
from dtensor.solvers.driver import share_of_error
from dtensor.solvers.target import Target

_CG_STEPS = 30
_CG_TOL = 1e-2
_FIRST_DAMPING = 1e-3


@dataclass
class GaussNewton:
    """Each walk carries its next step, and its `change` is what that step promises."""

    target: Target
    shrinkage: float = 0.0

    def __call__(self, old: Walk) -> Walk:
        if "step" not in old.memory:
            damping = old.memory.get("damping", np.full(len(old.distance), _FIRST_DAMPING))
            return self._planned(self._evaluate(old.form), damping, old.falls)
        memory = old.memory
        moved = [f + step for f, step in zip(_balanced(old.form), memory["step"])]
        trial = self._evaluate(normalized(moved))
        fall = np.fmax(old.objective - trial[2], 0)
        agreement = np.minimum(fall / np.maximum(memory["promise"], fall + 1e-300), 1)
        change = np.where(fall > 0, np.maximum(0.2, 1 - (2 * agreement - 1) ** 3), 8)
        point = where(fall > 0, trial, [old.form, old.distance, old.objective, memory["descent"]])
        return self._planned(point, memory["damping"] * change, np.column_stack([old.falls, fall]))

    def _evaluate(self, model: Kruskal) -> list:
        """The models, their distances, their objectives, and minus half their gradients."""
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
        return [model, distance, distance + cost, descent]

    def _emphasis(self, rank: int) -> Array:
        """The penalty on a component's squared weight acts as a larger product with itself."""
        return 1 + self.shrinkage / self.target.weight * np.eye(rank)

    def _planned(self, point: list, damping: Array, falls: Array) -> Walk:
        model, distance, objective, descent = point
        damping, emphasis = damping.clip(1e-12, 1e12), self._emphasis(model.weights.shape[-1])
        step, promise = damped_step(_balanced(model), descent, damping, emphasis)
        promise *= self.target.weight
        # A heavily damped step promises little, so the last one must have gained little too.
        gain = np.maximum(promise, falls[:, -1:].sum(axis=1) / 10)
        change = share_of_error(gain, objective, self.target.total())
        change[gain <= 1e-30 * self.target.total()] = 0
        memory = {"descent": descent, "step": step, "promise": promise, "damping": damping}
        return Walk(model, distance, objective, change, falls, memory)


def _balanced(model: Kruskal) -> list[Array]:
    share = model.weights[:, None, :] ** (1 / len(model.factors))
    return [f * share for f in model.factors]


def damped_step(
    factors: Sequence[Array], descent: Sequence[Array], damping: Array, emphasis: Array | float = 1
) -> tuple[list[Array], Array]:
    """Solve (JᵀJ + damping·diag JᵀJ) step = descent. Also the fall in squared error it promises."""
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
    scales = diagonal(blocks)
    ridge = along(damping, scales) * scales + 1e-30 * scales.max() + 1e-300
    blocks = plus_diagonal(blocks, ridge)
    preconditioner = np.linalg.inv(blocks)

    def inner(a: Array, b: Array) -> Array:
        return np.vecdot(a.reshape(count, -1), b.reshape(count, -1))[:, None, None, None]

    target, step = residual.copy(), np.zeros_like(point)
    direction = residual @ preconditioner
    size = inner(residual, direction)
    enough = _CG_TOL**2 * size
    for _ in range(_CG_STEPS):
        coupling = np.einsum("bnmrs,bmrs->bnrs", pairs, direction.mT @ point)
        image = direction @ blocks + point @ coupling
        curvature = inner(direction, image)
        length = size / np.where((curvature > 0) & (size > enough), curvature, np.inf)
        step += length * direction
        residual -= length * image
        smoothed = residual @ preconditioner
        before, size = size, inner(residual, smoothed)
        if (size <= enough).all():
            break
        direction = smoothed + np.divide(size, before + 1e-300) * (length > 0) * direction
    promise = inner(step, target + residual + step * ridge[:, :, None, :]).ravel()
    steps = [step[:, mode, :height] for mode, height in enumerate(heights)]
    return [s if span is None else span @ s for s, span in zip(steps, spans)], promise
