"""Times `max_error` against ST-HOSVD in NumPy and in TuckerMPI, and fits by rank against that."""

import argparse
import math
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import dtensor as dt
from benchmarks import datasets, tuckermpi
from benchmarks.cases import CASES
from benchmarks.measure import best_of, error
from dtensor.kernels.forms import Tucker

BOUNDS = {
    "pines": (0.05, 0.02, 0.005),
    "mri": (0.2, 0.05, 0.01),
    "video": (0.15, 0.1, 0.05),
    "spikes": (0.1,),
}


def st_hosvd(x: np.ndarray, bound: float) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each mode drops an equal part of what the bound allows."""
    x, factors = x.astype(np.result_type(x.dtype, np.float32), copy=False), []
    for mode in range(x.ndim):
        rows = x.reshape(len(x), -1)
        energies, vectors = np.linalg.eigh(rows @ rows.T)
        if not mode:
            allowed = bound**2 * energies.sum() / x.ndim
        factors.append(vectors[:, np.cumsum(energies) > allowed])
        x = (rows.T @ factors[-1]).reshape(*x.shape[1:], -1)
    return x, factors


def load(name: str, folder: str | None) -> np.ndarray:
    if name == "spikes":
        x = dt.synthetic.tucker((23, 23, 36, 14, 17), 3, noise=0.05)[0].compute()
        x.flat[np.random.default_rng(0).integers(x.size, size=8)] = 300
        return x
    return datasets.indian_pines() if name == "pines" else getattr(datasets, name)(folder)


def _best(call: Any) -> tuple[Any, float]:
    result, row = best_of(call, 1.0)
    return result, row["seconds"]


def _size(model: Any) -> int:
    core, factors = model
    return math.prod(core.shape) + sum(f.size for f in factors)


def by_bound(name: str, x: np.ndarray, program: Path | None) -> None:
    for bound in BOUNDS[name]:
        model, ours = _best(partial(dt.tucker, x, max_error=bound, progress=False))
        peers = [_best(partial(st_hosvd, x, bound))]
        peers += [tuckermpi.fit(program, x, bound=bound)] if program else []
        ranked = _best(partial(dt.tucker, x, model.rank, progress=False))[1]
        each = (f"{s / ours:8.2f}{_size(model) / _size(other):7.3f}" for other, s in peers)
        print(f"{name:<7}{bound:<6}{ours:8.3f}{ours / ranked:8.2f}", *each, model.rank, flush=True)


def by_rank(name: str, folder: str | None, program: Path) -> None:
    case = CASES[name]
    x = case.load(folder and Path(folder), False)
    model, ours = _best(partial(dt.tucker, x, case.rank, progress=False))
    other, theirs = tuckermpi.fit(program, x, case.rank)
    with tempfile.TemporaryDirectory() as scratch:
        np.save(path := Path(scratch, "x.npy"), x)
        errors = error(path, Tucker(*model)), error(path, other)
    print(f"{name}: {ours:.3f} s, TuckerMPI {theirs / ours:.1f}x that;", end=" ")
    print("errors {:.6f} and {:.6f}".format(*errors), flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bounded", description=__doc__)
    ranked = [name for name, case in CASES.items() if case.job == "tucker"]
    parser.add_argument("names", nargs="+", choices=[*BOUNDS, *ranked])
    parser.add_argument("--data", help="the folder of real data sets")
    parser.add_argument("--tuckermpi", type=Path, help="its program sthosvd_single")
    options = parser.parse_args(argv)
    if not options.tuckermpi and set(options.names) - set(BOUNDS):
        parser.error("the cases by rank need --tuckermpi")
    print("Our seconds, and those over a fit at our ranks.", end=" ")
    print("Then for NumPy and for TuckerMPI: their time over ours, and our size over theirs.")
    for name in options.names:
        if name in BOUNDS:
            by_bound(name, load(name, options.data), options.tuckermpi)
        else:
            by_rank(name, options.data, options.tuckermpi)


if __name__ == "__main__":
    main()
