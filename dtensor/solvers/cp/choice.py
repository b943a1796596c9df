"""From a method's name to its solver."""

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Kruskal
from dtensor.solvers.cp.als import Als, random_start
from dtensor.solvers.cp.compressed import CompressedCp
from dtensor.solvers.cp.starts import Restarted
from dtensor.solvers.driver import Solver

CP_METHODS = ("auto", "als")


def cp_solver(
    tensor: BlockedTensor,
    method: str,
    rank: int,
    init: Kruskal | None,
    starts: int | None,
    seed: int,
) -> Solver:
    init = None if init is None else init.times(tensor.scale)
    if method == "auto":
        return CompressedCp(tensor, rank, seed, init, starts)

    def make(number: int) -> Solver:
        if init is not None and number == 0:
            return Als(tensor, init, seed)
        rng = np.random.default_rng([seed, number])
        return Als(tensor, random_start(tensor.shape, rank, rng), seed)

    return make(0) if (starts or 1) == 1 else Restarted(tensor, make, starts or 1, seed)
