"""The default non-negative Tucker, and refitting a core."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Counted, dense, low_rank, true_error
from scipy.optimize import nnls

import dtensor as dt


def planted(shape, rank, noise, power=1, seed=0):
    rng = np.random.default_rng(seed)
    factors = [rng.random((n, rank)) ** power for n in shape]
    signal = dense((rng.random([rank] * len(shape)) ** power, factors))
    x = signal + noise * np.sqrt(np.mean(signal**2)) * rng.normal(size=shape)
    return x, np.linalg.norm(x - signal) / np.linalg.norm(x)


@pytest.mark.parametrize("shape", [(40, 30), (40, 30, 20), (14, 12, 10, 8)])
@pytest.mark.parametrize("power", [1, 4])
def test_fits_as_well_as_the_planted_model(shape, power):
    x, noise = planted(shape, 3, 0.02, power)
    model = dt.tucker(da.from_array(x, 7), 3, nonnegative=True)
    assert min(a.min() for a in (model.core, *model.factors)) >= 0
    assert model.error == pytest.approx(true_error(x, model))
    assert model.error <= noise


def test_only_chosen_modes_are_constrained():
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=(30, 3)), rng.random((25, 3)) ** 3, rng.normal(size=(20, 3))]
    x = dense((rng.normal(size=(3, 3, 3)), factors)) + 0.01 * rng.normal(size=(30, 25, 20))
    model = dt.tucker(x, 3, nonnegative=[1])
    assert model.factors[1].min() >= 0
    assert true_error(x, model) <= 1.01 * dt.tucker(x, 3).error
    for f in model.factors[::2]:
        assert_allclose(f.T @ f, np.eye(3), atol=1e-12)


def test_compression_keeps_the_reads_few():
    x, _ = planted((80, 70, 60), 4, 0.05)
    store = Counted(x, (10, 70, 60))
    assert dt.tucker(store.dask, 4, nonnegative=True).report.passes == pytest.approx(store.passes)
    assert store.passes <= 6


def test_negative_data_gives_the_zero_model():
    model = dt.tucker(-planted((12, 10, 8), 2, 0)[0], 2, nonnegative=True)
    assert model.error == pytest.approx(1)
    assert not model.core.any()


@pytest.mark.parametrize("method", ["auto", "singleshot"])
def test_init_may_be_signed_or_not(method):
    x, noise = planted((20, 15, 10), 2, 0.05, 3)
    model = dt.tucker(x, 2, nonnegative=True, method=method, init=dt.tucker(x, 2))
    assert min(a.min() for a in (model.core, *model.factors)) >= 0
    assert model.error <= noise
    assert dt.tucker(x, 2, nonnegative=True, method=method, init=model).error <= model.error + 1e-12


@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize("scale", [1, 1e200])
@pytest.mark.parametrize("signed", [False, True])
def test_refit_core_is_least_squares(nonnegative, scale, signed):
    rng = np.random.default_rng(0)
    factors = [rng.random((8, 3)) - signed / 2, None, rng.random((6, 2))]
    x = low_rank((8, 4, 6), (2, 2, 2), 0.3) + 1
    design = np.kron(np.kron(factors[0], np.eye(4)), factors[2])
    expected = (nnls if nonnegative else np.linalg.lstsq)(design, x.ravel())[0]
    store = Counted(x * scale, 3)
    model = dt.TuckerModel(np.zeros((3, 4, 2)), factors)
    refitted = model.refit_core(store.dask, nonnegative=nonnegative)
    assert_allclose(refitted.core.ravel() / scale, expected, atol=1e-7)
    assert_array_equal(refitted.factors[0], factors[0])
    assert refitted.error == pytest.approx(true_error(x * scale, refitted))
    assert store.passes == refitted.report.passes == (1 if scale == 1 else 2)
    assert not model.core.any()


def test_refit_core_refuses_other_shapes_and_gaps():
    model = dt.tucker(low_rank((8, 4, 6), (2, 2, 2)), 2)
    with pytest.raises(ValueError, match="has shape"):
        model.refit_core(np.ones((8, 4, 5)))
    with pytest.raises(ValueError, match="no observed entries"):
        model.refit_core(np.full((8, 4, 6), np.nan))


def test_refit_core_keeps_the_models_centring():
    x = low_rank((12, 8, 6), (2, 2, 2), 0.1) + 50
    model = dt.tucker(x, 2, center=0)
    refitted = model.refit_core(x)
    assert_allclose(refitted.to_numpy(), model.to_numpy(), atol=1e-8)
    assert refitted.error == pytest.approx(model.error)
