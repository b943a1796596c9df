"""Gradient steps on one block.

Along a direction D, f changes by −ηg + ½η²h, with slope g = ⟨∇f, D⟩ and curvature h.
"""

import math
from collections.abc import Callable

import numpy as np

from dtensor.kernels.products import Array, energy
from dtensor.solvers.tucker.blocks import Block

Rule = Callable[[float, float], float]
"""A step η, from the slope and the curvature."""

_SOLVED = 1e-28  # a squared gradient this far below the target's is rounding


def line_search(block: Block, steps: int, nonnegative: bool) -> Array:
    """Take `steps` steps, each to the least f on its line. The first follows the gradient."""
    if nonnegative:
        return _projected(block, steps)
    return conjugate(
        block.hessian, block.value, block.gradient, steps, _SOLVED * energy(block.target)
    )


def conjugate(
    hessian: Callable[[Array], Array], value: Array, gradient: Array, steps: int, floor: float = 0.0
) -> Array:
    """Conjugate directions, which solve for a factor in as many steps as it has columns."""
    direction, size = gradient, energy(gradient)
    for _ in range(steps):
        if size <= floor:
            break
        length = math.sqrt(energy(direction))  # unit directions keep the curvature in range
        unit = direction / length
        bent = hessian(unit)
        if not (curvature := np.vdot(unit, bent)) > 0:
            break
        step = np.vdot(gradient, unit) / curvature
        value, gradient = value - step * unit, gradient - step * bent
        before, size = size, energy(gradient)
        direction = gradient + size / before * direction
    return value


def _projected(block: Block, steps: int) -> Array:
    """Projecting a step can raise f, so search the segment that ends at the projected point."""
    value, gradient = block.value, block.gradient
    direction = np.where((value > 0) | (gradient < 0), gradient, 0)
    curvature = np.vdot(direction, block.hessian(direction))
    for _ in range(steps):
        if not curvature > 0:
            break
        # The best step along the last direction is the next one to try (Barzilai and Borwein).
        direction = np.minimum(value, energy(direction) / curvature * gradient)
        bent = block.hessian(direction)
        if (curvature := np.vdot(direction, bent)) > 0:
            step = min(1.0, np.vdot(gradient, direction) / curvature)
            value, gradient = value - step * direction, gradient - step * bent
    return value


def follow(block: Block, rule: Rule, steps: int, nonnegative: bool) -> Array:
    """V ← V − η∇f, or max(V − η∇f, 0), with η from `rule`."""
    for _ in range(steps):
        gradient = block.gradient
        step = rule(energy(gradient), float(np.vdot(gradient, block.hessian(gradient))))
        value = block.value - step * gradient
        block = block._replace(value=np.maximum(value, 0) if nonnegative else value)
    return block.value


def cubic_step(slope: float, curvature: float, low: float, high: float, offset: float = 0) -> float:
    """The η in [low, high] that minimises (η − low)(offset − η·slope + ½η²·curvature).

    Equations (4) and (5) have no offset; on [0, ∞) they give 4·slope / (3·curvature).
    """
    candidates = [low] if math.isinf(high) else [low, high]
    if curvature > 0:
        # In units of 1 / curvature the derivative is 1.5η² − middle·η + last.
        middle = 2 * slope / curvature + low
        last = (offset + low * slope) / curvature
        if (square := middle * middle - 6 * last) >= 0:
            candidates.append(min(max((middle + math.sqrt(square)) / 3, low), high))
    return min(candidates, key=lambda s: (s - low) * (offset - s * slope + s * s * curvature / 2))
