"""f = ½‖X − G ×₁ A₁ … ×_N A_N‖² as a quadratic in each block: the core, or one factor.

With C_m = A_mᵀA_m and Y_n = X ×_{m≠n} A_mᵀ, no residual is ever formed:

    ∂f/∂G   = G ×_m C_m − X ×_m A_mᵀ
    ∂f/∂A_n = A_n H_n − Y_n(n) G(n)ᵀ,   H_n = (G ×_{m≠n} C_m)(n) G(n)ᵀ
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import (
    Array,
    Factors,
    contract,
    energy,
    expand,
    gram_matrices,
    project,
    unfold,
    without,
)
from dtensor.solvers.driver import State, assess, relative_gain
from dtensor.solvers.target import coordinates
from dtensor.solvers.tree import projections


class Block(NamedTuple):
    """The quadratic ½⟨V, hessian(V)⟩ − ⟨V, target⟩, and the point `value` on it."""

    mode: int | None
    """`None` for the core."""
    value: Array
    target: Array
    matrices: Factors
    """The Hessian multiplies each axis of a value by its matrix."""

    def hessian(self, direction: Array) -> Array:
        return project(direction, self.matrices)

    @property
    def gradient(self) -> Array:
        return self.hessian(self.value) - self.target

    def explained(self, value: Array) -> float:
        """2⟨X, M⟩ − ‖M‖², which is ‖X‖² − 2f, for the model M that has `value` in this block."""
        return float(np.vdot(value, 2 * self.target - self.hessian(value)))

    def gain(self, value: Array) -> float:
        """The fall in 2f on moving to `value`, without subtracting large numbers."""
        move = value - self.value
        return -float(np.vdot(move, 2 * self.gradient + self.hessian(move)))


Update = Callable[[Block, Tucker], Array]
"""A block's next value, given the block and the model that it belongs to."""


def hessian_matrices(core: Array, grams: Factors, mode: int | None) -> Factors:
    if mode is None:
        return list(grams)
    return [None, unfold(project(core, without(grams, mode)), mode) @ unfold(core, mode).T]


def factor_target(view: Array, core: Array, mode: int) -> Array:
    return unfold(view, mode) @ unfold(core, mode).T


def sweep_blocks(
    data: Any, model: Tucker, update: Update, bases: Factors | None = None
) -> tuple[Tucker, float]:
    """Update G, then A₁ to A_N, each from the newest values. Returns `Block.explained` too.

    `data` is a tensor or some of its slices, which costs two passes; or a core in `bases`.
    """
    core, factors = model.core, list[Any](model.factors)
    grams, bases = gram_matrices(factors), bases or [None] * core.ndim
    inner = coordinates(model, bases).factors
    modes = [mode for mode, f in enumerate(factors) if f is not None]
    for mode, view in projections(data, inner, modes):
        view, basis = view.astype(np.float64, copy=False), bases[mode]
        if mode == modes[0]:
            block = Block(None, core, contract(view, inner[mode], mode), list(grams))
            core = update(block, Tucker(core, factors))
        target = factor_target(view, core, mode)
        target = target if basis is None else basis @ target
        block = Block(mode, factors[mode], target, hessian_matrices(core, grams, mode))
        factors[mode] = update(block, Tucker(core, factors))
        inner[mode] = factors[mode] if basis is None else basis.T @ factors[mode]
        grams[mode] = factors[mode].T @ factors[mode]
    return Tucker(core, factors), block.explained(factors[mode])


def exact_sweep(
    tensor: BlockedTensor, model: Tucker, update: Update, error: float, nonnegative: Sequence[int]
) -> State:
    """`sweep_blocks` on the whole tensor. `error` is the model's, or infinite if not known.

    The state carries `iterate`: its model before the free factors were made orthonormal.
    """
    norms, gains = [], []

    def watched(block: Block, model: Tucker) -> Array:
        value = update(block, model)
        norms.append(math.sqrt(energy(block.gradient)))
        gains.append(block.gain(value))
        return value

    model, explained = sweep_blocks(tensor, model, watched)
    form, record = orthonormalized(model, nonnegative), {"gradient_norms": tuple(norms)}
    state = assess(tensor, form, explained, carry={"iterate": model}, record=record)
    change = off_plateau(relative_gain(tensor, sum(map(abs, gains)), state.error), state.error)
    if min(gains) >= 0 and state.error >= error:  # the gains are only rounding
        change = 0.0
    return replace(state, change=change)


def off_plateau(change: float, error: float) -> float:
    """A relative fall in `error`, or the relative rise in what is explained, if that is larger.

    From a random start the error hardly moves at first, which is not convergence.
    """
    if not change or error**2 <= 0.5:
        return change
    return change * error**2 / (1 - error**2) if error < 1 else math.inf


def orthonormalized(
    model: Tucker, keep: Sequence[int] = (), split: Callable[..., Any] = np.linalg.qr
) -> Tucker:
    """The same tensor, with orthonormal factors in all modes but those in `keep`."""
    pairs = [
        (f, None) if f is None or mode in keep else split(f) for mode, f in enumerate(model.factors)
    ]
    return Tucker(expand(model.core, [r for _, r in pairs]), [q for q, _ in pairs])


def polar(factor: Array) -> tuple[Array, Array]:
    """The nearest orthonormal matrix, and the symmetric one that stretches it to `factor`."""
    left, values, right = np.linalg.svd(factor, full_matrices=False)
    return left @ right, (right.T * values) @ right


def straightened(model: Tucker, keep: Sequence[int]) -> Tucker:
    """As `orthonormalized`, but with the least change, so that a step can be extrapolated."""
    return orthonormalized(model, keep, polar)


def constrained(mode: int | None, nonnegative: Sequence[int], order: int) -> bool:
    """Whether a block must be non-negative. The core must if every mode is."""
    return len(nonnegative) == order if mode is None else mode in nonnegative
