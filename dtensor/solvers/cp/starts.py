"""Starting points for CP."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dtensor.blocked import BlockedTensor, OutOfPasses
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.matching import match
from dtensor.kernels.products import Array, contract, only, project, unfold
from dtensor.kernels.rows import diagonal
from dtensor.kernels.subspaces import leading
from dtensor.solvers.cp.als import normalized
from dtensor.solvers.driver import Solver, State, iterate
from dtensor.solvers.outline import Outline, held
from dtensor.solvers.problem import CpProblem


def random_start(shape: Sequence[int], rank: int, rng: np.random.Generator) -> Kruskal:
    factors = normalized([rng.standard_normal((n, rank)) for n in shape]).factors
    return Kruskal(np.zeros(rank), factors)


def numbered_start(shape: Sequence[int], problem: CpProblem, number: int) -> Kruskal:
    """A random start that suits the problem's constraints."""
    rng, positive = np.random.default_rng([problem.seed, number]), problem.nonnegative
    weights, factors = random_start(shape, problem.rank, rng)
    return Kruskal(weights, [abs(f) if m in positive else f for m, f in enumerate(factors)])


def by_idleness(model: Kruskal) -> Array:
    """The components, by what the model would lose without each once one factor is solved anew."""
    grams, ridge = [f.T @ f for f in model.factors], 1e-12 * np.eye(len(model.weights))
    others = np.array([math.prod(grams[:mode] + grams[mode + 1 :]) for mode in range(len(grams))])
    return np.argsort(model.weights**2 / diagonal(np.linalg.inv(others + ridge)).max(axis=0))


def without(model: Kruskal, component: int) -> Kruskal:
    factors = [np.delete(f, component, axis=1) for f in model.factors]
    return Kruskal(np.delete(model.weights, component), factors)


def algebraic_start(core: Array, rank: int, rng: np.random.Generator) -> Kruskal:
    """The exact CP of a noiseless core, from the eigenvectors of a pencil of two slices.

    This is Leurgans, Ross and Abel's method (1993). It needs two modes of size `rank` or more.
    Without them, the start is the leading singular vectors, which for a matrix are the answer.
    """
    start = random_start(core.shape, rank, rng)
    first, second = sorted(np.argsort(core.shape, kind="stable")[-2:])
    bases = [leading(unfold(core, mode), min(n, rank)) for mode, n in enumerate(core.shape)]
    slices = np.moveaxis(project(core, only(bases, [first, second])), (first, second), (0, 1))
    slices = slices.reshape(*slices.shape[:2], -1)
    if rank == 1 or slices.shape[:2] != (rank, rank) or slices.shape[2] < 2:
        for basis, factor in zip(bases, start.factors):
            factor[:, : len(factor)] = basis
        return normalized(start.factors)
    pencil = slices @ leading(unfold(slices, 2), 2)
    values, vectors = np.linalg.eig(pencil[..., 1] @ np.linalg.pinv(pencil[..., 0]))
    known = bases[first] @ np.where(values.imag < 0, vectors.imag, vectors.real)  # noise pairs them
    # With one factor known, each component is what remains along it: a tensor of rank one.
    parts = np.moveaxis(contract(core, np.linalg.pinv(known).T, first), first, 0)
    factors = []
    for axis in range(1, core.ndim):
        fibres = np.moveaxis(parts, axis, 1).reshape(rank, parts.shape[axis], -1)
        factors.append(np.linalg.eigh(fibres @ fibres.mT)[1][..., -1].T)
    factors.insert(first, known)
    return normalized(factors)


class Restarted(Solver):
    """Its first sweep runs a method from several starts. Later ones carry on from the best."""

    def __init__(
        self, tensor: BlockedTensor, make: Callable[[int], Solver], problem: CpProblem
    ) -> None:
        super().__init__(tensor, problem.seed)
        self.make, self.first = make, make(0)
        self.count, self.rank = problem.starts or 1, problem.rank
        self.id, self.tol, self.max_sweeps = self.first.id, self.first.tol, self.first.max_sweeps

    def outline(self) -> Outline:
        one = self.first.outline()
        ends = held(self.tensor.shape, [self.rank] * self.tensor.ndim, self.count, 0)
        return one._replace(first=self.count * one.passes, held=one.held + ends, sweeps=1)

    def sweep(self, state: State | None, number: int) -> State:
        if state is not None:
            return self.first.sweep(state, number)
        ends = [iterate(self.first, self.tol, self.max_sweeps)]
        try:
            for start in range(1, self.count):
                ends.append(iterate(self.make(start), self.tol, self.max_sweeps))
        except OutOfPasses:
            pass
        objectives = [end.objective or end.error**2 * self.tensor.energy for end in ends]
        best = ends[np.argmin(objectives)]
        return replace(
            best, starts=[(o, match(e.form, best.form)) for o, e in zip(objectives, ends)]
        )

    def finish(self, state: State) -> State:
        return self.first.finish(state)


def from_starts(
    tensor: BlockedTensor, problem: CpProblem, solver: Callable[[Kruskal], Solver]
) -> Solver:
    """`solver` from the problem's `init`, and from as many random starts as it asks for."""

    def make(number: int) -> Solver:
        if problem.init is not None and number == 0:
            return solver(problem.init.times(tensor.scale))
        return solver(numbered_start(tensor.shape, problem, number))

    return Restarted(tensor, make, problem) if (problem.starts or 1) > 1 else make(0)
