"""Parts of a model, chosen through xarray, and the chunks of its lazy arrays."""

import math

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose
from oracles import peak_bytes

import dtensor as dt
from dtensor.formats.labels import labels_of

xr = pytest.importorskip("xarray")


def points(*values, dim="station"):
    return xr.DataArray(list(values), dims=dim)


@pytest.fixture(scope="module", params=["tucker", "cp"])
def model(request):
    rng, shape = np.random.default_rng(0), (6, 3, 5, 4)
    coords = {
        "time": xr.date_range("2000", periods=6, freq="MS"),
        "depth": ["a", "b", "c"],
        "lat": [40.0, 20, 0, -20, -40],
        "area": (("lat", "lon"), rng.random((5, 4))),
    }
    attrs = {"units": "K", "valid_range": [0, 1]}
    x = xr.DataArray(np.zeros(shape), coords, ("time", "depth", "lat", "lon"), "t", attrs)
    factors = [rng.normal(size=(n, 2)) for n in shape]
    context = {
        "labels": labels_of(x),
        "unobserved": [rng.random((1, 1, 5, 4)) < 0.2],
        "preprocessing": dt.Preprocessing((0,), (), rng.normal(size=(1, 3, 5, 4))),
    }
    if request.param == "cp":
        return dt.CPModel([2, 1], factors, **context)
    return dt.TuckerModel(
        rng.normal(size=(2, 3, 2, 2)), [factors[0], None, *factors[2:]], **context
    )


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("sel", {}),
        ("sel", {"lat": 0, "lon": 1}),
        ("sel", {"time": "2000-03-01", "depth": "b", "lat": 20, "lon": 0, "drop": True}),
        ("sel", {"time": slice("2000-02", "2000-04"), "depth": ["c", "a"], "lat": [0, 0]}),
        ("sel", {"lat": 17, "method": "nearest"}),
        ("sel", {"lat": slice(0, 10)}),
        ("isel", {"time": slice(None, None, -2), "lon": [True, False, True, True]}),
        ("isel", {"time": 1, "lat": points(0, 4, 2), "lon": points(3, 3, -1)}),
        ("isel", {"depth": points(0, 2), "lat": 1, "lon": points(3, 1)}),
        ("isel", {"time": points(0, 2), "lon": points(3, 1, 1, dim="other")}),
        ("isel", {"lat": xr.DataArray([[0, 1], [4, 2]], dims=("u", "v"))}),
        ("isel", {"lat": points(0, 1, 4, dim="depth")}),
    ],
)
def test_selections_are_those_of_xarray(model, method, arguments):
    lazy = model.to_xarray({"time": 4, "lat": 2})
    expected = getattr(lazy.copy(data=model.to_numpy()), method)(**arguments)
    for actual in getattr(model, method)(**arguments), getattr(lazy, method)(**arguments):
        assert_allclose(actual.values, expected.values, strict=True)
        xr.testing.assert_identical(actual.copy(data=expected.data), expected)
    assert expected.attrs == {"units": "K"}


def test_an_unknown_label_is_named(model):
    with pytest.raises(KeyError, match="lat"):
        model.sel(lat=7)


def test_only_what_is_selected_is_computed():
    rng = np.random.default_rng(0)
    model = dt.TuckerModel(np.ones((3, 3, 3)), [rng.random((n, 3)) for n in (2000, 300, 400)])
    lazy, stations = model.to_xarray(), points(*range(20))
    calls = [
        lambda: model.sel(dim_1=5, dim_2=7),
        lambda: model.isel(dim_1=[5, 200], dim_2=[7, 1]),
        lambda: model.isel(dim_1=stations, dim_2=stations),
        lambda: lazy.sel(dim_1=5, dim_2=7).values,
        lambda: lazy[10:900:2, 5, 10:20].mean().values,
    ]
    for call in calls:
        call()
        assert peak_bytes(call) < 3e6  # a chunk has over 100 MB


def test_a_lazy_model_mixes_with_other_lazy_data(model, on_cluster):
    lazy = model.to_xarray(3)
    both = xr.Dataset({"model": lazy, "twice": (2 * lazy.compute()).chunk(2)})
    with on_cluster():
        both = both.compute()
    assert_allclose(both["twice"], 2 * both["model"])


def test_a_residual_has_chunks_near_those_of_its_data(tmp_path):
    shape = (800, 600, 800)
    store = zarr.create_array(tmp_path / "x", shape=shape, chunks=(50, 100, 100), dtype="u1")
    model = dt.CPModel([1.0], [np.ones((n, 1)) for n in shape])
    for x in store, tmp_path / "x", dt.open(tmp_path / "x"):
        chunk = model.residual(x).chunksize
        assert 8 * math.prod(chunk) <= 2**25
        assert not np.any(np.mod(chunk, store.chunks))
    given = model.to_dask(100)
    assert model.residual(given).chunks == given.chunks
