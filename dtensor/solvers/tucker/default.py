"""The default Tucker where compression alone is not the answer: gaps and constraints."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.blocked.questions import Question, RowEquations
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array
from dtensor.kernels.subspaces import random_basis
from dtensor.objectives.constraints import NonNegative
from dtensor.objectives.penalties import Penalties
from dtensor.solvers import copies, costs, fills
from dtensor.solvers.copies import Copy
from dtensor.solvers.cp.default import DefaultCp
from dtensor.solvers.decisions import noting
from dtensor.solvers.descent import (
    SAME,
    Momentum,
    Step,
    Walk,
    best_of,
    distances,
    stacked,
    unstacked,
)
from dtensor.solvers.outline import Outline, blank, blanks, held
from dtensor.solvers.pipeline import Pipeline, Tuning
from dtensor.solvers.priors import Strength
from dtensor.solvers.problem import CpProblem, TuckerProblem
from dtensor.solvers.target import Target, expanded
from dtensor.solvers.tree import projection_outline
from dtensor.solvers.tucker import nonnegative
from dtensor.solvers.tucker.blocks import constrained, straightened, sweep_blocks
from dtensor.solvers.tucker.gappy import gappy_sweep
from dtensor.solvers.tucker.truncation import compressed, core_shape


@dataclass
class TuckerBlocks:
    """The block descent of Tucker: the core, and then each factor."""

    target: Target
    nonnegative: Sequence[int]
    ridge: float | None
    strength: Strength | None

    def sweep(self, start: Tucker, old: Walk) -> tuple[Tucker, Array, Array, Array]:
        target, results = self.target, []
        for model, distance in zip(unstacked(start), old.distance):
            if target.has_gaps:
                strength = self.strength if math.isfinite(distance) else None
                results.append(
                    gappy_sweep(target, model, self.ridge, strength, distance, self.nonnegative)
                )
            else:
                update = partial(nonnegative.solve_block, self.nonnegative)
                model, explained = sweep_blocks(target.tensor, model, update, target.bases)
                results.append((straightened(model, self.nonnegative), explained))
        models, each = zip(*results)
        stack, free = stacked(models), np.zeros(len(results))
        return stack, distances(target, stack, target.weight * np.array(each)), free, free

    def admit(self, stack: Tucker) -> Tucker:
        def clipped(mode: int | None, block: Array) -> Array:
            bound = block is not None and constrained(mode, self.nonnegative, len(stack.factors))
            return np.maximum(block, 0) if bound else block

        factors = [clipped(mode, f) for mode, f in enumerate(stack.factors)]  # type: ignore[arg-type]
        stack = Tucker(clipped(None, stack.core), factors)
        return (
            stacked([straightened(m, self.nonnegative) for m in unstacked(stack)])
            if self.target.has_gaps
            else stack
        )


class DefaultTucker(Pipeline):
    id = "tucker-1"
    tol = 1e-3
    usual_rigour = 100.0

    def __init__(self, tensor: BlockedTensor, problem: TuckerProblem) -> None:
        super().__init__(tensor, problem.seed)
        self.problem, self.ranks = problem, problem.ranks
        self.ridge = problem.ridge and problem.ridge * tensor.scale**2
        self.columns = max(rank or 0 for rank in self.ranks)
        if self.ridge and tensor.has_gaps:  # it acts on the rows' own equations, which no copy has
            self.layout = costs.Layout(self.ranks, None)
        self.orthonormal = not problem.nonnegative
        sizes = core_shape(self.ranks, tensor.shape)
        self.parameters = math.prod(sizes) + sum(
            r * (n - r) for r, n in zip(self.ranks, tensor.shape) if r
        )

    def step_outline(self) -> Outline:
        tensor = self.tensor
        if not tensor.has_gaps:
            steps = projection_outline(tensor, self.ranks, 10)
            return steps._replace(held=5 * steps.held // 2)
        core = blank(*core_shape(self.ranks, tensor.shape))
        model = Tucker(core, blanks(tensor.shape, self.ranks))
        asked: list[Question] = [RowEquations(model, mode) for mode in compressed(self.ranks)]
        rows = held(tensor.shape, self.ranks, 16 + 4 * self.columns, 24)
        return Outline(asked, rows, 1, len(asked) + 3, 10)

    def given(self) -> Tucker | None:
        problem, tensor = self.problem, self.tensor
        if problem.init is None:
            return None
        if not tensor.has_gaps:
            return straightened(nonnegative.given_start(tensor, problem).form, problem.nonnegative)
        core = problem.init_core
        core = np.zeros(core_shape(self.ranks, tensor.shape)) if core is None else core
        model = straightened(Tucker(core * tensor.scale, problem.init), ())
        given = [np.asarray(problem.init[m]) for m in problem.nonnegative if self.ranks[m]]
        if any(f.min() < 0 for f in given) or not problem.nonnegative:
            return nonnegative.nonnegative_start(model, problem.nonnegative)
        core = core.clip(0) if constrained(None, problem.nonnegative, tensor.ndim) else core
        return straightened(Tucker(core * tensor.scale, problem.init), problem.nonnegative)

    def is_free(self, mode: int) -> bool:
        return mode not in self.problem.nonnegative

    def standard(self, model: Tucker) -> Tucker:
        return straightened(model, self.problem.nonnegative)

    def step(self, target: Target, tuning: Tuning, trial: bool = False) -> Step:
        modes = self.problem.nonnegative
        return Momentum(TuckerBlocks(target, modes, self.ridge, self.strength(tuning)))

    def descend(
        self, target: Target, models: Sequence[Tucker], tuning: Tuning, trial: bool = False
    ) -> list[Walk]:
        if self.problem.nonnegative or target.has_gaps or target.tensor is self.tensor:
            return super().descend(target, models, tuning, trial)
        return [_ended(*copies.truncated(target, self.ranks, model)) for model in models]

    def rough_copy(self, tensor: BlockedTensor) -> Copy:
        """Every start comes from one, whatever it costs."""
        widths = [rank and rank + 2 for rank in self.ranks]
        if tensor.has_gaps:
            return fills.rough(tensor, costs.Layout(self.ranks, widths), self.seed)
        return copies.compress(tensor, self.ranks, widths, self.seed)

    def first(self, copy: Copy) -> list[Tucker]:
        target, modes = copy.target, self.problem.nonnegative
        clear = target.mask is not None and copy.is_clear(10)
        restarts = 0 if clear else costs.starts(target, 8 * self.columns)
        model = copies.truncated(target, self.ranks, None, restarts, self.rng())[0]
        if modes:
            return [nonnegative.nonnegative_start(model, modes), self._from_cp(target, copy)]
        return [model]

    def search(self, target: Target, first: list[Tucker], tuning: Tuning) -> list[Walk]:
        """Gaps give the factors several optima, so random starts join in until three agree."""
        count = costs.starts(target, 4 * self.columns) // 2
        if target.mask is not None:  # its pattern costs a sweep far less than scattered gaps do
            count = costs.starts(target, self.columns, together=False) // 2
        count *= target.has_gaps and not self.problem.nonnegative
        inner, bases = target.in_coordinates(self.free_modes())

        def random(number: int) -> Tucker:
            rng, sizes = self.rng(1, number), zip(inner.shape, self.ranks)
            factors = [random_basis(n, rank, rng) if rank else None for n, rank in sizes]
            return expanded(Tucker(np.zeros(core_shape(self.ranks, inner.shape)), factors), bases)

        if self.layout.widths is None and target.has_gaps and not self.is_thin:
            first = [*first, self.standard(self._from_cp(target, None))]
        walks = self.descend(target, [*first, *map(random, range(count))], tuning, trial=True)
        for _ in range(2 * count if target.tensor.is_free and not self.is_thin else 0):
            least = best_of(walks).objective[0] * (1 + SAME) + 1e-24 * target.total()
            if sum(walk.objective[0] <= least for walk in walks) > 2:
                break
            more = [random(len(walks) + number) for number in range(count)]
            walks += self.descend(target, more, tuning, trial=True)
        return walks

    def _from_cp(self, target: Target, copy: Copy | None) -> Tucker:
        """A CP model is a Tucker model too. Its minimum is easier to find, since it is unique."""
        modes = self.problem.nonnegative
        penalties = Penalties(dict.fromkeys(modes, NonNegative()))
        problem = CpProblem(self.columns, self.seed, copy and 4, None, penalties)
        with noting(None):
            walks = DefaultCp(self.tensor, problem).trials(target, copy, Tuning())
        model = best_of(walks).model
        return nonnegative.from_cp(model.weights, model.factors, self.ranks, modes)


def approximation(copy: Copy, problem: TuckerProblem) -> tuple[Tucker, float]:
    """The best model for a copy alone, and its distance from the data."""
    size = math.sqrt(copy.target.total()) or 1.0  # so that the steps are the same in any units
    core, lost = copy.target.tensor.source.array / size, copy.target.lost / size / size
    target = Target.copy(copy.target.tensor, Tucker(core, copy.target.bases), lost=lost)
    start = nonnegative.nonnegative_start(copy.tucker.form.times(1 / size), problem.nonnegative)
    (walk,) = DefaultTucker(target.tensor, problem).descend(target, [start], Tuning(), trial=True)
    return walk.model.times(size), float(walk.distance[0]) * size * size


def _ended(model: Tucker, distance: float) -> Walk:
    known = np.array([distance])
    return Walk.start(stacked([model]))._replace(distance=known, objective=known, change=0 * known)
