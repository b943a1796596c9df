"""Alternating least squares."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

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


def pseudo_inverse(gram: Array) -> Array:
    """Of a Gram matrix, which is singular if the rank is higher than the data need."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > 4e-16 * len(gram) * values[-1]
    return (vectors[:, kept] / values[kept]) @ vectors[:, kept].T


class Als(Solver):
    """Each factor in turn becomes the best for the others. A sweep is two passes."""

    max_sweeps = 1000

    def __init__(self, tensor: BlockedTensor, start: Kruskal, seed: int) -> None:
        super().__init__(tensor, seed)
        self.start = start

    def equations(self, factors: list[Array]) -> Iterator[tuple[int, Array, Array]]:
        """For each mode, MᵀM and X(n) M, where M is the other factors' Khatri-Rao product."""
        grams = [f.T @ f for f in factors]
        for mode, rhs in mttkrps(self.tensor, factors, range(len(factors))):
            yield mode, math.prod(g for m, g in enumerate(grams) if m != mode), rhs
            grams[mode] = factors[mode].T @ factors[mode]

    def solve(self, mode: int, gram: Array, rhs: Array, factor: Array) -> Array:
        """The factor that minimises the error. As a correction, it gains digits sweep by sweep."""
        return factor + (rhs - factor @ gram) @ pseudo_inverse(gram)

    def sweep(self, state: State | None, number: int) -> State:
        weights, factors = self.start if state is None else state.form
        factors, gain = list(factors), 0.0
        random = state is None and not weights.any()
        for mode, gram, rhs in self.equations(factors):
            old = factors[mode] * weights
            new = self.solve(mode, gram, rhs, old)
            # From the step, this is accurate even where the errors' difference is not.
            gain += float(np.vdot(new - old, 2 * rhs - (new + old) @ gram))
            weights = np.sqrt(np.einsum("ir,ir->r", new, new))
            factors[mode] = _unit(new, weights, factors[mode])
            if random and mode < len(factors) - 1 and len(new) >= len(weights):
                # Or all columns would head for the largest component (Sharan and Valiant, 2017).
                factors[mode], weights, gain = orthonormal(factors[mode]), 0 * weights, math.inf
        explained = float(np.vdot(new, 2 * rhs - new @ gram))
        state = assess(self.tensor, Kruskal(weights, factors), explained)
        return replace(state, change=relative_gain(self.tensor, gain, state.error))
