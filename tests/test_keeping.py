"""A fit never reads twice what its budget can hold."""

import shutil
import time

import dask
import numpy as np
import oracles
import pytest
import zarr
from numpy.testing import assert_allclose
from test_flow import VALUES, Noted, client, no_backups  # noqa: F401

import dtensor as dt
from dtensor.blocked import keeping

pytestmark = pytest.mark.filterwarnings("ignore::dtensor.ConvergenceWarning")
ALS = {"rank": 3, "method": "als", "tol": 0, "max_sweeps": 3}


def test_workers_keep_the_data_and_a_lost_part_is_read_again(client, no_backups):  # noqa: F811
    def lose_one(model):
        if model.report.sweeps == 1:
            lost.append(sum(n for worker, n in Noted.reads if worker == Noted.reads[0][0]))
            client.retire_workers([Noted.reads[0][0]])

    lost = []
    whole = dt.cp(Noted(), **ALS)
    assert whole.report.passes == pytest.approx(1) == sum(n for _, n in Noted.reads)
    model = dt.cp(Noted(), callback=lose_one, **ALS)
    assert model.report.passes == pytest.approx(1 + lost[0]) == sum(n for _, n in Noted.reads)
    assert_allclose(model.to_numpy(), whole.to_numpy(), atol=1e-10)
    deadline = time.monotonic() + 30
    while client.cluster.scheduler.tasks:
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("call", "options"),
    [
        ("cp", {"nonnegative": True}),
        ("cp", {"method": "als", "max_sweeps": 2, "center": 0}),
        ("tucker", {"method": "hosvd", "memory": "16MB"}),
        ("tucker", {"tol": 0, "max_passes": 4}),
    ],
    ids=str,
)
def test_what_fits_is_read_once_and_changes_no_model(call, options, monkeypatch):
    source = oracles.Counted(VALUES, (12, 20, 24))
    with dask.config.set(num_workers=1):
        model = getattr(dt, call)(source.dask, 3, **options)
        assert source.passes == pytest.approx(model.report.passes)
        assert source.passes < 1.3
        assert dt.plan(source.dask, 3, model=call, **options).passes == 1
        monkeypatch.setattr(keeping, "capacity", lambda *_: 0)
        unkept = getattr(dt, call)(source.dask, 3, **options)
    assert unkept.report.passes >= 2
    assert model.report.sweeps == unkept.report.sweeps
    assert_allclose(model.to_numpy(), unkept.to_numpy(), atol=1e-8)


def test_a_store_that_vanishes_is_missed_although_it_is_kept(tmp_path):
    x = zarr.create_array(tmp_path / "x", data=VALUES, chunks=(24, 40, 36))
    with pytest.raises(FileNotFoundError):
        dt.cp(x, callback=lambda _: shutil.rmtree(tmp_path / "x"), **ALS)


def test_as_much_is_kept_as_the_budget_holds():
    x = zarr.create_array({}, data=np.tile(VALUES, (5, 2, 1)), chunks=(32, 40, 72))
    options, models = ALS | {"memory": "32MB"}, []
    with dask.config.set(num_workers=1):
        planned = dt.plan(x, **options)
        peak = oracles.peak_bytes(lambda: models.append(dt.cp(x, **options)))
    assert x.nbytes / 5 < planned.kept < peak < 32e6 < x.nbytes
    assert 2 < models[0].report.passes < 5.5
    assert models[0].report.passes == pytest.approx(planned.passes, rel=0.15)
