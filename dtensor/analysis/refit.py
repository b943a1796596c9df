"""The best Tucker core for given factors and new data."""

from typing import Any

import numpy as np

from dtensor.analysis import weighted
from dtensor.analysis.diagnostics import score
from dtensor.blocked import serial_blas
from dtensor.formats.factored import M
from dtensor.formats.report import Report
from dtensor.formats.units import times_rows
from dtensor.kernels.forms import Tucker, in_double
from dtensor.solvers.driver import State, assess
from dtensor.solvers.tucker.gappy_core import gappy_core
from dtensor.solvers.tucker.nonnegative import best_core


def refit_core(model: M, x: Any, nonnegative: bool) -> M:
    """See `TuckerModel.refit_core`."""
    if not isinstance(nonnegative, bool | np.bool_):
        raise TypeError(f"nonnegative must be True or False, not {nonnegative!r}.")
    if model._link() is not None:
        raise ValueError("This model's factors give odds, which least squares cannot fit.")
    job, weights = weighted.against(model, x, None)
    tensor, roots = weighted.as_fitted(model, job.tensor, weights)
    form = in_double(model.form)
    scaled = times_rows(form, roots).factors

    def solve() -> State:
        if tensor.has_gaps:
            return gappy_core(tensor, scaled, nonnegative)
        core, explained = best_core(tensor, scaled, nonnegative)
        return assess(tensor, Tucker(core, scaled), explained)

    with serial_blas():
        state = tensor.attempt(solve)
    core = state.form.core / tensor.scale
    for root in (root for mode, root in roots.items() if scaled[mode] is None):
        core = np.divide(core, root, out=np.zeros(core.shape), where=root > 0)
    single = model.dtype == tensor.dtype == np.float32
    dtype = np.float32 if single and np.abs(core).max() < np.finfo(np.float32).max else np.float64
    # Listing every mode would say that the core is non-negative too.
    signed_core = len(model.nonnegative) == model.ndim and core.min() < 0
    arrays: Any = core.astype(dtype), [f if f is None else f.astype(dtype) for f in form.factors]
    context = model._context()
    context.update(error=state.error, labels=job.labels, loss=None)
    context.update(nonnegative=() if signed_core else model.nonnegative)
    refitted = type(model)(*arrays, **context)
    passes = job.tensor.meter.passes
    if model.preprocessing is not None:  # errors are in the data's own units
        refitted.error, passes = score(refitted, x), passes + 1
    reason = "max_sweeps" if state.change else "converged"
    refitted.report = Report("refit-core", reason, (state.error,), passes, job.seconds)
    return refitted
