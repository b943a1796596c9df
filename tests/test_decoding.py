"""Our values against those of each format's own reader, over seeded files."""

import contextlib
import itertools
import warnings
from pathlib import Path

import dask
import dask.array as da
import numcodecs
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import dtensor as dt
from dtensor.io import as_array

h5py, netcdf = pytest.importorskip("h5py"), pytest.importorskip("netCDF4")
xr, sparse = pytest.importorskip("xarray"), pytest.importorskip("sparse")
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

SHAPE = (6, 5, 4)
X = np.random.default_rng(0).normal(size=SHAPE)


@pytest.fixture(autouse=True)
def _in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def packed(rng, dtypes):
    """Raw values, and a random choice of the attributes that change them."""
    dtype = np.dtype(rng.choice(dtypes))
    raw = rng.integers(0 if dtype.kind == "u" else -20, 100, SHAPE).astype(dtype)
    real = np.dtype(rng.choice(["f4", "f8"])).type
    attrs = {
        "scale_factor": real(0.25),
        "add_offset": real(-3.5),
        "_FillValue": raw.flat[0],
        "missing_value": raw.flat[1 : rng.integers(2, 4)],
        "valid_range": np.array([5, 90], dtype),
        "valid_min": dtype.type(10),
        "valid_max": dtype.type(80),
        "_Unsigned": "true",
    }
    return raw, {key: value for key, value in attrs.items() if rng.random() < 0.35}


def write_netcdf(raw, attrs, form="NETCDF4", rows=slice(None), **options):
    attrs = dict(attrs)
    with netcdf.Dataset("x.nc", "w", format=form) as root:
        for dim, size in zip("abc", raw.shape):
            root.createDimension(dim, size)
        fill = attrs.pop("_FillValue", None)
        x = root.createVariable("x", raw.dtype, tuple("abc"), fill_value=fill, **options)
        x.setncatts(attrs)
        x.set_auto_maskandscale(False)
        x[rows] = raw[rows]


def read_netcdf():
    with netcdf.Dataset("x.nc") as root:
        return root["x"][:].astype(float).filled(np.nan)


@pytest.mark.parametrize("seed", range(60))
def test_netcdf(seed):
    rng = np.random.default_rng(seed)
    form = rng.choice(["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"])
    more = [] if form == "NETCDF3_CLASSIC" else ["u1", "u2", "u4", "i8"]
    raw, attrs = packed(rng, ["i1", "i2", "i4", "f4", "f8", *more])
    options = {"zlib": True, "chunksizes": (4, 2, 4)} if form == "NETCDF4" and seed % 2 else {}
    write_netcdf(raw, attrs, form, slice(0, 5), **options)
    x, expected = dt.open("x.nc"), read_netcdf()
    assert_array_equal(x, expected)
    assert_array_equal(as_array(x)[1::2, 3], expected[1::2, 3])


@pytest.mark.parametrize("seed", range(30))
def test_hdf5_and_zarr_unpack_as_netcdf4_does(seed):
    raw, attrs = packed(np.random.default_rng(seed), ["i1", "u1", "i2", "u2", "i4", "f4", "f8"])
    write_netcdf(raw, attrs)
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=raw.astype(raw.dtype.newbyteorder(">"))).attrs.update(attrs)
    plain = {key: np.asarray(value).tolist() for key, value in attrs.items()}
    zarr.create_array("x.zarr", data=raw, attributes=plain)
    assert_allclose(dt.open("x.h5"), read_netcdf(), rtol=1e-6)
    assert_allclose(dt.open("x.zarr"), read_netcdf(), rtol=1e-6)


@pytest.mark.parametrize(
    "attrs",
    [
        {"missing_value": "none"},
        {"scale_factor": "unknown", "add_offset": 1.0},
        {"scale_factor": [1.0, 2.0]},
        {"valid_range": [0.5, 1.5]},
        {"valid_range": [1, 2, 3]},
        {"valid_min": "low"},
    ],
)
def test_an_attribute_of_no_use_is_named(attrs):
    raw = (X * 9).astype("i2")
    write_netcdf(raw, attrs)
    with pytest.warns(UserWarning, match=next(iter(attrs))):
        x = dt.open("x.nc")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_array_equal(x, raw)


def test_attributes_in_another_type_than_the_values():
    write_netcdf(np.where(X > 0, 1e20, X).astype("f4"), {"missing_value": 1e20})
    assert_array_equal(np.isnan(dt.open("x.nc")), X > 0)
    write_netcdf(np.full(SHAPE, 20000, "i2"), {"scale_factor": np.int16(10), "add_offset": "1"})
    assert_array_equal(dt.open("x.nc"), 200001)


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET"])
def test_a_classic_file_that_is_mostly_header(form):
    write_netcdf(X, {f"note{n}": "long " * 70 for n in range(30)}, form)
    assert_array_equal(dt.open("x.nc"), X)
    content = Path("x.nc").read_bytes().rstrip(b"\0")  # the library pads it
    for lost in (1, 100, 900):
        Path("x.nc").write_bytes(content[:-lost])
        with pytest.raises(ValueError, match="truncated"):
            dt.open("x.nc")


