import gzip
import pickle
import shutil

import dask.array as da
import numpy as np
import pytest
import scipy.io
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import dtensor as dt
from dtensor.io import Stored, as_array

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

X = np.random.default_rng(0).normal(size=(6, 5, 4))
TNS = "2 3 1 1.5\n1 1 2 -2\n2 3 1 1\n1 2 2 4e-1\n"
DENSE = np.zeros((2, 3, 2))
DENSE[1, 2, 0], DENSE[0, 0, 1], DENSE[0, 1, 1] = 2.5, -2, 0.4


def values(x):
    """Read as a worker does: through a pickled handle."""
    stored = as_array(x)
    assert isinstance(stored, Stored)
    block = pickle.loads(pickle.dumps(stored))[:]
    assert block.dtype == x.dtype
    assert_array_equal(block, np.asarray(x))
    return block


@pytest.fixture
def climate():
    xr = pytest.importorskip("xarray")
    time = np.arange("2020-01", "2020-07", dtype="M8[M]").astype("M8[ns]")
    sst = (("time", "lat", "lon"), np.where(X > 1, np.nan, X), {"units": "degC"})
    coords = {
        "time": time,
        "lat": ("lat", np.arange(5.0), {"bounds": "edges"}),
        "area": (("lat", "lon"), X[0]),
        "depth": 2.0,
    }
    bounds = {
        "edges": (("lat", "two"), np.ones((5, 2))),
        "time_bnds": (("time", "two"), X[:, 0, :2]),
    }
    return xr.Dataset({"sst": sst, **bounds}, coords)


@pytest.fixture
def tns(tmp_path):
    pytest.importorskip("sparse")

    def read(content):
        (tmp_path / "x.tns").write_bytes(content.encode() if isinstance(content, str) else content)
        return dt.open(tmp_path / "x.tns")

    return read


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f8", ">f4", ">i2", "?"])
def test_npy(tmp_path, order, dtype):
    x = (9 * X).astype(dtype, order=order)
    np.save(tmp_path / "x.npy", x)
    opened = dt.open(tmp_path / "x.npy")
    assert isinstance(opened, da.Array)
    assert_array_equal(values(opened), x)
    assert_array_equal(opened[::-1, :, [3, 0]][None, 1:], x[::-1, :, [3, 0]][None, 1:])
    assert as_array(opened).axes == ((0, 1, 2) if order == "C" else (2, 1, 0))


def test_bad_npy(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, X)
    with pytest.raises(ValueError, match="leave out variable"):
        dt.open(path, "x")
    for size in (-1, 20):
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(ValueError, match=r"x\.npy .* truncated"):
            dt.open(path)
    np.save(path, np.array([[{}]]))
    with pytest.raises(TypeError, match="pickled"):
        dt.open(path)


@pytest.mark.parametrize("options", [{}, {"zarr_format": 2}, {"shards": (4, 5, 4)}])
def test_zarr(tmp_path, options):
    x = np.maximum(X, 0)  # a plain array's fill value of 0 is a value, not a gap
    path = tmp_path / "x.zarr"
    zarr.create_array(path, data=x, chunks=(2, 5, 2), **options)
    for where in (path, path.as_uri(), shutil.make_archive(tmp_path / "x", "zip", path)):
        assert_array_equal(values(dt.open(where)), x)


def test_zarr_groups_and_urls():
    group = zarr.open_group("memory://test-open/g.zarr", mode="w")
    group.create_array("a/x", data=X)
    group.create_array("vector", data=X[0, 0])
    assert_array_equal(dt.open("memory://test-open/g.zarr"), X)
    group.create_array("y", data=-X[0])
    with pytest.raises(ValueError, match=r"several arrays: 'a/x' \(6, 5, 4\), 'y' \(5, 4\)"):
        dt.open("memory://test-open/g.zarr")
    with pytest.raises(ValueError, match=r"no array named 'z'.*'a/x'"):
        dt.open("memory://test-open/g.zarr", "z")
    assert_array_equal(dt.open("memory://test-open/g.zarr", "y"), -X[0])
    with pytest.raises(FileNotFoundError, match="no Zarr store"):
        dt.open("memory://test-open/absent.zarr")


