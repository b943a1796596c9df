"""A model's weights, or those given with data, in every call that pairs the two."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Counted, dense, unfolding

import dtensor as dt
from dtensor.formats.labels import labels_of

xr = pytest.importorskip("xarray")

pytestmark = pytest.mark.filterwarnings("ignore::dtensor.UnobservedWarning")

SHAPE = (14, 9, 8)
rng = np.random.default_rng(0)
FACTORS = [rng.normal(size=(n, 2)) for n in SHAPE]
X = dense(([3.0, 2.0], FACTORS)) + 0.3 * rng.normal(size=SHAPE)
ROWS, SEA = rng.uniform(0.2, 3, (1, 9, 1)), rng.random((1, 9, 8)) > 0.2
SLICES = rng.uniform(0.2, 3, (14, 1, 1))
WEIGHTS = {
    "number": (np.full((1, 1, 1), 4.0),),
    "product": (ROWS * (np.arange(9) != 2)[:, None], SLICES),
    "land": (ROWS, SEA * 1.0),
    "map": (rng.uniform(0.2, 3, (1, 9, 8)) * SEA,),
}
EVERY = rng.uniform(0.1, 3, SHAPE)


def model_with(weighting, **context):
    return dt.CPModel([3.0, 2.0], FACTORS, weighting=weighting, **context)


def whole(arrays):
    return np.prod(np.broadcast_arrays(X, *arrays)[1:], axis=0)


def best_rows(x, w, mode=0):
    """Each slice's weighted least squares, and its sum of squared residuals."""
    others = [f for m, f in enumerate(FACTORS) if m != mode]
    design = np.einsum("ir,jr->ijr", *others).reshape(-1, 2) * [3, 2]
    found = []
    for values, roots in zip(unfolding(x, mode), np.sqrt(unfolding(w * (x == x), mode))):
        target = np.nan_to_num(values) * roots
        found.append(np.linalg.lstsq(design * roots[:, None], target)[:2])
    return np.array([rows for rows, _ in found]), np.concatenate([q for _, q in found])


@pytest.mark.parametrize("fit", [dt.tucker, dt.cp])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("product", {}), ("land", {"center": 0}), ("map", {"center": 0, "scale": 2}), ("every", {})],
)
def test_a_saved_model_scores_its_data_at_its_error(fit, kind, options, tmp_path):
    w = EVERY if kind == "every" else whole(WEIGHTS[kind])
    fit(X, 2, weight=w, **options).save(tmp_path / "m")
    model = dt.load(tmp_path / "m")
    assert_allclose(whole(model.weighting), w, rtol=1e-9)
    expected = np.sqrt(np.nansum(w * (X - model.to_numpy()) ** 2) / np.sum(w * X**2))
    assert model.score(X) == pytest.approx(expected, rel=1e-9)
    assert model.score(X) == pytest.approx(model.error, rel=1e-6)


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("chunks", [None, (5, 4, 3)])
def test_errors_rows_and_screening_are_weighted(kind, chunks):
    model, w, x = model_with(WEIGHTS[kind]), whole(WEIGHTS[kind]), X.copy()
    x[3, 4, 5] = np.nan
    source = Counted(x, chunks or -1)
    data, squares = source.dask if chunks else x, w * (x - dense(model)) ** 2
    errors = model.slice_errors(data, 2, relative=False)
    assert_allclose(errors, np.sqrt(np.nansum(squares, (0, 1))))
    w = w / SLICES * SLICES.max() if kind == "product" else w
    rows, residuals = best_rows(x, w)
    assert_allclose(model.transform(data), rows)
    assert source.passes == (2 if chunks else 0)
    found = model.screen(data)
    assert_allclose(found.scores, rows)
    assert_allclose(found.residual, residuals)
    hat = rows @ np.linalg.inv(FACTORS[0].T @ FACTORS[0]) @ rows.T
    assert_allclose(found.leverage, hat.diagonal())


