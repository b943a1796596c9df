import re

import dask.array as da
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from oracles import Counted, low_rank, true_error

import dtensor as dt
from dtensor.kernels.forms import Kruskal

METHODS = ["auto", "hosvd", "hooi", "one-pass"]


@pytest.fixture(scope="module")
def noisy():
    x = low_rank((90, 80, 70), (6, 5, 4), noise=0.1)
    return x, true_error(x, oracles.hooi(x, (6, 5, 4), 3))


@pytest.fixture(scope="module")
def decaying():
    """No gap in any spectrum, as in real data."""
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=(n, 60)) for n in (90, 80, 70)]
    return oracles.dense((1 / np.arange(1, 61), factors))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("chunks", [None, (30, 20, 24), (1, 80, 70), (90, 80, 70)])
def test_finds_the_best_model_and_counts_its_reads(noisy, method, chunks):
    x, best = noisy
    source = chunks and Counted(x, chunks)
    model = dt.tucker(source.dask if source else x, (6, 5, 4), method=method)
    error = true_error(x, model)
    assert error < best * (1.05 if method == "one-pass" else 1.001)
    for f in model.factors:
        assert_allclose(f.T @ f, np.eye(f.shape[1]), atol=1e-12)
    assert not source or source.passes == pytest.approx(model.report.passes)
    if method == "one-pass":
        assert (model.report.passes, model.error) == (1, None)
        assert model.report.error_estimate == pytest.approx(error, rel=0.2)
    else:
        assert model.error == pytest.approx(error)
    assert method != "auto" or model.report.passes <= 3.25


def test_hosvd_and_hooi_match_their_definitions(decaying):
    lazy = da.from_array(decaying, 33)
    start = oracles.st_hosvd(decaying, (7, 6, 5))
    assert_allclose(
        oracles.dense(dt.tucker(lazy, (7, 6, 5), method="hosvd")), oracles.dense(start), atol=1e-9
    )
    with pytest.warns(dt.ConvergenceWarning):
        model = dt.tucker(lazy, (7, 6, 5), method="hooi", init=start, tol=0, max_sweeps=3)
    assert_allclose(
        oracles.dense(model), oracles.dense(oracles.hooi(decaying, (7, 6, 5), 3)), atol=1e-9
    )
    assert model.report.passes == 6


@pytest.mark.parametrize("memory", [None, "1MiB"])
def test_slow_decay_is_close_by_default_and_reached_with_a_tight_tol(decaying, memory):
    best = true_error(decaying, oracles.hooi(decaying, (8, 8, 8)))
    assert dt.tucker(decaying, 8, memory=memory).error < 1.005 * best
    assert dt.tucker(decaying, 8, memory=memory, tol=1e-10).error < (1 + 1e-7) * best


