"""Alternating least squares. Models have unit columns, and may be stacked along a leading axis."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array, symmetric
from dtensor.kernels.rows import times
from dtensor.objectives.penalties import Penalties, Prior
from dtensor.solvers.descent import Walk, distances
from dtensor.solvers.driver import State, assess, relative_gain
from dtensor.solvers.priors import Strength
from dtensor.solvers.target import Target
from dtensor.solvers.tree import mttkrps


def normalized(factors: Sequence[Array]) -> Kruskal:
    """The same tensor with unit columns. A zero column becomes a constant one, of weight 0."""
    norms = [_norms(f) for f in factors]
    units = [_unit(f, norm, 1 / math.sqrt(f.shape[-2])) for f, norm in zip(factors, norms)]
    return Kruskal(reduce(np.multiply, norms), units)


def _norms(factor: Array) -> Array:
    return np.sqrt(np.einsum("...ir,...ir->...r", factor, factor))


def _unit(factor: Array, norms: Array, fallback: Array | float) -> Array:
    norms = norms[..., None, :]
    if norms.all():
        return factor / norms
    return np.where(norms > 0, factor / np.where(norms > 0, norms, 1), fallback)


def side_by_side(stack: Array) -> Array:
    """Stacked matrices as the columns of one, so that one product serves them all."""
    return stack if stack.ndim == 2 else stack.swapaxes(0, 1).reshape(stack.shape[1], -1)


def restacked(matrix: Array, like: Array) -> Array:
    """The inverse of `side_by_side`, for as many models as are in `like`."""
    return matrix if like.ndim == 2 else matrix.reshape(len(matrix), len(like), -1).swapaxes(0, 1)


Equations = Callable[[list[Array]], Iterator[tuple[int, Array, Array]]]
"""Yields each mode with MᵀM and X(n) M, where M is the other factors' Khatri-Rao product.

The list of factors that it is given changes between one mode and the next.
"""
Solve = Callable[[int, Array, Array, Array, Sequence[Array]], Array]
"""From a mode, its equations, its old factor and all factors, to the new factor."""


def exact_equations(
    target: Target, factors: list[Array], modes: Sequence[int] | None = None
) -> Iterator[tuple[int, Array, Array]]:
    """With gaps, each row has its own MᵀM: the MTTKRP of their pattern with pairs of columns."""
    modes = range(len(factors)) if modes is None else modes
    first, second = np.triu_indices(factors[0].shape[-1]) if target.has_gaps else ((), ())

    def inner(mode: int) -> Array:
        basis, columns = target.bases[mode], side_by_side(factors[mode])
        return columns if basis is None else basis.T @ columns

    def squared(mode: int) -> Array:
        factor = factors[mode]
        if not target.has_gaps:
            return factor.mT @ factor
        if target.observed.shape[mode] == 1:
            return side_by_side((factor.mT @ factor)[..., None, first, second])
        return side_by_side(factor[..., first] * factor[..., second])

    inners, squares = ([f(mode) for mode in range(len(factors))] for f in (inner, squared))
    patterns = mttkrps(target.observed, squares, modes) if target.has_gaps else None
    for mode, rhs in mttkrps(target.tensor, inners, modes):
        if patterns is None:
            gram = reduce(np.multiply, squares[:mode] + squares[mode + 1 :])
        else:
            gram = symmetric(restacked(next(patterns)[1], factors[mode]))
            gram = gram[..., 0, :, :] if gram.shape[-3] == 1 else gram
        basis = target.bases[mode]
        rhs = restacked(rhs if basis is None else basis @ rhs, factors[mode])
        yield mode, target.weight * gram, np.multiply(target.weight, rhs, dtype=float, order="C")
        inners[mode], squares[mode] = inner(mode), squared(mode)


def als_sweep(
    model: Kruskal, equations: Equations, solve: Solve, spread: bool = True
) -> tuple[Kruskal, Array]:
    """Each factor in turn becomes the best for the others. Also returns 2⟨X, M⟩ − ‖M‖².

    All of a random start's columns would head for the largest component, so `spread` makes them
    orthogonal (Sharan and Valiant, 2017).
    """
    weights, factors = model.weights, list(model.factors)
    random: Any = ~weights.any(axis=-1, keepdims=True)
    for mode, gram, rhs in equations(factors):
        new = solve(mode, gram, rhs, factors[mode] * weights[..., None, :], factors)
        weights = _norms(new)
        factors[mode] = _unit(new, weights, factors[mode])
        if spread and random.any() and mode < len(factors) - 1 and new.shape[-2] >= new.shape[-1]:
            # The longest first: it is nearest to a large mean, which would leak into the others.
            order = np.argsort(-weights)[..., None, :]
            basis = np.linalg.qr(np.take_along_axis(factors[mode], order, -1))[0]
            basis = np.take_along_axis(basis, order.argsort(), -1)
            factors[mode] = np.where(random[..., None], basis, factors[mode])
            weights = weights * ~random
    explained = np.einsum("...ir,...ir->...", new, 2 * rhs - times(new, gram))
    return Kruskal(weights, factors), explained


def mass(model: Kruskal, pattern: BlockedTensor) -> Array:
    """The share of each component's squared norm that lies on a pattern."""
    squares = [
        side_by_side(f**2) if n > 1 else np.ones((1, model.weights.size))
        for f, n in zip(model.factors, pattern.shape)
    ]
    rows = pattern.mttkrp(squares, [(0,)])[0] * squares[0]
    return rows.sum(axis=0).reshape(model.weights.shape)


