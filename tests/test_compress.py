"""`dt.compress`: the bound, the store, and what a run costs."""

import json
import subprocess
import sys
import tracemalloc
from importlib import metadata
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from numcodecs import Zstd
from numpy.testing import assert_array_equal

import dtensor as dt
from dtensor.io import Stored

xr = pytest.importorskip("xarray")
pytest.importorskip("constriction")
pytest.importorskip("numba")

from dtensor.compression import chunks, layout, tasks  # noqa: E402


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(layout, "_MOST", 4000)


def field(shape=(24, 30, 20), seed=0, noise=0.01):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=shape)
    for mode in range(x.ndim):
        x = x.cumsum(mode)
    return x / np.abs(x).max() + noise * rng.normal(size=shape)


def measured(x, y):
    """Each kind of error, in extended precision and in units that cannot overflow."""
    seen = np.isfinite(x)
    x, y = x[seen].astype(np.longdouble), y[seen].astype(np.longdouble)
    unit = np.abs(x).max(initial=0) or 1
    rmse, rms = (np.sqrt(np.square(a / unit).sum() / max(a.size, 1)) for a in (x - y, x))
    worst = np.abs(x - y).max(initial=0)
    return {"rmse": rmse * unit, "max_error": rmse and rmse / rms, "max_abs_error": worst}


def size_of(path):
    return sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file())


def awkward(rng):
    """An array, and the size of its variation."""
    shape = tuple(rng.choice([1, 2, 3, 7, 8, 17, 33], rng.integers(1, 5)))
    shape = shape if np.prod(shape) < 12_000 else shape[:2]
    x = field(shape, rng.integers(1000), rng.choice([0, 0.01, 3]))
    x = [x, x, x, np.full(shape, 0.3), np.maximum(x, 0), np.round(x)][rng.integers(6)]
    x = x + (rng.random(shape) < 0.003) * rng.choice([0, 1e2, 1e7]) + rng.choice([0, 0, 300])
    dtype = np.dtype(rng.choice(["f8", "f8", "f4", "f4", ">f4", "f2", "u1", "i2", "i8"]))
    if dtype.kind != "f":
        top = np.iinfo(dtype).max * rng.choice([0.999, 1e-9 if dtype.itemsize == 8 else 0.3])
        return (np.abs(x) / (np.abs(x).max() or 1) * top).astype(dtype), top / 10
    unit = rng.choice({2: [1], 4: [1, 1e-30, 1e25], 8: [1, 1e-250, 1e290]}[dtype.itemsize])
    with np.errstate(over="ignore"):
        x = (x * unit).astype(dtype)
    land = rng.random(shape[1:]) < rng.choice([0, 0, 0.3])
    x[land | (rng.random(shape) < rng.choice([0, 0, 0.01, 0.9, 1]))] = np.nan
    x[rng.random(shape) < rng.choice([0, 0.01])] = rng.choice([np.inf, -np.inf])
    return np.asfortranarray(x) if rng.random() < 0.3 else x, unit


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.usefixtures("small_chunks")
def test_the_bound_holds_on_what_is_read_back(seed):
    rng = np.random.default_rng(seed)
    x, unit = awkward(rng)
    kind = ["max_error", "rmse", "max_abs_error"][seed % 3]
    bound = rng.choice([0.5, 0.05, 1e-2, 1e-3, 1e-5, 1e-11, 0]) * (1 if seed % 3 == 0 else unit)
    report = dt.compress(x, "x.zarr", **{kind: bound})
    y = zarr.load("x.zarr/data")
    assert (y.dtype, y.shape) == (x.dtype.newbyteorder("="), x.shape)
    assert_array_equal(y[~np.isfinite(x) | ~np.isfinite(y)], x[~np.isfinite(x) | ~np.isfinite(y)])
    errors = measured(x, y)
    assert errors[kind] <= bound
    assert report.variables["data"].rmse == pytest.approx(errors["rmse"], rel=1e-6, abs=0)
    assert report.nbytes == size_of("x.zarr")


