"""ST-HOSVD (Vannieuwenhoven, Vandebril and Meerbergen, 2012)."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.blocked.questions import Gram
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, energy, unfold
from dtensor.kernels.subspaces import leading, resolves
from dtensor.solvers.driver import Solver, State, assess, can_subtract, rounding_error, uncertainty
from dtensor.solvers.outline import Outline, blank, held, projection
from dtensor.solvers.tucker.truncation import (
    Ranks,
    compressed,
    corner,
    dropped_energy,
    shrink,
)

_LIGHT_CORE = 2**16


def within_bound(
    tensor: BlockedTensor, wide: Tucker, max_error: float, ordered: bool = False
) -> tuple[State, Tucker]:
    """The smallest truncation of `wide` that meets `max_error`, and `wide` in its bases.

    If there is none, the state holds `wide` itself. Its directions may be `ordered` already.
    """
    state = assess(tensor, wide, energy(wide.core))
    doubt = uncertainty(tensor) if can_subtract(tensor, state.error**2) else 0.0
    room = (max_error - 2 * rounding_error(tensor)) ** 2 - state.error**2 - doubt
    if room < 0:
        return state, wide
    # Sweeps over a core that is not far smaller than the data cost passes, and gain a few percent.
    light, allowed, lost = max(tensor.size // 32, _LIGHT_CORE), room * tensor.energy, 0.0
    if wide.core.size > light:
        wide, ranks = shrink(wide, allowed, ordered, sweeps=False)
        near, ordered = [r and r + r // 3 + 2 for r in ranks], True
        if (smaller := corner(wide, near)).core.size <= light:
            wide, lost = smaller, dropped_energy(wide.core, near)
    if wide.core.size <= light:
        wide, ranks = shrink(wide, allowed - lost, ordered)
    squared = state.error**2 + (lost + dropped_energy(wide.core, ranks)) / (tensor.energy or 1)
    return replace(state, form=corner(wide, ranks), error=math.sqrt(squared)), wide


class Hosvd(Solver):
    """Each mode's leading singular vectors, after the earlier modes have been truncated.

    While the truncated tensor is too large to keep, modes take the vectors of the whole tensor
    instead, as in the classical HOSVD. The same error bound holds.
    """

    id = "hosvd-1"
    direct = projects = True

    def __init__(
        self, tensor: BlockedTensor, ranks: Ranks, seed: int, max_error: float | None = None
    ) -> None:
        """With `max_error`, `ranks` only tell which modes to compress."""
        super().__init__(tensor, seed)
        self.ranks, self.max_error = ranks, max_error

    def outline(self) -> Outline:
        shape, ranks = self.tensor.shape, self.ranks
        found = self.streamed(lambda mode: blank(shape[mode], ranks[mode] or 0))
        asked = [*(Gram(m, None) for m in found), projection([*map(found.get, range(len(shape)))])]
        eigenvectors = 4 * 8 * max((shape[mode] ** 2 for mode in found), default=0)
        return Outline(asked, held(shape, ranks, 4, 3) + eigenvectors, len(asked))

    def sweep(self, state: State | None, number: int) -> State:
        model = self.truncated()
        if self.max_error is None:
            return assess(self.tensor, model, energy(model.core))
        return within_bound(self.tensor, model, self.max_error)[0]

    def truncated(self) -> Tucker:
        tensor = self.tensor
        streamed = self.streamed(lambda mode: self._from_gram(tensor, mode))
        factors = [*map(streamed.get, range(tensor.ndim))]
        core = tensor.project(factors).astype(np.float64, copy=False)
        # A mode that no task could span waits until the others have shrunk the tensor.
        waiting = [mode for mode in compressed(self.ranks) if mode not in streamed]
        for mode in sorted(waiting, key=lambda mode: not self.by_gram(tensor, mode)):
            view = tensor.holding(core)
            if self.by_gram(view, mode):
                factors[mode] = basis = self._from_gram(view, mode)
            else:
                factors[mode] = basis = self._from_unfolding(unfold(core, mode), mode)
            core = view.project([basis if m == mode else None for m in range(core.ndim)])
        return Tucker(core, factors)

    def streamed(self, find: Callable[[int], Array]) -> dict[int, Array]:
        """The factors that `find` gives for the first modes, until the truncated tensor fits."""
        tensor, modes = self.tensor, compressed(self.ranks)
        found: dict[int, Array] = {}
        held = 8 * tensor.size
        for mode in (mode for mode in modes if self.by_gram(tensor, mode)):
            found[mode] = find(mode)
            held = held // tensor.shape[mode] * found[mode].shape[1]
            if held <= tensor.budget.room:
                break
        if not found:
            remedy = 'use method="auto", which needs no Gram matrix of a whole mode'
        else:
            remedy = (
                "lower the rank or raise max_error"
                if len(found) == len(modes)
                else 'use method="auto"'
            )
        tensor.budget.require(held, "the truncated tensor", remedy)
        return found

    @staticmethod
    def by_gram(tensor: BlockedTensor, mode: int) -> bool:
        return tensor.shape[mode] ** 2 <= max(tensor.size, 2**16) and tensor.spans(mode)

    def _from_gram(self, tensor: BlockedTensor, mode: int) -> Array:
        if not can_subtract(tensor, (self.max_error or 0) ** 2 / 4):
            tensor.require_double()
        energies, vectors = (a[..., ::-1] for a in np.linalg.eigh(tensor.gram(mode)))
        rank = self.rank(energies, mode)
        if energies[0] > 0 and not self._trusts(energies, rank):
            # A second Gram matrix, of the whitened fibres, shows what squaring hid in the first.
            scales = np.sqrt(np.maximum(energies, 1e-14 * energies[0]))
            squares, inner = np.linalg.eigh(tensor.gram(mode, vectors / scales))
            root = (vectors * scales) @ (inner * np.sqrt(np.maximum(squares, 0)))
            vectors, values, _ = np.linalg.svd(root)
            rank = self.rank(values**2, mode)
        return np.ascontiguousarray(vectors[:, :rank])

    def _trusts(self, energies: Array, rank: int) -> bool:
        return resolves(energies, rank) and (self.max_error is None or self.max_error > 1e-6)

    def _from_unfolding(self, matrix: Array, mode: int) -> Array:
        if self.max_error is None:
            return leading(matrix, self.ranks[mode] or 0)
        vectors, values, _ = np.linalg.svd(matrix, full_matrices=False)
        return vectors[:, : self.rank(values**2, mode)]

    def rank(self, energies: Array, mode: int) -> int:
        if self.max_error is None:
            return self.ranks[mode] or 0
        # An equal share of the bound is safe. The ranks are chosen jointly afterwards.
        return self.rank_for(energies, 0.9 / len(compressed(self.ranks)))

    def rank_for(self, energies: Array, share: float) -> int:
        """The least that drops at most `share` of what the bound allows."""
        allowed = share * (self.max_error or 0) ** 2 * self.tensor.energy
        tails = np.cumsum(np.maximum(energies[::-1], 0))
        return max(1, int(np.count_nonzero(tails > allowed)))