def fitted_prior(target: Target, strength: Strength, model: Kruskal, distance: Any) -> Prior:
    """With gaps in the data, this costs a pass."""
    seen = whole = np.ones(model.weights.shape)
    if target.tensor.has_gaps or strength.observed < 1:
        seen = mass(model, target.observed)
        if strength.land is not None:
            whole = mass(model, target.tensor.holding(strength.land))
    noise = strength.noise(distance, seen, whole)
    return Prior.fitted(model, noise, strength.density, strength.multiple)


def is_random(start: Kruskal) -> bool:
    """Random starts have weights of 0, so that they suit data in any units."""
    return not start.weights.any()


def measured_sweep(
    tensor: BlockedTensor,
    model: Kruskal,
    solve: Solve,
    modes: Sequence[Any] | None = None,
    spread: bool = True,
) -> State:
    """One model's sweep over the data. Its `change` is what the sweep gained."""
    gain = math.inf if is_random(model) else 0.0

    def watched(mode: int, gram: Array, rhs: Array, old: Array, factors: Sequence[Array]) -> Array:
        nonlocal gain
        new = solve(mode, gram, rhs, old, factors)
        # From the step, this is accurate even where the errors' difference is not.
        gain += float(np.vdot(new - old, 2 * rhs - times(new + old, gram)))
        return new

    equations = partial(exact_equations, Target.of(tensor), modes=modes)
    model, explained = als_sweep(model, equations, watched, spread)
    state = assess(tensor, model, float(explained))
    return replace(state, change=relative_gain(tensor, gain, state.error))


@dataclass
class Als:
    """The block descent of CP. A sweep is two passes, or one per mode if the tensor is sparse."""

    target: Target
    penalties: Penalties
    strength: Strength | None = None
    """Of the prior that holds back rows that were seen rarely."""

    def sweep(self, start: Kruskal, old: Walk) -> tuple[Kruskal, Array, Array, Array]:
        target, penalties, prior = self.target, self.penalties, None
        if self.strength is not None and target.has_gaps and np.isfinite(old.distance).all():
            prior = fitted_prior(target, self.strength, old.form, old.distance)
        modes = [mode for mode in range(len(target.shape)) if mode not in penalties.fixed]
        equations = partial(exact_equations, target, modes=modes)
        spread = not penalties.constraints and not penalties.fixed
        model, explained = als_sweep(start, equations, partial(penalties.solve, prior), spread)
        costs = (penalties.cost(form, prior) for form in (model, old.form))
        return model, distances(target, model, explained), next(costs), next(costs)

    def admit(self, stack: Kruskal) -> Kruskal:
        """With unit columns that meet the constraints."""
        factors = list(stack.factors)
        for mode, fixed in self.penalties.fixed.items():
            factors[mode] = np.broadcast_to(fixed, factors[mode].shape)
        for mode, constraint in self.penalties.constraints.items():
            factors[mode] = constraint.project(factors[mode].mT).mT
        weights, units = normalized(factors)
        for mode in self.penalties.constraints:  # a constant column need not meet a constraint
            units[mode] = np.where(weights[..., None, :] > 0, units[mode], factors[mode])  # type: ignore[index]
        return Kruskal(np.abs(stack.weights) * weights, units)
