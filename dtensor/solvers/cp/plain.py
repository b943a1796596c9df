"""`method="als"`: alternating least squares on the data, as in the textbook."""

from dataclasses import replace
from functools import partial

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Kruskal
from dtensor.solvers.cp.als import Als, fitted_prior, measured_sweep
from dtensor.solvers.cp.starts import from_starts
from dtensor.solvers.driver import Solver, State, relative_gain
from dtensor.solvers.outline import Outline
from dtensor.solvers.priors import Strength
from dtensor.solvers.problem import CpProblem
from dtensor.solvers.target import Target
from dtensor.solvers.tree import mttkrp_outline


def plain_als(tensor: BlockedTensor, problem: CpProblem) -> Solver:
    return from_starts(tensor, problem, partial(PlainAls, tensor, problem))


class PlainAls(Solver):
    id = "als-1"
    max_sweeps = 1000

    def __init__(self, tensor: BlockedTensor, problem: CpProblem, start: Kruskal) -> None:
        super().__init__(tensor, problem.seed)
        self.penalties = replace(problem.penalties, shrinkage=0.0).in_units(
            tensor.scale, tensor.ndim
        )
        self.start = Als(Target.of(tensor), self.penalties).admit(start)

    def outline(self) -> Outline:
        return mttkrp_outline(self.tensor, len(self.start.weights), 50)

    def sweep(self, state: State | None, number: int) -> State:
        tensor, penalties, prior = self.tensor, self.penalties, None
        old = self.start if state is None else state.form
        if state is not None and tensor.has_gaps and penalties.ridge is None:
            strength = Strength.of(tensor, sum(f.size for f in old.factors), 1 / 3)
            prior = fitted_prior(Target.of(tensor), strength, old, state.error**2 * tensor.energy)
        modes = [mode for mode in range(tensor.ndim) if mode not in penalties.fixed]
        spread = not penalties.constraints and not penalties.fixed
        new = measured_sweep(tensor, old, partial(penalties.solve, prior), modes, spread)
        saved = float(penalties.cost(old, prior) - penalties.cost(new.form, prior))
        change = abs((new.change or 0) + relative_gain(tensor, saved, new.error))
        objective = new.error**2 * tensor.energy + float(penalties.cost(new.form))
        return replace(new, change=change, objective=objective)
