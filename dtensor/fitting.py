"""Running a solver for a user: limits, progress, callback, and the model with its report."""

import math
import os
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dtensor import options
from dtensor.blocked import BlockedTensor, Meter, OutOfPasses, Rescaled, as_blocked, serial_blas
from dtensor.io import open as open_path
from dtensor.kernels.reading import GapFound
from dtensor.models import Report, from_form, labels_of
from dtensor.progress import Progress, interactive
from dtensor.solvers.driver import Run, Solver, State, iterate
from dtensor.solvers.support import refusal

_SMALL = 2**18  # entries; "auto" reads such a tensor once and keeps it
_SINGLE_TOL = 1e-6  # float32 products cannot show a smaller change
_QUIET_SECONDS = 1.0


class ConvergenceWarning(UserWarning):
    """A fit stopped at a limit before it converged."""


@dataclass(frozen=True)
class Controls:
    """The options that every method shares."""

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

    def modes(self, value: Any, name: str) -> tuple[int, ...]:
        return options.modes(value, name, self.tensor.ndim, self.dims)

    def require(self, **needs: Any) -> None:
        """Refuse the options, and what is known of the data, that the method does not support."""
        self.needs |= {name for name, value in needs.items() if value}
        known = {"sparse input": self.tensor.is_sparse, "gaps": self.tensor.has_gaps}
        self.needs |= {name for name, value in known.items() if value}
        if reason := refusal(self.kind, self.method, self.needs):
            raise ValueError(reason)

    def run(self, make_solver: Callable[[BlockedTensor], Solver]) -> Any:
        """Fit the model. The solver is made anew if a read changes what is known of the data."""
        tensor, controls = self.tensor, self.controls
        if not 0 < (controls.tol or 0) < _SINGLE_TOL:
            tensor.allow_single()
        progress = None
        if controls.progress or (controls.progress is None and interactive()):
            quick = controls.progress is None and (tensor.source.resident or tensor.size <= _SMALL)
            progress = Progress(self.kind, _QUIET_SECONDS if quick else 0.0)
            tensor.meter.watcher = progress.reading
        model = None
        try:
            with serial_blas():
                while model is None:
                    try:
                        model = self._attempt(make_solver, progress)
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
        if model.report.stop_reason in ("max_sweeps", "max_passes"):
            warnings.warn(
                f"The fit reached {model.report.stop_reason} after {model.report.sweeps} sweeps "
                "without converging. Raise that limit, or tol.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return model

    def _attempt(
        self, make_solver: Callable[[BlockedTensor], Solver], progress: Progress | None
    ) -> Any:
        tensor, controls = self.tensor, self.controls
        if self.method == "auto" and tensor.size <= min(_SMALL, tensor.budget.room // 16):
            tensor.load()
        if tensor.has_gaps and not tensor.energy and not tensor.count:
            raise ValueError("The tensor has no observed entries: all are NaN or masked.")
        solver = make_solver(tensor)
        if controls.tol is not None:
            solver.tol = controls.tol
        solver.max_sweeps = controls.max_sweeps or solver.max_sweeps

        def after_sweep(run: Run) -> bool:
            assert run.state is not None
            if progress is not None:
                progress.swept(len(run.history), run.state.error, tensor.meter.passes)
            return bool(
                controls.callback and controls.callback(self._model(solver, run.state, run))
            )

        run = Run()
        state = iterate(solver, solver.tol, solver.max_sweeps, run, after_sweep)
        return self._model(solver, state, run)

    def _model(self, solver: Solver, state: State, run: Run) -> Any:
        names = dict.fromkeys(name for record in run.records for name in record)
        report = Report(
            method=self.method,
            stop_reason=run.stop_reason or "running",
            history=tuple(run.history),
            passes=round(self.tensor.meter.passes, 9),
            seconds=time.perf_counter() - self.began,
            error_estimate=None if state.exact else state.error,
            details={name: tuple(record.get(name) for record in run.records) for name in names},
        )
        return from_form(
            state.form.times(1 / self.tensor.scale),
            dtype=self.tensor.dtype,
            error=state.error if state.exact else None,
            report=report,
            labels=self.labels,
            orthonormal=solver.orthonormal,
        )
