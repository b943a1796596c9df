"""Running a solver for a user: its limits, progress and callback, and the model."""

import math
import os
import time
import warnings
from contextlib import ExitStack
from dataclasses import is_dataclass, replace
from typing import TYPE_CHECKING, Any

from dtensor import options
from dtensor.blocked import BlockedTensor, Meter, OutOfPasses, as_blocked, coverage, serial_blas
from dtensor.blocked.graph import Scheduler
from dtensor.blocked.sizing import require_chunk
from dtensor.formats.misfit import relative, squared_errors
from dtensor.io import opened
from dtensor.kernels.reading import GapFound
from dtensor.models import Preprocessing, Report, from_form, labels_of
from dtensor.objectives.penalties import Penalties
from dtensor.run.interrupts import interruptible
from dtensor.run.preprocessing import prepare
from dtensor.run.progress import Progress, sweeps_left, watching
from dtensor.solvers import methods
from dtensor.solvers.decisions import decide, noting
from dtensor.solvers.driver import Run, Solver, State, iterate, scored
from dtensor.solvers.tucker.truncation import core_shape

if TYPE_CHECKING:
    from dtensor.checkpoints import Checkpoint

_SINGLE_TOL = 1e-6  # float32 products cannot show a smaller change
_SERIAL_ALGEBRA = 2**19  # up to this, BLAS threads cost a solver more than they save


class ConvergenceWarning(UserWarning):
    """A fit stopped at a limit before it converged."""


class UnobservedWarning(UserWarning):
    """Some slices or fibres had no observation, so the model gives NaN there."""


class OverfitWarning(UserWarning):
    """A model is larger than its data, or predicts held-out entries no better than their mean."""


