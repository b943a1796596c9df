"""The default fit: compress, solve on the copy from several starts, correct on the data.

Where no copy pays, the same starts and the same descent run on the data itself.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor, coverage
from dtensor.kernels.products import energy
from dtensor.solvers import copies, costs, fills, glimpses, hiding, priors, stopping
from dtensor.solvers.copies import Copy
from dtensor.solvers.decisions import decide
from dtensor.solvers.descent import SAME, Step, Walk, best_of, descend, stacked
from dtensor.solvers.driver import Solver, State, can_subtract, close_enough, scored, share_of_error
from dtensor.solvers.outline import Outline, held
from dtensor.solvers.priors import Strength
from dtensor.solvers.target import Target, coordinates, expanded
from dtensor.solvers.tucker.truncation import Ranks, compressed

_TRIAL = 1e-4  # a share of the error; starts are compared once they gain less
_CONTENDING = 1.01  # times the best objective; a start this near may yet end lower


class Tuning(NamedTuple):
    """The penalties that a fit chooses for itself."""

    prior: float = priors.LIGHT
    shrinkage: float = 0.0
    limit: float = math.inf
    """The distance that the shrinkage may lead to."""


class Pipeline(Solver):
    """The first sweep compresses and solves. Later ones correct the copy, or step on the data.

    A subclass supplies the model: its starts, and its step on a target.
    """

    max_sweeps = 100
    usual_rigour = 1.0

    ranks: Ranks
    """Of the Tucker model that holds any model of this kind."""
    columns: int
    parameters: int
    ridge: float | None = None
    starts: int | None = None
    tuning = Tuning()
    """To begin with."""

    def given(self) -> Any:
        """The user's start, if there is one."""
        raise NotImplementedError

    def is_free(self, mode: int) -> bool:
        """Whether the mode's factor may be fitted in the coordinates of any basis."""
        raise NotImplementedError

    def standard(self, model: Any) -> Any:
        """The same tensor, in the form that steps expect."""
        raise NotImplementedError

    def first(self, copy: Copy) -> list[Any]:
        """The starts that a copy suggests."""
        raise NotImplementedError

    def search(self, target: Target, first: list[Any], tuning: Tuning) -> list[Walk]:
        """Trials from the `first` starts, and from as many others as are worth it."""
        raise NotImplementedError

    def step(self, target: Target, tuning: Tuning, trial: bool = False) -> Step:
        raise NotImplementedError

    def most_steps(self, target: Target, trial: bool = False) -> int:
        """Of one descent."""
        return 300

    def tuned(self, target: Target, walk: Walk, tuning: Tuning) -> tuple[Walk, Tuning]:
        """After a descent: the walk and the penalties to go on with."""
        return walk, tuning

    def match(self, first: Any, second: Any) -> float:
        """How alike two models' components are, if they have any that are unique."""
        return 0.0

    def is_degenerate(self, model: Any) -> bool:
        return False

    def is_unique(self, model: Any, distance: float) -> bool:
        """Whether it has components that the data decide, all of them."""
        return False

    def faint(self, model: Any, distance: float) -> float:
        """The squared norm that noise alone gives a component, if the model has such a one.

        No pass is spent on making it converge.
        """
        return 0.0

    def turned(self, first: Any, second: Any, distance: float) -> float:
        """The mean squared angle through which the components turn from one model to the other."""
        return 0.0

    def cost(self, model: Any) -> float:
        """The user's penalties."""
        return 0.0

    @cached_property
    def rigour(self) -> float:
        """How far below `tol` a descent goes, as the error is flat where components turn.

        Few observations leave the components far less sure than that.
        """
        return self.usual_rigour / (100 if self.is_thin else 1)

    @property
    def is_thin(self) -> bool:
        """Whether observations are so few that the fit must choose a penalty."""
        return self.ridge is None and costs.is_thin(self.tensor, self.parameters)

    @property
    def tight(self) -> float:
        """The `tol` of one descent."""
        return max(min(self.tol or type(self).tol, 1e-2) / self.rigour, 1e-15)

    @cached_property
    def layout(self) -> costs.Layout:
        return costs.layout(self.tensor, self.ranks, self.parameters)

    def strength(self, tuning: Tuning) -> Strength | None:
        if self.ridge is not None or not self.tensor.has_gaps:
            return None
        return Strength.of(self.tensor, self.parameters, tuning.prior)

    def free_modes(self) -> list[int]:
        return [mode for mode in range(self.tensor.ndim) if self.is_free(mode)]

    def descend(
        self, target: Target, models: Sequence[Any], tuning: Tuning, trial: bool = False
    ) -> list[Walk]:
        """From each model until it converges; or in a `trial`, until it can be told from others."""
        anchored = target.anchored if self.ridge is None else target
        inner, bases = anchored.in_coordinates(self.free_modes())
        walk = Walk.start(stacked([coordinates(model, bases) for model in models]))
        most, tol = self.most_steps(target, trial), max(_TRIAL * trial, self.tight)
        steps = max(costs.steps(target, self.columns * len(models), most), min(most, 40))
        walks = descend(self.step(inner, tuning, trial), walk, tol, steps)
        walks = [walk._replace(form=expanded(walk.form, bases)) for walk in walks]
        if anchored is target:
            return walks
        distances = (target.distance(walk.model, 0.0, exactly=True) for walk in walks)
        return [walk._replace(distance=np.array([d])) for walk, d in zip(walks, distances)]

    def outline(self) -> Outline:
        """Gaps are taken for scattered, since only a read shows where they lie."""
        tensor, steps, gaps = self.tensor, self.step_outline(), self.tensor.has_gaps
        widths = costs.without_mask(tensor, self.ranks).widths
        if widths is None or (gaps and tensor.is_sparse):
            return steps._replace(first=40 * steps.each)
        start = copies.compression(tensor, self.ranks, widths, self.seed).outline()
        wider = [w and r and w + r for w, r in zip(widths, self.ranks)]  # in a corrected copy
        most, asked = max(steps.held, held(tensor.shape, wider, 9, 0)), steps.questions
        if not gaps and self.layout.corrected:  # by then the views of the compression are gone
            most, asked = most + start.held - start.peak(tensor), []
        rounds = Outline(asked, most, 0, 1, 3 if gaps else 2)
        return rounds.after(start._replace(first=start.first + gaps))

    def step_outline(self) -> Outline:
        """Of steps on the data itself."""
        raise NotImplementedError

    def sweep(self, state: State | None, number: int) -> State:
        if state is None:
            return self._start()
        return self._correct(state) if "next" in state.carry else self._on_data(state)

    def finish(self, state: State) -> State:
        if self.tensor.known_energy == 0:  # damped steps only come near a model of zeros
            return replace(state, form=state.form.times(0.0), error=0.0, exact=True, objective=None)
        return scored(self.tensor, state)

    def trials(self, target: Target, copy: Copy | None, tuning: Tuning) -> list[Walk]:
        """The search on `target`, from `init` and from what the copy or a rough one suggests."""
        given = None if self.is_thin else self.given()
        copy = copy or self.rough_copy(target.tensor)
        first = [*([given] if given else []), *(self.first(copy) if copy else [])][: self.starts]
        plain = first and not self.starts
        if (
            plain
            and copy
            and copy.target is target
            and (copy.is_clear(10) or target.tensor.ndim == 2)
        ):
            walks = self.descend(target, first[:1], tuning)
            excess = walks[0].distance[0] - copy.tucker.error**2 * self.tensor.energy
            if excess < copies.CLEAR * copy.margins()[0] * target.weight:
                decide("The first start holds every direction that stands above the noise.")
                return walks
        return self.search(target, first, tuning)

    def rough_copy(self, tensor: BlockedTensor) -> Copy | None:
        """One that is too poor, or too large, to do more than suggest a start."""
        widths = [rank and rank + 2 for rank in self.ranks]
        if not tensor.has_gaps or not costs.fits(tensor, widths):
            return None
        return fills.rough(tensor, costs.Layout(self.ranks, widths), self.seed)

    def _start(self) -> State:
        tensor, data, tuning = self.tensor, Target.of(self.tensor), self.tuning
        if self.is_thin:
            return self._cross_validated()
        if (self.starts or 1) == 1 and (given := self.given()):
            decide("The fit starts from init.")
            (walk,) = descend(self.step(data, Tuning()), Walk.start(stacked([given])), 0, 1)
            if tuning.shrinkage:
                tuning = tuning._replace(limit=float(walk.distance[0]) * _CONTENDING)
            return self._state(walk, None, tuning, math.inf)
        ranks, widths, mask, _ = self.layout
        if widths is None:
            decide("No compressed copy would pay, or fit, so the starts run on the data.")
            return self._best(self.trials(data, None, tuning), None)
        if tensor.has_gaps:
            copy = glimpses.first_copy(tensor, self.layout, self.seed)
        else:
            free = len(self.free_modes()) == tensor.ndim
            copy = copies.compress(tensor, ranks, widths, self.seed, free)
        kept = "" if mask is None else ", which keeps the mask"
        decide(f"The starts run on a compressed copy of shape {copy.target.tensor.shape}{kept}.")
        walks = self.trials(copy.target, copy, tuning)
        filled = tensor.has_gaps and coverage.survey(tensor).densities[1] < 1 - copies.CLEAR
        if filled and tensor.is_free and len(walks) > 1:
            decide("The copy's fills may have misled the starts, so more run on the data.")
            first = [walks[i].model for i in self._contenders(walks)]
            return self._best(self.search(data, first, tuning), None)
        return self._best(walks, copy)

    def _cross_validated(self) -> State:
        def fit(tensor: BlockedTensor, prior: float, start: Any) -> Walk:
            data, tuning = Target.of(tensor), Tuning(prior)
            if start:
                return self.descend(data, [start], tuning, trial=True)[0]
            return best_of(self.trials(data, None, tuning))

        # `init` may have seen the held-out entries, so it has no part in choosing the prior.
        model, prior, ratio = priors.cross_validated(self.tensor, self.seed, fit)
        starts = [start for start in (self.given(), model) if start][: self.starts or 1]
        walk = best_of(self.descend(Target.of(self.tensor), starts, tuning := Tuning(prior)))
        state = self._state(walk, None, tuning, walk.change[0] * self.rigour, stay=True)
        return replace(state, record={**state.record, "held_out_over_mean": ratio})

    def _best(self, walks: list[Walk], copy: Copy | None) -> State:
        """The best start, once those that may be have converged."""
        tensor, best, searched = self.tensor, best_of(walks), copy
        change = math.inf if copy is None else self._beyond(copy, best)
        if change > self.tol and tensor.is_free:
            copy = None  # what it leaves out may decide between minima, and the data cost no read
        target = Target.of(tensor) if copy is None else copy.target
        close = self._contenders(walks)
        rivals, ends = [walks[i].model for i in close], [best]
        settled = len(close) == 1 and best.change[0] < self.tight and copy is searched
        if change > self.tol and not settled and target.tensor.meter.allows(3 * tensor.ndim):
            ends = self.descend(target, rivals, self.tuning)
            for i, walk in zip(close, ends):
                walks[i] = walk
        won, best, tuning = self._chosen(target, ends, self.tuning)
        starts = [
            (float(walk.objective[0]), 1.0 if walk is won else self.match(walk.model, won.model))
            for walk in walks
        ]
        if copy is not None and tensor.has_gaps:
            best = self._unhidden(target, best, tensor.variation * target.weight)
        if copy is None:
            change = best.change[0] * self.rigour if tuning == self.tuning else math.inf
        state = self._state(best, copy and target, tuning, change, stay=not copy)
        if tuning == self.tuning:
            rivals = [model for model, walk in zip(rivals, ends) if walk is not won]
        # Fills can bias a copy by more than lies between minima, so later copies judge them again.
        rivals *= "next" in state.carry and tensor.has_gaps and not costs.is_fixed(tensor)
        state = replace(state, starts=starts, carry={**state.carry, "rivals": rivals})
        if copy and copy.tucker.exact and len(self.free_modes()) == tensor.ndim:
            # The model lies in the bases, so its residual there and what they lose are orthogonal.
            return replace(state, exact=can_subtract(tensor, state.error**2))
        return state

    def _chosen(
        self, target: Target, ends: list[Walk], tuning: Tuning
    ) -> tuple[Walk, Walk, Tuning]:
        """The best of these, and what `tuned` makes of it; unless that is worse than another."""
        best = best_of(ends)
        held, retuned = self.tuned(target, best, tuning)
        sound = [walk for walk in ends if not self.is_degenerate(walk.model)]
        if retuned != tuning and sound and (other := best_of(sound)).distance <= held.distance:
            return other, other, tuning
        return best, held, retuned

    def _next(
        self, copy: Target, model: Any, objective: float, carry: Any
    ) -> tuple[Walk, Tuning, list[Any]]:
        """From a corrected copy: the walk, tuning and rivals to go on with."""
        (walk,), rivals = self.descend(copy, [model], carry["tuning"]), carry.get("rivals", [])
        surprised = walk.objective[0] < objective * (1 - SAME)
        walk, tuning = self.tuned(copy, walk, carry["tuning"])
        if rivals and (surprised or tuning != carry["tuning"]):
            ends = self.descend(copy, rivals, self.tuning)
            ends = [end for end in ends if not self.is_degenerate(end.model)]
            if ends and (other := best_of(ends)).distance < walk.distance * (1 - _TRIAL):
                decide("On a corrected copy, another start proved better.")
                return other, self.tuning, []
        return walk, tuning, rivals

    def _contenders(self, walks: list[Walk]) -> list[int]:
        """The best start, and the other distinct ones that come near it."""

        def same(a: Walk, b: Walk) -> bool:
            level = math.isclose(a.objective[0], b.objective[0], rel_tol=_TRIAL)
            return level or self.match(a.model, b.model) >= 0.95

        reach = _CONTENDING ** (5 if self.starts else 1)  # each start that was asked for counts
        objectives, chosen = [walk.objective[0] for walk in walks], list[int]()
        for i in np.argsort(objectives):
            distinct = not any(same(walks[i], walks[j]) for j in chosen)
            if (distinct and objectives[i] <= reach * min(objectives) + 1e-300) or not chosen:
                chosen.append(i)
        return chosen[: self.starts or 3]

    def _beyond(self, copy: Copy, walk: Walk) -> float:
        bound = copy.target.mask is not None and len(self.free_modes()) < self.tensor.ndim
        if bound or self.cost(walk.model) or self.tuning.shrinkage:
            return math.inf
        distance, usual = float(walk.distance[0]), type(self).tol
        return stopping.beyond_copy(self.tensor, copy, distance, self.parameters, usual)

    def _is_uneven(self) -> bool:
        """Whether some gaps mend too slowly on a copy that does not know of them."""
        gaps = coverage.survey(self.tensor)
        least, usual, _ = gaps.densities
        return self.layout.mask is None and (least < usual / 2 or gaps.pattern is not None)

    def _state(
        self, walk: Walk, copy: Target | None, tuning: Tuning, change: float, stay: bool = False
    ) -> State:
        """For a walk on the data or on a `copy`, with what the next sweep needs.

        If `stay`, that sweep is on the data too.
        """
        tensor, model, distance = self.tensor, walk.model, float(walk.distance[0])
        carry: dict[str, Any] = {"tuning": tuning}
        if self.layout.corrected and not stay:
            bases = copies.around(model, copy, self.layout.widths or [None] * tensor.ndim)
            carry |= {"next": model, "bases": bases, "step": 1.0}
        else:
            carry["walk"] = walk if copy is None else Walk.start(walk.form)
        error, objective = (
            math.sqrt(max(distance, 0) / (tensor.energy or 1)),
            distance + self.cost(model),
        )
        return State(model, error, copy is None, change, carry, _record(tuning), objective)

    def _change(self, old: State, before: Walk, after: Walk) -> tuple[float, list[float]]:
        """What is left to gain or to turn, judged by a step; and that step's gain and turn."""
        tensor, distance = self.tensor, float(after.distance[0])
        fall = np.abs(before.objective - after.objective)
        if self.tol >= type(self).tol:
            fall = np.maximum(fall - self.faint(after.model, distance) / 10, 0)
        gain = float(share_of_error(fall, after.objective, self.tensor.energy)[0])
        moved = [gain, math.sqrt(self.turned(before.model, after.model, distance))]
        usual, stored = type(self).tol, tensor.gaps is not None and not tensor.is_free
        filled = stored and "next" in old.carry and not costs.is_fixed(tensor)
        change = stopping.after_step(moved, old.carry.get("moved", [0.0, 0.0]), usual, filled)
        if stored:
            change = min(change, usual * close_enough(before.objective[0], tensor.variation))
        return change, moved

    def _on_data(self, old: State) -> State:
        """A few steps on the data, or many where they are cheap."""
        data, tuning, before = Target.of(self.tensor), old.carry["tuning"], old.carry["walk"]
        decide("The fit converges by steps on the data itself.")
        steps = costs.steps(data, self.columns, self.most_steps(data)) if self.tol else 1
        (after,) = descend(self.step(data, tuning), before, self.tight, steps)
        change, moved = self._change(old, before, after)
        change = min(change, after.change[0] * self.rigour)
        after, retuned = self.tuned(data, after, tuning)
        if retuned != tuning or not self.tensor.meter.allows(1):
            change = math.inf
        state = self._state(after, None, retuned, change, stay=True)
        return replace(state, carry={**state.carry, "moved": moved})

    def _correct(self, old: State) -> State:
        """One pass at the model that the last copy proposed, and a descent on the new copy."""
        tensor, carry, (_, widths, mask, _) = self.tensor, old.carry, self.layout
        model, tuning, step = carry["next"], carry["tuning"], carry["step"]
        decide("Each further pass corrects the copy, and the fit converges on that.")
        whole = fills.step(tensor, mask) if tensor.has_gaps else 1.0
        copy, state = copies.corrected(tensor, model, carry["bases"], step * whole, mask)
        value, error = state.objective or 0.0, state.error
        objective = self._objective(model, value, tuning)
        if objective > carry.get("objective", math.inf) * (1 + _TRIAL) + copy.doubt(math.inf) * 10:
            return self._overshot(old, whole)
        mode = None if mask is None else compressed(self.layout.ranks)[0]
        plain, unseen = objective == value and step == 1, False
        if mode is not None and plain and self.is_free(mode) and costs.is_fixed(tensor):
            better, gain, turn = copies.refitted(copy, model, mode)  # the pass has measured it
            if 0 < gain < value / 2:
                model, objective = self.standard(better), (value := value - gain)
                error = math.sqrt(value / tensor.energy)
                # But not the gradient there, which may turn components that overlap.
                turn = max(turn, carry.get("moved", [0, 0])[1] ** 2)
                unseen = self.is_unique(model, value) and turn > copies.CLEAR

        after, retuned, rivals = self._next(copy, model, objective, carry)
        after = self._unhidden(copy, after, value - after.distance[0])
        after = after._replace(
            objective=np.array([self._objective(after.model, after.distance[0], tuning)])
        )
        before = Walk.start(stacked([model]))._replace(objective=np.array([objective]))
        change, moved = self._change(old, before, after)
        ahead = {
            "rivals": rivals,
            "tuning": retuned,
            "next": after.model,
            "bases": copies.around(after.model, copy, widths or [None] * tensor.ndim, model),
            "last_bases": carry["bases"],
            "step": step,
            "moved": moved,
            "objective": objective if retuned == tuning else math.inf,
        }
        change = change if retuned == tuning and not unseen else math.inf
        state = State(
            model, error, state.exact, change, ahead, _record(tuning), value + self.cost(model)
        )
        slow = change < 10 * self.tol or 2 * moved[0] > carry.get("moved", [math.inf])[0]
        if slow and tensor.has_gaps and self._is_uneven():
            return self._towards_data(state, after.model)
        return state

    def _unhidden(self, copy: Target, walk: Walk, gain: float) -> Walk:
        """Without what may hide in the gaps of a copy on which the model has made this `gain`."""
        tensor = self.tensor
        if not tensor.has_gaps or costs.is_fixed(tensor) or not self.orthonormal:
            return walk
        least = max(fills.TRUSTED * gain, 2 * costs.noise(tensor, walk.distance[0])) / copy.weight
        model = walk.model
        if (kept := hiding.without_local(model, least)) is model:
            return walk
        distance = np.array([copy.distance(kept, 0.0, exactly=True)])
        return walk._replace(form=stacked([kept]), distance=distance, objective=distance)

    def _objective(self, model: Any, loss: float, tuning: Tuning) -> float:
        return loss + self.cost(model) + tuning.shrinkage * energy(model[0])

    def _overshot(self, old: State, step: float) -> State:
        """The copy promised what the data did not keep: take shorter steps, or none on a copy."""
        carry = old.carry
        if carry["step"] * step < 1.5:
            return self._towards_data(old, old.form)
        back = {"next": old.form, "bases": carry["last_bases"], "step": carry["step"] / 2}
        return replace(old, change=math.inf, carry={**carry, **back, "objective": math.inf})

    def _towards_data(self, state: State, model: Any) -> State:
        carry = {"tuning": state.carry["tuning"], "walk": Walk.start(stacked([model]))}
        return replace(state, change=math.inf, carry=carry)


def _record(tuning: Tuning) -> dict[str, float]:
    return {"shrinkage": tuning.shrinkage} if tuning.shrinkage else {}
