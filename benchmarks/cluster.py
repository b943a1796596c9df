"""Measures dtensor on a local cluster: scaling, memory, kills, and the MWU paper's tensors."""

import argparse
import math
import multiprocessing
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import dtensor as dt
from benchmarks.isolate import isolated
from benchmarks.measure import timed
from benchmarks.out_of_core import difference, write
from dtensor import clusters
from dtensor.planning import plan

KILLED = {
    "tucker": ("tucker", {"tol": 0, "max_sweeps": 6}),
    "cp": ("cp", {"tol": 0, "max_sweeps": 4}),
    "singleshot": ("tucker", {"method": "singleshot", "tol": 0, "max_sweeps": 3}),
    "mwu": ("cp", {"method": "mwu", "tol": 0, "max_sweeps": 6}),
}
SHAPES = [
    ((600, 600, 600), (100, 100, 100), "tucker", 10),
    ((800, 576, 384), (1, 576, 384), "tucker", 20),
    ((1_000_000, 12, 12), (20_000, 12, 12), "cp", 5),
    ((24,) * 6, (12,) * 6, "tucker", 4),
    ((120, 120, 120, 120), (30, 30, 60, 60), "cp", 8),
    ((200_000, 30, 30), (4000, 30, 30), "tucker", (None, 3, 3)),
]


