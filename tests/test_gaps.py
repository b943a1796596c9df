"""Missing values: NaN, masked arrays, and sparse tensors whose absent entries are missing."""

import dask.array as da
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from oracles import Counted, dense, true_error

import dtensor as dt
from dtensor.blocked import as_blocked, coverage
from dtensor.kernels.forms import Kruskal, Tucker

CALLS = pytest.mark.parametrize("kind", ["tucker", "cp"])


def gappy(kind, shape, rank, share, noise=0.05, **options):
    x, truth = getattr(dt.synthetic, kind)(shape, rank, noise=noise, **options)
    hidden = np.random.default_rng(0).random(shape) < share
    return np.where(hidden, np.nan, x.compute()), truth.dense(), hidden


def observed_only(x):
    sparse = pytest.importorskip("sparse")
    return sparse.COO.from_numpy(x, fill_value=np.nan)


@pytest.mark.parametrize("wrap", [np.asfortranarray, lambda x: da.from_array(x, 3), observed_only])
@pytest.mark.parametrize("shape", [(9, 8), (9, 8, 7), (6, 5, 4, 5)])
def test_row_equations_match_their_definition(wrap, shape):
    rng = np.random.default_rng(0)
    x = np.where(rng.random(shape) < 0.4, np.nan, rng.normal(size=shape))
    tensor = as_blocked(wrap(x))
    tensor.accept_gaps()
    factors = [rng.normal(size=(n, 3)) for n in shape]
    forms = [
        Kruskal(rng.random(3), factors),
        Tucker(rng.normal(size=(3,) * len(shape)), factors),
        Tucker(rng.normal(size=(*(3,) * (len(shape) - 1), shape[-1])), [*factors[:-1], None]),
    ]
    for form in forms:
        assert_allclose(tensor.error(form), true_error(x, form))
        for mode in range(len(shape) - 1):
            unit = [np.eye(3) if m == mode else f for m, f in enumerate(form.factors)]
            design = oracles.unfolding(dense((form[0], unit)), mode)
            rows = oracles.unfolding(x, mode)
            grams, rhs = tensor.row_equations(form, mode)
            assert_allclose(
                grams, np.einsum("ij,rj,sj->irs", rows == rows, design, design), atol=1e-9
            )
            assert_allclose(rhs, np.nan_to_num(rows) @ design.T, atol=1e-9)
    assert coverage.survey(tensor).count == np.count_nonzero(x == x)


@CALLS
@pytest.mark.parametrize("share", [0.3, 0.8])
@pytest.mark.parametrize("mean", [0, 10])
def test_hidden_entries_are_recovered_below_the_noise(kind, share, mean):
    x, clean, hidden = gappy(kind, (60, 50, 40), 4, share)
    model = getattr(dt, kind)(x + mean, 4 + (mean > 0))
    assert np.sqrt(np.mean((model.to_numpy() - clean - mean)[hidden] ** 2)) < 0.02
    assert model.error == pytest.approx(true_error(x + mean, model), rel=1e-4)


def test_collinear_components_with_gaps():
    x, clean, _ = gappy("cp", (80, 70, 60), 5, 0.5, collinearity=0.9)
    assert true_error(clean, dt.cp(x, 5)) < 0.01


@CALLS
def test_noiseless_data_are_completed_exactly(kind):
    x, clean, _ = gappy(kind, (30, 25, 20), 3, 0.5, noise=0)
    model = getattr(dt, kind)(x, 3)
    assert true_error(clean, model) < 1e-9
    assert model.error == pytest.approx(true_error(x, model), rel=0.01, abs=3e-15)


@CALLS
def test_every_way_to_give_gaps_gives_one_model(kind):
    x, _, hidden = gappy(kind, (30, 25, 20), 3, 0.3)
    call = getattr(dt, kind)
    expected = dense(call(x, 3))
    for value in (0, -999, 1e20, np.inf):
        masked = np.ma.array(np.where(hidden, value, x), mask=hidden)
        assert_allclose(dense(call(masked, 3)), expected, atol=1e-9)
    assert_allclose(dense(call(x * 1e180, 3)) / 1e180, expected, atol=1e-6)
    for source in (da.from_array(masked, 11), observed_only(x)):
        assert_allclose(dense(call(source, 3)), expected, atol=2e-3)


@CALLS
def test_a_gap_in_the_last_chunk_switches_solver(kind):
    x, clean, _ = gappy(kind, (72, 66, 60), 3, 0)
    x[-1, -1, -1] = np.nan
    source = Counted(x, 24)
    model = getattr(dt, kind)(source.dask, 3)
    assert model[-1, -1, -1] == pytest.approx(clean[-1, -1, -1], abs=0.05)
    assert source.passes == pytest.approx(model.report.passes, abs=1)


