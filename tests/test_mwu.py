"""Sketched ALS and CPD-MWU, through `dt.cp`."""

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose
from oracles import Counted, als, dense, true_error
from zarr.storage import MemoryStore, WrapperStore

import dtensor as dt
from dtensor.solvers.cp import forecaster
from dtensor.solvers.cp.rates import default_rates
from dtensor.solvers.cp.sketches import SKETCHES

pytestmark = pytest.mark.filterwarnings("ignore::dtensor.ConvergenceWarning")
BOTH = pytest.mark.parametrize("method", ["sketched", "mwu"])
NOISY = {"noise": 9**-0.5, "heteroscedastic": 19**-0.5}


def planted(shape=(40, 36, 50), rank=3, **options):
    x, truth = dt.synthetic.cp(shape, rank, **options)
    x = x.compute()
    return x, dt.cp(x, rank, method="als", init=truth).error


def start(shape, rank=3):
    rng = np.random.default_rng(9)
    return [rng.normal(size=(n, rank)) for n in shape]


@pytest.mark.parametrize("shape", [(12, 9), (9, 8, 7), (5, 6, 4, 7)])
def test_rate_1_without_regularization_is_exact_als(shape):
    x = np.random.default_rng(0).normal(size=shape)
    method = dt.SketchedALS(rate=1, regularization=None)
    model = dt.cp(x, 3, method=method, init=start(shape), tol=0, max_sweeps=6)
    assert_allclose(dense(model), dense(als(x, start(shape), 6)), atol=1e-10)
    ours, exact = (dt.cp(x, 3, method=m, tol=0, max_sweeps=6) for m in (method, "als"))
    assert_allclose(dense(ours), dense(exact), atol=1e-10)
    assert ours.report.passes == exact.report.passes


@pytest.mark.parametrize(("kind", "centre"), [("proximal", 1), ("tikhonov", 0)])
def test_regularized_steps_solve_their_problems(kind, centre):
    rng = np.random.default_rng(0)
    m, x, old = rng.normal(size=(20, 3)), rng.normal(size=(6, 20)), rng.normal(size=(6, 3))
    new = dt.SketchedALS(regularization=kind, strength=4).solve(0, m.T @ m, x @ m, old)
    stacked = np.vstack([m, 2 * np.eye(3)]), np.vstack([x.T, 2 * centre * old.T])
    assert_allclose(new, np.linalg.lstsq(*stacked)[0].T)


@pytest.mark.parametrize("sketch", SKETCHES)
def test_every_sketch_fits(sketch):
    x, optimum = planted(noise=0.1)
    fixed = dt.cp(x, 3, method=dt.SketchedALS(sketch=sketch, rate=0.3))
    learned = dt.cp(x, 3, method=dt.MWU(sketch=sketch))
    assert optimum < fixed.error < 1.02 * optimum
    assert learned.error == pytest.approx(optimum, rel=1e-5)
    for model in (fixed, learned):
        assert model.report.converged
        assert model.error == pytest.approx(true_error(x, model), rel=1e-6)


@BOTH
@pytest.mark.parametrize("shape", [(60, 50), (1, 30, 40), (9, 8, 10, 7), (5, 4, 6, 5, 4, 3)])
def test_any_order(method, shape):
    x, optimum = planted(shape, 2, noise=0.05)
    assert true_error(x, dt.cp(x, 2, method=method)) < 1.05 * optimum


@BOTH
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_units_do_not_matter(method, scale):
    x, _ = planted(noise=0.1)
    errors = [dt.cp(x * s, 3, method=method).error for s in (1, scale)]
    assert errors[1] == pytest.approx(errors[0], rel=1e-6)


@BOTH
def test_exact_and_empty_tensors(method):
    x, _ = planted()
    assert true_error(x, dt.cp(x, 3, method=method)) < 1e-12
    assert true_error(np.ones((9, 8, 7)), dt.cp(np.ones((9, 8, 7)), 2, method=method)) < 1e-6
    assert dt.cp(np.zeros((9, 8, 7)), 2, method=method).error == 0
    single = dt.cp(x.astype(np.float32), 3, method=method)
    assert single.weights.dtype == np.float32
    assert single.error < 1e-6


@BOTH
@pytest.mark.parametrize("chunks", [None, 10])
def test_infinity_is_named_and_a_stray_gap_is_left_out(method, chunks):
    x, _ = planted(noise=0.1)
    x[39, 2, 49] = np.inf
    with pytest.raises(ValueError, match=r"infinite.*\(39, 2, 49\)"):
        dt.cp(x if chunks is None else da.from_array(x, chunks), 3, method=method)
    x[39, 2, 49] = np.nan
    model = dt.cp(x if chunks is None else da.from_array(x, 25), 3, method=method, tol=1e-3)
    assert model.error == pytest.approx(true_error(x, model)) == pytest.approx(0.1, rel=0.03)


