"""Constrained and penalised CP, checked by the conditions that hold at a minimum."""

import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from oracles import congruence, dense, true_error
from scipy.optimize import nnls

import dtensor as dt
from benchmarks import datasets
from dtensor.kernels.rows import solve_rows

METHODS = pytest.mark.parametrize("method", ["auto", "als"])
TIGHT = {"tol": 1e-13, "max_sweeps": 3000}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def spectra(shape, rank, noise=0.05):
    rng = np.random.default_rng(0)
    factors = [np.maximum(rng.normal(size=(n, rank)), 0) for n in shape]
    x = dense((np.ones(rank), factors))
    return x + noise * rng.normal(size=shape), factors


def descent(x, factors, mode):
    """Minus half the gradient of the squared error over the observed entries."""
    residual = np.nan_to_num(x - dense((np.ones(factors[0].shape[1]), factors)))
    return oracles.mttkrp(residual, factors, [mode])


def balanced(model):
    return [f * model.weights ** (1 / model.ndim) for f in model.factors]


@METHODS
@pytest.mark.parametrize("modes", [True, (0, 2), 1])
@pytest.mark.parametrize("gaps", [0, 0.3])
def test_nonnegative_fits_meet_the_kkt_conditions(method, modes, gaps):
    x, truth = spectra((20, 18, 16), 3)
    x[np.random.default_rng(1).random(x.shape) < gaps] = np.nan
    model = dt.cp(x, 3, method=method, nonnegative=modes, ridge=0, starts=3, **TIGHT)
    assert congruence(model.factors, truth) > 0.99
    factors = balanced(model)
    for mode in range(3):
        step = descent(x, factors, mode)
        if modes is True or mode in np.atleast_1d(modes):
            assert factors[mode].min() == 0
            step = np.where(factors[mode] > 0, step, np.maximum(step, 0))
        assert np.abs(step).max() < 1e-4


def test_nonnegative_default_is_few_passes():
    x, truth = spectra((100, 90, 80), 6)
    model = dt.cp(x, 6, nonnegative=True)
    assert model.report.passes < 7
    assert congruence(model.factors, truth) > 0.999
    assert model.error == pytest.approx(true_error(x, model))


def test_nonnegative_fit_of_negative_data_is_zero():
    model = dt.cp(-np.ones((9, 8, 7)), 2, nonnegative=True)
    assert model.error == 1
    assert min(f.min() for f in model.factors) >= 0


@METHODS
@pytest.mark.parametrize("gaps", [0, 0.5])
def test_ridge_is_on_the_factors(method, gaps):
    x, _ = spectra((20, 18, 16), 3)
    x[np.random.default_rng(1).random(x.shape) < gaps] = np.nan
    factors = balanced(dt.cp(x, 3, method=method, ridge=2.0, **TIGHT))
    for mode in range(3):
        assert_allclose(descent(x, factors, mode), 2 * factors[mode], atol=1e-3)


@METHODS
def test_l1_makes_one_factor_sparse(method):
    x, truth = spectra((20, 18, 16), 3)
    model = dt.cp(x, 3, method=method, l1={1: 0.4}, **TIGHT)
    factors = [f * model.weights if m == 1 else f for m, f in enumerate(model.factors)]
    step, active = descent(x, factors, 1), factors[1] != 0
    assert_allclose(step[active], 0.2 * np.sign(factors[1][active]), atol=1e-4)
    assert np.abs(step[~active]).max() <= 0.2 + 1e-6
    assert (~active).sum() >= 0.8 * (truth[1] == 0).sum()


@METHODS
@pytest.mark.parametrize("mode", [0, 2])
def test_fixed_factors_stay(method, mode):
    x, truth = spectra((20, 18, 16), 3)
    wrong = truth[mode] + 0.1
    init = [wrong if m == mode else f for m, f in enumerate(truth)]
    for options in ({"fixed": {mode: wrong}}, {"fixed": [mode], "init": init}):
        model = dt.cp(x, 3, method=method, **options, **TIGHT)
        assert congruence([model.factors[mode]], [wrong]) == pytest.approx(1, abs=1e-12)
        assert np.abs(descent(x, balanced(model), 1)).max() < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": [0]}, "needs init"),
        ({"fixed": {0: np.ones((3, 3))}}, r"shape \(6, 2\)"),
        ({"nonnegative": [3]}, "modes are 0 to 2"),
        ({"ridge": -1}, "ridge"),
        ({"l1": 1, "method": "mwu"}, "does not support l1"),
    ],
)
def test_bad_penalties(options, message):
    with pytest.raises(ValueError, match=message):
        dt.cp(np.ones((6, 5, 4)), 2, **options)


def test_nonnegative_rows_match_scipy():
    rng = np.random.default_rng(0)
    design, rows = rng.normal(size=(30, 4)), rng.normal(size=(10, 30))
    found = solve_rows(design.T @ design, rows @ design, np.zeros((10, 4)), True)
    assert_allclose(found, [nnls(design, row)[0] for row in rows], atol=1e-10)


def test_reference_errors(data):
    assert dt.cp(datasets.amino(data), 3, nonnegative=True).error < 0.025141 * 1.0001
    pytest.importorskip("tensorly")
    assert dt.cp(datasets.indian_pines(), 10, nonnegative=True).error < 0.081977
