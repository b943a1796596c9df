"""Singleshot, exact and inexact, against dense formulas."""

import warnings

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import (
    Counted,
    dense,
    hooi,
    low_rank,
    random_chunks,
    true_error,
    unfolding,
)

import dtensor as dt
from dtensor.blocked import as_blocked
from dtensor.blocked.slices import Slices, slabs
from dtensor.kernels.forms import Tucker
from dtensor.solvers.tucker.blocks import sweep_blocks
from dtensor.solvers.tucker.steps import cubic_step

SHAPES = [(9, 7), (8, 6, 5), (6, 5, 4, 4), (5, 4, 3, 4, 3)]
METHODS = ["singleshot", "singleshot-inexact"]


def sweeps(x, rank, count, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dt.ConvergenceWarning)
        return dt.tucker(x, rank, tol=0, max_sweeps=count, **options)


def random_blocks(shape, rng):
    """A core, then the factors."""
    return [rng.normal(size=(2,) * len(shape)), *(rng.normal(size=(n, 2)) for n in shape)]


def objective(x, blocks):
    return 0.5 * np.sum((x - dense((blocks[0], blocks[1:]))) ** 2)


def gradient(x, blocks, number):
    """Properties 6 and 8, from the residual."""
    core, *factors = blocks
    residual = dense((core, factors)) - x
    if number == 0:
        return dense((residual, [f.T for f in factors]))
    rest = dense((core, [None if m == number - 1 else f for m, f in enumerate(factors)]))
    return unfolding(residual, number - 1) @ unfolding(rest, number - 1).T


def moved(blocks, number, change):
    return [b + change if i == number else b for i, b in enumerate(blocks)]


def library_gradients(data, blocks):
    found = []

    def stay(block, _):
        found.append(block.gradient)
        return block.value

    sweep_blocks(data, Tucker(blocks[0], blocks[1:]), stay)
    return found


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(3))
def test_gradients_match_the_dense_formula_and_finite_differences(shape, seed):
    rng = np.random.default_rng(seed)
    x, blocks = rng.normal(size=shape), random_blocks(shape, rng)
    found = library_gradients(as_blocked(da.from_array(x, random_chunks(shape, rng))), blocks)
    assert len(found) == len(blocks)
    for number, actual in enumerate(found):
        assert_allclose(actual, gradient(x, blocks, number), rtol=1e-9, atol=1e-9)
        h = 1e-4 * rng.normal(size=actual.shape)
        ahead, behind = (objective(x, moved(blocks, number, s * h)) for s in (1, -1))
        assert np.vdot(actual, h) == pytest.approx((ahead - behind) / 2, rel=1e-6)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("lazy", [False, True])
def test_sampled_gradients_are_those_of_the_slices(shape, lazy):
    rng = np.random.default_rng(1)
    x, blocks = rng.normal(size=shape), random_blocks(shape, rng)
    for mode in range(x.ndim):
        tensor = as_blocked(da.from_array(x, random_chunks(shape, rng)) if lazy else x)
        data = Slices(tensor, mode, slabs(tensor, mode, 4)[::2])
        part = [b[data.rows] if i == mode + 1 else b for i, b in enumerate(blocks)]
        sample = x.take(data.rows, mode)
        for number, actual in enumerate(library_gradients(data, part)):
            assert_allclose(actual, gradient(sample, part, number), rtol=1e-9, atol=1e-9)
        assert data.energy == pytest.approx(np.sum(sample**2))
        assert tensor.meter.passes == pytest.approx(2 * sample.size / x.size)