@BOTH
def test_a_seed_gives_one_model_on_every_scheduler(method, on_cluster):
    x = da.from_array(planted(noise=0.1)[0], (20, 9, 17))

    def fit(**options):
        return dense(dt.cp(x, 3, method=method, max_sweeps=2, **options))

    expected = fit()
    assert not np.allclose(fit(seed=1), expected)
    with dask.config.set(scheduler="sync"):
        assert_allclose(fit(), expected, atol=1e-9)
    with on_cluster():
        assert_allclose(fit(), expected, atol=1e-9)


class CountingStore(WrapperStore):
    nbytes = 0

    async def get(self, key, prototype, byte_range=None):
        value = await super().get(key, prototype, byte_range)
        CountingStore.nbytes += len(value or b"")
        return value


def test_the_most_aggressive_default_reads_a_fifth_of_an_exact_sweep():
    x, _ = planted((64, 64, 128), 5, noise=0.1)
    store = MemoryStore()
    zarr.create_array(store, data=x, chunks=(8, 8, 8), compressors=None)
    array, marks = zarr.open_array(CountingStore(store.with_read_only(True)), mode="r"), []
    method = dt.SketchedALS(rate=default_rates(x.shape, 5)[0])
    model = dt.cp(
        array, 5, method=method, max_sweeps=4, callback=lambda _: marks.append(CountingStore.nbytes)
    )
    passes = np.diff(marks) / x.nbytes
    assert_allclose(passes, model.report.details["passes"][1:])
    assert 0 < passes.max() <= 2 / 5


def test_slabs_are_read_whole_only_for_their_own_mode():
    x = Counted(planted(noise=0.1)[0], (1, -1, -1))
    model = dt.cp(x.dask, 3, method=dt.SketchedALS(rate=0.02), max_sweeps=5)
    assert all(1 < passes < 1.2 for passes in model.report.details["passes"])
    assert model.report.passes == pytest.approx(x.passes)


@BOTH
@pytest.mark.parametrize("limit", [1, 4])
def test_max_passes_is_kept(method, limit):
    values, _ = planted(noise=0.1)
    x = Counted(values, (10, 6, 10))
    method = dt.SketchedALS(rate=0.02) if method == "sketched" else method
    model = dt.cp(x.dask, 3, method=method, max_passes=limit)
    assert x.passes <= limit
    if limit == 1:
        assert model.error is None
        assert model.report.error_estimate == pytest.approx(true_error(values, model), rel=0.5)
    else:
        assert model.error == pytest.approx(true_error(values, model))


def test_the_report_holds_rates_and_weights(tmp_path):
    x, _ = planted(**NOISY)
    model = dt.cp(x, 3, method=dt.MWU(rates=[0.1, 0.01]))
    details = model.report.details
    assert details["rates"][0] == [0.01, 0.1, 1]
    assert set(details["rate"]) <= {0.01, 0.1, 1}
    assert_allclose(np.sum(details["weights"], axis=1), np.ones(model.report.sweeps))
    model.save(tmp_path / "model.zarr")
    assert dt.load(tmp_path / "model.zarr").report.details == details


def test_the_forecaster_finds_the_best_rate_and_follows_it():
    rng = np.random.default_rng(0)
    logs = prior = np.zeros(4)
    for gains in ([1, 4, 4, 4], [0, 0, 1, 30]):  # at costs 1 to 8, rate 1 is best, then rate 3
        for _ in range(10):
            changes = -1e-9 * (gains + 0.2 * rng.normal(size=4))
            losses = forecaster.normalized_losses(changes, np.array([1, 2, 4, 8]))
            logs = forecaster.updated(logs, losses, 3, prior)
        assert forecaster.probabilities(logs)[np.argmax(gains / 2.0 ** np.arange(4))] > 0.95


@pytest.mark.parametrize("guarded", [True, False])
def test_weights_converge_to_the_best_rate(guarded):
    """Near a noisy optimum every sketch does harm. In a noiseless valley the cheapest is best."""
    method = dt.MWU(rates=[0.005, 0.2], guarded=guarded, epsilon=0.5, patience=2)
    x, _ = planted(**NOISY)
    noisy = dt.cp(x, 3, method=method, tol=0, max_sweeps=40)
    assert noisy.report.details["weights"][-1][-1] > 0.95
    x, _ = dt.synthetic.cp((200, 200, 200), 3, collinearity=0.9)
    valley = dt.cp(x.compute(), 3, method=method, tol=0, max_sweeps=20)
    assert np.mean(valley.report.details["weights"][-10:], axis=0)[0] > 0.8


