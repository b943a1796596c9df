"""ST-HOSVD (Vannieuwenhoven, Vandebril and Meerbergen, 2012)."""

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, energy, unfold
from dtensor.kernels.subspaces import leading, resolves
from dtensor.solvers.driver import Solver, State, assess
from dtensor.solvers.tucker.bounded import within_bound
from dtensor.solvers.tucker.schedule import view_bytes
from dtensor.solvers.tucker.truncation import Ranks, compressed


class Hosvd(Solver):
    """Each mode's leading singular vectors, after the earlier modes have been truncated.

    While the truncated tensor is too large to keep, modes take the vectors of the whole tensor
    instead, as in the classical HOSVD. The same error bound holds.
    """

    direct = projects = True

    def __init__(
        self, tensor: BlockedTensor, ranks: Ranks, seed: int, max_error: float | None = None
    ) -> None:
        """With `max_error`, `ranks` only tell which modes to compress."""
        super().__init__(tensor, seed)
        self.ranks, self.max_error = ranks, max_error

    def sweep(self, state: State | None, number: int) -> State:
        tensor = self.tensor
        factors: list[Array | None] = [None] * tensor.ndim
        # A mode that no task can span waits until the others have brought the tensor into memory.
        modes = sorted(compressed(self.ranks), key=lambda mode: not self.by_gram(tensor, mode))
        while modes and self.by_gram(tensor, modes[0]):
            mode = modes.pop(0)
            factors[mode] = self._from_gram(tensor, mode)
            if self._held(factors) <= tensor.budget.room:
                break
        if modes and not any(f is not None for f in factors):
            remedy = 'use method="auto", which needs no Gram matrix of a whole mode'
        else:
            remedy = 'use method="auto"' if modes else "lower the rank or raise max_error"
        tensor.budget.require(self._held(factors), "the truncated tensor", remedy)
        core = tensor.project(factors).astype(np.float64, copy=False)
        for mode in modes:
            view = tensor.holding(core)
            if self.by_gram(view, mode):
                factors[mode] = basis = self._from_gram(view, mode)
            else:
                factors[mode] = basis = self._from_unfolding(unfold(core, mode), mode)
            core = view.project([basis if m == mode else None for m in range(core.ndim)])
        model = Tucker(core, factors)
        if self.max_error is None:
            return assess(tensor, model, energy(core))
        return within_bound(tensor, model, self.max_error)[0]

    def _held(self, factors: list[Array | None]) -> int:
        widths = [None if f is None else f.shape[1] for f in factors]
        return view_bytes(self.tensor, widths, tuple(compressed(widths)))

    @staticmethod
    def by_gram(tensor: BlockedTensor, mode: int) -> bool:
        return tensor.shape[mode] ** 2 <= max(tensor.size, 2**16) and tensor.spans(mode)

    def _from_gram(self, tensor: BlockedTensor, mode: int) -> Array:
        tensor.require_double()
        energies, vectors = (a[..., ::-1] for a in np.linalg.eigh(tensor.gram(mode)))
        rank = self._rank(energies, mode)
        if energies[0] > 0 and not self._trusts(energies, rank):
            # A second Gram matrix, of the whitened fibres, shows what squaring hid in the first.
            scales = np.sqrt(np.maximum(energies, 1e-14 * energies[0]))
            squares, inner = np.linalg.eigh(tensor.gram(mode, vectors / scales))
            root = (vectors * scales) @ (inner * np.sqrt(np.maximum(squares, 0)))
            vectors, values, _ = np.linalg.svd(root)
            rank = self._rank(values**2, mode)
        return np.ascontiguousarray(vectors[:, :rank])

    def _trusts(self, energies: Array, rank: int) -> bool:
        return resolves(energies, rank) and (self.max_error is None or self.max_error > 1e-6)

    def _from_unfolding(self, matrix: Array, mode: int) -> Array:
        if self.max_error is None:
            return leading(matrix, self.ranks[mode] or 0)
        vectors, values, _ = np.linalg.svd(matrix, full_matrices=False)
        return vectors[:, : self._rank(values**2, mode)]

    def _rank(self, energies: Array, mode: int) -> int:
        if self.max_error is None:
            return self.ranks[mode] or 0
        # An equal share of the bound is safe. The ranks are chosen jointly afterwards.
        allowed = 0.9 * self.max_error**2 * self.tensor.energy / len(compressed(self.ranks))
        tails = np.cumsum(np.maximum(energies[::-1], 0))
        return max(1, int(np.count_nonzero(tails > allowed)))
