"""Times CPD-MWU against exact ALS from the same starts, and against TensorLy's sampled ALS.

"reach" is the time until the model's true error is at the target, and "call" adds the pass for
the final error. True errors are computed outside the library, off the clock.
"""

import argparse
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np

import dtensor as dt
from benchmarks.measure import error, timed
from benchmarks.mwu import RANK, TENSORS
from benchmarks.out_of_core import write
from dtensor.kernels.forms import Kruskal


@dataclass
class Case:
    x: Any
    """In memory or in Zarr."""
    values: np.ndarray
    path: Path
    """Of the same values as .npy."""
    planted: Kruskal

    def error(self, model: Any) -> float:
        return error(self.path, Kruskal(*model))

    def optimum(self) -> float:
        return self.error(dt.cp(self.values, RANK, method="als", init=self.planted))

    def reach(self, method: str, seed: int, target: float) -> tuple[float, float]:
        """The seconds to reach `target`, and those of a call that stops there."""
        reached, paused = np.inf, 0.0

        def stop(model: Any) -> bool:
            nonlocal reached, paused
            now = time.perf_counter()
            if model.report.history[-1] < 1.02 * target and self.error(model) <= target:
                reached = now - began - paused
            paused += time.perf_counter() - now
            return reached < np.inf

        began = time.perf_counter()
        dt.cp(self.x, RANK, method=method, seed=seed, callback=stop, progress=False)
        return reached, time.perf_counter() - began - paused


def noisy(case: Case, seeds: list[int]) -> None:
    target = 1.005 * case.optimum()
    for seed in seeds:
        (als, _), (mwu, call) = (case.reach(method, seed, target) for method in ("als", "mwu"))
        print(f"seed {seed}: als {als:.3f} s; mwu reach {mwu:.3f} s, call {call:.3f} s")


def collinear(case: Case, seeds: list[int]) -> None:
    """From Zarr, ALS's time is 50 times its faster of two sweeps. Its errors are as in memory."""
    for seed in seeds:
        options = {"method": "als", "seed": seed, "tol": 0, "progress": False}
        model = dt.cp(case.values, RANK, max_sweeps=50, **options)
        als = model.report.seconds
        if case.x is not case.values:
            als = 50 * min(
                dt.cp(case.x, RANK, max_sweeps=1, **options).report.seconds for _ in range(2)
            )
        reached = case.error(model)
        mwu, call = case.reach("mwu", seed, reached / 10)
        print(
            f"seed {seed}: als {als:.2f} s to {reached:.4f}; "
            f"mwu to a tenth: reach {mwu:.2f} s, call {call:.2f} s"
        )


def localised(case: Case, seeds: list[int]) -> None:
    optimum = case.optimum()
    for seed in seeds:
        als = dt.cp(case.values, RANK, method="als", seed=seed, max_sweeps=20, progress=False)
        mwu = dt.cp(case.x, RANK, method="mwu", seed=seed, tol=1e-4, progress=False)
        print(
            f"seed {seed}: above the optimum: als {case.error(als) / optimum - 1:.3%}; "
            f"mwu {case.error(mwu) / optimum - 1:.3%} in {mwu.report.passes:.1f} passes"
        )


def peer(case: Case, seeds: list[int]) -> None:
    """Each library is stopped at its first model within 0.5% of the optimum."""
    from tensorly.decomposition import randomised_parafac

    target = 1.005 * case.optimum()

    def theirs(seed: int, samples: int, sampling: str) -> float:
        def fit(sweeps: int, callback: Any = None) -> Any:
            options = {"tol": 0, "max_stagnation": 0, "random_state": seed, "sampling": sampling}
            return randomised_parafac(case.x, RANK, samples, sweeps, callback=callback, **options)

        seen: list[float] = []

        def stop(model: Any, estimate: float = 1.0) -> bool:
            seen.append(case.error(model) if estimate < 1.03 * target else np.inf)
            return bool(seen[-1] <= target)

        fit(12, stop)
        return timed(lambda: fit(len(seen) - 1))[1] if seen[-1] <= target else np.inf

    for seed in seeds:
        times = {(n, s): theirs(seed, n, s) for n in (1500, 3000) for s in ("leverage", "uniform")}
        best = min(times, key=times.__getitem__)
        call = case.reach("mwu", seed, target)[1]
        print(f"seed {seed}: tensorly {best} {times[best]:.3f} s; mwu call {call:.3f} s")


def reads(case: Case, seeds: list[int]) -> None:
    for rate in dt.cp(case.values, RANK, method="mwu", max_sweeps=1).report.details["rates"][0]:
        model = dt.cp(case.x, RANK, method=dt.SketchedALS(rate=rate), max_sweeps=1, seed=seeds[0])
        print(f"rate {rate}: a sweep reads {model.report.details['passes'][0]:.3f} passes")


JOBS = {job.__name__: job for job in (noisy, collinear, localised, peer, reads)}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--zarr", action="store_true", help="zstd, cut 10 ways in every mode")
    parser.add_argument("--shape", type=int, nargs="+", default=[366, 366, 1000])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--folder", help="for temporary files of twice the tensor's size")
    args = parser.parse_args(arguments)
    x, planted = dt.synthetic.cp(args.shape, RANK, **TENSORS.get(args.job, TENSORS["noisy"]))
    values = x.compute()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", dt.ConvergenceWarning)
        case = Case(values, values, Path(folder, "x.npy"), planted)
        np.save(case.path, values)
        if args.zarr:
            chunks = tuple(-(-n // 10) for n in values.shape)
            case.x = Path(folder, "x.zarr")
            write(da.from_array(values, (*chunks[:-1], -1), name=False), case.x, chunks)
        JOBS[args.job](case, list(args.seeds))


if __name__ == "__main__":
    main()
