"""The best Tucker core for given factors and new data."""

from typing import Any

import numpy as np

from dtensor.analysis.diagnostics import score
from dtensor.formats.factored import M
from dtensor.formats.report import Report
from dtensor.kernels.forms import Tucker, in_double
from dtensor.run.job import Job, on_complete_data
from dtensor.solvers.driver import State, assess
from dtensor.solvers.tucker.nonnegative import best_core


def refit_core(model: M, x: Any, nonnegative: bool) -> M:
    """See `TuckerModel.refit_core`."""
    if not isinstance(nonnegative, bool | np.bool_):
        raise TypeError(f"nonnegative must be True or False, not {nonnegative!r}.")
    job = Job.against(model, x)
    tensor, factors = job.tensor, in_double(model.form).factors
    if model.preprocessing is not None:
        tensor = model.preprocessing.apply(tensor)

    def solve() -> State:
        core, explained = best_core(tensor, factors, nonnegative)
        return assess(tensor, Tucker(core, factors), explained)

    state = on_complete_data(tensor, solve, "refit_core")
    core = state.form.core / tensor.scale
    single = model.dtype == tensor.dtype == np.float32
    dtype = np.float32 if single and np.abs(core).max() < np.finfo(np.float32).max else np.float64
    # Listing every mode would say that the core is non-negative too.
    signed_core = len(model.nonnegative) == model.ndim and core.min() < 0
    arrays: Any = core.astype(dtype), [None if f is None else f.astype(dtype) for f in factors]
    refitted = type(model)(
        *arrays,
        error=state.error,
        labels=job.labels,
        preprocessing=model.preprocessing,
        unobserved=model.unobserved,
        nonnegative=() if signed_core else model.nonnegative,
    )
    passes = tensor.meter.passes
    if model.preprocessing is not None or model.unobserved:  # errors are in the data's own units
        refitted.error, passes = score(refitted, x), passes + 1
    refitted.report = Report("refit-core", "converged", (state.error,), passes, job.seconds)
    return refitted
