"""CP streams: accuracy, the order of components, and saving."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import Counted, dense, true_error

import dtensor as dt
from benchmarks.singleshot.online import blocks


@pytest.mark.parametrize(
    ("shape", "unit"), [((30, 24), 1), ((24, 20, 16), 1e200), ((12, 10, 9, 8), 1e-200)]
)
def test_growth_along_every_mode_matches_the_batch_fit(shape, unit):
    x = unit * np.asarray(dt.synthetic.cp(shape, 3, noise=0.1)[0])
    stream, steps = dt.OnlineCP(3), [(mode, n - 2) for mode, n in enumerate(shape)]
    for block, mode in blocks(x, [2] * len(shape), steps):
        stream.partial_fit(block, mode)
    error = true_error(x, stream.model)
    assert error <= 1.005 * dt.cp(x, 3).error
    assert stream.model.report.error_estimate == pytest.approx(error, rel=0.02)


@pytest.mark.parametrize("nonnegative", [False, True])
def test_components_keep_their_order_and_signs_as_the_weakest_becomes_the_strongest(nonnegative):
    rng = np.random.default_rng(0)
    factors = [rng.random((n, 3)) ** 2 - 0.3 * (not nonnegative) for n in (60, 20, 16)]
    factors[0] *= np.where(np.arange(60)[:, None] < 20, [4, 2, 1], [1, 4, 16])
    x = dense((np.ones(3), factors)) + 0.01 * rng.normal(size=(60, 20, 16))
    stream = dt.OnlineCP(3, nonnegative=nonnegative)
    first = stream.partial_fit(x[:20]).model
    assert (np.diff(first.weights) < 0).all()
    for start in 20, 22, 24, 42:
        model = stream.partial_fit(x[start : start + (2 if start < 24 else 18)]).model
        for old, new in zip(first.factors[1:], model.factors[1:]):
            assert (old * new).sum(axis=0).min() > 0.99
    assert (np.diff(model.weights) > 0).all()
    assert (min(f.min() for f in model.factors) >= 0) == nonnegative


def test_a_component_that_begins_late_is_found():
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=(n, 3)) for n in (44, 20, 16)]
    factors[0][:40, 2] = 0
    x = dense((np.ones(3), factors)) + 0.01 * rng.normal(size=(44, 20, 16))
    stores = [Counted(part, 10) for part in (np.zeros((3, 20, 16)), x[:40], x[40:])]
    stream = dt.OnlineCP(3)
    for store in stores:
        stream.partial_fit(store.dask)
    assert np.abs(stream.model[3:] - x).max() < 0.06
    assert [store.passes for store in stores] == [1, 1, 1]


def test_amino_acids_sample_by_sample(data):
    x, stream = np.load(data / "amino/amino.npy"), dt.OnlineCP(3)
    for sample in x:
        stream.partial_fit(sample[None])
    assert true_error(x, stream.model) <= 1.01 * 0.025049


def test_a_saved_stream_carries_on_with_its_labels(tmp_path):
    xr = pytest.importorskip("xarray")
    values = np.abs(np.asarray(dt.synthetic.cp((8, 30, 6), 2, noise=0.1)[0], np.float32))
    x = xr.DataArray(values, {"time": np.arange(30)}, ("site", "time", "band"))
    stream = dt.OnlineCP(2, nonnegative="band", seed=3).partial_fit(x[:, :20])
    stream.save(tmp_path / "cp")
    resumed = dt.OnlineCP.load(tmp_path / "cp")
    assert repr(resumed) == "OnlineCP(rank=2, shape=(8, 20, 6), blocks=1)"
    one, other = (s.partial_fit(x[:, 20:], "time").model for s in (stream, resumed))
    for f, g in zip(one.factors, other.factors):
        assert_allclose(f, g, atol=1e-6)
    assert (other.dtype, other.nonnegative) == (np.float32, (2,))
    assert other.to_xarray().time.equals(x.time)

    dt.OnlineTucker(2).partial_fit(x).save(tmp_path / "tucker")
    with pytest.raises(ValueError, match="OnlineCP.load"):
        dt.OnlineTucker.load(tmp_path / "cp")
    with pytest.raises(ValueError, match="OnlineTucker.load"):
        dt.OnlineCP.load(tmp_path / "tucker")


@pytest.mark.parametrize("rank", [0, 2.5, (2, 2, 2)])
def test_the_rank_is_one_positive_integer(rank):
    with pytest.raises((ValueError, TypeError), match="rank"):
        dt.OnlineCP(rank)
