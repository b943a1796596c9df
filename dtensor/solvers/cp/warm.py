"""CPD-MWU as the first stage of the default CP, where no compressed copy would fit."""

import math

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Kruskal
from dtensor.solvers.cp.mwu import MWU, Mwu
from dtensor.solvers.cp.rates import default_rates, work
from dtensor.solvers.driver import State, iterate

_SAVING = 2
_SWEEPS = 20


def sketching_pays(tensor: BlockedTensor, rank: int) -> bool:
    """Whether the cheapest default sketch saves half of a sweep's work. From shapes alone."""
    if tensor.is_sparse or tensor.has_gaps or tensor.meter.limit < math.inf:
        return False
    rates = default_rates(tensor.shape, rank)
    return _SAVING * work(tensor, rank, rates[0], MWU.sketch) <= work(tensor, rank, 1, MWU.sketch)


def warmed(tensor: BlockedTensor, start: Kruskal, seed: int) -> State:
    """The steep part of the descent, after which Gauss-Newton is the faster."""
    return iterate(Mwu(tensor, MWU(), seed, start), 1e-2, _SWEEPS)
