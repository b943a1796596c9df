"""A checkpoint never carries on with other data, and a failed write never ends a fit."""

import contextlib
import shutil

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from test_checkpoints import CHUNKS, SHAPE, Job, Walltime, als, in_jobs, same, snapshot

import dtensor as dt
from dtensor.blocked import as_blocked, checksums, tasks
from dtensor.checkpoints import store
from dtensor.kernels.products import boxes
from dtensor.kernels.sparse import Entries
from dtensor.storage import bundle

pytestmark = pytest.mark.filterwarnings("ignore::dtensor.ConvergenceWarning")
EARLY = 1, 2, 40  # read at the start of a pass, but not for the fingerprint


@pytest.fixture
def values():
    with dask.config.set(num_workers=2):
        yield dt.synthetic.cp(SHAPE, 3, noise=0.2, collinearity=0.6)[0].compute() + 1


def checksum(x, steps=None):
    total = checksums.empty()
    for part in boxes(x.shape, steps or x.shape):
        box = tuple(slice(*rows.indices(n)[:2]) for rows, n in zip(part, x.shape))
        with np.errstate(all="ignore"):
            total = checksums.add(total, checksums.of_tile(tasks.plain(x[box]), box))
    return total


@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
@pytest.mark.parametrize("shape", [(700, 400), (90, 1, 50, 41), (70_000, 2, 2)])
def test_a_checksum_depends_on_the_values_alone(shape, unit):
    x = np.random.default_rng(0).normal(size=shape) * unit
    x.flat[5], x.flat[6] = np.nan, 0
    whole = checksum(x)
    for copy in np.asfortranarray(x), x.astype(">f8"), np.ma.masked_invalid(x):
        assert not checksums.differ(whole, checksum(copy, [n // 3 + 1 for n in shape]), 1e-11)
    for first, second in (5, 6), (7, 8), (9, x.size - 1):
        swapped = x.copy()
        swapped.flat[[first, second]] = x.flat[[second, first]]
        assert checksums.differ(whole, checksum(swapped), 1e-11)


def test_sparse_and_dense_tiles_have_one_checksum():
    x = np.random.default_rng(0).integers(-1, 2, (9, 8, 7)).astype(float)
    entries, box = Entries(x.nonzero(), x[x != 0], x.shape, False), np.s_[0:9, 0:8, 0:7]
    assert not checksums.differ(checksum(x), checksums.of_tile(entries, box), 1e-11)
    assert checksums.differ(checksum(-x), checksums.of_tile(entries, box), 1e-11)


@pytest.mark.parametrize(
    ("call", "options", "passes"),
    [
        ("cp", {"method": "als"}, 0.7),
        ("cp", {"method": "als"}, 2.5),
        ("cp", {"method": "als"}, 5.8),  # no later pass reads the change
        ("cp", {"method": "als"}, np.inf),
        ("cp", {"method": "als", "center": 0}, 0.7),
        ("cp", {"method": "sketched"}, 0.9),
        ("tucker", {"method": "one-pass"}, 0.7),
        ("tucker", {}, 0.9),
    ],
    ids=str,
)
def test_a_change_that_keeps_the_norm_is_refused(call, options, passes, values, tmp_path):
    def fit(passes=np.inf, path=tmp_path / "c"):
        x = Job(values, passes).x
        return getattr(dt, call)(x, 3, max_sweeps=3, memory="2MB", checkpoint=path, **options)

    with contextlib.suppress(Walltime):
        fit(passes)
    values[EARLY] *= -1
    with pytest.raises(ValueError, match="other data"):
        fit()
    if options.get("method") != "sketched":  # whose first whole pass was of the changed data
        values[EARLY] *= -1
        same(fit(path=None), fit())


def test_short_jobs_notice_a_change_too(values, tmp_path):
    with pytest.raises(Walltime):
        als(Job(values, 0.5).x, tmp_path / "c")
    values[EARLY] *= -1
    with pytest.raises(ValueError, match="other data"):
        in_jobs(lambda x: als(x, tmp_path / "c"), values, 0.5)


def test_a_change_in_an_earlier_sample_is_refused(values, tmp_path):
    def fit(job):
        with store.Store(tmp_path / "c", tensor := as_blocked(job.x), {}):
            tensor.fibres(0, 50, np.random.default_rng(0))
            return tensor.measure_energy()

    with pytest.raises(Walltime):
        fit(Job(values, 0.3))
    fibres = as_blocked(Job(values).x).fibres(0, 50, np.random.default_rng(0))
    values[values == fibres[-1, -1]] *= -1
    with pytest.raises(ValueError, match="values have changed"):
        fit(Job(values))


@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_a_store_may_move_but_not_change(dtype, values, on_cluster, tmp_path):
    x = zarr.create_array(tmp_path / "a", data=(20 * abs(values)).astype(dtype), chunks=CHUNKS)
    als(x, tmp_path / "c", max_sweeps=1)
    x = zarr.open_array(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    with on_cluster():
        als(x, tmp_path / "c", max_sweeps=2)
        x[1, 2, 30:] = x[1, 2, 30:][::-1]
        with pytest.raises(ValueError, match="other data"):
            als(x, tmp_path / "c")


def test_a_gap_that_ended_a_fit_may_be_filled(values, tmp_path):
    gappy = values.copy()
    gappy[-1, -1, -1] = np.nan
    with pytest.raises(ValueError, match="gaps|missing|NaN"):
        dt.tucker(da.from_array(gappy, CHUNKS), 3, method="one-pass", checkpoint=tmp_path / "c")
    x = da.from_array(values, CHUNKS)
    model = dt.tucker(x, 3, method="one-pass", checkpoint=tmp_path / "c")
    same(dt.tucker(x, 3, method="one-pass"), model)


@pytest.mark.parametrize("error", [OSError("No space left"), RuntimeError("No route to a node")])
@pytest.mark.parametrize("failures", [1, np.inf])
def test_the_first_write_may_fail(error, failures, values, tmp_path, monkeypatch):
    calls, write = [], bundle.write

    def flaky(*arguments, **options):
        calls.append(None)
        if len(calls) <= failures:
            raise error
        write(*arguments, **options)

    monkeypatch.setattr(bundle, "write", flaky)
    with pytest.warns(dt.CheckpointWarning, match=str(error)) as caught:
        same(als(Job(values).x, None), als(Job(values).x, tmp_path / "c"))
    assert [w.category for w in caught].count(dt.CheckpointWarning) == 1
    if failures == 1:
        assert store.describe(tmp_path / "c")["progress"] == "finished"


def test_a_checkpoint_that_an_outage_hid_is_not_overwritten(values, tmp_path, monkeypatch):
    als(values, tmp_path / "c", rank=2)
    before = snapshot(tmp_path)

    def outage(*_):
        raise OSError("Network is unreachable")

    monkeypatch.setattr(store.Folder, "entries", outage)
    with pytest.warns(dt.CheckpointWarning, match="unreachable"):
        model = als(values, tmp_path / "c", callback=lambda _: monkeypatch.undo())
    same(als(values, None), model)
    assert snapshot(tmp_path) == before


@pytest.mark.filterwarnings("ignore::dtensor.UnobservedWarning")
@pytest.mark.parametrize("kind", ["sparse", "masked"])
def test_sparse_and_masked_chunks_are_checked(kind, values, tmp_path):
    def fit(sweeps):
        x = da.from_array(values * (values > 2), (36, 32, 30))
        if kind == "sparse":
            x = x.map_blocks(pytest.importorskip("sparse").COO)
        return als(da.ma.masked_equal(x, 0) if kind == "masked" else x, tmp_path, max_sweeps=sweeps)

    values[-1, -1, -2:] = 3, 0
    fit(1)
    fit(2)
    values[-1, -1, -2:] = 0, 3
    with pytest.raises(ValueError, match="values have changed"):
        fit(3)
