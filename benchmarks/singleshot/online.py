"""The online experiments: the paper's growing tensor, Indian Pines, and a long stream."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import dtensor as dt
from benchmarks.datasets import indian_pines
from benchmarks.isolate import isolated
from benchmarks.measure import Row, peak_mb, timed
from dtensor.kernels.forms import Tucker

RANKS = (10, 10, 10)
FIRST = (1000, 200, 20)
GROWTH = [(0, 3000), (1, 200), (2, 40), (0, 3000), (1, 200), (2, 40), (0, 3000), (1, 400)]


def blocks(x: Any, first: Sequence[int], growth: Sequence[Any]) -> Iterator[tuple[Any, int]]:
    """(block, mode) pairs that grow `x` from its corner `first`, by (mode, count) steps."""
    shape = list(first)
    yield x[tuple(map(slice, shape))], 0
    for mode, count in growth:
        box = [slice(n, n + count) if m == mode else slice(n) for m, n in enumerate(shape)]
        shape[mode] += count
        yield x[tuple(box)], mode


def toy(shrink: int) -> tuple[Any, Tucker, Iterator[tuple[Any, int]]]:
    """Section 4.3.2, with the first mode `shrink` times as short. Chunks fit every block."""
    shape, chunks = (10_000 // shrink, 1000, 100), (500 // shrink, 200, (20, 40, 40))
    x, planted = dt.synthetic.tucker(shape, RANKS, noise=0.05, chunks=chunks, dtype=np.float32)
    growth = [(mode, count if mode else count // shrink) for mode, count in GROWTH]
    return x, planted, blocks(x, (FIRST[0] // shrink, *FIRST[1:]), growth)


def distance(model: Any, planted: Tucker) -> float:
    """Equation (26), relative to the noiseless tensor's norm."""

    def inner(a: Any, b: Any) -> float:
        (g, us), (h, vs) = a, b
        cosines = [u.astype(float).T @ v.astype(float) for u, v in zip(us, vs)]
        return np.einsum("abc,ai,bj,ck,ijk", g.astype(float), *cosines, h, optimize=True)

    total = inner(planted, planted)
    return float(np.sqrt((total - 2 * inner(model, planted) + inner(model, model)) / total))


def _lazy_stream(shrink: int) -> Row:
    x, _, parts = toy(shrink)
    stream = dt.OnlineTucker(RANKS)
    for block, mode in parts:
        stream.partial_fit(block, mode)
    report = stream.model.report
    row = {"peak_mb": peak_mb(), "seconds": report.seconds, "passes": report.passes}
    return row | {"error": stream.model.score(x), "batch_error": dt.tucker(x, RANKS).error}


def toy_lazy(shrink: int = 1) -> list[Row]:
    """Memory and error, with every block generated as it is read."""
    return [isolated(_lazy_stream, shrink)]


def toy_race(shrink: int = 1) -> list[Row]:
    """Time apart from generation: each block is put in memory, then given to every method."""
    from benchmarks.singleshot.tucker_ts import TuckerTS, tucker_ts

    _, planted, parts = toy(shrink)
    warm = np.ones((20, 20, 20), np.float32)
    tucker_ts(warm, (2, 2, 2))
    dt.OnlineTucker(2).partial_fit(warm)
    ours = {name: dt.OnlineTucker(RANKS, method=name) for name in ("auto", "singleshot")}
    ours["auto, tol=1e-4"] = dt.OnlineTucker(RANKS, tol=1e-4)
    rivals = {multiple: TuckerTS(RANKS, multiple) for multiple in (10, 100)}
    late = TuckerTS(RANKS)
    updates = {
        **{f"dtensor {k}": lambda b, m, s=s: s.partial_fit(b, m).model for k, s in ours.items()},
        **{f"Tucker-TS, K={k}": lambda b, m, s=s: s.add(b, m).solve(m) for k, s in rivals.items()},
        "Tucker-TS, K=10, one solve at the end": late.add,
    }
    seconds, models = dict.fromkeys(updates, 0.0), {}
    for lazy, mode in parts:
        block = lazy.compute()
        for name, update in updates.items():
            models[name], spent = timed(lambda: update(block, mode))  # noqa: B023
            seconds[name] += spent
    models[name], spent = timed(late.solve)
    seconds[name] += spent
    return [
        {"method": name, "seconds": seconds[name], "noiseless_error": distance(model, planted)}
        for name, model in models.items()
    ]


def pines_online() -> list[Row]:
    """Indian Pines from a 40x40x50 corner, growing three times in each mode."""
    x, rows = indian_pines(), []
    batch = dt.tucker(x, RANKS, tol=1e-6).error
    for method in ("auto", "singleshot"):
        for nonnegative in (False, True):
            stream = dt.OnlineTucker(RANKS, method=method, nonnegative=nonnegative)
            for block, mode in blocks(x, (40, 40, 50), [(0, 35), (1, 35), (2, 50)] * 3):
                stream.partial_fit(block, mode)
            error = stream.model.score(x)
            row = {"method": method, "nonnegative": nonnegative, "error": error}
            rows.append(row | {"over_batch": error / batch})
    return rows


def long_stream(count: int = 1000) -> list[Row]:
    """The time of single-slice updates, early and late."""
    x = dt.synthetic.tucker((count + 1, 200, 100), RANKS, noise=0.05)[0].compute()
    stream = dt.OnlineTucker(RANKS).partial_fit(x[:1])
    times = [timed(lambda i=i: stream.partial_fit(x[i : i + 1]))[1] for i in range(1, count + 1)]
    rows: list[Row] = [
        {"updates": f"{part[0] + 1}-{part[-1] + 1}", "ms": 1e3 * np.median(np.take(times, part))}
        for part in np.array_split(np.arange(count), 5)
    ]
    return [*rows, {"error": stream.model.score(x), "batch_error": dt.tucker(x, RANKS).error}]
