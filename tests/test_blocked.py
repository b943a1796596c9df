"""Each question's answer, against a dense formula, over chunkings, layouts and schedulers."""

import dask
import dask.array as da
import numpy as np
import oracles
import pytest
import zarr
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info

from dtensor.blocked import as_blocked, serial_blas
from dtensor.kernels.forms import Kruskal, Tucker


def check_all_questions(source, x, memory=None, seed=0):
    rng = np.random.default_rng(seed)
    x = np.asarray(x, np.float64)
    tensor = as_blocked(source, memory)
    close = {"rtol": 1e-9, "atol": 1e-11 * np.linalg.norm(x)}
    factors = [rng.normal(size=(n, rng.integers(1, 4))) for n in x.shape]
    keeps = [(), *((m,) for m in range(x.ndim)), tuple(range(1, x.ndim))]
    for kept, view in zip(keeps, tensor.views(factors, keeps)):
        expected = oracles.dense((x, [None if m in kept else f.T for m, f in enumerate(factors)]))
        assert_allclose(view, expected, **close)
    assert_allclose(tensor.energy, np.sum(x**2))

    for mode in range(x.ndim):
        one = [f if m == mode else None for m, f in enumerate(factors)]
        view = oracles.mode_product(x, factors[mode].T, mode)
        assert_allclose(tensor.project(one), view, **close)
        (product,) = tensor.views(one, [(mode,)], [view])
        assert_allclose(product, oracles.unfolding(x, mode) @ oracles.unfolding(view, mode).T, 1e-7)
        if x.shape[mode] < 500:
            fibres = oracles.unfolding(x, mode)
            assert_allclose(tensor.gram(mode), fibres @ fibres.T, **close)

    for mode in () if tensor.is_sparse else range(x.ndim):
        rows = rng.normal(size=[2 if m == mode else n for m, n in enumerate(x.shape)])
        image, view = tensor.power_step(mode, rows)
        expected = oracles.unfolding(x, mode) @ oracles.unfolding(rows, mode).T
        assert_allclose(image, expected, **close)
        assert_allclose(view, oracles.mode_product(x, expected.T, mode), 1e-7, 1e-9 * x.size)
    columns = [rng.normal(size=(n, 3)) for n in x.shape]
    for kept, product in zip(keeps[1:], tensor.mttkrp(columns, keeps[1:])):
        assert_allclose(product, oracles.mttkrp(x, columns, kept), **close)

    core = rng.normal(size=(x.shape[0], *(f.shape[1] for f in factors[1:])))
    for form in (Kruskal(np.ones(3), columns), Tucker(core, [None, *factors[1:]])):
        assert_allclose(tensor.error(form), oracles.true_error(x, form))


@pytest.mark.parametrize("seed", range(20))
def test_any_order_and_chunking(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rng.integers(1, 9, size=2 + seed % 5))
    check_all_questions(da.from_array(x, oracles.random_chunks(x.shape, rng)), x, seed=seed)


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [
        ((60, 50, 40), (7, 11, 13)),
        ((60, 50, 40), (1, 50, 40)),
        ((9000, 4, 5), (100, 2, 5)),
        ((14, 13, 12, 11, 10), 5),
    ],
)
def test_many_tiles(shape, chunks):
    x = np.random.default_rng(0).normal(size=shape)
    check_all_questions(da.from_array(x, chunks), x, memory=2**20)


@pytest.mark.parametrize(
    "layout",
    [
        np.ascontiguousarray,
        np.asfortranarray,
        lambda x: x.transpose(1, 2, 0),
        lambda x: x[::-1, 1:, ::2],
        lambda x: x.astype(">f4"),
        lambda x: (40 * x).astype(np.uint8),
        lambda x: x.reshape(-1, 5200),
    ],
)
def test_large_arrays_in_any_layout(layout):
    x = layout(np.random.default_rng(0).random((130, 200, 182)))
    x.flags.writeable = False
    check_all_questions(x, x)


def test_chunks_that_are_views_of_one_array_are_joined_only_where_they_lie():
    x = np.random.default_rng(0).normal(size=(12, 10, 8))
    lazy = da.from_array(x, 4)
    check_all_questions(lazy.blocks[[1, 0, 2]].persist(), x[np.r_[4:8, :4, 8:12]])
    check_all_questions(lazy[::-1, :, ::2].persist(), x[::-1, :, ::2])
    check_all_questions(lazy.T.persist(), x.T)
    check_all_questions(da.from_array(x, (1, 10, 8)).transpose(1, 2, 0), x.transpose(1, 2, 0))


def test_lazy_expressions():
    x = np.random.default_rng(0).normal(size=(12, 10, 8))
    lazy = da.from_array(x, 4)
    check_all_questions((lazy - lazy.mean(0)).T[1:], (x - x.mean(0)).T[1:])
    check_all_questions(da.concatenate([lazy, lazy]).rechunk(5), np.concatenate([x, x]))


@pytest.mark.parametrize("scheduler", ["sync", "threads"])
def test_a_pass_reads_each_chunk_once(scheduler):
    source = oracles.Counted(np.ones((60, 50, 40)), (6, 10, 8))
    tensor = as_blocked(source.dask, 2**20)
    with dask.config.set(scheduler=scheduler):
        tensor.mttkrp([np.ones((n, 2)) for n in tensor.shape], [(0,), (1,), (2,)])
    assert tensor.energy == 120000
    assert source.passes == tensor.meter.passes == 1


@pytest.mark.parametrize("chunks", [None, (6, 10, 8), (1, 50, 40), (60, 7, 3)])
def test_sampled_fibres_are_fibres_and_their_cost_is_counted(chunks):
    x = np.arange(120000.0).reshape(60, 50, 40)
    source = chunks and oracles.Counted(x, chunks)
    tensor = as_blocked(source.dask if source else x)
    fibres = tensor.fibres(1, 100, np.random.default_rng(0))
    assert_allclose(
        fibres - fibres[0], np.broadcast_to(40.0 * np.arange(50)[:, None], fibres.shape)
    )
    assert len(set(fibres[0])) == fibres.shape[1] >= 90
    assert 0 < tensor.meter.passes <= 0.25
    assert not source or source.passes == pytest.approx(tensor.meter.passes)


def test_on_a_cluster(on_cluster, tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 50, 40))
    store = zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(9, 11, 13))
    with on_cluster():
        check_all_questions(store, x, memory=2**21)
        check_all_questions(da.from_array(x, 25).persist(), x)


def test_overlapping_blas_limits_are_all_lifted():
    def threads():
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    before = threads()
    first, second = serial_blas(), serial_blas()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert 1 in threads()
    second.__exit__(None, None, None)
    assert threads() == before
