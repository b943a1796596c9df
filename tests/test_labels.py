import datetime
import json

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

from dtensor.formats.labels import labels_of
from dtensor.models import CPModel, TuckerModel, load

xr = pytest.importorskip("xarray")
pd = pytest.importorskip("pandas")
pytest.importorskip("cftime")

N = 20
COORDS = {
    "floats": np.r_[np.nan, np.arange(N - 1)].astype(">f4"),
    "datetimes": pd.date_range("2020-01-01", periods=N, freq="1ns"),
    "zoned": pd.date_range("2020-03-20", periods=N, tz="Europe/Oslo"),
    "timedeltas": pd.to_timedelta(np.arange(N), "h"),
    "periods": pd.period_range("2020-01", periods=N, freq="M"),
    "noleap": xr.date_range("0001-02-20", periods=N, calendar="noleap", use_cftime=True),
    "360_day": xr.date_range("2000-02-20", periods=N, calendar="360_day", use_cftime=True),
    "dates": [datetime.date(2020, 1, day + 1) for day in range(N)],
    "strings": [f"ø<{i}>" for i in range(N)],
    "objects": np.array([f"s{i}" for i in range(N)], object),
    "bytes": [b"\xff%d" % i for i in range(N)],
    "bins": pd.interval_range(0, N),
}


def labelled_model(x):
    rng = np.random.default_rng(0)
    model = CPModel([2, 1], [rng.random((n, 2)) for n in x.shape], labels=labels_of(x))
    return model, x.copy(data=model.to_numpy())


def field(rows=COORDS["datetimes"]):
    coords = {
        "row": rows,
        "lat": ("lat", [1.5, 2.5, 3.5], {"units": "degrees_north"}),
        "zone": ("lat", ["a", "b", "c"]),
        "area": (("lat", "col"), np.arange(12).reshape(3, 4)),
        "height": 2.0,
    }
    attrs = {
        "units": "K",
        "scale": np.float32(0.1),
        "range": np.array([0, 9], "i2"),
        "$type": {1: ()},
    }
    return xr.DataArray(np.zeros((N, 3, 4)), coords, ("row", "lat", "col"), "sst", attrs)


@pytest.mark.parametrize("kind", COORDS)
def test_labels_survive_saving(kind, tmp_path):
    model, expected = labelled_model(field(COORDS[kind]))
    model.save(tmp_path / "m")
    json.loads((tmp_path / "m" / "zarr.json").read_text(), parse_constant=pytest.fail)
    actual = load(tmp_path / "m").to_xarray()
    assert isinstance(actual.data, da.Array)
    assert_allclose(actual, expected)
    xr.testing.assert_identical(actual.copy(data=expected.data), expected)
    assert type(actual.attrs["scale"]) is np.float32
    assert type(actual.indexes["row"][0]) is type(expected.indexes["row"][0])


def test_stacked_dimensions_unstack_again(tmp_path):
    model, expected = labelled_model(field().drop_vars("area").stack(cell=("row", "lat")))
    model.save(tmp_path / "m")
    loaded = load(tmp_path / "m")
    xr.testing.assert_allclose(loaded.to_xarray().unstack(), expected.unstack())
    assert loaded.factor("cell").unstack().sizes == {"component": 2, "row": N, "lat": 3}


def test_unknown_attribute_types_are_saved_as_text(tmp_path):
    model, _ = labelled_model(field().assign_attrs(odd=range(3)))
    with pytest.warns(UserWarning, match="range are saved as text"):
        model.save(tmp_path / "m")
    assert load(tmp_path / "m").labels.attrs["odd"] == "range(0, 3)"


def test_labelled_factors():
    model, _ = labelled_model(field())
    factor = model.factor("lat")
    assert factor.dims == ("lat", "component")
    assert set(factor.coords) == {"lat", "zone", "height", "component"}
    assert factor.sel(lat=2.5, component=1) == model.factors[1][1, 1]
    xr.testing.assert_identical(factor, model.factor(-2))
    assert model.to_xarray({"row": 8}).chunksizes["row"] == (8, 8, 4)
    with pytest.raises(ValueError, match="no mode 'lon'"):
        model.factor("lon")


def test_models_without_labels_get_default_names():
    model = TuckerModel(np.ones((2, 3)), [np.ones((4, 2)), None])
    assert (model.to_xarray().dims, model.to_xarray().name) == (("dim_0", "dim_1"), None)
    with pytest.raises(ValueError, match="uncompressed"):
        model.factor(1)


def test_taking_labels_reads_no_values():
    lazy = da.zeros((2, 2)).map_blocks(lambda _: pytest.fail("read"), meta=np.empty((0, 0)))
    assert labels_of(xr.DataArray(lazy, dims=("a", "b"))).dims == ("a", "b")
    assert labels_of(lazy) is None


def test_data_is_matched_by_dimension_name():
    model, x = labelled_model(xr.DataArray(np.zeros((3, 3, 3)), dims=("a", "b", "c")))
    assert_allclose(model.residual(x.transpose("c", "a", "b")), 0, atol=1e-14)
