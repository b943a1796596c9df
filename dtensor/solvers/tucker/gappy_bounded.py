"""The default Tucker for an error bound, with gaps: ranks grow whenever progress slows."""

import math
from dataclasses import replace

import numpy as np

from dtensor.blocked import BlockedTensor, as_blocked, coverage
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import unfold
from dtensor.solvers import copies, costs, fills, glimpses
from dtensor.solvers.costs import Layout
from dtensor.solvers.decisions import decide, noting
from dtensor.solvers.descent import Walk, stacked
from dtensor.solvers.driver import Solver, State, iterate, rounding_error
from dtensor.solvers.outline import Outline
from dtensor.solvers.pipeline import Tuning
from dtensor.solvers.problem import TuckerProblem
from dtensor.solvers.target import Target, expanded, per_weight
from dtensor.solvers.tucker.default import DefaultTucker
from dtensor.solvers.tucker.truncation import (
    Ranks,
    capped,
    compressed,
    corner,
    parameters,
    shrink,
    widths_of,
)

_SLOW = 0.03  # a sweep that lowers the error by less than this shows that the ranks are too low


class GappyBounded(Solver):
    """Each sweep measures a model, and carries the next. Once the bound is met, ranks shrink."""

    id = "bounded-gaps-1"
    tol = 1e-3
    max_sweeps = 500

    def __init__(self, tensor: BlockedTensor, problem: TuckerProblem) -> None:
        super().__init__(tensor, problem.seed)
        self.problem = problem
        self.bound = (problem.max_error or 0) - 2 * rounding_error(tensor)

    def outline(self) -> Outline:
        return DefaultTucker(self.tensor, self.problem).outline()

    def sweep(self, state: State | None, number: int) -> State:
        if state is not None:
            model, step = state.carry["next"], state.carry["step"]
        elif (found := self._on_masked_copy()) is not None:
            return found
        else:
            decide("With gaps, the ranks grow from low ones until the bound is met.")
            model, step = self._first(), 1.0
        new, following = self._improved(model, step)
        same = state is not None and state.form.core.shape == model.core.shape
        slow = same and new.error > (1 - _SLOW) * state.error  # type: ignore[union-attr]
        if state is not None and state.error <= self.bound < new.error:
            return replace(state, change=0.0)
        if same and new.error > state.error and step > 0.1:  # type: ignore[union-attr]
            step, following, slow = step / 2, state.form, False  # type: ignore[union-attr]
        elif new.error <= self.bound and (smaller := self._smaller(new)) is not new:
            new, following, slow = smaller, smaller.form, False
        elif new.error > self.bound and slow:
            following = self._larger(new)
        change = 0.0 if slow and new.error <= self.bound else math.inf
        return replace(new, change=change, carry={"next": following, "step": step})

    def _on_masked_copy(self) -> State | None:
        """With a mask that is fixed along a mode, the whole search runs on a copy that keeps it."""
        tensor, glimpse = self.tensor, self.tensor.glimpse
        tensor.glimpse, allowed = None, self.bound**2 * tensor.energy
        layout = costs.masked(
            tensor, [r and min(r, n // 4 + 1) for r, n in zip(self.problem.ranks, tensor.shape)]
        )
        if glimpse is None or layout is None or not tensor.meter.allows(2):
            return None
        (mode,), mask = compressed(layout.ranks), np.asarray(layout.mask)
        if not costs.is_fixed(tensor):
            return None
        copy = glimpses.masked_copy(tensor, glimpse, layout, self.seed)
        width, widest = copy.target.tensor.shape[mode], costs.widest(tensor, mask, mode)
        if not _has_room(copy.target, mode, allowed) and widest > width and tensor.meter.allows(2):
            bases, hints = list(copy.target.bases), copy.target.tensor.source.array
            bases[mode] = glimpses.basis_from(tensor, hints, mask, mode, widest)
            copy = glimpses.exact_copy(tensor, bases, layout)
        target = copy.target
        if not (copy.tucker.exact and _has_room(target, mode, allowed)):
            return None
        values = np.where(mask > 0, per_weight(target.tensor.source.array, mask), np.nan)
        inner = as_blocked(values).weighted(mask)
        coverage.survey(inner)
        bound = math.sqrt((allowed - target.lost) / (inner.energy or 1)) * inner.scale
        ranks = capped(self.problem.ranks, inner.shape)
        solver = GappyBounded(inner, replace(self.problem, ranks=ranks, max_error=bound))
        with noting(None):
            state = iterate(solver, self.tol, self.max_sweeps)
        model = expanded(state.form.times(1 / inner.scale), target.bases)
        distance = target.lost + state.error**2 * inner.energy / inner.scale**2
        error, ahead = math.sqrt(distance / (tensor.energy or 1)), {"next": model, "step": 1.0}
        return State(model, error, change=0.0 if error <= self.bound else math.inf, carry=ahead)

    def _first(self) -> Tucker:
        if given := DefaultTucker(self.tensor, self.problem).given():
            return given
        ranks = [rank and min(rank, 3) for rank in self.problem.ranks]
        return fills.rough(self.tensor, self._layout(ranks), self.seed).tucker.form

    def _layout(self, ranks: Ranks) -> Layout:
        return Layout(ranks, capped([rank and rank + 2 for rank in ranks], self.tensor.shape))

    def _improved(self, model: Tucker, step: float) -> tuple[State, Tucker]:
        """A model with its true error, and a better one of the same ranks."""
        tensor, ranks = self.tensor, widths_of(model.factors)
        if tensor.is_sparse:  # so few observations need each row's own equations
            solver = DefaultTucker(tensor, replace(self.problem, ranks=ranks))
            walk = solver.step(Target.of(tensor), Tuning())(Walk.start(stacked([model])))
            return State(walk.model, math.sqrt(walk.distance[0] / tensor.energy)), walk.model
        bases = copies.around(model, None, ranks)
        copy, state = copies.corrected(tensor, model, bases, step * fills.step(tensor))
        return state, copies.truncated(copy, ranks, model, tol=_SLOW / 3)[0]

    def _larger(self, state: State) -> Tucker:
        tensor, ranks = self.tensor, widths_of(state.form.factors)
        added = capped([rank and rank // 2 + 1 for rank in ranks], tensor.shape)
        larger = capped([r and a and r + a for r, a in zip(ranks, added)], tensor.shape)
        working = math.prod(min(2 * r, n) if r else n for r, n in zip(larger, tensor.shape))
        grams = max(n * r**2 for n, r in zip(tensor.shape, larger) if r) * tensor.is_sparse
        if larger == ranks or (tensor.is_sparse and state.form.core.size > tensor.count):
            kind, cause = ValueError, "would have more parameters than there are observations"
        elif not tensor.budget.allows(8 * max(working, grams)):
            kind, cause = MemoryError, "does not fit in memory"  # type: ignore[assignment]
        else:
            copy = fills.rough(tensor, self._layout(added), self.seed, state.form)
            return copies.truncated(
                copy.target, capped(larger, copy.target.tensor.shape), tol=_SLOW
            )[0]
        raise kind(
            f"A model that meets max_error={self.problem.max_error:g} {cause}. "
            f"The reachable error is {1.01 * state.error:.3g}."
        )

    def _smaller(self, state: State) -> State:
        """A truncation that still meets the bound. How much of it falls in gaps takes a read."""
        tensor = self.tensor
        room = (self.bound**2 - state.error**2) * tensor.energy * tensor.size / max(tensor.count, 1)
        tried = parameters(state.form)
        for guess in (8, 4, 2, 1, 0.5):
            model = corner(*shrink(state.form, guess * room))
            if tried != parameters(model) < parameters(state.form):
                tried, error = parameters(model), tensor.error(model)
                if error <= self.bound:
                    return State(model, error)
        return state


def _has_room(copy: Target, mode: int, allowed: float) -> bool:
    """Whether two thirds of the compressed mode's directions would meet the bound."""
    values = copy.tensor.source.array
    gram = unfold(values, mode) @ unfold(per_weight(values, np.asarray(copy.mask)), mode).T
    return copy.lost + np.linalg.eigvalsh(gram)[: len(gram) // 3].sum() < allowed