@pytest.mark.parametrize("dtype", ["u1", "i8", "f4"])
@pytest.mark.parametrize("kind", ["rmse", "max_abs_error"])
def test_incompressible_data_is_no_larger_than_with_zstd(dtype, kind):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 40, 40)).astype(dtype)
    x = x if dtype == "f4" else np.frombuffer(rng.bytes(x.nbytes), dtype).reshape(x.shape)
    dt.compress(x, "x.zarr", **{kind: 1e-9})
    assert size_of("x.zarr") <= 1.05 * len(Zstd(3).encode(x))


def test_repeated_noise_is_no_larger_than_with_zstd():
    x = np.tile(np.random.default_rng(0).normal(size=997), 200)[: 50**3].reshape(50, 50, 50)
    dt.compress(x, "x.zarr", max_abs_error=1e-3)
    assert size_of("x.zarr/data/c") <= 1.05 * len(Zstd(3).encode(x))


@pytest.mark.parametrize("bound", [1e-3, 1e-10])
def test_low_rank_data_costs_about_its_parameters(bound):
    x = dt.synthetic.tucker((60, 50, 40), (4, 4, 4))[0].compute()
    dt.compress(x, "x.zarr", max_error=bound)
    assert 0.9 * bound < measured(x, zarr.load("x.zarr/data"))["max_error"] <= bound
    parameters = 4**3 + 4 * (60 + 50 + 40)
    assert 8 * size_of("x.zarr/data/c") < 4 * parameters * np.log2(10 / bound)


def test_noise_costs_near_its_rate_distortion_limit():
    x = np.random.default_rng(0).normal(size=(40, 40, 40))
    dt.compress(x, "x.zarr", rmse=1 / 16)
    assert 4 < 8 * size_of("x.zarr/data/c") / x.size < 4.2  # plain rounding needs 4.25 bits


@pytest.mark.usefixtures("small_chunks")
def test_chunks_that_need_no_error_leave_it_to_the_others():
    x = np.zeros((16, 16, 128))
    x[..., :16] = field((16, 16, 16), noise=1)
    dt.compress(x, "x.zarr", rmse=0.01)
    assert 0.0095 < measured(x, zarr.load("x.zarr/data"))["rmse"] <= 0.01


def weather():
    dims = ("time", "lat", "lon")
    land = field((30, 20), 3) > 0.1
    times = np.datetime64("2020-01-01", "ns") + np.arange(24) * np.timedelta64(1, "D")
    return xr.Dataset(
        {
            "sst": (dims, np.where(land, np.nan, 280 + field()).astype("f4"), {"units": "K"}),
            "rain": (dims, (1000 * field(seed=1) ** 2).astype("i2"), {"units": "mm"}),
            "depth": (dims[1:], field((30, 20), 2)),
            "land": (dims[1:], land),
            "cruise": ("time", [f"c{n}" for n in range(24)]),
            "weight": ("lat", np.linspace(0.1, 1, 30)),
        },
        {"time": times, "lat": ("lat", np.arange(30.0), {"units": "degrees_north"}), "level": 2},
        {"title": "weather"},
    ).assign_coords(area=(dims[1:], field((30, 20), 4)))


def test_a_dataset_keeps_its_labels_and_each_variable_its_bound():
    x = weather()
    dt.compress(x.chunk(time=5), "x.zarr", max_abs_error={"sst": 0.05}, rmse={"rain": 3})
    y = xr.open_zarr("x.zarr")
    assert (y.sst.chunks is not None, y.attrs["title"]) == (True, "weather")
    assert y.sst.attrs == {"units": "K", "dtensor_max_abs_error": 0.05}
    assert y.rain.attrs == {"units": "mm", "dtensor_rmse": 3}
    assert (y.sst.dtype, y.rain.dtype, y.lat.attrs) == ("f4", "i2", x.lat.attrs)
    xr.testing.assert_equal(y.drop_vars(["sst", "rain"]), x.drop_vars(["sst", "rain"]))
    xr.testing.assert_equal(y.sst.isnull(), x.sst.isnull())
    assert 0.04 < abs(y.sst - x.sst).max() <= 0.05
    assert 2.5 < measured(x.rain.values, y.rain.values)["rmse"] <= 3
    xr.testing.assert_equal(dt.open("x.zarr", "sst"), y.sst)
    xr.testing.assert_identical(x, weather())