def test_the_guard_keeps_only_sweeps_that_help():
    x, _ = planted((30, 30, 30), **NOISY)  # so small that the probe is the whole tensor
    histories = [
        dt.cp(x, 3, method=dt.MWU(guarded=guarded), tol=0, max_sweeps=30).report.history
        for guarded in (True, False)
    ]
    assert np.diff(histories[0]).max() < 1e-12 < 1e-3 < np.diff(histories[1]).max()


@pytest.mark.filterwarnings("ignore::dtensor.DegeneracyWarning")
def test_far_too_aggressive_rates_do_no_harm():
    x, optimum = planted(**NOISY)
    rates = np.linspace(1e-9, 1e-6, 4)
    rdyn = dt.MWU(rates=rates, learn=False, guarded=False)
    learned = dt.cp(x, 3, method=dt.MWU(rates=rates))
    assert learned.report.converged
    assert learned.error == pytest.approx(optimum, rel=1e-5)
    for method in (dt.SketchedALS(rate=1e-6), rdyn):
        model = dt.cp(x, 3, method=method, max_sweeps=learned.report.sweeps)
        assert model.error > 1.01 * optimum
    assert_allclose(model.report.details["weights"], 0.2)


def test_the_wall_clock_converges():
    x, optimum = planted(**NOISY)
    model = dt.cp(x, 3, method=dt.MWU(clock="wall", epsilon=1, eta=2))
    assert model.error == pytest.approx(optimum, rel=1e-5)
    assert np.isfinite(model.report.details["weights"]).all()


@pytest.mark.parametrize("seed", range(3))
def test_localised_factors(seed):
    x, optimum = planted((60, 60, 60), 5, bumps=0.04, **NOISY)
    assert dt.cp(da.from_array(x, 15), 5, method="mwu", seed=seed).error < 1.005 * optimum


def test_a_lacking_component_is_found():
    x, truth = dt.synthetic.cp((60, 60, 60), 4, bumps=0.03, noise=0.1)
    x = x.compute()
    stuck = truth.weights, [f[:, [0, 1, 2, 2]] for f in truth.factors]
    assert dt.cp(x, 4, method="als", init=stuck).error > 0.4
    assert dt.cp(x, 4, method="mwu", init=stuck).error < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_an_event_that_the_probe_misses_is_kept(seed):
    x, _ = planted((100, 100, 100), 2, noise=0.01)
    x[40:42, 7, 7] += 400
    assert true_error(x, dt.cp(x, 3, method="mwu", seed=seed)) < 0.01


@BOTH
def test_several_starts(method):
    x, optimum = planted(noise=0.1)
    assert dt.cp(x, 3, method=method, starts=2).error < 1.02 * optimum


@pytest.mark.parametrize("method", ["sketched", "mwu", "srht", "gaussian", "countsketch"])
def test_sparse_input_stays_sparse(method):
    sparse = pytest.importorskip("sparse")
    small, _ = planted((8, 8, 8), 2)
    rng = np.random.default_rng(0)
    places = [rng.choice(5000, 8, replace=False)[i] for i in np.indices(small.shape).reshape(3, -1)]
    x = sparse.COO(places, small.ravel(), shape=(5000,) * 3)  # a terabyte, if dense
    method = dt.SketchedALS(sketch=method, rate=2e-5) if method in SKETCHES else method
    model = dt.cp(x, 2, method=method, tol=1e-3, max_sweeps=12)
    factors = [f[np.unique(p)] for f, p in zip(model.factors, places)]
    values = x.data.reshape(small.shape)
    assert true_error(values, (model.weights, factors)) < 1e-3


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: dt.SketchedALS(rate=0), ValueError, "rate must be above 0"),
        (lambda: dt.SketchedALS(rate=300), ValueError, "at most 1"),
        (lambda: dt.SketchedALS(rate="0.1"), TypeError, "rate must be a number"),
        (lambda: dt.SketchedALS(sketch="fft"), ValueError, "'countsketch', not 'fft'"),
        (lambda: dt.SketchedALS(regularization=0.1), ValueError, "'proximal'"),
        (lambda: dt.SketchedALS(strength=-1), ValueError, "strength"),
        (lambda: dt.MWU(rates=0.1), ValueError, "sequence"),
        (lambda: dt.MWU(rates=[0.1, np.nan]), ValueError, "rates"),
        (lambda: dt.MWU(clock="cpu"), ValueError, "'work', 'wall'"),
        (lambda: dt.MWU(guarded="no"), TypeError, "guarded"),
        (lambda: dt.MWU(epsilon=0), ValueError, "epsilon"),
        (lambda: dt.MWU(patience=0), ValueError, "patience"),
    ],
)
def test_bad_settings_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
