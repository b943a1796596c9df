"""Batch fits: Singleshot on Indian Pines, and non-negative Tucker against TensorLy."""

import warnings
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

import dtensor as dt
from benchmarks.datasets import indian_pines
from benchmarks.measure import Row, best_of, timed
from dtensor.kernels.products import Array

RANKS = (10, 10, 10)
LITERAL = {"start": "random", "inner_steps": 1, "damped": False, "closing_sweeps": 0}
"""With a `step`, the settings of the algorithm as published."""


def error(x: Array, model: Any) -> float:
    core, factors = model
    rebuilt = np.einsum("abc,ia,jb,kc->ijk", np.asarray(core, float), *factors, optimize=True)
    return float(np.linalg.norm(x - rebuilt) / np.linalg.norm(x.astype(float)))


def ours(x: Array, data: Any, name: str, **options: Any) -> Row:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dt.ConvergenceWarning)
        model, timing = best_of(lambda: dt.tucker(data, RANKS, **options), 0.6)
    row = {"method": name, "error": error(x, model), "seconds": timing["seconds"]}
    return row | {"passes": model.report.passes}


def pines() -> list[Row]:
    """Each variant on Indian Pines; the inexact ones on 10 chunks."""
    from benchmarks.singleshot.tucker_ts import tucker_ts

    x = indian_pines()
    chunked = da.from_array(x, (15, -1, -1))
    plain = dt.Singleshot(0.2, damped=False, closing_sweeps=0)
    rows = [
        ours(x, x, "singleshot", method="singleshot"),
        ours(x, x, "random start", method=dt.Singleshot(start="random")),
        ours(x, x, "as published", method=dt.Singleshot(step="paper", **LITERAL)),
        ours(x, chunked, "singleshot-inexact", method="singleshot-inexact"),
        ours(x, chunked, "inexact, no close", method=dt.Singleshot(0.2, closing_sweeps=0)),
        ours(x, chunked, "inexact, no close, undamped", method=plain),
        ours(x, x, "non-negative", method="singleshot", nonnegative=True),
        ours(x, chunked, "non-negative inexact", method="singleshot-inexact", nonnegative=True),
    ]
    model, timing = best_of(partial(tucker_ts, x.astype(np.float32), RANKS), 2)
    return [*rows, {"method": "Tucker-TS", "error": error(x, model), "seconds": timing["seconds"]}]


def tensorly_hals(x: Array, target: float, patience: float, **options: Any) -> Row:
    """Its time to reach `target`, or where it is after `patience` seconds. Scoring is not timed."""
    from tensorly.decomposition import non_negative_tucker_hals

    x = x / x.max()  # in the data's own units, TensorLy's float32 overflows
    data, start, seconds, sweeps = x.astype(np.float32), options.pop("init"), 0.0, 0
    name, reached = f"TensorLy HALS, {start} start, {options['algorithm']} core", None
    while seconds < patience and not (reached and reached <= target):
        count = max(2, sweeps // 4)
        fit = partial(non_negative_tucker_hals, data, RANKS, count, start, tol=0, random_state=0)
        model, spent = timed(partial(fit, svd="randomized_svd", **options))
        start, reached = (model[0], list(model[1])), error(x, model)
        seconds, sweeps = seconds + spent, sweeps + count
    return {"method": name, "error": reached, "seconds": seconds, "sweeps": sweeps}


def nonnegative(patience: float = 6.0) -> list[Row]:
    """Non-negative Tucker on Indian Pines and on a 300³ tensor with 10% noise."""
    rng = np.random.default_rng(0)
    planted = dt.TuckerModel(rng.random(RANKS) ** 4, [rng.random((300, r)) ** 4 for r in RANKS])
    synthetic = planted.to_numpy().astype(np.float32)
    synthetic += 0.1 * np.sqrt(np.mean(synthetic**2)) * rng.standard_normal(synthetic.shape, "f")
    rows = []
    for name, x in ("Indian Pines", indian_pines()), ("300^3", np.maximum(synthetic, 0)):
        found = [ours(x, x, m, method=m, nonnegative=True) for m in ("auto", "singleshot")]
        for init in ("svd", "random"):
            found.append(
                tensorly_hals(x, found[0]["error"], patience, init=init, algorithm="fista")
            )
        if name == "Indian Pines":
            for init in ("svd", "random"):  # to the error that it is usually left at
                found.append(tensorly_hals(x, 0.0779, patience, init=init, algorithm="fista"))
        rows += [{"data": name} | row for row in found]
    return rows