def test_files_go_in_whole():
    pytest.importorskip("netCDF4")
    x = weather()
    for n, part in enumerate([x.isel(time=slice(9, None)), x.isel(time=slice(9))]):
        part.to_netcdf(f"part{n}.nc")
    report = dt.compress("part*.nc", "x.zarr", max_abs_error=0.5)
    y = xr.open_zarr("x.zarr")
    xr.testing.assert_allclose(y.drop_vars("cruise"), x.drop_vars("cruise"), rtol=0, atol=0.5)
    assert (y.rain.dtype, list(y.cruise.values)) == ("i2", list(x.cruise.values))
    assert report.input_bytes == sum(Path(f"part{n}.nc").stat().st_size for n in (0, 1))
    assert "smaller than the input's files" in repr(report)


def test_fill_values_and_masks_are_gaps():
    x = (100 * field()).astype("i2")
    hidden = field(seed=5) > 0.1
    raw = xr.DataArray(np.where(hidden, -999, x).astype("i2"), attrs={"_FillValue": -999})
    dt.compress(raw, "raw.zarr", max_abs_error=5)
    dt.compress(np.ma.array(x, mask=hidden), "masked.zarr", max_abs_error=5)
    for name in "raw.zarr", "masked.zarr":
        y = dt.open(name).values
        assert_array_equal(np.isnan(y), hidden)
        assert np.nanmax(abs(y - x)) <= 5


def test_no_value_turns_into_a_fill_value():
    x = (20 * field()).astype("i2") | 1
    dt.compress(xr.DataArray(x, attrs={"_FillValue": 0}), "x.zarr", max_abs_error=2)
    assert np.abs(dt.open("x.zarr").values - x).max() <= 2


def test_times_that_xarray_cannot_decode_do_not_stop_it():
    units = {"units": "hour since 0000-01-01 00:00:00"}
    x = weather().assign_coords(time=("time", np.arange(24.0), units))
    with pytest.warns(UserWarning, match="time_units"):
        dt.compress(x, "x.zarr", max_error=0.01)
    assert xr.open_zarr("x.zarr").time.attrs == {"time_units": units["units"]}


def test_credentials_reach_no_file():
    signed = "https://me:hunter2@host/x.nc?token=hunter2"
    x = weather().assign_attrs(source=signed).assign_coords(file=("time", [signed] * 24))
    x.sst.attrs["history"] = f"from {signed}"
    dt.compress(x, "x.zarr", max_error=0.01)
    y = xr.open_zarr("x.zarr")
    assert "hunter2" not in f"{y.attrs} {y.sst.attrs} {y.file.values}"


def test_xarray_finds_the_codec_by_its_entry_point():
    if not metadata.entry_points(group="zarr.codecs", name="dtensor.tucker"):
        pytest.skip("dtensor is not installed")
    dt.compress(field(), "x.zarr", max_abs_error=0.1)
    code = "import xarray; print(float(xarray.open_zarr('x.zarr')['data'][3, 4, 5]))"
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert float(shown) == pytest.approx(field()[3, 4, 5], abs=0.1)