@CALLS
def test_infinity_among_gaps_is_located(kind):
    x, _, _ = gappy(kind, (30, 25, 20), 3, 0.3)
    x[29, 3, 4] = -np.inf
    with pytest.raises(ValueError, match=r"infinite value at index \(29, 3, 4\)"):
        getattr(dt, kind)(da.from_array(x, 10), 3)


@CALLS
def test_nothing_observed_is_refused(kind):
    with pytest.raises(ValueError, match="no observed"):
        getattr(dt, kind)(np.full((5, 4, 3), np.nan), 2)


@CALLS
def test_land_and_empty_slices_are_reported_and_not_invented(kind):
    x, _, _ = gappy(kind, (30, 25, 20), 3, 0.1)
    x[:, :6, :5] = x[7] = np.nan
    with pytest.warns(UserWarning, match="observ"):
        model = getattr(dt, kind)(x, 3)
    assert all(np.isfinite(f).all() for f in model.factors)
    never = np.zeros(x.shape, bool)
    never[:, :6, :5] = never[7] = True
    assert (np.isnan(model.to_numpy()) == never).all()
    assert model.error < 0.05


@pytest.mark.parametrize("share", [0.3, 0.7])
def test_max_error_counts_observed_entries(share):
    x, _, _ = gappy("tucker", (60, 50, 40), (7, 5, 4), share)
    model = dt.tucker(x, max_error=0.055)
    assert true_error(x, model) <= 0.055
    assert model.rank == (7, 5, 4)


def test_uncompressed_mode_with_gaps():
    x, clean, _ = gappy("tucker", (30, 25, 20), 3, 0.3)
    assert true_error(clean, dt.tucker(x, (None, 3, 3))) < 0.02


@CALLS
def test_same_model_on_a_cluster(kind, on_cluster):
    x = da.from_array(gappy(kind, (30, 25, 20), 3, 0.3)[0], 15)
    expected = dense(getattr(dt, kind)(x, 3))
    with on_cluster():
        assert_allclose(dense(getattr(dt, kind)(x, 3)), expected, atol=1e-8)


@pytest.mark.filterwarnings("ignore:.*observ")
def test_sea_surface_temperature(data):
    pytest.importorskip("netCDF4")
    model = dt.tucker(data / "climate/sst.mnmean.nc", (10, 20, 20))
    packed = dt.tucker(data / "climate/ersst_packed_int16.nc", (10, 20, 20))
    assert model.error <= 0.0228
    assert packed.error == pytest.approx(model.error, rel=0.01)
    x = dt.open(data / "climate/sst.mnmean.nc").values
    assert model.error == pytest.approx(true_error(x, model), rel=1e-3)
    assert (np.isnan(model.to_numpy()) == np.isnan(x)).all()
    assert np.nanmean((model.to_numpy() - packed.to_numpy()) ** 2) < 0.1**2


@CALLS
@pytest.mark.parametrize("wrap", [np.asarray, observed_only])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_few_and_clustered_observations_beat_their_mean(kind, wrap):
    rng = np.random.default_rng(0)
    users, items = np.arange(80)[:, None, None], np.arange(120)[:, None]
    x = 3.5 + rng.normal(0, 0.5, users.shape) + rng.normal(0, 0.5, items.shape)
    x = x + rng.normal(0, 0.5, (80, 120, 12))
    rated = (users % 12 == np.arange(12)) & (rng.random(x.shape) < 2 / np.sqrt(1 + items))
    test = rated & (rng.random(x.shape) < 0.2)
    model = getattr(dt, kind)(wrap(np.where(rated & ~test, x, np.nan)), 3)
    assert np.sqrt(np.mean((model.filled().to_numpy() - x)[test] ** 2)) < 0.85 * x[test].std()


def test_scattered_gaps_take_few_passes():
    x, clean, _ = gappy("cp", (100, 90, 80), 5, 0.3)
    model = dt.cp(x, 5)
    assert model.report.passes < 17
    assert true_error(clean, model) < 0.004


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_more_parameters_than_observations_are_not_held_back_into_a_poor_fit():
    rng = np.random.default_rng(0)
    x = dense((np.ones(2), [rng.random((n, 2)) for n in (7, 6, 3)]))
    x[rng.random(x.shape) < 0.5] = np.nan
    assert true_error(x, dt.tucker(x, 4)) < 1e-3
