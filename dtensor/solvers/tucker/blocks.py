"""f = ½‖X − G ×₁ A₁ … ×_N A_N‖² as a quadratic in each block: the core, or one factor.

With C_m = A_mᵀA_m and Y_n = X ×_{m≠n} A_mᵀ, no residual is ever formed:

    ∂f/∂G   = G ×_m C_m − X ×_m A_mᵀ
    ∂f/∂A_n = A_n H_n − Y_n(n) G(n)ᵀ,   H_n = (G ×_{m≠n} C_m)(n) G(n)ᵀ
"""

import math
from collections.abc import Callable, Iterator, Sequence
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


def sweep_blocks(data: Any, model: Tucker, update: Update) -> tuple[Tucker, float]:
    """Update G, then A₁ to A_N, each from the newest values. Returns `Block.explained` too.

    `data` is a tensor or some of its slices, which costs two passes, or a `Tucker` form.
    """
    core, factors = model.core, list[Any](model.factors)
    grams = gram_matrices(factors)
    modes = [mode for mode, f in enumerate(factors) if f is not None]
    for mode, view, basis in _views(data, factors, modes):
        if mode == modes[0]:
            rows = factors[mode] if basis is None else basis.T @ factors[mode]
            block = Block(None, core, contract(view, rows, mode), list(grams))
            core = update(block, Tucker(core, factors))
        target = factor_target(view, core, mode)
        target = target if basis is None else basis @ target
        block = Block(mode, factors[mode], target, hessian_matrices(core, grams, mode))
        factors[mode] = update(block, Tucker(core, factors))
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


def scored(tensor: BlockedTensor, state: State) -> State:
    """`state` with its true error, if it lacks that and a pass is allowed."""
    if state.exact or not tensor.meter.allows(1):
        return state
    return replace(state, error=tensor.error(state.form), exact=True)


def _views(
    data: Any, factors: list[Any], modes: Sequence[int]
) -> Iterator[tuple[int, Array, Array | None]]:
    """Each Y_n in turn; of a form, as coordinates in a basis of mode n."""
    if not isinstance(data, Tucker):
        for mode, view in projections(data, factors, modes):
            yield mode, view.astype(np.float64, copy=False), None
        return
    inner = [None if u is None else u.T @ f for u, f in zip(data.factors, factors)]
    for mode in modes:
        basis: Any = data.factors[mode]
        yield mode, project(data.core, without(inner, mode)), basis
        inner[mode] = basis.T @ factors[mode]


def orthonormalized(model: Tucker, keep: Sequence[int] = ()) -> Tucker:
    """The same tensor, with orthonormal factors in all modes but those in `keep`."""
    pairs = [
        (f, None) if f is None or mode in keep else np.linalg.qr(f)
        for mode, f in enumerate(model.factors)
    ]
    return Tucker(expand(model.core, [r for _, r in pairs]), [q for q, _ in pairs])


def constrained(mode: int | None, nonnegative: Sequence[int], order: int) -> bool:
    """Whether a block must be non-negative. The core must if every mode is."""
    return len(nonnegative) == order if mode is None else mode in nonnegative