@pytest.mark.usefixtures("small_chunks")
def test_a_region_decodes_only_its_chunks(monkeypatch):
    dt.compress(field(), "x.zarr", rmse=0.02)
    whole, calls, decode = zarr.load("x.zarr/data"), [], chunks.decode
    monkeypatch.setattr(chunks, "decode", lambda *a: calls.append(a) or decode(*a))
    for x in dt.open("x.zarr"), xr.open_zarr("x.zarr")["data"]:
        assert not calls
        assert_array_equal(x[-3:, 2, ::7], whole[-3:, 2, ::7])
        assert len(calls) == 1 < len(list(Path("x.zarr/data/c").glob("*/*/*")))
        calls.clear()
    assert_array_equal(
        zarr.open("x.zarr/data").vindex[[0, 23], [1, 2], [3, 4]], whole[[0, 23], [1, 2], [3, 4]]
    )


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_appending_and_copying_add_no_error():
    x = weather()[["sst"]]
    dt.compress(x.isel(time=slice(19)), "x.zarr", max_abs_error=0.05)
    first = xr.open_zarr("x.zarr").load()
    x.isel(time=slice(19, None)).to_zarr("x.zarr", append_dim="time")
    xr.open_zarr("x.zarr").to_zarr("copy.zarr")
    expected = xr.concat([first.sst, x.sst[19:]], "time")
    xr.testing.assert_equal(xr.open_zarr("copy.zarr").sst, expected)