class Fit:
    """One call of `tucker` or `cp`."""

    def __init__(self, x: Any, kind: str, method: Any, controls: options.Controls) -> None:
        self.began = time.perf_counter()
        self.kind, self.method, self.controls = kind, methods.find(kind, method), controls
        self.seed = options.seed(controls.seed)
        self.decisions: list[str] = []
        x = opened(x)
        meter = Meter(controls.max_passes or math.inf)
        self.tensor = as_blocked(x, options.memory_bytes(controls.memory), meter)
        self.tensor.name = kind
        self.needs: set[str] = set()
        self.labels = labels_of(x)
        self.dims = None if self.labels is None else self.labels.dims
        self.center = self.modes(controls.center, "center")
        self.scale = self.modes(controls.scale, "scale")
        self.preprocessing: Preprocessing | None = None
        self.norm: float | None = None
        """Of the data before it was centred or scaled."""
        self.checkpoint: Checkpoint | None = None
        self.progress: Progress | None = None
        self._best: tuple[Solver, State, Run] | None = None

    def modes(self, value: Any, name: str) -> tuple[int, ...]:
        return options.modes(value, name, self.tensor.ndim, self.dims)

    def require(self, **needs: Any) -> None:
        """Refuse the options, and what is known of the data, that the method does not support."""
        self.needs |= {name for name, value in needs.items() if value}
        known = {
            "sparse input": self.tensor.is_sparse,
            "gaps": self.tensor.has_gaps,
            "scale": self.scale,
        }
        self.needs |= {name for name, value in known.items() if value}
        if reason := methods.refusal(self.kind, self.method, self.needs):
            raise ValueError(reason)

    def run(self, problem: Any) -> Any:
        controls, tensor = self.controls, self.tensor
        self.problem = problem
        with interruptible(self._best_model), noting(self.decisions), ExitStack() as stack:
            if _algebra(problem, tensor.shape) <= _SERIAL_ALGEBRA:  # else only passes limit BLAS
                stack.enter_context(serial_blas())
            if not tensor.source.local:
                require_chunk(tensor.source, tensor.budget, Scheduler(tensor.source))
            if controls.checkpoint is not None:
                self.checkpoint = stack.enter_context(self._checkpoint(controls.checkpoint))
                self.began -= self.checkpoint.seconds
            quick = tensor.source.local or tensor.is_small
            self.progress = stack.enter_context(
                watching(tensor.meter, self.kind, controls.progress, quick)
            )
            try:
                model = self._fit()
            except OutOfPasses:
                raise ValueError(
                    f"max_passes={controls.max_passes:g} ran out before "
                    f"method={self.method.name!r} had a model. Allow more passes."
                ) from None
        self._warn(model)
        return model

    def _checkpoint(self, path: str | os.PathLike[str]) -> "Checkpoint":
        from dtensor.checkpoints import Checkpoint

        # max_sweeps and max_passes are left out, so that a rerun may raise them.
        own = {"tol": self.controls.tol, "nonnegative": self.problem.nonnegative}
        settings = self.method if is_dataclass(self.method) else None
        problem = (
            self.problem if self.controls.seed is not None else replace(self.problem, seed=None)
        )
        own |= {"memory": options.memory_bytes(self.controls.memory), "model": self.kind}
        own |= {"method": self.method.name, "center": self.center, "scale": self.scale}
        return Checkpoint(path, self.tensor, own | {"problem": problem, "settings": settings})

    def _fit(self) -> Any:
        checkpoint = self.checkpoint
        saved = checkpoint.sweep if checkpoint else None
        tensor = self._prepared(saved)

        def choose(start: Any = None) -> Solver:
            if tensor.has_gaps:
                coverage.survey(tensor)
            problem = self.problem if start is None else self.problem.starting_from(start)
            return self.method.solver(tensor, problem)

        def solve() -> Any:
            nonlocal saved
            self._best, self.decisions[:] = None, []
            if checkpoint and saved:
                saved = None
                return self._solve(*checkpoint.resume(tensor, choose))
            if self.method.name == "auto":
                tensor.load()
            if tensor.is_loaded:
                decide("The tensor is small, so it is read once and kept.")
            return self._solve(
                *checkpoint.start(tensor, choose) if checkpoint else (choose(), Run())
            )

        def check(gap: GapFound) -> None:
            if reason := methods.refusal(self.kind, self.method, self.needs | {"gaps"}):
                raise ValueError(f"{gap} {reason}") from None

        return tensor.attempt(solve, check)

    def _prepared(self, saved: dict[str, Any] | None) -> BlockedTensor:
        """The tensor to fit: centred and scaled, and in the precision that will do."""
        tensor = self.tensor
        if self.center or self.scale:
            if saved:
                tensor.has_gaps, self.norm = saved["raw_gaps"], saved.get("norm")
                self.preprocessing = saved["preprocessing"]
                tensor = saved["preprocessing"].apply(tensor)
            else:
                tensor, self.preprocessing, self.norm = prepare(tensor, self.center, self.scale)
            self.require()
            tensor.meter.limit -= 1  # in case of a pass for the error in the data's own units
        self.choose_precision(tensor)
        return tensor

    def choose_precision(self, tensor: BlockedTensor) -> None:
        if not 0 < (self.controls.tol or 0) < _SINGLE_TOL:
            tensor.allow_single()

    def _solve(self, solver: Solver, run: Run) -> Any:
        controls, meter, checkpoint = self.controls, self.tensor.meter, self.checkpoint
        if controls.tol is not None:
            solver.tol = controls.tol
        solver.max_sweeps = controls.max_sweeps or solver.max_sweeps
        self.decisions[:] = run.decisions or self.decisions
        run.decisions = self.decisions
        if run.state is not None:
            self._best = solver, run.state, run
        if run.stop_reason != "converged":
            ended = run.state is not None and len(run.history) >= solver.max_sweeps
            run.stop_reason = "max_sweeps" if ended else None

        def after_sweep(run: Run) -> bool:
            state, sweeps = run.state, len(run.history)
            assert state is not None
            if self._best is None or state.error <= self._best[1].error:
                self._best = solver, state, run
            if checkpoint is not None:
                found = {name: vars(self)[name] for name in ("preprocessing", "norm")}
                checkpoint.keep(solver, run, raw_gaps=self.tensor.has_gaps, **found)
            if self.progress is not None:
                most = min(solver.max_sweeps / sweeps, meter.limit / (meter.passes or 1)) - 1
                left = sweeps_left(run.history, solver.tol, round(most * sweeps))
                self.progress.swept(sweeps, state.error, meter.passes, left, self._error_name())
            if controls.callback is None:
                return False
            # The default methods always give a callback the error that the result would have.
            state = scored(solver.tensor, state) if self.method.name == "auto" else state
            model = self._model(solver, state, run)
            if self.preprocessing is not None and state.exact and meter.allows(bool(self.scale)):
                self._in_own_units(model, solver.tensor, state)
            return bool(controls.callback(model))

        state = iterate(solver, solver.tol, solver.max_sweeps, run, after_sweep)
        model, self.observations = self._model(solver, state, run), solver.tensor.count
        if self.preprocessing is not None:
            meter.limit += 1
            self._in_own_units(model, solver.tensor, state)
        if checkpoint is not None:
            checkpoint.confirm(solver.tensor)
        return model

    def _error_name(self) -> str:
        done = ["centred"] * bool(self.center) + ["scaled"] * bool(self.scale)
        return f"error of the {' and '.join(done)} data" if done else "error"

    def _in_own_units(self, model: Any, fitted: BlockedTensor, state: State) -> None:
        """Give a model of the centred and scaled tensor its error on the data as it came."""
        if (norm := self.norm) is not None and state.exact and not self.scale:
            # Centring moves the data and the model alike, so their distance is already known.
            model.error = state.error * math.sqrt(fitted.energy) / fitted.scale / (norm or 1)
        else:
            (distance,), (energy,), unit = squared_errors(model, self.tensor, [()])
            model.error, norm = relative(distance, energy).item(), math.sqrt(energy.item()) / unit
        passes = fitted.meter.passes
        model.report = replace(model.report, passes=passes, error_estimate=None, norm=norm)

    def _best_model(self) -> Any:
        if self._best is None:
            return None
        solver, state, run = self._best
        return self._model(solver, state, replace(run, stop_reason="interrupted"))

    def _model(self, solver: Solver, state: State, run: Run) -> Any:
        names = dict.fromkeys(name for record in run.records for name in record)
        exact = state.exact and self.preprocessing is None
        energy = solver.tensor.known_energy if solver.projects or solver.tensor.has_gaps else None
        tensor, unit = solver.tensor, solver.tensor.scale
        objective = state.objective
        if objective is None and tensor.known_energy is not None:
            objective = state.error**2 * tensor.known_energy
        objective = objective / unit / unit if objective is not None and state.exact else None
        starts = [(each / unit / unit, match) for each, match in run.starts]
        if starts and objective is not None:  # the best has gone on since they were compared
            best = min(starts)[0]
            starts = [(objective if each <= best * (1 + 1e-6) else each, m) for each, m in starts]
        penalties = getattr(self.problem, "penalties", Penalties())
        report = Report(
            method=self.method.name,
            stop_reason=run.stop_reason or "running",
            history=tuple(run.history),
            passes=round(self.tensor.meter.passes, 9),
            seconds=time.perf_counter() - self.began,
            error_estimate=None if exact else state.error,
            norm=None if energy is None else math.sqrt(energy) / solver.tensor.scale,
            projection=solver.projects and state.exact,
            details={name: tuple(record.get(name) for record in run.records) for name in names},
            objective=objective,
            starts=tuple(starts),  # type: ignore[arg-type]
            decisions=tuple(run.decisions),
        )
        return from_form(
            state.form.times(1 / solver.tensor.scale),
            dtype=self.tensor.dtype,
            error=state.error if exact else None,
            report=report,
            labels=self.labels,
            orthonormal=solver.orthonormal,
            preprocessing=self.preprocessing,
            unobserved=tensor.gaps.unobserved if tensor.gaps else (),
            nonnegative=self.problem.nonnegative,
            signed={*penalties.constraints, *penalties.fixed},
            ordered=not penalties.fixed,
        )

    def _warn(self, model: Any) -> None:
        if model.report.stop_reason in ("max_sweeps", "max_passes"):
            warnings.warn(
                f"The fit reached {model.report.stop_reason} after {model.report.sweeps} sweeps "
                "without converging. Raise that limit, or tol.",
                ConvergenceWarning,
                stacklevel=4,
            )
        if model.unobserved:
            warnings.warn(
                coverage.message(model.unobserved, self.dims), UnobservedWarning, stacklevel=4
            )
        ratio, count = model.report.details.get("held_out_over_mean", [0])[0], self.observations
        if ratio and ratio >= 1:
            warnings.warn(
                f"The model predicts held-out entries no better than their mean: its error on them "
                f"is {ratio:.2f} times the mean's. Do not trust its fills; try a lower rank.",
                OverfitWarning,
                stacklevel=4,
            )
        elif model.size > count:
            warnings.warn(
                f"The model has {model.size:,} numbers, and the data only {count:,}. It compresses "
                "nothing, and its components may mean nothing. Lower the rank.",
                OverfitWarning,
                stacklevel=4,
            )


def _algebra(problem: Any, shape: tuple[int, ...]) -> int:
    """The size of a solver's own products: its core, or the work on a long factor."""
    ranks = getattr(problem, "ranks", None) or [min(problem.rank, n) for n in shape]
    core = math.prod(core_shape(ranks, shape))
    return max(core, *(n * r**2 // 16 for r, n in zip(ranks, shape) if r))