@pytest.mark.parametrize("step", ["line-search", "paper", 1e-3])
def test_one_step_per_block_is_the_papers_algorithm(step):
    rng = np.random.default_rng(0)
    x = low_rank((8, 6, 5), (2, 2, 2), 0.1)
    blocks = random_blocks(x.shape, rng)
    method = dt.Singleshot(step=step, inner_steps=1)
    model = sweeps(da.from_array(x, 3), 2, 3, method=method, init=(blocks[0], blocks[1:]))
    for number in [*range(4)] * 3:
        d = gradient(x, blocks, number)
        back, here, ahead = (objective(x, moved(blocks, number, s * d)) for s in (-1, 0, 1))
        best = np.sum(d**2) / (back - 2 * here + ahead)
        eta = {"line-search": best, "paper": 4 * best / 3}.get(step, step)
        blocks = moved(blocks, number, -eta * d)
    assert_allclose(dense(model), dense((blocks[0], blocks[1:])), atol=1e-7)


def test_cubic_step_is_the_least_on_its_interval():
    rng = np.random.default_rng(0)
    for _ in range(200):
        slope, offset, curvature = rng.normal(), rng.normal() / 4, rng.random()
        low, high = np.sort(4 * rng.random(2))
        grid = np.append(
            np.linspace(low, high, 999), cubic_step(slope, curvature, low, high, offset)
        )
        cubic = (grid - low) * (offset - grid * slope + grid**2 * curvature / 2)
        assert low <= grid[-1] <= high
        assert cubic[-1] <= cubic.min() + 1e-12


def test_equation_3_sets_the_last_inexact_step():
    x = low_rank((8, 6, 5), (2, 2, 2), 0.1)
    blocks = random_blocks(x.shape, np.random.default_rng(0))
    blocks[1:] = [b / 3 for b in blocks[1:]]
    method = dt.Singleshot(0.5, mode=0, step="paper", closing_sweeps=0, lam=50.0)
    model = sweeps(da.from_array(x, (4, 6, 5)), 2, 1, method=method, init=(blocks[0], blocks[1:]))

    def after_a_sweep_on(rows, now):
        for number in range(4):
            part = [b[rows] if i == 1 else b for i, b in enumerate(now)]
            d = gradient(x[rows], part, number)
            if number == 3:
                etas = np.linspace(0.25, 1, 751)
                f = np.array([objective(x, moved(now, 3, -eta * d / 4)) for eta in etas])
                cost = (etas - 0.25) * (50 * f - objective(x, blocks) + objective(x, now))
                return moved(now, 3, -etas[cost.argmin()] * d / 4)
            f = [objective(x[rows], moved(part, number, s * d)) for s in (-1, 0, 1)]
            change = np.zeros_like(now[number])
            change[rows if number == 1 else ...] = -4 / 3 * np.sum(d**2) / np.diff(f, 2) * d
            now = moved(now, number, change)

    outcomes = [after_a_sweep_on(rows, blocks) for rows in (slice(4), slice(4, 8))]
    assert min(np.abs(dense((b[0], b[1:])) - dense(model)).max() for b in outcomes) < 1e-3


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("nonnegative", [False, True, [0]])
@pytest.mark.parametrize("inner_steps", [1, None])
def test_line_search_never_raises_the_objective(shape, nonnegative, inner_steps):
    x, errors = low_rank(shape, [2] * len(shape), 0.3) + 0.5, []
    method = dt.Singleshot(start="random", inner_steps=inner_steps)

    def watch(model):
        errors.append(true_error(x, model))

    model = sweeps(x, 2, 15, method=method, nonnegative=nonnegative, callback=watch)
    assert_allclose(model.report.history, errors, rtol=1e-8)
    assert np.diff(errors).max() <= 1e-12
    assert errors[-1] < errors[0]
    if nonnegative:
        positive = [model.core, *model.factors] if nonnegative is True else model.factors[:1]
        assert min(a.min() for a in positive) >= 0


def reads_per_sweep(x, chunks, method):
    counts = []
    for count in (5, 15):
        store = Counted(x, chunks)
        model = sweeps(store.dask, 2, count, method=method)
        assert model.report.passes == pytest.approx(store.passes)
        counts.append(store.passes)
    return (counts[1] - counts[0]) / 10