@pytest.mark.parametrize("lazy", [False, True])
def test_weights_that_were_not_kept_must_be_given(lazy, tmp_path):
    model_with(None).save(tmp_path / "m")
    model, w = dt.load(tmp_path / "m"), da.from_array(EVERY, 4) if lazy else EVERY
    for call in model.score, model.slice_errors, model.transform, model.core_consistency:
        with pytest.raises(ValueError, match="too many to keep. Pass weight="):
            call(X)
    squares = EVERY * (X - dense(model)) ** 2
    assert model.score(X, weight=w) ** 2 == pytest.approx(squares.sum() / np.sum(EVERY * X**2))
    assert model.score(X, weight=1) == pytest.approx(model_with(()).score(X))
    assert_allclose(model.transform(X, 1, weight=w), best_rows(X, EVERY, 1)[0])
    one = model.transform(X[:, 3], 1, weight=w[:, 3])
    assert_allclose(one, best_rows(X, EVERY, 1)[0][3:4])


def test_weights_of_single_slices_say_nothing_of_new_ones():
    with pytest.raises(ValueError, match="differ from one fitted slice to the next"):
        model_with((EVERY,)).transform(X)
    with pytest.raises(ValueError, match="must be finite and not negative"):
        model_with(()).score(X, weight=-EVERY)


def test_weights_follow_the_labels():
    x = xr.DataArray(X, {"time": range(14), "lat": range(9), "lon": range(8)})
    model, w = model_with(WEIGHTS["map"], labels=labels_of(x)), whole(WEIGHTS["map"])
    shuffled = x.isel(lat=[3, 1, 0, 2, 8, 7, 6, 5, 4]).transpose("lon", "time", "lat")
    assert model.score(shuffled) == pytest.approx(model.score(X))
    assert model.score(shuffled, weight=x.copy(data=w)) == pytest.approx(model.score(X))
    rows = best_rows(X, w * (np.arange(9) != 4)[:, None])[0]
    assert_allclose(model.transform(shuffled.drop_sel(lat=4), "time"), rows)
    area = x[0].drop_vars("time").copy(data=w[0])
    assert_allclose(model.transform(X[:3], "time", weight=area), best_rows(X, w)[0][:3])
    assert_array_equal(model.screen(x[5:], "time").residual.time, x.time[5:])
    for call in model.score, model.transform:
        with pytest.raises(ValueError, match="weight needs labels too"):
            call(shuffled, weight=np.ones(shuffled.shape))


def test_sparse_zeros_are_weighted_too():
    sparse = pytest.importorskip("sparse")
    x, w = X * (np.abs(X) > 1), whole(WEIGHTS["product"])
    model = model_with(WEIGHTS["product"], unobserved=[WEIGHTS["product"][0] == 0])
    data = sparse.COO.from_numpy(x)
    assert model.score(data) == pytest.approx(model.score(x))
    assert_allclose(model.slice_errors(data, 0), model.slice_errors(x, 0))
    found = model.screen(data, weight=w)
    for actual, expected in zip(found, best_rows(x, w)):
        assert_allclose(actual, expected)


def test_core_consistency_is_that_of_the_weighted_core():
    roots = np.sqrt(ROWS)
    scaled = dt.CPModel([3.0, 2.0], [FACTORS[0], FACTORS[1] * roots[0], FACTORS[2]])
    expected = scaled.core_consistency(X * roots)
    assert model_with((ROWS,)).core_consistency(X) == pytest.approx(expected)
    spoilt = np.where(SEA, X, 1e3)
    slight = model_with((np.where(SEA, 1, 1e-12),)).core_consistency(spoilt)
    assert slight == pytest.approx(model_with(()).core_consistency(np.where(SEA, X, np.nan)))


@pytest.mark.parametrize("rank", [2, (None, 2, 2)])
def test_screening_tells_foreign_slices_from_extreme_ones(rank):
    model = dt.tucker(X, rank, center=0)
    own = model.screen(X)
    assert own.leverage.sum() == pytest.approx(2 if rank == 2 else 4, rel=1e-3)
    new = np.stack([X[0] + 3 * np.eye(9, 8), 20 * model[0], np.full((9, 8), np.nan)])
    _, residual, leverage = model.screen(new)
    assert residual[0] > 3 * own.residual.max()
    assert leverage[0] < 3 * own.leverage.max() < leverage[1]
    assert np.isnan([residual[2], leverage[2]]).all()
