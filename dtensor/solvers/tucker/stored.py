"""The default Tucker of data that each pass must read again, where passes are all that counts.

The first pass starts from a large sample, and probes judge each pass by itself. So clean data of
low rank is read once. Real data gets far wider bases, and is read twice.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from dtensor.kernels.dense import Modes
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, expand, only, without
from dtensor.solvers.decisions import decide
from dtensor.solvers.driver import State, relative_gain
from dtensor.solvers.outline import Outline, blanks, projection
from dtensor.solvers.tucker import one_read, probes
from dtensor.solvers.tucker.first_pass import with_residual_directions
from dtensor.solvers.tucker.schedule import Schedule, core_is_heavy, view_bytes
from dtensor.solvers.tucker.subspace import SubspaceIteration
from dtensor.solvers.tucker.truncation import Ranks, compressed, corner
from dtensor.solvers.tucker.updates import PROBES

_BROAD = (2, 1.5, 1.25, 1)  # multiples of the ranks
_KNOCK_ON = 2  # times what updating one mode gains, once the others have followed
_TURNED = 5e-3  # the squared angle that a direction may have left to turn, at the usual `tol`
_STEEPEST = 10  # times as much as the next, that a pass which updates all modes is believed to gain


class StoredIteration(SubspaceIteration):
    """Without a `first_read`, it is a plain `SubspaceIteration`.

    With one, its states carry `left`, the share of the error that the last pass shows to be left,
    and whether the bases are `broad`.
    """

    may_end = True
    """Whether the fit needs no pass beyond this solver's."""

    @cached_property
    def first_read(self) -> one_read.Plan | None:
        if self.init is not None:
            return None
        return one_read.plan(self.tensor, self.ranks, self.widths(self.ranks))

    def outline(self) -> Outline:
        later, widths = super().outline(), self.widths(self.ranks)
        if not (plan := self.first_read):
            return later
        asked = [projection(only(blanks(self.tensor.shape, widths), plan.modes)), *later.questions]
        return Outline(asked, max(later.held, self._held(widths)), 1 + plan.reads, 1, 2)

    def _judged(self, old: State | None, new: State) -> State:
        new, shown = super()._judged(old, new), new.carry.get("left", math.inf)
        if old is None:
            return replace(new, change=shown)
        if "left" not in old.carry:
            return new
        if "contracted" not in new.carry and "contracted" not in old.carry:
            shown = max(shown, new.carry["fall"] / _STEEPEST)
        elif "left" not in new.carry or "contracted" not in new.carry:
            # It began from the last model and had no probes, so a small fall shows nothing yet.
            carry = {key: value for key, value in new.carry.items() if key != "fall"}
            return replace(new, change=math.inf, carry=carry)
        # Noise can look like an event too, so that prolongs a fit only once.
        event = new.carry.get("event", 0) * ("fall" not in old.carry)
        return replace(new, change=max(min(new.change or 0, shown), event))

    def _pass(self, old: State | None, rng: np.random.Generator) -> State:
        if old is None and self.first_read:
            return self._from_sample(self.first_read, rng)
        if old is None or "left" not in old.carry:
            return super()._pass(old, rng)
        ranks, carry, wide = self.ranks, old.carry, old.carry["wide"]
        widths, stale = self._broad(_BROAD if carry["broad"] else [1]), carry.get("contracted", ())
        bases, (along, sets) = self.padded(carry["bases"], widths, rng), self.schedule(widths)
        rest = tuple(mode for mode in compressed(ranks) if mode not in stale)
        if sets:
            new = self._probing(bases, self._next_modes(sets, old), old, rng)
        elif stale and rest and self._fits(widths, rest):
            new = self._probing(bases, rest, old, rng)
        elif along is not None:
            view = expand(wide.core, without(wide.factors, along))
            return super()._pass(replace(old, carry={**carry, "view": view}), rng)
        else:
            guess = Tucker(corner(wide, ranks).core, [None] * len(ranks))
            start = replace(old, carry={**carry, "guess": guess}) if stale else old
            new = self._all_modes(bases, ranks, start, rng)
            left = _KNOCK_ON * relative_gain(self.tensor, new.carry["outside"], new.error)
            new = replace(new, carry={**new.carry, "left": left})
        return replace(new, carry={**new.carry, "broad": carry["broad"]})

    def _fits(self, widths: Ranks, contracted: Modes) -> bool:
        return view_bytes(self.tensor, widths, contracted) <= self.tensor.budget.room

    def _broad(self, multiples: Sequence[float]) -> list[int | None]:
        """The first multiple of the ranks that fits, with room for probes."""
        tensor, usual = self.tensor, self.widths(self.ranks)
        for times in multiples if self.oversampling is None else multiples[-1:]:
            widths = [
                r and w and min(max(math.ceil(times * r), w) + probes.COUNT, n)
                for r, w, n in zip(self.ranks, usual, tensor.shape)
            ]
            fits = tensor.budget.holds(self._held(widths)) and not core_is_heavy(tensor, widths)
            if fits and (self.schedule(widths) != Schedule() or self.schedule(usual) == Schedule()):
                return widths
        return usual

    def _from_sample(self, plan: one_read.Plan, rng: np.random.Generator) -> State:
        tensor, ranks, contracted = self.tensor, self.ranks, plan.modes
        widths, sample = self.widths(ranks), one_read.Sample(tensor, rng)
        with tensor.meter.last(True):
            sample.add(plan, widths)
            sampled = {mode: sample.basis(mode, widths[mode] or 0) for mode in contracted}
            if not (clear := sample.is_clear(sampled, ranks)):
                decide("The sample has no gap at the ranks, so it and the bases are made larger.")
                sets = self.schedule(broad := self._broad(_BROAD)).sets or ()
                contracted = next((s for s in sets if set(s) <= set(contracted)), contracted)
                widths = broad if self._fits(broad, contracted) else widths
                sample.add_rest(contracted, widths)
                sampled = {mode: sample.basis(mode, widths[mode] or 0) for mode in contracted}
        decide(f"The first pass contracts modes {list(contracted)} with bases from a sample.")
        bases = self.padded([*map(sampled.get, range(tensor.ndim))], widths, rng)
        with tensor.meter.last(clear and self.may_end):
            state, view, (gain, event, turn) = self._probed(bases, ranks, contracted, None, rng)
        found = {"left": max(gain + event, turn / _TURNED * SubspaceIteration.tol)}
        carry: dict[str, Any] = {**state.carry, **found, "broad": not clear}
        if found["left"] < self.tol:
            decide("Probes show that a second pass would gain nothing.")
        else:
            carry["bases"] = with_residual_directions(carry["bases"], ranks, view, contracted, rng)
        return replace(state, carry=carry)

    def _probing(
        self, bases: list[Any], contracted: Modes, old: State, rng: np.random.Generator
    ) -> State:
        kept = [rank and rank + PROBES for rank in self.ranks]  # with the residual's directions
        state, _, (gain, event, _) = self._probed(bases, kept, contracted, old, rng)
        found = {"left": _KNOCK_ON * gain + event, "event": event}
        return replace(state, carry={**state.carry, **found})

    def _probed(
        self,
        bases: list[Any],
        kept: Ranks,
        contracted: Modes,
        old: State | None,
        rng: np.random.Generator,
    ) -> tuple[State, Array, probes.Left]:
        """One pass, with probes in the last places of the bases, beyond the `kept` columns."""
        tensor, ranks, probed = self.tensor, self.ranks, {}
        for mode in contracted:
            bases[mode], probed[mode] = probes.with_probes(bases[mode], kept[mode] or 0, rng)
        view, order = tensor.project(only(bases, contracted)), self._order(contracted, old)
        wide = probes.spare_in_order(self._on_view(view, bases, ranks, order, old, rng)[0], ranks)
        state = self.conclude(wide, ranks, {"bases": wide.factors, "contracted": contracted})
        return state, view, probes.left_to_gain(tensor, wide, ranks, probed, state.error, not old)
