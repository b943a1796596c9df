"""The bootstrap and split halves: against replicates made naively, and on planted data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Counted, als, dense, peak_bytes

import dtensor as dt

xr = pytest.importorskip("xarray")

pytestmark = pytest.mark.filterwarnings("ignore::dtensor.UnobservedWarning")


def unit(factor):
    return factor / np.linalg.norm(factor, axis=0)


def planted(shape, noise, seed=0, positive=False):
    rng = np.random.default_rng(seed)
    factors = [
        unit(rng.random((n, 2)) ** 2 if positive else rng.normal(size=(n, 2))) for n in shape
    ]
    x = dense(([2.0, 1.0], factors))
    return x + noise * np.sqrt(np.mean(x**2)) * rng.normal(size=shape), factors


def signed_like(factor, reference):
    return factor * np.sign(np.sum(factor * reference, axis=0))


def departure(actual, expected):
    """Between two stacks of replicates, over their spread."""
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean(axis=0))


def test_intervals_cover_the_truth_as_often_as_they_say():
    hits = {0.95: [], 0.5: []}
    for seed in range(12):
        x, truth = planted((15, 30, 12), 0.3, seed)
        model = dt.cp(x, 2, init=truth)
        replicates = dt.bootstrap(model, x, 1, seed=seed)
        for mode in 0, 2:
            true = signed_like(truth[mode], model.factors[mode])
            for level, found in hits.items():
                low, high = replicates.interval(mode, level)
                found.extend(((low <= true) & (true <= high)).ravel())
    assert 0.92 < np.mean(hits[0.95]) < 0.98
    assert 0.44 < np.mean(hits[0.5]) < 0.56


@pytest.mark.parametrize("shape", [(9, 8, 7), (6, 5, 9, 4)])
def test_replicates_are_the_fits_of_resampled_data(shape):
    x, _ = planted(shape, 0.2)
    model = dt.cp(x, 2)
    replicates = dt.bootstrap(model, x, 0, n=4, seed=3)
    fits = [
        als(x[rows], [model.factors[0][rows], *model.factors[1:]], 60)[1]
        for rows in np.random.default_rng(3).integers(len(x), size=(4, len(x)))
    ]
    expected = np.array([signed_like(unit(fit[2]), model.factors[2]) for fit in fits])
    assert departure(replicates.factors[2], expected) < 0.02
    sizes = [np.prod([np.linalg.norm(f, axis=0) for f in fit], axis=0) for fit in fits]
    assert_allclose(replicates.weights, sizes, rtol=1e-3)
    assert replicates.factors[0] is None


@pytest.mark.parametrize("nonnegative", [False, True])
def test_the_shared_compression_takes_three_passes_and_changes_little(nonnegative):
    x, truth = planted((70, 60, 66), 0.5, positive=nonnegative)
    model = dt.cp(x, 2, nonnegative=nonnegative, init=truth)
    source = Counted(x, (35, 30, 66))
    shared = dt.bootstrap(model, source.dask, 1, n=5, memory="6MB")
    assert source.passes == shared.passes == 3
    separate = dt.bootstrap(model, x, 1, n=5, ridge=0)
    for mode in 0, 2:
        assert departure(shared.factors[mode], separate.factors[mode]) < 0.05
    assert not nonnegative or shared.factors[0].min() >= 0


def test_a_compression_that_would_narrow_the_intervals_is_not_trusted():
    x, truth = planted((70, 60, 66), 8)
    model = dt.cp(x, 2, init=truth)
    shared, separate = (dt.bootstrap(model, x, n=3, **more) for more in ({}, {"ridge": 0}))
    assert departure(shared.factors[1], separate.factors[1]) < 0.05


def test_many_replicates_keep_to_the_memory_budget():
    x, truth = planted((100, 90, 120), 0.5)
    model, source = dt.cp(x, 2, init=truth), Counted(x, (10, 90, 60))
    assert peak_bytes(lambda: dt.bootstrap(model, source.dask, n=100, memory="8MB")) < 8e6
    assert source.passes == 3


@pytest.mark.parametrize("unit_of_data", [1.0, 1e-200])
def test_weights_and_preprocessing_carry_over(unit_of_data):
    x, _ = planted((12, 9, 8), 0.2)
    rows = np.r_[0, np.linspace(0.2, 2, 8)][:, None]
    x = (x + 5) * unit_of_data
    model = dt.cp(x, 2, weight=rows, center=0, scale=2 if unit_of_data == 1 else None)
    shared, separate = (dt.bootstrap(model, x, n=4, **more) for more in ({}, {"ridge": 0}))
    assert np.isnan(shared.interval(1)[0][0]).all()
    assert departure(shared.factors[1][:, 1:], separate.factors[1][:, 1:]) < 0.05
    assert_allclose(shared.weights, separate.weights, rtol=1e-3)


def test_data_with_gaps_is_read_once_and_refitted():
    x, _ = planted((20, 9, 8), 0.2)
    model = dt.cp(x, 2)
    complete = dt.bootstrap(model, x, n=4)
    x[3, 4, 5] = np.nan
    source = Counted(x, 5)
    gappy = dt.bootstrap(model, source.dask, n=4)
    assert source.passes == gappy.passes == 1
    assert 0 < departure(gappy.factors[1], complete.factors[1]) < 0.3


def test_sparse_replicates_are_the_dense_ones():
    sparse = pytest.importorskip("sparse")
    x, _ = planted((12, 9, 8), 0.2)
    x *= np.abs(x) > 0.02
    model = dt.cp(x, 2)
    found, expected = (dt.bootstrap(model, each, n=4) for each in (sparse.COO.from_numpy(x), x))
    assert departure(found.factors[1], expected.factors[1]) < 1e-6


def test_halves_agree_only_up_to_the_true_rank():
    x, truth = planted((14, 30, 12), 0.3)
    source = Counted(x, 7)
    right = dt.split_half(source.dask, 2, 1, splits=2)
    assert source.passes == 1
    assert right.score > 0.99
    for (first, second), rows in zip(right.models, right.rows):
        assert_array_equal(np.sort(np.concatenate(rows)), np.arange(30))
        assert second.score(x[:, rows[1]]) == pytest.approx(second.error)
        assert_allclose(first.factors[0], right.models[0][0].factors[0], atol=0.05)
        assert_allclose(first.factors[2], second.factors[2], atol=0.05)
    assert dt.factor_match_score(first, ([1, 1], truth), weights=False, skip=1) > 0.99
    assert dt.split_half(x, 3, 1, splits=1, starts=1).congruence.min() < 0.6


def test_labels_options_and_plots():
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    values, _ = planted((12, 9, 4), 0.1, positive=True)
    coords = {"sample": list("abcdefghijkl"), "nm": np.arange(9.0)[::-1], "dye": list("wxyz")}
    x = xr.DataArray(values, coords)
    weight = xr.DataArray(np.linspace(1, 2, 12), {"sample": x["sample"]})
    halves = dt.split_half(x, 2, "sample", splits=1, nonnegative="nm", weight=weight)
    first, rows = halves.models[0][0], halves.rows[0][0]
    assert_array_equal(first.factor("sample")["sample"], x["sample"][rows])
    assert first.factors[1].min() >= 0
    assert first.score(x[rows], weight=weight) == pytest.approx(first.error)
    assert len(halves.plot()) == 2

    replicates = dt.bootstrap(dt.cp(x, 2), x.T, "sample", n=20)
    low, high = replicates.interval("dye")
    assert_array_equal(low.dye, x.dye)
    bands, bars = replicates.plot()
    assert len(bands.collections) == 2
    assert_allclose(np.array(bars.collections[1].get_segments())[..., 1].T, [low[:, 1], high[:, 1]])
    pyplot.close("all")


def test_bad_requests_are_refused_before_a_read():
    x, truth = planted((12, 9, 2), 0.1)
    model, source = dt.CPModel([2, 1], truth), Counted(x, 5)
    for call, error, message in [
        (lambda: dt.bootstrap(dt.tucker(x, 2), source.dask), TypeError, "takes a CPModel"),
        (lambda: dt.bootstrap(model, source.dask, n=1), ValueError, "n must be at least 2"),
        (lambda: dt.bootstrap(model, source.dask, 2), ValueError, "at least 3 slices"),
        (lambda: dt.bootstrap(model, source.dask[1:]), ValueError, "has shape"),
        (lambda: dt.bootstrap(model, source.dask, center=0), TypeError, "takes no center"),
        (lambda: dt.bootstrap(model, source.dask, rigde=1), TypeError, "rigde"),
        (lambda: dt.split_half(source.dask, 2, 2), ValueError, "at least 4 slices"),
        (lambda: dt.split_half(source.dask, 2, "time"), ValueError, "time"),
        (lambda: dt.split_half(source.dask, 2, checkpoint="c"), TypeError, "takes no checkpoint"),
        (lambda: dt.bootstrap(model, x, n=5).interval(0), ValueError, "was resampled"),
        (lambda: dt.bootstrap(model, x, n=5).interval(1, 95), ValueError, "between 0 and 1"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert source.passes == 0