def test_a_corrupt_chunk_names_its_store(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(2, 5, 4))
    (tmp_path / "x.zarr/c/1/0/0").write_bytes(b"damaged")
    opened = dt.open(tmp_path / "x.zarr")
    with pytest.raises(OSError, match=r"Cannot read .*x\.zarr"):
        opened.compute()


@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"_FillValue": -999.0},
        {"dtype": "i2", "scale_factor": 0.001, "add_offset": 1.0, "_FillValue": -32000},
    ],
)
@pytest.mark.parametrize("form", [2, 3, "NETCDF4", "NETCDF3_CLASSIC"])
def test_files_written_by_xarray(tmp_path, climate, form, encoding):
    path = tmp_path / "climate"
    if form in (2, 3):
        climate.to_zarr(path, zarr_format=form, encoding={"sst": encoding})
    else:
        pytest.importorskip("netCDF4")
        climate.to_netcdf(path, format=form, encoding={"sst": encoding})
    for where in (path, path / "sst") if path.is_dir() else (path,):
        x = dt.open(where)
        assert isinstance(x.data, da.Array)
        assert_allclose(values(x), climate.sst, atol=6e-4)
        assert (x.name, x.dims, x.attrs) == ("sst", climate.sst.dims, {"units": "degC"})
        assert x.coords.equals(climate.sst.coords)


def test_netcdf_groups_unwritten_entries_and_odd_times(tmp_path):
    netcdf = pytest.importorskip("netCDF4")
    pytest.importorskip("xarray")
    with netcdf.Dataset(tmp_path / "x.nc", "w") as file:
        for dim, size in zip("tyx", X.shape):
            file.createDimension(dim, size)
        time = file.createVariable("t", "f8", ("t",))
        time[:], time.units = np.arange(6), "months since 2000-01-01"
        file.createGroup("g").createVariable("v", "f8", tuple("tyx"))[:4] = X[:4]
    x = dt.open(tmp_path / "x.nc")
    assert_array_equal(values(x), np.concatenate([X[:4], np.nan * X[4:]]))
    assert_array_equal(x.coords.get("t"), np.arange(6))


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_truncated_netcdf(tmp_path, climate, form):
    pytest.importorskip("netCDF4")
    path = tmp_path / "x.nc"
    climate.to_netcdf(path, format=form)
    assert dt.open(path).shape == X.shape
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match=r"x\.nc is truncated|Cannot open .*x\.nc"):
        dt.open(path)


def test_hdf5(tmp_path):
    h5py = pytest.importorskip("h5py")
    pytest.importorskip("xarray")
    path, packed = tmp_path / "x.h5", (X * 10).astype("i2")
    with h5py.File(path, "w", userblock_size=1024) as file:
        file["plain"] = X.astype(">f8")
        file.create_dataset("unwritten", X.shape, "f4", fillvalue=3)
        file.create_dataset("g/packed", data=packed, compression="gzip").attrs.update(
            scale_factor=[0.5], add_offset=2.0, _FillValue=np.int16([1])
        )
        file["gaps"] = np.where(X > 0, 1e20, X).astype("f4")
        file["gaps"].attrs["missing_value"] = 1e20
        file["named"], file["sample"] = X, list("abcdef")
        file["sample"].make_scale()
        file["named"].dims[0].attach_scale(file["sample"])
        file["named"].dims[2].label = "band"
    with pytest.raises(ValueError, match="several arrays: 'g/packed'"):
        dt.open(path)
    assert_array_equal(values(dt.open(path, "plain")), X)
    assert_array_equal(values(dt.open(path, "unwritten")), 3)
    expected = np.where(packed == 1, np.nan, packed / 2 + 2)
    assert_array_equal(values(dt.open(path, "/g/packed")), expected)
    assert_array_equal(np.isnan(values(dt.open(path, "gaps"))), X > 0)
    named = dt.open(path, "named")
    assert named.dims == ("sample", "dim_1", "band")
    assert_array_equal(named.sel(sample="c"), X[2])


