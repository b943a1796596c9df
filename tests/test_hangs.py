"""Where a fit could wait for ever, it finishes or says what it is waiting for."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client, get_task_stream, get_worker
from numpy.testing import assert_allclose

import dtensor as dt
from dtensor.blocked import Meter, as_blocked, waiting
from dtensor.io import Stored, as_dask, faults

pytestmark = pytest.mark.filterwarnings("ignore::dtensor.ConvergenceWarning")
VALUES = np.random.default_rng(0).random((24, 20, 16))


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(waiting, "_PATIENCE", 0.05)
    ports = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    where = {"processes": False, "protocol": "tcp://", "host": "127.0.0.1", **ports}
    with Client(n_workers=2, threads_per_worker=1, **where) as client:
        yield client


def within_a_minute(job):
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(job).result(60)
    finally:
        pool.shutdown(wait=False)


def error(x, **options):
    return dt.tucker(x, 2, method="hooi", tol=0, max_sweeps=2, **options).error


@pytest.mark.parametrize("fuse", [True, False])
def test_p2p_rechunks(fuse, client, tmp_path):
    x = da.from_array(VALUES, (4, 20, 16)).rechunk((24, 2, 16), method="p2p")
    with dask.config.set({"optimization.fuse.active": fuse}):
        found = within_a_minute(lambda: error(2 * x, memory="2MB", checkpoint=tmp_path / "c"))
    assert found == pytest.approx(error(VALUES), rel=1e-2)


def test_fits_that_fill_every_worker(client):
    x = da.from_array(VALUES, 8)
    fits = client.map(lambda seed: error(x, seed=seed), range(3))
    assert_allclose([fit.result(60) for fit in fits], [error(x, seed=s) for s in range(3)])


def test_fits_that_fill_the_schedulers_own_pool():
    x = da.from_array(VALUES, 8)
    with ThreadPoolExecutor(1) as pool, dask.config.set(scheduler=pool):
        assert pool.submit(error, x).result(60) == pytest.approx(error(x))


def test_annotations_hold_in_every_layer(client):
    def check(block, address):
        assert get_worker().address == address
        return block

    x = da.from_array(VALUES, 8)
    for address in client.nthreads():
        with dask.annotate(workers=[address]):
            x = x.map_blocks(check, address, meta=x._meta)
    assert within_a_minute(lambda: error(x + 0)) == pytest.approx(error(VALUES), rel=1e-2)


@pytest.mark.parametrize("labelled", [False, True])
def test_annotations_of_a_plain_read_of_a_store_hold(labelled, client, tmp_path):
    store = zarr.create_array(tmp_path / "x.zarr", data=VALUES, chunks=(8, 10, 8))
    for address in client.nthreads():
        with dask.annotate(workers=address):
            x = da.from_zarr(store)
        with get_task_stream() as stream:
            error(pytest.importorskip("xarray").DataArray(x) if labelled else x)
        assert {task["worker"] for task in stream.data if "read" in str(task["key"])} == {address}


def test_retries_and_priority_are_kept(client, tmp_path):
    def read(block):
        worker = get_worker()
        assert worker.state.tasks[worker.get_current_task()].priority[0] == -7
        if not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise RuntimeError
        return block

    with dask.annotate(retries=1, priority=7):
        x = da.from_array(VALUES, 8).map_blocks(read, meta=VALUES)
    assert error(x) == pytest.approx(error(VALUES), rel=1e-2)


@pytest.mark.parametrize("when", ["before", "in mid-pass", "resources"])
def test_a_wait_for_workers_is_logged(when, client, caplog):
    def remedy(record):
        client.cluster.new_spec["options"]["resources"] = {"GPU": 1}
        client.cluster.scale(len(client.cluster.workers) + 1)
        return True

    def leave():
        client.cluster.scale(0)
        client.sync(client.cluster._correct_state)

    class Leaving(Meter):
        def show(self, passes):
            if passes and "waiting for workers" not in caplog.text:
                leave()

    with dask.annotate(**{"resources": {"GPU": 1}} if when == "resources" else {}):
        x = da.ones((60, 50, 40), chunks=(2, 50, 40))
    if when == "before":
        leave()
    tensor = as_blocked(x, 2**17, Leaving() if when == "in mid-pass" else None)
    logging.getLogger("dtensor").addFilter(remedy)
    try:
        assert within_a_minute(lambda: tensor.measure_energy()) == x.size
    finally:
        logging.getLogger("dtensor").removeFilter(remedy)
    reason = "annotations" if when == "resources" else "has none"
    assert any("waiting for workers" in text and reason in text for text in caplog.messages)


class Flaky:
    """Fails the first few times that it is called."""

    def __init__(self, fault, times):
        self.fault, self.times, self.calls, self.lock = fault, times, 0, threading.Lock()

    def __call__(self, block=VALUES):
        with self.lock:
            self.calls += 1
            if self.calls <= self.times:
                raise self.fault
        return block


GRAPHS = {
    "nested": lambda read: da.from_array(VALUES, -1).map_blocks(read, meta=VALUES, name="read"),
    "shared": lambda read: da.from_delayed(dask.delayed(read)(), VALUES.shape, float).rechunk(8),
    "tuples": lambda read: da.Array({("t", 0, 0, 0): (read,)}, "t", [(24,), (20,), (16,)], float),
}


@pytest.mark.parametrize("graph", GRAPHS)
def test_a_passing_fault_in_a_users_graph(graph, monkeypatch):
    monkeypatch.setattr(faults, "PAUSES", (0, 0))
    assert error(GRAPHS[graph](Flaky(ConnectionResetError(), 2))) == pytest.approx(
        error(VALUES), rel=1e-2
    )
    for fault, calls in (TimeoutError("slow"), 3), (FileNotFoundError("gone"), 1):
        read = Flaky(fault, np.inf)
        with pytest.raises(OSError, match=str(fault)):
            error(GRAPHS[graph](read))
        assert read.calls == calls
    with pytest.raises(ZeroDivisionError):
        error(GRAPHS[graph](Flaky(ZeroDivisionError(), 1)))


def test_a_store_inside_a_graph_has_no_more_attempts(monkeypatch):
    class Failing(Stored):
        def _read(self, region):
            return read()

    monkeypatch.setattr(faults, "PAUSES", (0, 0))
    read = Flaky(ConnectionResetError(), np.inf)
    with pytest.raises(OSError, match="the store"):
        error(as_dask(Failing("the store", VALUES.shape, float)) + 1)
    assert read.calls == 3