def test_labels_come_from_the_nearest_group():
    with netcdf.Dataset("x.nc", "w") as root:
        run = root.createGroup("run")
        for group, dim, labels in (root, "a", [1, 2]), (root, "b", [3, 4]), (run, "a", [5, 6]):
            group.createDimension(dim, 2)
            group.createVariable(dim, "i4", (dim,))[:] = labels
        run.createVariable("site", str, ("a",))[:] = np.array(["é", "b"], object)
        root.createDimension("letters", 2)
        root.createVariable("code", "S1", ("b", "letters"))[:] = [[b"x", b"y"], [b"z", b""]]
        inner = run.createGroup("fields")
        inner.createVariable("x", "f8", ("a", "b")).coordinates = "../site /code"
        inner.createGroup("own").createDimension("b", 2)
        inner["own"].createVariable("y", "f8", ("a", "b"))
    for _ in range(3):
        x = dt.open("x.nc", "run/fields/x").compute()
    found = {name: c.values.tolist() for name, c in x.coords.items()}
    assert found == {"a": [5, 6], "b": [3, 4], "site": ["é", "b"], "code": [b"xy", b"z"]}
    assert set(dt.open("x.nc", "run/fields/own/y").coords) == {"a"}
    tree = {"/": xr.Dataset(coords={"a": [7, 8]}), "g": xr.Dataset({"x": (["a", "b"], X[0, :2])})}
    xr.DataTree.from_dict(tree).to_zarr("x.zarr")
    for path in ("x.zarr", "x.zarr/g/x"):
        assert_array_equal(dt.open(path).a, [7, 8])


@pytest.mark.parametrize("seed", range(20))
def test_hdf5(seed):
    rng = np.random.default_rng(seed)
    dtype = rng.choice(list("<>")) + rng.choice(["i2", "u4", "f2", "f4", "f8"])
    options = [{}, {"chunks": (4, 2, 3)}, {"compression": "lzf"}, {"fletcher32": True}][seed % 4]
    with h5py.File("x.h5", "w", userblock_size=512 * (seed % 3)) as file:
        x = file.create_dataset("x", SHAPE, dtype, fillvalue=3, **options)
        x[: seed % 7] = abs(X[: seed % 7]) * 50
        expected = x[:]
        assert_array_equal(dt.open("x.h5"), expected)  # while it is open for writing
    assert_array_equal(dt.open("x.h5"), expected)


@pytest.mark.parametrize(
    "codec",
    [
        numcodecs.FixedScaleOffset(offset=1e9, scale=10, dtype="<f8", astype="<i2"),
        numcodecs.Quantize(1, "<f8"),
        numcodecs.Delta("<f8"),
        numcodecs.BitRound(30),
    ],
)
def test_zarr_filters(codec):
    array = zarr.create_array("x.zarr", data=1e9 + 9 * X, filters=[codec], zarr_format=2)
    assert_array_equal(dt.open("x.zarr"), array[:])


def test_zarrs_default_fill_value_is_no_gap():
    group, counts = zarr.open_group("x.zarr", zarr_format=2), (X > 0).astype("i4")
    group.create_array("x", data=counts, attributes={"_ARRAY_DIMENSIONS": list("abc")})
    group.create_array("a", data=np.arange(6), attributes={"_ARRAY_DIMENSIONS": ["a"]})
    with pytest.warns(UserWarning, match="zeros are read as values"):
        x = dt.open("x.zarr")
    assert_array_equal(x, counts)
    assert_array_equal(x.a, np.arange(6))


@pytest.mark.parametrize("dtype", ["f8", "f4", "i2", "u1", "?"])
def test_mat5(dtype):
    x = abs(X * 9).astype(dtype)
    slices, grid, ragged = np.empty((1, 4), object), np.empty((5, 4), object), np.empty(2, object)
    records = np.empty((1, 4), [("eem", object)])
    for j, k in itertools.product(range(5), range(4)):
        slices[0, k] = records["eem"][0, k] = x[..., k]
        grid[j, k] = x[:, j, k, None]
    ragged[:] = x, "note"
    content = {"x": x, "s": {"t": {"x": x}}, "slices": slices, "grid": grid, "ragged": ragged}
    scipy.io.savemat("x.mat", content | {"records": records}, do_compression=dtype == "f8")
    expected = scipy.io.loadmat("x.mat", mat_dtype=True)["x"]
    for name in ("x", "s/t/x", "slices", "ragged/1", "records/eem"):
        assert_array_equal(dt.open("x.mat", name), expected, strict=True)
    assert_array_equal(dt.open("x.mat", "grid")[:, 0], expected)
    with pytest.raises(ValueError, match="cell array"):
        dt.open("x.mat", "ragged")


