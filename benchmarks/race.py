"""dtensor and its peers on one case, each in a process of its own."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import dtensor as dt
from benchmarks.isolate import isolated
from benchmarks.measure import Row, best_of, error, timed
from benchmarks.peers import PEERS, Setting
from dtensor.kernels.forms import Kruskal, Tucker

SEEDS = (0, 1, 2)
SLACK = 1e-4  # a peer may end this much above our error, relatively
# job -> our call, the options that define the job, and the form of the result
JOBS: dict[str, tuple[str, dict[str, Any], Any]] = {
    "tucker": ("tucker", {}, Tucker),
    "cp": ("cp", {}, Kruskal),
    "masked-tucker": ("tucker", {}, Tucker),
    "masked-cp": ("cp", {}, Kruskal),
    "nonnegative-cp": ("cp", {"nonnegative": True}, Kruskal),
}


WRAPS: dict[str, Callable[[Any], Any]] = {
    "numpy": lambda x: x,
    "chunks": lambda x: import_module("dask.array").from_array(x, (-1, 7, 50), name=False),
    "persisted": lambda x: WRAPS["chunks"](x).map_blocks(np.array).persist(),
}


class Entry(NamedTuple):
    job: str
    path: str
    """Of the data, as .npy."""
    rank: Any
    method: str = "auto"
    wrap: str = "numpy"
    """How we are given the data. Peers get their own format."""


def contest(
    entry: Entry, peers: Sequence[str], limit: Callable[[float], float], budget: float
) -> Iterator[Row]:
    """Our row, then each peer's. `limit` gives the seconds for a peer's run from ours."""
    first = isolated(ours, *entry, budget)
    yield first | {"library": "dtensor"}
    cap = limit(first["seconds"])
    for name in peers:
        if find_spec(name.partition(":")[0]) is None:
            yield {"library": name, "missing": 'not installed; pip install ".[benchmarks]"'}
            continue
        try:
            row = isolated(
                peer, entry.job, name, entry.path, entry.rank, first["error"], cap, budget
            )
        except RuntimeError as failure:
            yield {"library": name, "missing": f"failed with {failure}"}
            continue
        if row["reached"]:
            cap = min(cap, max(2 * row["seconds"], 0.5))
        yield row | {"library": name}


def ours(job: str, path: str, rank: Any, method: str, wrap: str, budget: float) -> Row:
    call, options, form = JOBS[job]
    x = WRAPS[wrap](np.load(path))
    fit = partial(getattr(dt, call), x, rank, method=method, progress=False, **options)
    _, cold = best_of(fit, 0)
    model, row = best_of(fit, budget)
    reached = error(Path(path), form(*model))
    first = {"first_call_seconds": cold["seconds"], "added_mb": cold["added_mb"]}
    return row | first | {"error": reached, "passes": model.report.passes}


def peer(job: str, name: str, path: str, rank: Any, goal: float, cap: float, budget: float) -> Row:
    """The row of the median seed, with every seed's row under "seeds"."""
    setting = PEERS[job][name]
    data = setting.convert(np.load(path, mmap_mode="r"))
    fit = partial(setting.fit, data, rank)
    target = goal * (1 + SLACK)

    def score(result: Any) -> float:
        return error(Path(path), setting.form(result))

    seeds = SEEDS if setting.random else SEEDS[:1]
    score(fit(1, SEEDS[0]))  # imports, thread pools and fresh pages are not the peer's time
    rows = []
    for seed in seeds:
        rows.append(fewest_sweeps(setting, fit, score, seed, target, cap) | {"seed": seed})
        if len(short := [row for row in rows if not row["reached"]]) > len(seeds) // 2:
            # The median is past the cap, whatever the other seeds do.
            return min(short, key=lambda row: row["seconds"]) | {"seeds": rows}
    median = sorted(rows, key=lambda row: (not row["reached"], row["sweeps"]))[len(rows) // 2]
    result, timing = best_of(partial(fit, median["sweeps"], median["seed"]), budget)
    final = score(result)  # round-off can differ from the search's
    return median | timing | {"error": final, "reached": final <= target, "seeds": rows}


def fewest_sweeps(
    setting: Setting,
    fit: Callable[..., Any],
    score: Callable[[Any], float],
    seed: int,
    target: float,
    cap: float,
) -> Row:
    """Lengthens the run until it reaches `target` or takes about `cap` seconds, then bisects."""
    results: dict[int, Any] = {0: seed}
    clock = {0: 0.0}

    def run(sweeps: int) -> None:
        if setting.resumes:
            done = max(n for n in results if n < sweeps)
            results[sweeps], seconds = timed(partial(fit, sweeps - done, results[done]))
            clock[sweeps] = clock[done] + seconds
        else:
            kept: list[Any] = []
            _, clock[sweeps] = timed(partial(fit, sweeps, seed, kept))
            results.update(enumerate(kept[1:], start=1))

    errors: dict[int, float] = {}

    @cache
    def reaches(sweeps: int) -> bool:
        if sweeps not in results:
            run(sweeps)
        errors[sweeps] = score(results[sweeps])
        return errors[sweeps] <= target

    low, high = 0, 1 if setting.resumes else 8
    while not reaches(high) and clock[high] < 0.8 * cap:
        pace = max(clock[high] - clock[low], 0.1 * clock[high]) / (high - low)
        growth = high if setting.resumes else 5 * high
        low, high = high, high + min(growth, math.ceil((cap - clock[high]) / pace))
    seconds, reached = clock[high], reaches(high)
    if reached:
        high = bisect_left(range(high), True, lo=low + 1, key=reaches)
    return {
        "reached": reached,
        "sweeps": high,
        "seconds": seconds,
        "error": errors[high],
        "errors_by_sweeps": sorted(errors.items()),
    }