@pytest.mark.parametrize(
    ("shape", "ranks", "memory"),
    [
        ((120, 110, 100), (4, 5, 3), "1MiB"),
        ((6000, 24, 20), (4, 3, 3), "2MiB"),
        ((24, 6000, 20), (3, 4, 3), "2MiB"),
        ((30, 28, 26, 24), (3, 4, 2, 3), "1MiB"),
        ((900, 700), (5, 5), None),
    ],
)
def test_three_passes_whatever_fits_in_memory(shape, ranks, memory):
    x = low_rank(shape, ranks, noise=0.1)
    model = dt.tucker(da.from_array(x, [-(-n // 4) for n in shape]), ranks, memory=memory)
    assert model.report.passes <= 3.25
    assert model.error == pytest.approx(true_error(x, model))
    assert model.error < 1.003 * true_error(x, oracles.hooi(x, ranks, 2))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("rank", [(None, 5, 4), (6, None, None), (None, None, 4)])
def test_uncompressed_modes(noisy, method, rank):
    x, _ = noisy
    model = dt.tucker(da.from_array(x, 32), rank, method=method)
    assert [f is None for f in model.factors] == [r is None for r in rank]
    assert model.core.shape == tuple(r or n for r, n in zip(rank, x.shape))
    assert true_error(x, model) < (0.13 if method == "one-pass" else 0.1)


def test_one_long_compressed_mode():
    x = low_rank((3000, 12, 10), (3, 12, 10), noise=0.1)
    model = dt.tucker(da.from_array(x, (500, 6, 10)), (3, None, None))
    values = np.linalg.svd(x.reshape(3000, -1), compute_uv=False)
    assert true_error(x, model) < 1.005 * np.linalg.norm(values[3:]) / np.linalg.norm(values)


@pytest.mark.parametrize("method", ["auto", "hosvd", "hooi"])
@pytest.mark.parametrize("ranks", [(6, 5, 4), (30, 10, 20)])
def test_max_error_near_the_noise_finds_the_planted_size(method, ranks):
    x = low_rank((90, 80, 70), ranks, noise=0.1)
    model = dt.tucker(da.from_array(x, 30), max_error=0.11, method=method)
    assert true_error(x, model) <= 0.11
    assert model.error == pytest.approx(true_error(x, model))
    assert model.size <= 1.2 * (np.prod(ranks) + np.dot(ranks, x.shape))
    assert method != "auto" or model.report.passes <= 5.25


@pytest.mark.parametrize("memory", [None, "2MiB"])
@pytest.mark.parametrize("bound", [0.5, 0.2, 0.12])
def test_max_error_is_met_without_waste(decaying, bound, memory):
    model = dt.tucker(decaying, max_error=bound, memory=memory)
    assert true_error(decaying, model) <= bound
    assert model.size <= 1.1 * dt.tucker(decaying, max_error=bound, method="hosvd").size


def test_max_error_on_pure_noise_keeps_nearly_everything():
    x = np.random.default_rng(0).normal(size=(40, 90, 80))
    assert true_error(x, dt.tucker(x, max_error=0.01)) <= 0.01


def test_max_error_beyond_memory_names_what_is_reachable(noisy):
    with pytest.raises(MemoryError, match=r"reachable error is 0\.09"):
        dt.tucker(noisy[0], max_error=0.01, memory="1MiB")


def test_max_error_is_never_silently_missed(decaying):
    with pytest.raises(ValueError, match="max_sweeps.*above max_error"), pytest.warns():
        dt.tucker(da.from_array(decaying, 30), max_error=0.01, max_sweeps=1)


def test_init_is_used(decaying):
    best = dt.tucker(decaying, 8, tol=1e-10)
    assert dt.tucker(decaying, 8, init=best).report.history[0] <= best.error * (1 + 1e-9)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("shape", [(20000, 16, 14), (14, 16, 20000)])
def test_a_long_modes_small_sample_does_not_hide_one_odd_fibre(shape, seed):
    rng = np.random.default_rng(0)
    x = oracles.dense((np.ones(3), [rng.normal(size=(n, 3)) for n in shape]))
    odd = [np.eye(n)[3] if n < 99 else rng.normal(size=n) for n in shape]
    x += 0.1 * rng.normal(size=shape) + 0.5 * np.einsum("i,j,k", *odd)
    assert dt.tucker(x, 4, seed=seed).error < 1.005 * dt.tucker(x, 4, method="hooi").error


@pytest.mark.parametrize("chunks", [None, (40, 50, 60)])
def test_a_bound_that_needs_high_ranks_takes_few_passes(chunks):
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=(n, 400)) for n in (170, 160, 150)]
    x = Kruskal(1 / np.arange(1, 401), factors).dense()
    source = chunks and Counted(x, chunks)
    model = dt.tucker(source.dask if source else x, max_error=0.03)
    assert model.error == pytest.approx(true_error(x, model))
    assert model.error <= 0.03
    assert min(model.rank) > 100
    assert model.size <= 1.01 * dt.tucker(x, max_error=0.03, method="hosvd").size
    assert model.report.passes <= 5.25
    assert not source or source.passes == pytest.approx(model.report.passes)
    if source is None:
        onward = dt.tucker(x, max_error=0.03, tol=2e-4, callback=lambda m: m.report.passes > 5.5)
        assert onward.report.sweeps == model.report.sweeps + 1
        assert onward.size <= model.size


def test_a_high_planted_rank_is_found_above_the_noise():
    x = low_rank((260, 250, 240), (110, 105, 100), noise=0.1)
    model = dt.tucker(x, max_error=0.1)
    assert true_error(x, model) <= 0.1
    assert model.size <= 1.01 * (110 * 105 * 100 + np.dot((110, 105, 100), x.shape))


def test_ranks_near_the_sizes_end_close_to_the_best(decaying):
    ranks = (50, 45, 40)
    x = decaying + 0.01 * decaying.std() * np.random.default_rng(0).normal(size=decaying.shape)
    model = dt.tucker(x, ranks)
    assert model.error == pytest.approx(true_error(x, model))
    assert model.error < 1.005 * true_error(x, oracles.hooi(x, ranks, 10))


@pytest.mark.parametrize("seed", range(6))
def test_the_sample_is_not_wasted_on_a_sliver_of_a_chunk(seed):
    source = Counted(low_rank((161, 161, 161), (5, 5, 5), noise=0.1), 40)
    assert dt.tucker(source.dask, 5, seed=seed).report.passes < 2.25


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("shape", "true", "rank"), [((68, 94, 47), 6, 5), ((30, 40, 35), 8, 5), ((3000, 14, 12), 6, 5)]
)
def test_a_rank_below_the_true_one_drops_the_weakest_components(shape, true, rank, seed):
    rng = np.random.default_rng([seed, true])
    factors = [rng.normal(size=(n, true)) for n in shape]
    x = Kruskal(np.ones(true), factors).dense()
    strongest = np.argsort(-np.prod([np.linalg.norm(f, axis=0) for f in factors], axis=0))[:rank]
    best = dt.tucker(x, rank, method="hooi", init=[f[:, strongest] for f in factors]).error
    model = dt.tucker(np.moveaxis(x, 0, seed % 3).copy(), rank, seed=seed)
    assert model.error < 1.002 * best
    assert "more starts" in " ".join(model.report.decisions)


def test_a_tensor_that_is_kept_converges_tightly(decaying):
    x = decaying[:40, :40, :40]
    assert dt.tucker(x, 6).error < (1 + 2e-5) * dt.tucker(x, 6, tol=1e-12).error


def test_limits_that_do_not_bind_change_nothing(noisy):
    free = dt.tucker(noisy[0], (6, 5, 4))
    assert dt.tucker(noisy[0], (6, 5, 4), max_passes=3, max_sweeps=2).error == free.error


@pytest.mark.parametrize(
    ("shape", "rank", "memory", "choice"),
    [
        ((90, 80, 70), 4, None, "a sample of fibres"),
        ((90, 80, 70), 4, None, "the second pass keeps only"),
        ((30, 20, 10), 4, None, "converges tightly"),
        ((8, 600, 500), 4, None, "in turn"),
        ((4000, 12, 10), 3, None, "updates mode 0 and contracts it"),
        ((120, 110, 100), 4, "1MiB", "all modes at once"),
        ((150, 150, 150), 100, None, "Gram matrices cost less"),
        ((90, 80, 70), (4, None, None), None, "singular vectors are the answer"),
        ((40, 40, 40, 40), 4, None, r"modes \[\d, \d\] or"),
    ],
)
def test_the_cheapest_path_is_taken_and_reported(shape, rank, memory, choice):
    model = dt.tucker(low_rank(shape, (4,) * len(shape), noise=0.1), rank, memory=memory)
    assert re.search(choice, " ".join(model.report.decisions))
