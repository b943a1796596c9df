"""Starting points for CP, and the choice among them."""

from collections.abc import Callable

import numpy as np

from dtensor.blocked import BlockedTensor, OutOfPasses
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array, contract, unfold
from dtensor.kernels.subspaces import leading
from dtensor.solvers.cp.als import normalized, random_start
from dtensor.solvers.driver import Solver, State, iterate
from dtensor.solvers.problem import CpProblem


def algebraic_start(core: Array, rank: int, rng: np.random.Generator) -> Kruskal:
    """The exact CP of a noiseless core, from the eigenvectors of a pencil of two slices.

    This is Leurgans, Ross and Abel's method (1993). It needs two modes of size `rank` or more,
    and a core whose indices are ordered by importance. Without them, the start is the leading
    singular vectors, which for a matrix are the answer.
    """
    start = random_start(core.shape, rank, rng)
    first, second = sorted(np.argsort(core.shape, kind="stable")[-2:])
    slices = np.moveaxis(core, (first, second), (0, 1))[:rank, :rank]
    slices = slices.reshape(*slices.shape[:2], -1)
    if rank == 1 or slices.shape[:2] != (rank, rank) or slices.shape[2] < 2:
        for mode, factor in enumerate(start.factors):
            factor[:, : len(factor)] = leading(unfold(core, mode), min(len(factor), rank))
        return normalized(start.factors)
    pencil = slices @ leading(unfold(slices, 2), 2)
    values, vectors = np.linalg.eig(pencil[..., 1] @ np.linalg.pinv(pencil[..., 0]))
    known = np.zeros((core.shape[first], rank))
    known[:rank] = np.where(values.imag < 0, vectors.imag, vectors.real)  # noise pairs them up
    # With one factor known, each component is what remains along it: a tensor of rank one.
    parts = np.moveaxis(contract(core, np.linalg.pinv(known).T, first), first, 0)
    factors = []
    for axis in range(1, core.ndim):
        fibres = np.moveaxis(parts, axis, 1).reshape(rank, parts.shape[axis], -1)
        factors.append(np.linalg.eigh(fibres @ fibres.mT)[1][..., -1].T)
    factors.insert(first, known)
    return normalized(factors)


def best_of(
    count: int, solve: Callable[[int], State], enough: Callable[[list[State]], bool] | None = None
) -> State:
    """The best result of `count` starts, or of fewer once there are `enough` or passes run out."""
    results = [solve(0)]
    while len(results) < count and not (enough and enough(results)):
        try:
            results.append(solve(len(results)))
        except OutOfPasses:
            break
    return min(results, key=lambda state: state.carry.get("objective", state.error**2))


class Restarted(Solver):
    """Its first sweep runs a method from several starts. Later ones carry on from the best."""

    def __init__(
        self, tensor: BlockedTensor, make: Callable[[int], Solver], count: int, seed: int
    ) -> None:
        super().__init__(tensor, seed)
        self.make, self.count, self.first = make, count, make(0)
        self.tol, self.max_sweeps = self.first.tol, self.first.max_sweeps

    def sweep(self, state: State | None, number: int) -> State:
        if state is not None:
            return self.first.sweep(state, number)
        return best_of(self.count, lambda i: iterate(self.make(i), self.tol, self.max_sweeps))

    def finish(self, state: State) -> State:
        return self.first.finish(state)


def numbered_start(tensor: BlockedTensor, problem: CpProblem, number: int) -> Kruskal:
    """The problem's `init` first, if it has one, and then random starts."""
    if problem.init is not None and number == 0:
        weights, factors = problem.init.times(tensor.scale)
    else:
        rng = np.random.default_rng([problem.seed, number])
        weights, factors = random_start(tensor.shape, problem.rank, rng)
        factors = [
            abs(f) if m in problem.penalties.nonnegative else f for m, f in enumerate(factors)
        ]
    return Kruskal(weights, [problem.fixed.get(mode, f) for mode, f in enumerate(factors)])


def from_starts(
    tensor: BlockedTensor, problem: CpProblem, solver: Callable[[Kruskal], Solver]
) -> Solver:
    """`solver` from the problem's `init`, or from as many random starts as it asks for."""

    def make(number: int) -> Solver:
        return solver(numbered_start(tensor, problem, number))

    count = problem.starts or 1
    return make(0) if count == 1 else Restarted(tensor, make, count, problem.seed)
