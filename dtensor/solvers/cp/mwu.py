"""CPD-MWU: sketched ALS whose rate is learned (Gittens, Aggour and Yener, 2020)."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dtensor import options
from dtensor.blocked import BlockedTensor, OutOfPasses
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array
from dtensor.solvers.cp import forecaster
from dtensor.solvers.cp.exchange import exchanged
from dtensor.solvers.cp.probe import Probe
from dtensor.solvers.cp.rates import default_rates, work
from dtensor.solvers.cp.sketched import (
    CHOICE,
    Gauge,
    SketchedSolver,
    Sketching,
)
from dtensor.solvers.cp.starts import from_starts
from dtensor.solvers.driver import Solver, State, rounding_error
from dtensor.solvers.problem import CpProblem

_REJECTIONS = 3  # then the sweep is exact
_MOST_EPSILON = 0.15
_TRIAL_SHARE = 0.25  # the work that trials add, by default
_STEP = 3.0  # η / ε, by default
_REJECTED = 2.0  # what a rejection takes from a log-weight
_MOST_PATIENCE = 32
_SEARCHES = 3  # for a lacking component, at one level of error
_RECOVERY = 4  # exact sweeps in which an exchange must pay: the other components may be mixed
_HOPELESS = 1.5  # times the current error
_STALLED = 0.01  # a relative fall in error


@dataclass(frozen=True, kw_only=True)
class MWU(Sketching):
    """Settings for CPD-MWU: ``dt.cp(x, 5, method=dt.MWU(...))``.

    Each sweep draws a sketching rate in proportion to its weight. With probability ε it tries
    every rate, and updates the weights by the fall in error per cost. The fit converges only at
    rate 1, so it ends as accurate as exact ALS. `report.details` holds each sweep's "rate",
    "weights" (one for each of "rates"), "rejections" and "passes".

    Parameters
    ----------
    rates : sequence of float, optional
        Shares of each mode's fibres. Rate 1, which is no sketch, is always added. By default
        four follow from the shape and the rank.
    guarded : bool
        Keep a sketched sweep only if a sampled error fell, and otherwise draw a higher rate.
    learn : bool
        If false, rates are drawn uniformly. With ``guarded=False`` that is the paper's RDyn.
    clock : {"work", "wall"}
        The cost of a sweep: its reads and flops, or its seconds. Seconds are not repeatable.
    epsilon : float, optional
        The chance of trying every rate. By default such that trials add a quarter to the work.
    eta : float, optional
        The learning rate, for losses scaled to [−1, 1]. By default 3ε.
    patience : int, optional
        How many times a rate may sweep on before the guard rejects it; 1 in the paper. By
        default up to 32, within an eighth of the work so far and half that of an exact sweep.
    sketch, regularization, strength
        As for `SketchedALS`.

    Examples
    --------
    >>> import dtensor as dt
    >>> x, _ = dt.synthetic.cp((60, 50, 40), 3, noise=0.1)
    >>> model = dt.cp(x, 3, method=dt.MWU(rates=(0.01, 0.1)))
    >>> round(model.error, 2), model.report.details["rate"][-1]
    (0.1, 1.0)
    """

    name: ClassVar[str] = "mwu"
    sketch: str = "shrunk-leverage"
    rates: Sequence[float] | None = None
    guarded: bool = True
    learn: bool = True
    clock: str = "work"
    epsilon: float | None = None
    eta: float | None = None
    patience: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rates is not None:
            if np.ndim(self.rates) != 1 or not len(self.rates):
                raise ValueError(f"rates must be a sequence of numbers, not {self.rates!r}.")
            rates = {1.0, *(options.share(rate, "Each of rates") for rate in self.rates)}
            object.__setattr__(self, "rates", tuple(sorted(rates)))
        for name in ("guarded", "learn"):
            if not isinstance(value := getattr(self, name), bool | np.bool_):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
        options.choice(self.clock, "clock", ("work", "wall"))
        if self.epsilon is not None:
            options.share(self.epsilon, "epsilon")
        if self.eta is not None:
            options.number(self.eta, "eta")
        if self.patience is not None:
            options.integer(self.patience, "patience")

    def solver(self, tensor: BlockedTensor, problem: CpProblem) -> Solver:
        return from_starts(tensor, problem, partial(Mwu, tensor, self, problem.seed))


class Play(NamedTuple):
    """What one rate made of the current model."""

    arm: int
    """The rate's number."""
    state: State
    sampled: float
    """Its error on the probe, by which all plays are compared."""
    work: float
    seconds: float


