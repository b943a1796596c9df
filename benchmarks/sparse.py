"""Sparse tensors: speed beside GenTen and pyttb, memory at scale, and the cost of the first call.

cp       seconds per ALS sweep at rank 16, from the same start, for each of GenTen's MTTKRP methods
tucker   our default fit at rank 16, and the fewest sweeps in which pyttb reaches its error
memory   the default fits of 50 million nonzeros: peak resident memory, the input included
poisson  the same for four sweeps of Poisson CP at rank 10, by when its memory has peaked
first    a small fit in a fresh process, with Numba's cache empty and then filled

Inputs are converted to each library's format before the clock starts.
"""

import argparse
import math
import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import dtensor as dt
from benchmarks import race
from benchmarks.isolate import isolated
from benchmarks.measure import Row, best_of, peak_mb, sparse_error, timed
from benchmarks.peers import PEERS
from dtensor.io.coordinates import to_coo
from dtensor.kernels.forms import Kruskal, Tucker

RANK = 16
ENRON = (6066, 5699, 244268, 1176)  # the shape of FROSTT's tensor
SHAPES = {"cp": (20000, 10000, 5000), "tucker": (2000, 1500, 1000), "memory": ENRON}
GENTEN_METHODS = ("Default", "Duplicated", "Perm", "Atomic")
_GROUPS = 24
_SWEEPS = 2, 8  # the difference between two runs leaves out the set-up


def skewed(shape: Sequence[int], count: int) -> Any:
    """Counts of events in `count` places, as in a log of messages.

    Each event belongs to one of 24 groups, and its indices follow a Zipf law in that group's own
    order of each mode. That makes a few rows heavy, and gives the tensor structure to find.
    """
    rng = np.random.default_rng(0)
    draws, columns = int(1.3 * count), []
    groups = (_GROUPS * rng.random(draws, np.float32) ** 2).astype(np.int8)
    for size in shape:
        orders = np.array([rng.permutation(size) for _ in range(_GROUPS)], np.int32)
        places = (size ** rng.random(draws, np.float32)).astype(np.int32) - 1
        columns.append(orders[groups, places])
    columns.append(np.ones(draws))
    x = to_coo(columns, tuple(shape))
    kept = np.sort(rng.choice(x.nnz, min(count, x.nnz), replace=False, shuffle=False))
    return _coo(x.coords.take(kept, axis=1), 1 + np.log(x.data[kept]), shape)


def _coo(coords: Any, data: Any, shape: Sequence[int]) -> Any:
    import sparse

    return sparse.COO(coords, data, tuple(map(int, shape)), has_duplicates=False, sorted=True)


def _load(path: str) -> Any:
    return _coo(**np.load(path))


def _per_sweep(fit: Callable[[int], Any]) -> tuple[Any, float]:
    fit(1)
    runs = [best_of(partial(fit, sweeps), 1.5) for sweeps in _SWEEPS]
    return runs[1][0], (runs[1][1]["seconds"] - runs[0][1]["seconds"]) / (_SWEEPS[1] - _SWEEPS[0])


def cp_sweep(path: str, method: str | None) -> Row:
    """GenTen's with this MTTKRP method, or ours with `None`."""
    x, rng = _load(path), np.random.default_rng(0)
    start = [rng.random((n, RANK)) for n in x.shape]
    if method is None:
        warnings.simplefilter("ignore")
        fit = partial(dt.cp, x, RANK, method="als", init=start, tol=0, progress=False)
        model, seconds = _per_sweep(lambda sweeps: fit(max_sweeps=sweeps))
        return {"seconds": seconds, "error": sparse_error(x, Kruskal(*model))}
    import pygenten
    import pyttb

    tensor = pygenten.Sptensor(x.shape, np.ascontiguousarray(x.coords.T, np.int64), x.data)
    options = {"tol": 0, "printitn": 0, "mttkrp_method": getattr(pygenten, f"Mttkrp{method}")}

    def theirs(sweeps: int) -> Any:
        init = pyttb.ktensor(start)
        init = pygenten.Ktensor(init.weights, init.factor_matrices)
        return pygenten.cp_als(tensor, rank=RANK, maxiters=sweeps, init=init, **options)[0]

    model, seconds = _per_sweep(theirs)
    form = PEERS["cp"]["pygenten:random"].form(model)
    return {"seconds": seconds, "error": sparse_error(x, form)}


def our_tucker(path: str) -> Row:
    x = _load(path)
    fit = partial(dt.tucker, x, RANK, progress=False)
    fit()
    model, row = best_of(fit, 2.5)
    return row | {"error": sparse_error(x, Tucker(*model)), "sweeps": model.report.sweeps}


