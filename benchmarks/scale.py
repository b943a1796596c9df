"""Measures what limits large fits: the read, distant storage, and a cluster's serial work."""

import argparse
import math
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import dask.array as da
import numpy as np
import zarr
from zarr.storage import LocalStore

import dtensor as dt
from benchmarks import stand_ins
from benchmarks.out_of_core import difference
from benchmarks.stand_ins import LOW_RANK, RANK
from dtensor.blocked import dispatch_cluster, keeping
from dtensor.blocked.course import lengths

_RATE = 1e9  # bytes a second for each worker, in the projection


def _spent(call: Callable[[], Any], repeats: int = 1) -> tuple[Any, float, float]:
    """Its result, and the least seconds that it took: by the clock, and of this process's CPU."""
    times = []
    for _ in range(repeats):
        began = np.array([time.perf_counter(), time.process_time()])
        result = call()
        times.append([time.perf_counter(), time.process_time()] - began)
    return result, *np.min(times, axis=0)


def _fit(x: Any, rank: int = RANK) -> Any:
    return dt.tucker(x, rank, progress=False)


def _nothing_kept() -> Any:
    """As for data far larger than all the memory there is."""
    return mock.patch.object(keeping, "capacity", return_value=0)


def _sum(array: Any) -> Any:
    return da.from_zarr(array).sum().compute()


def _warm_up() -> None:
    _fit(zarr.create_array({}, data=stand_ins.sample((96, 96, 96)), chunks=(48, 48, 48)))


def stores(folder: Path, gigabytes: float = 4.3) -> None:
    """Default Tucker fits of local Zarr stores against Dask's sum, in a warm page cache."""
    entries = gigabytes * 1e9 / 4
    side, length = 128 * max(round(entries ** (1 / 3) / 128), 1), 32 * math.ceil(entries / 2**21)
    cubes, frames = ((side,) * 3, (128,) * 3), ((length, 256, 256), (32, 256, 256))
    _warm_up()
    print("Seconds and ratios are by the clock, and in brackets of CPU.")
    for zstd in False, True:
        for shape, chunks in cubes, frames, (cubes[0], (1, side, side)):
            path = stand_ins.linked(folder / f"{zstd}{chunks}", shape, chunks, zstd)
            _, *total = _spent(partial(_sum, zarr.open_array(path, mode="r")), 2 - zstd)
            model, *fit = _spent(partial(_fit, path), 2 - zstd)
            ratio, passes = np.divide(fit, total), model.report.passes
            print(
                f"{'zstd' if zstd else 'raw':<5}{chunks!s:<17}sum {_both(total)}  fit {_both(fit)}"
                f"  {passes:.2f} passes  fit/sum {_both(ratio)}  pass/sum {_both(ratio / passes)}",
                flush=True,
            )


def _both(pair: Any) -> str:
    return "{:.2f} ({:.2f})".format(*pair)


def distant(folder: Path, gigabytes: float = 4.3, side: int = 512) -> None:
    """A fit with 50 ms a request and one frame per chunk, against one read from the local disk."""
    shape = (32 * math.ceil(gigabytes * 1e9 / 128 / side**2), side, side)
    _warm_up()
    for zstd in False, True:
        path = stand_ins.linked(folder / str(zstd), shape, (1, side, side), zstd)
        _, *read = _spent(partial(_sum, zarr.open_array(path, mode="r")))
        far = zarr.open_array(stand_ins.Delayed(LocalStore(path, read_only=True)), mode="r")
        model, *fit = _spent(partial(_fit, far))
        ratio, passes = np.divide(fit, read), model.report.passes
        print(
            f"{'zstd' if zstd else 'raw':<5}local read {_both(read)}  distant fit {_both(fit)}"
            f"  {passes:.2f} passes  fit/read {_both(ratio)}  pass/read {_both(ratio / passes)}",
            flush=True,
        )


def _serial(x: Any, rank: int = RANK) -> tuple[Any, float]:
    """A fit, and the CPU seconds of this process, with its scheduler, net of idling."""
    _, waited, idle = _spent(partial(time.sleep, 5))
    model, seconds, cpu = _spent(partial(_fit, x, rank))
    net = cpu - idle * seconds / waited
    print(f"{model.report.passes:.2f} passes in {seconds:.0f} s, error {model.error:.4f}", end="; ")
    print(f"client and scheduler {cpu:.2f} s, net of idling {net:.2f} s")
    return model, net


