"""The options, the report and the guarantees that every method shares."""

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose
from oracles import Counted, dense, true_error

import dtensor as dt

ITERATIVE = [(dt.tucker, "auto"), (dt.tucker, "hooi"), (dt.cp, "auto"), (dt.cp, "als")]


@pytest.fixture(scope="module")
def x():
    return dt.synthetic.cp((72, 66, 60), 5, noise=0.1)[0].compute()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rank": (2, 9, 2)}, ValueError, "mode 1 is 9.*only 5"),
        ({"rank": (2, 2)}, ValueError, "2 entries.*3 modes"),
        ({"rank": (2, 2.0, 2)}, TypeError, "mode 1 must be an integer"),
        ({"rank": True}, TypeError, "integer"),
        ({"rank": (2, 2, 0)}, ValueError, "mode 2 must be at least 1"),
        ({"rank": (None, None, None)}, ValueError, "every mode"),
        ({"rank": {"time": 2}}, ValueError, "no names"),
        ({}, TypeError, "either rank or max_error"),
        ({"rank": 2, "max_error": 0.1}, TypeError, "either rank or max_error"),
        ({"max_error": 5}, ValueError, "relative"),
        ({"max_error": 0.1, "method": "one-pass"}, ValueError, "does not support max_error"),
        ({"rank": 2, "method": "als"}, ValueError, "'hooi'"),
        ({"rank": 2, "tol": -1}, ValueError, "tol"),
        ({"rank": 2, "max_sweeps": 0}, ValueError, "max_sweeps"),
        ({"rank": 2, "max_passes": 0.5}, ValueError, "max_passes"),
        ({"rank": 2, "memory": "lots"}, ValueError, "memory"),
        ({"rank": 2, "memory": 4}, ValueError, "unit"),
        ({"rank": 2, "seed": 0.5}, TypeError, "seed"),
        ({"rank": 2, "init": "svd"}, TypeError, "init"),
        ({"rank": 2, "init": [np.ones((6, 2))] * 3}, ValueError, "Factor 1"),
        ({"rank": 2, "n_iter_max": 5}, TypeError, "n_iter_max"),
    ],
)
def test_bad_options_are_refused_before_any_read(options, error, message):
    source = Counted(np.ones((6, 5, 4)), 2)
    with pytest.raises(error, match=message):
        dt.tucker(source.dask, **options)
    assert source.passes == 0


def test_ways_to_give_a_rank():
    xr = pytest.importorskip("xarray")
    x = np.random.default_rng(0).normal(size=(6, 5, 4))
    assert dt.tucker(x, np.int64(5)).core.shape == (5, 5, 4)
    assert dt.tucker(x, np.array([3, 2, 2])).core.shape == (3, 2, 2)
    named = xr.DataArray(x, dims=("t", "y", "x"))
    assert dt.tucker(named, {"x": 2, "t": 3}).core.shape == (3, 5, 2)
    with pytest.raises(ValueError, match=r"mode 1 \('y'\)"):
        dt.tucker(named, {"y": 6})


def test_a_model_too_large_for_the_budget_is_refused():
    with pytest.raises(MemoryError, match="memory budget is"):
        dt.tucker(da.zeros((2000,) * 3), 500, memory="1GB")


@pytest.mark.parametrize(("call", "method"), ITERATIVE)
def test_tol_0_runs_every_sweep_and_warns(x, call, method):
    with pytest.warns(dt.ConvergenceWarning, match="max_sweeps"):
        report = call(x, 3, method=method, tol=0, max_sweeps=5).report
    assert (report.sweeps, report.stop_reason, report.converged) == (5, "max_sweeps", False)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("limit", [1, 2, 2.5, 5])
@pytest.mark.parametrize("call", [dt.tucker, dt.cp])
def test_max_passes_is_never_exceeded(x, call, limit):
    source = Counted(x, 18)
    model = call(source.dask, 5, max_passes=limit, tol=0)
    assert limit - 1 < source.passes <= limit
    assert true_error(x, model) < 0.11
    assert (model.error is None) == (limit == 1)


