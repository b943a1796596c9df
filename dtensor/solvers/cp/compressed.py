"""The default CP: compress with Tucker, solve the core from several starts, then polish."""

import math
from dataclasses import replace

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Kruskal, Tucker
from dtensor.kernels.products import energy
from dtensor.solvers.cp.als import Als, normalized, random_start
from dtensor.solvers.cp.gauss_newton import GaussNewton
from dtensor.solvers.cp.starts import algebraic_start, best_of
from dtensor.solvers.cp.warm import sketching_pays, warmed
from dtensor.solvers.driver import Run, Solver, State, assess, iterate
from dtensor.solvers.problem import CpProblem, TuckerProblem
from dtensor.solvers.tucker.gappy import GappyTucker
from dtensor.solvers.tucker.one_pass import OnePass
from dtensor.solvers.tucker.subspace import SubspaceIteration
from dtensor.solvers.tucker.truncation import corner, parameters

_STARTS = 4
_TRIAL_STEPS = 25  # of Gauss-Newton, to tell the starts apart
_CORE_STEPS = 60  # more for the best
_COMPRESSION_PASSES = 3


class CompressedCp(Solver):
    """The first sweep compresses and solves the core. Each later one polishes, in one pass."""

    tol = 1e-3
    max_sweeps = 1000

    def __init__(self, tensor: BlockedTensor, problem: CpProblem) -> None:
        super().__init__(tensor, problem.seed)
        self.rank, self.starts = problem.rank, problem.starts
        self.init = problem.init and problem.init.times(tensor.scale)

    def sweep(self, state: State | None, number: int) -> State:
        if state is None:
            return self._start()
        if "step" in state.carry:
            return GaussNewton(self.tensor, state.form).sweep(state, number)
        polish = GaussNewton(self.tensor, state.form, damping=state.carry.get("damping"))
        return polish.sweep(None, number)

    def _start(self) -> State:
        tensor = self.tensor
        if self.init is not None and (self.starts or 1) == 1:
            return replace(Als(tensor, self.init, self.seed).sweep(None, 0), change=math.inf)
        if self.spare() is None:
            return best_of(self.starts or 1, self._from_whole)
        bound = self.compress()
        wide = self._without_noise(bound)
        model, distance, damping = self.solve_core(wide, bound)
        # The core's residual and what compression lost are orthogonal.
        narrow_loss = energy(wide.core) - energy(bound.form.core)
        explained = (1 - bound.error**2) * tensor.energy + narrow_loss - distance
        if bound.exact:
            state = assess(tensor, model, explained, carry={"damping": damping})
        else:
            state = State(model, math.sqrt(bound.error**2 + distance / (tensor.energy or 1)), False)
        # No CP model beats the best Tucker model of its rank, so polishing can gain only the gap,
        # and whatever that Tucker model is itself short of its best.
        gap = 1 - bound.error / state.error if state.error else 0.0
        return replace(state, change=max(gap, bound.change or 0, SubspaceIteration.tol / 10))

    def _without_noise(self, bound: State) -> Tucker:
        """The wide model, without most of its spare columns if white noise would fill them."""
        wide, narrow = bound.carry.get("wide") or bound.form, bound.form.core
        noise = bound.error**2 * self.tensor.energy / max(self.tensor.size - narrow.size, 1)
        if energy(wide.core) - energy(narrow) > 1.5 * noise * (wide.core.size - narrow.size):
            return wide
        return corner(wide, [rank + 2 for rank in narrow.shape])

    def compress(self) -> State:
        """The Tucker model of this rank, carrying a wider one if passes allow."""
        ranks = [min(self.rank, n) for n in self.tensor.shape]
        if self.tensor.has_gaps:
            return iterate(GappyTucker(self.tensor, TuckerProblem(ranks, self.seed)), 0.01, 8)
        if not self.tensor.meter.allows(2):
            return OnePass(self.tensor, ranks, self.seed).sweep(None, 0)
        solver = SubspaceIteration(self.tensor, ranks, self.seed, spare=self.spare())
        run = Run()
        # A matrix's Tucker model is its CP model, and gains more from a pass than polishing would.
        passes = _COMPRESSION_PASSES if self.tensor.ndim > 2 else solver.max_sweeps
        state = iterate(solver, solver.tol, passes, run)
        return replace(state, change=0.0 if run.stop_reason == "converged" else math.inf)

    def spare(self) -> int | None:
        """How much wider than the rank to make the core. `None` if no core would fit."""
        usual = max(4, self.rank // 2 + 1) if self.tensor.ndim < 5 else 2
        for spare in (usual, 2):
            entries = math.prod(min(self.rank + spare, n) for n in self.tensor.shape)
            if 8 * entries <= self.tensor.budget.room / 4:
                return spare
        return None

    def solve_core(
        self, wide: Tucker, bound: State, quick: bool = False
    ) -> tuple[Kruskal, float, float]:
        """The model, its squared distance from `wide`, and the damping that it ended with."""
        size = math.sqrt(energy(wide.core)) or 1.0
        values = wide.core / size
        core = self.tensor.holding(values)
        least = bound.error**2 * self.tensor.energy / size**2
        lost = max(least - (energy(values) - energy(bound.form.core) / size**2), 0.0)
        bases = [np.asarray(f) for f in wide.factors]
        tol = max(self.tol / 100, 1e-12)

        def solve(number: int) -> State:
            rng = self.rng(number)
            if self.init is not None and number == 0:
                start = normalized([q.T @ f for q, f in zip(bases, self.init.factors)])
            elif number == (self.init is not None):
                start = algebraic_start(values, self.rank, rng)
            else:
                start = random_start(core.shape, self.rank, rng)
            return _descend(core, start, 1 if number == 0 else 5, 10 * tol, _TRIAL_STEPS, lost)

        # The Tucker model has more freedom, and so fits more of the noise, than any CP model can.
        shape = bound.form.core.shape
        freedom = max(math.prod(shape) - sum(r * r for r in shape), 0)
        left = self.tensor.count - parameters(bound.form)
        overfit = 1.2 * freedom / left if left > 10 * freedom else 0.0

        def enough(results: list[State]) -> bool:
            """Whether the best start is at the Tucker bound, or another has confirmed it."""
            squares = sorted(state.error**2 + lost for state in results)
            close = 1 + 20 * tol
            return squares[0] <= least * (close + overfit) + 1e-28 or (
                len(squares) > 1 and squares[1] <= squares[0] * close
            )

        if quick:
            best = solve(0)
        else:
            best = best_of(self.starts or _STARTS, solve, None if self.starts else enough)
            best = iterate(GaussNewton(core, best.form, lost), tol, _CORE_STEPS, Run(best))
        weights, factors = best.form
        model = Kruskal(weights * size, [q @ f for q, f in zip(bases, factors)])
        return model, best.error**2 * size**2 * core.energy, best.carry["damping"]

    def _from_whole(self, number: int) -> State:
        start = random_start(self.tensor.shape, self.rank, self.rng(number))
        if self.init is not None and number == 0:
            start = self.init
        elif sketching_pays(self.tensor, self.rank):
            start = warmed(self.tensor, start, self.seed + number).form
            return iterate(GaussNewton(self.tensor, start), self.tol / 100, _CORE_STEPS)
        return _descend(self.tensor, start, 5, self.tol / 100, _CORE_STEPS)


def _descend(
    tensor: BlockedTensor, start: Kruskal, sweeps: int, tol: float, steps: int, lost: float = 0.0
) -> State:
    """A few sweeps of ALS, which is safer far from a solution, and then Gauss-Newton."""
    state = iterate(Als(tensor, start, 0), 0, sweeps)
    if not tensor.meter.allows(1):
        return state
    return iterate(GaussNewton(tensor, state.form, lost), tol, steps)
