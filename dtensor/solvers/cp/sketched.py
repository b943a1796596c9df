"""Proximal sketched ALS (Gittens, Aggour and Yener, 2020)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from dtensor import options
from dtensor.blocked import BlockedTensor, OutOfPasses, coverage
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array
from dtensor.kernels.rows import least_squares
from dtensor.solvers.completion import GAPS
from dtensor.solvers.cp.als import als_sweep, is_random, measured_sweep
from dtensor.solvers.cp.plain import PlainAls
from dtensor.solvers.cp.probe import Probe, read_probe
from dtensor.solvers.cp.rates import PROJECTIONS, default_rates, sketch_size
from dtensor.solvers.cp.sketches import SKETCHES, completed_equations, sketched_equations
from dtensor.solvers.cp.starts import from_starts
from dtensor.solvers.driver import Solver, State, can_subtract, relative_fall
from dtensor.solvers.outline import Outline
from dtensor.solvers.problem import CpProblem
from dtensor.solvers.tree import mttkrp_outline

_PATIENCE = 20  # sweeps over which a fixed rate must show progress
_EXACT = 1e-12  # an error below which the rounding of each row's equations hides all progress
PROBE, SKETCH, CHOICE = range(3)  # independent random streams
Gauge = Callable[[Kruskal], float]


@dataclass(frozen=True, kw_only=True)
class Sketching:
    """The settings that `SketchedALS` and `MWU` share."""

    supports: ClassVar = frozenset({"cp", "sparse input", "init", *GAPS})
    sketch: str = "leverage"
    regularization: str | None = "proximal"
    strength: float = 1e-3

    def __post_init__(self) -> None:
        options.choice(self.sketch, "sketch", SKETCHES)
        options.choice(self.regularization, "regularization", ("proximal", "tikhonov", None))
        options.number(self.strength, "strength")

    def solve(self, mode: int, gram: Array, rhs: Array, factor: Array, *others: Any) -> Array:
        """Equation (5). Columns have unit norm, so λ is relative to the diagonal of MᵀM."""
        if self.regularization is not None:
            gram = gram + self.strength * np.eye(gram.shape[-1])
        if self.regularization == "proximal":
            rhs = rhs + self.strength * factor
        return least_squares(gram, rhs, factor)


@dataclass(frozen=True, kw_only=True)
class SketchedALS(Sketching):
    """Settings for CP by sketched ALS at one rate: ``dt.cp(x, 5, method=dt.SketchedALS(...))``.

    On noisy data a fixed rate levels off above the optimum, by about `rank` / 2J per mode for J
    fibres. `MWU` does not.

    Parameters
    ----------
    rate : float, optional
        The share of each mode's fibres that a sketch keeps; 1 is no sketch. By default the
        highest of `MWU`'s below 1: about 1000 fibres per component, and at most a half.
    sketch : {"leverage", "shrunk-leverage", "uniform", "srht", "gaussian", "countsketch"}
        The first three sample chunks and then fibres, and leave other chunks unread. The last
        three mix all fibres, so they read everything.
    regularization : {"proximal", "tikhonov", None}
        Adds λ‖A − A_old‖², λ‖A‖² or nothing to each least-squares problem.
    strength : float
        λ, relative to the diagonal of the problem's Gram matrix.

    Examples
    --------
    >>> import dtensor as dt
    >>> x, _ = dt.synthetic.cp((60, 50, 40), 3, noise=0.1)
    >>> round(dt.cp(x, 3, method=dt.SketchedALS(sketch="uniform", rate=0.2)).error, 2)
    0.1
    """

    name: ClassVar[str] = "sketched"
    rate: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rate is not None:
            options.share(self.rate, "rate")

    def solver(self, tensor: BlockedTensor, problem: CpProblem) -> Solver:
        rate = self.rate or default_rates(tensor.shape, problem.rank)[-2]
        make = partial(FixedRate, tensor, self, problem.seed, rate=float(rate))
        return from_starts(tensor, problem, make)


class SketchedSolver(Solver):
    """Sweeps at any rate, whose errors are sampled until the last."""

    max_sweeps = 1000

    def __init__(self, tensor: BlockedTensor, settings: Sketching, seed: int, start: Kruskal):
        super().__init__(tensor, seed)
        self.settings, self.start, self.rank = settings, start, len(start.weights)

    def outline(self) -> Outline:
        exact = mttkrp_outline(self.tensor, self.rank, 50)
        return exact._replace(held=2 * exact.held)  # it keeps other models to go back to

    def first(self) -> Kruskal:
        """The start. A random one gets the mean, or its zeros would fill the gaps."""
        tensor, start = self.tensor, self.start
        if not (tensor.has_gaps and is_random(start)):
            return start
        level, weights = coverage.survey(tensor).mean, np.zeros(self.rank)
        weights[0], factors = abs(level) * math.sqrt(tensor.size), [f.copy() for f in start.factors]
        for factor in factors:
            factor[:, 0] = len(factor) ** -0.5
        factors[0][:, 0] *= math.copysign(1, level)
        return Kruskal(weights, factors)

    def exact_sweep(self, model: Kruskal, error: float) -> State:
        """From a model of about this `error`. With gaps, plain ALS's prior takes the place of λ."""
        if self.tensor.has_gaps:
            als = PlainAls(self.tensor, CpProblem(self.rank), model)
            new = als.sweep(State(model, error) if error < 1 else None, 0)
            return replace(new, change=new.change if new.error > _EXACT else 0.0, objective=None)
        return measured_sweep(self.tensor, model, self.settings.solve)

    def sketched_sweep(self, model: Kruskal, rate: float, *key: int) -> Kruskal:
        if not self.affords(rate):
            raise OutOfPasses
        rng = self.rng(SKETCH, *key)
        sketch, solve = (self.tensor, self.settings.sketch, rate, rng), self.settings.solve
        if not self.tensor.has_gaps:
            return als_sweep(model, partial(sketched_equations, *sketch), solve)[0]
        for mode in range(self.tensor.ndim):
            model = als_sweep(model, partial(completed_equations, *sketch, model, mode), solve)[0]
        return model

    def affords(self, rate: float) -> bool:
        """Whether `max_passes` allows a sweep and, unless it is very low, the final error."""
        tensor = self.tensor
        if tensor.meter.limit == math.inf or rate == 1:
            return tensor.meter.allows(5 if tensor.has_gaps else 2)
        share = float(tensor.ndim)
        if self.settings.sketch not in PROJECTIONS:
            share = sum(sketch_size(tensor, m, self.rank, rate).share for m in range(tensor.ndim))
        return tensor.meter.allows(share + (tensor.meter.limit >= share + 2))

    def gauge(self, carry: dict[str, Any], share: float) -> Gauge:
        """The error on the probe in `carry`, which the first call reads from `share` of the chunks.

        A probe would miss the nonzeros of a sparse tensor, so there it is the true error.
        """
        tensor, meter = self.tensor, self.tensor.meter
        if tensor.is_sparse:
            return tensor.error
        if "values" not in carry:
            most = (meter.limit - meter.passes) / 8
            carry |= read_probe(tensor, share, most, self.rng(PROBE))._asdict()
        return Probe.carried(carry).error

    def finish(self, state: State) -> State:
        """The true error. Without gaps, its pass also solves the longest mode exactly."""
        tensor = self.tensor
        if state.exact or not tensor.meter.allows(1):
            return state
        if tensor.has_gaps or not can_subtract(tensor, state.error**2 / 4):
            return replace(state, error=tensor.error(state.form), exact=True)

        last = measured_sweep(tensor, state.form, self.settings.solve, [np.argmax(tensor.shape)])
        return replace(last, change=state.change, carry=state.carry)


