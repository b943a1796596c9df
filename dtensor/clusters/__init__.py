"""Starting a Dask cluster that suits a long fit."""

import asyncio
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask

from dtensor import options
from dtensor.clusters.jobs import Keeper
from dtensor.io.extras import require

_SYSTEMS = {"slurm": "SLURMCluster", "pbs": "PBSCluster"}
_WALLTIME = re.compile(r"(\d+):([0-5]\d):([0-5]\d)")
_WORD = re.compile(r"[\w.,:@+/-]+")
# A terminal's Ctrl-C and Jupyter's stop button signal the whole process group.
_IGNORE_INTERRUPTS = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"


@contextmanager
def local(
    workers: int | None = None,
    threads: int = 1,
    memory: int | str | None = None,
    dashboard_port: int = 0,
) -> Iterator[Any]:
    """A `Client` of worker processes on this machine. Everything listens on loopback only.

    Ctrl-C and Jupyter's stop button end a fit, and leave the workers running.

    Parameters
    ----------
    workers : int, optional
        By default, enough to use every core.
    threads, memory
        Of each worker. By default they share the machine's memory.
    dashboard_port : int
        By default any free one; see ``client.dashboard_link``.
    """
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=None if workers is None else options.integer(workers, "workers"),
            threads_per_worker=options.integer(threads, "threads"),
            memory_limit=options.memory_bytes(memory) or "auto",
            host="127.0.0.1",
            dashboard_address=f"127.0.0.1:{dashboard_port:d}",
            worker_dashboard_address="127.0.0.1:0",
            preload=[*dask.config.get("distributed.worker.preload"), _IGNORE_INTERRUPTS],
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@contextmanager
def batch(
    system: str,
    workers: int = 1,
    threads: int = 1,
    memory: int | str = "4GB",
    dashboard_port: int = 0,
    *,
    walltime: str = "01:00:00",
    **settings: Any,
) -> Iterator[Any]:
    """A `Client` of workers that are batch jobs, one each, through dask-jobqueue.

    Workers retire before their walltime, and lost jobs are replaced. If jobs keep ending before
    their workers connect, a fit raises `OSError`. Connections need a TLS key that is made for
    this cluster, and the dashboard listens on loopback only.

    Parameters
    ----------
    system : {"slurm", "pbs"}
    workers, threads, memory, dashboard_port
        As for `local`.
    walltime : str
        Of each job, as hours:minutes:seconds.
    **settings
        For dask-jobqueue, such as `queue`, `account` and `interface`. The keys go in
        `shared_temp_directory`, which the jobs must see; by default, in the home folder.
    """
    from distributed import Client

    options.integer(workers, "workers")
    settings.setdefault("shared_temp_directory", Path.home())
    with _job_cluster(system, threads, memory, dashboard_port, walltime, settings) as cluster:
        cluster.sync(_submit_first, cluster, system)
        cluster.scale(jobs=workers)
        keeper = Keeper(cluster, system, settings.get("log_directory") or Path.cwd())
        keeping = asyncio.run_coroutine_threadsafe(keeper.run(), cluster.loop.asyncio_loop)
        try:
            with Client(cluster) as client:
                yield client
        finally:
            keeping.cancel()


async def _submit_first(cluster: Any, system: str) -> None:
    """A wrong queue or account must be an error. `scale` would only log it, and wait forever."""
    from distributed import Status

    cluster.worker_spec.update(cluster.new_worker_spec())
    try:
        await cluster
    except (RuntimeError, FileNotFoundError) as error:
        cluster.worker_spec.clear()
        for job in cluster.workers.values():
            job.status = Status.failed
        cluster.workers.clear()
        reason = str(error).rpartition("stderr:")[2].strip()
        raise OSError(f"Cannot submit a {system} job: {reason}") from None


def _job_cluster(
    system: str, threads: int, memory: int | str, port: int, walltime: str, settings: dict[str, Any]
) -> Any:
    if system not in _SYSTEMS:
        raise ValueError(f'The batch system must be "slurm" or "pbs", not {system!r}.')
    parts = _WALLTIME.fullmatch(walltime)
    seconds = sum(int(n) * unit for n, unit in zip(parts.groups(), (3600, 60, 1))) if parts else 0
    if seconds < 60:
        raise ValueError(f"walltime must be like 01:30:00, and a minute or more, not {walltime!r}.")
    for name in "queue", "account", "interface", "shared_temp_directory":
        if settings.get(name) and not _WORD.fullmatch(str(settings[name])):  # for a shell script
            raise ValueError(f"{name}={settings[name]!r} has characters that a job script cannot.")
    # Workers leave at different times, and each has time left to hand over its results.
    stagger = min(seconds // 12, 240)
    lifetime = seconds - stagger - min(seconds // 4, 120)
    arguments = ["--lifetime", f"{lifetime}s", "--lifetime-stagger", f"{stagger}s"]
    arguments += ["--dashboard-address", "127.0.0.1:0", *settings.pop("worker_extra_args", ())]
    scheduler = {"dashboard_address": f"127.0.0.1:{port:d}"} | settings.pop("scheduler_options", {})
    require("cryptography", "cluster")
    return getattr(require("dask_jobqueue", "cluster"), _SYSTEMS[system])(
        cores=options.integer(threads, "threads"),
        processes=1,
        memory=f"{options.memory_bytes(memory)}B",
        walltime=walltime,
        worker_extra_args=arguments,
        scheduler_options=scheduler,
        **{"security": True, "python": shlex.quote(sys.executable), **settings},
    )
