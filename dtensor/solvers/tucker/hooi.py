"""Higher-order orthogonal iteration (De Lathauwer, De Moor and Vandewalle, 2000)."""

from dataclasses import replace

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Factors, contract, energy, unfold
from dtensor.kernels.subspaces import improve, leading, orthonormal
from dtensor.solvers import costs
from dtensor.solvers.driver import Solver, State, assess, iterate
from dtensor.solvers.outline import Outline
from dtensor.solvers.tree import projection_outline, projections
from dtensor.solvers.tucker.hosvd import Hosvd
from dtensor.solvers.tucker.subspace import SubspaceIteration
from dtensor.solvers.tucker.truncation import compressed, widths_of

_START_SWEEPS = 3


class Hooi(Solver):
    """Each factor in turn becomes the best for the others. A sweep is two passes."""

    id = "hooi-1"
    projects = True

    def __init__(
        self, tensor: BlockedTensor, start: Hosvd | SubspaceIteration | Factors, seed: int
    ) -> None:
        """`start` is the first factors, or a solver whose result they are."""
        super().__init__(tensor, seed)
        self.start = start

    def outline(self) -> Outline:
        if not isinstance(self.start, Solver):
            return projection_outline(self.tensor, widths_of(self.start), 3)
        sweeps = projection_outline(self.tensor, self.start.ranks, 3)
        return sweeps._replace(first=0).after(self.start.outline())

    def sweep(self, state: State | None, number: int) -> State:
        if state is not None:
            factors = list(state.form.factors)
        elif isinstance(self.start, Solver):
            # HOOI has no probes, so its start must have found whatever a sample missed.
            return replace(
                iterate(self.start, self.start.tol, _START_SWEEPS), change=None, carry={}
            )
        else:
            factors = [None if f is None else orthonormal(f) for f in self.start]
        modes = compressed(widths_of(factors))
        for mode, view in projections(self.tensor, factors, modes):
            view = view.astype(np.float64, copy=False)
            matrix = unfold(view, mode)
            if costs.affords(self.tensor, min(matrix.shape) * matrix.size, 0):
                factors[mode] = leading(matrix, factors[mode].shape[1])
            else:
                factors[mode] = improve(matrix, factors[mode], factors[mode].shape[1], 0.0)
        core = contract(view, factors[mode], mode)
        return assess(self.tensor, Tucker(core, factors), energy(core))
