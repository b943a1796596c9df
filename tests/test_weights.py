import math
import warnings

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dtensor as dt

pytestmark = pytest.mark.filterwarnings("ignore::dtensor.UnobservedWarning")

SHAPE = (24, 18, 15)
FITS = [dt.tucker, dt.cp]


def field(shape=SHAPE, noise=0.3, seed=0):
    rng = np.random.default_rng(seed)
    x = np.einsum("ir,jr,kr->ijk", *(rng.normal(size=(n, 3)) for n in shape))
    return x + noise * rng.normal(size=shape)


def weights(kind, shape=SHAPE):
    rng = np.random.default_rng(1)
    rows = rng.uniform(0.1, 3, (shape[1], 1))
    sea = rng.random(shape[1:]) > 0.25
    return {
        "number": np.array(4.0),
        "rows": rows,
        "rows with a zero": rows * (np.arange(shape[1]) != 2)[:, None],
        "product": rows * rng.uniform(0.1, 3, (shape[0], 1, shape[2])).mean(0) * np.ones(shape),
        "rows and land": rows * sea,
        "map": rng.uniform(0.1, 3, shape[1:]) * sea,
        "every entry": rng.uniform(0, 3, shape) * (rng.random(shape) > 0.1),
    }[kind]


KINDS = ["number", "rows", "rows with a zero", "product", "rows and land", "map", "every entry"]


def weighted_error(x, w, values):
    seen = np.broadcast_to(w > 0, x.shape) & ~np.isnan(x)
    w = np.broadcast_to(w, x.shape)[seen]
    return np.sqrt(np.sum(w * (x - values)[seen] ** 2) / np.sum(w * x[seen] ** 2))


def refined(x, w, model, sweeps=15):
    """The values after row-by-row weighted least squares, from a model."""
    core, factors = model
    w, x = np.broadcast_to(w, x.shape) * ~np.isnan(x), np.nan_to_num(x)
    factors = [np.array(f, float) for f in factors]
    if core.ndim == 1:
        core = np.einsum("r,rs,rt->rst", core, np.eye(len(core)), np.eye(len(core)))
    for mode in list(range(3)) * sweeps:
        others = [np.eye(3) if m == mode else f for m, f in enumerate(factors)]
        design = np.moveaxis(np.einsum("abc,ia,jb,kc->ijk", core, *others), mode, 0).reshape(3, -1)
        for i in range(x.shape[mode]):
            root = np.sqrt(w.take(i, mode).ravel())
            factors[mode][i] = np.linalg.lstsq((design * root).T, x.take(i, mode).ravel() * root)[0]
    return np.einsum("abc,ia,jb,kc->ijk", core, *factors)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("memory", [None, "1MiB"])
def test_weights_agree_with_a_dense_oracle(fit, kind, memory):
    shape = SHAPE if memory is None else (70, 50, 45)
    x, w = field(shape), weights(kind, shape)
    model = fit(x if memory is None else da.from_array(x, (17, 50, 18)), 3, weight=w, memory=memory)
    error = weighted_error(x, w, model.to_numpy())
    assert model.report.converged
    assert model.error == pytest.approx(error, rel=1e-7)
    assert model.report.objective == pytest.approx(error**2 * np.sum(w * x**2), rel=1e-6)
    assert error < weighted_error(x, w, refined(x, w, model, 3)) * 1.001
    assert abs(math.prod(model.weighting) - w).max() < 1e-9
    if fit is dt.tucker:
        assert_allclose(model.factors[1].T @ model.factors[1], np.eye(3), atol=1e-12)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("shape", [(18, 15), (24, 1, 1), SHAPE])
def test_weights_of_zero_and_one_equal_a_mask(fit, shape):
    x, seen = field(), np.random.default_rng(2).random(shape) > 0.3
    masked = fit(np.where(seen, x, np.nan), 3)
    weighted = fit(np.where(seen, x, np.inf), 3, weight=seen.astype(float))
    assert_allclose(weighted.to_numpy(), masked.to_numpy(), atol=1e-9)
    assert weighted.error == pytest.approx(masked.error, rel=1e-12)


def test_weights_agree_with_gcp_opt():
    ttb = pytest.importorskip("pyttb")
    from pyttb.gcp.optimizers import LBFGSB

    x, w = field(), weights("every entry")
    model = dt.cp(x, 3, weight=w)
    start = ttb.ktensor(
        [np.asfortranarray(f) * model.weights ** (1 / 3) + 0.1 for f in model.factors]
    )
    loss = (lambda x, m: w * (x - m) ** 2, lambda x, m: 2 * w * (m - x), -np.inf)
    theirs = ttb.gcp_opt(ttb.tensor(x), 3, loss, LBFGSB(), init=start, printitn=0)[0]
    assert model.error == pytest.approx(weighted_error(x, w, theirs.full().data), rel=1e-4)
    assert dt.factor_match_score(model, dt.CPModel.from_pyttb(theirs)) > 0.999


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("center", [None, 0])
def test_a_product_along_modes_costs_no_pass(fit, center):
    x = da.from_array(field((90, 80, 70), 0.1), 30)
    w = weights("product", x.shape)[0] * np.linspace(1, 2, 90)[:, None, None]
    plain = fit(x, 3, center=center, memory="3MB")
    for given in w, da.from_array(w, 45):
        model = fit(x, 3, weight=given, center=center, memory="3MB")
        assert model.report.passes <= plain.report.passes
        assert model.error == pytest.approx(weighted_error(x.compute(), w, model.to_numpy()))


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("binary", [False, True])
def test_lazy_weights_beyond_the_budget(fit, binary):
    x, w = field((60, 50, 40)), weights("every entry", (60, 50, 40))
    w = w > 0 if binary else w
    lazy = fit(da.from_array(x, 25), 3, weight=da.from_array(w, 35), memory="1MiB")
    assert lazy.error == pytest.approx(weighted_error(x, w, lazy.to_numpy()))
    assert lazy.error == pytest.approx(fit(x, 3, weight=w).error, rel=1e-3)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("gaps", [0, 0.2])