class Mwu(SketchedSolver):
    id = "mwu-1"
    settings: MWU
    max_sweeps = 5000

    def __init__(self, tensor: BlockedTensor, settings: MWU, seed: int, start: Kruskal) -> None:
        super().__init__(tensor, settings, seed, start)
        self.rates = list(settings.rates or default_rates(tensor.shape, self.rank))
        self.work = np.array([work(tensor, self.rank, r, settings.sketch) for r in self.rates])
        self.exact = len(self.rates) - 1
        """The number of rate 1."""
        # Cheap rates start ahead, because a short fit cannot afford to learn that by trials.
        self.prior = -2 * np.log(self.work) * settings.learn

    def sweep(self, state: State | None, number: int) -> State:
        model, carry = (self.first(), {}) if state is None else (state.form, dict(state.carry))
        gauge, meter = self.gauge(carry, 1.0), self.tensor.meter
        before, rng = meter.passes, self.rng(CHOICE, number)
        error = carry["sampled"] if "sampled" in carry else gauge(model)
        logs, spent = carry.get("log_weights", self.prior), carry.get("spent", 0.0)
        weights = forecaster.probabilities(logs)
        play = partial(self.play, model, error, gauge, number, spent)

        plays = [play(self.exact)] if "misled" in carry else self._guard(play, error, weights, rng)
        *rejected, kept = plays
        if self.settings.learn and "misled" not in carry:
            failed = np.arange(len(logs)) <= (rejected[-1].arm if rejected else -1)
            logs = forecaster.updated(logs, failed, _REJECTED, self.prior)
            epsilon = self.epsilon(weights)
            if rng.random() < epsilon and meter.allows(self.tensor.ndim * len(logs) + 1):
                trials = [play(arm, trial=True) for arm in range(self.exact)]
                trials.append(kept if kept.arm == self.exact else play(self.exact))
                step = _STEP if self.settings.eta is None else self.settings.eta / epsilon
                logs = forecaster.updated(logs, self.losses(trials, error), step, self.prior)
                if kept.arm != self.exact:  # all are paid for, so keep the best
                    kept = min(kept, *trials, key=lambda p: (p.sampled, -p.arm))

        spent += sum(p.work for p in plays)
        carry |= {"sampled": kept.sampled, "log_weights": logs, "spent": spent}
        state = self._anchored(kept.state, carry)
        if state.exact and self.settings.guarded:
            state = self._exchanged(state, rng)
        record = {
            "rate": self.rates[kept.arm],
            "rates": self.rates,
            "weights": weights.tolist(),
            "rejections": len(rejected),
            "passes": meter.passes - before,
        }
        return replace(state, record=record)

    def _guard(
        self, play: Callable[[int], Play], error: float, weights: Array, rng: np.random.Generator
    ) -> list[Play]:
        """Plays, until one lowers the error. What fails at one rate would fail at lower ones."""
        plays = [play(self._draw(weights, 0, rng))]
        while self.settings.guarded and plays[-1].arm != self.exact and plays[-1].sampled >= error:
            lowest = self.exact if len(plays) == _REJECTIONS else plays[-1].arm + 1
            plays.append(play(self._draw(weights, lowest, rng)))
        return plays

    def epsilon(self, weights: Array) -> float:
        affordable = _TRIAL_SHARE * float(weights @ self.work / self.work.sum())
        return self.settings.epsilon or min(affordable, _MOST_EPSILON)

    def losses(self, plays: Sequence[Play], error: float) -> Array:
        costs = [play.seconds if self.settings.clock == "wall" else play.work for play in plays]
        changes = np.array([play.sampled - error for play in plays])
        return forecaster.normalized_losses(changes, np.array(costs))

    def play(
        self,
        model: Kruskal,
        error: float,
        gauge: Gauge,
        number: int,
        spent: float,
        arm: int,
        trial: bool = False,
    ) -> Play:
        """Sweep at one rate.

        Sampling adds to the error once, while progress adds up. So in a slow valley a cheap rate
        may need a few sweeps to get below `error`, and still be the fastest way down. For the same
        reason a trial takes all the sweeps that its patience allows.
        """
        began, sweeps = time.perf_counter(), 1
        if arm == self.exact:
            state = self.exact_sweep(model, error)
            sampled = state.error if self.tensor.is_sparse else gauge(state.form)
        else:
            for sweeps in range(1, self._patience(arm, spent) + 1):
                model = self.sketched_sweep(model, self.rates[arm], number, arm, sweeps)
                sampled = gauge(model)
                if not sampled < _HOPELESS * error or (sampled < error and not trial):
                    break
            state = State(model, sampled, False, math.inf)
        return Play(
            arm, state, sampled, sweeps * float(self.work[arm]), time.perf_counter() - began
        )

    def _patience(self, arm: int, spent: float) -> int:
        if not self.settings.guarded:
            return 1
        affordable = int(min(spent / 8, self.work[-1] / 2) / self.work[arm])
        return self.settings.patience or min(max(affordable, 1), _MOST_PATIENCE)

    def _draw(self, weights: Array, lowest: int, rng: np.random.Generator) -> int:
        arms = [a for a in range(lowest, len(weights)) if self.affords(self.rates[a])]
        if not arms:
            raise OutOfPasses
        return int(rng.choice(arms, p=weights[arms] / weights[arms].sum()))

    def _exchanged(self, state: State, rng: np.random.Generator) -> State:
        """Whenever exact sweeps stall at a new level, look for a component that is lacking."""
        carry, tensor = dict(state.carry), self.tensor
        stalled = state.change is not None and state.change < _STALLED
        same = state.error > (1 - _STALLED) * carry.get("searched", math.inf)
        searches = carry["searches"] if same else 0
        usable = "values" in carry and state.error > rounding_error(tensor)
        if not (stalled and searches < _SEARCHES and usable):
            return state
        if not tensor.meter.allows((1 + _RECOVERY) * (tensor.ndim + 1)):
            return state
        probe = Probe.carried(carry)
        blind = state.error > _HOPELESS * carry["sampled"]
        model = exchanged(tensor, state.form, probe, blind, rng)
        if model is not None and probe.error(model) < _HOPELESS * max(
            carry["sampled"], state.error
        ):
            for _ in range(_RECOVERY):
                other = self.exact_sweep(model, state.error)
                model = other.form
                if other.error < (1 - _STALLED) * state.error:
                    carry["sampled"] = probe.error(model)
                    return self._anchored(replace(other, change=math.inf), carry)
        return replace(state, carry=carry | {"searched": state.error, "searches": searches + 1})

    def _anchored(self, state: State, carry: dict[str, Any]) -> State:
        """The next state, checked against the last exact sweep.

        A probe can miss a small part of the tensor, which sketches may then spoil unseen. If the
        true error has risen, the fit returns to that sweep, and sketches no more.
        """
        sampled = carry["sampled"]
        if not state.exact:
            return replace(state, error=sampled * carry.get("bias", 1.0), carry=carry)
        risen = state.error > carry.get("true", math.inf) * (1 + 1e-3)
        if risen and self.settings.guarded and "misled" not in carry:
            carry |= {"misled": 1, "sampled": carry["true"] / carry["bias"]}
            return State(carry["anchor"], carry["true"], True, math.inf, carry)
        bias = state.error / sampled if sampled and state.error else 1.0
        carry |= {"anchor": state.form, "true": state.error, "bias": bias}
        return replace(state, carry=carry)
