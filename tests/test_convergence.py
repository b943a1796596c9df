"""What "converged" promises: components, fills, starts, and the penalties that a fit chooses."""

import warnings

import dask.array as da
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from oracles import Counted, congruence, dense, true_error

import dtensor as dt
from dtensor.blocked import as_blocked
from dtensor.kernels.forms import Kruskal
from dtensor.solvers import copies
from dtensor.solvers.cp.degeneracy import cancelling

CALLS = pytest.mark.parametrize("call", [dt.cp, dt.tucker])
pytestmark = pytest.mark.filterwarnings("ignore::dtensor.UnobservedWarning")


def outer(shape, weights, seed=0):
    rng = np.random.default_rng(seed)
    factors = [rng.normal(size=(n, len(weights))) for n in shape]
    return dense((np.asarray(weights, float), factors)), factors


def noisy(x, level, seed=1):
    return x + level * np.random.default_rng(seed).normal(size=x.shape)


def field(shape):
    """Rank 4: a mean of 280, and three patterns."""
    patterns = outer(shape, [1, 1, 1])[0]
    return 280 + 5 * patterns / patterns.std()


def blocks(shape, rank):
    rng = np.random.default_rng(0)
    own = [(np.arange(n) * rank // n)[:, None] == np.arange(rank) for n in shape]
    return dense((np.ones(rank), [rng.normal(size=o.shape) * o for o in own]))


def test_a_corrected_copy_has_the_error_and_gradient_of_the_data():
    x = noisy(outer((20, 18, 16), [3, 2, 1])[0], 1)
    model = Kruskal(np.ones(2), outer(x.shape, [1, 1], seed=5)[1])
    source = Counted(x, 7)
    bases = copies.around(model, None, [4, 4, 4])
    copy, state = copies.corrected(as_blocked(source.dask), model, bases)
    assert source.passes == 1
    assert state.error == pytest.approx(true_error(x, model))
    assert copy.distance(model, 0.0, exactly=True) == pytest.approx(np.sum((x - dense(model)) ** 2))
    stand_in = dense((copy.tensor.source.array, copy.bases))
    for mode in range(3):
        assert_allclose(*(oracles.mttkrp(t, model.factors, [mode]) for t in (stand_in, x)))


@pytest.mark.parametrize("nonnegative", [False, True])
def test_out_of_core_components_are_those_that_sweeps_converge_to(nonnegative):
    rng = np.random.default_rng(0)
    factors = [rng.random((n, 40)) ** 4 for n in (90, 80, 70)]
    x = dense((np.arange(1, 41) ** -0.7, factors))
    source = Counted(x, 30)
    model = dt.cp(source.dask, 4, nonnegative=nonnegative)
    limit = dt.cp(x, 4, method="als", nonnegative=nonnegative, init=model, tol=1e-10, ridge=0)
    assert model.report.converged
    assert source.passes < 10
    assert congruence(model.factors, limit.factors) > 0.99
    assert model.error < 1.001 * limit.error


@pytest.mark.parametrize("seed", range(4))
def test_a_rank_below_the_true_one_leaves_out_the_weakest(seed):
    x, factors = outer((70, 66, 60), np.ones(7), seed)
    sizes = np.prod([np.linalg.norm(f, axis=0) for f in factors], axis=0)
    assert dt.cp(x, 6, seed=seed).error < 1.001 * sizes.min() / np.linalg.norm(x)


def test_a_limit_that_is_not_reached_changes_nothing():
    x = noisy(outer((12, 11, 10, 12, 11), np.ones(12))[0], 0.5)
    free, limited = (dt.cp(x, 12, **o) for o in ({}, {"max_passes": 1e6, "max_sweeps": 10**6}))
    assert_allclose(limited.weights, free.weights, rtol=1e-12)


@pytest.mark.parametrize("method", ["auto", "als"])
def test_every_start_is_run_and_listed(method):
    x = np.abs(np.random.default_rng(0).normal(size=(9, 8, 7))) ** 3
    one, many = (dt.cp(x, 5, method=method, nonnegative=True, starts=n, seed=2) for n in (1, 12))
    objectives, matches = np.transpose(many.report.starts)
    assert len(objectives) == 12
    assert objectives.min() == pytest.approx(np.sum((x - dense(many)) ** 2))
    assert matches[objectives.argmin()] == pytest.approx(1, abs=1e-3)
    assert matches.min() < 0.9
    assert many.error < 0.999 * one.error


def test_the_objective_has_the_penalties_that_were_asked_for():
    x = noisy(outer((12, 10, 8), [2, 1])[0], 0.1)
    model = dt.cp(x, 2, ridge=3.0, l1={1: 0.5})
    weights, factors = model
    penalty = 3 * 3 * np.sum(weights ** (2 / 3)) + 0.5 * weights @ np.abs(factors[1]).sum(axis=0)
    assert model.report.objective == pytest.approx(np.sum((x - dense(model)) ** 2) + penalty)


def test_fixed_factors_keep_their_order_and_signs():
    x, factors = outer((20, 18, 16), [1, 5, 3])
    model = dt.cp(noisy(x, 0.01), 3, fixed={1: factors[1]})
    assert_allclose(model.factors[1], factors[1] / np.linalg.norm(factors[1], axis=0))
    assert true_error(x, model) < 0.001


def test_one_component_that_cancels_two_is_found():
    rng = np.random.default_rng(0)
    shared = [np.linalg.qr(rng.normal(size=(8, 3)))[0] for _ in range(3)]
    first = shared[0] @ [[1, 0, -(0.5**0.5), 0], [0, 1, -(0.5**0.5), 0], [0, 0, 0, 1]]
    others = [f[:, [0, 0, 0, 1]] for f in shared[1:]]
    assert cancelling(Kruskal(np.array([10, 10, 14, 500.0]), [first, *others])) == [0, 1, 2]
    assert cancelling(Kruskal(np.array([10, 10, 1, 500.0]), [first, *others])) == []


def test_a_light_penalty_keeps_components_from_cancelling():
    a, b = np.linalg.qr(np.random.default_rng(0).normal(size=(15, 2)))[0].T
    x = noisy(sum(np.einsum("i,j,k", *abc) for abc in ((a, a, b), (a, b, a), (b, a, a))), 0.002)
    with warnings.catch_warnings(action="ignore"):
        free, held = dt.cp(x, 2, ridge=0), dt.cp(x, 2)
        again = dt.cp(x, 2, init=held, tol=1e-9)
    assert held.error < 1.01 * free.error
    assert held.weights.max() < 0.7 * free.weights.max()
    assert dt.factor_match_score(held, again) > 0.99
    assert any("cancelled" in text for text in held.report.decisions)


@CALLS
@pytest.mark.parametrize("shape", [(40, 30, 20), (90, 70, 60)])
@pytest.mark.parametrize("hole", [np.s_[20, 15, 10], np.s_[3, 5:15, 2:12], np.s_[5:9, :6, :6]])
@pytest.mark.parametrize("rank", [4, 5])
def test_a_hole_in_a_field_with_a_mean_is_filled_near_the_truth(call, shape, hole, rank):
    truth = field(shape)
    x = noisy(truth, 0.1)
    x[hole] = np.nan
    assert np.abs(call(x, rank)[hole] - truth[hole]).max() < 0.5


@pytest.mark.parametrize("seed", range(3))
def test_a_large_mean_traps_neither_kind_of_start(seed):
    truth = field((68, 64, 84))
    x = noisy(truth, 0.05)
    best = true_error(x, (truth, [None] * 3))
    found = [start.objective for start in dt.cp(x, 4, starts=8, seed=seed).report.starts]
    assert np.median(found) < 1.01 * min(found)
    x[:22, :21, :28] = np.nan
    assert dt.cp(x, 4, starts=1, seed=seed).error < 1.01 * best


@CALLS
def test_land_stays_in_the_copy_and_costs_few_passes(call):
    truth = field((200, 50, 40))
    x = noisy(truth, 0.25)
    x[:, :20, :22] = np.nan
    source = Counted(x, (20, 50, 40))
    model = call(source.dask, 4, memory="3MB")
    assert model.error < true_error(x, (truth, [None] * 3))
    assert source.passes < 8


@CALLS
@pytest.mark.parametrize("shape", [(13, 14, 12, 19), (26, 24, 22, 20)])
def test_gaps_in_a_signal_that_few_entries_hold(call, shape):
    truth = blocks(shape, 5)
    x = noisy(truth, 0.003 * truth.std())
    x[np.random.default_rng(2).random(shape) < 0.3] = np.nan
    assert call(x, 5).error < true_error(x, (truth, [None] * 4))


def test_two_percent_of_the_entries_predict_the_rest():
    truth = outer((60, 50, 40), [1, 1, 1])[0]
    seen = np.random.default_rng(3).random(truth.shape) < 0.02
    model = dt.cp(np.where(seen, noisy(truth, 0.17), np.nan), 3)
    assert true_error(truth, model) < 0.1
    assert any("held out" in text for text in model.report.decisions)


@CALLS
def test_a_model_that_predicts_no_better_than_the_mean_says_so(call):
    rng = np.random.default_rng(0)
    x = np.where(rng.random((30, 30, 30)) < 0.05, rng.normal(size=(30, 30, 30)), np.nan)
    with pytest.warns(dt.OverfitWarning, match="no better than their mean"):
        call(x, 3)


def test_a_start_that_saw_the_held_out_entries_does_not_choose_the_prior():
    rng = np.random.default_rng(0)
    x = np.where(rng.random((30, 30, 30)) < 0.05, rng.normal(size=(30, 30, 30)), np.nan)
    overfitted = dt.cp(x, 3, ridge=1e-3, starts=1, max_sweeps=1)
    with pytest.warns(dt.OverfitWarning, match="no better than their mean"):
        dt.cp(x, 3, init=overfitted)


def test_nonnegative_tucker_is_as_good_as_nonnegative_cp():
    rng = np.random.default_rng(4)
    x = dense((0.3 ** np.arange(4), [rng.random((n, 4)) ** 3 for n in (40, 30, 20)]))
    x = noisy(x / x.std() + 50, 0.003)
    assert dt.tucker(x, 5, nonnegative=True).error < 1.01 * dt.cp(x, 5, nonnegative=True).error


class Robust(dt.Loss):
    def __init__(self, size):
        self.size = size

    def value(self, data, model):
        return self.size * (np.hypot(1, model - data) - 1)

    def gradient(self, data, model):
        return self.size * (model - data) / np.hypot(1, model - data)


@CALLS
@pytest.mark.parametrize("size", [1e-3, 10])
def test_a_loss_of_any_size_reaches_a_stationary_point_past_the_spikes(call, size):
    truth, rng = outer((30, 25, 20), [1, 1, 1])[0], np.random.default_rng(0)
    x = noisy(truth, 0.05) + 80 * (rng.random(truth.shape) < 0.01)
    x[rng.random(x.shape) < 0.1] = np.nan
    model = call(da.from_array(x, 15), 3, loss=(loss := Robust(size)), tol=1e-8)
    assert true_error(truth, model) < 0.02
    assert model.report.objective == pytest.approx(np.nansum(loss.value(x, dense(model))))
    gradient = np.nan_to_num(loss.gradient(x, dense(model))) / size
    assert np.abs(np.einsum("ijk,ir,jr,kr->r", gradient, *model.factors)).max() < 0.02


class Falling(dt.Constraint):
    def project(self, columns):
        from scipy.optimize import isotonic_regression

        return np.apply_along_axis(
            lambda c: isotonic_regression(c, increasing=False).x, -1, columns
        )


@pytest.mark.parametrize("gaps", [0, 0.3])
@pytest.mark.parametrize("method", ["auto", "als"])
def test_a_constraint_of_the_users_own_holds_in_the_model_as_returned(gaps, method):
    factors = outer((15, 12, 10), [1, 1])[1]
    factors[0] = -np.sort(np.abs(factors[0]) ** [1, 3], axis=0)
    truth = dense((np.ones(2), factors))
    x = np.where(np.random.default_rng(0).random(truth.shape) < gaps, np.nan, noisy(truth, 0.3))
    model = dt.cp(x, 2, method=method, constraints={0: Falling()}, starts=4)
    assert np.diff(model.factors[0], axis=0).max() <= 1e-12
    assert model.error < true_error(x, (truth, [None] * 3))


@pytest.mark.parametrize(("gaps", "seed"), [("scattered", 0), ("scattered", 1), ("land", 1)])
def test_components_beside_a_large_mean_have_stopped_turning(gaps, seed):
    rng, shape = np.random.default_rng(seed), (130, 44, 48)
    walks = [np.cumsum(rng.standard_normal((n, 3)), axis=0) / n**0.5 for n in shape]
    x = 280 + dense((np.full(3, 4.0), [1 + 0.05 * walks[0], 1 + walks[1], 1 + walks[2]]))
    x += 0.5 * rng.standard_normal(shape)
    x[np.s_[:, :14, :24] if gaps == "land" else rng.random(shape) < 0.4] = np.nan
    model = dt.cp(x, 3)
    assert dt.factor_match_score(model, dt.cp(x, 3, init=model, tol=1e-7)) > 0.99
