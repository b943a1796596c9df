"""Running a solver for a user: limits, progress, callback, and the model with its report."""

import math
import os
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dtensor import coverage, options
from dtensor.blocked import BlockedTensor, Meter, OutOfPasses, Rescaled, as_blocked, serial_blas
from dtensor.io import open as open_path
from dtensor.kernels.products import Array
from dtensor.kernels.reading import GapFound
from dtensor.models import Report, from_form, labels_of
from dtensor.models.misfit import relative, squared_errors
from dtensor.preprocessing import Preprocessing, prepare
from dtensor.progress import Progress, interactive
from dtensor.solvers.driver import Run, Solver, State, iterate
from dtensor.solvers.support import refusal

_SMALL = 2**18  # entries; "auto" reads such a tensor once and keeps it
_SINGLE_TOL = 1e-6  # float32 products cannot show a smaller change
_QUIET_SECONDS = 1.0


class ConvergenceWarning(UserWarning):
    """A fit stopped at a limit before it converged."""


class UnobservedWarning(UserWarning):
    """Some slices or fibres had no observation, so the model gives NaN there."""


@dataclass(frozen=True)
class Controls:
    """The options that every method shares."""

    center: Any
    scale: Any
    tol: float | None
    max_sweeps: int | None
    max_passes: float | None
    seed: int
    memory: int | str | None
    progress: bool | None
    callback: Callable[[Any], Any] | None

    def __post_init__(self) -> None:
        options.integer(self.seed, "seed", 0)
        if self.tol is not None:
            options.number(self.tol, "tol")
        if self.max_sweeps is not None:
            options.integer(self.max_sweeps, "max_sweeps")
        if self.max_passes is not None:
            options.number(self.max_passes, "max_passes", 1)
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"callback must be a function of the model, not {self.callback!r}.")


class Fit:
    """One call of `tucker` or `cp`."""

    def __init__(self, x: Any, kind: str, method: str, controls: Controls) -> None:
        self.began = time.perf_counter()
        self.kind, self.method, self.controls = kind, method, controls
        x = open_path(x) if isinstance(x, str | os.PathLike) else x
        meter = Meter(controls.max_passes or math.inf)
        self.tensor = as_blocked(x, options.memory_bytes(controls.memory), meter)
        self.tensor.name = kind
        self.needs: set[str] = set()
        self.labels = labels_of(x)
        self.dims = None if self.labels is None else self.labels.dims
        self.center = self.modes(controls.center, "center")
        self.scale = self.modes(controls.scale, "scale")
        self.preprocessing: Preprocessing | None = None
        self.unobserved: tuple[Array, ...] = ()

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
        if reason := refusal(self.kind, self.method, self.needs):
            raise ValueError(reason)

    def run(self, choose: Callable[..., Solver], problem: Any, settings: Any) -> Any:
        """Fit the model, with the solver that `choose` gives for the problem and the settings."""
        controls, meter = self.controls, self.tensor.meter
        self.problem = problem
        progress = None
        if controls.progress or (controls.progress is None and interactive()):
            quick = self.tensor.source.local or self.tensor.size <= _SMALL
            progress = Progress(self.kind, _QUIET_SECONDS if quick and not controls.progress else 0)
            meter.watcher = progress.reading
        model = None
        try:
            with serial_blas():
                tensor = self._prepared()
                while model is None:
                    # A read can change what is known of the data. Then the fit starts again.
                    try:
                        self._survey(tensor)
                        solver = choose(tensor, problem, self.method, settings)
                        model = self._solve(solver, progress)
                    except Rescaled:
                        continue
                    except GapFound as gap:
                        if reason := refusal(self.kind, self.method, self.needs | {"gaps"}):
                            raise ValueError(f"{gap} {reason}") from None
                        tensor.accept_gaps()
        except OutOfPasses:
            raise ValueError(
                f"max_passes={controls.max_passes:g} ran out before method={self.method!r} had a "
                "model. Allow more passes."
            ) from None
        finally:
            if progress is not None:
                progress.close(finished=model is not None)
        self._warn(model)
        return model

    def _prepared(self) -> BlockedTensor:
        """The tensor to fit: centred and scaled, and in the precision that will do."""
        tensor = self.tensor
        if self.center or self.scale:
            tensor, self.preprocessing = prepare(tensor, self.center, self.scale)
            self.require()
            tensor.meter.limit -= 1  # for the error in the data's own units
        if not 0 < (self.controls.tol or 0) < _SINGLE_TOL:
            tensor.allow_single()
        return tensor

    def _survey(self, tensor: BlockedTensor) -> None:
        if tensor.has_gaps:
            if not tensor.energy and not tensor.count:
                raise ValueError("The tensor has no observed entries: all are NaN or masked.")
            self.unobserved = coverage.unobserved(tensor)
        elif self.method == "auto" and tensor.size <= min(_SMALL, tensor.budget.room // 16):
            tensor.load()

    def _solve(self, solver: Solver, progress: Progress | None) -> Any:
        controls, meter = self.controls, self.tensor.meter
        if controls.tol is not None:
            solver.tol = controls.tol
        solver.max_sweeps = controls.max_sweeps or solver.max_sweeps

        def after_sweep(run: Run) -> bool:
            assert run.state is not None
            if progress is not None:
                progress.swept(len(run.history), run.state.error, meter.passes)
            if controls.callback is None:
                return False
            return bool(controls.callback(self._model(solver, run.state, run)))

        run = Run()
        state = iterate(solver, solver.tol, solver.max_sweeps, run, after_sweep)
        model = self._model(solver, state, run)
        if self.preprocessing is not None:
            meter.limit += 1
            (distance,), (energy,), _ = squared_errors(model, self.tensor, [()])
            model.error = relative(distance, energy).item()
            model.report = replace(model.report, passes=meter.passes, error_estimate=None)
        return model

    def _model(self, solver: Solver, state: State, run: Run) -> Any:
        names = dict.fromkeys(name for record in run.records for name in record)
        exact = state.exact and self.preprocessing is None
        report = Report(
            method=self.method,
            stop_reason=run.stop_reason or "running",
            history=tuple(run.history),
            passes=round(self.tensor.meter.passes, 9),
            seconds=time.perf_counter() - self.began,
            error_estimate=None if exact else state.error,
            norm=math.sqrt(solver.tensor.energy) / solver.tensor.scale if solver.projects else None,
            projection=solver.projects and state.exact,
            details={name: tuple(record.get(name) for record in run.records) for name in names},
        )
        return from_form(
            state.form.times(1 / solver.tensor.scale),
            dtype=self.tensor.dtype,
            error=state.error if exact else None,
            report=report,
            labels=self.labels,
            orthonormal=solver.orthonormal,
            preprocessing=self.preprocessing,
            unobserved=self.unobserved,
            nonnegative=self.problem.nonnegative,
        )

    def _warn(self, model: Any) -> None:
        if model.report.stop_reason in ("max_sweeps", "max_passes"):
            warnings.warn(
                f"The fit reached {model.report.stop_reason} after {model.report.sweeps} sweeps "
                "without converging. Raise that limit, or tol.",
                ConvergenceWarning,
                stacklevel=4,
            )
        if self.unobserved:
            warnings.warn(
                coverage.message(self.unobserved, self.dims), UnobservedWarning, stacklevel=4
            )
