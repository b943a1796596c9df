"""The default Tucker: HOOI with spare columns, arranged to get the most from each pass.

Where a view with one or a few modes contracted fits in memory, passes alternate between two
such views, and all other modes are updated on the view. Where none fits, each pass gathers
every mode's own small view, and all modes are updated at once.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.dense import Modes
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Factors, energy, only
from dtensor.kernels.subspaces import orthonormal, widen
from dtensor.solvers.driver import Solver, State, assess, relative_gain
from dtensor.solvers.tucker.first_pass import sampled_bases, with_scouts
from dtensor.solvers.tucker.schedule import alternation, core_is_heavy, random_widths
from dtensor.solvers.tucker.simultaneous import update_all
from dtensor.solvers.tucker.truncation import Ranks, compressed, corner
from dtensor.solvers.tucker.updates import PROBES, has_gap, refine


class SubspaceIteration(Solver):
    """Its states carry `wide`, the model with its spare columns, and `bases` for the next pass."""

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
    ) -> None:
        super().__init__(tensor, seed)
        self.ranks, self.init, self.spare = ranks, init, spare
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
            if self.tensor.budget.allows(4 * 8 * math.prod(w or n for w, n in zip(widths, shape))):
                break
        return widths

    def sweep(self, state: State | None, number: int) -> State:
        tensor, rng = self.tensor, self.rng(number)
        carry = state.carry if state else {}
        ranks = carry.get("ranks", self.ranks)
        widths = self.widths(ranks)
        known = carry.get("bases") or self.init or [None] * tensor.ndim
        if state is None:
            known = [None if f is None else orthonormal(f) for f in known]
        error = state.error if state else 0.0
        sets = alternation(tensor, widths)
        if sets is None:
            return self._all_modes(self.padded(known, widths, rng), ranks, state, number, rng)
        if state is None:
            return self._first_view(known, ranks, sets, rng)
        stale = carry.get("contracted", ())
        contracted = min(sets, key=lambda modes: len(set(modes) & set(stale)))
        if carry.get("gap") and not set(contracted) & set(stale):
            # Only the stale modes can still gain, and a view of those alone is far smaller.
            contracted = tuple(mode for mode in compressed(ranks) if mode not in stale)
        order = sorted(set(compressed(ranks)) - set(contracted), key=lambda m: m not in stale)
        new = self._one_view(self.padded(known, widths, rng), ranks, contracted, order, error, rng)
        if carry.get("gap") and error:
            # What the sample's noise had cost is now regained, and will not be gained again.
            # A larger allowance could hide the first sign of a component that the sample missed.
            allowance = min(carry["excess"], self.tol)
            return replace(new, change=max(1 - new.error / error - allowance, 0.0))
        return new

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
        probed = known[contracted[0]] is not None
        state = self._one_view(bases, ranks, contracted, order, 0.0, rng, self.init is None, probed)
        return replace(state, carry={**state.carry, "excess": excess})

    def _one_view(
        self,
        bases: list[Any],
        ranks: Ranks,
        contracted: Modes,
        order: list[int],
        error: float,
        rng: np.random.Generator,
        cold: bool = False,
        probed: bool = False,
    ) -> State:
        tensor = self.tensor
        values = tensor.project(only(bases, contracted))
        view = tensor.holding(values)
        error = error or math.sqrt(max(1 - energy(values) / (tensor.energy or 1), 0))
        tol = self._negligible(error)
        brief = core_is_heavy(tensor, ranks)
        wide = refine(view, bases, ranks, order, tol, rng, cold, brief)
        again = False
        while larger := self.larger_ranks(view, wide, ranks, order, again):
            ranks, again = larger, True
            start = self.padded(wide.factors, self.widths(ranks), rng)
            start = [b if m in contracted else start[m] for m, b in enumerate(bases)]
            wide = refine(view, start, ranks, order, tol, rng, False, core_is_heavy(tensor, ranks))
        bases = list(wide.factors)
        if probed:
            bases = with_scouts(bases, ranks, values, contracted, rng)
        gap = probed and has_gap(wide.core, ranks, tol)
        return self.conclude(wide, ranks, {"bases": bases, "contracted": contracted, "gap": gap})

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
