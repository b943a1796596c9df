"""One long mode beside short ones, where a pass is a whole sweep."""

import dask.array as da
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from oracles import Counted, dense, low_rank, true_error

import dtensor as dt

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SHAPES = [(4000, 12, 10), (12, 4000, 10), (12, 10, 4000), (9000, 40), (5, 6, 3000, 7)]


def assert_valid(x, model):
    assert model.error == pytest.approx(true_error(x, model), rel=0.01, abs=2e-15)
    for f in model.factors:
        assert f is None or np.allclose(
            f.T @ f, np.eye(f.shape[1]), atol=500 * np.finfo(f.dtype).eps
        )


@pytest.mark.parametrize("shape", SHAPES)
def test_few_passes_reach_the_best_model(shape):
    ranks = (3,) * len(shape)
    x = low_rank(shape, ranks, noise=0.05)
    source = Counted(x, [700 if n > 99 else 7 for n in shape])
    best = true_error(x, oracles.hooi(x, ranks, 3))
    for model in dt.tucker(x, 3), dt.tucker(np.asfortranarray(x), 3), dt.tucker(source.dask, 3):
        assert_valid(x, model)
        assert model.error < 1.0001 * best
        assert model.report.passes <= (3 if x.ndim == 2 else 2)
    assert source.passes == model.report.passes


@pytest.mark.parametrize("shape", SHAPES)
def test_slow_decay_is_close_and_a_tight_tol_reaches_the_best(shape):
    rng = np.random.default_rng(0)
    x = dense((1 / np.arange(1, 31), [rng.normal(size=(n, 30)) for n in shape]))
    best = true_error(x, oracles.hooi(x, (4,) * x.ndim))
    assert dt.tucker(x, 4).error < 1.005 * best
    tight = dt.tucker(x, 4, tol=1e-11)
    assert tight.error < (1 + 1e-7) * best
    assert dt.tucker(x, 4, init=tight).report.history[0] <= tight.error * (1 + 1e-9)


@pytest.mark.parametrize("noise", [0.0, 0.01, 0.1])
@pytest.mark.parametrize("seed", range(4))
def test_an_event_in_two_slices(noise, seed):
    x = low_rank((4000, 14, 12), (3, 3, 3), noise)
    x[:, :3] = x[:, :, :3] = 0
    x[1234:1236, 1, 2] = 0.1 * np.linalg.norm(x)
    best = true_error(x, oracles.hooi(x, (4, 4, 4), 3))
    assert dt.tucker(x, 4, seed=seed).error < 1.003 * best + 1e-13


@pytest.mark.parametrize("rank", [(9, 2, 2), (2, 9, 9), (5, None, None), (5, None, 3), 6])
@pytest.mark.parametrize("kind", ["zeros", "ones", "rank two", "one entry"])
def test_ranks_beyond_the_data(kind, rank):
    x = np.full((4000, 12, 10), float(kind == "ones"))
    if kind == "rank two":
        x = low_rank(x.shape, (2, 2, 2))
    x[7, 5, 3] += kind == "one entry"
    model = dt.tucker(x, rank)
    assert_allclose(dense(model), x, atol=1e-11)
    assert_allclose(model.factors[0].T @ model.factors[0], np.eye(model.rank[0]), atol=1e-12)


@pytest.mark.parametrize("shape", [(4000, 14, 13), (9000, 40)])
def test_components_down_to_1e_11(shape):
    rng = np.random.default_rng(0)
    factors = [np.linalg.qr(rng.normal(size=(n, 12)))[0] for n in shape]
    x = dense((10.0 ** -np.arange(12), factors))
    for model in dt.tucker(x, max_error=1e-10), dt.tucker(da.from_array(x, 999), 11):
        assert_valid(x, model)
        assert model.error <= 1e-10
        assert max(model.rank) <= 11


@pytest.mark.parametrize(("mean", "unit"), [(0, 1), (30, 1), (1e4, 1), (0, 1e30), (0, 1e-30)])
def test_float32_products(mean, unit):
    x = (unit * (mean + low_rank((40_000, 12, 10), (3, 3, 3), 0.3))).astype(np.float32)
    model = dt.tucker(x, 4)
    assert_valid(x, model)
    assert model.error < 1.003 * dt.tucker(x.astype(float), 4, method="hosvd").error


def test_max_error_finds_the_planted_size():
    x = low_rank((6000, 30, 20), (25, 8, 6), noise=0.1)
    model = dt.tucker(x, max_error=0.1)
    assert_valid(x, model)
    assert model.error <= 0.1
    assert np.less_equal(model.rank, (25, 8, 6)).all()
    assert model.report.passes <= 5
