"""From a method's name or settings to its solver."""

from functools import partial
from typing import Any

from dtensor.blocked import BlockedTensor
from dtensor.solvers.cp.als import Als
from dtensor.solvers.cp.compressed import CompressedCp
from dtensor.solvers.cp.starts import from_starts
from dtensor.solvers.driver import Solver
from dtensor.solvers.problem import CpProblem

CP_METHODS: dict[str, Any] = {"auto": None, "als": None}
"""Each name, with its default settings if it has any. Settings have a `name` and a `solver`."""


def cp_solver(tensor: BlockedTensor, problem: CpProblem, name: str, settings: Any) -> Solver:
    if settings is not None:
        return settings.solver(tensor, problem)
    if name == "auto":
        init = None if problem.init is None else problem.init.times(tensor.scale)
        return CompressedCp(tensor, problem.rank, problem.seed, init, problem.starts)
    return from_starts(tensor, problem, partial(Als, tensor, seed=problem.seed))
