"""How tiles get to the arithmetic: runs, read-ahead, reused buffers, and shelves."""

import asyncio
import pickle
import threading

import dask
import numcodecs
import numpy as np
import oracles
import pytest
import zarr
from distributed import Client, get_worker
from numpy.testing import assert_allclose, assert_array_equal
from zarr.storage import LocalStore, WrapperStore

from dtensor.blocked import as_blocked, course, dispatch_cluster
from dtensor.blocked.shelf import Shelf, Terms
from dtensor.io import Stored, as_array
from dtensor.kernels import buffers
from dtensor.kernels.reading import GapFound

VALUES = np.abs(oracles.low_rank((96, 80, 72), (3, 3, 3), 0.1))


class Noted(Stored):
    """Notes its reads in the class, which workers in this process share."""

    reads: list = []  # noqa: RUF012
    gate = threading.Event()

    def __init__(self, stuck=None, repeats=1):
        """The worker named `stuck` waits for the gate."""
        super().__init__("noted", (96 * repeats, 80, 72), float, (8, 20, 24))
        self.stuck = stuck
        self.reads.clear()

    def _read(self, region):
        if get_worker().name == self.stuck:
            self.gate.wait(60)
        block = VALUES[np.arange(region[0].start, region[0].stop) % 96, *region[1:]]
        self.reads.append((get_worker().address, block.size / np.prod(self.shape)))
        return block


@pytest.fixture
def client():
    ports = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    where = {"processes": False, "protocol": "tcp://", "host": "127.0.0.1", **ports}
    stealing = {"distributed.scheduler.work-stealing": False}
    with dask.config.set(stealing), Client(n_workers=3, threads_per_worker=1, **where) as client:
        yield client


@pytest.fixture
def no_backups(monkeypatch):
    """On a busy machine, a second copy of a run would spoil a count."""
    monkeypatch.setattr(dispatch_cluster, "_GRACE", np.inf)


def by_row(tensor):
    return tensor.views([np.ones((n, 1)) for n in tensor.shape], [(1,)])[0].ravel()


@pytest.mark.parametrize("tiles", [1, 7, 500, 160_000])
@pytest.mark.parametrize("threads", [1, 3, 256])
def test_runs_cover_the_tiles_and_are_few(tiles, threads):
    sizes = list(course.lengths(tiles, threads, 10**6))
    assert sum(sizes) == tiles
    assert sizes == sorted(sizes, reverse=True)
    assert len(sizes) <= 14 * threads


def test_a_cluster_s_tasks_do_not_grow_with_the_data(client, no_backups, monkeypatch):
    def tasks():
        prefixes = client.cluster.scheduler.task_prefixes.values()
        return sum(prefix.state_counts["memory"] for prefix in prefixes)

    monkeypatch.setattr(dispatch_cluster, "_LIGHT", 10**5)  # so the factors go as a task
    counts = []
    for repeats in 2, 8:
        before = tasks()
        found = by_row(as_blocked(Noted(repeats=repeats), 2**19))
        assert_allclose(found, repeats * VALUES.sum((0, 2)))
        counts.append(tasks() - before)
    assert len(Noted.reads) > 10 * counts[1]
    assert counts[1] < 1.3 * counts[0]
    assert "dtensor_project_factors" in client.cluster.scheduler.task_prefixes


def test_a_stuck_worker_neither_delays_nor_changes_the_sum(client):
    expected = by_row(as_blocked(Noted(), 2**20))
    try:
        assert_array_equal(by_row(as_blocked(Noted(stuck=0), 2**20)), expected)
        assert len({worker for worker, _ in Noted.reads}) == 2
    finally:
        Noted.gate.set()