class FixedRate(SketchedSolver):
    """Stops when the sampled error has levelled off, and returns the best model that it saw."""

    id = "sketched-1"

    def __init__(
        self, tensor: BlockedTensor, settings: Sketching, seed: int, start: Kruskal, rate: float
    ) -> None:
        super().__init__(tensor, settings, seed, start)
        self.rate = rate

    def sweep(self, state: State | None, number: int) -> State:
        model, carry = (self.first(), {}) if state is None else (state.form, dict(state.carry))
        before, rate = self.tensor.meter.passes, self.rate
        if rate == 1:
            state = self.exact_sweep(model, state.error if state else math.inf)
        else:
            gauge = self.gauge(carry, 1 / 8)
            before = self.tensor.meter.passes
            blind = state is None and is_random(self.start)
            if self.tensor.is_sparse and blind:  # nothing yet points at the nonzeros
                model, rate = self.exact_sweep(model, math.inf).form, 1.0
            else:
                model = self.sketched_sweep(model, rate, number)
            error = gauge(model)
            lows = carry.get("lows", [])[-_PATIENCE:]
            best = model if not lows or error <= lows[-1] else carry["best"]
            lows = [*lows, min([error, *lows])]
            change = math.inf if len(lows) <= _PATIENCE else relative_fall(lows[0], lows[-1])
            carry |= {"lows": lows, "best": best}
            state = State(model, error, self.tensor.is_sparse, change if lows[0] else 0.0, carry)
        record = {"rate": rate, "passes": self.tensor.meter.passes - before}
        return replace(state, record=record)

    def finish(self, state: State) -> State:
        if "best" in state.carry and (self.tensor.is_sparse or not state.exact):
            state = replace(state, form=state.carry["best"], error=state.carry["lows"][-1])
        return super().finish(state)
