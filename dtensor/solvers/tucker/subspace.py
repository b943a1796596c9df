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
from dtensor.kernels.products import (
    Array,
    Factors,
    contract,
    energy,
    only,
    project,
    unfold,
    without,
)
from dtensor.kernels.subspaces import leading, orthonormal, outside, widen
from dtensor.solvers.driver import Solver, State, assess, can_subtract, relative_gain
from dtensor.solvers.tucker.schedule import alternation, view_bytes
from dtensor.solvers.tucker.truncation import (
    Ranks,
    best_rotations,
    compressed,
    corner,
    narrow,
    rotate,
)
from dtensor.solvers.tucker.updates import (
    PROBES,
    from_sample,
    has_gap,
    probed_part,
    refine,
    scout,
    update,
)

_FIBRES_PER_COLUMN = 256  # noise then leaves a sampled basis about 0.2% above the best error


class SubspaceIteration(Solver):
    """Its states carry `wide`, the model with its spare columns, and `bases` for the next pass."""

    tol = 3e-3
    max_sweeps = 200
    projects = True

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
        usual = [self.spare or max(least, int(share * (r or 0))) for r in ranks]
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
            bases = self.padded(known, widths, rng)
            new = self._all_modes(bases, ranks, carry.get("row_spaces"), error, rng)
            return new if state is None else _guarded(new, state, number)
        if state is None:
            return self._first_view(known, ranks, sets, rng)
        stale = carry.get("contracted", ())
        contracted = min(sets, key=lambda modes: len(set(modes) & set(stale)))
        if carry.get("gap") and not set(contracted) & set(stale):
            # Only the stale modes can still gain, and a view of those alone is far smaller.
            contracted = tuple(mode for mode in compressed(ranks) if mode not in stale)
        order = sorted(set(compressed(ranks)) - set(contracted), key=lambda m: m not in stale)
        return self._one_view(self.padded(known, widths, rng), ranks, contracted, order, error, rng)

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
        return 0.1 * (self.tol or 1e-15) * error**2 * self.tensor.energy

    def _first_view(
        self, known: Factors, ranks: Ranks, sets: Sequence[Modes], rng: np.random.Generator
    ) -> State:
        tensor, widths, known = self.tensor, self.widths(ranks), list(known)
        contracted = sets[0]
        counts = {modes: self._fibre_count(modes, ranks) for modes in sets}
        if self.init is None and any(counts.values()):
            # The shorter mode's sample is cheaper, and less likely to be cut short.
            contracted = min(filter(counts.get, sets), key=lambda modes: tensor.shape[modes[0]])
            for mode in contracted:
                width = widths[mode] or 0
                basis, missed = from_sample(tensor.fibres(mode, counts[contracted], rng), width)
                known[mode] = basis[:, : max(width - PROBES, 1)] if width < len(basis) else basis
                if width < len(basis) and not can_subtract(tensor, missed):
                    tensor.require_double()
        elif self.init is None:
            # Random columns miss more than sampled ones, so take more of them.
            wider = [w and min(3 * w, n) for w, n in zip(widths, tensor.shape)]
            if view_bytes(tensor, wider, contracted) <= tensor.budget.room and len(contracted) == 1:
                widths[contracted[0]] = wider[contracted[0]]
        other = sets[sets[0] == contracted]  # the next pass contracts these, so they come last
        order = sorted(set(compressed(ranks)) - set(contracted), key=lambda m: m in other)
        bases = self.padded(known, widths, rng)
        probed = known[contracted[0]] is not None
        return self._one_view(bases, ranks, contracted, order, 0.0, rng, self.init is None, probed)

    def _fibre_count(self, modes: Modes, ranks: Ranks) -> int:
        """How many fibres to start each of `modes` from. With none, they start at random."""
        tensor, limit = self.tensor, self.tensor.meter.limit
        # Under a tight limit, a whole pass does more good than a sample.
        if (limit <= 3 and limit % 1 < 0.25) or not all(map(tensor.can_sample, modes)):
            return 0
        # Probes find what a sample missed only in a view that keeps two modes.
        if len(modes) > 1 and not (tensor.source.resident and len(modes) + 2 <= tensor.ndim):
            return 0
        rank, length = max(ranks[m] or 0 for m in modes), max(tensor.shape[m] for m in modes)
        most = max(min(tensor.budget.room // 4, tensor.size // len(modes)) // 8, 2**16) // length
        count = min(_FIBRES_PER_COLUMN * rank * len(modes), most)
        return count if count >= 2 * rank else 0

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
        wide = refine(view, bases, ranks, order, tol, rng, cold)
        again = False
        while larger := self.larger_ranks(view, wide, ranks, order, again):
            ranks, again = larger, True
            start = self.padded(wide.factors, self.widths(ranks), rng)
            start = [b if m in contracted else start[m] for m, b in enumerate(bases)]
            wide = refine(view, start, ranks, order, tol, rng)
        bases = list(wide.factors)
        if probed:
            seen = probed_part(values, contracted, tensor.shape)
            for mode in order:
                basis = bases[mode]
                if (ranks[mode] or 0) + PROBES <= basis.shape[1] < len(basis):
                    found = scout(seen, mode, basis[:, :-PROBES], rng)
                    bases[mode] = orthonormal(np.hstack([basis[:, :-PROBES], found]))
        gap = probed and has_gap(wide.core, ranks, tol)
        return self.conclude(wide, ranks, {"bases": bases, "contracted": contracted, "gap": gap})

    def _all_modes(
        self,
        bases: list[Any],
        ranks: Ranks,
        row_spaces: Tucker | None,
        error: float,
        rng: np.random.Generator,
    ) -> State:
        tensor, modes, widths = self.tensor, compressed(ranks), self.widths(ranks)
        shape = [w or n for w, n in zip(widths, tensor.shape)]
        # A view that is itself too large is reduced to one step of power iteration.
        against = {
            mode: _row_space(row_spaces, shape, mode, ranks, rng)
            for mode in modes
            if view_bytes(tensor, widths, tuple(set(modes) - {mode})) > tensor.budget.room / 4
        }
        keeps = [(mode,) for mode in modes]
        *views, core = tensor.views(bases, [*keeps, ()], [*map(against.get, modes), None])
        core = core.astype(np.float64)
        tol = self._negligible(error) if error else np.inf
        rotations = best_rotations(core, ranks, tol)
        wide = rotate(Tucker(core, bases), rotations)
        updated, gain = list(bases), 0.0
        for mode in modes:
            view, rank = views.pop(0).astype(np.float64, copy=False), ranks[mode] or 0
            if mode in against:
                focus, updated[mode] = view[:, :rank], orthonormal(view)
            else:
                focus = unfold(project(view, without(narrow(rotations, ranks), mode)), mode)
                view = unfold(view, mode)
                cold = not error and self.init is None  # random bases have no best columns
                basis = orthonormal(view @ (view.T @ bases[mode])) if cold else bases[mode]
                updated[mode] = update(view, view if cold else focus, basis, rank, tol, rng)
            old, new = np.asarray(wide.factors[mode])[:, :rank], updated[mode][:, :rank]
            if not error or can_subtract(tensor, error**2):
                gain += energy(new.T @ focus) - energy(old.T @ focus)
            else:
                gain += energy(outside(focus, old)) - energy(outside(focus, new))
        # The core that the updated bases would have, if they span the data.
        inverses = [
            None if old is None else np.linalg.pinv(old.T @ new[:, :rank], 0.02).T
            for old, new, rank in zip(bases, updated, ranks)
        ]
        carry: dict[str, Any] = {"bases": updated}
        if against:
            carry["row_spaces"] = Tucker(core, inverses)
        state = self.conclude(wide, ranks, carry)
        # This pass shows what the next would gain, so none is spent on confirming that.
        change = relative_gain(tensor, gain, state.error)
        return replace(state, change=change if error or self.init is not None else math.inf)


def _guarded(new: State, old: State, number: int) -> State:
    """Updating all modes at once need not descend. Keep the better model, and notice a stall."""
    carry = {**new.carry, "earlier": old.error}
    change = new.change
    if number > 3 and change is not None and old.carry.get("earlier"):
        change = min(change, 1 - new.error / old.carry["earlier"])
    if new.error > old.error and new.form.core.shape == old.form.core.shape:
        return replace(old, change=change, carry={**carry, "wide": old.carry.get("wide")})
    return replace(new, change=change, carry=carry)


def _row_space(
    guess: Tucker | None, shape: Sequence[int], mode: int, ranks: Ranks, rng: np.random.Generator
) -> Array:
    """A tensor of `shape` with orthonormal slices along `mode`, the first spanning the core's."""
    others = [n for m, n in enumerate(shape) if m != mode]
    columns = np.empty((math.prod(others), 0))
    if guess is not None:
        core = project(guess.core, without(guess.factors, mode))
        for m, size in enumerate(shape):
            if m != mode and ranks[m] is not None:
                core = contract(core, np.eye(core.shape[m], size), m)
        columns = leading(unfold(core, mode).T, min(ranks[mode] or 0, len(columns)))
    slices = np.zeros((shape[mode], len(columns)))
    slices[: len(columns)] = widen(columns, min(slices.shape), rng).T
    return np.moveaxis(slices.reshape(shape[mode], *others), 0, mode)