def test_mat(tmp_path):
    pytest.importorskip("sparse")
    path = tmp_path / "x.mat"
    scipy.io.savemat(path, {"s": {"cube": X, "note": "text"}, "axis": np.arange(6)})
    assert_array_equal(dt.open(path), X)
    path.write_bytes(path.read_bytes()[:400])
    with pytest.raises(ValueError, match="truncated"):
        dt.open(path)
    sptensor = {"subs": np.argwhere(DENSE) + 1.0, "vals": DENSE[DENSE != 0], "size": [2, 3, 2]}
    scipy.io.savemat(path, {"t": sptensor, "m": scipy.sparse.csc_array(DENSE[0]), "z": X * 1j})
    assert_array_equal(dt.open(path, "t").todense(), DENSE)
    assert_array_equal(dt.open(path, "m").todense(), DENSE[0])
    assert_array_equal(dt.open(path, "z"), X * 1j)


@pytest.mark.parametrize(
    "content",
    [
        TNS,
        TNS.rstrip(),
        TNS.replace("\n", "\r\n"),
        TNS.replace("\n", "\r"),
        TNS.replace(" ", "\t"),
        TNS.replace(" ", ","),
        TNS.replace(" ", ", "),
        TNS.replace(" ", ",", 3),
        TNS.replace(" ", ";") + ";;;\n",
        TNS.replace(" ", ".0e0 "),
        TNS.replace("\n", "  # a, b\n \n"),
        "\ufeff" + TNS,
        b"# caf\xe9, 2020\n% note\n\n" + TNS.encode(),
        gzip.compress(TNS.encode(), mtime=0),
        "1 2 0 2.5\n0 0 1 -2\n0 1 1 .4\n",
    ],
)
def test_tns_as_people_save_it(tns, content):
    assert_array_equal(tns(content).todense(), DENSE)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 1 1", "3 columns"),
        ("1 1 1 1 1", "5 columns"),
        ("1 x 1 1", "'x' is not a number"),
        ("1 1 1 4,5", "'4,5' is not a number"),
        ("1 1.5 1 1", "the index 1.5"),
        ("1 -1 1 1", "the index -1"),
    ],
)
def test_a_bad_tns_line_is_named(tns, monkeypatch, line, message):
    monkeypatch.setattr("dtensor.io.tns._BLOCK", 50)
    with pytest.raises(ValueError, match=f"line 43: {message}"):
        tns("# title\n\n" + TNS * 10 + line + "\n" + TNS)


def test_an_empty_value_column_is_not_a_tensor_of_lower_order(tns):
    with pytest.raises(ValueError, match=r"line 1: .* value may be missing"):
        tns("1,1,1,\n2,3,1,\n")


@pytest.mark.parametrize("stretch", [1, 10**10])
def test_tns_over_many_blocks_and_huge_shapes(tns, monkeypatch, stretch):
    monkeypatch.setattr("dtensor.io.tns._BLOCK", 200)
    rows = np.random.default_rng(0).integers(1, 6, size=(300, 4))
    rows[150:, :3] *= stretch
    expected = {}
    for *index, value in rows.tolist():
        expected[tuple(index)] = expected.get(tuple(index), 0) + value
    x = tns("".join(f"{i} {j} {k} {v}\n" for i, j, k, v in rows))
    assert x.shape == (5 * stretch,) * 3
    assert list(zip(map(tuple, (x.coords.T + 1).tolist()), x.data)) == sorted(expected.items())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.npy", pickle.dumps([1]), "pickle"),
        ("x.nc", b"<!DOCTYPE html>", "web page"),
        ("x.tif", b"II*\x00", "TIFF"),
        ("x.csv", b"a,b\n1,2\n", "text file"),
        ("x.raw", bytes(100), "binary file"),
        ("x.tns", b"", "empty file"),
    ],
)
def test_other_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        dt.open(tmp_path / name)