def serial(folder: Path, gigabytes: float = 34.4) -> None:
    """The client's and the scheduler's CPU in a fit of an uncompressed cube, on two workers."""
    side = 128 * max(round((gigabytes * 1e9 / 4) ** (1 / 3) / 128), 1)
    path = stand_ins.linked(folder / "x", (side,) * 3, (128,) * 3, zstd=False)
    with dt.clusters.local(2, memory="2GB"):
        _warm_up()
        print(f"{4 * side**3 / 1e9:.1f} GB: ", end="", flush=True)
        _serial(path)


def projection(
    folder: Path, terabytes: float = 1.0, workers: int = 256, rank: int = LOW_RANK
) -> None:
    """The same for a huge cube, in the tasks of many workers. A few stand in, and read nothing."""
    side = 128 * round((terabytes * 1e12 / 4) ** (1 / 3) / 128)
    x = zarr.create_array(folder / "x", shape=(side,) * 3, chunks=(128,) * 3, dtype="f4")
    _warm_up()
    many = mock.patch.object(
        dispatch_cluster, "lengths", lambda n, _, most: lengths(n, workers, most)
    )
    with stand_ins.crowd(min(workers, 8), 2) as (client, _), _nothing_kept(), many:
        hosts = {info["name"]: w for w, info in client.scheduler_info(-1)["workers"].items()}
        client.run(stand_ins.answer_from_a_model, x.shape, rank, workers=[hosts[0], hosts[1]])
        print(f"{x.nbytes / 1e12:.2f} TB: ", end="", flush=True)
        model, net = _serial(x, rank)
    work = model.report.passes * x.nbytes / _RATE / workers
    print(f"{workers} workers at 1 GB/s read for {work:.1f} s. If none of the serial work", end=" ")
    print(f"overlapped that, the efficiency would be {work / (work + net):.0%}.")


def crowd(folder: Path, workers: int = 32, seconds: float = 10.0) -> None:
    """Fits on many workers, whose source sleeps for so many seconds a pass."""
    shape, chunks = (32 * workers, 768, 512), (64, 64, 128)
    source = partial(stand_ins.Sleeping, shape, chunks, seconds / 24)
    with stand_ins.crowd(workers, 4) as (_, hosts):
        _fit(stand_ins.Sleeping((8 * workers, 256, 256), chunks, 0.01), LOW_RANK)
        total = _spent(
            da.from_array(source(), chunks, meta=np.empty((0, 0, 0), "f4")).sum().compute
        )
        print(f"sum {total[1]:.1f} s", flush=True)

        def show(name: str, x: Any, other: float, what: str) -> tuple[Any, float]:
            model, took, _ = _spent(partial(_fit, x, LOW_RANK))
            passes = model.report.passes
            print(
                f"{name}: {took:.1f} s, {passes:.2f} passes, {took / other:.2f} of {what}",
                flush=True,
            )
            return model, took

        model, took = show("fit", source(), total[1], "the sum")
        show("one worker ten times slower", source(slow=0), took, "that")
        with _nothing_kept():
            show("nothing kept", source(), total[1], "the sum")
        threading.Timer(seconds / 2, hosts[0].kill).start()
        broken, _ = show("a quarter of the workers killed", source(), total[1], "the sum")
        print(f"that model differs by {difference(model.form, broken.form):.1e}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    commands = parser.add_subparsers(required=True)
    runs: list[Any] = [stores, distant, serial, projection, crowd]
    for run in runs:
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.add_argument("--folder", help="where files are written, then removed")
        command.set_defaults(run=run)
        for name, default in zip(list(run.__annotations__)[1:], run.__defaults__):
            command.add_argument(f"--{name}", type=type(default), default=default)
    options = vars(parser.parse_args(argv))
    with tempfile.TemporaryDirectory(dir=options.pop("folder")) as folder:
        options.pop("run")(Path(folder).resolve(), **options)


if __name__ == "__main__":
    main()
