"""The quality benchmark's rows for other losses and for constraints, held to the same bars.

"reference" is the lowest objective known: that of many starts at a tight tolerance, or of a peer
with --race. "/ ref" is the square root of the objective over it, which is on the scale of an error.

With --race, each peer is timed to the default fit's objective plus 0.01%, or to its own last value
if it never gets there (">"). That is compared with the default's first sweep that is as good, and
with the whole default fit. Times are CPU seconds, after compilation; use one thread.
"""

import argparse
import json
import math
import os
import re
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np

import dtensor as dt
from benchmarks.isolate import isolated
from benchmarks.measure import Row
from benchmarks.quality import algebra, summary
from benchmarks.quality import objective_peers as peers
from benchmarks.quality.algebra import Entries, Model, Tensor
from benchmarks.quality.objective_cases import CASES, Case

_EQUAL = 1e-4  # of the objective


def _given(case: Case, x: Tensor) -> Any:
    if isinstance(x, Entries):
        import sparse

        return sparse.COO(x.indices, x.values, x.shape)
    return da.from_array(x, 40, name=False) if case.form == "dask" else x


def _fit(case: Case, x: Tensor, **options: Any) -> Any:
    fit = dt.tucker if case.form == "tucker" else dt.cp
    return fit(_given(case, x), case.rank, progress=False, **case.options, **options)


def _cached(path: Path | None, compute: Callable[[], Any]) -> Any:
    if path is not None and path.exists():
        return json.loads(path.read_text())
    value = compute()
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(value))
    return value


def _thorough(case: Case, x: Tensor) -> list[Any]:
    options = {"tol": 1e-7} if case.form == "tucker" else {"tol": 1e-8, "starts": 6}
    with warnings.catch_warnings(action="ignore"):
        head, factors = _fit(case, x, seed=99, **options)
    return [head.tolist(), *(f.tolist() for f in factors)]


def measure(case: Case, x: Tensor, cache: Path | None, traces: dict[str, peers.Trace]) -> Row:
    stored = _cached(cache and cache / f"{case.name}.json", lambda: _thorough(case, x))
    head, *factors = map(np.array, stored)
    best, kind = Model(head, factors), "tucker" if case.form == "tucker" else "cp"
    least = min([case.objective(x, best), *(o for points in traces.values() for _, o in points)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _fit(case, x, callback=lambda _: True)  # compiles
        began, sweeps = time.process_time(), peers.Trace()
        fitted = _fit(
            case,
            x,
            callback=lambda m: sweeps.append((time.process_time() - began, m.report.objective)),
        )
        seconds = time.process_time() - began
    model = Model(*fitted)
    objective = case.objective(x, model)
    row: Row = {"case": case.name, "model": kind, "reference": least, "objective": objective}
    row |= {"degenerate": kind == "cp" and algebra.inflation(best) > 10, "penalised": False}
    row |= {"ratio": math.sqrt(objective / least), "seconds": seconds, "warned": bool(caught)}
    row |= {"stop": fitted.report.stop_reason, "passes": fitted.report.passes, "sweeps": sweeps}
    if case.loss != "bernoulli":  # whose factors multiply out to the odds
        row |= {"claimed": fitted.error, "error": algebra.error(x, model)}
    if case.form == "dask":
        plan = dt.plan(_given(case, x), case.rank, model=kind, **case.options)
        row |= {"gaps": False, "planned": plan.passes}
    if kind == "cp":
        with warnings.catch_warnings(action="ignore"):
            further = Model(*_fit(case, x, init=fitted, tol=1e-9))
        row |= {"match": algebra.match(model, best), "continuation": algebra.match(model, further)}
    return row


def _race(row: Row, peer: str, points: peers.Trace) -> str:
    last = min(objective for _, objective in points)
    short = last > (target := row["objective"] * (1 + _EQUAL))
    target = last * (1 + _EQUAL) if short else target
    seconds = peers.seconds_to(points, target, min(row["reference"], last))
    ours = min(
        (at for at, value in row["sweeps"] if value and value <= target), default=row["seconds"]
    )
    return (
        f"    {peer}: {'>' * short}{seconds:.2f} s, {seconds / ours:.1f} times ours and "
        f"{seconds / row['seconds']:.1f} times the whole fit; ends at {last / row['objective']:.5f}"
    )


def main(argv: list[str] | None = None) -> list[Row]:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.quality.objectives", description=__doc__
    )
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    add = parser.add_argument
    add("--data", default=os.environ.get("DTENSOR_TEST_DATA"), help="the real data")
    add("--cache", type=Path, default=home / "dtensor-quality" / "objectives")
    add("--only", metavar="PATTERN", default="", help="a regular expression for the fits' names")
    add("--race", action="store_true", help="also time pyttb, GenTen, TensorLy and MatCoupLy")
    add("--cap", type=float, default=8, help="seconds for a peer's longest run (8)")
    args, rows = parser.parse_args(argv), []
    print(summary.HEADER)
    for case in (case for case in CASES if re.search(args.only, case.name)):
        try:
            x = case.load(args.data)
        except FileNotFoundError as reason:
            print(f"{case.name}: skipped, {reason}")
            continue
        traces = {}
        for peer in peers.entrants(case) if args.race else ():
            call = case.name, peer, args.data, args.cap
            path = args.cache / f"{case.name} {peer} {args.cap:g}.json"
            traces[peer] = _cached(path, lambda call=call: isolated(peers.trace, *call))
        rows.append(row := measure(case, x, args.cache, traces))
        print(summary.line(row), *(_race(row, *each) for each in traces.items()), sep="\n")
    print("", *summary.summary(rows), sep="\n")
    return rows


if __name__ == "__main__":
    main()
