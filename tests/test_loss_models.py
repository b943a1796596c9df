"""Models that were fitted under another loss than least squares."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import Counted, dense
from scipy.optimize import minimize
from scipy.special import xlogy

import dtensor as dt
from dtensor.formats.labels import labels_of
from dtensor.objectives import as_loss

xr = pytest.importorskip("xarray")

rng = np.random.default_rng(0)
FACTORS = [rng.random((n, 2)) + 0.05 for n in (6, 9, 8)]
RATES = dense(([6.0, 4.0], FACTORS))
COUNTS = rng.poisson(RATES).astype(float)
BITS = (rng.random(RATES.shape) < RATES / (1 + RATES)).astype(float)


class LogCosh(dt.Loss):
    def value(self, data, model):
        return np.logaddexp(model - data, data - model) - np.log(2)

    def gradient(self, data, model):
        return np.tanh(model - data)


def poisson(x, m):
    return 2 * (xlogy(x, x / m) - x + m)


def bernoulli(x, m):
    return -2 * np.log(np.where(x == 0, 1, m) / (1 + m)) + 0 * x


def huber(x, m):
    return np.where(abs(x - m) < 0.7, (x - m) ** 2, 1.4 * abs(x - m) - 0.49)


def with_loss(loss, **context):

    return dt.CPModel([6.0, 4.0], FACTORS, loss=as_loss(loss), **context)


@pytest.mark.parametrize(
    ("loss", "cost", "x"),
    [("poisson", poisson, COUNTS), ("bernoulli", bernoulli, BITS), (dt.Huber(0.7), huber, COUNTS)],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_score_and_transform_use_the_loss(loss, cost, x, weighted):
    w = np.linspace(0.5, 2, 9).reshape(1, 9, 1) if weighted else np.ones((1, 1, 1))
    model, x = with_loss(loss, weighting=[w] * weighted), x.copy()
    if weighted:
        x[0, 2:5], x[5] = np.nan, np.nan
    data = Counted(x, (4, 9, 5)).dask
    assert model.score(data) == pytest.approx(np.nansum(w * cost(x, RATES)) / np.sum(w * (x == x)))
    rows = model.transform(x)
    assert np.isnan(rows[5]).all() == weighted

    def total(row):
        return np.nansum(w * cost(x[:1], dense(([6.0, 4.0], [row[None], *FACTORS[1:]]))))

    best = minimize(total, [0.5, 0.5], bounds=[(1e-9 if cost is not huber else None, None)] * 2)
    assert total(rows[0]) <= best.fun * (1 + 1e-6)
    assert_allclose(rows[0], best.x, atol=0.01)


def test_odds_become_probabilities():
    sparse = pytest.importorskip("sparse")
    model, expected = with_loss("bernoulli"), RATES / (1 + RATES)
    for values in model.to_numpy(), model.to_dask(4), model.to_xarray(), model.isel():
        assert_allclose(values, expected)
    assert model[1, 2, 3] == pytest.approx(expected[1, 2, 3])
    squares = (BITS - expected) ** 2
    for x in BITS, sparse.COO.from_numpy(BITS):
        assert model.score(x, loss="squared") ** 2 == pytest.approx(squares.sum() / BITS.sum())
        assert_allclose(model.slice_errors(x, 1, relative=False) ** 2, squares.sum((0, 2)))
    scores, residual, _ = model.screen(BITS)
    odds = dense(([6.0, 4.0], [scores, *FACTORS[1:]]))
    assert_allclose(residual, np.sum((BITS - odds / (1 + odds)) ** 2, (1, 2)))
    for call in model.to_pyttb, lambda: model.score(BITS, loss="poisson"):
        with pytest.raises(ValueError, match="multiply out to"):
            call()


def test_counts_that_lack_labels_are_zeros_there():
    sparse = pytest.importorskip("sparse")
    x = xr.DataArray(COUNTS * (np.arange(8) != 3), {"a": range(6), "b": range(9), "c": range(8)})
    model, part = with_loss("poisson", labels=labels_of(x)), x.drop_sel(c=3)
    rows = model.transform(part.copy(data=sparse.COO.from_numpy(part.values)))
    assert_allclose(rows, model.transform(x), atol=1e-4)


def test_data_outside_the_domain_is_named():
    x = COUNTS.copy()
    x[1, 2, 3] = -1
    for call in with_loss("poisson").score, with_loss("poisson").transform:
        with pytest.raises(ValueError, match=r"-1 at index \(1, 2, 3\)"):
            call(x)


@pytest.mark.parametrize(("loss", "x"), [("huber", COUNTS), ("bernoulli", BITS)])
def test_a_fitted_loss_is_saved_with_its_settings(loss, x, tmp_path):
    fitted = dt.cp(x, 1, loss=loss, starts=1)
    fitted.save(tmp_path / "m")
    model = dt.load(tmp_path / "m")
    assert model.loss == fitted.loss
    assert model.score(x, loss=loss) * x.size == pytest.approx(fitted.report.objective)
    assert model.score(x, loss="squared") == pytest.approx(fitted.error)
    with pytest.raises(ValueError, match="not fitted with a loss of your own"):
        dt.load(tmp_path / "m", loss=LogCosh())


def test_a_loss_of_your_own_is_saved_by_name_only(tmp_path):
    model = with_loss(LogCosh())
    model.save(tmp_path / "first")
    dt.load(tmp_path / "first").save(tmp_path / "m")
    loaded = dt.load(tmp_path / "m")
    assert_allclose(loaded.to_numpy(), RATES)
    for call in loaded.score, loaded.transform, lambda x: dt.bootstrap(loaded, x):
        with pytest.raises(ValueError, match=r"dt.load\(path, loss=LogCosh"):
            call(COUNTS)
    assert dt.load(tmp_path / "m", loss=LogCosh()).score(COUNTS) == model.score(COUNTS)


def test_replicates_minimise_the_loss():
    model = dt.cp(COUNTS, 1, loss="poisson", starts=1)
    replicates = dt.bootstrap(model, COUNTS, 1, n=3, seed=2)
    for rows, found in zip(
        np.random.default_rng(2).integers(9, size=(3, 9)), replicates.factors[0]
    ):
        margin = COUNTS[:, rows].sum((1, 2))  # the best Poisson model of rank 1
        assert_allclose(found[:, 0], margin / np.linalg.norm(margin), atol=1e-3)