class Counted(Stored):
    def __init__(self, shape, chunks):
        super().__init__("waves", shape, "f4", chunks)
        self.chunks_read = 0

    def _read(self, region):
        cells = [-(-s.stop // c) - s.start // c for s, c in zip(region, self.chunks)]
        self.chunks_read += np.prod(cells)
        return np.sin(sum(np.ogrid[region]) / 9, dtype="f4")


@pytest.mark.parametrize(("kind", "reads"), [("max_abs_error", 1), ("rmse", 2), ("max_error", 2)])
@pytest.mark.parametrize("stored", [(1, 30, 20), (7, 11, 20), (24, 30, 20)])
@pytest.mark.usefixtures("small_chunks")
def test_a_pass_reads_each_stored_chunk_once(kind, reads, stored):
    x = Counted((24, 30, 20), stored)
    assert dt.compress(x, "x.zarr", **{kind: 0.1}).passes == reads
    assert x.chunks_read == reads * np.prod([-(-n // c) for n, c in zip(x.shape, stored)])


@pytest.mark.parametrize("seed", range(5))
def test_boxes_hold_whole_chunks_of_both_stores(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        shape = np.ceil(10 ** rng.uniform(0, 4.5, rng.integers(1, 6))).astype(int)
        stored = np.minimum(np.ceil(shape ** rng.uniform(0, 0.6, len(shape))), shape).astype(int)
        chunk, box = map(np.array, layout.layout_of(Counted(shape, stored)))
        assert np.all((box == shape) | ((box % chunk == 0) & (box % stored == 0)))
        assert chunk.prod() <= 5 * 2**20
        assert box.prod() <= max(2**25, stored.prod())


def test_memory_does_not_grow_with_the_array(monkeypatch):
    monkeypatch.setattr(layout, "_MOST", 2**18)
    dt.compress(Counted((64, 64, 64), (64, 64, 64)), "warm.zarr", max_abs_error=0.1)
    peaks = []
    for length in 128, 1024:
        tracemalloc.start()
        with dask.config.set(num_workers=1):
            x = Counted((length, 64, 64), (64, 64, 64))
            dt.compress(x, f"{length}.zarr", max_abs_error=0.1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


@pytest.mark.usefixtures("small_chunks")
def test_a_cluster_writes_the_same_store(capsys):
    distributed = pytest.importorskip("distributed")
    x = da.from_array(field(), ((5, 19), 30, 10)) + 1
    dt.compress(x, "threads.zarr", rmse=0.02)
    where = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, processes=False, **where) as cluster,
        distributed.Client(cluster),
    ):
        dt.compress(x, "cluster.zarr", rmse=0.02, progress=True)
    assert_array_equal(zarr.load("cluster.zarr/data"), zarr.load("threads.zarr/data"))
    assert "compress pass 2: 100%" in capsys.readouterr().err


def test_a_url_gets_its_metadata_last(monkeypatch):
    keys, put = [], tasks.put
    monkeypatch.setattr(
        tasks, "put", lambda f, key, content: keys.append(key) or put(f, key, content)
    )
    dt.compress(field(), "memory://compress/x.zarr", max_abs_error=0.1)
    assert keys == ["data/c/0/0/0", "data/zarr.json", "zarr.json"]
    assert abs(dt.open("memory://compress/x.zarr") - field()).max() <= 0.1
    with pytest.raises(FileExistsError, match="not empty"):
        dt.compress(field(), "memory://compress/x.zarr", max_abs_error=0.1)


@pytest.mark.usefixtures("small_chunks")
def test_a_run_that_stops_leaves_nothing_that_opens(monkeypatch, tmp_path):
    dt.compress(field(), "x.zarr", rmse=0.1)
    before, put, visible = zarr.load("x.zarr/data"), tasks.put, []

    def dying(folder, key, content):
        if key.endswith("c/1/1/0"):  # what a kill would leave now
            visible.extend(tmp_path.glob("*.partial/**/zarr.json"))
            raise OSError("No space left on device")
        put(folder, key, content)

    monkeypatch.setattr(tasks, "put", dying)
    with dask.config.set(scheduler="sync"), pytest.raises(OSError, match="No space"):
        dt.compress(field(), "x.zarr", rmse=0.01, overwrite=True)
    assert (visible, [path.name for path in tmp_path.iterdir()]) == ([], ["x.zarr"])
    assert_array_equal(zarr.load("x.zarr/data"), before)


def test_only_a_compressed_store_is_overwritten():
    zarr.create_array("plain.zarr", data=field())
    dt.compress("plain.zarr", "x.zarr", rmse=0.1)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        dt.compress(field(), "x.zarr", rmse=0.1)
    dt.compress(field(), "x.zarr", rmse=0.2, overwrite=True)
    with pytest.raises(ValueError, match="is the input"):
        dt.compress("x.zarr", "x.zarr", rmse=0.5, overwrite=True)
    zarr.create_array("x.zarr/mine", data=np.ones(3))
    for name in "plain.zarr", "x.zarr":
        with pytest.raises(FileExistsError, match="never overwritten"):
            dt.compress(field(), name, rmse=0.1, overwrite=True)


@pytest.mark.parametrize(
    ("x", "bounds", "message"),
    [
        (field, {}, "Give one bound"),
        (field, {"rmse": 1, "max_error": 0.1}, "Give one bound"),
        (field, {"rmse": -1}, "at least 0"),
        (field, {"rmse": np.nan}, "finite"),
        (field, {"max_error": 5}, "give 0.01"),
        (weather, {"rmse": {"wind": 1}}, "'wind'.*'sst'"),
        (weather, {"rmse": {"sst": 1}, "max_error": {"sst": 0.1}}, "two bounds"),
        (lambda: field() * 1j, {"rmse": 1}, "complex128"),
        (lambda: da.ones((4, 3)).map_blocks(np.exp, dtype="u2"), {"rmse": 1}, "holds float64"),
        (lambda: np.zeros((0, 3)), {"rmse": 1}, "nothing to compress"),
        (lambda: da.ones((4, 3))[da.ones(4) > 0], {"rmse": 1}, "compute_chunk_sizes"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(x, bounds, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        dt.compress(x(), "x.zarr", **bounds)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (Path.unlink, "c/0/0/0 is absent"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "c/0/0/0 is damaged"),
        (lambda file: file.write_bytes(b""), "checksum"),
    ],
)
def test_a_damaged_chunk_is_named(harm, message):
    dt.compress(field(), "x.zarr", rmse=0.1)
    harm(Path("x.zarr/data/c/0/0/0"))
    for x in dt.open("x.zarr"), xr.open_zarr("x.zarr")["data"]:
        with pytest.raises((OSError, ValueError), match=message):
            x.load()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "newer dtensor"),
        ("[24,30,20]}", "[9999,9999,9999]}", "at most"),
    ],
)
def test_absurd_metadata_is_refused(old, new, message):
    dt.compress(field(), "x.zarr", rmse=0.1)
    for file in Path("x.zarr").rglob("zarr.json"):
        file.write_text(json.dumps(json.loads(file.read_text().replace(old, new))))
    with pytest.raises((OSError, ValueError), match=message):
        dt.open("x.zarr").load()
