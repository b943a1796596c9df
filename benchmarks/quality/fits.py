"""One default fit by dtensor, judged against its reference."""

import math
import time
import warnings
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

import dtensor as dt
from benchmarks.measure import Row
from benchmarks.quality import algebra
from benchmarks.quality.algebra import Entries, Model, Tensor
from benchmarks.quality.cases import Case
from benchmarks.quality.references import Reference, held_out_error

# These say that a fit may be poor. Others, such as the one about land, excuse nothing.
_EXCUSES = (dt.ConvergenceWarning, dt.DegeneracyWarning)


class Variant(NamedTuple):
    """A way to give dtensor the same problem."""

    sparse: bool = False
    chunks: str | None = None
    order: str | None = None
    limit: str | None = None


VARIANTS = {
    "numpy": Variant(),
    "reversed": Variant(order="reversed"),
    "rolled": Variant(order="rolled"),
    "dask": Variant(chunks="halves"),
    "slabs": Variant(chunks="slabs"),
    "ragged": Variant(chunks="ragged"),
    "budget": Variant(chunks="slabs", limit="memory"),  # too small to keep the data
    "limit": Variant(limit="loose"),  # limits that never bind
    "coo": Variant(sparse=True),
    "dask-coo": Variant(sparse=True, chunks="halves"),
}


class Call(NamedTuple):
    x: Any
    rank: Any
    options: dict[str, Any]
    modes: list[int]  # of the problem, in the order that `x` has them

    def restore(self, model: Any) -> Model:
        """A fitted model in float64, with the problem's order of modes."""
        core, factors = model
        back = np.argsort(self.modes)
        core = np.asarray(core, np.float64)
        ordered = [np.asarray(factors[n], np.float64) for n in back]
        return Model(core if core.ndim == 1 else core.transpose(back), ordered)


def call(case: Case, x: Tensor) -> Call:
    variant, rank, modes = VARIANTS[case.variant], case.problem.rank, list(range(len(x.shape)))
    given: Any = _coo(x) if variant.sparse else x
    if variant.order:
        modes = modes[::-1] if variant.order == "reversed" else modes[1:] + modes[:1]
        given = given.transpose(modes).copy()
        rank = rank if isinstance(rank, int) else tuple(rank[n] for n in modes)
    if variant.chunks:
        chunks = _chunks(given.shape, variant.chunks)
        given = da.from_array(given, chunks, name=False, asarray=False)
    options = {"nonnegative": case.problem.nonnegative, "seed": case.seed}
    if variant.limit == "memory":
        options["memory"] = int(0.9 * given.nbytes)
    elif variant.limit == "loose":
        options |= {"max_passes": 10**6, "max_sweeps": 10**6, "memory": "1GiB"}
    return Call(given, rank, options, modes)


def _coo(x: Tensor) -> Any:
    import sparse

    if isinstance(x, Entries):
        return sparse.COO(x.indices, x.values, x.shape, fill_value=np.nan if x.missing else 0.0)
    return sparse.COO.from_numpy(x, fill_value=np.nan if np.isnan(x).any() else 0.0)


def _chunks(shape: tuple[int, ...], kind: str) -> tuple[Any, ...]:
    if kind == "slabs":
        return (math.ceil(shape[0] / 8), *shape[1:])
    if kind == "halves":
        return tuple(math.ceil(n / 2) for n in shape)
    return tuple((n // 3, 1, n - n // 3 - 1) if n > 2 else n for n in shape)


def measure(
    case: Case, x: Tensor, held: Entries | None, best: Reference, continued: bool = False
) -> Row:
    """`continued` also runs a converged CP fit on to a tight tolerance."""
    given, fit = call(case, x), getattr(dt, case.problem.model)
    row: Row = {"case": case.name, "model": case.problem.model, "reference": best.error}
    row |= {"degenerate": best.degenerate, "penalised": best.ridge > 0}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            planned = dt.plan(given.x, given.rank, model=case.problem.model, **given.options)
            began = time.perf_counter()
            fitted = fit(given.x, given.rank, progress=False, **given.options)
        except Exception as failure:  # one broken fit must not hide the others
            return row | {"failure": f"{type(failure).__name__}: {failure}"}
    row["seconds"] = time.perf_counter() - began
    model = given.restore(fitted)
    error = algebra.error(x, model)
    row |= {
        "error": error,
        "ratio": error / best.error,
        "claimed": fitted.error,
        "match": observed_match(model, best.model, x),
        "passes": fitted.report.passes,
        "planned": planned.passes,
        "gaps": x.missing if isinstance(x, Entries) else bool(np.isnan(x).any()),
        "stop": fitted.report.stop_reason,
        "warnings": sorted({w.category.__name__ for w in caught}),
        "warned": any(issubclass(w.category, _EXCUSES) for w in caught),
    }
    if held is not None:
        # A few entries can be predicted better than the noise by luck.
        noise = best.error * _root_mean_square(x)
        row["held_out"] = max(held_out_error(held, model), noise) / max(best.held_out, noise)
    if continued and model.is_cp and fitted.report.converged and not row["warned"]:
        options = given.options | {"init": fitted, "tol": 1e-9, "max_sweeps": 500}
        with warnings.catch_warnings(action="ignore"):
            further = fit(given.x, given.rank, progress=False, **options)
        row["continuation"] = algebra.match(model, given.restore(further))
    return row


def observed_match(a: Model, b: Model, x: Tensor) -> float:
    """Without the rows of slices that hold no observation, which are arbitrary."""
    if isinstance(x, Entries):
        rows = [np.unique(indices) for indices in x.indices]
    else:
        seen = ~np.isnan(x)
        rows = [seen.any(axis=tuple(set(range(x.ndim)) - {mode})) for mode in range(x.ndim)]
    return algebra.match(*(Model(m.core, [f[r] for f, r in zip(m.factors, rows)]) for m in (a, b)))


def _root_mean_square(x: Tensor) -> float:
    values = x.values if isinstance(x, Entries) else x
    return math.sqrt(np.nanmean(np.square(values, dtype=np.float64)))