@pytest.mark.parametrize("shape", SHAPES)
def test_a_sweep_reads_twice_and_a_sampled_one_its_share(shape):
    x = low_rank((20, *shape[1:]), [2] * len(shape), 0.3)
    assert reads_per_sweep(x, (2, *shape[1:]), "singleshot") == pytest.approx(2)
    assert reads_per_sweep(x, (2, *shape[1:]), "singleshot-inexact") == pytest.approx(0.4)


@pytest.mark.parametrize("fraction", [0.1, 0.3, 0.8])
def test_every_sweep_takes_the_fraction(fraction):
    x = da.from_array(low_rank((20, 12, 10), (3, 3, 3), 0.2), (2, 12, 10))
    assert (
        sweeps(x, 3, 5, method=dt.Singleshot(fraction)).report.details["share"] == (fraction,) * 5
    )


def test_the_plateau_of_a_random_start_is_not_convergence():
    x = low_rank((80, 80, 80), (2, 2, 2), 0.1)
    method = dt.Singleshot(start="random", inner_steps=1)
    assert dt.tucker(x, 2, method=method, tol=0.02).error < 0.8


@pytest.mark.parametrize("closing", [0, 1, 2])
def test_the_inexact_variant_closes_with_a_true_error(closing):
    x = low_rank((20, 12, 10), (3, 3, 3), 0.2)
    store, seen = Counted(x, (20, 2, 10)), []
    method = dt.Singleshot(0.5, mode=1, start="random", closing_sweeps=closing)
    model = sweeps(store.dask, 3, 2, method=method, callback=lambda _: seen.append(store.passes))
    assert store.passes - seen[-1] == pytest.approx(2 * closing or 1)
    assert model.error == pytest.approx(true_error(x, model))
    assert model.report.details["share"] == (0.5, 0.5)


@pytest.mark.parametrize("method", [*METHODS, dt.Singleshot(start="random")])
@pytest.mark.parametrize("shape", SHAPES)
def test_reaches_the_optimum_with_orthonormal_factors(method, shape):
    x = low_rank([3 * n for n in shape[:3]] + list(shape[3:]), [2] * len(shape), 0.2)
    model = dt.tucker(da.from_array(x, (3, *x.shape[1:])), 2, method=method)
    assert model.error == pytest.approx(true_error(x, model))
    assert model.error <= 1.002 * true_error(x, hooi(x, model.rank, 5))
    for f in model.factors:
        assert_allclose(f.T @ f, np.eye(2), atol=1e-12)


def hard_inputs():
    x = np.abs(low_rank((20, 12, 10), (2, 2, 2), 0.1))
    one_slice = np.zeros_like(x)
    one_slice[7] = x[7]
    return {
        "zeros": (np.zeros_like(x), 2),
        "ones": (np.ones_like(x), 2),
        "one slice": (one_slice, 3),
        "rank too high": (dense((x[:2, :2, :2], [x[:, :2, 0], x[0, :, :2], x[0, :2].T])), 5),
        "size 1": (x[:, :1], 2),
        "huge": (x * 1e200, 3),
        "tiny": (x * 1e-200, 3),
        "uint8": ((x * 40).astype(np.uint8), 3),
        "float32": ((x + 1000).astype(np.float32), 3),
        "uncompressed": (x, (None, 3, 3)),
    }


@pytest.mark.filterwarnings("ignore::dtensor.ConvergenceWarning")
@pytest.mark.parametrize("name", hard_inputs())
@pytest.mark.parametrize("method", [*METHODS, "auto"])
@pytest.mark.parametrize("nonnegative", [False, True])
def test_hard_inputs(name, method, nonnegative):
    x, rank = hard_inputs()[name]
    model = dt.tucker(da.from_array(x, (2, -1, -1)), rank, method=method, nonnegative=nonnegative)
    if not x.any():
        assert model.error == 0
        assert not dense(model).any()
        return
    assert model.error == pytest.approx(true_error(x, model), rel=0.01, abs=1e-6)
    assert model.error <= (1.1 if nonnegative else 1.01) * dt.tucker(x, rank).error + 1e-4


