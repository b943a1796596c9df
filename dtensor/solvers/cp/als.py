"""Alternating least squares."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array
from dtensor.kernels.subspaces import orthonormal
from dtensor.solvers.cp.penalties import Penalties
from dtensor.solvers.driver import Solver, State, assess, relative_gain
from dtensor.solvers.momentum import extrapolated
from dtensor.solvers.rows import least_squares, noise_variance, times
from dtensor.solvers.tree import mttkrps


def normalized(factors: Sequence[Array]) -> Kruskal:
    """The same tensor with unit columns. A zero column becomes a constant one, of weight 0."""
    norms = [np.sqrt(np.einsum("ir,ir->r", f, f)) for f in factors]
    units = [_unit(f, norm, 1 / math.sqrt(len(f))) for f, norm in zip(factors, norms)]
    return Kruskal(np.prod(norms, axis=0), units)


def _unit(factor: Array, norms: Array, fallback: Array | float) -> Array:
    if norms.all():
        return factor / norms
    return np.where(norms > 0, factor / np.where(norms > 0, norms, 1), fallback)


def random_start(shape: Sequence[int], rank: int, rng: np.random.Generator) -> Kruskal:
    """Random directions of weight 0, so that the start suits data in any units."""
    factors = normalized([rng.standard_normal((n, rank)) for n in shape]).factors
    return Kruskal(np.zeros(rank), factors)


def is_random(start: Kruskal) -> bool:
    return not start.weights.any()


Equations = Callable[[list[Array]], Iterator[tuple[int, Array, Array]]]
"""Yields each mode with MᵀM and X(n) M, where M is the other factors' Khatri-Rao product.

The list of factors that it is given changes between one mode and the next.
"""
Solve = Callable[[int, Array, Array, Array], Array]
"""From a mode, its equations and its old factor, to the new factor."""


def exact_equations(
    tensor: BlockedTensor,
    factors: list[Array],
    modes: Sequence[int] | None = None,
    whole: list[Array] | None = None,
) -> Iterator[tuple[int, Array, Array]]:
    """If `tensor` is a core and `factors` are in its bases, MᵀM is that of the `whole` factors."""
    whole = whole or factors
    modes = range(len(factors)) if modes is None else modes
    if tensor.has_gaps:
        for mode in modes:
            yield mode, *tensor.row_equations(Kruskal(np.ones(factors[0].shape[1]), factors), mode)
        return
    grams = [f.T @ f for f in whole]
    for mode, rhs in mttkrps(tensor, factors, modes):
        yield mode, reduce(np.multiply, grams[:mode] + grams[mode + 1 :]), rhs
        grams[mode] = whole[mode].T @ whole[mode]


def als_sweep(
    model: Kruskal, equations: Equations, solve: Solve = least_squares, spread: bool = False
) -> tuple[Kruskal, float, float]:
    """Each factor in turn becomes the best for the others, which have unit columns.

    Also returns the fall in squared error, and 2⟨X, M⟩ − ‖M‖², as the equations see them.
    `spread` is for a random start, all of whose columns would head for the largest component:
    it makes them orthogonal (Sharan and Valiant, 2017).
    """
    weights, factors, gain = model.weights, list(model.factors), 0.0
    for mode, gram, rhs in equations(factors):
        old = factors[mode] * weights
        new = solve(mode, gram, rhs, old)
        # From the step, this is accurate even where the errors' difference is not.
        gain += float(np.vdot(new - old, 2 * rhs - times(new + old, gram)))
        weights = np.sqrt(np.einsum("ir,ir->r", new, new))
        factors[mode] = _unit(new, weights, factors[mode])
        if spread and mode < len(factors) - 1 and len(new) >= len(weights):
            factors[mode], weights, gain = orthonormal(factors[mode]), 0 * weights, math.inf
    return Kruskal(weights, factors), gain, float(np.vdot(new, 2 * rhs - times(new, gram)))


class Als(Solver):
    """Exact ALS. A sweep is two passes, or one per mode if the tensor is sparse or has gaps."""

    max_sweeps = 1000

    def __init__(
        self,
        tensor: BlockedTensor,
        start: Kruskal,
        seed: int,
        penalties: Penalties | None = None,
        extrapolate: bool = False,
    ) -> None:
        super().__init__(tensor, seed)
        self.start, self.extrapolate = start, extrapolate
        self.penalties = (Penalties() if penalties is None else penalties).in_units(
            tensor.scale, tensor.ndim
        )
        self.modes = [mode for mode in range(tensor.ndim) if mode not in self.penalties.fixed]

    def first(self) -> Kruskal:
        return self.start

    def equations(self, factors: list[Array]) -> Iterator[tuple[int, Array, Array]]:
        return exact_equations(self.tensor, factors, self.modes)

    def assess(self, model: Kruskal, explained: float) -> State:
        return assess(self.tensor, model, explained)

    def admit(self, model: Kruskal) -> Kruskal:
        """The nearest model that meets the constraints, with unit columns."""
        positive = self.penalties.nonnegative
        unit = normalized(
            [np.maximum(f, 0) if m in positive else f for m, f in enumerate(model.factors)]
        )
        return Kruskal(np.abs(model.weights) * unit.weights, unit.factors)

    def sweep(self, state: State | None, number: int) -> State:
        start = self.admit(self.first()) if state is None else state.form
        noise = 0.0
        if (
            state is not None
            and state.exact
            and self.tensor.has_gaps
            and self.penalties.ridge is None
        ):
            noise = noise_variance(self.tensor, state.error, sum(f.size for f in start.factors))
        if self.extrapolate:
            return extrapolated(state, partial(self._sweep, noise=noise), start, self.admit)
        return self._sweep(start, noise)

    def _sweep(self, old: Kruskal, noise: float) -> State:
        penalties = self.penalties
        current: list[Array] = []

        def equations(factors: list[Array]) -> Iterator[tuple[int, Array, Array]]:
            for equation in self.equations(factors):
                current[:] = factors
                yield equation

        def solve(mode: int, gram: Array, rhs: Array, factor: Array) -> Array:
            return penalties.solve(mode, gram, rhs, factor, current, noise)

        spread = is_random(old) and not penalties.nonnegative and not penalties.fixed
        model, gain, explained = als_sweep(old, equations, solve, spread)
        state = self.assess(model, explained)
        cost = penalties.cost(model)
        objective = state.error**2 + cost / (self.tensor.energy or 1)
        gain = math.inf if is_random(old) else abs(gain + penalties.cost(old) - cost)
        change = relative_gain(self.tensor, gain, math.sqrt(objective))
        return replace(state, change=change, carry={"objective": objective})
