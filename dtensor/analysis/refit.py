"""Fitting part of a model to new data, outside the loop of sweeps."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from dtensor.blocked import BlockedTensor, serial_blas
from dtensor.formats.matching import aligned
from dtensor.kernels.forms import Tucker
from dtensor.kernels.reading import GapFound
from dtensor.models import Report, TuckerModel, labels_of
from dtensor.solvers.driver import State, assess
from dtensor.solvers.tucker.nonnegative import best_core

T = TypeVar("T")


def on_complete_data(tensor: BlockedTensor, job: Callable[[], T], name: str) -> T:
    """Run a job that reads `tensor` and cannot handle gaps; again, if a read rescales it."""
    if tensor.has_gaps:
        raise ValueError(f"{name} needs complete data, but the tensor has missing entries.")

    def refuse(gap: GapFound) -> None:
        raise ValueError(f"{name} needs complete data. {gap}") from None

    with serial_blas():
        return tensor.attempt(job, refuse)


def refit_core(model: TuckerModel, x: Any, nonnegative: bool) -> TuckerModel:
    """See `TuckerModel.refit_core`."""
    if not isinstance(nonnegative, bool | np.bool_):
        raise TypeError(f"nonnegative must be True or False, not {nonnegative!r}.")
    began, x = time.perf_counter(), aligned(x, model.labels)
    tensor = model._blocked(x)
    if model.preprocessing is not None:
        tensor = model.preprocessing.apply(tensor)
    factors = [None if f is None else f.astype(np.float64) for f in model.factors]

    def solve() -> State:
        core, explained = best_core(tensor, factors, nonnegative)
        return assess(tensor, Tucker(core, factors), explained)

    state = on_complete_data(tensor, solve, "refit_core")
    core = state.form.core / tensor.scale
    single = model.dtype == tensor.dtype == np.float32
    dtype = np.float32 if single and np.abs(core).max() < np.finfo(np.float32).max else np.float64
    # Listing every mode would say that the core is non-negative too.
    signed_core = len(model.nonnegative) == model.ndim and core.min() < 0
    refitted = TuckerModel(
        core.astype(dtype),
        [None if f is None else f.astype(dtype) for f in factors],
        error=state.error,
        labels=labels_of(x) or model.labels,
        preprocessing=model.preprocessing,
        unobserved=model.unobserved,
        nonnegative=() if signed_core else model.nonnegative,
    )
    passes = tensor.meter.passes
    if model.preprocessing is not None or model.unobserved:  # errors are in the data's own units
        refitted.error, passes = refitted.score(x), passes + 1
    seconds = time.perf_counter() - began
    refitted.report = Report("refit-core", "converged", (state.error,), passes, seconds)
    return refitted
