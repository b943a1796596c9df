"""Times dtensor on data that it does not hold in memory."""

import argparse
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import zarr
from zarr.codecs import ZstdCodec

import dtensor as dt
from benchmarks.isolate import isolated
from benchmarks.measure import Row, best_of, peak_mb, timed
from dtensor.kernels.forms import Kruskal, Tucker

RANK = 5
NOISE = 0.1
INPUTS = ("zarr", "order6", "long")


def write(x: da.Array, path: Path, chunks: Any) -> None:
    """Stores `x`, whose blocks must be whole multiples of `chunks`, as zstd Zarr."""
    store: Any = zarr.create_array(
        path, shape=x.shape, chunks=chunks, dtype=x.dtype, compressors=ZstdCodec()
    )
    da.store(x, store, lock=False)


def passes(folder: Path, gigabytes: float) -> None:
    """One pass of the default Tucker fit (its whole time over its passes) against Dask's sum."""
    side = 32 * max(1, round((gigabytes * 1e9 / 4) ** (1 / 3) / 32))
    shape = (side,) * 3
    print(f"{shape} float32, {4 * side**3 / 1e9:.2f} GB, zstd, warm page cache, rank 20")
    print(f"{'chunks':<18}{'sum s':>8}{'fit s':>8}{'passes':>8}{'pass s':>8}{'pass / sum':>12}")
    for chunks in (128, 128, 128), (1, side, side), (32, 32, 32):
        blocks = [max(n, 128) if chunks[0] > 1 else 8 * n for n in chunks]
        x, _ = dt.synthetic.tucker(shape, 20, noise=NOISE, chunks=tuple(blocks), dtype="float32")
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            path = Path(scratch, "x.zarr")
            write(x, path, chunks)
            total, fit, count = isolated(time_pass, str(path))
        print(
            f"{chunks!s:<18}{total:8.2f}{fit:8.2f}{count:8.2f}{fit / count:8.2f}"
            f"{fit / count / total:12.2f}",
            flush=True,
        )


def time_pass(path: str) -> tuple[float, float, float]:
    # Given a path, Dask would read through fsspec; an open array gives it the same store as ours.
    _, total = best_of(lambda: da.from_zarr(zarr.open_array(path, mode="r")).sum().compute(), 3)
    model, fit = best_of(partial(dt.tucker, path, 20, progress=False), 4)
    return total["seconds"], fit["seconds"], model.report.passes


def lazy(name: str, gigabytes: float) -> da.Array:
    entries = gigabytes * 1e9 / 4
    side = max(RANK, round(math.sqrt(entries / 1e6)))
    shape = {
        "zarr": (round(entries ** (1 / 3)),) * 3,
        "order6": (max(RANK, round(entries ** (1 / 6))),) * 6,
        "long": (side, side, min(10**6, round(entries / side**2))),
    }[name]
    chunks = 128 if name == "zarr" else "auto"
    return dt.synthetic.cp(shape, RANK, noise=NOISE, chunks=chunks, dtype="float32")[0]


def large(folder: Path, gigabytes: float, inputs: list[str], threads_only: bool) -> None:
    """Both default fits, on threads and on a local cluster, each in a fresh process."""
    print(f"rank {RANK}; the planted model's error is {NOISE / math.hypot(1, NOISE):.5f}")
    for name in inputs:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            x = lazy(name, gigabytes)
            print(f"{name}: {x.shape} float32, {x.nbytes / 1e9:.2f} GB", flush=True)
            if name == "zarr":
                write(x, Path(scratch, "x.zarr"), x.chunksize)
            for job in "tucker", "cp":
                for scheduler in ["threads"] if threads_only else ["threads", "cluster"]:
                    row = isolated(fit_large, name, gigabytes, scratch, job, scheduler)
                    peaks = " + ".join(f"{mb:.0f}" if mb else "?" for mb in row["peaks_mb"])
                    print(
                        f"  {job:<7}{scheduler:<8}{row['seconds']:8.1f} s{row['passes']:6.2f}"
                        f" passes  error {row['error']:.6f}  peak MB {peaks}",
                        flush=True,
                    )
                if threads_only:
                    continue
                models = [dt.load(Path(scratch, f"{job}-{s}.zarr")) for s in ("threads", "cluster")]
                form = Tucker if job == "tucker" else Kruskal
                gap = difference(*(form(*model) for model in models))
                print(f"  {job:<7}relative difference between the two models: {gap:.1e}")


def fit_large(name: str, gigabytes: float, folder: str, job: str, scheduler: str) -> Row:
    x = Path(folder, "x.zarr") if name == "zarr" else lazy(name, gigabytes)
    with running_on(scheduler) as client:
        model, seconds = timed(partial(getattr(dt, job), x, RANK, progress=False))
        peaks = [peak_mb(), *(client.run(peak_mb).values() if client else ())]
    model.save(Path(folder, f"{job}-{scheduler}.zarr"))
    passes = model.report.passes
    return {"seconds": seconds, "passes": passes, "error": model.error, "peaks_mb": peaks}


@contextmanager
def running_on(scheduler: str) -> Iterator[Any]:
    if scheduler == "threads":
        yield None
        return
    from distributed import Client, LocalCluster

    loopback: dict[str, Any] = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(threads_per_worker=1, **loopback) as cluster, Client(cluster) as client:
        yield client


def difference(a: Any, b: Any) -> float:
    """‖a − b‖ / ‖a‖, taken in a basis that spans the factors of both."""
    pairs = list(zip(a.factors, b.factors))
    bases = [np.linalg.qr(np.hstack(pair).astype(np.float64))[0] for pair in pairs]
    first, second = (
        type(m)(m[0], [q.T @ f for q, f in zip(bases, m.factors)]).dense() for m in (a, b)
    )
    return float(np.linalg.norm(first - second) / np.linalg.norm(first))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.out_of_core", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for run, size in (passes, 0.8), (large, 30):
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.add_argument("folder", type=Path, help="where stores are written, then removed")
        command.add_argument("--gigabytes", type=float, default=size, help=f"default {size}")
        command.set_defaults(run=run)
        if run is large:
            command.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
            command.add_argument("--threads-only", action="store_true", help="skip the cluster")
    options = vars(parser.parse_args(argv))
    options["folder"] = options["folder"].resolve()
    if not options["folder"].is_dir():
        parser.error(f"{options['folder']} is not a folder")
    if not options["gigabytes"] >= 1e-4:
        parser.error("--gigabytes must be at least 0.0001")
    options.pop("run")(**options)


if __name__ == "__main__":
    main()
