"""The default Tucker for an error bound: ranks grow until it is met, then shrink jointly."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, Factors, energy, only
from dtensor.solvers import costs
from dtensor.solvers.decisions import decide
from dtensor.solvers.driver import State, can_subtract, uncertainty
from dtensor.solvers.tucker import quick_hosvd
from dtensor.solvers.tucker.hosvd import Hosvd, within_bound
from dtensor.solvers.tucker.subspace import SubspaceIteration
from dtensor.solvers.tucker.truncation import (
    HEAVY_CORE,
    Ranks,
    compressed,
    core_shape,
    parameters,
    smallest_ranks,
    widths_of,
)

FIRST_RANK = 12
_STUCK = 0.999  # times the last error; at ranks that cannot grow, such a sweep ends the search
_DOUBLING = 4  # passes, with the work on their views
_HIGH_RANK = 64  # from here, and an eighth of the mode, Gram matrices cost less than doubling


class _Outgrown(Exception):
    """The ranks are so high that Gram matrices cost less than more doubling."""


class HosvdJump(Hosvd):
    """ST-HOSVD that keeps little of a flat tail. That is noise, and the same noise in each mode."""

    def rank(self, energies: Array, mode: int) -> int:
        safe = super().rank(energies, mode)
        least = min(max(self.rank_for(energies, 1.0), self.ranks[mode] or 0), safe)
        knee = int(np.count_nonzero(energies > 1.5 * energies[safe - 1]))
        return min(safe, 2 * max(least, knee))


def _shapes(state: State) -> tuple[Any, ...]:
    return state.form.core.shape, state.carry["ranks"]


class ErrorBounded(SubspaceIteration):
    id = "bounded-2"
    tol = 3e-3
    fixed_ranks = False
    _may_jump = False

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
        self._bound = max_error
        self.sizes = [rank and size for rank, size in zip(ranks, tensor.shape)]
        if not can_subtract(tensor, max_error**2 / 4):
            tensor.require_double()
        while not self._fits(self.ranks) and max(r or 0 for r in self.ranks) > 1:
            self.ranks = [rank and (rank + 1) // 2 for rank in self.ranks]

    @property
    def max_error(self) -> float:
        """Of the norm with the fills of stray gaps, which the user's bound leaves out."""
        return self._bound * self.tensor.observed_norm

    def sweep(self, state: State | None, number: int) -> State:
        new = self._sweep_or_jump(state, number)
        stuck = state and _shapes(new) == _shapes(state) and new.error > _STUCK * state.error
        if stuck and new.error > self.max_error:
            raise self._unreachable(new)
        if state is None or state.error > self.max_error:
            # At such ranks ST-HOSVD is all but the best, so only a tight `tol` sweeps on.
            done = new.error <= self.max_error and new.change == 0 and new.carry["jumped"]
            return replace(new, change=ErrorBounded.tol / 10 if done else math.inf)
        before, after = parameters(state.form), parameters(new.form)
        if new.error > self.max_error or after > before:
            return replace(state, carry=new.carry, change=0.0)
        # Near the bound, a model's size changes about ten times as fast as its error.
        return replace(new, change=(1 - after / before) / 10)

    def _sweep_or_jump(self, state: State | None, number: int) -> State:
        tensor, modes = self.tensor, compressed(self.ranks)
        jumped = bool(state and state.carry.get("jumped"))
        self._may_jump = (
            not (jumped or tensor.is_sparse or (state and state.error <= self.max_error))
            and all(Hosvd.by_gram(tensor, mode) for mode in modes)
            and tensor.meter.allows(len(modes) + 3)
        )
        try:
            new = super().sweep(state, number)
        except _Outgrown as outgrown:
            self._may_jump, jumped = False, True
            decide("The ranks are so high that ST-HOSVD costs less than doubling them again.")
            try:
                wide = HosvdJump(tensor, outgrown.args[0], self.seed, self.max_error).truncated()
            except MemoryError:  # doubling finds what does fit
                new = super().sweep(state, number)
            else:
                ahead = {"bases": wide.factors, "contracted": tuple(modes)}
                new = replace(self.conclude(wide, widths_of(wide.factors), ahead), change=0.0)
        return replace(new, carry={**new.carry, "jumped": jumped or "quick" in new.carry})

    def _pass(self, old: State | None, rng: np.random.Generator) -> State:
        tensor = self.tensor
        if old or self.init or not quick_hosvd.pays(tensor, self.ranks, self._bound):
            return super()._pass(old, rng)
        try:
            if not tensor.meter.allows(3):
                raise MemoryError
            wide = quick_hosvd.wide_model(tensor, self.ranks, self._bound, rng)
        except MemoryError:  # doubling finds what does fit
            return super()._pass(old, rng)
        decide("The array is in memory, so ST-HOSVD costs less than a search for the ranks.")
        ahead = {"bases": wide.factors, "contracted": tuple(compressed(self.ranks)), "quick": True}
        state = self.conclude(wide, widths_of(wide.factors), ahead)
        return replace(state, change=math.inf if tensor.strays else 0.0)

    def conclude(self, wide: Tucker, ranks: Ranks, carry: dict[str, Any]) -> State:
        state, rotated = within_bound(self.tensor, wide, self.max_error, "quick" in carry)
        if state.error > self.max_error:
            ranks = self._needed(ranks, carry.get("contracted", compressed(ranks))) or ranks
        else:
            chosen = [rank and size for rank, size in zip(ranks, state.form.core.shape)]
            ranks = self._grown(chosen, self._cramped(chosen, wide)) or chosen
            if "contracted" in carry:
                carry = {**carry, "bases": rotated.factors}
        return replace(state, carry={**carry, "ranks": list(ranks), "ambiguity": 1.0})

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
            return None if enough else self._needed(ranks, kept)
        if lost + missed > allowed:
            return self._needed(ranks, kept)
        chosen = smallest_ranks(wide.core, self.sizes, allowed - lost - missed)
        return self._grown(ranks, [m for m in self._cramped(chosen, wide) if m in kept])

    def _cramped(self, chosen: Ranks, wide: Tucker) -> list[int]:
        """The modes that use all their columns, and so might do better with more."""
        return [m for m in compressed(chosen) if (chosen[m] or 0) >= wide.core.shape[m]]

    def _needed(self, ranks: Ranks, modes: Sequence[int]) -> list[int | None] | None:
        """`_grown`, for ranks that cannot meet the bound."""
        larger, shape = self._grown(ranks, modes), self.tensor.shape
        if larger and self._may_jump:
            heavy = math.prod(core_shape(larger, shape)) > HEAVY_CORE
            growing = [(r, n) for r, new, n in zip(ranks, larger, shape) if r and new != r]
            if self._grams_are_cheap(larger) or any(
                8 * r >= n and (heavy or r >= _HIGH_RANK) for r, n in growing
            ):
                raise _Outgrown(ranks)
        return larger

    def _grams_are_cheap(self, ranks: Ranks) -> bool:
        """In memory, whether they cost no more than the passes that one more doubling takes."""
        tensor = self.tensor
        longest = max(tensor.shape[mode] for mode in compressed(ranks))
        doubling = _DOUBLING * costs.reading(tensor, max(r or 0 for r in ranks))
        return tensor.source.local and costs.reading(tensor, longest // 2) <= doubling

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
