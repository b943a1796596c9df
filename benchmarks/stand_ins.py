"""Large stores, slow storage and crowds of workers, on one small machine."""

import asyncio
import logging
import math
import multiprocessing
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask
import numpy as np
import zarr
from zarr.codecs import ZstdCodec
from zarr.storage import WrapperStore

import dtensor as dt
from dtensor.blocked import runs
from dtensor.blocked.tasks import Job, Share
from dtensor.io import Stored
from dtensor.kernels import products
from dtensor.kernels.forms import Tucker

RANK, NOISE = 20, 0.1
LOW_RANK = 4  # at which one machine can do the arithmetic of a crowd
_QUIET = {  # or a process with many workers would do little else
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "5s",
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.interval": "30s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.memory.monitor-interval": "30s",
}


def sample(shape: tuple[int, ...], rank: int = RANK) -> np.ndarray:
    return dt.synthetic.tucker(shape, rank, noise=NOISE, dtype="float32")[0].compute()


def linked(path: Path, shape: tuple[int, ...], chunks: tuple[int, ...], zstd: bool) -> Path:
    """A Zarr store that repeats a block of low rank. Its other chunks are hard links."""
    codec = ZstdCodec() if zstd else None
    array = zarr.create_array(path, shape=shape, chunks=chunks, dtype="f4", compressors=codec)
    block = tuple(c * math.ceil(32 / c) for c in chunks)
    array[tuple(map(slice, block))] = sample(block)
    periods = [b // c for b, c in zip(block, chunks)]
    originals: dict[Any, Path] = {}
    for cell in np.ndindex(*array.cdata_shape):
        file = path / array.metadata.encode_chunk_key(cell)
        original = originals.setdefault(kind := tuple(np.mod(cell, periods)), file)
        file.parent.mkdir(parents=True, exist_ok=True)
        if original.stat().st_nlink > 60_000:  # about as many as a file system allows
            file.write_bytes(original.read_bytes())
            originals[kind] = file
        elif file != original:
            os.link(original, file)
    return path


class Delayed(WrapperStore[Any]):
    """A store that answers each request after 50 ms."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        await asyncio.sleep(0.05)
        return await super().get(key, prototype, byte_range)


class Sleeping(Stored):
    """Repeats one chunk, and sleeps for each. The worker named `slow` takes ten times as long."""

    blocks: dict[tuple[int, ...], np.ndarray] = {}  # noqa: RUF012

    def __init__(self, shape: Any, chunks: Any, seconds: float, slow: Any = None) -> None:
        super().__init__("a sleeping source", shape, np.float32, chunks)
        self.seconds, self.slow = seconds, slow

    def _read(self, region: tuple[slice, ...]) -> np.ndarray:
        from distributed import get_worker

        assert self.chunks is not None
        if self.chunks not in self.blocks:
            with dask.config.set(scheduler="sync"):
                self.blocks[self.chunks] = sample(self.chunks, LOW_RANK)
        counts = [(rows.stop - rows.start) // c for rows, c in zip(region, self.chunks)]
        time.sleep(math.prod(counts) * self.seconds * (10 if get_worker().name == self.slow else 1))
        block = self.blocks[self.chunks]
        return block if math.prod(counts) == 1 else np.tile(block, counts)


def answer_from_a_model(shape: tuple[int, ...], rank: int) -> None:
    """Make this process's workers read nothing, and answer as a planted tensor would.

    Their shares have the true size, so that the client and the scheduler do their true work.
    """
    model = dt.synthetic.tucker(shape, rank)[1]
    core, bases = model.core.astype("f4"), [f.astype("f4") for f in model.factors]

    def answer(_: Any, functions: Any, job: Job) -> Share:
        rows = [basis[part] for basis, part in zip(bases, job.box)]
        if job.kernel == "project":
            factors, keeps, against = job.arguments
            inner = [r if f is None else f.T.astype("f4") @ r for f, r in zip(factors, rows)]
            results = []
            for kept, w in zip(keeps, against):
                view = products.expand(core, [(inner, rows)[m in kept][m] for m in range(3)])
                results.append(view if w is None else products.inner_along(view, w, kept[0]))
        elif job.kernel == "fibres":
            mode, index = job.arguments
            a, b = (r[i] for r, i in zip(rows[:mode] + rows[mode + 1 :], index))
            mixed = np.einsum("jab,ka,kb->jk", np.moveaxis(core, mode, 0), a, b, optimize=True)
            results = [rows[mode] @ mixed]
        elif job.kernel == "spectra":
            modes, width = job.arguments
            roots = [np.linalg.qr(each, mode="r") for each in rows]
            parts = (products.unfold(products.expand(core, roots), m) for m in modes)
            results = [
                np.pad(
                    np.linalg.qr(rows[m])[0] @ np.linalg.qr(part.T, mode="r").T,
                    ((0, 0), (0, width - rank)),
                )
                for m, part in zip(modes, parts)
            ]
        else:
            tile = runs.answer_after.real  # type: ignore[attr-defined]
            return tile(Tucker(core, rows).dense(), functions, job)
        signal = np.vdot(core, products.expand(core, products.gram_matrices(rows)))
        energy = float(signal) + NOISE**2 * products.volume(job.box)
        return Share(dict(zip(job.places, [*results, np.array(energy)])), energy, 0.0)

    answer.real = getattr(runs.answer_after, "real", runs.answer_after)  # type: ignore[attr-defined]
    vars(runs).update(answer_after=answer, _evaluated=lambda *_: None)


def _host(address: str, names: range) -> None:
    from distributed import Worker

    async def serve() -> None:
        where: dict[str, Any] = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        workers = [Worker(address, nthreads=1, name=n, memory_limit=0, **where) for n in names]
        for worker in workers:
            await worker
        await asyncio.gather(*(worker.finished() for worker in workers))

    logging.disable(logging.INFO)
    with dask.config.set(_QUIET), dt.blocked.serial_blas():
        asyncio.run(serve())


@contextmanager
def crowd(workers: int, processes: int) -> Iterator[tuple[Any, list[Any]]]:
    """A client of many workers on loopback, and the few processes that hold them."""
    from distributed import Client, LocalCluster

    context = multiprocessing.get_context("spawn")
    where: dict[str, Any] = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, silence_logs=50, **where) as cluster, Client(cluster) as client:
        address = cluster.scheduler_address
        hosts = [
            context.Process(target=_host, args=(address, range(n, workers, processes)), daemon=True)
            for n in range(processes)
        ]
        try:
            for host in hosts:
                host.start()
            client.wait_for_workers(workers, 300)
            yield client, hosts
        finally:
            for host in hosts:
                host.kill()
