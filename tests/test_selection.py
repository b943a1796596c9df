"""Choosing a CP rank."""

import re

import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Counted, dense, true_error

import dtensor as dt
from benchmarks import datasets
from dtensor import select_rank


def planted(shape, rank, **options):
    return np.asarray(dt.synthetic.cp(shape, rank, **options)[0])


def test_amino_has_three_components(data):
    found = select_rank(np.load(data / "amino/amino.npy"), range(1, 9))
    assert found.rank == 3
    assert found.error[2] == pytest.approx(0.025049, rel=1e-3)
    assert "inconsistent" in found.reason


def test_the_planted_rank_is_found():
    right = 0
    for seed in range(10):
        rank, noise, collinearity = 2 + seed % 5, 0.1 + 0.1 * (seed % 4), (None, 0.6)[seed % 2]
        x = planted((40, 35, 30), rank, noise=noise, collinearity=collinearity, seed=seed)
        right += select_rank(x, 8, starts=3).rank == rank
    assert right >= 9


@pytest.mark.parametrize("options", [{}, {"nonnegative": True}])
def test_a_store_is_read_at_most_five_times_and_the_figures_are_true(options, tmp_path):
    x = planted((90, 70, 60), 3, noise=0.05, bumps=0.2)
    source = Counted(x, (30, 35, 20))
    found = select_rank(source.dask, 8, starts=2, **options)
    assert found.rank == 3
    assert source.passes == pytest.approx(found.passes)
    assert found.passes <= 5
    stored = zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(30, 35, 20))
    assert select_rank(stored, 4, starts=2, **options).passes <= 5
    for i, model in enumerate(found.models.values()):
        assert found.error[i] == model.error == pytest.approx(true_error(x, model))
        missed = np.linalg.norm(x[found.held_out] - model[found.held_out])
        assert found.held_out_error[i] == pytest.approx(missed / np.linalg.norm(x[found.held_out]))
    assert found.core_consistency[2] == pytest.approx(found.models[3].core_consistency(x))


@pytest.mark.parametrize(
    ("shape", "gaps", "options"),
    [
        ((90, 70, 60), 0, {}),
        ((90, 70, 60), 0, {"center": 0, "scale": 1}),
        ((90, 70, 60), 0.2, {}),
        ((20, 20, 20), 0, {}),
        ((12, 11, 10), 0.2, {"center": 0}),
    ],
)
def test_held_out_entries_reach_no_fit(shape, gaps, options):
    x = planted(shape, 2, noise=0.1)
    x[np.random.default_rng(0).random(shape) < gaps] = np.nan
    before = select_rank(da.from_array(x, 32), 3, starts=2, **options)
    x[before.held_out] += 50
    after = select_rank(da.from_array(x, 32), 3, starts=2, **options)
    for rank in before.ranks:
        assert_array_equal(before.models[rank].to_numpy(), after.models[rank].to_numpy())
    assert_array_equal(before.agreement, after.agreement)
    assert (after.held_out_error > 1.05 * before.held_out_error).all()


@pytest.mark.parametrize("kind", ["gaps", "observed", "zeros"])
def test_gaps_and_sparse_tensors(kind):
    rng = np.random.default_rng(0)
    factors = [rng.random((n, 2)) * (rng.random((n, 2)) < 0.5) for n in (30, 25, 20)]
    x = np.einsum("ir,jr,kr->ijk", *factors)
    x += 0.01 * rng.normal(size=x.shape) * ((x > 0) | (kind != "zeros"))
    x[rng.random(x.shape) < 0.4 * (kind != "zeros")] = np.nan
    given = x
    if kind != "gaps":
        fill = 0.0 if kind == "zeros" else np.nan
        given = pytest.importorskip("sparse").COO.from_numpy(x, fill_value=fill)
    found = select_rank(given, 3, starts=2)
    assert found.rank == 2
    assert_allclose(found.error, [true_error(x, model) for model in found.models.values()])
    assert found.held_out_error[1] == pytest.approx(found.error[1], rel=0.5)


@pytest.mark.parametrize("kind", ["scattered", "land"])
def test_gappy_data_is_read_a_few_times_for_all_ranks(kind):
    x = planted((90, 70, 60), 2, noise=0.05)
    x += 20 * x.std()
    x[np.random.default_rng(0).random(x.shape) < (0.5 if kind == "scattered" else 0.05)] = np.nan
    x[:, :30, : 25 * (kind == "land")] = np.nan
    source = Counted(x, (30, 35, 20))
    found = select_rank(source.dask, 4, starts=2)
    assert found.rank == 3
    assert source.passes - 1e-6 <= found.passes <= 8
    assert found.error[2] == pytest.approx(true_error(x, found.models[3]))
    assert found.error[2] <= 1.01 * 0.05 / 20
    assert np.isnan(found.models[3][0, 0, 0]) == (kind == "land")


