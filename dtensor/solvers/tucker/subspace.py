"""The default Tucker: oversampled HOOI, arranged to get the most from each pass.

A long mode with small slices is updated and contracted in the same pass. Or passes alternate
between two views, each with one or a few modes contracted, and all other modes are updated on the
view. Or each pass gathers every mode's own small view, and all modes are updated at once.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.blocked.questions import PowerStep, Projection
from dtensor.kernels.dense import Modes
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, Factors, energy, only
from dtensor.kernels.subspaces import orthonormal, widen
from dtensor.solvers import costs, strays
from dtensor.solvers.decisions import decide
from dtensor.solvers.driver import Solver, State, assess, relative_fall, relative_gain
from dtensor.solvers.outline import Outline, blank, blanks, held, projection
from dtensor.solvers.target import Target
from dtensor.solvers.tucker.first_pass import sampled_bases, with_residual_directions
from dtensor.solvers.tucker.long_mode import row_basis, update_long
from dtensor.solvers.tucker.schedule import (
    Schedule,
    core_is_heavy,
    oversized_views,
    sweep_costs,
    view_bytes,
)
from dtensor.solvers.tucker.simultaneous import update_all
from dtensor.solvers.tucker.truncation import (
    Ranks,
    ambiguity,
    compressed,
    core_shape,
    corner,
    restarted,
    weakest,
)
from dtensor.solvers.tucker.updates import PROBES, refine

_CLEAR = 0.1  # an `ambiguity` below which one update settles a mode, and no other optimum is near
_SLOWEST = 0.8  # rate of convergence that is believed; a ratio of two gains is a rough guess
_TRADED = 0.2  # of the weakest direction, which is the most that another optimum tends to gain


class SubspaceIteration(Solver):
    """Its states carry `wide`, the oversampled model, and `bases` for the next pass."""

    id = "subspace-2"
    tol = 1e-3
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
        self.ranks, self.init, self.oversampling, self.restart = ranks, init, spare, restart
        self.costs = cache(partial(sweep_costs, tensor))

    def widths(self, ranks: Ranks, contested: bool = False) -> list[int | None]:
        """The ranks with their oversampling, of which there is less if memory is short."""
        shape, budget = self.tensor.shape, self.tensor.budget
        # Every column multiplies the core. But in a matrix, only they speed convergence.
        order = 2 if len(compressed(ranks)) == 1 else len(shape)
        usual = [
            self.oversampling or max(int(2 * max(r or 0, 20) / order**2 + 0.5), PROBES)
            for r in ranks
        ]
        choices = [usual, [PROBES] * len(shape), [0] * len(shape)]
        if contested:  # other optima must lie in the core, and a few columns come with the fetch
            free = [min((r or 0) + PROBES, costs.FETCH - (r or 0)) for r in ranks]
            choices.insert(0, list(map(max, free, usual)))
        for extras in choices:
            widths = [r and min(r + extra, n) for r, extra, n in zip(ranks, extras, shape)]
            if budget.holds(self._held(widths)):
                break
        return widths

    def schedule(self, widths: Ranks) -> Schedule:
        options = self.costs(tuple(widths))
        return min(options, key=options.__getitem__)

    def _held(self, widths: Ranks) -> int:
        return held(self.tensor.shape, widths, 8, 8)

    def outline(self) -> Outline:
        tensor, widths, modes = self.tensor, self.widths(self.ranks), compressed(self.ranks)
        factors, core = blanks(tensor.shape, widths), core_shape(widths, tensor.shape)
        along, sets = self.schedule(widths)
        if along is not None:
            rows = blank(*(core[m] if m == along else n for m, n in enumerate(tensor.shape)))
            return Outline([PowerStep(along, rows)], held(tensor.shape, widths, 5, 8), 1, 1, 3)
        if sets is not None:
            questions = [projection(only(factors, contracted)) for contracted in sets]
            sample = not tensor.source.resident and any(tensor.can_sample(s[0]) for s in sets)
            return Outline(questions, self._held(widths), 1 + sample / 16, 1, 3)
        against = [blank(*core) if m in oversized_views(tensor, widths) else None for m in modes]
        question = Projection(factors, [*((m,) for m in modes), ()], [*against, None])
        return Outline([question], self._held(widths), 1, 1, 6)

    def sweep(self, state: State | None, number: int) -> State:
        state = state and strays.refilled(self.tensor, state)
        with self.tensor.expecting_strays():
            new = self._pass(state, self.rng(number))
        if self.fixed_ranks:
            new = self._judged(state, new)
            ends = number == 2 or (new.change or 0) < self.tol
            new = self._restarted(new, number) if ends and self._is_contested(new) else new
        return strays.proposed(self.tensor, state, new, SubspaceIteration.tol)

    def _judged(self, old: State | None, new: State) -> State:
        """The stopping test: `new`, with the share of the error that is left to gain.

        Each pass gains a steady part of what the last did, and less if the ranks are unambiguous.
        """
        doubt = max(ambiguity(new.carry["wide"].core, self.ranks), new.carry.get("ambiguity", 0))
        if old is None:
            return replace(new, change=math.inf, carry={**new.carry, "ambiguity": doubt})
        fall, before = max(relative_fall(old.error, new.error), 0), old.carry.get("fall", math.inf)
        left = fall / (1 - min(fall / (before or 1), _SLOWEST))
        if before < SubspaceIteration.tol:  # near the end, one view may gain while the other cannot
            left = max(left, before)
        # The square is HOOI's own rate. Half a sweep on a large tensor's noise may not reach that.
        whole = "view" in new.carry or self.tensor.is_loaded
        left *= max(doubt, old.carry.get("ambiguity", 1)) ** (2 if whole else 1)
        if new.form is old.form:  # a rejected update shows nothing
            left = before
        return replace(new, change=left, carry={**new.carry, "ambiguity": doubt, "fall": fall})

    def _is_contested(self, state: State) -> bool:
        """Whether to look for an optimum that trades the weakest direction for another."""
        if not (self.restart and self.fixed_ranks) or state.carry.get("ambiguity", 0) < _CLEAR:
            return False
        if len(compressed(self.ranks)) == 1:  # a truncated SVD has no other optimum
            return False
        prize = _TRADED * weakest(state.carry["wide"].core, self.ranks)
        worthwhile = relative_gain(self.tensor, prize, state.error) > self.tol
        return worthwhile and not core_is_heavy(self.tensor, self.ranks)

    def _restarted(self, state: State, number: int) -> State:
        """The state of a better optimum, if other starts on the wide core find one."""
        tensor, wide, ranks = self.tensor, state.carry["wide"], self.ranks
        count = costs.starts(Target.of(tensor.holding(wide.core)), 8 * max(state.form.core.shape))
        decide(f"The ranks cut through components of like size, so {count} more starts ran.")
        better = restarted(wide, ranks, self._negligible(state.error), count, self.rng(number, 1))
        if better is wide:
            return state
        guess = state.carry.get("guess") and Tucker(corner(better, ranks).core, [None] * len(ranks))
        new = self.conclude(better, ranks, {**state.carry, "bases": better.factors, "guess": guess})
        gained = relative_fall(state.error, new.error)
        return replace(new, change=(state.change or 0) + gained)

    def _pass(self, old: State | None, rng: np.random.Generator) -> State:
        tensor = self.tensor
        ranks = old.carry.get("ranks", self.ranks) if old else self.ranks
        widths = self.widths(ranks)
        if old is None:
            known = [f if f is None else orthonormal(f) for f in self.init or [None] * tensor.ndim]
        else:
            known = old.carry["bases"]
        along, sets = chosen = self.schedule(widths)
        if old and self._is_contested(old):
            wider = self.widths(ranks, contested=True)
            if self.schedule(wider) == chosen and not core_is_heavy(tensor, wider):
                widths = wider
        decide(f"Each pass {chosen}. Of the ways that fit in memory, that costs the least.")
        if along is not None:
            return self._along(along, known, ranks, widths, old, rng)
        if sets is None:
            return self._all_modes(self.padded(known, widths, rng), ranks, old, rng)
        if old is None:
            return self._first_view(known, ranks, sets, rng)
        return self._next_view(self.padded(known, widths, rng), ranks, sets, old, rng)

    def padded(self, bases: Factors, widths: Ranks, rng: np.random.Generator) -> list[Any]:
        """`bases` cut or filled with random columns to `widths`."""
        return [
            w and widen(np.empty((n, 0)) if basis is None else basis[:, :w], w, rng)
            for basis, w, n in zip(bases, widths, self.tensor.shape)
        ]

    def conclude(self, wide: Tucker, ranks: Ranks, carry: dict[str, Any]) -> State:
        model = corner(wide, ranks)
        return assess(self.tensor, model, energy(model.core), carry={**carry, "wide": wide})

    def larger_ranks(
        self, view: BlockedTensor, wide: Tucker, ranks: Ranks, kept: Sequence[int], again: bool
    ) -> Ranks | None:
        """Ranks to try on the same view, if these are too low. Fixed ranks never are."""
        return None

    def _negligible(self, error: float) -> float:
        """A gain in squared norm that is not worth another sweep over a core."""
        share = relative_gain(self.tensor, 1.0, error)
        return 0.15 * (self.tol or 1e-15) / share if share else 0.0

    def _first_view(
        self, known: Factors, ranks: Ranks, sets: Sequence[Modes], rng: np.random.Generator
    ) -> State:
        tensor, widths, contracted = self.tensor, self.widths(ranks), sets[0]
        if sampled := {} if self.init else sampled_bases(tensor, sets, ranks, widths, rng):
            contracted, known = tuple(sampled), [*map(sampled.get, range(tensor.ndim))]
        other = sets[sets[0] == contracted]  # the next pass contracts these, so they come last
        order = sorted(set(compressed(ranks)) - set(contracted), key=lambda m: m in other)
        bases = self.padded(known, widths, rng)
        view = tensor.project(only(bases, contracted))
        wide, ranks = self._on_view(view, bases, ranks, order, None, rng)
        bases, blind = list(wide.factors), known[contracted[0]] is None
        if not blind:
            bases = with_residual_directions(bases, ranks, view, contracted, rng)
        ahead = {"bases": bases, "contracted": contracted, "ambiguity": float(blind)}
        return self.conclude(wide, ranks, ahead)

    def _next_view(
        self,
        bases: list[Any],
        ranks: Ranks,
        sets: Sequence[Modes],
        old: State,
        rng: np.random.Generator,
    ) -> State:
        contracted = self._next_modes(sets, old)
        order = self._order(contracted, old)
        view = self.tensor.project(only(bases, contracted))
        wide, ranks = self._on_view(view, bases, ranks, order, old, rng)
        return self.conclude(wide, ranks, {"bases": wide.factors, "contracted": contracted})

    def _next_modes(self, sets: Sequence[Modes], old: State) -> Modes:
        stale = old.carry.get("contracted", ())
        rest = tuple(mode for mode in compressed(self.ranks) if mode not in stale)
        fits = view_bytes(self.tensor, self.widths(self.ranks), rest) <= self.tensor.budget.room
        if rest and fits and old.carry.get("ambiguity", 1) < _CLEAR and "fall" not in old.carry:
            decide("The ranks are clear, so the second pass keeps only what the first contracted.")
            return rest
        return min(sets, key=lambda modes: len(set(modes) & set(stale)))

    def _order(self, contracted: Modes, old: State | None) -> list[int]:
        """Of the modes to update: first those that the last pass could not."""
        stale = old.carry.get("contracted", ()) if old else ()
        return sorted(set(compressed(self.ranks)) - set(contracted), key=lambda m: m not in stale)

    def _along(
        self,
        mode: int,
        known: Factors,
        ranks: Ranks,
        widths: Ranks,
        old: State | None,
        rng: np.random.Generator,
    ) -> State:
        tensor, width = self.tensor, widths[mode] or 0
        order = [m for m in compressed(ranks) if m != mode]
        last = old.carry.get("view") if old else None
        if last is None and known[mode] is not None:  # from `init`, or from another schedule
            bases = self.padded(known, widths, rng)
            view = tensor.project(only(bases, [mode])).astype(np.float64)
        else:
            bases = self.padded(
                known, [w if m in order else None for m, w in enumerate(widths)], rng
            )
            rows = row_basis(tensor, last, bases, ranks, mode, width, rng)
            rank = (last is not None and self.fixed_ranks and ranks[mode]) or 0
            bases[mode], view = update_long(tensor, mode, rows, rank, width, rng)
        wide, ranks = self._on_view(view, bases, ranks, order, old, rng)
        return self.conclude(
            wide, ranks, {"bases": wide.factors, "contracted": (mode,), "view": view}
        )

    def _on_view(
        self,
        values: Array,
        bases: list[Any],
        ranks: Ranks,
        order: list[int],
        old: State | None,
        rng: np.random.Generator,
    ) -> tuple[Tucker, Ranks]:
        """Update the modes in `order`. Gives the wide model and its ranks."""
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
        return wide, ranks

    def _all_modes(
        self, bases: list[Any], ranks: Ranks, old: State | None, rng: np.random.Generator
    ) -> State:
        carry = old.carry if old else {}
        tol = self._negligible(old.error) if old else math.inf
        cold = old is None and self.init is None
        wide, bases, guess, gain = update_all(
            self.tensor, bases, ranks, carry.get("guess"), tol, cold, rng
        )
        new = self.conclude(
            wide, ranks, {"bases": bases, "guess": guess, "ambiguity": float(cold), "outside": gain}
        )
        # Updating all modes at once need not descend.
        if old and new.error > old.error and new.form.core.shape == old.form.core.shape:
            return replace(old, change=None, carry={**new.carry, "wide": carry.get("wide")})
        return new
