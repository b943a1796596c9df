"""Labelled data is matched with a model, or refused, in every call."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dtensor as dt
from dtensor.formats.labels import labels_of
from dtensor.formats.matching import matched_factor, matched_model

xr, pd = pytest.importorskip("xarray"), pytest.importorskip("pandas")
pytest.importorskip("cftime")

RNG = np.random.default_rng(0)
FACTORS = [RNG.normal(size=(n, 2)) for n in (6, 5, 5)]
VALUES = np.einsum("ir,jr,kr->ijk", *FACTORS)
SHUFFLE = [3, 0, 4, 1, 2]
DAYS = pd.date_range("2020-01-01", periods=5)
TENTHS = np.arange(5) * 0.1
LEVELS = pd.MultiIndex.from_arrays([list("aabbc"), TENTHS], names=["u", "v"])

SAME = {
    "float32": (TENTHS, TENTHS.astype("f4")),
    "widened": (TENTHS.astype("f4").astype("f8"), TENTHS),
    "linspace": (TENTHS, np.array([0, 0.1, 0.2, 0.3, 0.4])),
    "integers": (np.arange(5), np.arange(5.0).astype(">f4")),
    "big-endian": (np.arange(5).astype(">i4"), np.arange(5)),
    "digits": (np.arange(5), list("01234")),
    "bytes": (list("abcde"), np.array(list("abcde"), "S")),
    "categories": (list("abcde"), pd.Categorical(list("abcde"), list("edcba"))),
    "units": (DAYS.as_unit("ns"), DAYS.as_unit("s")),
    "dates": (DAYS, DAYS.date),
    "iso": (DAYS, [str(day) for day in DAYS.date]),
    "cftime": (xr.date_range("2020-01-01", periods=5, use_cftime=True), DAYS),
    "zones": (DAYS.tz_localize("UTC"), DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo")),
}
DIFFERENT = {
    "shifted": (TENTHS, TENTHS + 0.01),
    "convention": (np.arange(5) * 72.0, np.arange(5) * 72.0 - 144),
    "seconds": (1.7e9 + np.arange(5) * 1e5, 1.7e9 + np.arange(5) * 1e5 + 1),
    "collapsed": (2**60 + np.arange(5), np.full(5, 2.0**60)),
    "repeated": (list("abcde"), list("aacde")),
    "naive": (DAYS, DAYS.tz_localize("UTC")),
    "numbers": (DAYS, np.arange(5)),
    "words": (np.arange(5), list("abcde")),
}


def field(labels):
    return xr.DataArray(VALUES, {"lat": ("lat", labels)}, ("time", "lat", "lon"))


def fitted(x):
    return dt.CPModel(np.ones(2), FACTORS, labels=labels_of(x))


def calls(x):
    cp = fitted(x)
    tucker = dt.TuckerModel(np.eye(2)[:, None] * np.eye(2), FACTORS, labels=cp.labels)
    return {
        "score": cp.score,
        "residual": lambda new: cp.residual(new).compute(),
        "slice_errors": lambda new: cp.slice_errors(new, "lat"),
        "core_consistency": cp.core_consistency,
        "refit_core": lambda new: tucker.refit_core(new).to_numpy(),
        "stream": lambda new: dt.OnlineTucker(2).partial_fit(x).partial_fit(new).model.to_numpy(),
        "transform": lambda new: cp.transform(new, "time"),
    }


@pytest.mark.parametrize("kind", SAME)
def test_the_same_labels_in_another_type_and_order(kind):
    x, other = map(field, SAME[kind])
    for name, call in calls(x).items():
        for new in (other, other.isel(lat=SHUFFLE).T):
            assert_allclose(call(new), call(x), atol=1e-7, err_msg=name)
    places = {"time": [1] * 5, "lat": SAME[kind][1], "lon": [2] * 5}
    assert_allclose(fitted(x).at(places), VALUES[1, :, 2])


@pytest.mark.parametrize("kind", DIFFERENT)
def test_other_labels_are_refused(kind):
    x, other = map(field, DIFFERENT[kind])
    for name, call in calls(x).items():
        if name != "transform" or kind not in ("repeated", "collapsed"):  # it takes replicates
            with pytest.raises(ValueError, match="'lat'"):
                call(other)
    with pytest.raises(ValueError, match="'lat'"):
        dt.factor_match_score(fitted(x), fitted(other))
    assert fitted(x).score(other.data) < 1e-7


def test_dimension_names():
    x = field(TENTHS)
    for call in calls(x).values():
        with pytest.raises(ValueError, match="Rename"):
            call(x.rename(lat="y", lon="x"))
    assert fitted(x).score(xr.DataArray(VALUES)) < 1e-7


def test_labels_that_are_no_plain_index():
    bare = xr.DataArray(VALUES, dims=("time", "lat", "lon"))
    stacked = bare.assign_coords(xr.Coordinates.from_pandas_multiindex(LEVELS, "lat"))
    named = bare.assign_coords(site=("lat", list("abcde")))
    for x in (stacked, named):
        assert fitted(x).score(x.isel(lat=SHUFFLE)) < 1e-7
    grid = bare.assign_coords(y=(("lat", "lon"), VALUES[0]))
    assert fitted(grid).score(grid.T) < 1e-7
    with pytest.raises(ValueError, match="'y' differs"):
        fitted(grid).score(grid[:, ::-1])
    twice = field(list("aabbc"))
    assert fitted(twice).score(twice) < 1e-7
    with pytest.raises(ValueError, match="repeat"):
        fitted(twice).score(twice[:, ::-1])


def test_models_and_factors_follow_the_labels_of_the_data():
    x = field(TENTHS)
    new = x.isel(lat=SHUFFLE).transpose("lon", "time", "lat")
    cp, tucker, labels = fitted(x), dt.tucker(x, (2, None, 2)), labels_of(new)
    assert_allclose(dt.CPModel(*matched_model(cp, labels)).to_numpy(), new)
    assert_allclose(dt.TuckerModel(*matched_model(tucker, labels)).to_numpy(), new, atol=1e-12)
    factors = [cp.factor(mode) for mode in range(3)]
    assert_allclose(dt.CPModel([1, 1], matched_model(factors, labels)).to_numpy(), new)
    for factor in (factors[1], factors[1].T, factors[1].to_pandas()):
        assert_array_equal(matched_factor(factor, labels, 2), FACTORS[1][SHUFFLE])
    with pytest.raises(ValueError, match="dimensions"):
        matched_factor(factors[1], labels, 0)
    assert dt.factor_match_score(cp, dt.cp(new, 2)) > 0.999
    assert dt.factor_match_score(dt.cp(new, 2), (None, factors)) > 0.999


def test_init_and_fixed_are_matched_by_their_labels():
    x = field(TENTHS)
    new, cp = x.isel(lat=SHUFFLE).transpose("lon", "time", "lat"), fitted(x)
    once = {"max_sweeps": 1, "callback": bool}
    assert dt.cp(new, 2, init=cp, method="als", **once).error < 1e-7
    assert dt.tucker(new, 2, init=dt.tucker(x, 2), method="hooi", **once).error < 1e-7
    for given in {"fixed": {"lat": cp.factor("lat")}}, {"init": cp, "fixed": "lat"}:
        kept = FACTORS[1][SHUFFLE] / np.linalg.norm(FACTORS[1], axis=0)
        assert_allclose(dt.cp(new, 2, **given).factor("lat"), kept)


def test_init_and_fixed_with_other_labels_are_refused():
    x, other = field(TENTHS), field(TENTHS + 7)
    for call, given in [
        (dt.cp, {"init": fitted(x)}),
        (dt.cp, {"fixed": {"lat": fitted(x).factor("lat")}}),
        (dt.tucker, {"init": dt.tucker(x, 2)}),
    ]:
        with pytest.raises(ValueError, match="coordinate 'lat' differs"):
            call(other, 2, **given)


def test_a_stream_keeps_the_type_of_its_labels():
    x = field(DAYS)
    stream = dt.OnlineTucker(2).partial_fit(x[:, :3])
    with pytest.raises(ValueError, match="holds numbers"):
        stream.partial_fit(field(np.arange(5))[:, 3:], "lat")
    stream.partial_fit(field(DAYS.date)[:, 3:], "lat")
    assert stream.model.to_xarray().indexes["lat"].equals(DAYS)


def test_a_dataframe_keeps_its_labels(tmp_path):
    table = pd.DataFrame(VALUES[..., 0], pd.Index(list("abcdef"), name="sample"), DAYS)
    dt.tucker(table, 2).save(tmp_path / "model")
    model = dt.load(tmp_path / "model")
    assert model.factor("sample")["sample"].values.tolist() == list("abcdef")
    assert model.score(table.iloc[::-1, SHUFFLE].astype("Float64")) < 1e-7
    assert_allclose(model.transform(table.iloc[2, SHUFFLE])[0], model.factors[0][2])
    for long in (table.stack(), table.stack().to_frame(), table.reset_index()):
        with pytest.raises((TypeError, ValueError), match="from_frame"):
            dt.cp(long, 1)


@pytest.mark.parametrize("mode", range(4))
def test_a_mode_of_length_one_leaves_core_consistency_alone(mode):
    noisy = VALUES + 0.3 * np.random.default_rng(1).normal(size=VALUES.shape)
    row = np.array([[2.0, -0.5]])
    padded = dt.CPModel(1 / row[0], [*FACTORS[:mode], row, *FACTORS[mode:]])
    expected = dt.CPModel([1, 1], FACTORS).core_consistency(noisy)
    assert padded.core_consistency(np.expand_dims(noisy, mode)) == pytest.approx(expected)