def test_a_shelf_serves_any_box_that_it_covers():
    shelf, x = Shelf(), np.asfortranarray(VALUES)
    terms = Terms("", x[:64].nbytes, 1)
    assert shelf.offer(np.s_[0:8, 0:8, 0:8], x[:8, :8, :8], terms._replace(generation=0))
    boxes = [np.s_[i : i + 32, 0:80, 0:72] for i in (0, 32, 64)]
    kept = [shelf.offer(box, x[box], terms) for box in boxes]
    assert kept == [True, True, False]
    for box in np.s_[3:9, 1:70, 0:72], np.s_[20:64, 5:80, 3:50]:
        assert_array_equal(shelf.take(box), x[box])
    assert shelf.take(np.s_[60:65, 0:1, 0:1]) is None
    assert len(pickle.dumps(shelf)) < 200
    shelf.trim(x[:40].nbytes)
    assert shelf.nbytes == x[:32].nbytes


def test_a_pass_that_a_gap_ends_counts_what_it_read():
    values = VALUES.copy()
    values[40, 0, 0] = np.nan
    source = oracles.Counted(values, (4, 80, 72))
    tensor = as_blocked(source.dask, 2**21)
    with dask.config.set(scheduler="sync"), pytest.raises(GapFound):
        tensor.measure_energy()
    assert tensor.meter.reads == pytest.approx(source.passes)
    assert source.passes < 0.6


def test_a_buffer_is_reused_only_when_no_view_is_left():
    with buffers.reusing():
        view = buffers.empty((300, 300), float).T[1:][::2]
        other = buffers.empty((300, 300), float)
        assert not np.may_share_memory(view, other)
        address = other.ctypes.data
        del other
        assert buffers.empty((299, 600), "f4").ctypes.data == address


class Far(WrapperStore):
    waiting = most = 0

    async def get(self, key, prototype, byte_range=None):
        Far.waiting += 1
        Far.most = max(Far.most, Far.waiting)
        await asyncio.sleep(0.05 * ("c/" in key))
        Far.waiting -= 1
        return await super().get(key, prototype, byte_range)


def test_distant_chunks_are_asked_for_together_and_ahead(tmp_path):
    zarr.create_array(tmp_path, data=VALUES, chunks=(1, 80, 72))
    Far.most, x = 0, zarr.open_array(Far(LocalStore(tmp_path)), mode="r")
    with dask.config.set(num_workers=1):
        assert as_blocked(x, 2**24).measure_energy() == pytest.approx(np.sum(VALUES**2))
    assert 2**20 < Far.most * VALUES[0].nbytes < 2**24 / 4  # a tile has at most 2**20 bytes


LAYOUTS = [
    {},
    {"compressors": None},
    {"compressors": zarr.codecs.BloscCodec()},
    {"compressors": None, "serializer": zarr.codecs.BytesCodec(endian="big")},
    {"shards": (60, 120, 60)},
    {"zarr_format": 2, "compressors": None, "dtype": ">f8"},
    {"zarr_format": 2, "order": "F"},
]


@pytest.mark.parametrize("far", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_chunks_decoded_in_place_are_what_zarr_reads(layout, far, tmp_path):
    layout = {"dtype": "f8", "chunks": (30, 60, 60), "fill_value": 7} | layout
    array = zarr.create_array(tmp_path, shape=VALUES.shape, **layout)
    array[:60] = VALUES[:60]  # the rest is never written
    stored = as_array(zarr.open_array(Far(LocalStore(tmp_path)), mode="r") if far else array)
    for key in np.s_[:], np.s_[:60, :60, :60], np.s_[25:70, 3:70, 59:61]:
        assert_array_equal(stored[key], array[key])


@pytest.mark.parametrize("far", [False, True])
@pytest.mark.parametrize("zstd", [False, True])
def test_a_chunk_of_the_wrong_size_is_refused(zstd, far, tmp_path):
    codec = {} if zstd else {"compressors": None}
    array = zarr.create_array(tmp_path, data=VALUES, chunks=(48, 80, 72), **codec)
    stored = as_array(zarr.open_array(Far(LocalStore(tmp_path)), mode="r") if far else array)
    for data in VALUES[:48].tobytes()[:-1], VALUES[:49].tobytes():
        (tmp_path / "c/0/0/0").write_bytes(numcodecs.Zstd().encode(data) if zstd else data)
        with pytest.raises(OSError, match="Cannot read"):
            stored[:48]