@pytest.mark.parametrize("method", METHODS)
def test_finds_an_event_that_a_sample_misses(method):
    x = np.zeros((200, 40, 40))
    x[:, :20, :20] = low_rank((200, 20, 20), (2, 2, 2), 0.01)
    x[101:103, 30:, 30:] = 10
    assert dt.tucker(da.from_array(x, (5, 40, 40)), 3, method=method).error < 0.0101


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("limit", [1, 2, 3, 4.5, 7])
@pytest.mark.parametrize("nonnegative", [False, True])
def test_keeps_to_max_passes(method, limit, nonnegative):
    x = np.abs(low_rank((20, 12, 10), (3, 3, 3), 0.2))
    store = Counted(x, (2, 12, 10))
    model = sweeps(store.dask, 3, 50, method=method, max_passes=limit, nonnegative=nonnegative)
    assert store.passes <= limit
    assert model.report.stop_reason == "max_passes"
    assert (model.error or model.report.error_estimate) == pytest.approx(true_error(x, model), 0.2)


def test_a_cluster_gives_the_same_model(on_cluster):
    x = da.from_array(low_rank((20, 12, 10), (3, 3, 3), 0.2), (2, 6, 10))
    method = dt.Singleshot(0.2, start="random")
    here, other = (sweeps(x, 3, 3, method=method, seed=seed) for seed in (0, 1))
    with on_cluster():
        assert_allclose(dense(sweeps(x, 3, 3, method=method)), dense(here), atol=1e-9)
    assert not np.allclose(dense(other), dense(here))


@pytest.mark.parametrize("fraction", [1, 0.2])
def test_a_step_that_is_too_long_is_named(fraction):
    x = low_rank((20, 12, 10), (3, 3, 3), 0.2)
    with pytest.raises(ValueError, match="diverged with step=5"):
        dt.tucker(x, 3, method=dt.Singleshot(fraction, step=5.0, start="random"))


@pytest.mark.parametrize(
    "setting",
    [
        {"fraction": 0},
        {"fraction": 20},
        {"step": "newton"},
        {"step": -1.0},
        {"inner_steps": 0},
        {"start": "svd"},
        {"closing_sweeps": -1},
        {"delta": (2, 1)},
        {"gamma": 1},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        dt.Singleshot(**setting)


def test_refusals_come_before_any_read():
    store = Counted(np.ones((4, 4, 4)), 2)
    with pytest.raises(ValueError, match="max_error"):
        dt.tucker(store.dask, max_error=0.1, method="singleshot")
    with pytest.raises(ValueError, match="mode names 3"):
        dt.tucker(store.dask, 2, method=dt.Singleshot(0.5, mode=3))
    assert store.passes == 0


def test_sparse_input_gives_the_dense_fit():
    sparse = pytest.importorskip("sparse")
    x = np.maximum(low_rank((20, 12, 10), (3, 3, 3), 0.2) - 1, 0)
    method = dt.Singleshot(0.2, mode=0, start="random")
    chunked = da.from_array(x, (2, -1, -1))
    expected = dense(sweeps(chunked, 3, 5, method=method))
    actual = dense(sweeps(chunked.map_blocks(sparse.COO), 3, 5, method=method))
    assert_allclose(actual, expected, atol=1e-8)


def test_indian_pines():
    x = pytest.importorskip("tensorly.datasets").load_indian_pines().tensor
    chunked = da.from_array(x, (15, -1, -1))
    assert dt.tucker(x, 10, method="singleshot").error <= 1.01 * 0.074711
    assert dt.tucker(chunked, 10, method="singleshot-inexact").error <= 1.03 * 0.074711
    for method in (*METHODS, "auto"):
        model = dt.tucker(chunked, 10, method=method, nonnegative=True)
        assert true_error(x, model) <= 0.0779
        assert min(a.min() for a in (model.core, *model.factors)) >= 0
