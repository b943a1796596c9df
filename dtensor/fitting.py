"""Running a solver for a user: limits, progress, callback, checkpoint, and the model."""

import math
import os
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from dtensor import coverage, options
from dtensor.blocked import BlockedTensor, Meter, OutOfPasses, Rescaled, as_blocked, serial_blas
from dtensor.blocked.graph import Scheduler
from dtensor.blocked.sizing import require_chunk
from dtensor.interrupts import interruptible
from dtensor.io import open as open_path
from dtensor.kernels.products import Array
from dtensor.kernels.reading import GapFound
from dtensor.models import Report, from_form, labels_of
from dtensor.models.misfit import relative, squared_errors
from dtensor.preprocessing import Preprocessing, prepare
from dtensor.progress import Progress, interactive, sweeps_left
from dtensor.solvers.driver import Run, Solver, State, iterate
from dtensor.solvers.support import refusal

if TYPE_CHECKING:
    from dtensor.checkpoints import Checkpoint

_SMALL = 2**18  # entries; "auto" reads such a tensor once and keeps it
_SINGLE_TOL = 1e-6  # float32 products cannot show a smaller change
_SERIAL_ALGEBRA = 2**19  # up to this, BLAS threads cost a solver more than they save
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
    checkpoint: str | os.PathLike[str] | None = None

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
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise TypeError(f"checkpoint must be a path or a URL, not {self.checkpoint!r}.")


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
        if reason := refusal(self.kind, self.method, self.needs):
            raise ValueError(reason)

    def run(self, choose: Callable[..., Solver], problem: Any, settings: Any) -> Any:
        """Fit the model, with the solver that `choose` gives for the problem and the settings."""
        controls, tensor = self.controls, self.tensor
        self.problem = problem
        with interruptible(self._best_model), ExitStack() as stack:
            if _algebra(problem, tensor.shape) <= _SERIAL_ALGEBRA:  # else only passes limit BLAS
                stack.enter_context(serial_blas())
            if not tensor.source.local:
                require_chunk(tensor.source, tensor.budget, Scheduler(tensor.source))
            if controls.checkpoint is not None:
                from dtensor.checkpoints import Checkpoint

                # max_sweeps and max_passes are left out, so that a rerun may raise them.
                own = {name: getattr(controls, name) for name in ("tol", "seed")}
                own |= {"memory": options.memory_bytes(controls.memory), "model": self.kind}
                own |= {"method": self.method, "center": self.center, "scale": self.scale}
                checkpoint = Checkpoint(
                    controls.checkpoint, tensor, own | {"problem": problem, "settings": settings}
                )
                self.checkpoint = stack.enter_context(checkpoint)
                self.began -= checkpoint.seconds
            if controls.progress or (controls.progress is None and interactive()):
                quick = (tensor.source.local or tensor.size <= _SMALL) and not controls.progress
                self.progress = progress = Progress(self.kind, _QUIET_SECONDS if quick else 0)
                tensor.meter.watcher = progress.reading
                stack.push(lambda kind, *_: progress.close(finished=kind is None))
            try:
                model = self._fit(lambda tensor: choose(tensor, problem, self.method, settings))
            except OutOfPasses:
                raise ValueError(
                    f"max_passes={controls.max_passes:g} ran out before method={self.method!r} "
                    "had a model. Allow more passes."
                ) from None
        self._warn(model)
        return model

    def _fit(self, choose: Callable[[BlockedTensor], Solver]) -> Any:
        saved = self.checkpoint.sweep if self.checkpoint else None
        tensor = self._prepared(saved)
        while True:
            # A read can change what is known of the data. Then the fit starts again.
            try:
                if saved:
                    sweep, saved = saved, None
                    return self._solve(*self._resumed(tensor, choose, sweep))
                self._survey(tensor)
                self._at_choice = self._knowledge(tensor)
                return self._solve(choose(tensor), Run())
            except Rescaled:
                pass
            except GapFound as gap:
                if reason := refusal(self.kind, self.method, self.needs | {"gaps"}):
                    raise ValueError(f"{gap} {reason}") from None
                tensor.accept_gaps()
            self._best = None

    def _prepared(self, saved: dict[str, Any] | None) -> BlockedTensor:
        """The tensor to fit: centred and scaled, and in the precision that will do."""
        tensor = self.tensor
        if self.center or self.scale:
            if saved:
                tensor.has_gaps, self.preprocessing = saved["raw_gaps"], saved["preprocessing"]
                tensor = saved["preprocessing"].apply(tensor)
            else:
                tensor, self.preprocessing = prepare(tensor, self.center, self.scale)
            self.require()
            tensor.meter.limit -= 1  # for the error in the data's own units
        self.choose_precision(tensor)
        return tensor

    def choose_precision(self, tensor: BlockedTensor) -> None:
        if not 0 < (self.controls.tol or 0) < _SINGLE_TOL:
            tensor.allow_single()

    def _survey(self, tensor: BlockedTensor) -> None:
        if tensor.has_gaps:
            if not tensor.energy and not tensor.count:
                raise ValueError("The tensor has no observed entries: all are NaN or masked.")
            self.unobserved = coverage.unobserved(tensor)
        elif self.method == "auto" and tensor.size <= min(_SMALL, tensor.budget.room // 16):
            tensor.load()

    @staticmethod
    def _knowledge(tensor: BlockedTensor) -> dict[str, Any]:
        return {"tensor": tensor.knowledge(), "passes": tensor.meter.passes}

    def _saved(self, solver: Solver, run: Run) -> dict[str, Any]:
        """All that `_prepared` and `_resumed` need to carry on after this sweep."""
        return {
            "run": replace(run, history=list(run.history), records=list(run.records)),
            "solver": type(solver).__name__,
            "at_choice": self._at_choice,
            "now": self._knowledge(solver.tensor),
            "raw_gaps": self.tensor.has_gaps,
            "preprocessing": self.preprocessing,
            "unobserved": self.unobserved,
        }

    def _resumed(
        self, tensor: BlockedTensor, choose: Callable[..., Solver], saved: dict[str, Any]
    ) -> tuple[Solver, Run]:
        """The solver as it was first chosen, and the tensor as the last sweep left it."""
        assert self.checkpoint is not None
        self.unobserved, self._at_choice = saved["unobserved"], saved["at_choice"]

        def learn(knowledge: dict[str, Any]) -> None:
            tensor.learn(knowledge["tensor"])
            tensor.meter.passes = knowledge["passes"]

        with tensor.meter.unrecorded():
            learn(saved["at_choice"])
        solver = choose(tensor)
        learn(saved["now"])
        if type(solver).__name__ != saved["solver"]:
            raise self.checkpoint.refusal("other settings: its max_passes led to another method")
        run = saved["run"]
        history, records = list(run.history), list(run.records)
        return solver, Run(run.state, history, records, run.stop_reason)

    def _solve(self, solver: Solver, run: Run) -> Any:
        controls, meter, checkpoint = self.controls, self.tensor.meter, self.checkpoint
        if controls.tol is not None:
            solver.tol = controls.tol
        solver.max_sweeps = controls.max_sweeps or solver.max_sweeps
        if run.state is not None:
            self._best = solver, run.state, run
            if run.stop_reason != "converged":
                run.stop_reason = "max_sweeps" if len(run.history) >= solver.max_sweeps else None

        def after_sweep(run: Run) -> bool:
            state, sweeps = run.state, len(run.history)
            assert state is not None
            if self._best is None or state.error <= self._best[1].error:
                self._best = solver, state, run
            if checkpoint is not None:
                checkpoint.swept(self._saved(solver, run))
            if self.progress is not None:
                most = min(solver.max_sweeps / sweeps, meter.limit / (meter.passes or 1)) - 1
                left = sweeps_left(run.history, solver.tol, round(most * sweeps))
                self.progress.swept(sweeps, state.error, meter.passes, left)
            if controls.callback is None:
                return False
            return bool(controls.callback(self._model(solver, state, run)))

        state = iterate(solver, solver.tol, solver.max_sweeps, run, after_sweep)
        model = self._model(solver, state, run)
        if self.preprocessing is not None:
            meter.limit += 1
            (distance,), (energy,), unit = squared_errors(model, self.tensor, [()])
            model.error = relative(distance, energy).item()
            norm = math.sqrt(energy.item()) / unit
            model.report = replace(
                model.report, passes=meter.passes, error_estimate=None, norm=norm
            )
        if checkpoint is not None and checkpoint.finished:  # so nothing has been read
            with meter.unrecorded():
                solver.tensor.confirm()
        return model

    def _best_model(self) -> Any:
        if self._best is None:
            return None
        solver, state, run = self._best
        return self._model(solver, state, replace(run, stop_reason="interrupted"))

    def _model(self, solver: Solver, state: State, run: Run) -> Any:
        names = dict.fromkeys(name for record in run.records for name in record)
        exact = state.exact and self.preprocessing is None
        energy = solver.tensor.known_energy if solver.projects or solver.tensor.has_gaps else None
        report = Report(
            method=self.method,
            stop_reason=run.stop_reason or "running",
            history=tuple(run.history),
            passes=round(self.tensor.meter.passes, 9),
            seconds=time.perf_counter() - self.began,
            error_estimate=None if exact else state.error,
            norm=None if energy is None else math.sqrt(energy) / solver.tensor.scale,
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


def _algebra(problem: Any, shape: tuple[int, ...]) -> int:
    """The size of a solver's own products: its core, or the work on a long factor."""
    ranks = getattr(problem, "ranks", None) or [min(problem.rank, n) for n in shape]
    core = math.prod(r or n for r, n in zip(ranks, shape))
    return max(core, *(n * r**2 // 16 for r, n in zip(ranks, shape) if r))
