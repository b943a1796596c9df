"""Lists of files, and globs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dtensor as dt

X = np.random.default_rng(0).normal(size=(12, 5, 4))


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def x():
    xr = pytest.importorskip("xarray")
    pytest.importorskip("netCDF4")
    days = np.datetime64("2020-01-01", "ns") + np.arange(12) * np.timedelta64(1, "D")
    coords = {"time": days, "lat": np.arange(5.0), "lon": np.arange(4.0)}
    return xr.DataArray(X, coords, name="t", attrs={"units": "K"})


def test_plain_arrays_are_stacked_in_the_order_of_their_numbers():
    for n, plane in enumerate(X):
        np.save(f"slice{n}.npy", plane)
    assert_array_equal(dt.open("slice*.npy"), X)
    assert_array_equal(dt.open(["slice3.npy", "slice1.npy"]), X[[3, 1]])
    assert_array_equal(dt.open("slice*.npy", along=1), np.hstack(X))
    model = dt.tucker("slice*.npy", 2)
    assert model.score([f"slice{n}.npy" for n in range(12)]) == pytest.approx(model.score(X))


def test_a_name_that_exists_is_no_glob():
    np.save("x[1].npy", X)
    assert_array_equal(dt.open("x[1].npy"), X)
    with pytest.raises(FileNotFoundError, match="No file matches"):
        dt.open("y*.npy")


def test_plain_arrays_of_other_shapes_are_refused():
    np.save("a.npy", X[:5])
    np.save("b.npy", X[5:])
    with pytest.raises(ValueError, match=r"b.npy has shape \(7, 5, 4\).*along="):
        dt.open("?.npy")
    assert_array_equal(dt.open("?.npy", along=0), X)


def test_labelled_files_are_joined_in_the_order_of_their_labels(x):
    for name, part in {"jan": x[:5], "feb": x[5:6], "mar": x[6:].transpose()}.items():
        part.to_netcdf(f"{name}.nc")
    joined = dt.open("*.nc")
    assert joined.chunks is not None
    assert joined.identical(x)


def test_single_labels_become_a_dimension(x):
    for n, plane in enumerate(x[::-1]):
        plane.to_netcdf(f"{n}.nc")
    assert dt.open("*.nc").identical(x)


def test_files_with_the_same_labels_need_a_name_to_stack_under(x):
    x.to_netcdf("a.nc")
    x.copy(data=-X).to_netcdf("b.nc")
    with pytest.raises(ValueError, match="same labels"):
        dt.open("*.nc")
    assert_array_equal(dt.open("*.nc", along="member").sel(member=1), -X)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[4:], "overlap"),
        (lambda x: x[5:].assign_attrs(units="degC"), "'K'.*'degC'"),
        (lambda x: x[5:].assign_coords(lat=x.lat + 1), "'time' and 'lat'"),
        (lambda x: x[5:].rename(lat="y"), "do not match"),
    ],
)
def test_files_that_do_not_fit_together_are_refused(x, change, message):
    x[:5].to_netcdf("a.nc")
    change(x).to_netcdf("b.nc")
    with pytest.raises(ValueError, match=message):
        dt.open(["a.nc", "b.nc"])
