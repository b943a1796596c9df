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
from dtensor.solvers.driver import Solver, State, assess, relative_gain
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


def pseudo_inverse(gram: Array) -> Array:
    """Of a Gram matrix, which is singular if the rank is higher than the data need."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > 4e-16 * len(gram) * values[-1]
    return (vectors[:, kept] / values[kept]) @ vectors[:, kept].T


Equations = Callable[[list[Array]], Iterator[tuple[int, Array, Array]]]
"""Yields each mode with MᵀM and X(n) M, where M is the other factors' Khatri-Rao product.

The list of factors that it is given changes between one mode and the next.
"""
Solve = Callable[[int, Array, Array, Array], Array]
"""From a mode, its equations and its old factor, to the new factor."""


def exact_equations(
    tensor: BlockedTensor, factors: list[Array]
) -> Iterator[tuple[int, Array, Array]]:
    grams = [f.T @ f for f in factors]
    for mode, rhs in mttkrps(tensor, factors, range(len(factors))):
        yield mode, reduce(np.multiply, grams[:mode] + grams[mode + 1 :]), rhs
        grams[mode] = factors[mode].T @ factors[mode]


def least_squares(mode: int, gram: Array, rhs: Array, factor: Array) -> Array:
    """Solved as a correction, so that it gains digits sweep by sweep."""
    return factor + (rhs - factor @ gram) @ pseudo_inverse(gram)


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
        gain += float(np.vdot(new - old, 2 * rhs - (new + old) @ gram))
        weights = np.sqrt(np.einsum("ir,ir->r", new, new))
        factors[mode] = _unit(new, weights, factors[mode])
        if spread and mode < len(factors) - 1 and len(new) >= len(weights):
            factors[mode], weights, gain = orthonormal(factors[mode]), 0 * weights, math.inf
    return Kruskal(weights, factors), gain, float(np.vdot(new, 2 * rhs - new @ gram))


class Als(Solver):
    """Exact ALS. A sweep is two passes."""

    max_sweeps = 1000

    def __init__(self, tensor: BlockedTensor, start: Kruskal, seed: int) -> None:
        super().__init__(tensor, seed)
        self.start = start

    def sweep(self, state: State | None, number: int) -> State:
        model = self.start if state is None else state.form
        equations = partial(exact_equations, self.tensor)
        model, gain, explained = als_sweep(model, equations, spread=is_random(model))
        state = assess(self.tensor, model, explained)
        return replace(state, change=relative_gain(self.tensor, gain, state.error))
