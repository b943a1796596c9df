"""Gaps and weights in the papers' methods, which complete the data with their own model."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import Counted, dense, low_rank, mode_product, random_chunks, true_error

import dtensor as dt
from dtensor.blocked import as_blocked, sketching
from dtensor.kernels.forms import Kruskal, Tucker
from dtensor.solvers.completion import Completion, completed

pytestmark = pytest.mark.filterwarnings("ignore::dtensor.UnobservedWarning")
SHAPE = (40, 30, 24)


def field(kind, rank=2):
    """A signal around a large mean, and the same with noise, land and scattered gaps."""
    rng = np.random.default_rng(0)
    signal = np.asarray(getattr(dt.synthetic, kind)(SHAPE, rank)[0])
    signal = signal / signal.std() + 30
    x = np.where(rng.random(SHAPE) < 0.3, np.nan, signal + 0.1 * rng.normal(size=SHAPE))
    x[:, :10, :9] = signal[:, :10, :9] = np.nan
    return signal, x


def assert_fills(model, signal, x, within):
    values = model.to_numpy()
    assert np.array_equal(np.isnan(values), np.isnan(signal))
    assert np.sqrt(np.nanmean((values - signal)[np.isnan(x)] ** 2)) < within
    assert model.error == pytest.approx(true_error(x, model))


@pytest.mark.parametrize("seed", range(3))
def test_a_completion_and_its_sampled_misfit_match_their_definitions(seed):
    rng = np.random.default_rng(seed)
    x = np.where(rng.random((7, 6, 5)) < 0.4, np.nan, rng.normal(size=(7, 6, 5)))
    tensor = as_blocked(da.from_array(x, random_chunks(x.shape, rng)) if seed else x)
    tensor.accept_gaps()
    factors = [rng.normal(size=(n, 2)) for n in x.shape]
    model = Tucker(rng.normal(size=(2, 2, 2)), factors)
    expected = dense(model) + 1.5 * np.nan_to_num(x - dense(model))
    lazy = Completion(tensor.misfit(model), model, 1.5)
    assert_allclose(lazy.project([None, factors[1], None]), mode_product(expected, factors[1].T, 1))
    assert lazy.distance == pytest.approx(np.nansum((x - dense(model)) ** 2))
    blank = rng.random((1, 6, 5)) < 0.3
    formed = completed(tensor, model, np.full((1, 1, 1), 1.5), [blank])
    assert_allclose(formed.project([None] * 3), expected * ~blank)

    cp, rows = Kruskal(rng.random(2), factors), rng.normal(size=(9, 2))
    i, k = rng.integers(7, size=9), rng.integers(5, size=9)
    fibres = np.nan_to_num(x - dense(cp))[i, :, k]
    assert_allclose(sketching.sampled_mttkrp(tensor, 1, [i, k], rows, cp), fibres.T @ rows)


@pytest.mark.parametrize(("fraction", "start"), [(0.5, "sketch"), (1, "random")])
def test_singleshot_fills_a_field_with_a_large_mean(fraction, start):
    signal, x = field("tucker")
    assert_fills(dt.tucker(x, 3, method=dt.Singleshot(fraction, start=start)), signal, x, 0.03)


def test_non_negative_singleshot_fills_gaps():
    rng = np.random.default_rng(0)
    signal = dense((rng.random((2, 2, 2)), [rng.random((n, 2)) ** 2 for n in (20, 16, 12)]))
    signal[:, :5, :4] = np.nan
    x = np.where(rng.random(signal.shape) < 0.3, np.nan, signal + rng.normal(0, 0.01, signal.shape))
    model = dt.tucker(x, 2, method="singleshot-inexact", nonnegative=True)
    assert_fills(model, signal, x, 0.004)
    assert min(a.min() for a in (model.core, *model.factors)) >= 0


@pytest.mark.parametrize(("fraction", "each"), [(1, 2), (0.25, 0.5)])
def test_gaps_cost_a_sweep_of_singleshot_no_extra_read(fraction, each):
    x, reads = field("tucker")[1], []
    method = dt.Singleshot(fraction, start="random", closing_sweeps=0)
    for sweeps in 2, 6:
        source = Counted(x, (5, 30, 24))
        with pytest.warns(dt.ConvergenceWarning):
            dt.tucker(source.dask, 3, method=method, max_sweeps=sweeps, tol=0)
        reads.append(source.passes)
    assert reads[1] - reads[0] == pytest.approx(4 * each)


@pytest.mark.filterwarnings("ignore::dtensor.ConvergenceWarning")
def test_singleshot_follows_the_gradient_of_the_weighted_distance():
    rng = np.random.default_rng(0)
    x, weight = low_rank((9, 8, 7), (2, 2, 2), 0.3), rng.random((9, 8, 7))
    x[0, 0, 0], weight[1, 1, 1] = np.nan, 1
    factors = [np.linalg.qr(rng.normal(size=(n, 2)))[0] for n in x.shape]
    start = rng.normal(size=(2, 2, 2)), factors
    model = dt.tucker(x, 2, method="singleshot", weight=weight, init=start, tol=1e-12)

    def gradient(core, factors):
        residual = weight * np.nan_to_num(x - dense((core, factors)))
        return np.linalg.norm(dense((residual, [f.T for f in factors])))

    assert model.report.details["gradient_norms"][0][0] == pytest.approx(gradient(*start))
    assert gradient(*model) < 1e-4
    assert (np.diff(model.report.history) <= 0).all()


@pytest.mark.filterwarnings("ignore::dtensor.ConvergenceWarning")
@pytest.mark.parametrize("fraction", [1, 0.8])
def test_the_papers_steps_descend_with_gaps(fraction):
    x = low_rank((12, 10, 8), (2, 2, 2), 0.05)
    x[np.random.default_rng(0).random(x.shape) < 0.2] = np.nan
    method = dt.Singleshot(fraction, step="paper", start="random", inner_steps=1, closing_sweeps=0)
    model = dt.tucker(x, 2, method=method, max_sweeps=60)
    assert model.error == pytest.approx(true_error(x, model))
    assert model.error < 0.7 * model.report.history[0]


@pytest.mark.parametrize("sketch", ["uniform", "leverage", "srht", "countsketch"])
def test_each_kind_of_sketch_fills_a_field_with_a_large_mean(sketch):
    signal, x = field("cp")
    assert_fills(dt.cp(x, 3, method=dt.SketchedALS(sketch=sketch)), signal, x, 0.06)


@pytest.mark.parametrize("stored", [False, True])
def test_mwu_ends_as_accurate_as_als_with_gaps(stored):
    signal, x = field("cp")
    model = dt.cp(da.from_array(x, (20, 15, 24)) if stored else x, 3, method="mwu", tol=1e-5)
    assert_fills(model, signal, x, 0.02)
    assert min(model.report.details["rate"]) < 1
    assert model.error <= 1.0001 * dt.cp(x, 3, method="als").error


@pytest.mark.parametrize(
    ("call", "method"),
    [("tucker", "singleshot-inexact"), ("cp", "sketched"), ("cp", "mwu")],
)
def test_observed_entries_may_be_sparse(call, method):
    sparse = pytest.importorskip("sparse")
    signal = np.asarray(dt.synthetic.cp((20, 16, 12), 2)[0])
    x = np.where(np.random.default_rng(0).random(signal.shape) < 0.5, np.nan, signal)
    model = getattr(dt, call)(sparse.COO(x, fill_value=np.nan), 2, method=method)
    assert true_error(signal, model) < 0.01
    assert model.report.converged


@pytest.mark.parametrize("nonnegative", [False, True])
def test_refit_core_is_least_squares_over_the_observed_entries(nonnegative):
    from scipy.optimize import nnls

    rng = np.random.default_rng(0)
    factors = [rng.random((8, 3)), None, rng.random((6, 2))]
    x = np.where(rng.random((8, 4, 6)) < 0.3, np.nan, low_rank((8, 4, 6), (2, 2, 2), 0.3) + 1)
    weighting = rng.random((8, 1, 1)) + 0.1, rng.random((1, 4, 1)) + 0.1
    roots = np.broadcast_to(np.sqrt(weighting[0] * weighting[1]), x.shape).ravel()
    design = roots[:, None] * np.kron(np.kron(factors[0], np.eye(4)), factors[2])
    seen = ~np.isnan(x.ravel())
    expected = (nnls if nonnegative else np.linalg.lstsq)(design[seen], (roots * x.ravel())[seen])
    model = dt.TuckerModel(np.zeros((3, 4, 2)), factors, weighting=weighting)
    refitted = model.refit_core(x, nonnegative=nonnegative)
    assert_allclose(refitted.core.ravel(), expected[0], atol=1e-3)
    assert refitted.error == pytest.approx(refitted.score(x))


def test_refit_core_of_a_field_is_no_worse_than_its_own():
    signal, x = field("tucker")
    model, store = dt.tucker(x, 3, method=dt.Singleshot(start="random")), Counted(x, 20)
    refitted = model.refit_core(store.dask)
    assert_fills(refitted, signal, x, 0.03)
    assert refitted.error <= model.error
    assert refitted.report.converged
