"""Shape constraints: their projections against brute force, and whole fits against peers."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import congruence, dense, true_error
from scipy.optimize import isotonic_regression, lsq_linear, minimize

import dtensor as dt
from benchmarks.quality import objectives, summary
from dtensor.objectives import CONSTRAINTS
from dtensor.objectives.penalties import Penalties
from dtensor.solvers.cp.als import normalized

SHAPE, RANK = (24, 14, 10), 3


def planted(kind, noise=0.2):
    """Non-negative factors, of which the first has the shape."""
    rng, size = np.random.default_rng(0), SHAPE[0]
    factors = [rng.gamma(1, 1, (n, RANK)) for n in SHAPE]
    if kind == "simplex":
        factors[0] = rng.dirichlet(np.full(RANK, 0.5), size)
    elif kind == "orthogonal":
        factors[0] = (factors[0] + 0.5) * (np.arange(size)[:, None] % RANK == np.arange(RANK))
    else:
        factors[0] = np.exp(-(((np.arange(size)[:, None] - [5, 12, 17]) / 4) ** 2))
    x = dense((np.full(RANK, 10.0), factors))
    return x + noise * x.std() * rng.normal(size=SHAPE), x, factors


def assert_holds(kind, factor):
    if kind == "simplex":
        assert factor.min() >= 0
        assert_allclose(factor.sum(axis=1), 1, atol=1e-14)
    elif kind == "orthogonal":
        assert_allclose(factor.T @ factor, np.eye(factor.shape[1]), atol=1e-13)
    for column in factor.T if kind == "unimodal" else ():
        steps, peak = np.diff(column), column.argmax()
        assert min(steps[:peak].min(initial=0), -steps[peak:].max(initial=0)) >= -1e-15


def roughness(model, order=2):
    return np.square(np.diff(model.factors[0] * model.weights, order, axis=0)).sum()


@pytest.mark.parametrize("nonnegative", [False, True])
def test_the_unimodal_projection_is_the_best_over_all_peaks(nonnegative):
    rng, constraint = np.random.default_rng(0), CONSTRAINTS["unimodal"]
    constraint = constraint.and_nonnegative() if nonnegative else constraint
    columns, weights = rng.normal(size=(30, 9)), rng.random((30, 9)) + 0.1
    for column, w, found in zip(columns, weights, constraint.nearest(columns, 0, weights)):
        fits = []
        for peak in range(1, 9):
            left = isotonic_regression(column[:peak], weights=w[:peak]).x
            right = isotonic_regression(column[peak:], weights=w[peak:], increasing=False).x
            fits.append(np.append(left, right).clip(0 if nonnegative else None))
        assert_allclose(found, min(fits, key=lambda fit: w @ (fit - column) ** 2), atol=1e-12)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("lowest", [-np.inf, 0])
def test_smoothing_solves_its_least_squares_problem(order, lowest):
    rng, constraint = np.random.default_rng(0), dt.Smooth(3.0, order)
    constraint = constraint if lowest else constraint.and_nonnegative()
    columns, weights = rng.normal(size=(10, 15)), rng.random((10, 15)) + 0.1
    differences = 3**0.5 * np.diff(np.eye(15), order, axis=0)
    assert_allclose(constraint.pull(columns.T), differences.T @ differences @ columns.T)
    for column, w, found in zip(columns, weights, constraint.nearest(columns, 0, weights)):
        matrix = np.vstack([np.diag(w**0.5), differences])
        target = np.append(w**0.5 * column, np.zeros(len(differences)))
        assert_allclose(found, lsq_linear(matrix, target, (lowest, np.inf), "bvls").x, atol=1e-9)


def test_the_gradient_of_the_penalties_matches_finite_differences():
    rng = np.random.default_rng(0)
    penalties = Penalties({1: dt.Smooth(0.7)}, ridge=0.3, l1=(0.2, 0.0, 0.5))
    factors, moves = ([rng.normal(size=(n, 2)) for n in SHAPE] for _ in range(2))
    ahead, behind = (
        penalties.cost(normalized([f + h * move for f, move in zip(factors, moves)]))
        for h in (1e-6, -1e-6)
    )
    slope = sum(map(np.vdot, penalties.gradient(factors), moves))
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("kind", ["unimodal", "simplex", "orthogonal"])
@pytest.mark.parametrize(
    "case", ["plain", "als", "nonnegative", "gaps", "weights", "huber", "poisson"]
)
def test_a_constraint_holds_in_a_fit_that_beats_the_planted_model(kind, case):
    x, truth, factors = planted(kind)
    rng, w = np.random.default_rng(1), np.ones((SHAPE[0], 1, 1))
    options = {
        "als": {"method": "als", "starts": 2, "tol": 1e-4},
        "nonnegative": {"nonnegative": True},
        "huber": {"loss": dt.Huber(x.std() / 5)},
        "poisson": {"loss": "poisson"},
    }.get(case, {})
    if case == "gaps":
        x[rng.random(SHAPE) < 0.3] = np.nan
    elif case == "weights":
        w = options["weight"] = w + 3 * rng.random(w.shape)
    elif case == "poisson":
        x = rng.poisson(truth)
    model = dt.cp(x, RANK, constraints={0: kind}, **options)
    assert_holds(kind, model.factors[0])
    assert model.report.converged
    assert congruence(model.factors, factors) > 0.97
    value = model.loss.value if model.loss else lambda x, m: (x - m) ** 2
    assert model.report.objective == pytest.approx(np.nansum(w * value(x, dense(model))))
    assert model.report.objective < np.nansum(w * value(x, truth))
    if case in ("nonnegative", "poisson"):
        assert min(f.min() for f in model.factors) >= 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["unimodal", "simplex", "orthogonal"])
@pytest.mark.parametrize("nonnegative", [False, True])
def test_a_constraint_holds_whatever_the_data(kind, nonnegative):
    noise, options = np.random.default_rng(0).normal(size=(7, 6, 5)), {"nonnegative": nonnegative}
    for x in noise, np.full_like(noise, -1 if nonnegative else 1), 0 * noise:
        model = dt.cp(x, 3, constraints={1: kind}, starts=1, max_sweeps=1, **options)
        assert_holds(kind, model.factors[1])
        if x.any():
            assert model.error == pytest.approx(true_error(x, model), abs=1e-6)


@pytest.mark.parametrize("kind", ["unimodal", "simplex", "orthogonal"])
def test_a_constraint_holds_out_of_core(kind):
    rng, first = np.random.default_rng(0), planted(kind)[2][0]
    factors = [first, rng.random((120, RANK)), rng.normal(size=(100, RANK))]
    truth = dense((np.ones(RANK), factors))
    x = truth + 0.1 * truth.std() * rng.normal(size=truth.shape)
    model = dt.cp(da.from_array(x, 60), RANK, constraints={0: kind})
    assert_holds(kind, model.factors[0])
    assert model.error < true_error(x, (truth, [None] * 3))
    assert model.report.passes < 10


@pytest.mark.parametrize("loss", ["squared", dt.Huber(1.0), "poisson"], ids=repr)
def test_smoothness_is_charged_as_documented_and_minimised(loss):
    x = np.random.default_rng(0).poisson(planted("smooth")[1][:, :5, :4]).astype(float)
    weight = np.linspace(1, 3, 5)[:, None]
    options = {"constraints": {0: dt.Smooth(0.5)}, "ridge": 0, "starts": 1, "tol": 1e-7}
    model = dt.cp(x, 2, loss=loss, weight=weight, **options)
    value = model.loss.value if model.loss else lambda x, m: (x - m) ** 2

    def objective(vector):
        form = normalized(np.split(vector.reshape(-1, 2), [24, 29]))
        fitted = np.einsum("r,ir,jr,kr", form.weights, *form.factors)
        return np.sum(weight * value(x, fitted)) + roughness(form) / 2

    found = np.concatenate([f * model.weights ** (1 / 3) for f in model.factors], axis=None)
    assert model.report.objective == pytest.approx(objective(found))
    bounds = [(0 if loss == "poisson" else None, None)] * len(found)
    polished = minimize(objective, found, method="L-BFGS-B", bounds=bounds, options={"maxiter": 10})
    assert objective(found) <= polished.fun * (1 + 1e-5)


@pytest.mark.parametrize("loss", ["squared", "huber", "poisson"])
@pytest.mark.parametrize("nonnegative", [False, True])
def test_known_columns_stay_in_their_places(loss, nonnegative):
    _, truth, factors = planted("smooth")
    x, options = np.random.default_rng(0).poisson(truth), {"loss": loss, "nonnegative": nonnegative}
    known = normalized([factors[1]]).factors[0]
    model = dt.cp(x, RANK, fixed={1: np.where([False, True, False], known, np.nan)}, **options)
    assert_allclose(model.factors[1][:, 1], known[:, 1], atol=1e-14)
    assert congruence(model.factors, factors) > 0.99
    first = dt.cp(x, RANK, fixed={1: 5 * known[:, 2]}, **options)
    assert_allclose(first.factors[1][:, 0], known[:, 2], atol=1e-14)
    assert congruence(first.factors, factors) > 0.99


def test_one_known_column_is_matched_by_label():
    xarray = pytest.importorskip("xarray")
    x, _, factors = planted("smooth")
    coords = {"b": np.arange(SHAPE[1])}
    x = xarray.DataArray(x, dims=("a", "b", "c"), coords=coords)
    backwards = xarray.DataArray(factors[1][:, 0], coords)[::-1]
    for known in backwards, backwards.to_series():
        column = dt.cp(x, 1, fixed={"b": known}, starts=1).factors[1][:, 0]
        assert_allclose(column, factors[1][:, 0] / np.linalg.norm(factors[1][:, 0]))


def test_the_benchmark_has_a_row_that_meets_its_bars(tmp_path):
    (row,) = objectives.main(["--only", "planted orthogonal 5 numpy", "--cache", str(tmp_path)])
    assert row["match"] > 0.99
    assert summary.missed(row) == []


def test_a_unimodal_fit_is_no_worse_than_tensorlys():
    decomposition = pytest.importorskip("tensorly.decomposition")
    x = planted("unimodal")[0]
    theirs = decomposition.constrained_parafac(x, RANK, 10, unimodality={0: True})
    assert dt.cp(x, RANK, constraints={0: "unimodal"}).error <= true_error(x, theirs)


class Symmetric(dt.Constraint):
    def project(self, columns):
        return (columns + columns[..., ::-1]) / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constraints": {0: "monotone"}}, "'unimodal'"),
        ({"constraints": {2: "orthogonal"}}, "3 orthogonal columns in mode 2"),
        ({"constraints": {2: dt.Smooth(1)}}, "more than 2 indices"),
        ({"constraints": {0: "simplex"}, "l1": {1: 1}}, "l1 cannot"),
        ({"constraints": {0: Symmetric()}, "loss": "poisson"}, "nonnegative = True"),
        ({"constraints": {0: "simplex"}, "fixed": {0: np.ones(6)}}, "binds all columns"),
        ({"fixed": {0: np.where(np.eye(6, 3), np.nan, 1)}}, "finite or all NaN"),
    ],
)
def test_bad_constraints(options, message):
    with pytest.raises(ValueError, match=message):
        dt.cp(np.ones((6, 5, 2)), 3, **options)
