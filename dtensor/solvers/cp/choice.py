"""From a method's name or settings to its solver."""

from functools import partial
from typing import Any

from dtensor.blocked import BlockedTensor
from dtensor.solvers.cp.als import Als
from dtensor.solvers.cp.alternating import default_cp
from dtensor.solvers.cp.mwu import MWU
from dtensor.solvers.cp.sketched import SketchedALS
from dtensor.solvers.cp.starts import from_starts
from dtensor.solvers.driver import Solver
from dtensor.solvers.problem import CpProblem

CP_METHODS: dict[str, Any] = {"auto": None, "als": None, "sketched": SketchedALS(), "mwu": MWU()}
"""Each name, with its default settings if it has any. Settings have a `name` and a `solver`."""


def cp_solver(tensor: BlockedTensor, problem: CpProblem, name: str, settings: Any) -> Solver:
    if settings is not None:
        return settings.solver(tensor, problem)
    if name == "auto":
        return default_cp(tensor, problem)
    als = partial(Als, tensor, seed=problem.seed, penalties=problem.penalties)
    return from_starts(tensor, problem, als)