def pyttb_tucker(path: str, goal: float, cap: float) -> Row:
    import pyttb

    x, setting = _load(path), PEERS["tucker"]["pyttb:random"]
    tensor = pyttb.sptensor(x.coords.T.astype(np.int64), x.data[:, None], x.shape)
    fit = partial(setting.fit, tensor, (RANK,) * x.ndim)

    def score(model: Any) -> float:
        return sparse_error(x, setting.form(model))

    row = race.fewest_sweeps(setting, fit, score, 0, goal * (1 + race.SLACK), cap)
    return row | {"peak_mb": peak_mb()}


def default_fit(path: str, kind: str, rank: int, options: Row | None = None) -> Row:
    fit = partial(getattr(dt, kind), _load(path), rank, progress=False, **options or {})
    model, seconds = timed(fit)
    report = model.report
    return {
        "seconds": seconds,
        "error": model.error,
        "sweeps": report.sweeps,
        "peak_mb": peak_mb(),
        "reached": report.stop_reason == "converged",
    }


def first_call(path: str, kind: str) -> Row:
    """The first fit's time over the second's, with the imports of `sparse` and Numba done."""
    from dtensor.kernels import compiled

    fit = partial(getattr(dt, kind), _load(path), 4, progress=False)
    (model, first), (_, second) = timed(fit), timed(fit)
    stats = [f.stats for f in vars(compiled).values() if hasattr(f, "signatures")]
    return {
        "seconds": first - second,
        "error": model.error,
        "compiled": sum(len(s.cache_misses) for s in stats),
        "loaded": sum(len(s.cache_hits) for s in stats),
    }


def _show(name: str, row: Row, ours: Row | None = None) -> None:
    bound = "" if row.get("reached", True) else ">"
    parts = [f"{bound}{row['seconds']:.4f} s", f"error {row['error']:.6f}"]
    parts += [f"{row[key]:.0f} {key}" for key in ("sweeps", "compiled", "loaded") if key in row]
    parts += [f"peak {row['peak_mb']:.0f} MB"] if row.get("peak_mb") else []
    parts += [f"{bound}{row['seconds'] / ours['seconds']:.1f}x our time"] if ours else []
    print(f"  {name:<22}{', '.join(parts)}", flush=True)


def _installed(name: str) -> bool:
    if find_spec(name) is None:
        print(f'  {name} is not installed; pip install ".[benchmarks]"')
    return find_spec(name) is not None


def run(job: str, path: str, cap: float) -> None:
    if job == "cp":
        _show("dtensor", ours := isolated(cp_sweep, path, None))
        for method in GENTEN_METHODS if _installed("pygenten") else ():
            with patch.dict(os.environ, OMP_PROC_BIND="spread", OMP_PLACES="threads"):
                _show(f"GenTen {method}", isolated(cp_sweep, path, method), ours)
    elif job == "tucker":
        _show("dtensor", ours := isolated(our_tucker, path))
        if _installed("pyttb"):
            _show("pyttb", isolated(pyttb_tucker, path, ours["error"], cap), ours)
    elif job == "memory":
        for kind, rank in (("cp", RANK), ("tucker", RANK // 2), ("tucker", RANK)):
            _show(f"{kind}, rank {rank}", isolated(default_fit, path, kind, rank))
    elif job == "poisson":
        _show(
            "cp, rank 10",
            isolated(default_fit, path, "cp", 10, {"loss": "poisson", "max_sweeps": 4}),
        )
    else:
        with patch.dict(os.environ, NUMBA_CACHE_DIR=str(Path(path).parent)):
            for cache in ("empty", "filled"):
                for kind in ("cp", "tucker"):
                    _show(f"{kind}, cache {cache}", isolated(first_call, path, kind))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.sparse",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("job", choices=["cp", "tucker", "memory", "poisson", "first"])
    parser.add_argument("--shape", type=int, nargs="+", help="default: one that suits the job")
    parser.add_argument(
        "--nonzeros", type=float, help="default: 3e6, but 5e7 for memory and poisson"
    )
    parser.add_argument("--cap", type=float, default=30, help="seconds for pyttb (30)")
    args = parser.parse_args(argv)
    count = args.nonzeros or {"memory": 5e7, "poisson": 5e7, "first": 1e4}.get(args.job, 3e6)
    x = skewed(
        args.shape or SHAPES.get(args.job.replace("poisson", "memory"), (500, 400, 300)),
        math.ceil(count),
    )
    print(f"{'x'.join(map(str, x.shape))}, {x.nnz:,} nonzeros, {x.nbytes / 1e6:.0f} MB")
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "x.npz"))
        np.savez(path, coords=x.coords, data=x.data, shape=x.shape)
        del x
        run(args.job, path, args.cap)


if __name__ == "__main__":
    main()
