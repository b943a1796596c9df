"""Fits on worker processes that die, come and go; and what they leave behind."""

import json
import os
import signal
import threading
import time
import warnings
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
import zarr
from numpy.testing import assert_allclose

import dtensor as dt
from dtensor import clusters
from dtensor.blocked import as_blocked, course
from dtensor.cli import main
from dtensor.planning import plan
from dtensor.run.interrupts import Interrupted


@pytest.fixture(scope="module")
def client():
    with clusters.local(2, memory="600MB") as client:
        yield client


def tensor():
    return dt.synthetic.cp((96, 80, 72), 3, noise=0.3, chunks=(12, 20, 24))[0]


def with_event(x, event, where=(5, 2, 1)):
    """`x`, calling `event` whenever one chunk is read."""

    def read(block, block_id):
        if block_id == where:
            event()
        return block

    return x.map_blocks(read, meta=x._meta)


def test_everything_listens_on_loopback(client):
    pids = [os.getpid(), *client.run(os.getpid).values()]
    sockets = [c for pid in pids for c in psutil.Process(pid).net_connections()]
    assert {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_tasks_and_spans_are_named(client):
    dt.cp(tensor(), 3, method="als", tol=0.5)

    def names(dask_scheduler):
        spans = dask_scheduler.extensions["spans"].spans_search_by_name
        return set(dask_scheduler.task_prefixes), set(spans)

    prefixes, spans = client.run_on_scheduler(names)
    assert "cp_mttkrp" in prefixes
    assert ("dtensor", "cp", "mttkrp") in spans


def test_a_long_factor_is_sent_in_parts(client, monkeypatch):
    x, (_, factors) = dt.synthetic.cp((400_000, 4, 3), 5, chunks=(20_000, 4, 3))
    rows, build = [], course.Course.run

    def spy(self, span, listed):
        run = build(self, span, listed)
        rows.append(sum(len(step.job.arguments[0][0]) for step in run.steps))
        return run

    monkeypatch.setattr(course.Course, "run", spy)
    blocked = as_blocked(x)
    form = dt.CPModel(np.ones(5), factors).form
    with warnings.catch_warnings(action="error"):  # the factor is 16 MB
        (product,) = blocked.mttkrp(factors, [(1,)])
        monkeypatch.undo()
        distance = blocked.misfit(form).measure_energy()
    values = x.compute(scheduler="sync")
    assert max(rows) <= 60_000
    assert_allclose(product, np.einsum("ijk,ir,kr->jr", values, factors[0], factors[2]), atol=1e-7)
    assert distance == pytest.approx(np.sum((values - form.dense()) ** 2))


def test_many_tiles_are_summed_on_the_workers(client):
    x = dt.synthetic.cp((120, 120, 120), 3, noise=0.3, chunks=20)[0]
    ones = [np.ones((120, 1))] * 3
    total, by_row = as_blocked(x, 2**20).views(ones, [(), (0,)])
    assert_allclose(by_row.ravel(), x.sum((1, 2)).compute(scheduler="sync"))
    assert total.item() == pytest.approx(by_row.sum())


def test_tiles_follow_the_workers_memory(client):
    def lazy(chunks):
        return dt.synthetic.cp((2000, 2000, 2000), 5, chunks=chunks)[0]

    found = plan(lazy(100), 5)
    assert (found.workers, found.threads) == (2, 1)
    assert found.worker_memory < 0.7 * 600e6
    with pytest.raises(MemoryError, match=r"needs 0.95 GiB .* of its 572.20 MiB.*smaller chunks"):
        dt.tucker(with_event(lazy(400), lambda: 1 / 0, (0, 0, 0)), 5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_mid_pass_leaves_nothing_on_the_cluster(number, client, tmp_path, ctrl_c):
    flag, me = tmp_path / "armed", os.getpid()

    def event():
        if flag.exists():
            flag.unlink()
            os.kill(me, number)
            time.sleep(0.2)

    with pytest.raises(Interrupted) as caught:
        dt.cp(
            with_event(tensor(), event),
            3,
            method="als",
            memory="2MB",
            callback=lambda _: flag.touch(),
        )
    assert caught.value.model.report.sweeps == 1
    deadline = time.monotonic() + 10
    while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)) or any(
        client.run(lambda dask_worker: len(dask_worker.data)).values()
    ):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_command_line_takes_an_address_or_a_file(client, tmp_path, capsys):
    data, file = str(tmp_path / "x.zarr"), str(tmp_path / "scheduler.json")
    zarr.create_array(data, data=tensor().compute(), chunks=(24, 40, 36))
    Path(file).write_text(json.dumps({"address": client.scheduler.address}))
    fit = [
        "tucker",
        data,
        "--rank=3",
        "-o",
        str(tmp_path / "m"),
        "--checkpoint",
        str(tmp_path / "c"),
    ]
    assert main([*fit, "--scheduler", client.scheduler.address]) == 0
    assert "tucker_project" in client.run_on_scheduler(
        lambda dask_scheduler: [*dask_scheduler.task_prefixes]
    )
    assert main(["plan", data, "--rank=3", "--scheduler-file", file]) == 0
    assert "2 with 1 thread" in capsys.readouterr().out


def test_workers_that_die_join_and_leave_do_not_change_the_model(client, tmp_path):
    options = {"method": "als", "memory": "2MB", "tol": 0, "max_sweeps": 4}
    flag, first = tmp_path / "armed", set(client.run(os.getpid).values())

    def event():
        if flag.exists():
            flag.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    def disturb(model):
        if model.report.sweeps == 1:
            flag.touch()
        elif model.report.sweeps == 2:
            client.wait_for_workers(2, 30)  # the dead worker's replacement
        elif model.report.sweeps == 3:
            leaving.start()

    leaving = threading.Timer(0.03, lambda: client.retire_workers([min(client.nthreads())]))
    with warnings.catch_warnings(action="ignore", category=dt.ConvergenceWarning):
        model = dt.cp(with_event(tensor(), event), 3, callback=disturb, **options)
        with dask.config.set(scheduler="threads"):
            quiet = dt.cp(tensor(), 3, **options)
    leaving.join()
    assert not all(map(psutil.pid_exists, first))
    assert len(client.nthreads()) == 1
    assert_allclose(model.to_numpy(), quiet.to_numpy(), atol=1e-10)