def killed_fit(name: str, side: int, checkpoint: Path | None, begun: Any = None) -> Any:
    call, options = KILLED[name]
    x, _ = dt.synthetic.cp((side,) * 3, 4, noise=0.2, collinearity=0.7, chunks=side // 5)
    if begun is not None:
        begun.send(True)
    with warnings.catch_warnings(action="ignore", category=dt.ConvergenceWarning):
        fit = getattr(dt, call)
        return fit(x, 4, memory="8MB", progress=False, checkpoint=checkpoint, **options)


def survive(name: str, count: int, side: int, folder: Path) -> tuple[int, float]:
    """How many fits ended through `count` kills, and their largest gap to an unbroken one."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["benchmarks.out_of_core", "dtensor.planning", "dtensor.checkpoints", "dtensor.synthetic"]
    )
    whole, seconds = timed(partial(killed_fit, name, side, None))
    rng, gaps, path = np.random.default_rng(0), [], folder / name

    def finish() -> None:
        model = killed_fit(name, side, path)
        assert model.report.sweeps == whole.report.sweeps
        gaps.append(difference(whole.form, model.form))
        shutil.rmtree(path)

    while count:
        waiting, begun = context.Pipe(duplex=False)
        process = context.Process(target=killed_fit, args=(name, side, path, begun))
        process.start()
        begun.close()
        waiting.recv()
        process.join(rng.uniform(0, 0.2 + seconds / 4))
        process.kill()
        process.join()
        assert process.exitcode in (0, -9)
        count -= process.exitcode == -9
        if process.exitcode == 0 or not count:
            finish()
    return len(gaps), max(gaps)


def kills(folder: Path, count: int = 20) -> None:
    """Kill the client with SIGKILL at random moments, rerunning it each time."""
    for name in KILLED:
        fits, gap = survive(name, count, 150, folder)
        print(f"{name:<11}{count} kills in {fits} fit(s); differs from unbroken by {gap:.1e}")


def scaling(folder: Path, gigabytes: float = 4.2) -> None:
    """The default Tucker of a zstd Zarr store, on one worker, on two, and on threads."""
    side = 128 * math.ceil((gigabytes * 1e9 / 4) ** (1 / 3) / 128)
    x, _ = dt.synthetic.tucker((side,) * 3, 20, noise=0.1, chunks=128, dtype="float32")
    write(x, folder / "x.zarr", x.chunksize)
    print(f"{x.shape} float32, {x.nbytes / 1e9:.2f} GB, chunks of 128, rank 20, warm page cache")
    runs = [(1, True), (2, True), (1, False), (2, False), (0, False)]
    *times, threads = (isolated(time_store, str(folder / "x.zarr"), *run) for run in runs)
    print(f"threads: {threads:.2f} s")
    for label, one, two in ("a core each", *times[:2]), ("unpinned", *times[2:]):
        print(f"{label}: one worker {one:.2f} s, two {two:.2f} s", end="; ")
        print(f"one / two {one / two:.2f}, two / threads {two / threads:.2f}")


def time_store(path: str, workers: int, pinned: bool) -> float:
    """The better of two fits, so that the workers' imports are not counted."""
    fit = partial(dt.tucker, path, 20, progress=False)
    if not workers:
        return min(timed(fit)[1] for _ in range(2))
    with clusters.local(workers) as client:
        # Zarr decodes in threads of its own, so an unpinned worker takes every core that is free.
        for pid, core in zip(client.run(os.getpid).values(), sorted(os.sched_getaffinity(0))):
            for thread in psutil.Process(pid).threads() if pinned else ():
                os.sched_setaffinity(thread.id, {core})
        return min(timed(fit)[1] for _ in range(2))


@contextmanager
def watching(pids: list[int]) -> Iterator[dict[str, Any]]:
    """The peak resident memory of each process over its memory at the start; Linux only."""

    def status(pid: int, field: str) -> int:
        return 1024 * int(Path(f"/proc/{pid}/status").read_text().split(field)[1].split()[0])

    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    found = {"before": [status(pid, "VmRSS:") for pid in pids]}
    yield found
    found["peaks"] = [status(pid, "VmHWM:") for pid in pids]
    found["growth"] = [peak - before for peak, before in zip(found["peaks"], found["before"])]


def _warm_up() -> None:
    dt.cp(dt.synthetic.cp((80, 80, 80), 2, noise=0.1, chunks=20)[0], 2, progress=False)


def memory(folder: Path) -> None:
    """Peak resident memory against the plan, in MB, with two workers."""
    print(f"{'shape, chunks, model, rank':<70}{'worker':>8}{'plan':>6}{'client':>8}{'plan':>6}")
    for number, case in enumerate(SHAPES):
        row = [round(nbytes / 1e6) for nbytes in isolated(fit_watched, number)]
        print("{:<70}{:8}{:6}{:8}{:6}".format(str(case)[1:-1], *row), flush=True)


def fit_watched(number: int) -> list[int]:
    shape, chunks, call, rank = SHAPES[number]
    x, _ = dt.synthetic.cp(shape, 3, noise=0.1, chunks=chunks, dtype="float32")
    with clusters.local(2) as client:
        _warm_up()
        planned = plan(x, rank, model=call)
        with watching([os.getpid(), *client.run(os.getpid).values()]) as seen:
            getattr(dt, call)(x, rank, max_sweeps=3, progress=False)
    here, *workers = seen["growth"]
    return [max(workers), planned.worker_memory, here, planned.client_memory]


def paper(folder: Path, length: int = 100_000, max_passes: int = 0, checkpoint: str = "") -> None:
    """The default CP of a lazy 366 x 366 x length tensor of rank 5 and collinearity 0.9."""
    x, planted = dt.synthetic.cp((366, 366, length), 5, collinearity=0.9, chunks=(61, 61, 512))
    options: dict[str, Any] = {"max_passes": max_passes or None}
    options["checkpoint"] = checkpoint or folder / "fit"
    with clusters.local(2, memory="1GB") as client:
        print(plan(x, 5, model="cp", **options), flush=True)
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        costs = Costs(client)
        with watching([process.pid for process in family]) as seen:
            model, seconds = timed(partial(dt.cp, x, 5, progress=False, **options))
        print(f"{x.nbytes / 1e9:.0f} GB: {seconds:.0f} s, {model.report}, error {model.error}")
        print("peak MB by process", [round(peak / 1e6) for peak in seen["peaks"]], end=", ")
        print(f"in all {sum(seen['peaks']) / 1e9:.2f} GB")
        cosines = [abs(a.T @ b).max(axis=0) for a, b in zip(model.factors, planted.factors)]
        print(f"1 - least cosine with a planted column: {1 - np.min(cosines):.1e}")
        print(f"distance from the planted model: {difference(planted, model.form):.1e}")
        costs.show()


class Costs:
    """What a fit spends in parallel and in series, and what that implies for more workers."""

    def __init__(self, client: Any) -> None:
        self.client, self.before = client, self._read(client)

    @staticmethod
    def _read(client: Any) -> np.ndarray:
        def scheduler(dask_scheduler: Any) -> list[float]:
            prefixes = dask_scheduler.task_prefixes.values()
            tasks = sum(p.state_counts["memory"] for p in prefixes)
            work = sum(p.all_durations["compute"] for p in prefixes)
            return [tasks, work, time.thread_time()]

        def moved(dask_worker: Any) -> int:
            return dask_worker.transfer_outgoing_bytes_total

        here = [time.thread_time(), sum(client.run(moved).values())]
        return np.array([*client.run_on_scheduler(scheduler), *here])

    def show(self) -> None:
        tasks, work, loop, solver, moved = self._read(self.client) - self.before
        block = self.client.submit(np.ones, 2**23)
        self.client.submit(len, block).result()
        rate = 2**26 / min(timed(block.result)[1] for _ in range(3))
        print(f"{tasks:.0f} tasks; work {work:.0f} s; client {solver:.1f} s")
        print(f"scheduler {1e3 * loop / tasks:.2f} ms a task")
        print(f"workers sent {moved / 1e9:.2f} GB; a large result moves at {rate / 1e9:.2f} GB/s")
        for workers in 2, 16, 256:
            seconds = work / workers + loop + solver + moved / rate / workers
            print(f"projection for {workers} workers: {seconds:.0f} s")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for run, numbers in (
        (kills, {"--count": int}),
        (scaling, {"--gigabytes": float}),
        (memory, {}),
        (paper, {"--length": int, "--max-passes": int, "--checkpoint": str}),
    ):
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.add_argument("--folder", help="where files are written, then removed")
        command.set_defaults(run=run)
        for name, kind in numbers.items():
            command.add_argument(name, type=kind, default=argparse.SUPPRESS)
    options = vars(parser.parse_args(argv))
    with tempfile.TemporaryDirectory(dir=options.pop("folder")) as folder:
        options.pop("run")(Path(folder).resolve(), **options)


if __name__ == "__main__":
    main()
