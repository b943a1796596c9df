"""The default Tucker: HOOI with spare columns, arranged to get the most from each pass.

A long mode with small slices is updated and contracted in the same pass. Otherwise, where a view
with one or a few modes contracted fits in memory, passes alternate between two such views, and all
other modes are updated on the view. Where none fits, each pass gathers every mode's own small view,
and all modes are updated at once.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.dense import Modes
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, Factors, energy, only
from dtensor.kernels.subspaces import orthonormal, widen
from dtensor.solvers import costs
from dtensor.solvers.decisions import decide
from dtensor.solvers.driver import Solver, State, assess, can_subtract, relative_gain
from dtensor.solvers.target import Target
from dtensor.solvers.tucker.first_pass import sampled_bases, with_scouts
from dtensor.solvers.tucker.long_mode import row_basis, update_long
from dtensor.solvers.tucker.schedule import core_is_heavy, random_widths, schedule
from dtensor.solvers.tucker.simultaneous import update_all
from dtensor.solvers.tucker.truncation import (
    Ranks,
    compressed,
    core_shape,
    corner,
    dropped_energy,
    restarted,
)
from dtensor.solvers.tucker.updates import PROBES, has_gap, refine

_TIGHT = 1e-4  # a `tol` below this is judged over two passes


class SubspaceIteration(Solver):
    """Its states carry `wide`, the model with its spare columns, and `bases` for the next pass."""

    id = "subspace-1"
    tol = 3e-3
    max_sweeps = 200
    projects = True
    fixed_ranks = True

    def __init__(
        self,
        tensor: BlockedTensor,
        ranks: Ranks,
        seed: int,
        init: Factors | None = None,
        spare: int | None = None,
        restart: bool = True,
    ) -> None:
        super().__init__(tensor, seed)
        self.ranks, self.init, self.spare, self.restart = ranks, init, spare, restart
        if tensor.is_sparse:  # the error is often near 1, where small changes are much of the fit
            self.tol /= 10

    def widths(self, ranks: Ranks) -> list[int | None]:
        """The ranks with their spare columns, of which there are fewer if the core is large."""
        shape = self.tensor.shape
        # Every spare column multiplies the core. But in a matrix, only they speed convergence.
        least, share = {2: (10, 1 / 2), 3: (4, 1 / 5), 4: (3, 1 / 5)}.get(len(shape), (PROBES, 0))
        usual = [
            self.spare or max(min(least, n // 8), PROBES, int(share * (r or 0)))
            for r, n in zip(ranks, shape)
        ]
        if self.spare is None and self.fixed_ranks and core_is_heavy(self.tensor, ranks):
            usual = [PROBES] * len(shape)
        for spares in (usual, [PROBES] * len(shape), [0] * len(shape)):
            widths = [r and min(r + spare, n) for r, spare, n in zip(ranks, spares, shape)]
            if self.tensor.budget.allows(4 * 8 * math.prod(core_shape(widths, shape))):
                break
        return widths

    def sweep(self, state: State | None, number: int) -> State:
        new = self._pass(state, number)
        return self._restarted(new) if self.restart and self.fixed_ranks and number == 1 else new

    def _restarted(self, state: State) -> State:
        """The state of a better optimum, if other starts on the wide core find one."""
        wide, ranks, tol = state.carry["wide"], self.ranks, self._negligible(state.error)
        core = state.form.core
        weakest = min(energy(core.take(-1, mode)) for mode in compressed(ranks))
        # Another optimum trades the weakest kept direction for one in the spare columns.
        if (
            2 * dropped_energy(wide.core, ranks) < weakest
            or weakest < 0.02 * state.error**2 * self.tensor.energy
        ):
            return state
        count = costs.starts(Target.copy(self.tensor, wide), 8 * max(core.shape))
        decide(
            f"The ranks cut through components of like size: {count} more starts ran on the core."
        )
        better = restarted(wide, ranks, tol, count, self.rng())
        if better is wide:
            return state
        carry = {"bases": better.factors, "contracted": state.carry.get("contracted", ())}
        return replace(self.conclude(better, ranks, carry), change=math.inf)

    def _pass(self, state: State | None, number: int) -> State:
        tensor, rng = self.tensor, self.rng(number)
        ranks = state.carry.get("ranks", self.ranks) if state else self.ranks
        widths = self.widths(ranks)
        if state is None:
            known = [f if f is None else orthonormal(f) for f in self.init or [None] * tensor.ndim]
        else:
            known = state.carry["bases"]
        along, sets = schedule(tensor, widths)
        if along is not None:
            return self._along(along, known, ranks, state, rng)
        if sets is None:
            return self._all_modes(self.padded(known, widths, rng), ranks, state, number, rng)
        if state is None:
            return self._first_view(known, ranks, sets, rng)
        return self._next_view(self.padded(known, widths, rng), ranks, sets, state, rng)

    def padded(self, bases: Factors, widths: Ranks, rng: np.random.Generator) -> list[Any]:
        """`bases` cut or filled with random columns to `widths`."""
        return [
            w and widen(np.empty((n, 0)) if basis is None else basis[:, :w], w, rng)
            for basis, w, n in zip(bases, widths, self.tensor.shape)
        ]

    def conclude(self, wide: Tucker, ranks: Ranks, carry: dict[str, Any]) -> State:
        model = corner(wide, ranks)
        return assess(self.tensor, model, energy(model.core), carry={"wide": wide, **carry})

    def larger_ranks(
        self, view: BlockedTensor, wide: Tucker, ranks: Ranks, kept: Sequence[int], again: bool
    ) -> Ranks | None:
        """Ranks to try on the same view, if these are too low. Fixed ranks never are."""
        return None

    def _negligible(self, error: float) -> float:
        """A gain in squared norm that is not worth another sweep over a core."""
        return (
            0.1 * (self.tol or 1e-15) * min(error**2, 10 * abs(1 - error**2)) * self.tensor.energy
        )

    def _first_view(
        self, known: Factors, ranks: Ranks, sets: Sequence[Modes], rng: np.random.Generator
    ) -> State:
        tensor, widths, known = self.tensor, self.widths(ranks), list(known)
        contracted = sets[0]
        sampled, excess = (
            ({}, 0.0) if self.init else sampled_bases(tensor, sets, ranks, widths, rng)
        )
        if sampled:
            contracted, known = tuple(sampled), [*map(sampled.get, range(tensor.ndim))]
        elif self.init is None:
            widths = list(random_widths(tensor, widths, contracted))
        other = sets[sets[0] == contracted]  # the next pass contracts these, so they come last
        order = sorted(set(compressed(ranks)) - set(contracted), key=lambda m: m in other)
        bases = self.padded(known, widths, rng)
        view = tensor.project(only(bases, contracted))
        wide, ranks, gap = self._on_view(view, bases, ranks, order, None, rng)
        bases, probed = list(wide.factors), known[contracted[0]] is not None
        if probed:
            bases = with_scouts(bases, ranks, view, contracted, rng)
        ahead = {"bases": bases, "contracted": contracted, "gap": probed and gap, "excess": excess}
        return self.conclude(wide, ranks, ahead)

    def _next_view(
        self,
        bases: list[Any],
        ranks: Ranks,
        sets: Sequence[Modes],
        old: State,
        rng: np.random.Generator,
    ) -> State:
        stale, gap = old.carry.get("contracted", ()), old.carry.get("gap")
        contracted = min(sets, key=lambda modes: len(set(modes) & set(stale)))
        if gap and not set(contracted) & set(stale):
            # Only the stale modes can still gain, and a view of those alone is far smaller.
            contracted = tuple(mode for mode in compressed(ranks) if mode not in stale)
        order = sorted(set(compressed(ranks)) - set(contracted), key=lambda m: m not in stale)
        view = self.tensor.project(only(bases, contracted))
        wide, ranks, _ = self._on_view(view, bases, ranks, order, old, rng)
        ahead = {"bases": wide.factors, "contracted": contracted, "earlier": old.error}
        new = self.conclude(wide, ranks, ahead)
        if self.tol < _TIGHT and self.fixed_ranks and (earlier := old.carry.get("earlier")):
            # Near the end, one of the two views may gain nothing while the other still does.
            return replace(new, change=1 - new.error / earlier)
        if not (gap and old.error):
            return new
        # What the sample's noise had cost is now regained, and will not be gained again.
        # A larger allowance could hide the first sign of a component that the sample missed.
        allowance = min(old.carry["excess"], self.tol)
        return replace(new, change=max(1 - new.error / old.error - allowance, 0.0))

    def _along(
        self, mode: int, known: Factors, ranks: Ranks, old: State | None, rng: np.random.Generator
    ) -> State:
        tensor, widths = self.tensor, self.widths(ranks)
        width, order = widths[mode] or 0, [m for m in compressed(ranks) if m != mode]
        last = old.carry.get("view") if old else None
        given = last is None and known[mode] is not None  # by `init`, or by another schedule
        if given:
            bases = self.padded(known, widths, rng)
            view, halfway = tensor.project(only(bases, [mode])).astype(np.float64), 0.0
        else:
            bases = self.padded(
                known, [w if m in order else None for m, w in enumerate(widths)], rng
            )
            rows = row_basis(tensor, last, bases, ranks, mode, width, rng)
            bases[mode], view, halfway = update_long(tensor, mode, rows, ranks, width, rng)
        wide, ranks, _ = self._on_view(view, bases, ranks, order, old, rng)
        ahead = {"bases": wide.factors, "contracted": (mode,), "view": view}
        new = self.conclude(wide, ranks, ahead)
        if given:
            return replace(new, change=math.inf)
        if not (old and old.error and self.fixed_ranks and can_subtract(tensor, new.error**2)):
            return new
        # If the sweep's second half gained next to nothing, no pass is spent on confirming that.
        second_half = relative_gain(tensor, energy(new.form.core) - halfway, new.error)
        return replace(new, change=min(1 - new.error / old.error, 10 * second_half))

    def _on_view(
        self,
        values: Array,
        bases: list[Any],
        ranks: Ranks,
        order: list[int],
        old: State | None,
        rng: np.random.Generator,
    ) -> tuple[Tucker, Ranks, bool]:
        """Update the modes in `order`. Gives the wide model, its ranks and whether it `has_gap`."""
        tensor, view = self.tensor, self.tensor.holding(values)
        error = (old and old.error) or math.sqrt(max(1 - view.energy / (tensor.energy or 1), 0))
        tol, cold = self._negligible(error), old is None and self.init is None
        wide = refine(view, bases, ranks, order, tol, rng, cold, core_is_heavy(tensor, ranks))
        again = False
        while larger := self.larger_ranks(view, wide, ranks, order, again):
            ranks, again = larger, True
            start = self.padded(wide.factors, self.widths(ranks), rng)
            start = [start[m] if m in order else basis for m, basis in enumerate(bases)]
            wide = refine(view, start, ranks, order, tol, rng, False, core_is_heavy(tensor, ranks))
        return wide, ranks, has_gap(wide.core, ranks, tol)

    def _all_modes(
        self,
        bases: list[Any],
        ranks: Ranks,
        old: State | None,
        number: int,
        rng: np.random.Generator,
    ) -> State:
        carry = old.carry if old else {}
        tol = self._negligible(old.error) if old else math.inf
        cold = old is None and self.init is None
        step = update_all(self.tensor, bases, ranks, carry.get("guess"), tol, cold, rng)
        ahead = {"bases": step.bases, "guess": step.guess, "earlier": old and old.error}
        new = self.conclude(step.wide, ranks, ahead)
        # This pass shows what the next would gain, so none is spent on confirming that.
        change = relative_gain(self.tensor, step.gain, new.error)
        # But updating all modes at once need not descend, or keep that promise.
        if number > 3 and carry.get("earlier"):
            change = min(change, 1 - new.error / carry["earlier"])
        if old and new.error > old.error and new.form.core.shape == old.form.core.shape:
            return replace(old, change=change, carry={**new.carry, "wide": carry.get("wide")})
        return replace(new, change=change)
