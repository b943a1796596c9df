"""What gaps cost, on data that is larger than the memory budget."""

from functools import cache

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Counted, true_error

import dtensor as dt

pytestmark = pytest.mark.filterwarnings("ignore::dtensor.UnobservedWarning")

SHAPE, NOISE = (120, 80, 90), 0.05
CALLS = pytest.mark.parametrize("call", [dt.tucker, dt.cp])
CHUNKS = pytest.mark.parametrize("chunks", [(4, 80, 90), (30, 20, 30)])
ROWS, COLUMNS = np.ogrid[: SHAPE[1], : SHAPE[2]]
LAND = ((ROWS - 25) ** 2 + (COLUMNS - 30) ** 2 < 400) | (ROWS > 73)


@cache
def field(mean=300):
    """Of rank 4, with its mean; and the same with noise."""
    rng = np.random.default_rng(0)
    truth = mean + np.einsum("ir,jr,kr->ijk", *(rng.normal(size=(n, 3)) for n in SHAPE))
    return truth, truth + NOISE * rng.normal(size=SHAPE)


def gaps(kind):
    rng, hidden = np.random.default_rng(1), np.zeros(SHAPE, bool)
    if kind in ("land", "clouds"):
        hidden[:] = LAND
    for frame in hidden if kind == "clouds" else ():
        row, column = rng.random(2) * SHAPE[1:]
        frame |= (ROWS - row) ** 2 + (COLUMNS - column) ** 2 < 200
    if kind == "strays":
        hidden.flat[rng.choice(hidden.size, 40)] = True
    hidden[-1, -9, -2] |= kind == "last"
    hidden[:, -3:, -2:] |= kind == "island"
    return hidden | (rng.random(SHAPE) < kind) if isinstance(kind, float) else hidden


