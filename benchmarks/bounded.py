"""Times `max_error` against a Gram ST-HOSVD in NumPy, and against a fit at the ranks it finds."""

import argparse
import math
import time
from functools import partial
from typing import Any

import numpy as np

import dtensor as dt
from benchmarks import datasets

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


def _cpu(call: Any) -> tuple[Any, float]:
    """The least CPU seconds of up to three calls."""
    times: list[float] = []
    while len(times) < 3 and sum(times) < 1:
        began = time.process_time()
        result = call()
        times.append(time.process_time() - began)
    return result, min(times)


def _size(model: Any) -> int:
    core, factors = model
    return math.prod(core.shape) + sum(f.size for f in factors)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bounded", description=__doc__)
    parser.add_argument("names", nargs="+", choices=BOUNDS)
    parser.add_argument("--data", help="the folder of real data sets")
    options = parser.parse_args(argv)
    print("CPU seconds: ours, NumPy's, and of a fit at our ranks; our size over NumPy's")
    for name in options.names:
        x = load(name, options.data)
        for bound in BOUNDS[name]:
            model, ours = _cpu(partial(dt.tucker, x, max_error=bound, progress=False))
            other, theirs = _cpu(partial(st_hosvd, x, bound))
            by_rank = _cpu(partial(dt.tucker, x, model.rank, progress=False))[1]
            print(
                f"{name:<7}{bound:<6}{ours:7.2f}{theirs:7.2f}{by_rank:7.2f}"
                f"{_size(model) / _size(other):7.3f}  {model.rank}",
                flush=True,
            )


if __name__ == "__main__":
    main()
