"""Streams: growth in any order, refusals, and saving."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Counted, dense, hooi, low_rank, true_error

import dtensor as dt
from benchmarks.singleshot.online import blocks

METHODS = ["auto", "singleshot"]


def grown(x, first, steps, rank, **options):
    stream = dt.OnlineTucker(rank, **options)
    for block, mode in blocks(x, first, steps):
        stream.partial_fit(block, mode=mode)
    return stream


@pytest.mark.parametrize("shape", [(30, 20), (20, 16, 12), (10, 9, 8, 7), (6, 6, 5, 5, 4)])
@pytest.mark.parametrize("seed", range(2))
def test_growth_in_any_order_matches_the_batch_fit(shape, seed):
    rng = np.random.default_rng(seed)
    x = low_rank(shape, [2] * len(shape), 0.1)
    cuts = [np.diff([0, *np.sort(rng.choice(n - 1, 2, replace=False) + 1), n]) for n in shape]
    steps = rng.permutation([(m, count) for m, c in enumerate(cuts) for count in c[1:]]).tolist()
    model = grown(x, [c[0] for c in cuts], steps, 2).model
    assert true_error(x, model) <= 1.01 * true_error(x, hooi(x, model.rank, 5))
    assert model.error is None
    assert model.report.error_estimate == pytest.approx(true_error(x, model), rel=0.03)
    for f in model.factors:
        assert_allclose(f.T @ f, np.eye(2), atol=1e-12)


def test_a_stream_may_start_from_one_entry():
    x = low_rank((18, 18, 18), (3, 3, 3))
    assert grown(x, (1, 1, 1), [], 3).model.rank == (1, 1, 1)
    assert true_error(x, grown(x, (1, 1, 1), [(0, 1), (1, 1), (2, 1)] * 17, 3).model) < 1e-9


def test_the_past_is_remembered_and_a_new_pattern_is_found():
    x = np.zeros((60, 60, 60))
    x[:30, :30, :30], x[30:, 30:, 30:] = (low_rank((30,) * 3, (2, 2, 2), seed=s) for s in (0, 1))
    assert true_error(x, grown(x, (30, 60, 60), [(0, 10)] * 3, 4).model) < 1e-9


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("rank", [3, (None, 3, 3)])
@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize("scale", [1, 1e-200])
def test_each_method_follows_a_steady_stream(method, rank, nonnegative, scale):
    rng = np.random.default_rng(0)
    signal = dense((rng.random((3, 3, 3)), [rng.random((n, 3)) ** 3 for n in (30, 24, 20)]))
    x = scale * (signal + 0.02 * rng.normal(size=signal.shape))
    steps = [(0, 10), (1, 8), (0, 1), (2, 5)]
    model = grown(x, (19, 16, 15), steps, rank, method=method, nonnegative=nonnegative).model
    assert true_error(x, model) <= 1.02 * true_error(x / scale, (signal, [None] * 3))
    if nonnegative:
        assert min(a.min() for a in (model.core, *model.factors) if a is not None) >= 0


def test_the_papers_update_from_random_rows_fits_the_new_slices():
    x = low_rank((30, 16, 12), (2, 2, 2), 0.05)
    method = dt.Singleshot(start="random", damped=False)
    model = grown(x, (20, 16, 12), [(0, 10)], 2, method=method).model
    assert np.linalg.norm(model[20:] - x[20:]) < 0.06 * np.linalg.norm(x[20:])


@pytest.mark.parametrize("method", METHODS)
def test_past_blocks_are_not_read_again(method):
    x = low_rank((150, 80, 70), (3, 3, 3), 0.1)
    stream, stores, reads = dt.OnlineTucker(3, method=method, memory="2MB"), [], []
    for block, mode in blocks(x, (60, 50, 70), [(0, 90), (1, 30)]):
        stores.append(Counted(block, 20))
        stream.partial_fit(stores[-1].dask, mode)
        reads.append(stores[-1].passes)
    assert stream.model.report.passes == pytest.approx(np.dot(reads, [0.25, 0.375, 0.375]))
    assert [store.passes for store in stores] == reads
    assert max(reads) <= 6
    assert true_error(x, stream.model) < 0.1


@pytest.mark.parametrize("change", ["none", "event", "quieter, with an event", "zeros"])
def test_a_steady_block_is_read_once_and_a_changed_one_again(change):
    signal = low_rank((500, 100, 90), (3, 3, 3))
    noise = 0.1 * np.random.default_rng(1).normal(size=signal.shape)
    signal[250:] *= change != "zeros"
    noise[250:] *= {"quieter, with an event": 0.9, "zeros": 0}.get(change, 1)
    x = signal + noise
    if "event" in change:  # of the energy that the quieter noise lacks
        x[300:310, :10, :10] += 0.1 * np.sqrt(0.19 * x[250:].size / 1000)
    store = Counted(x[250:], (50, 100, 90))
    model = dt.OnlineTucker(4).partial_fit(x[:250]).partial_fit(store.dask).model
    assert (store.passes == 1) == (change == "none")
    assert model.score(x) <= 1.001 * dt.tucker(x, 4).error


def test_only_one_factor_grows_with_the_stream():
    x = low_rank((80, 20, 18), (3, 3, 3), 0.1)
    short, long = (grown(x, (1, 20, 18), [(0, 1)] * n, 3)._past.form for n in (19, 79))
    assert short.core.shape == long.core.shape
    assert [f.shape for f in long.factors] == [(80, 13), (20, 13), (18, 13)]


def test_blocks_of_zeros_and_of_other_types():
    x = np.abs(40 * low_rank((20, 16, 12), (2, 2, 2))).astype(np.uint8)
    x[:5] = x[10:15] = 0
    assert not dense(grown(x, (5, 16, 12), [], 2).model).any()
    model = grown(x, (5, 16, 12), [(0, 5)] * 3, 4).model
    assert true_error(x, model) <= 1.01 * dt.tucker(x, 4).error
    assert model.dtype == np.float64
    assert grown(x.astype(np.float32), (15, 16, 12), [(0, 5)], 2).model.dtype == np.float32


def spoiled(value):
    block = np.ones((4, 16, 12))
    block[3, 15, 11] = value
    return block


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("block", "mode", "message"),
    [
        (np.ones((4, 15, 12)), 0, r"needs \(any, 16, 12\)"),
        (np.ones((16, 12)), 0, r"needs \(any, 16, 12\)"),
        (np.ones((4, 16, 12)), 3, "mode names 3"),
        (np.ones((0, 16, 12)), 0, "size 0"),
        (np.ones((4, 16, 12), complex), 0, "real numbers"),
        (spoiled(np.inf) * [np.nan, *[1] * 11], 0, r"infinite value at index \(3, 15, 11\)"),
        (Counted(spoiled(np.inf), 2).dask, 0, r"infinite value at index \(3, 15, 11\)"),
    ],
)
def test_a_refused_block_leaves_the_stream_as_it_was(method, block, mode, message):
    x = low_rank((20, 16, 12), (2, 2, 2), 0.1)
    stream, twin = (dt.OnlineTucker(2, method=method).partial_fit(x[:10]) for _ in range(2))
    with pytest.raises((ValueError, TypeError), match=message):
        stream.partial_fit(block, mode)
    assert_array_equal(*(dense(s.partial_fit(x[10:]).model) for s in (stream, twin)))


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="rank"):
        dt.OnlineTucker((2, 0, 2))
    with pytest.raises(ValueError, match="method"):
        dt.OnlineTucker(2, method="hooi")
    with pytest.raises(ValueError, match="no data yet"):
        dt.OnlineTucker(2).model  # noqa: B018
    with pytest.raises(ValueError, match="as large as the rank"):
        dt.OnlineTucker(3, method="singleshot").partial_fit(np.ones((2, 5, 5)))


@pytest.mark.parametrize("options", [{"spare": 1}, {"method": "singleshot", "nonnegative": [1]}])
def test_a_new_process_carries_on(tmp_path, options):
    x = np.abs(low_rank((20, 16, 12), (2, 2, 2), 0.1))
    stream = grown(x, (10, 16, 8), [(0, 10)], (3, 3, None), seed=5, **options)
    stream.save(tmp_path / "stream")
    np.save(tmp_path / "block.npy", x[..., 8:])
    script = (
        "import dtensor as dt; stream = dt.OnlineTucker.load('stream');"
        "stream.partial_fit('block.npy', mode=2).save('stream', overwrite=True)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    resumed = dt.OnlineTucker.load(tmp_path / "stream")
    assert_allclose(dense(resumed.model), dense(stream.partial_fit(x[..., 8:], 2).model), atol=1e-9)


def test_saving_replaces_only_a_stream_and_only_if_asked(tmp_path):
    stream = dt.OnlineTucker(2).partial_fit(np.ones((4, 4, 4)))
    stream.save(tmp_path / "stream")
    stream.model.save(tmp_path / "model")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        stream.save(tmp_path / "stream")
    with pytest.raises(FileExistsError, match="not a dtensor stream"):
        stream.save(tmp_path / "model", overwrite=True)


def test_a_stream_of_format_1_still_opens():
    x = np.arange(60.0).reshape(5, 4, 3)
    stream = dt.OnlineTucker.load(Path(__file__).parent / "fixtures" / "stream.zarr")
    assert_allclose(dense(stream.partial_fit(x[3:]).model), x, atol=1e-6)


def test_labels_grow_with_the_stream(tmp_path):
    xr = pytest.importorskip("xarray")
    coords = {"time": np.arange(20).astype("datetime64[D]"), "band": list("abcdef")}
    x = xr.DataArray(low_rank((20, 8, 6), (2, 2, 2)), coords, ("time", "site", "band"))
    stream = dt.OnlineTucker({"time": 2, "band": 2}).partial_fit(x[:10, :, :4])
    stream.save(tmp_path / "stream")
    stream = dt.OnlineTucker.load(tmp_path / "stream")
    with pytest.raises(ValueError, match="coordinate 'band' differs"):
        stream.partial_fit(x[10:, :, 2:], "time")
    stream.partial_fit(x[10:, :, :4].T, "time").partial_fit(x[..., 4:], "band")
    xr.testing.assert_allclose(stream.model.to_xarray(), x, atol=1e-9)


def test_sparse_blocks():
    sparse = pytest.importorskip("sparse")
    x = np.maximum(low_rank((20, 16, 12), (2, 2, 2)) - 1, 0)
    model = grown(sparse.COO(x), (10, 8, 12), [(0, 10), (1, 8)], 3).model
    assert true_error(x, model) <= 1.01 * dt.tucker(x, 3).error
    holed = np.where(np.random.default_rng(0).random(x.shape) < 0.3, np.nan, x)
    streams = (
        grown(v, (10, 16, 12), [(0, 10)], 3) for v in (holed, sparse.COO(holed, fill_value=np.nan))
    )
    assert_allclose(*(dense(stream.model) for stream in streams), atol=1e-9)
