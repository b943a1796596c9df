"""Streams with land, scattered gaps and missing slices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Counted, low_rank, true_error

import dtensor as dt
from benchmarks.singleshot.online import blocks

pytestmark = pytest.mark.filterwarnings("ignore::dtensor.UnobservedWarning")


def field(share=0.0, land=True, shape=(36, 20, 16)):
    """A signal around a large mean, and the same with noise and scattered gaps."""
    rng = np.random.default_rng(1)
    signal = low_rank(shape, (2, 2, 2)) + 30
    signal[:, :7, : 6 * land] = np.nan
    return signal, np.where(rng.random(shape) < share, np.nan, signal + rng.normal(0, 0.1, shape))


def grown(stream, x, first, steps):
    for block, mode in blocks(x, first, steps):
        stream.partial_fit(block, mode)
    return stream


def assert_fills(model, signal, within=0.04):
    values = model.to_numpy()
    assert_array_equal(np.isnan(values), np.isnan(signal))
    assert np.sqrt(np.nanmean((values - signal) ** 2)) < within


@pytest.mark.parametrize(
    ("share", "land", "first", "steps"),
    [
        (1e-3, False, (12, 20, 16), [(0, 12)] * 2),
        (0.5, False, (12, 20, 16), [(0, 1)] * 24),
        (0.1, True, (12, 20, 16), [(0, 12)] * 2),
    ],
)
def test_land_is_nan_and_other_gaps_are_filled(share, land, first, steps):
    signal, x = field(share, land)
    model = grown(dt.OnlineTucker(3), x, first, steps).model
    assert_fills(model, signal)
    assert true_error(x, model) <= true_error(x, (np.nan_to_num(signal), [None] * 3))
    assert model.report.error_estimate == pytest.approx(true_error(x, model), rel=0.02 + share / 3)


@pytest.mark.parametrize("options", [{"method": "singleshot"}, {"rank": (None, 3, 3)}])
def test_other_kinds_of_stream(options):
    signal, x = field(0.1)
    stream = grown(dt.OnlineTucker(**{"rank": 3} | options), x, (12, 20, 16), [(0, 12)] * 2)
    assert_fills(stream.model, signal)


def test_land_is_found_when_time_comes_last_and_is_named_late():
    signal, x = (np.moveaxis(a, 0, 2) - 30 for a in field())
    stream = dt.OnlineTucker(2).partial_fit(x[..., :1]).partial_fit(x[..., 1:], mode=2)
    with pytest.warns(dt.UnobservedWarning, match="42 of 320 fibres along mode 2"):
        assert_fills(stream.model, signal)


def test_with_a_time_dimension_land_may_begin_in_any_block_and_clouds_are_filled():
    xr = pytest.importorskip("xarray")
    signal, x = (a[..., ::-1] - 30 for a in field())
    x[5:8, 10:] = np.nan
    x = xr.DataArray(x, dims=("time", "lat", "lon"))
    stream = dt.OnlineTucker(2).partial_fit(x[..., :8], "lon").partial_fit(x[..., 8:], "lon")
    assert_fills(stream.model, signal)


def test_a_stream_with_land_may_be_non_negative():
    signal, x = field()
    model = dt.OnlineTucker(3, nonnegative=[0]).partial_fit(x[:18]).partial_fit(x[18:]).model
    assert_fills(model, signal)
    assert model.factors[0].min() >= 0


def test_what_is_seen_later_is_no_longer_land():
    signal, x = (a - 30 for a in field(land=False))
    x[:18, :7, :6] = x[:18, 12] = x[20] = signal[20] = np.nan
    stream = dt.OnlineTucker(2).partial_fit(x[:18])
    assert_array_equal(np.isnan(stream.model.to_numpy()), np.isnan(x[:18]))
    stream.partial_fit(x[18:20]).partial_fit(x[20:21]).partial_fit(np.ma.masked_invalid(x[21:]))
    assert_fills(stream.model, signal)
    with pytest.raises(ValueError, match="no observed entries"):
        dt.OnlineTucker(3).partial_fit(x[20:21])


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_units_do_not_matter(unit):
    signal, x = field(0.2, land=False)
    model = grown(dt.OnlineTucker(3), x * unit, (24, 20, 16), [(0, 12)]).model
    assert true_error(signal * unit, model) < 1e-3


@pytest.mark.parametrize(("share", "most"), [(0, 4), (0.1, 6)])
def test_a_large_block_is_read_a_few_times_and_the_summary_stays_small(share, most):
    signal, x = field(share, shape=(800, 24, 20))
    stream, store = dt.OnlineTucker(3, memory="2MB").partial_fit(x[:30]), Counted(x[30:], 200)
    assert_fills(stream.partial_fit(store.dask).model, signal)
    assert store.passes <= most
    assert stream._past.form.core.shape == (13, 24, 20)


@pytest.mark.parametrize("method", ["auto", "singleshot"])
def test_gaps_are_noticed_in_blocks_that_are_too_large_to_keep(method):
    signal, x = field(land=False, shape=(80, 24, 20))
    stream = dt.OnlineTucker(3, method=method, memory="1MiB")
    assert not stream.partial_fit(x[:40]).model.unobserved
    x[79, 23, 15:] = x[50] = signal[50] = np.nan
    model = stream.partial_fit(Counted(x[40:], 20).dask).model
    assert_fills(model, signal)
    assert_allclose(model[79, 23], signal[79, 23], atol=0.2)
    x[:, :7, :6] = np.nan
    first = dt.OnlineTucker(2, method=method, memory="1MiB").partial_fit(x[:40] - 30).model
    assert_array_equal(np.isnan(first.to_numpy()), np.isnan(x[:40]))


def test_a_saved_stream_remembers_its_land(tmp_path):
    signal, x = field()
    x[30, 15, 15] = np.nan
    stream = dt.OnlineTucker(3).partial_fit(x[:24])
    stream.save(tmp_path / "stream")
    resumed = dt.OnlineTucker.load(tmp_path / "stream").partial_fit(x[24:]).model
    assert_allclose(resumed.to_numpy(), stream.partial_fit(x[24:]).model.to_numpy(), atol=1e-9)
    assert_fills(resumed, signal)


def test_a_cp_stream_takes_the_same_gaps():
    rng = np.random.default_rng(0)
    signal = np.asarray(dt.synthetic.cp((36, 20, 16), 2)[0])
    signal = signal / signal.std() + 30
    signal[:, :7, :6] = np.nan
    x = np.where(rng.random(signal.shape) < 0.1, np.nan, signal + rng.normal(0, 0.1, signal.shape))
    assert_fills(dt.OnlineCP(3).partial_fit(x[:30]).partial_fit(x[30:]).model, signal)