def fitted(call, x, rank=4, chunks=(4, 80, 90), **options):
    source = Counted(x, chunks)
    model = call(source.dask, rank, memory=x.nbytes * 3 // 4, **options)
    assert model.report.converged
    assert source.passes == pytest.approx(model.report.passes, abs=0.3)
    return model


def check(model, x, truth, sigmas=3):
    assert model.error == pytest.approx(true_error(x, model.filled()), rel=1e-5)
    assert model.error < 1.001 * true_error(x, (truth, [None] * 3))
    assert np.nanmax(abs(model.to_numpy() - truth)) < sigmas * NOISE


@CALLS
@CHUNKS
@pytest.mark.parametrize(
    ("kind", "most"),
    [("land", 3), ("last", 2), ("strays", 2), ("island", 3), (0.2, 4), (0.8, 5), ("clouds", 9)],
)
def test_passes_and_fills(call, chunks, kind, most):
    truth, x = field()
    hidden = gaps(kind)
    model = fitted(call, x := np.where(hidden, np.nan, x), chunks=chunks)
    check(model, x, truth)
    assert model.report.passes < most + 0.5
    assert_array_equal(np.isnan(model.to_numpy()), np.broadcast_to(hidden.all(axis=0), SHAPE))


@CALLS
@pytest.mark.parametrize("order", [(1, 2, 0), (2, 0, 1)])
def test_land_may_be_fixed_along_any_mode(call, order):
    truth, x = (a.transpose(order) for a in field())
    x = np.where(gaps("land").transpose(order), np.nan, x)
    model = fitted(call, x, chunks=40)
    check(model, x, truth)
    assert model.report.passes < 4.5


@CALLS
@pytest.mark.parametrize(("kind", "more"), [("land", 1), ("strays", 1)])
def test_centring_shares_its_pass_with_the_survey(call, kind, more):
    x = field()[1]
    complete = fitted(call, x, 3, center=0)
    model = fitted(call, x := np.where(gaps(kind), np.nan, x), 3, center=0)
    assert model.report.passes < min(complete.report.passes + more, 4) + 0.5
    assert model.error == pytest.approx(model.score(x), rel=1e-6)
    assert model.error < 1.05 * complete.error


@pytest.mark.parametrize(("kind", "most"), [("land", 5), ("strays", 3)])
def test_a_bound_with_gaps(kind, most):
    truth, x = field(0)
    x = np.where(gaps(kind), np.nan, x)
    bound = 1.02 * true_error(x, (truth, [None] * 3))
    model = fitted(dt.tucker, x, None, max_error=bound)
    assert model.rank == (3, 3, 3)
    assert true_error(x, model.filled()) == pytest.approx(model.error, rel=1e-6)
    assert model.error <= bound
    assert model.report.passes < most + 0.5


@CALLS
@pytest.mark.parametrize("kind", ["strays", 0.7, "clouds"])
def test_spare_components_do_not_hide_in_the_gaps(call, kind):
    truth, x = field()
    model = fitted(call, np.where(gaps(kind), np.nan, x), 6)
    assert np.nanmax(abs(model.to_numpy() - truth)) < 10 * NOISE


@CALLS
@pytest.mark.parametrize("kind", ["land", 0.3])
def test_an_event_in_one_slice_is_found(call, kind):
    truth, x = (a.copy() for a in field())
    event = np.exp(-((ROWS - 55) ** 2 + (COLUMNS - 70) ** 2) / 200) * 2
    truth[77] += event
    x[77] += event
    check(fitted(call, x := np.where(gaps(kind), np.nan, x), 5), x, truth, sigmas=6)


def test_with_only_time_compressed_the_answer_is_the_singular_vectors():
    x = np.where(LAND, np.nan, field()[1])
    model = fitted(dt.tucker, x, (3, None, None), center=0)
    anomalies = x[:, ~LAND] - x[:, ~LAND].mean(axis=0)
    vectors = np.linalg.svd(anomalies, full_matrices=False)[0][:, :3]
    assert_allclose(abs(vectors.T @ model.factors[0]), np.eye(3), atol=1e-4)
    assert model.report.passes < 4.5


def test_a_cloud_that_spans_a_fibre_is_filled_and_land_is_not():
    truth, x = (a[:40, :40, :45] for a in field())
    x = np.where(LAND[:40, :45], np.nan, x)
    x[3:30:4, 2:5] = np.nan
    values = dt.cp(x, 4).to_numpy()
    assert_array_equal(np.isnan(values), np.broadcast_to(LAND[:40, :45], x.shape))
    assert np.nanmax(abs(values - truth)) < 5 * NOISE


def test_only_what_is_missing_at_all_times_is_land():
    xr = pytest.importorskip("xarray")
    x = field()[1][:40, :30, :20].copy()
    x[3:30:4, 2:9] = np.nan
    assert dt.cp(x, 4).unobserved
    assert not dt.cp(xr.DataArray(x, dims=["time", "lat", "lon"]), 4).unobserved


@pytest.mark.parametrize("kind", ["land", 0.3])
@pytest.mark.parametrize("size", [20, 90])
@pytest.mark.parametrize("modes", [True, 1])
def test_non_negative_tucker_with_gaps(kind, size, modes):
    rng = np.random.default_rng(0)
    truth = np.einsum("ir,jr,kr->ijk", *(rng.random((n, 3)) ** 2 for n in SHAPE))[:size, :size]
    x = truth + 0.01 * rng.normal(size=truth.shape)
    x[gaps(kind)[:size, :size]] = np.nan
    model = dt.tucker(x, 3, nonnegative=modes)
    assert all(model.factors[mode].min() >= 0 for mode in model.nonnegative)
    assert modes is not True or model.core.min() >= 0
    assert model.error == pytest.approx(true_error(x, model.filled()), rel=1e-5)
    assert model.error < 1.002 * true_error(x, (truth, [None] * 3))
    assert np.nanmax(abs(model.to_numpy() - truth)) < 0.03


@CALLS
@pytest.mark.parametrize("kind", ["strays", "land", 0.2])
def test_a_checkpoint_resumes_to_the_same_model(call, kind, tmp_path):
    x = np.where(gaps(kind), np.nan, field()[1])
    whole = call(Counted(x, 40).dask, 3, memory="4MB")
    call(Counted(x, 40).dask, 3, memory="4MB", checkpoint=tmp_path / "c", callback=lambda _: True)
    resumed = call(Counted(x, 40).dask, 3, memory="4MB", checkpoint=tmp_path / "c")
    assert_allclose(resumed.to_numpy(), whole.to_numpy(), rtol=1e-6)
    assert resumed.error == pytest.approx(whole.error, rel=1e-9)


@pytest.mark.parametrize("kind", ["strays", "land", 0.2])
def test_the_same_model_on_a_cluster(kind, on_cluster):
    x = da.from_array(np.where(gaps(kind), np.nan, field()[1]), 40)
    here = dt.tucker(x, 4, memory="5MB")
    with on_cluster():
        assert_allclose(dt.tucker(x, 4, memory="5MB").to_numpy(), here.to_numpy(), atol=1e-4)


@CALLS
@pytest.mark.parametrize("kind", ["strays", "clouds"])
@pytest.mark.parametrize(
    ("unit", "options"),
    [
        (1e200, {}),
        (1, {"center": 0, "weight": np.linspace(0, 1, SHAPE[1])[:, None]}),
        (1, {"max_passes": 2}),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::dtensor.ConvergenceWarning")
def test_the_error_is_true_under_other_options(call, kind, unit, options):
    x = np.where(gaps(kind), np.nan, field()[1])[:50] * unit
    if kind == "clouds" and "max_passes" in options:
        options = {"max_passes": 5}
    model = call(x, 3, **options)
    assert (model.error or model.report.error_estimate) == pytest.approx(model.score(x), rel=1e-4)


@pytest.mark.parametrize("kind", ["land", "clouds"])
def test_the_first_start_of_cp_is_not_made_of_the_mask(kind):
    signal = dt.synthetic.cp(SHAPE, 9, noise=0.1)[0].compute()
    x = np.where(gaps(kind), np.nan, 300 + signal / signal.std())
    assert dt.cp(x, 10, starts=1).error < 0.1 / 300
