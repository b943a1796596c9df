import warnings

import dask.array as da
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from oracles import Counted, congruence, true_error

import dtensor as dt
from dtensor.solvers.cp.gappy_newton import Curvature, MapCurvature
from dtensor.solvers.cp.gauss_newton import damped_step


def planted(shape, rank, **options):
    x, truth = dt.synthetic.cp(shape, rank, **options)
    return x.compute(), truth


@pytest.mark.parametrize("shape", [(30, 20), (12, 10, 8), (7, 6, 5, 4), (6, 5, 4, 5, 4)])
def test_als_matches_its_definition_in_two_passes_a_sweep(shape):
    rng = np.random.default_rng(0)
    x, start = rng.normal(size=shape), [rng.normal(size=(n, 3)) for n in shape]
    source = Counted(x, 3)
    with pytest.warns(dt.ConvergenceWarning):
        model = dt.cp(source.dask, 3, method="als", init=start, tol=0, max_sweeps=4)
    assert_allclose(oracles.dense(model), oracles.dense(oracles.als(x, start, 4)), atol=1e-9)
    assert source.passes == model.report.passes == 8
    assert np.all(np.diff(model.report.history) <= 0)


def test_als_takes_more_passes_where_the_tree_does_not_fit():
    x, truth = planted((130, 120, 110), 3, noise=0.1)
    tight = dt.cp(x, 3, method="als", init=truth, memory="1MiB")
    assert tight.report.passes == 3 * tight.report.sweeps
    assert_allclose(tight.weights, dt.cp(x, 3, method="als", init=truth).weights)


def jacobian_of(factors):
    columns = []
    for mode, f in enumerate(factors):
        for unit in np.eye(f.size):
            moved = [unit.reshape(f.shape) if m == mode else g for m, g in enumerate(factors)]
            columns.append(oracles.dense((np.ones(f.shape[1]), moved)).ravel())
    return np.array(columns).T


@pytest.mark.parametrize(
    ("kind", "shape", "fixed"),
    [
        *((Curvature, shape, f) for shape in [(5, 7), (6, 9, 4), (4, 3, 5, 3)] for f in (0, None)),
        *((MapCurvature, (6, 9, 4), mode) for mode in range(3)),
    ],
)
def test_curvature_with_weights_matches_its_definition(kind, shape, fixed):
    rng = np.random.default_rng(0)
    factors, change = [rng.normal(size=(n, 2)) for n in shape], rng.normal(size=(sum(shape), 2))
    weights, jacobian = (
        rng.random([1 if m == fixed else n for m, n in enumerate(shape)]),
        jacobian_of(factors),
    )
    expected = jacobian.T @ (np.broadcast_to(weights, shape).ravel() * (jacobian @ change.ravel()))
    assert_allclose(kind(factors, weights)(change).ravel(), expected, atol=1e-10)


def test_gauss_newton_step_solves_the_damped_normal_equations():
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=(n, 2)) for n in (300, 3, 4)]
    residual = rng.normal(size=(300, 3, 4))
    jacobian = jacobian_of(factors)
    normal = jacobian.T @ jacobian
    exact = np.linalg.solve(
        normal + 0.1 * np.diag(normal.diagonal()), jacobian.T @ residual.ravel()
    )
    descent = [oracles.mttkrp(residual, factors, [mode]) for mode in range(3)]
    stacks = ([a[None] for a in arrays] for arrays in (factors, descent))
    steps, promise, _ = damped_step(*stacks, np.array([0.1]))
    step = np.concatenate([s.ravel() for s in steps])
    assert np.linalg.norm(step - exact) < 0.05 * np.linalg.norm(exact)
    assert_allclose(
        promise, np.sum(residual**2) - np.sum((residual.ravel() - jacobian @ step) ** 2)
    )


def test_collinear_factors_are_found():
    found = 0
    for seed in range(10):
        x, truth = planted((100, 90, 80), 8, noise=0.01, collinearity=0.9, seed=seed)
        found += congruence(dt.cp(x, 8, seed=seed).factors, truth.factors) >= 0.99
    assert found >= 9


@pytest.mark.parametrize(
    ("shape", "chunks", "memory"),
    [
        ((100, 90, 80), 25, None),
        ((100, 90, 80), (1, 90, 80), None),
        ((120, 110, 100), 30, "1MiB"),
        ((30, 28, 26, 24), 9, None),
        ((6000, 24, 20), (500, 24, 20), "4MiB"),
    ],
)
def test_default_takes_three_passes(shape, chunks, memory):
    x, truth = planted(shape, 4, noise=0.1)
    source = Counted(x, chunks)
    model = dt.cp(source.dask, 4, memory=memory)
    assert source.passes == pytest.approx(model.report.passes)
    assert source.passes <= 3.25
    assert model.error == pytest.approx(true_error(x, model))
    assert model.error < 1.003 * true_error(x, oracles.als(x, truth.factors, 3))
    assert congruence(model.factors, truth.factors) > 0.99


def test_polishing_reaches_a_stationary_point():
    rng = np.random.default_rng(0)
    x = oracles.dense((1 / np.arange(1, 61), [rng.normal(size=(n, 60)) for n in (90, 80, 70)]))
    model = dt.cp(x, 4, tol=1e-12)
    assert model.error == pytest.approx(true_error(x, oracles.als(x, model.factors, 20)), rel=1e-9)
    assert dt.cp(x, 4).error < 1.003 * model.error


def test_a_matrix_gets_its_best_approximation():
    x = np.random.default_rng(0).normal(size=(60, 50))
    values = np.linalg.svd(x, compute_uv=False)
    best = np.linalg.norm(values[4:]) / np.linalg.norm(values)
    assert dt.cp(x, 4, tol=1e-10).error == pytest.approx(best, rel=1e-7)


def test_compression_is_skipped_where_the_core_would_not_fit():
    x, truth = planted((10, 11, 12, 10, 9), 8, noise=0.01)
    model = dt.cp(x, 8, memory="1MiB", starts=3)
    assert congruence(model.factors, truth.factors) > 0.99


@pytest.mark.parametrize("method", ["auto", "als"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_more_starts_are_never_worse(method):
    x = np.random.default_rng(0).normal(size=(8, 7, 6))
    errors = [dt.cp(x, 4, method=method, starts=n, tol=1e-7, ridge=0).error for n in (1, 6)]
    assert errors[1] <= errors[0] * (1 + 1e-4)


def test_init_is_used():
    x, truth = planted((40, 30, 20), 3, noise=0.01, collinearity=0.9)
    model = dt.cp(da.from_array(x, 15), 3, init=truth)
    assert model.report.history[0] <= true_error(x, truth)


@pytest.mark.parametrize("method", ["auto", "als"])
def test_components_that_cancel_are_named(method):
    a, b = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 2)))[0].T
    x = sum(np.einsum("i,j,k", *abc) for abc in ((a, a, b), (a, b, a), (b, a, a)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = dt.cp(x, 2, method=method)
    assert any("Components [0, 1]" in str(w.message) for w in caught)
    assert model.error == pytest.approx(true_error(x, model), rel=0.01)
