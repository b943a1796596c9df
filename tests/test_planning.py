"""Plans against measured memory, tasks and passes; and the progress bar."""

import warnings

import dask
import dask.array as da
import numpy as np
import oracles
import pytest
import zarr
from dask.callbacks import Callback
from oracles import peak_bytes

import dtensor as dt
from dtensor.blocked import Budget, as_blocked
from dtensor.planning import plan
from dtensor.run.progress import sweeps_left
from dtensor.solvers.methods import named

pytestmark = pytest.mark.filterwarnings("ignore::dtensor.ConvergenceWarning")


@pytest.fixture(autouse=True)
def _one_thread():
    with dask.config.set(num_workers=1):
        yield


def lazy(shape, chunks, dtype=np.float64):
    return dt.synthetic.cp(shape, 3, noise=0.05, chunks=chunks, dtype=dtype)[0]


@pytest.mark.parametrize(
    ("shape", "chunks", "rank", "options"),
    [
        ((160, 160, 160), 40, 5, {}),
        ((300, 120, 120), (1, 120, 120), 10, {}),
        ((100_000, 8, 8), (5000, 8, 8), 3, {"model": "cp"}),
        ((12,) * 6, 6, 3, {}),
        ((20_000, 20, 16), (1000, 20, 16), (None, 3, 3), {}),
        ((160, 160, 160), 40, 3, {"method": "als", "max_sweeps": 2}),
        ((160, 160, 160), 40, 3, {"center": 0}),
    ],
)
def test_peak_memory_is_under_the_plan_and_above_a_quarter(shape, chunks, rank, options):
    x = lazy(shape, chunks)
    found = plan(x, rank, **options)
    options = {name: value for name, value in options.items() if name != "model"}
    used = peak_bytes(lambda: getattr(dt, found.model)(x, rank, **options))
    assert found.client_memory / 4 < used < found.client_memory


def test_an_uncompressed_long_mode_keeps_to_the_budget():
    x = lazy((40_000, 20, 16), (1000, 20, 16))
    assert peak_bytes(lambda: dt.tucker(x, (None, 3, 3), memory="32MB")) < 32e6


@pytest.mark.parametrize(
    ("model", "method"), [("tucker", m) for m in named("tucker")] + [("cp", m) for m in named("cp")]
)
def test_a_plan_reads_nothing(model, method):
    source = oracles.Counted(np.ones((90, 80, 70)), 20)
    assert plan(source.dask, 3, model=model, method=method).passes >= 1
    assert source.passes == 0


@pytest.mark.parametrize("method", ["hosvd", "hooi", "one-pass", "als"])
def test_passes_and_tasks_are_those_of_the_fit(method):
    x, tasks = lazy((90, 80, 70), 15), []
    options = {"method": method, "tol": 0, "max_sweeps": 3, "memory": "8MB"}
    found = plan(x, 3, **options)
    with Callback(start=lambda graph: tasks.append(len(graph))):
        model = getattr(dt, found.model)(x, 3, **options)
    assert found.passes == model.report.passes
    assert sum(tasks) <= found.tasks * found.passes < 2 * sum(tasks)


def test_upstream_work_is_named(tmp_path):
    x = da.from_zarr(
        zarr.create_array(tmp_path / "x", shape=(64, 64, 64), chunks=(4, 32, 32), dtype="f8")
    )
    assert plan(x, 3).upstream == plan((x + 1).persist(), 3).upstream == ()
    centred = plan(x - x.mean(), 3)
    assert {"sub", "mean_chunk"} <= set(centred.upstream)
    assert "use center" in repr(centred)


def test_what_cannot_fit_is_refused_before_any_read():
    source = oracles.Counted(np.broadcast_to(1.0, (400, 400, 400)), 200)
    for call in plan, dt.tucker:
        with pytest.raises(MemoryError, match=r"61.04 MiB.*budget is 15.26 MiB.*smaller chunks"):
            call(source.dask, 3, memory="16MB")
    with pytest.raises(MemoryError, match="fewer threads"):
        plan(source.dask, 3, workers=16, threads=8, worker_memory="1GB")
    with pytest.raises(TypeError, match="ranks"):
        plan(source.dask, ranks=3)
    assert source.passes == 0


def test_a_large_shard_is_read_by_its_inner_chunks():
    values = lazy((100, 100, 100), 50).compute()
    x = zarr.create_array({}, data=values, chunks=(20, 20, 20), shards=(100, 100, 100))
    assert as_blocked(x).source.chunk_shape == (100, 100, 100)
    assert as_blocked(x, 2**22).source.chunk_shape == (20, 20, 20)
    assert as_blocked(x, 2**22).measure_energy() == pytest.approx(np.sum(values**2))


def test_progress_shows_the_sweep_the_error_and_the_time_left(capsys, monkeypatch):
    shown = []
    monkeypatch.setattr(
        "tqdm.auto.tqdm.set_postfix_str", lambda _, text, refresh: shown.append(text)
    )
    model = dt.cp(lazy((90, 80, 70), 30), 3, method="als", tol=0, max_sweeps=3, progress=True)
    assert f"sweep 1, error {model.report.history[0]:.5g}, about 0:00:" in " ".join(shown)
    assert "cp" in capsys.readouterr().err


def test_sweeps_left_extrapolates_the_fall_in_error():
    history = [1.0, 0.9, 0.9 * 0.99]
    assert sweeps_left(history, 2e-5, 100) == 3
    assert sweeps_left(history, 2e-5, 2) == 2
    assert sweeps_left(history[:2], 2e-5, 100) is None


@pytest.mark.parametrize("model", ["tucker", "cp"])
def test_a_plan_does_not_list_the_tiles(model, monkeypatch):
    monkeypatch.setattr("dtensor.blocked.tiling.tiles", None)
    x = zarr.create_array({}, shape=(10**5,) * 3, chunks=(100,) * 3, dtype="f4")
    found = plan(x, 10, model=model)
    assert 1 <= found.tasks * np.prod(found.tile, dtype=float) / 1e15 < 8  # uneven in 3 modes
    assert 4 * np.prod(found.tile) <= Budget().tile(1)


@pytest.mark.parametrize("model", ["tucker", "cp"])
@pytest.mark.parametrize("kind", ["small", "large", "sparse", "lazy sparse"])
def test_the_default_takes_the_planned_passes_within_a_factor_of_two(model, kind):
    x = oracles.low_rank((20, 20, 20) if kind == "small" else (90, 80, 70), (3, 3, 3), 0.1)
    if "sparse" in kind:
        x = pytest.importorskip("sparse").COO(np.where(x > 2 * x.std(), x, 0))
        x = da.from_array(x, 45, asarray=False) if "lazy" in kind else x
    with warnings.catch_warnings(action="ignore"):
        ratio = getattr(dt, model)(x, 3).report.passes / plan(x, 3, model=model).passes
    assert 0.5 <= ratio <= 2 if kind == "large" else ratio == 1


def test_a_plan_says_what_gaps_would_cost_and_does_not_look_for_them(monkeypatch):
    monkeypatch.setattr("dtensor.blocked.coverage.survey", None)
    for model in "tucker", "cp":
        assert "With gaps" in repr(plan(lazy((1500,) * 3, 150), 3, model=model))
    assert plan(lazy((90, 80, 70), 30), 3, method="hosvd").notes == ()
    known = pytest.importorskip("sparse").random((99, 99, 99), 0.3, fill_value=np.nan)
    assert plan(known, 3).passes > 10
