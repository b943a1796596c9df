import pickle
import tracemalloc

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from dtensor import synthetic

both = pytest.mark.parametrize("make", [synthetic.tucker, synthetic.cp])


@pytest.mark.parametrize("chunks", ["auto", (500, 3, 2), ((1, 512, 0, 587), (7,), (1, 4))])
def test_tensors_are_their_planted_forms(chunks):
    shape = (1100, 7, 5)
    x, (core, factors) = synthetic.tucker(shape, (4, 7, 2), chunks=chunks)
    assert_allclose(x, np.einsum("abc,ia,jb,kc->ijk", core, *factors), atol=1e-11)
    for f in factors:
        assert_allclose(f.T @ f, np.eye(f.shape[1]), atol=1e-12)
    x, (weights, factors) = synthetic.cp(shape, 6, chunks=chunks)
    assert_allclose(x, np.einsum("r,ir,jr,kr->ijk", weights, *factors), atol=1e-11)
    assert_allclose([np.linalg.norm(f, axis=0) for f in factors], 1)


@both
@pytest.mark.parametrize("shape", [(9, 8), (6, 1, 5), (4, 3, 4, 3, 2, 3)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_unit_mean_square(make, shape, dtype):
    x, _ = make(shape, 3, chunks=3, dtype=dtype)
    values = x.compute()
    assert values.dtype == x.dtype == dtype
    assert np.mean(values**2) == pytest.approx(1, rel=1e-5)


@both
def test_noise_is_white_and_gaussian(make):
    x, planted = make((82, 81, 41), 3, noise=0.2, chunks=(41, 81, 41))
    noise = (x.compute() - planted.dense()).ravel() / 0.2
    assert stats.kstest(noise, "norm").pvalue > 0.001
    correlation = np.fft.irfft(abs(np.fft.rfft(noise)) ** 2) / noise.size
    assert correlation[0] == pytest.approx(1, rel=0.01)
    assert abs(correlation[1:]).max() < 0.015


def test_the_noisiest_tensor_of_cpd_mwu():
    x, planted = synthetic.cp((80, 80, 80), 5, noise=9**-0.5, heteroscedastic=19**-0.5)
    x, signal = x.compute(), planted.dense()
    residual = x - signal
    assert np.linalg.norm(residual) / np.linalg.norm(x) == pytest.approx(0.381, abs=0.003)
    assert residual[abs(signal) > 2].std() > 2 * residual[abs(signal) < 0.1].std()


@pytest.mark.parametrize("c", [0, 0.5, 0.99])
def test_collinearity_is_exact(c):
    x, (_, factors) = synthetic.cp((600, 4, 9), 4, collinearity=c)
    for f in factors:
        assert_allclose(f.T @ f, np.where(np.eye(4), 1, c), atol=1e-12)
    assert (x**2).mean().compute() == pytest.approx(1)


def test_bumps_are_local():
    x, planted = synthetic.cp((200, 100, 100), 4, bumps=0.02, chunks=64)
    assert_allclose(x, planted.dense(), atol=1e-10)
    first = planted.factors[0]
    assert sorted(first.argmax(axis=0)) == [25, 75, 125, 175]
    assert first.min() == 0
    assert (first > 0).mean() < 0.25


@both
def test_same_values_on_every_read(make, on_cluster):
    def build(seed=0):
        return make((20, 12, 10), 3, noise=0.5, heteroscedastic=0.1, chunks=7, seed=seed)[0]

    x = build()
    values = x.compute(scheduler="sync")
    assert_array_equal(build().compute(scheduler="threads"), values)
    assert_array_equal(x[3:16, 5, ::2], values[3:16, 5, ::2])
    assert_array_equal(x.rechunk(5), values)
    with on_cluster():
        assert_allclose(x.compute(), values, atol=1e-12)
    assert not np.allclose(*dask.compute(x, build(seed=1)))


@both
def test_a_terabyte_has_a_small_graph(make):
    x, planted = make((366, 366, 1_000_000), 5)
    assert len(pickle.dumps(x)) < 200_000
    box = (slice(0, 3), slice(360, 366), slice(999_990, None))
    assert_allclose(x[box], planted.cut(box).dense(), atol=1e-10)


def test_noise_needs_no_second_block():
    x, _ = synthetic.cp((128, 128, 128), 3, noise=0.1, heteroscedastic=0.1, chunks=-1)
    tracemalloc.start()
    x.persist(scheduler="sync")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.2 * x.nbytes


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (synthetic.tucker, {"shape": (5,)}, "two or more"),
        (synthetic.tucker, {"shape": (5, 0)}, "mode 1"),
        (synthetic.tucker, {"rank": (2, 2)}, "one per mode"),
        (synthetic.tucker, {"rank": (2, 2, 9)}, "only 3 entries"),
        (synthetic.tucker, {"noise": np.nan}, "noise"),
        (synthetic.tucker, {"dtype": int}, "float32 or float64"),
        (synthetic.cp, {"rank": 2.0}, "integer"),
        (synthetic.cp, {"heteroscedastic": -1}, "heteroscedastic"),
        (synthetic.cp, {"collinearity": 1}, "below 1"),
        (synthetic.cp, {"collinearity": 0.5, "rank": 4}, "at least rank=4"),
        (synthetic.cp, {"collinearity": 0.5, "bumps": 0.1}, "not both"),
        (synthetic.cp, {"bumps": 0}, "positive"),
    ],
)
def test_bad_options(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(**{"shape": (5, 4, 3), "rank": 2} | options)