def test_other_paths_are_named(tmp_path):
    np.savez(tmp_path / "x.npz", cube=X)
    with pytest.raises(ValueError, match=r"\.npz archive of cube"):
        dt.open(tmp_path / "x.npz")
    with pytest.raises(ValueError, match="not a Zarr store"):
        dt.open(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        dt.open(tmp_path / "absent")
    dt.CPModel(np.ones(1), [np.ones((2, 1))] * 3).save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"saved dtensor model.*dt\.load"):
        dt.open(tmp_path / "model")


def test_mat73_sparse_matrices_and_toolbox_objects(tmp_path):
    h5py = pytest.importorskip("h5py")
    pytest.importorskip("sparse")
    path, matrix = tmp_path / "x.mat", scipy.sparse.csc_array(DENSE[0])
    fields = {"d/data": X, "d/size": [X.shape], "s/size": [DENSE.shape]}
    fields |= {"s/subs": np.argwhere(DENSE) + 1, "s/vals": DENSE[DENSE != 0][:, None]}
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in fields.items():
            file[name] = np.array(value, float).T
            file[name].attrs["MATLAB_class"] = np.bytes_("double")
        file.update({"m/data": matrix.data, "m/ir": matrix.indices, "m/jc": matrix.indptr})
        file["m"].attrs["MATLAB_sparse"] = 3
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    assert_array_equal(values(dt.open(path, "d")), X)
    assert_array_equal(dt.open(path, "s").todense(), DENSE)
    assert_array_equal(dt.open(path, "m").todense(), DENSE[0])


def test_workers_read_by_absolute_path(tmp_path, monkeypatch, climate, on_cluster):
    pytest.importorskip("netCDF4")
    with on_cluster():
        monkeypatch.chdir(tmp_path)
        np.save("x.npy", climate.sst)
        climate.to_zarr("x.zarr")
        climate.to_netcdf("x.nc")
        for name in ("x.npy", "x.zarr", "x.nc"):
            assert_array_equal(dt.open(name).compute(), climate.sst)


def test_real_files(data):
    for module in ("h5py", "netCDF4", "sparse"):
        pytest.importorskip(module)
    xr, formats = pytest.importorskip("xarray"), data / "formats"
    amino = np.load(data / "amino/amino.npy")
    for path in (data / "amino/aminoacids.mat", *formats.glob("amino*.mat")):
        assert_allclose(dt.open(path), amino, atol=1e-12)
    for variable in ("contiguous", "group/chunked_gzip"):
        assert_array_equal(values(dt.open(formats / "amino.h5", variable)), amino)
    for path in formats.glob("mat_v5/*.mat"):
        assert_array_equal(
            dt.open(path), np.arange(1.0, 25).reshape(2, 3, 4, order="F"), strict=True
        )
    cube = scipy.io.loadmat(formats / "mat_jl/v7/array.mat")["a2x2x2"]
    for path in formats.glob("mat_jl/*/array.mat"):
        assert_array_equal(dt.open(path, "a2x2x2"), cube)
    for path in formats.glob("frostt/*.tns"):
        rows = np.loadtxt(path)
        index = (rows[:, :-1] - rows[:, :-1].min()).astype(int)
        assert_array_equal(dt.open(path).todense()[tuple(index.T)], rows[:, -1])
    with pytest.raises(ValueError, match="ktensor, which is a model"):
        dt.open(formats / "ttb_text/ktensor.tns")
    pyttb, text = pytest.importorskip("pyttb"), formats / "ttb_text"
    for name in ("matrix", "tensor"):
        theirs = pyttb.import_data(str(text / f"{name}.tns"))
        assert_array_equal(dt.open(text / f"{name}.tns"), as_array(theirs))
    for name in ("sptensor", "sptensor_0_based"):
        theirs = pyttb.import_data(str(text / "sptensor.tns")).full().data
        assert_array_equal(dt.open(text / f"{name}.tns").todense(), theirs)
    for path in data.glob("climate/*.nc"):
        with xr.open_dataset(path) as dataset:
            xr.testing.assert_equal(dt.open(path).compute(), dataset.sst)