def test_area_weights_go_by_name_and_leave_the_poles_sound(fit, dtype, gaps):
    xr = pytest.importorskip("xarray")
    clean = field((90, 61, 70), 0) + 20
    rng = np.random.default_rng(0)
    x = np.where(rng.random(clean.shape) < gaps, np.nan, clean + 0.1 * rng.normal(size=clean.shape))
    lat = np.linspace(-90, 90, 61, dtype=dtype)
    data = xr.DataArray(x.astype(dtype), {"lat": lat}, ["time", "lat", "lon"])
    w = np.cos(np.deg2rad(data.lat))
    model = fit(data, 4, weight=w[::-1])
    assert model.error == pytest.approx(
        weighted_error(x, w.values[:, None], model.to_numpy()), 1e-4
    )
    assert np.nanmax(abs(model.to_numpy() - clean)) < 0.2


@pytest.mark.parametrize("kind", ["rows", "every entry"])
def test_centring_takes_the_weighted_mean(kind):
    x, w = field() + 5, weights(kind)
    model = dt.tucker(x, 3, weight=w, center=1, scale=0)
    mean = np.average(x, 1, np.broadcast_to(w, x.shape), keepdims=True)
    assert_allclose(model.preprocessing.offset, mean)
    assert model.error == pytest.approx(weighted_error(x, w, model.to_numpy()))


def test_penalties_count_against_the_weighted_loss():
    x, w = field(), weights("rows")
    first, second = (dt.cp(x, 3, weight=c * w, ridge=c * 20.0) for c in (1, 100))
    assert_allclose(first.weights, second.weights, rtol=1e-6)
    ridge = 20 * 3 * np.sum(first.weights ** (2 / 3))
    assert first.report.objective == pytest.approx(np.sum(w * (x - first.to_numpy()) ** 2) + ridge)
    assert first.error > dt.cp(x, 3, weight=w).error * 1.001


@pytest.mark.parametrize("fit", FITS)
def test_a_start_and_fixed_factors_are_in_the_units_of_the_data(fit):
    x, w = field(), weights("rows")
    model = fit(x, 3, weight=w)
    with warnings.catch_warnings(action="ignore"):
        again = fit(
            x, 3, weight=w, init=model, max_sweeps=1, **({"fixed": 1} if fit is dt.cp else {})
        )
    assert_allclose(again.to_numpy(), model.to_numpy(), atol=1e-2)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize(("kind", "fill"), [("rows", 0.0), ("rows", np.nan), ("map", np.nan)])
def test_sparse_tensors_take_weights(fit, kind, fill):
    sparse = pytest.importorskip("sparse")
    x = np.where(np.random.default_rng(0).random(SHAPE) < 0.6, field(), fill)
    model = fit(sparse.COO.from_numpy(x, fill_value=fill), 3, weight=weights(kind))
    assert model.error == pytest.approx(weighted_error(x, weights(kind), model.to_numpy()))
    assert model.error == pytest.approx(fit(x, 3, weight=weights(kind)).error, rel=2e-3)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("value", "message"), [(-1, "-1 at index"), (np.nan, "nan at index"), (np.inf, "inf at index")]
)
def test_bad_weights_are_named(value, message, lazy):
    w = np.ones((60, 50, 40))
    w[3, 2, 1] = value
    with pytest.raises(ValueError, match=rf"weight is {message} \(3, 2, 1\)"):
        dt.cp(field(w.shape), 2, weight=da.from_array(w, 30) if lazy else w, memory="1MiB")


def test_misshapen_weights_are_refused():
    xr = pytest.importorskip("xarray")
    with pytest.raises(ValueError, match=r"shape \(18,\), which does not broadcast"):
        dt.tucker(field(), 2, weight=np.ones(18))
    with pytest.raises(ValueError, match="Every weight is 0"):
        dt.tucker(field(), 2, weight=0)
    with pytest.raises(TypeError, match="real numbers"):
        dt.tucker(field(), 2, weight=np.array(["a"]))
    x = xr.DataArray(field(), {"lat": np.arange(18)}, ["time", "lat", "lon"])
    with pytest.raises(ValueError, match="the dimension 'depth'"):
        dt.tucker(x, 2, weight=xr.DataArray(np.ones(18), dims="depth"))
    with pytest.raises(ValueError, match="labels of weight"):
        dt.tucker(x, 2, weight=x.lat.assign_coords(lat=x.lat + 1))


def test_a_checkpoint_is_for_its_own_weights(tmp_path):
    x, w = field(), weights("map")
    first = dt.cp(x, 3, weight=w, checkpoint=tmp_path / "c")
    assert dt.cp(x, 3, weight=w, checkpoint=tmp_path / "c").error == first.error
    with pytest.raises(ValueError, match="other settings"):
        dt.cp(x, 3, weight=w**2, checkpoint=tmp_path / "c")
