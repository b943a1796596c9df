import os
import pickle
import subprocess
import sys
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from dtensor.io import Stored, as_array, as_dask

X = np.random.default_rng(0).normal(size=(12, 20, 30))
REGIONS = [
    np.s_[:, :, :],
    np.s_[3:9, 19:, 4:99],
    np.s_[2:2],
    np.s_[::-2, 3, 1::4],
    np.s_[-1, 0, 2],
]


def check(x, expected):
    stored = as_array(x)
    assert isinstance(stored, Stored)
    assert (stored.shape, stored.dtype) == (expected.shape, expected.dtype)
    blob = pickle.dumps(stored)
    assert len(blob) < 6000
    for region in REGIONS:
        assert_array_equal(pickle.loads(blob)[region], expected[region], strict=True)
        assert_array_equal(as_dask(x, chunks=7)[region].compute(), expected[region])
    return stored


def run(code, cwd, stdin=None):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, input=stdin, cwd=cwd, env=env, capture_output=True)


def read_elsewhere(stored, tmp_path):
    (tmp_path / "elsewhere").mkdir(exist_ok=True)
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[:].sum())"
    return run(code, tmp_path / "elsewhere", pickle.dumps(stored))


def test_arrays_in_memory_are_not_copied():
    masked = np.ma.masked_less(X, 0)
    assert as_array(X) is X
    assert as_array(masked) is masked
    assert_array_equal(as_array([[1, 2], [3, 4]]), [[1, 2], [3, 4]])
    assert_array_equal(as_array(list(masked)).mask, masked.mask)
    assert_array_equal(as_dask(masked, 5).compute().mask, masked.mask)
    big = np.ones((100, 100, 100))
    tracemalloc.start()
    lazy = as_dask(big, chunks=50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < big.nbytes / 10
    assert lazy.sum().compute() == big.size


def test_an_ndarray_imports_no_other_library(tmp_path):
    code = (
        "import sys, numpy, dtensor.io; dtensor.io.as_array(numpy.ones((2, 2)));"
        "print({'zarr', 'xarray', 'h5py', 'sparse', 'dask', 'pandas'} & set(sys.modules))"
    )
    assert run(code, tmp_path).stdout.strip() == b"set()"


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "view", [lambda x: x, np.asarray, lambda x: x[2:, ::-1, 5::2], lambda x: x.transpose(1, 2, 0)]
)
def test_memmaps_and_their_views(tmp_path, order, view):
    values = X.astype(">f4", order=order)
    np.save(tmp_path / "x.npy", values)
    mapped = view(np.load(tmp_path / "x.npy", mmap_mode="r"))
    stored = as_array(mapped)
    assert stored.chunks is None
    assert stored.axes == tuple(np.argsort(-np.abs(mapped.strides)))
    assert len(pickle.dumps(stored)) < 1000
    for region in REGIONS:
        assert_array_equal(stored[region], view(values)[region])


def test_a_memmap_that_differs_from_its_file_stays_in_memory(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, X)
    private, shared = np.load(path, mmap_mode="c"), np.load(path, mmap_mode="r")
    private[0] = 7
    assert_array_equal(as_array(private)[0], 7)
    assert type(as_array(shared * 2)) is np.ndarray
    path.unlink()
    assert type(as_array(shared)) is np.ndarray
    if sys.platform == "linux":
        np.save(path, -X)
        assert_array_equal(as_array(shared)[:], X)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_reading_a_memmap_leaves_nothing_resident(tmp_path):
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")

    stored = as_array(np.memmap(tmp_path / "x", "f8", "w+", shape=(16, 1000, 1000)))
    before = resident()
    assert sum(stored[i : i + 1].sum() for i in range(16)) == 0
    assert resident() - before < 20e6


