"""Singleshot (Traoré, Berar and Rakotomamonjy, 2019): block gradient descent over subtensors."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from dtensor import options
from dtensor.blocked import BlockedTensor, OutOfPasses, coverage
from dtensor.blocked.slices import Slices, slabs, widest_choice
from dtensor.kernels.forms import Tucker, take
from dtensor.kernels.products import Array, energy, gram_matrices, project, without
from dtensor.solvers.completion import GAPS, Completion, longest_step
from dtensor.solvers.copies import first_copy
from dtensor.solvers.decisions import noting
from dtensor.solvers.driver import Solver, State, iterate, relative_fall, relative_gain, scored
from dtensor.solvers.outline import Outline
from dtensor.solvers.problem import TuckerProblem
from dtensor.solvers.tree import projection_outline
from dtensor.solvers.tucker.blocks import (
    Block,
    Update,
    constrained,
    exact_sweep,
    factor_target,
    hessian_matrices,
    off_plateau,
    orthonormalized,
    sweep_blocks,
)
from dtensor.solvers.tucker.default import DefaultTucker, approximation
from dtensor.solvers.tucker.nonnegative import given_start
from dtensor.solvers.tucker.steps import cubic_step, follow, line_search
from dtensor.solvers.tucker.subspace import SubspaceIteration
from dtensor.solvers.tucker.truncation import compressed, core_shape

INNER_STEPS = 10
_SKETCH_PASSES = 3  # the fewest that find an event which the first sample missed
_GAPPY_SWEEPS = 8  # at most; gradient steps would take far longer to mend a poor fill
_SLABS_PER_DRAW = 8  # more and thinner ones would only make more tasks
_DIVERGED = 1e8  # times the data's squared norm
_START, _DRAW = range(2)  # independent random streams


@dataclass(frozen=True)
class Singleshot:
    """Settings of Singleshot, for the `method` of `dtensor.tucker` or `dtensor.OnlineTucker`.

    Parameters
    ----------
    fraction : float
        The share of the slices that a sweep reads. Below 1 this is the inexact variant.
    mode : int, optional
        The mode whose slices are sampled, in whole chunks. By default, the one with most chunks.
    step : "line-search", "paper" or float
        Exact line search, the paper's equations (3) to (5), or a fixed step.
    inner_steps : int, optional
        Steps on each block per read. By default 10, but 1 in the inexact variant's sampled sweeps.
    start : {"sketch", "random"}
        Where to begin, unless the fit has an `init`.
    damped : bool
        Whether a line search on sampled gradients takes its curvature from all slices, which
        reads nothing and keeps it from overfitting the sample.
    closing_sweeps : int
        The most exact sweeps that end an inexact fit.
    delta, lam, gamma
        The paper's (δ₁, δ₂), λ and γ, for ``step="paper"``.

    Examples
    --------
    >>> import dtensor as dt
    >>> x, _ = dt.synthetic.tucker((100, 50, 40), 3, noise=0.1, chunks=(10, 50, 40))
    >>> round(dt.tucker(x, 3, method=dt.Singleshot(fraction=0.2)).error, 2)
    0.1
    """

    supports: ClassVar = frozenset({"tucker", "sparse input", "nonnegative", "init", *GAPS})
    fraction: float = 1.0
    mode: int | None = None
    step: str | float = "line-search"
    inner_steps: int | None = None
    start: str = "sketch"
    damped: bool = True
    closing_sweeps: int = 2
    delta: tuple[float, float] = (0.0, math.inf)
    lam: float = 1e-3
    gamma: float = 1.1

    def __post_init__(self) -> None:
        options.share(self.fraction, "fraction")
        if self.mode is not None:
            options.integer(self.mode, "mode", -np.iinfo(np.int32).max)
        if self.step not in ("line-search", "paper") and (
            isinstance(self.step, str) or options.number(self.step, "step") == 0
        ):
            raise ValueError(
                f'step must be "line-search", "paper" or a positive number, not {self.step!r}.'
            )
        if self.inner_steps is not None:
            options.integer(self.inner_steps, "inner_steps")
        options.choice(self.start, "start", ("sketch", "random"))
        options.integer(self.closing_sweeps, "closing_sweeps", 0)
        if np.shape(self.delta) != (2,) or not 0 <= self.delta[0] < self.delta[1]:
            raise ValueError(f"delta must be a pair with 0 ≤ δ₁ < δ₂, not {self.delta!r}.")
        if options.number(self.lam, "lam") == 0 or options.number(self.gamma, "gamma") <= 1:
            raise ValueError(f"Need lam > 0 and gamma > 1, not {self.lam} and {self.gamma}.")

    @property
    def name(self) -> str:
        return "singleshot" if self.fraction == 1 else "singleshot-inexact"

    def solver(self, tensor: BlockedTensor, problem: TuckerProblem) -> Solver:
        return (Exact if self.fraction == 1 else Inexact)(tensor, problem, self)


class Exact(Solver):
    """A sweep is two passes. States carry `iterate`, the model as the steps left it.

    With gaps, a sweep runs on the tensor's completion by that model, and states carry its `step`.
    """

    id = "singleshot-1"
    tol = 1e-4
    max_sweeps = 200

    def __init__(self, tensor: BlockedTensor, problem: TuckerProblem, settings: Singleshot) -> None:
        super().__init__(tensor, problem.seed)
        self.problem, self.settings = problem, settings
        self.orthonormal = not problem.nonnegative
        self.last_mode = compressed(problem.ranks)[-1]

    def outline(self) -> Outline:
        tensor, ranks, fraction = self.tensor, self.problem.ranks, self.settings.fraction
        sweeps = projection_outline(tensor, ranks, max(3, math.ceil(1 / fraction)))
        sweeps = sweeps._replace(each=fraction * sweeps.each)
        if self.problem.init is not None or self.settings.start != "sketch":
            return sweeps
        if tensor.has_gaps:
            start = DefaultTucker(tensor, self.problem).outline()
            return sweeps.after(start)
        return sweeps.after(SubspaceIteration(tensor, ranks, self.seed).outline())

    def sweep(self, state: State | None, number: int) -> State:
        if state is None:
            state = self.start()
            if math.isfinite(state.error) and not self.tensor.meter.allows(2):
                return replace(state, change=math.inf)
        return self.advance(state, number)

    def advance(self, state: State, number: int) -> State:
        return self.exact_sweep(state)

    def start(self) -> State:
        tensor, problem = self.tensor, self.problem
        if tensor.has_gaps and (problem.init is not None or self.settings.start == "sketch"):
            return self.gappy_start()
        if problem.init is not None:
            return given_start(tensor, problem)
        if self.settings.start == "sketch":
            return self.sketched_start()
        shape = core_shape(problem.ranks, tensor.shape)
        drawn: list[Any] = [
            r and self.draw(m, (tensor.shape[m], r)) for m, r in enumerate(problem.ranks)
        ]
        factors = [f if f is None else f / np.linalg.norm(f, axis=0) for f in drawn]
        core = self.draw(None, shape)
        squares = tensor.measure_energy()
        if tensor.has_gaps:  # the start fills them, so it needs the mean, or it would fit the holes
            mean = coverage.survey(tensor).mean
            squares = max(squares - tensor.count * mean**2, 1e-6 * squares)
        core *= math.sqrt(squares / np.vdot(core, project(core, gram_matrices(factors))))
        if tensor.has_gaps:
            level = max(mean, 0) if self.is_constrained(None) else mean
            for factor in (f for f in factors if f is not None):
                factor[:, 0], level = len(factor) ** -0.5, level * len(factor) ** 0.5
            core[tuple(slice(None) if f is None else 0 for f in factors)] += level
        return State(Tucker(core, factors), math.inf, exact=False)

    def sketched_start(self) -> State:
        """A model from a few passes of the default Tucker, which keeps the constraints."""
        tensor, problem = self.tensor, self.problem
        solver = SubspaceIteration(tensor, problem.ranks, problem.seed)
        state = iterate(solver, solver.tol, _SKETCH_PASSES)
        if not problem.nonnegative:
            return State(state.form, state.error, state.exact)
        model, distance = approximation(first_copy(tensor, state), problem)
        return State(model, math.sqrt(distance / (tensor.energy or 1)), exact=False)

    def gappy_start(self) -> State:
        """A few sweeps of the default, unless `init` is one. Projections take gaps for zeros."""
        default = DefaultTucker(self.tensor, self.problem)
        if self.problem.init_core is not None:
            return State(default.given(), math.inf, exact=False)
        with noting(None):
            state = iterate(default, default.tol, _GAPPY_SWEEPS)
        return State(state.form, state.error, state.exact)

    def draw(self, mode: int | None, shape: Any) -> Any:
        """Gaussian entries for a block, without their signs if it is non-negative."""
        values = self.rng(_START, 0 if mode is None else mode + 1).standard_normal(shape)
        return np.abs(values) if self.is_constrained(mode) else values

    def is_constrained(self, mode: int | None) -> bool:
        return constrained(mode, self.problem.nonnegative, self.tensor.ndim)

    def exact_sweep(self, state: State) -> State:
        steps = self.settings.inner_steps or INNER_STEPS
        # Orthonormal factors make the steps better conditioned, but are not the paper's.
        literal = self.settings.step != "line-search" or steps == 1
        model = state.carry.get("iterate", state.form) if literal else state.form

        def update(block: Block, model: Tucker) -> Array:
            return self.descend(block, steps)

        if self.tensor.has_gaps:
            return self.gappy_sweep(state, update, literal)
        error = state.error if state.exact else math.inf
        return exact_sweep(self.tensor, model, update, error, self.problem.nonnegative)

    def gappy_sweep(self, old: State, update: Update, literal: bool) -> State:
        """Its first pass measures the model that it starts from, so `iterate` is a sweep ahead."""
        tensor, modes, step = self.tensor, self.problem.nonnegative, self.step(old)
        model = old.carry.get("iterate", old.form)
        model = model if literal else orthonormalized(model, modes)
        data, norms, gains = Completion(tensor.misfit(model), model, step), [], []

        def watched(block: Block, model: Tucker) -> Array:
            value = update(block, model)
            norms.append(math.sqrt(energy(block.gradient)) / step)
            gains.append(abs(block.gain(value)) / step)
            return value

        ahead = sweep_blocks(data, model, watched)[0]
        error = math.sqrt(data.distance / (tensor.energy or 1))
        record, rose = {"gradient_norms": tuple(norms)}, old.exact and error > old.error
        if rose and "iterate" in old.carry and self.settings.step == "line-search":
            # The step was too long for these gaps. One of 1 can only fail by rounding.
            change = math.inf if step > 1 else 0.0
            return replace(old, change=change, carry={"step": max(step / 2, 1.0)}, record=record)
        change = off_plateau(relative_gain(tensor, sum(gains), error), error)
        carry = {"iterate": ahead, "step": step}
        return State(orthonormalized(model, modes), error, True, change, carry, record)

    def step(self, state: State) -> float:
        """Of the completion. The paper's step sizes are for the plain gradient."""
        if self.settings.step != "line-search":
            return 1.0
        return state.carry.get("step") or longest_step(self.tensor)

    def finish(self, state: State) -> State:
        tensor = self.tensor
        if tensor.has_gaps and state.exact and "iterate" in state.carry and tensor.meter.allows(1):
            ahead = orthonormalized(state.carry["iterate"], self.problem.nonnegative)
            return min(state, State(ahead, tensor.error(ahead)), key=lambda each: each.error)
        return scored(tensor, state)

    def descend(self, block: Block, steps: int) -> Array:
        step, nonnegative = self.settings.step, self.is_constrained(block.mode)
        if step == "line-search":
            return line_search(block, steps, nonnegative)
        low, high = (delta / math.sqrt(self.max_sweeps) for delta in self.settings.delta)
        if step != "paper":
            low = high = float(step)  # a fixed step is the only one on its interval
        rule = partial(cubic_step, low=low, high=high)
        with np.errstate(all="ignore"):
            return self.checked(block, follow(block, rule, steps, nonnegative))

    def checked(self, block: Block, value: Array) -> Array:
        """Stop while the numbers are finite if the model has grown far beyond the data."""
        if not -block.explained(value) <= _DIVERGED * self.tensor.energy:
            raise ValueError(
                f"Singleshot diverged with step={self.settings.step!r}, which is too long for "
                'this data. Shorten it, or use step="line-search".'
            )
        return value

    def sampled_sweep(
        self,
        data: Any,
        whole: Tucker,
        mode: int,
        rows: Any,
        steps: int,
        last_step: Update | None = None,
    ) -> tuple[Tucker, float, tuple[float, ...]]:
        """A sweep on `data`, the slices `rows` of `mode`. That factor's other rows stay.

        `steps` is the default for the inner steps.
        Returns the model, its squared distance to those slices before, and the gradients' norms.
        """
        settings, norms, seen = self.settings, [], []
        factor = whole.factors[mode]

        def merged(part: Tucker) -> Tucker:
            core, factors = part.core, list(part.factors)
            if factor is None:
                core = whole.core.copy()
                np.moveaxis(core, mode, 0)[rows] = np.moveaxis(part.core, mode, 0)
            else:
                factors[mode] = updated = factor.copy()
                updated[rows] = part.factors[mode]
            return Tucker(core, factors)

        def update(block: Block, part: Tucker) -> Array:
            gradient = block.gradient
            norms.append(math.sqrt(energy(gradient)))
            if block.mode is None:
                seen.append(block.explained(block.value))
            if last_step is not None and block.mode == self.last_mode:
                return last_step(block, merged(part))
            if settings.damped and settings.step == "line-search" and block.mode != mode:
                # As if the other slices were read too, and matched the model exactly.
                core, factors = merged(part)
                matrices = hessian_matrices(core, gram_matrices(factors), block.mode)
                block = block._replace(matrices=matrices)
                block = block._replace(target=block.hessian(block.value) - gradient)
            return self.descend(block, settings.inner_steps or steps)

        box = tuple(rows if m == mode else slice(None) for m in range(self.tensor.ndim))
        model = merged(sweep_blocks(data, whole.cut(box), update)[0])
        if isinstance(data, Completion):
            return model, data.distance, tuple(norm / data.step for norm in norms)
        return model, max(data.energy - seen[0], 0.0), tuple(norms)


