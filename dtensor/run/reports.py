"""A solver's run as a report, in the units of the tensor that it was given."""

import math

from dtensor.formats.report import Report, Start
from dtensor.run.fitting import Fit
from dtensor.solvers.driver import Run, Solver, State


def report_of(fit: Fit, solver: Solver, state: State, run: Run, squares: float | None) -> Report:
    """`squares` is the squared norm of the observed entries."""
    tensor, unit = solver.tensor, solver.tensor.scale
    objective = state.objective
    if objective is None and squares is not None:
        objective = state.error**2 * squares
    objective = objective / unit / unit if objective is not None and state.exact else None
    starts = [Start(each / unit / unit, match) for each, match in run.starts]
    if starts and objective is not None:  # the best has gone on since they were compared
        best = min(starts).objective * (1 + 1e-6)
        starts = [Start(objective, s.match) if s.objective <= best else s for s in starts]
    has_norm = solver.projects or tensor.has_gaps or tensor.strays is not None
    names = dict.fromkeys(name for record in run.records for name in record)
    return Report(
        method=fit.method.name,
        stop_reason=run.stop_reason or "running",
        history=tuple(run.history),
        passes=round(fit.tensor.meter.reads, 9),
        seconds=fit.seconds,
        error_estimate=None if state.exact and not (fit.center or fit.scale) else state.error,
        norm=math.sqrt(squares) / unit if has_norm and squares is not None else None,
        projection=solver.projects and state.exact and tensor.strays is None,
        details={name: tuple(record.get(name) for record in run.records) for name in names},
        objective=objective,
        starts=tuple(starts),
        decisions=tuple(run.decisions),
    )