def test_too_few_passes_for_any_model(x):
    with pytest.raises(ValueError, match="max_passes=1 ran out"):
        dt.cp(x, 3, method="als", max_passes=1)


@pytest.mark.parametrize(("call", "method"), ITERATIVE)
def test_callback_sees_each_model_and_can_stop(x, call, method):
    seen = []

    def callback(model):
        seen.append(model)
        return len(seen) == 3

    model = call(x, 3, method=method, tol=0, callback=callback)
    assert model.report.stop_reason == "callback"
    assert_allclose([true_error(x, m) for m in seen], model.report.history)


def test_progress_shows_before_the_first_read_ends(x, capsys):
    shown = []

    def spy(block):
        shown.append(capsys.readouterr().err)
        return block

    with dask.config.set(scheduler="sync"):
        dt.tucker(da.from_array(x, 24).map_blocks(spy, meta=x), 5, progress=True)
    assert "tucker" in shown[0]
    assert "error 0.09" in capsys.readouterr().err


def test_ctrl_c_stops_the_fit(x):
    def interrupt(block):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dt.tucker(da.from_array(x, 24).map_blocks(interrupt, meta=x), 5)


@pytest.mark.parametrize(("call", "method"), [*ITERATIVE, (dt.tucker, "one-pass")])
def test_same_model_on_every_scheduler(x, call, method, on_cluster, tmp_path):
    store = zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(18, 22, 15))
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    expected = dense(call(store, 5, method=method, tol=1e-3, memory="2MiB"))
    for scheduler in (lambda: dask.config.set(scheduler="sync"), on_cluster):
        with scheduler():
            model = call(store, 5, method=method, tol=1e-3, memory="2MiB")
        assert_allclose(dense(model), expected, atol=1e-8)
    assert (np.random.get_state()[1] == state).all()  # noqa: NPY002


def test_every_kind_of_input(x, tmp_path):
    h5py, xr = pytest.importorskip("h5py"), pytest.importorskip("xarray")
    np.save(tmp_path / "x.npy", x)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(20, 20, 20))
    v2 = zarr.create_array(tmp_path / "v2.zarr", data=x, chunks=(20, 30, 20), zarr_format=2)
    best = dt.tucker(x, 5).error
    with h5py.File(tmp_path / "x.h5") as file:
        memmap = np.load(tmp_path / "x.npy", mmap_mode="r")
        inputs = [memmap, file["x"], v2, str(tmp_path / "v2.zarr"), xr.DataArray(x), np.ma.array(x)]
        for source in inputs:
            model = dt.tucker(source, 5)
            assert true_error(x, model) == pytest.approx(best, rel=1e-3)
            assert model.score(source) == pytest.approx(model.error)


def test_a_method_that_cannot_take_gaps_names_one(x):
    x = x.copy()
    x[71, 65, 2] = np.nan
    masked = np.ma.array(np.nan_to_num(x, nan=1e20), mask=np.isnan(x))
    for source in (x, masked, da.from_array(masked, 20)):
        with pytest.raises(ValueError, match=r"missing value.*\(71, 65, 2\).*Use 'auto'"):
            dt.tucker(source, 2, method="hosvd")


def test_a_wrong_core_is_refused_with_gaps():
    x = np.random.default_rng(0).normal(size=(9, 8, 7))
    x[0, 0, 0] = np.nan
    factors = [np.eye(n, 2) for n in x.shape]
    with pytest.raises(ValueError, match=r"core of init has shape \(2, 2, 3\), but needs"):
        dt.tucker(x, 2, init=(np.ones((2, 2, 3)), factors))


@pytest.mark.parametrize("rank", [1000, 5000])
def test_a_huge_cp_rank_on_a_tiny_tensor_is_refused_before_any_read(rank):
    counted = Counted(np.ones((4, 3, 2)), 2)
    with pytest.raises(ValueError, match="6 components fit it exactly"):
        dt.cp(counted.dask, rank)
    assert counted.passes == 0
