"""The one loop: solvers take sweeps, and this decides when to stop."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor, OutOfPasses
from dtensor.kernels.forms import Form, Kruskal
from dtensor.solvers.outline import Outline, blanks, projection

_ROUNDING = 16  # machine epsilons lost, at worst, in a difference of squared norms
_EXACT = 1e-14  # an error that no further sweep is worth; long sums leave about a third of it
_CLOSE = 1e-11  # of the squared norm about the mean
_ACCURACY = 0.02  # of a squared error, which is 1% of the error


@dataclass(frozen=True)
class State:
    """All that a solver knows after a sweep. Solvers keep nothing else between sweeps."""

    form: Any
    """The model so far: a `Tucker` or a `Kruskal`."""
    error: float
    exact: bool = True
    """Whether `error` is the true error of `form`, rather than an estimate."""
    change: float | None = None
    """The `share_of_error` that is left to gain, if the last sweep's gain is not the best guess."""
    carry: Mapping[str, Any] = field(default_factory=dict)
    """Arrays, forms, numbers and lists of them, for the next sweep."""
    record: Mapping[str, Any] = field(default_factory=dict)
    """This sweep's entries in the report's details."""
    objective: float | None = None
    """The loss with the user's penalties, where that is not just the squared distance."""
    starts: Sequence[tuple[float, float]] = ()
    """If this sweep compared starts: each one's objective, and its match with the best."""


class Solver:
    """A method, bound to a tensor and its settings."""

    id = ""
    """Names its states in checkpoints. It must change whenever they carry something else."""
    tol = 1e-6
    max_sweeps = 100
    """The defaults that suit this method."""
    orthonormal = True
    """Whether its Tucker factors are."""
    projects = False
    """Whether its Tucker core is the tensor contracted with the factors."""
    direct = False
    """Whether the first sweep is the whole method."""

    def __init__(self, tensor: BlockedTensor, seed: int) -> None:
        self.tensor, self.seed = tensor, seed

    def rng(self, *key: int) -> np.random.Generator:
        """Draws that depend only on the seed and `key`, so that a state needs no generator."""
        return np.random.default_rng([self.seed, *key])

    def outline(self) -> Outline:
        """What it will ask and hold, without a read. By default, a guess."""
        return Outline([projection(blanks(self.tensor.shape, [1] * self.tensor.ndim))], 0, 2, 2, 10)

    def sweep(self, state: State | None, number: int) -> State:
        """The next state; the first, if `state` is `None`. Sweeps are numbered from 0."""
        raise NotImplementedError

    def finish(self, state: State) -> State:
        """Whatever remains once the sweeps have stopped."""
        return state


@dataclass
class Run:
    """A fit under way."""

    state: State | None = None
    history: list[float] = field(default_factory=list)
    records: list[Mapping[str, Any]] = field(default_factory=list)
    stop_reason: str | None = None
    starts: Sequence[tuple[float, float]] = ()
    decisions: list[str] = field(default_factory=list)


def iterate(
    solver: Solver,
    tol: float,
    max_sweeps: int,
    run: Run | None = None,
    after_sweep: Callable[[Run], bool] | None = None,
) -> State:
    """Sweep until there is a reason to stop, which `after_sweep` gives by returning true."""
    run = run or Run()
    while run.stop_reason is None:
        try:
            state = solver.sweep(run.state, len(run.history))
        except OutOfPasses:
            if run.state is None:
                raise
            run.stop_reason = "max_passes"
            break
        if solver.direct or (tol > 0 and _settled(state, run.state, tol, solver.tensor)):
            run.stop_reason = "converged"
        elif len(run.history) + 1 >= max_sweeps:
            run.stop_reason = "max_sweeps"
        run.state, run.starts = state, state.starts or run.starts
        run.history.append(state.error)
        run.records.append(state.record)
        if after_sweep is not None and after_sweep(run):
            run.stop_reason = run.stop_reason or "callback"
    assert run.state is not None
    return solver.finish(run.state)


def _settled(state: State, previous: State | None, tol: float, tensor: BlockedTensor) -> bool:
    if state.exact and state.error <= max(
        rounding_error(tensor), _EXACT * (1 + 9 * tensor.has_gaps)
    ):
        return True
    if state.change is not None:
        return state.change < tol
    # A method that only descends has reached its rounding errors if it fails to.
    return previous is not None and relative_fall(previous.error, state.error) < tol


def rounding_error(tensor: BlockedTensor) -> float:
    """A relative error that rounding alone explains."""
    return max(float(np.finfo(tensor.dtype).eps), 10 * float(np.finfo(np.float64).eps))


def uncertainty(tensor: BlockedTensor) -> float:
    """Of a squared relative error that was found by subtracting squared norms."""
    return _ROUNDING * float(np.finfo(tensor.precision).eps)


def can_subtract(tensor: BlockedTensor, squared_error: float) -> bool:
    return squared_error * _ACCURACY > uncertainty(tensor)


def magnification(form: Form, total: float) -> float:
    """Of rounding errors, by components that cancel. `total` is the data's squared norm."""
    size = np.vecdot(form.weights, form.weights).max() if isinstance(form, Kruskal) else 0.0
    return max(1.0, float(size) / (total or 1))


def assess(tensor: BlockedTensor, form: Form, explained: float, **fields: Any) -> State:
    """The state for a model M, given 2⟨X, M⟩ − ‖M‖².

    That gives the error without a read, unless cancellation would spoil it. Then it costs a
    pass, and is left as an estimate if that pass is forbidden.
    """
    if tensor.energy == 0:
        return State(form, 0.0, **fields)
    squared = 1 - explained / tensor.energy
    if can_subtract(tensor, squared / magnification(form, tensor.energy)):
        return State(form, math.sqrt(squared), **fields)
    if not tensor.meter.allows(1):
        return State(form, math.sqrt(max(squared, uncertainty(tensor))), False, **fields)
    return State(form, tensor.error(form), **fields)


def scored(tensor: BlockedTensor, state: State) -> State:
    """`state` with its true error, if it lacks that and a pass is allowed."""
    if state.exact or not tensor.meter.allows(1):
        return state
    error, objective = tensor.error(state.form), state.objective
    objective = objective and objective + (error**2 - state.error**2) * tensor.energy
    return replace(state, error=error, exact=True, objective=objective)


def share_of_error(gain: Any, objective: Any, total: float) -> Any:
    """A fall in the objective, as a share of the error; or of the fit, if that is the smaller."""
    size = np.minimum(objective, np.maximum(10 * np.abs(total - objective), 1e-9 * total))
    return gain / np.maximum(2 * size, 1e-40 * total + 1e-300)


def close_enough(distance: float, variation: float) -> float:
    """Below 1 if a model is so near data with gaps that no more passes are worth its digits."""
    return distance / (_CLOSE * variation) if variation > 0 else math.inf


def relative_gain(tensor: BlockedTensor, gain: float, error: float) -> float:
    """The `share_of_error` of a fall in the squared distance."""
    squared = error**2 * tensor.energy
    return float(share_of_error(gain, squared, tensor.energy)) if squared else 0.0


def relative_fall(before: float, after: float) -> float:
    """The `share_of_error` of a fall from one relative error to another."""
    if math.isinf(before):
        return before
    return float(share_of_error(before**2 - after**2, after**2, 1.0)) if after else 0.0
