"""Stored data that the budget cannot keep: one read where that will do, and two for real data."""

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose
from oracles import Counted, congruence, true_error

import dtensor as dt
from benchmarks import datasets
from dtensor.blocked import as_blocked, pencils

SHAPE, RANK = (160, 200, 180), 3
CHUNKS = {
    "cubes": (32, 40, 36),
    "frames": (1, 200, 180),
    "slabs": (16, 200, 180),
    "series": (160, 16, 16),
    "rows": (8, 20, 180),
    "ragged": (23, 31, 37),
}
MEMORY = "24MB"


@pytest.fixture(scope="module")
def planted():
    x, truth = dt.synthetic.cp(SHAPE, RANK, noise=0.1)
    x = x.compute()
    return x, truth, dt.tucker(x, RANK, tol=1e-7).error


@pytest.mark.parametrize("chunks", CHUNKS)
@pytest.mark.parametrize("call", [dt.tucker, dt.cp])
def test_low_rank_data_is_read_once(planted, call, chunks):
    x, truth, best = planted
    source = Counted(x, CHUNKS[chunks])
    model = call(source.dask, RANK, memory=MEMORY)
    assert source.passes == pytest.approx(model.report.passes)
    assert source.passes <= 1.2
    assert model.report.converged
    assert model.error == pytest.approx(true_error(x, model), rel=1e-9)
    assert model.error < 1.001 * best
    if call is dt.cp:
        assert congruence(model.factors, truth.factors) > 0.9999


def test_a_tight_tolerance_takes_the_second_pass(planted):
    x, _, best = planted
    model = dt.tucker(Counted(x, CHUNKS["cubes"]).dask, RANK, memory=MEMORY, tol=1e-5)
    assert 2 < model.report.passes < 2.2
    assert model.error < (1 + 1e-5) * best


def test_a_limit_that_one_read_meets_changes_nothing(planted):
    x = Counted(planted[0], CHUNKS["frames"]).dask
    free, limited = (dt.tucker(x, RANK, memory=MEMORY, max_passes=n) for n in (None, 1.2))
    assert limited.error == free.error


@pytest.mark.parametrize("chunks", ["cubes", "frames", "series"])
@pytest.mark.parametrize("spare", [0, 1])
@pytest.mark.parametrize("width", [1, 6])
def test_an_event_between_the_sampled_pencils_is_found(planted, chunks, spare, width):
    """With a spare rank it is faint. Without, it is stronger than the component it replaces."""
    x, truth, _ = planted
    rng = np.random.default_rng([spare, width])
    size = (0.01 if spare else 2) * truth.weights.min() / width**1.5 * (1 + 2 * spare)
    x = x.copy()
    x[tuple(slice(at, at + width) for at in rng.integers(np.subtract(SHAPE, width)))] += size
    model = dt.tucker(Counted(x, CHUNKS[chunks]).dask, RANK + spare, memory=MEMORY)
    assert model.error < 1.001 * dt.tucker(x, RANK + spare, method="hooi").error


@pytest.mark.parametrize("fault", ["nan", "huge", "tiny", "empty"])
def test_awkward_values_in_the_sample(planted, fault):
    x = planted[0] * {"huge": 1e200, "tiny": 1e-200}.get(fault, 1)
    if fault == "nan":
        x[np.arange(160), np.arange(160), 7] = np.nan
    if fault == "empty":
        x[:150], x[:, 30:] = 0, 0
    model = dt.tucker(Counted(x, CHUNKS["slabs"]).dask, RANK, memory=MEMORY)
    assert model.error == pytest.approx(dt.tucker(x, RANK).error, rel=1e-3)


@pytest.mark.parametrize("entries", [10**6, 20_000])
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("mode", range(3))
def test_pencils_give_their_singular_vectors(planted, entries, stored, mode):
    x = planted[0]
    source = Counted(x, CHUNKS["ragged"])
    array = (
        zarr.create_array({}, data=x, chunks=CHUNKS["ragged"], compressors=None)
        if stored
        else source.dask
    )
    tensor = as_blocked(array, 2**24)
    (draw,) = pencils.draws(tensor.source, (mode,), 2000, 0.2, entries)
    (columns,), total = tensor.spectra(draw, 7, np.random.default_rng(0))
    boxes, _ = draw.boxes(np.random.default_rng(0))
    assert max(x[box].size for box in boxes) <= entries
    fibres = np.hstack([np.moveaxis(x[b], mode, 0).reshape(SHAPE[mode], -1) for b in boxes])
    found, expected = (np.linalg.svd(a, full_matrices=False) for a in (columns, fibres))
    assert_allclose(found.S[:RANK], expected.S[:RANK], rtol=1e-5)
    assert_allclose(np.abs(np.vecdot(found.U[:, :RANK].T, expected.U[:, :RANK].T)), 1, atol=1e-5)
    assert total == pytest.approx(np.sum(fibres**2))
    assert stored or source.passes == pytest.approx(tensor.meter.reads)
    assert tensor.meter.reads <= draw.reads + 1e-9


@pytest.mark.parametrize("chunks", [(29, 29, 40), (1, 145, 200), (16, 145, 200)], ids=str)
def test_real_data_is_read_twice(chunks):
    pytest.importorskip("tensorly")
    x = np.ascontiguousarray(datasets.indian_pines(), float)
    source = Counted(x, chunks)
    model = dt.tucker(source.dask, 10, memory="26MB")
    assert source.passes <= 2.2
    assert true_error(x, model) < 1.0005 * 0.074711  # TensorLy's, at a tight tolerance


@pytest.mark.parametrize("seed", range(12))
def test_local_components_are_found_whatever_the_sample_holds(seed):
    """Each lies in a fifth of every mode. The shapes call for each kind of later pass."""
    rng = np.random.default_rng(seed)
    shape, chunks = [
        ((150, 6000), (16, 64)),
        ((37, 32, 840), (37, 2, 120)),
        ((260, 9, 115, 6), (37, 2, 32, 3)),
        ((2400, 6, 80), (64, 1, 12)),
    ][seed % 4]
    near = [abs(np.linspace(0, 1, n)[:, None] - rng.random(3)) < 0.1 + 0.5 / n for n in shape]
    x = dt.CPModel(np.ones(3), [rng.normal(size=each.shape) * each for each in near]).to_numpy()
    x += 0.1 * x.std() * rng.normal(size=shape)
    rank = 2 + seed % 3 % 2
    model = dt.tucker(Counted(x, chunks).dask, rank, memory=x.nbytes // (1 + seed % 2))
    assert model.error < 1.002 * dt.tucker(x, rank, method="hooi").error


def test_noise_that_repeats_is_no_event():
    block = dt.synthetic.tucker((32, 40, 36), 5, noise=0.1)[0].compute()
    x = Counted(np.tile(block, (6, 5, 5)), block.shape).dask
    assert dt.tucker(x, 5, memory=MEMORY).report.passes <= 1.2
