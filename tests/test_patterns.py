"""Patterns and their series, against a dense SVD and against xeofs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import dense, low_rank, unfolding

import dtensor as dt

xr = pytest.importorskip("xarray")

pytestmark = pytest.mark.filterwarnings("ignore::dtensor.UnobservedWarning")


@pytest.fixture(scope="module")
def sea():
    rng = np.random.default_rng(0)
    values = 280 + low_rank((30, 12, 10), (4, 6, 6), 0.05) * rng.uniform(1, 2, (12, 10))
    values[:, rng.random((12, 10)) < 0.3] = np.nan
    coords = {
        "time": xr.date_range("2000", periods=30, freq="MS"),
        "lat": np.linspace(82, -82, 12),
        "lon": np.arange(10) * 36.0,
    }
    return xr.DataArray(values, coords, name="sst", attrs={"units": "K"})


def area(x):
    return np.cos(np.deg2rad(x.lat))


@pytest.mark.filterwarnings("ignore::FutureWarning:xeofs")
@pytest.mark.parametrize("standardize", [False, True])
def test_patterns_and_shares_agree_with_xeofs(sea, standardize):
    xeofs = pytest.importorskip("xeofs")
    peer = xeofs.single.EOF(3, use_coslat=True, standardize=standardize, solver="full")
    peer.fit(sea, "time")
    scale = ("lat", "lon") if standardize else None
    model = dt.tucker(sea, {"time": 3}, center="time", scale=scale, weight=area(sea), tol=1e-10)
    patterns, series = model.patterns("time"), model.series("time")
    assert_allclose(patterns.share, peer.explained_variance_ratio(), rtol=1e-6)
    scores = peer.scores(normalized=True).transpose("time", "mode").values
    signs = np.sign(np.sum(scores * series.values, axis=0))
    assert_allclose(series, scores * signs, atol=1e-5)
    maps = peer.components(normalized=False) / np.sqrt(area(sea))
    maps = maps * (sea.std("time") if standardize else 1)
    maps = maps.sel(lat=sea.lat).transpose("mode", "lat", "lon") * signs[:, None, None]
    assert_allclose(patterns, maps, atol=1e-4)


def test_patterns_are_the_core_times_the_other_factors():
    model = dt.tucker(low_rank((9, 8, 7), (3, 3, 3), 0.1), 3)
    expected = dense((model.core, [model.factors[0], None, model.factors[2]]))
    assert_allclose(model.patterns(1), np.moveaxis(expected, 1, 0), atol=1e-10)
    assert_allclose(model.series(1), model.factors[1], atol=1e-10)


@pytest.mark.parametrize("rank", [(4, 5, 5), (None, 2, 2)])
@pytest.mark.parametrize("unit", [1.0, 1e-200])
def test_patterns_lie_on_the_weighted_axes_of_what_was_observed(rank, unit):
    rng = np.random.default_rng(1)
    shape = (11, 7, 6)
    core = rng.normal(size=[r or n for r, n in zip(rank, shape)])
    factors = [r and rng.normal(size=(n, r)) for r, n in zip(rank, shape)]
    masks = [rng.random((1, 7, 6)) < 0.3, (np.arange(11) == 4).reshape(-1, 1, 1)]
    weights = [rng.uniform(0.1, 2, (11, 1, 1)), rng.uniform(0.1, 2, (1, 7, 6))]
    model = dt.TuckerModel(core * unit, factors, unobserved=masks, weighting=weights, error=0.5)
    roots = np.sqrt(weights[0] * weights[1]) * ~masks[0] * ~masks[1]
    u, s, vt = np.linalg.svd(unfolding(dense((core, factors)) * roots, 0))
    patterns, series = model.patterns(0), model.series(0)
    assert_allclose(patterns.share, 0.75 * s[:4] ** 2 / np.sum(s**2))
    for r in range(4):
        term = np.nan_to_num(series[:, r] * patterns[r] / unit) * roots
        assert_allclose(unfolding(term, 0), s[r] * np.outer(u[:, r], vt[r]), atol=1e-9)
    model.weighting = None
    with pytest.raises(ValueError, match="Pass weight="):
        model.patterns(0)
    assert_allclose(model.patterns(0, weight=weights[0] * weights[1]), patterns)


@pytest.mark.parametrize("fit", [dt.tucker, dt.cp])
@pytest.mark.parametrize("scale", [None, "time", "lon"])
def test_series_times_patterns_give_the_model(sea, fit, scale):
    x = sea.transpose("lat", "time", "lon")
    model = fit(x, 2, center="time", scale=scale, weight=area(x), tol=1e-2)
    patterns, series = (call("time", standardized=True) for call in (model.patterns, model.series))
    assert (patterns.dims, patterns.name, patterns.units) == (
        ("component", "lat", "lon"),
        "sst",
        "K",
    )
    assert_array_equal(patterns[0].isnull(), sea[0].isnull())
    total = xr.dot(series, patterns).transpose(*x.dims) + model.preprocessing.offset
    assert_allclose(total, model.to_numpy())
    if scale != "time":
        assert_allclose((series**2).mean("time"), 1)


def test_cp_shares_are_those_of_each_component_alone():
    x = np.abs(low_rank((9, 8, 7), (2, 2, 2), 0.01))
    model = dt.cp(x, 2, nonnegative=True)
    assert_allclose(model.patterns(0).share, model.weights**2 / np.sum(x**2), rtol=1e-3)
    assert_allclose(model.series(0), model.factors[0], atol=1e-12)


def test_a_scale_that_mixes_the_mode_with_others_is_refused():
    model = dt.tucker(low_rank((9, 8, 7), (2, 2, 2), 0.1), 2, scale=(0, 1))
    with pytest.raises(ValueError, match="scaled within this mode and others"):
        model.patterns(0)


def test_the_plot_shows_maps_series_and_shares(sea):
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    deep = xr.concat([sea, 2 * sea], xr.DataArray([0, 50], dims="depth"))
    model = dt.tucker(deep.assign_attrs(units=r"$\bad$"), {"time": 3}, center="time")
    with pytest.raises(ValueError, match="Choose labels of the others"):
        dt.plot.patterns(model, "time")
    ((left, right),) = dt.plot.patterns(model, "time", [1], at={"depth": 50})
    expected = model.patterns("time", standardized=True).sel(component=1, depth=50)
    assert_allclose(left.collections[0].get_array().filled(np.nan), expected.sortby("lat"))
    assert_allclose(right.lines[0].get_ydata(), model.series("time", standardized=True)[:, 1])
    assert f"{100 * float(expected.share):.3g}%" in left.get_title("left")
    left.figure.canvas.draw()
    assert dt.plot.patterns(model, "time", 9, at={"depth": 0, "lon": 36}).shape == (3, 2)
    pyplot.close("all")
