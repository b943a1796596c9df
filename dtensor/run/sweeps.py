"""Running a solver for a user: its checkpoint, progress and callback, and the model."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic

from dtensor.blocked import BlockedTensor, OutOfPasses, coverage, serial_blas
from dtensor.blocked.graph import Scheduler
from dtensor.blocked.sizing import require_chunk
from dtensor.formats.canonical import from_form
from dtensor.formats.factored import M
from dtensor.formats.misfit import error_and_norm
from dtensor.formats.units import Preprocessing, fitted_data
from dtensor.objectives import settled
from dtensor.objectives.penalties import Penalties
from dtensor.run.cautions import caution
from dtensor.run.fitting import Fit
from dtensor.run.interrupts import interruptible
from dtensor.run.preprocessing import prepare
from dtensor.run.progress import sweeps_left, watching
from dtensor.run.reports import report_of
from dtensor.run.weighing import Weighing
from dtensor.solvers import strays
from dtensor.solvers.decisions import decide, noting
from dtensor.solvers.driver import Run, Solver, State, iterate, scored
from dtensor.solvers.tucker.truncation import core_shape

if TYPE_CHECKING:
    from dtensor.checkpoints import Checkpoint

_SERIAL_ALGEBRA = 2**19  # up to this, BLAS threads cost a solver more than they save


class Sweeps(Generic[M]):
    """A fit under way. `kind` is the class of its model."""

    def __init__(self, fit: Fit, problem: Any, kind: Callable[..., M]) -> None:
        self._weighing = Weighing(fit.weighting, fit.tensor, problem)
        self.fit, self.problem, self.kind = fit, self._weighing.problem, kind
        self._decisions: list[str] = []
        self._units: Preprocessing | None = None
        self._norm: float | None = None
        """Of the data before it was centred or scaled."""
        self._checkpoint: Checkpoint | None = None
        self._best: tuple[Solver, State, Run] | None = None

    def run(self) -> M:
        fit, tensor, controls = self.fit, self.fit.tensor, self.fit.controls
        with interruptible(self._best_model), noting(self._decisions), ExitStack() as stack:
            if _algebra(self.problem, tensor.shape) <= _SERIAL_ALGEBRA:  # else only in passes
                stack.enter_context(serial_blas())
            if not tensor.source.local:
                require_chunk(tensor.source, tensor.budget, Scheduler(tensor.source))
            fit.require_memory(self.problem, tensor)
            stack.enter_context(tensor.meter.keeping(self._weighing.data.source, tensor.budget))
            if controls.checkpoint is not None:
                from dtensor.checkpoints import Checkpoint  # it imports Zarr, which is slow to load

                self._checkpoint = stack.enter_context(
                    Checkpoint(controls.checkpoint, tensor, fit.settings(self.problem))
                )
                fit.began -= self._checkpoint.seconds
            quick = tensor.source.local or tensor.is_small
            self._bar = stack.enter_context(
                watching(tensor.meter, fit.kind, controls.progress, quick)
            )
            self._saved = self._checkpoint.sweep if self._checkpoint else None
            try:
                fitted = self._prepared()
                model = fitted.attempt(lambda: self._solve(*self._begin(fitted)), fit.require_gaps)
            except OutOfPasses:
                raise ValueError(
                    f"max_passes={controls.max_passes:g} ran out before "
                    f"method={fit.method.name!r} had a model. Allow more passes."
                ) from None
        caution(model, fitted.count, getattr(self.problem, "max_error", None))
        return model

    @property
    def _glimpsed(self) -> int:
        """The rank that a survey of gaps takes a glimpse for; 0 if that is of no use."""
        problem = self.problem
        if self.fit.method.name != "auto" or problem.init is not None or problem.loss:
            return 0
        return max(rank or 0 for rank in getattr(problem, "ranks", None) or [problem.rank])

    def _prepared(self) -> BlockedTensor:
        """The tensor to fit: centred and scaled, and in the precision that will do."""
        fit, weighing, saved = self.fit, self._weighing, self._saved
        tensor, survey = weighing.data, None
        if fit.center or fit.scale:
            if saved:
                tensor.has_gaps, self._norm = saved["raw_gaps"], saved.get("norm")
                self._units = saved["preprocessing"]
            else:
                # Slices of weight 0 are gaps to that pass, but not to the fit.
                rank = 0 if weighing.left_out else self._glimpsed
                prepared = prepare(tensor, fit.center, fit.scale, weighing.measured, rank)
                _, self._units, self._norm, survey = prepared
            tensor = self._units.apply(tensor)
            tensor.meter.limit -= 1  # in case of a pass for the error in the data's own units
        tensor = weighing.absorbed(tensor)
        if survey is not None:
            tensor.gaps, tensor.known_energy, glimpse = survey
            tensor.glimpse = glimpse and glimpse.through(tensor.source, weighing.data.source)
        fit.require(tensor)
        fit.choose_precision(tensor)
        tensor.takes_strays = fit.method.name == "auto" and not self.problem.loss
        return tensor

    def _begin(self, tensor: BlockedTensor) -> tuple[Solver, Run]:
        """Only the first attempt resumes. A later one has learnt that its state is of no use."""

        def choose(start: Any = None) -> Solver:
            if tensor.has_gaps:
                self.fit.require_memory(self.problem, tensor)
                coverage.survey(tensor, self._glimpsed)
            problem = self.problem if start is None else self.problem.starting_from(start)
            solver = self.fit.method.solver(tensor, problem)
            if (keeper := tensor.meter.keeper) is not None:
                with noting(None):
                    outline = solver.outline()
                keeper.reserve(outline.peak(tensor), outline.passes)
            return solver

        saved, self._saved, self._best, self._decisions[:] = self._saved, None, None, []
        if self._checkpoint and saved:
            return self._checkpoint.resume(tensor, choose)
        if self.fit.method.name == "auto":
            tensor.load()
        if tensor.is_loaded:
            decide("The tensor is small, so a copy of it is kept.")
        return self._checkpoint.start(tensor, choose) if self._checkpoint else (choose(), Run())

    def _solve(self, solver: Solver, run: Run) -> M:
        controls = self.fit.controls
        solver.tol = solver.tol if controls.tol is None else controls.tol
        solver.max_sweeps = controls.max_sweeps or solver.max_sweeps
        self._decisions[:] = run.decisions or self._decisions
        run.decisions = self._decisions
        if run.state is not None:
            self._best = solver, run.state, run
        if run.stop_reason != "converged":  # the limit that ended a resumed run may be higher now
            ended = run.state is not None and len(run.history) >= solver.max_sweeps
            run.stop_reason = "max_sweeps" if ended else None
        state = iterate(
            solver, solver.tol, solver.max_sweeps, run, lambda run: self._swept(solver, run)
        )
        state = self._weighing.sharpened(solver.tensor, state)
        if self._units is not None:
            self.fit.tensor.meter.limit += 1
        model = self._model(solver, state, run, measure=True)
        if self._checkpoint is not None:
            self._checkpoint.confirm(solver.tensor)
        return model

    def _swept(self, solver: Solver, run: Run) -> bool:
        """Keep and show a sweep's result. Returns whether the callback wants to stop."""
        fit, state, sweeps, meter = self.fit, run.state, len(run.history), self.fit.tensor.meter
        assert state is not None
        # Under another loss the error may rise as the fit improves.
        if self._best is None or self.problem.loss or state.error <= self._best[1].error:
            self._best = solver, state, run
        if self._checkpoint is not None:
            self._checkpoint.keep(
                solver,
                run,
                raw_gaps=self._weighing.data.has_gaps,
                preprocessing=self._units,
                norm=self._norm,
            )
        if self._bar is not None:
            most = min(solver.max_sweeps / sweeps, meter.limit / (meter.passes or 1)) - 1
            left = sweeps_left(run.history, solver.tol, round(most * sweeps))
            name = f"error of {fitted_data(self._units)}" if self._units else "error"
            self._bar.swept(sweeps, state.error, meter.passes, left, name)
        if fit.controls.callback is None:
            return False
        # The default methods always give a callback the error that the result would have.
        state = scored(solver.tensor, state) if fit.method.name == "auto" else state
        measure = state.exact and meter.allows(bool(fit.scale) or self._norm is None)
        return bool(fit.controls.callback(self._model(solver, state, run, measure)))

    def _best_model(self) -> M | None:
        if self._best is None:
            return None
        solver, state, run = self._best
        return self._model(solver, state, replace(run, stop_reason="interrupted"), measure=False)

    def _model(self, solver: Solver, state: State, run: Run, measure: bool) -> M:
        """To `measure` the error in the data's own units may take a pass, if that was scaled."""
        fit, tensor = self.fit, solver.tensor
        state, squares = strays.observed(tensor, state)
        report = self._weighing.reported(report_of(fit, solver, state, run, squares))
        penalties = getattr(self.problem, "penalties", Penalties())
        model = from_form(
            self.kind,
            self._weighing.restored(state.form.times(1 / tensor.scale), solver.orthonormal),
            dtype=fit.tensor.dtype,
            orthonormal=solver.orthonormal,
            signed={*penalties.constraints, *penalties.fixed},
            ordered=not penalties.ordered,
            error=state.error if report.error_estimate is None else None,
            report=report,
            labels=fit.labels,
            preprocessing=self._units,
            unobserved=(*coverage.unobserved(tensor), *self._weighing.left_out),
            weighting=fit.weighting.kept(tensor.shape),
            nonnegative=self.problem.nonnegative,
            loss=settled(self.problem.loss, state.record),
        )
        if penalties.shaped:
            vars(model).update(penalties.presented(model.form)._asdict())  # type: ignore[arg-type]
        if self._units is None or not measure:
            return model
        if (norm := self._norm) is not None and state.exact and not fit.scale:
            # Centring moves the data and the model alike, so their distance is already known.
            model.error = (
                state.error
                * math.sqrt(squares or tensor.measure_energy())
                / tensor.scale
                / (norm or 1)
            )
        else:
            model.error, norm = error_and_norm(model, self._weighing.measured(self._weighing.data))
        norm *= math.sqrt(fit.weighting.peak)
        model.report = replace(report, passes=tensor.meter.reads, error_estimate=None, norm=norm)
        return model


def _algebra(problem: Any, shape: tuple[int, ...]) -> int:
    """The size of a solver's own products: its core, or the work on a long factor."""
    if getattr(problem, "max_error", None) is not None:
        return math.prod(shape)  # the ranks may be any
    ranks = getattr(problem, "ranks", None) or [min(problem.rank, n) for n in shape]
    core = math.prod(core_shape(ranks, shape))
    return max(core, *(n * r**2 // 16 for r, n in zip(ranks, shape) if r))