def test_the_files_of_scipys_own_tests():
    """MATLAB wrote them. Each opens, or is refused in so many words."""
    opened = 0
    for path in Path(scipy.io.matlab.__file__).parent.glob("tests/data/*.mat"):
        with contextlib.suppress(ValueError):
            opened += len(dt.open(path).shape) >= 2
    assert opened or not any(Path(scipy.io.matlab.__file__).parent.glob("tests/data/*.mat"))


def test_mat73_cells_and_incomplete_sptensors():
    def put(name, value, kind="double"):
        file[name] = np.asarray(value).T
        file[name].attrs["MATLAB_class"] = np.bytes_(kind)
        return file[name].ref

    with h5py.File("x.mat", "w", userblock_size=512) as file:
        refs = [put(f"#refs#/{k}", X[..., k]) for k in range(4)]
        put("cells", np.array([refs], h5py.ref_dtype), "cell")
        put("s/subs", [[1.0, 2], [2, 1]])
        put("s/vals", [[5.0], [0]])
        put("s/size", [[2.0, 2]])
        put("s/type", np.array([list(b"incomplete")], "u2"), "char")
        put("when", np.ones((1, 6), "u4"), "datetime")
    with open("x.mat", "r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file")
    assert_array_equal(dt.open("x.mat", "cells"), X)
    assert_array_equal(dt.open("x.mat", "s").todense(), [[np.nan, 5], [0, np.nan]])
    with pytest.raises(ValueError, match="MATLAB datetime object"):
        dt.open("x.mat", "when")


@pytest.mark.parametrize(
    "header",
    ["3\n4 4 5", "3 2\n4 4 5", "# c\n3\n\n4 4 5\n2", "4 4 5", "sptensor\n3 \n4 4 5 \n2 "],
)
def test_tns_under_a_header(header):
    expected = np.zeros((4, 4, 5))
    expected[0, 0, 0], expected[1, 2, 1] = 1.5, 2
    Path("x.tns").write_text(f"{header}\n1 1 1 1.5\n2 3 2 2\n")
    assert_array_equal(dt.open("x.tns").todense(), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("3\n2 2 2\n1 1 3 1.5\n", r"sizes \(2, 2, 2\)"),
        ("sptensor\n2\n2 2\n3\n1 1 1\n", "header says 3"),
        ("tensor\n2\n2 2\n1\n2\n3\n", "needs 4"),
        ("#N/A 1 1 2\n1 2 1 3\n", "line 1: '#N/A'"),
        ("\t3\t3\t3\n1\t2\t1\t3\n", "line 1: a column is empty"),
        ("tensor\n3\n2 2\n", "line with the order"),
        ("4 4 5 2\n1 1 1 1.5\n2 3 2 2.5\n", "or the sizes"),
        ("1\t1\t1\t\n2\t3\t4\t\n", "value may be missing"),
    ],
)
def test_tns_that_contradicts_itself(content, message):
    Path("x.tns").write_text(content)
    with pytest.raises(ValueError, match=message):
        dt.open("x.tns")


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "dia", "lil", "dok", "bsr"])
def test_scipy_sparse(form):
    matrix = scipy.sparse.coo_array(([1.0, 2, 3, 4], ([3, 0, 3, 5], [1, 2, 1, 7])), (6, 8))
    x, dense = matrix.asformat(form), matrix.toarray()
    assert_array_equal(as_array(x).todense(), dense)
    if form == "csr":
        chunks = da.from_array(dense, (3, 4)).map_blocks(scipy.sparse.csr_matrix)
        assert_array_equal(as_array(chunks).compute().todense(), dense)


def test_pyttb():
    pyttb = pytest.importorskip("pyttb")
    x = pyttb.tensor(np.maximum(X, 0))
    assert_array_equal(as_array(x), x.data)
    assert_array_equal(as_array(x.to_sptensor()).todense(), x.data)
    assert as_array(pyttb.sptensor(shape=SHAPE)).shape == SHAPE
    with pytest.raises(TypeError, match="pyttb ktensor"):
        dt.cp(dt.cp(x, 1).to_pyttb(), 1)


def test_chunks_of_several_types():
    parts = [np.ones((5, 4), "u1"), X[1].astype("f4"), sparse.COO(X[2]), *X[3:]]
    x = da.concatenate([da.from_delayed(dask.delayed(p[None]), (1, 5, 4), float) for p in parts])
    expected = [parts[0], parts[1], *X[2:]]
    assert_allclose(dt.tucker(x, SHAPE).to_numpy(), expected, atol=1e-12)