class Inexact(Exact):
    """Sweeps read a share of the slices. An epoch is the few sweeps that reach every slice.

    States also carry `sums`, this epoch's squared distance and norm so far, and `last`, the error
    that the previous epoch met.
    """

    id = "singleshot-inexact-1"
    tol = 1e-3
    max_sweeps = 500

    def __init__(self, tensor: BlockedTensor, problem: TuckerProblem, settings: Singleshot) -> None:
        super().__init__(tensor, problem, settings)
        chosen = options.modes(settings.mode, "mode", tensor.ndim, None)
        self.mode = chosen[0] if chosen else widest_choice(tensor)
        self.slabs = slabs(tensor, self.mode, math.ceil(_SLABS_PER_DRAW / settings.fraction))
        self.count = max(1, math.floor(settings.fraction * len(self.slabs) + 1e-9))
        self.epoch = math.ceil(len(self.slabs) / self.count)

    def advance(self, state: State, number: int) -> State:
        tensor, settings = self.tensor, self.settings
        epoch, turn = divmod(number, self.epoch)
        order = self.rng(_DRAW, epoch).permutation(len(self.slabs))
        drawn = np.sort(np.roll(order, -turn * self.count)[: self.count])
        data = Slices(tensor, self.mode, [self.slabs[i] for i in drawn])
        if number and not tensor.meter.allows(2 * data.share + 2 * min(settings.closing_sweeps, 1)):
            raise OutOfPasses  # what is left is kept for the close
        model = state.carry.get("iterate", state.form)
        last_step, step = None, self.step(state) if tensor.has_gaps else 1.0
        if settings.step == "paper":
            before = tensor.error(model) ** 2 * tensor.energy / 2
            last_step = partial(self.equation_3, before, data.rows)
        read: Any = data
        if tensor.has_gaps:
            misfit = Slices(tensor.misfit(model), self.mode, data.runs)
            part: Any = take(model, {self.mode: data.rows})
            read = Completion(misfit, part, step)
        model, distance, norms = self.sampled_sweep(read, model, self.mode, data.rows, 1, last_step)

        sums = (turn and state.carry.get("sums")) or [0.0, 0.0]
        squares = data.share * tensor.energy if tensor.has_gaps else data.energy
        sums = [sums[0] + distance, sums[1] + squares]
        error = math.sqrt(sums[0] / sums[1]) if sums[1] else 0.0
        last, change = state.carry.get("last", state.error), math.inf
        if turn == self.epoch - 1:  # only whole epochs have seen the same slices
            last, change = error, off_plateau(relative_fall(last, error), error)
            if change < -self.tol and step > 1:
                step, change = max(step / 2, 1.0), math.inf
        return State(
            orthonormalized(model, self.problem.nonnegative),
            error,
            exact=False,
            change=change if settings.step == "line-search" else abs(change),
            carry={"iterate": model, "sums": sums, "last": last, "step": step},
            record={"gradient_norms": norms, "share": data.share},
        )

    def equation_3(self, before: float, rows: Array, block: Block, model: Tucker) -> Array:
        """The last factor's step, if f was `before` at the sweep's start. It reads every slice."""
        (core, factors), mode, lam = model, self.last_mode, self.settings.lam
        data: Any = self.tensor
        if data.has_gaps:
            data = Completion(data.misfit(model), model, 1.0)
        target = factor_target(data.project(without(factors, mode)), core, mode)
        matrices = hessian_matrices(core, gram_matrices(factors), mode)
        full = Block(mode, np.asarray(factors[mode]), target, matrices)
        where = rows if mode == self.mode else slice(None)
        direction = np.zeros_like(full.value)
        direction[where] = block.gradient / len(rows)
        gappy = isinstance(data, Completion)
        now = (data.distance if gappy else data.energy - full.explained(full.value)) / 2
        slope = float(np.vdot(full.gradient, direction))
        curvature = float(np.vdot(direction, full.hessian(direction)))
        high = self.max_sweeps**-self.settings.gamma
        step = cubic_step(lam * slope, lam * curvature, high / 4, high, lam * now - before + now)
        value = block.value - step * direction[where]
        return self.checked(block, np.maximum(value, 0) if self.is_constrained(mode) else value)

    def finish(self, state: State) -> State:
        """Exact sweeps mend what the samples left, and give the true error."""
        for _ in range(self.settings.closing_sweeps):
            if self.tensor.meter.allows(2):
                state = self.exact_sweep(state)
                if (state.change or 0) < self.tol:
                    break
        return super().finish(state)