@pytest.mark.parametrize("shape", [(30, 1, 1), (30, 25, 20)])
def test_weights_decide_the_rank(shape):
    """Some entries hold a third component, but count for almost nothing."""
    rng = np.random.default_rng(0)
    x = planted((30, 25, 20), 2, noise=0.1)
    light = rng.random(shape) < 0.3
    x = x + light * planted(x.shape, 1, seed=1)
    weight = np.where(light, 1e-7, 1 + rng.random(shape))
    found = select_rank(x, 3, weight=weight, starts=2)
    assert found.rank == 2
    model, roots = found.models[2], np.sqrt(weight)
    error = np.linalg.norm(roots * (x - model.to_numpy())) / np.linalg.norm(roots * x)
    assert found.error[1] == model.error == pytest.approx(error) == model.score(x)
    assert error < 0.105


@pytest.mark.parametrize(
    ("loss", "stored"),
    [("poisson", False), ("poisson", True), ("bernoulli", False), ("huber", False)],
)
def test_ranks_are_fitted_and_judged_by_the_loss(loss, stored):
    rng = np.random.default_rng(0)
    mean = dense((np.ones(2), [rng.gamma(0.6, 1.5, (n, 2)) for n in (20, 16, 14)]))
    spikes = 300 * (rng.random(mean.shape) < 0.05)
    x = {
        "poisson": rng.poisson(mean),
        "bernoulli": rng.random(mean.shape) < mean / (1 + mean),
        "huber": mean + rng.normal(0, 0.1, mean.shape) + spikes,
    }[loss] * 1.0
    given = pytest.importorskip("sparse").COO(x) if stored else x
    found = select_rank(given, 2 if loss == "huber" else 3, loss=loss, starts=2, holdout=0.2)
    assert found.rank == 2
    assert "held-out loss" in repr(found)
    for i, model in enumerate(found.models.values()):
        assert model.loss == found.models[1].loss
        each = model.loss.value(x, dense(model))
        assert found.loss[i] == pytest.approx(each.mean()) == model.score(given)
        assert found.error[i] == pytest.approx(true_error(x, (model.to_numpy(), [None] * 3)))
        if not stored:
            assert found.held_out_loss[i] == pytest.approx(each[found.held_out].mean())


def test_a_held_out_entry_outside_the_domain_is_named():
    x = np.ones((6, 5, 4))
    index = tuple(int(each[0]) for each in select_rank(x, 1, starts=2).held_out)
    x[index] = -1
    with pytest.raises(ValueError, match=re.escape(f"-1 at index {index}")):
        select_rank(x, 2, loss="poisson")


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_units_do_not_matter(unit):
    x = planted((20, 20, 20), 2, noise=0.1)
    usual, extreme = (select_rank(x * u, 2, starts=2) for u in (1, unit))
    assert_allclose(extreme.error, usual.error, rtol=1e-4)
    assert_allclose(extreme.core_consistency, usual.core_consistency, atol=0.1)


def test_exact_and_empty_tensors():
    assert select_rank(planted((70, 70, 70), 3), 5, starts=2).rank == 3
    assert select_rank(np.zeros((9, 8, 7)), 2, starts=2).rank == 1
    assert "try higher" in select_rank(planted((20, 20, 20), 3), 2, starts=2).reason


@pytest.mark.parametrize("bad", [{"ranks": []}, {"ranks": [0]}, {"starts": 1}, {"holdout": 0.9}])
def test_bad_options_are_refused_before_any_read(bad):
    source = Counted(np.ones((4, 4, 4)), 2)
    with pytest.raises(ValueError, match=next(iter(bad))):
        select_rank(source.dask, **{"ranks": 2} | bad)
    assert source.passes == 0


def test_ranks_that_predict_better_and_repeat_need_no_consistent_core():
    pytest.importorskip("tensorly")
    found = select_rank(datasets.il2(), 4, nonnegative=True)
    chosen = found.ranks.index(found.rank)
    assert found.rank >= 3
    assert found.core_consistency[chosen] < 80
    assert found.agreement[chosen] >= 0.95


@pytest.mark.parametrize("axes", [0, 1, (1, 4)])
def test_modes_of_length_1_change_nothing(axes):
    x = planted((30, 25, 20), 3, noise=0.1)
    for ranks in 3, 5:
        flat, kept = (select_rank(v, ranks, starts=2) for v in (x, np.expand_dims(x, axes)))
        assert (kept.rank, kept.reason) == (3, flat.reason)
        assert kept.core_consistency[2] == pytest.approx(flat.core_consistency[2], abs=1)


def test_a_matrix_with_a_mode_of_length_1():
    assert select_rank(planted((60, 50), 3, noise=0.05)[:, None], 5, starts=2).rank == 3