@pytest.mark.parametrize(
    ("options", "chunks", "axes"),
    [
        ({}, (3, 5, 10), (0, 1, 2)),
        ({"shards": (6, 10, 10)}, (6, 10, 10), (0, 1, 2)),
        ({"zarr_format": 2, "order": "F"}, (3, 5, 10), (2, 1, 0)),
    ],
)
def test_zarr(tmp_path, monkeypatch, options, chunks, axes):
    monkeypatch.chdir(tmp_path)
    z = zarr.create_array("x.zarr", shape=X.shape, dtype="f8", chunks=(3, 5, 10), **options)
    z[:] = X
    for x in (da.from_zarr(z), da.from_array(z, inline_array=True), da.from_zarr("x.zarr")):
        assert as_array(x).chunks == chunks
    stored = check(z, X)
    assert (stored.chunks, stored.axes) == (chunks, axes)
    with dask.config.set({"array.chunk-size": "15kB"}):
        lazy = as_dask(z)
    assert lazy.npartitions > 1
    assert not np.any(np.mod(lazy.chunksize, chunks))
    monkeypatch.chdir(tmp_path.parent)
    assert_array_equal(stored[:], X)


def test_a_dask_array_that_computes_is_left_alone():
    z = zarr.create_array({}, data=X, chunks=(3, 5, 10))
    changed = da.from_zarr(z)
    changed[0] = 1
    doubled = da.from_array(z, getitem=lambda a, key, **_: 2 * a[key])
    for x in (changed, doubled, da.from_zarr(z) + 1, da.from_zarr(z)[::-1], da.from_zarr(z).T):
        assert as_array(x) is x
        assert as_dask(x) is x


def test_h5py_in_another_process(tmp_path, monkeypatch):
    h5py = pytest.importorskip("h5py")
    monkeypatch.chdir(tmp_path)
    with h5py.File("x.h5", "w") as file:
        stored = check(file.create_dataset("g/x", data=X, chunks=(3, 5, 10)), X)
        assert stored.chunks == (3, 5, 10)
        assert float(read_elsewhere(stored, tmp_path).stdout) == pytest.approx(X.sum())
    assert_array_equal(stored[:], X)
    with h5py.File("latest.h5", "w", libver="latest") as file:
        stored = as_array(file.create_dataset("x", data=X))
        assert b"is open for writing" in read_elsewhere(stored, tmp_path).stderr
    with h5py.File("x.h5.tmp", "w", driver="core", backing_store=False) as file:
        stored = as_array(file.create_dataset("x", data=X))
        assert_array_equal(stored[:], X)
        with pytest.raises(OSError, match="cannot be opened again by name"):
            pickle.loads(pickle.dumps(stored))[:]


def test_xarray_stays_lazy(tmp_path, monkeypatch):
    xr = pytest.importorskip("xarray")
    pytest.importorskip("netCDF4")
    monkeypatch.chdir(tmp_path)
    labelled = xr.DataArray(X, dims=["a", "b", "c"], name="x")
    assert as_array(labelled) is X
    assert isinstance(as_array(labelled.chunk(a=5)), da.Array)
    labelled.to_netcdf("x.nc", encoding={"x": {"chunksizes": (3, 5, 10)}})
    with xr.open_dataset("x.nc") as dataset:
        stored = check(dataset.x, X)
        assert stored.chunks == (3, 5, 10)
        assert as_array(dataset.x.transpose("c", "a", "b")).axes == (1, 2, 0)
        assert not dataset.x.variable._in_memory
        assert float(read_elsewhere(stored, tmp_path).stdout) == pytest.approx(X.sum())


def test_sparse_stays_sparse():
    sparse = pytest.importorskip("sparse")
    x = sparse.COO([[0, 5], [1, 9], [2, 7]], [1.0, 2.0], shape=(10**6,) * 3)
    assert as_array(x) is x
    assert as_dask(x).npartitions == 1
    assert_array_equal(as_dask(x).compute().coords, x.coords)


def test_collections_list_their_arrays(tmp_path):
    h5py, xr = pytest.importorskip("h5py"), pytest.importorskip("xarray")
    group = zarr.create_group({})
    group.create_array("g/sst", data=X)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["g/sst"] = X
        for x in (group, file, file["g"], xr.Dataset({"sst": (list("abc"), X)})):
            with pytest.raises(TypeError, match=r"sst' \(12, 20, 30\)"):
                as_array(x)
