"""Damped Gauss-Newton (Levenberg-Marquardt), its matrix never formed.

Only the gradient reads data, in one pass. The step comes from preconditioned conjugate
gradients on the factors' Gram matrices (Sorber, Van Barel and De Lathauwer, 2013).
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array
from dtensor.kernels.subspaces import orthonormal
from dtensor.solvers.cp.als import normalized
from dtensor.solvers.driver import Solver, State, assess, relative_gain

_CG_STEPS = 30
_CG_TOL = 1e-2
_FIRST_DAMPING = 1e-3
_LEAST_DAMPING = 1e-12


class GaussNewton(Solver):
    """Each state carries the next step, and its `change` is what that step promises."""

    def __init__(
        self, tensor: BlockedTensor, start: Kruskal, lost: float = 0.0, damping: float | None = None
    ) -> None:
        """`lost` is the squared error, relative to `tensor`, made in compressing the data to it."""
        super().__init__(tensor, 0)
        self.start, self.lost, self.damping = start, lost, damping or _FIRST_DAMPING

    def sweep(self, state: State | None, number: int) -> State:
        if state is None:
            return self._plan(self._evaluate(self.start), self.damping)
        carry = state.carry
        moved = [f + step for f, step in zip(_balanced(state.form), carry["step"])]
        trial = self._evaluate(normalized(moved))
        gain = (state.error**2 - trial.error**2) * self.tensor.energy
        if not gain > 0:
            return self._plan(state, carry["damping"] * 8)
        agreement = gain / carry["promise"] if carry["promise"] > 0 else 1.0
        return self._plan(trial, carry["damping"] * max(0.2, 1 - (2 * min(agreement, 1) - 1) ** 3))

    def _evaluate(self, model: Kruskal) -> State:
        factors = _balanced(model)
        products = self.tensor.mttkrp(factors, [(mode,) for mode in range(len(factors))])
        grams = [f.T @ f for f in factors]
        descent = [
            rhs - factor @ math.prod(grams[:mode] + grams[mode + 1 :])
            for mode, (rhs, factor) in enumerate(zip(products, factors))
        ]
        explained = float(np.vdot(factors[0], products[0] + descent[0]))
        return assess(self.tensor, model, explained, carry={"descent": descent})

    def _plan(self, state: State, damping: float) -> State:
        damping = min(max(damping, _LEAST_DAMPING), 1e12)
        descent = state.carry["descent"]
        step, promise = damped_step(_balanced(state.form), descent, damping)
        change = relative_gain(self.tensor, promise, math.sqrt(state.error**2 + self.lost))
        carry = {"descent": descent, "step": step, "promise": promise, "damping": damping}
        return replace(state, change=change, carry=carry)


def _balanced(model: Kruskal) -> list[Array]:
    share = model.weights ** (1 / len(model.factors))
    return [f * share for f in model.factors]


def damped_step(
    factors: Sequence[Array], descent: Sequence[Array], damping: float
) -> tuple[list[Array], float]:
    """Solve (JᵀJ + damping·diag JᵀJ) step = descent. Also the fall in squared error it promises."""
    order, rank = len(factors), factors[0].shape[1]
    # A mode's step lies in the span of its factor and its gradient, so long modes shrink to that.
    spans = [
        orthonormal(np.hstack([f, d])) if len(f) > max(4 * rank, 256) else None
        for f, d in zip(factors, descent)
    ]
    heights = [len(f) if span is None else 2 * rank for f, span in zip(factors, spans)]
    point, residual = np.zeros((2, order, max(heights), rank))
    for mode, span in enumerate(spans):
        for stack, source in ((point, factors[mode]), (residual, descent[mode])):
            stack[mode, : heights[mode]] = source if span is None else span.T @ source

    grams = point.mT @ point
    same = np.eye(order, dtype=bool)
    omitted = (same[:, None, :] | same[None, :, :])[..., None, None]
    pairs = np.where(omitted, 1.0, grams).prod(axis=2)  # all Gram matrices but two, multiplied
    blocks = pairs[same]
    pairs[same] = 0
    scales = blocks.diagonal(axis1=1, axis2=2)
    ridge = damping * scales + 1e-30 * scales.max() + 1e-300
    blocks = blocks + ridge[:, None, :] * np.eye(rank)
    preconditioner = np.linalg.inv(blocks)

    target, step = residual.copy(), np.zeros_like(point)
    direction = residual @ preconditioner
    size = first = np.vdot(residual, direction)
    for _ in range(_CG_STEPS):
        image = direction @ blocks + point @ (pairs * (direction.mT @ point)).sum(axis=1)
        curvature = np.vdot(direction, image)
        if not curvature > 0:
            break
        step += size / curvature * direction
        residual -= size / curvature * image
        smoothed = residual @ preconditioner
        before, size = size, np.vdot(residual, smoothed)
        if size <= _CG_TOL**2 * first:
            break
        direction = smoothed + size / before * direction
    promise = float(np.vdot(step, target + residual + step * ridge[:, None, :]))
    steps = [s[:h] if span is None else span @ s[:h] for s, h, span in zip(step, heights, spans)]
    return steps, promise
