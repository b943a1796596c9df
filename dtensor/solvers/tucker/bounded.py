"""The default Tucker for an error bound: ranks grow until it is met, then shrink jointly."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Factors, energy, only
from dtensor.solvers.driver import State, assess, can_subtract, rounding_error, uncertainty
from dtensor.solvers.tucker.subspace import SubspaceIteration
from dtensor.solvers.tucker.truncation import (
    Ranks,
    compressed,
    core_shape,
    corner,
    dropped_energy,
    parameters,
    shrink,
    smallest_ranks,
)

FIRST_RANK = 12


def within_bound(tensor: BlockedTensor, wide: Tucker, max_error: float) -> tuple[State, Tucker]:
    """The smallest truncation of `wide` that meets `max_error`, and `wide` in its bases.

    If there is none, the state holds `wide` itself.
    """
    state = assess(tensor, wide, energy(wide.core))
    doubt = uncertainty(tensor) if can_subtract(tensor, state.error**2) else 0.0
    room = (max_error - 2 * rounding_error(tensor)) ** 2 - state.error**2 - doubt
    if room < 0:
        return state, wide
    wide, ranks = shrink(wide, room * tensor.energy)
    squared = state.error**2 + dropped_energy(wide.core, ranks) / (tensor.energy or 1)
    return replace(state, form=corner(wide, ranks), error=math.sqrt(squared)), wide


class ErrorBounded(SubspaceIteration):
    fixed_ranks = False

    def __init__(
        self,
        tensor: BlockedTensor,
        ranks: Ranks,
        max_error: float,
        seed: int,
        init: Factors | None = None,
    ) -> None:
        """`ranks` are those to try first."""
        super().__init__(tensor, ranks, seed, init)
        self.max_error = max_error
        self.sizes = [rank and size for rank, size in zip(ranks, tensor.shape)]
        if not can_subtract(tensor, max_error**2 / 4):
            tensor.require_double()
        while not self._fits(self.ranks) and max(r or 0 for r in self.ranks) > 1:
            self.ranks = [rank and (rank + 1) // 2 for rank in self.ranks]

    def sweep(self, state: State | None, number: int) -> State:
        new = super().sweep(state, number)
        if new.error > self.max_error:
            stuck = state is not None and new.carry["ranks"] == state.carry["ranks"]
            if state and stuck and max(1 - new.error / state.error, new.change or 0) < 1e-3:
                raise self._unreachable(new)
        if state is None or state.error > self.max_error:
            return replace(new, change=math.inf)
        before, after = parameters(state.form), parameters(new.form)
        if new.error > self.max_error or after > before:
            return replace(state, carry=new.carry, change=new.change or 0.0)
        # Near the bound, a model's size changes about ten times as fast as its error.
        return replace(new, change=max((1 - after / before) / 10, new.change or 0.0))

    def conclude(self, wide: Tucker, ranks: Ranks, carry: dict[str, Any]) -> State:
        state, rotated = within_bound(self.tensor, wide, self.max_error)
        if state.error > self.max_error:
            ranks = self._grown(ranks, carry.get("contracted", compressed(ranks))) or ranks
        else:
            chosen = [rank and size for rank, size in zip(ranks, state.form.core.shape)]
            ranks = self._grown(chosen, self._cramped(chosen, wide)) or chosen
            if "contracted" in carry:
                carry = {**carry, "bases": rotated.factors}
        return replace(state, carry={**carry, "ranks": list(ranks), "gap": False})

    def larger_ranks(
        self, view: BlockedTensor, wide: Tucker, ranks: Ranks, kept: Sequence[int], again: bool
    ) -> Ranks | None:
        total = self.tensor.energy
        allowed = self.max_error**2 * total
        if can_subtract(self.tensor, self.max_error**2):
            lost, missed = total - view.energy, view.energy - energy(wide.core)
        else:
            # The view's own modes are rotated in `wide`, so project it afresh.
            factors = only(wide.factors, kept)
            lost = max(total - view.energy - uncertainty(self.tensor) * total, 0.0)
            missed = view.error(Tucker(view.project(factors), factors)) ** 2 * view.energy
        if lost > allowed:  # no ranks will do on this view, so prepare the next
            enough = again and missed < self.max_error**2 * view.energy / 2
            return None if enough else self._grown(ranks, kept)
        if lost + missed > allowed:
            return self._grown(ranks, kept)
        chosen = smallest_ranks(wide.core, self.sizes, allowed - lost - missed)
        return self._grown(ranks, [m for m in self._cramped(chosen, wide) if m in kept])

    def _cramped(self, chosen: Ranks, wide: Tucker) -> list[int]:
        """The modes that use all their columns, and so might do better with more."""
        return [m for m in compressed(chosen) if (chosen[m] or 0) >= wide.core.shape[m]]

    def _grown(self, ranks: Ranks, modes: Sequence[int]) -> list[int | None] | None:
        """Ranks up to twice as large in `modes`, if memory and the shape allow any."""
        widths = core_shape(self.widths(ranks), self.tensor.shape)
        for growth in (2, 1.5, 1.2, 1.05):
            larger = list(ranks)
            for mode in set(modes):
                rank = ranks[mode] or 0
                # Columns past the product of the other modes' could hold nothing.
                most = min(self.tensor.shape[mode], math.prod(widths) // widths[mode] * 2)
                larger[mode] = max(rank, min(math.ceil(rank * growth), most))
            if self.widths(larger) == self.widths(ranks):
                return None
            if self._fits(larger):
                return larger
        return None

    def _fits(self, ranks: Ranks) -> bool:
        widths = self.widths(ranks)
        core = math.prod(core_shape(widths, self.tensor.shape))
        factors = sum(w * n for w, n in zip(widths, self.tensor.shape) if w)
        return self.tensor.budget.allows(8 * (2 * core + factors))

    def _unreachable(self, state: State) -> Exception:
        if self._fits(self.sizes):
            return ValueError(
                f"max_error={self.max_error:g} is below the rounding error of this tensor. "
                f"The reachable error is {1.01 * state.error:.3g}."
            )
        return MemoryError(
            f"A model that meets max_error={self.max_error:g} does not fit in memory. The largest "
            f"that does has a core of {state.form.core.shape}, and the reachable error is "
            f"{1.01 * state.error:.3g}. Raise max_error to that, or allow more memory."
        )
