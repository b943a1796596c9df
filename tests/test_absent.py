"""Storage that is gone or replaced, passing faults, and credentials."""

import logging
import os
import pickle
import shutil
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dask
import dask.array as da
import fsspec
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import dtensor as dt
from dtensor.cli import main
from dtensor.io import as_array, as_dask, faults
from dtensor.io.urls import redacted

h5py, xr = pytest.importorskip("h5py"), pytest.importorskip("xarray")
pytest.importorskip("netCDF4")
pytestmark = [
    pytest.mark.filterwarnings("ignore:Consolidated metadata"),
    pytest.mark.skipif(os.name != "posix", reason="moves files that are open"),
]

X, OTHER = 1 + np.random.default_rng(0).random((2, 6, 5, 4))


@pytest.fixture(autouse=True)
def pauses(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    taken = []
    monkeypatch.setattr(faults, "sleep", taken.append)
    return taken


def write(kind, path, x):
    labelled = xr.DataArray(x, {"a": np.arange(len(x))}, ["a", "b", "c"], "x")
    if kind == "npy":
        with open(path, "wb") as file:
            np.save(file, x)
    elif kind.startswith("zarr"):
        zarr.create_array(path, data=x, chunks=(2, 5, 4), zarr_format=int(kind[-1]))
    elif kind == "group":
        labelled.to_zarr(path, encoding={"x": {"chunks": (2, 5, 4)}})
    elif kind == "zip":
        write("zarr3", f"{path}.d", x)
        os.rename(shutil.make_archive(path, "zip", f"{path}.d"), path)
        shutil.rmtree(f"{path}.d")
    elif kind.startswith("NETCDF"):
        labelled.to_netcdf(path, format=kind)
    else:
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=x, chunks=(2, 5, 4) if kind == "chunked" else None)


def remove(path):
    (shutil.rmtree if os.path.isdir(path) else os.remove)(path)


def on_a_worker(x):
    return pickle.loads(pickle.dumps(as_array(x)))[:]


KINDS = ["npy", "zarr2", "zarr3", "group", "zip", "NETCDF4", "NETCDF3_CLASSIC", "h5", "chunked"]


@pytest.mark.parametrize("kind", KINDS)
def test_storage_that_is_gone_is_named(kind, pauses):
    write(kind, "cube", X)
    x = dt.open("cube")
    assert_array_equal(on_a_worker(x), X)
    os.rename("cube", "moved")
    for read in (np.asarray, on_a_worker, lambda x: dt.tucker(x, 2)):
        with pytest.raises(FileNotFoundError, match="cube"):
            read(x)
    assert not pauses


@pytest.mark.skipif(not os.path.exists("/proc"), reason="reads through /dev/fd as Linux has it")
@pytest.mark.parametrize("kind", KINDS)
def test_a_name_that_moves_on_is_not_followed(kind):
    write(kind, "cube", X)
    os.symlink("cube", "latest")
    x, linked = dt.open("cube"), dt.open("latest")
    write(kind, "new", OTHER)
    os.remove("latest")
    os.symlink("new", "latest")
    assert_array_equal(on_a_worker(linked), X)
    os.rename("cube", "old")
    os.rename("new", "cube")
    assert_array_equal(x, X)
    with pytest.raises(OSError, match="no longer what was opened"):
        on_a_worker(x)


@pytest.mark.parametrize("kind", ["npy", "NETCDF4", "NETCDF3_CLASSIC", "h5", "chunked"])
def test_a_file_cut_short_after_opening(kind):
    write(kind, "cube", X)
    x = dt.open("cube")
    os.truncate("cube", os.path.getsize("cube") - 200)
    with pytest.raises(OSError, match="cube"):
        x.compute()


def test_a_file_rewritten_in_place_is_not_read_by_its_old_layout():
    for kind in ("npy", "h5"):
        write(kind, kind, X)
        x = dt.open(kind)
        write(kind, kind, np.ones((9, 9, 9), "f4"))
        with pytest.raises(OSError, match="rewritten"):
            x.compute()


def test_a_copy_on_another_machine_serves(monkeypatch):
    write("npy", "cube", X)
    x = dt.open("cube")
    monkeypatch.setattr("socket.gethostname", lambda: "node2")
    for values in (X, OTHER):
        write("npy", "copy", values)
        os.replace("copy", "cube")
        if values is X:
            assert_array_equal(on_a_worker(x), X)
    with pytest.raises(OSError, match="no longer"):
        on_a_worker(x)


@pytest.mark.skipif(not os.path.exists("/proc"), reason="needs /proc")
def test_a_memmap_follows_its_file():
    np.save("x.npy", X)
    mapped = np.load("x.npy", mmap_mode="r")
    os.rename("x.npy", "old one.npy")
    np.save("x.npy", OTHER)
    assert_array_equal(on_a_worker(mapped[1:]), X[1:])


@pytest.mark.parametrize("path", ["cube", "memory://absent/cube"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda p: zarr.open_group(p, mode="r")["x"],
        lambda p: da.from_zarr(p, "x"),
        lambda p: da.from_zarr(p, "x")[::-1][::-1] + 0,
        lambda p: da.from_zarr(p, "x", inline_array=True) + 0,
        lambda p: dask.optimize(da.from_zarr(p, "x") + 0)[0],
        lambda p: xr.open_zarr(p).x,
        lambda p: xr.open_zarr(p).x * 1,
        lambda p: xr.open_zarr(p, chunks=None).x,
        lambda p: xr.open_dataset(p, engine="zarr", chunks={}, inline_array=True).x,
        lambda p: dt.open(p) + 0,
    ],
)
def test_stores_that_others_opened(path, wrap):
    write("group", path, X)
    x = wrap(path)
    lazy = as_dask(x)
    assert_array_equal(pickle.loads(pickle.dumps(lazy)), X)
    fs, root = fsspec.url_to_fs(path)
    fs.rm(f"{root}/x/c/1/0/0")
    assert np.isnan(lazy[2:4].compute()).all()  # the fill value
    fs.rm(root, recursive=True)
    for read in (lazy.compute, lambda: dt.cp(x, 1)):
        with pytest.raises(OSError, match="cube"):
            read()


def test_workers_read_what_was_opened_or_nothing(on_cluster, server):
    write("NETCDF4", "cube", X)
    write("zip", "packed", X)
    write("zarr3", "store", X)
    with (
        on_cluster(),
        xr.open_dataarray("cube") as lazy,
        xr.open_dataarray("cube", chunks=3) as graph,
    ):
        remote = dt.open(f"zip::http://{server.at}/packed")
        given = [lazy, graph, dt.open("cube"), dt.open("packed"), da.from_zarr("store") + 0]
        arrays = [as_dask(x) for x in given]
        for x in (*arrays, remote):
            assert_array_equal(x.compute(), X)
        for kind, name in ("NETCDF4", "cube"), ("zip", "packed"), ("zarr3", "store"):
            os.rename(name, f"old-{name}")
            write(kind, name, OTHER)
        for x in arrays:
            with pytest.raises(OSError, match="no longer what was opened"):
                (x + 1).compute()


def test_a_cache_does_not_vouch_for_its_store():
    zarr.create_array("memory://cached/cube", data=X, chunks=(2, 5, 4))
    x, (fs, root) = (
        dt.open("simplecache::memory://cached/cube"),
        fsspec.url_to_fs("memory://cached"),
    )
    fs.rm(f"{root}/cube/c/1/0/0")
    assert_array_equal(as_array(x)[:4], [*X[:2], *0 * X[2:4]])
    fs.rm(root, recursive=True)
    with pytest.raises(FileNotFoundError, match="cube"):
        x.compute()


def test_zarr_chunks_behind_a_dead_link_and_a_shrunken_array():
    write("zarr3", "cube", X)
    x = dt.open("cube")
    os.rename("cube/c/1", "disk")
    os.symlink(os.path.abspath("disk"), "cube/c/1")
    assert_array_equal(x, X)
    os.rename("disk", "unmounted")
    for key in np.s_[:], np.s_[::2]:
        with pytest.raises(FileNotFoundError, match="disk"):
            as_array(x)[key]
    os.remove("cube/c/1")
    zarr.open_array("cube").resize((2, 5, 4))
    with pytest.raises(OSError, match="now has"):
        x.compute()


@pytest.mark.parametrize("how", ["link", "virtual", "nested", "raw"])
def test_hdf5_values_in_other_files(how):
    os.mkdir("run")
    part = "part.raw" if how == "raw" else "run/part.h5"
    with h5py.File("run/master.h5", "w") as file:
        if how == "raw":
            file.create_dataset("x", data=X, external=[(part, 0, h5py.h5f.UNLIMITED)])
        else:
            write("h5", part, X)
        if how == "link":
            file["entry/x"] = h5py.ExternalLink("part.h5", "x")
        elif how != "raw":
            source = h5py.VirtualSource("part.h5", "x", X.shape)
            layout = h5py.VirtualLayout(X.shape, float)
            layout[:3], layout[3:] = source[:3], source[3:]
            if how == "nested":
                with h5py.File("run/middle.h5", "w") as middle:
                    middle.create_virtual_dataset("x", layout)
                layout = h5py.VirtualLayout(X.shape, float)
                layout[:] = h5py.VirtualSource("middle.h5", "x", X.shape)
            file.create_virtual_dataset("x", layout)
    x = dt.open("run/master.h5")
    assert_array_equal(on_a_worker(x), X)
    os.truncate(part, 100)
    with pytest.raises(OSError, match="part"):
        x.compute()
    os.remove(part)
    for read in (x.compute, lambda: dt.open("run/master.h5")):
        with pytest.raises(FileNotFoundError, match="part"):
            read()
    if how != "link":
        with h5py.File("run/master.h5") as file:
            for given in (file["x"], da.from_array(file["x"]) + 1):
                with pytest.raises(FileNotFoundError, match="part"):
                    dt.tucker(given, 2)


@pytest.fixture
def server(tmp_path):
    """Serves the working folder. Each entry of `faults` spoils one request for a chunk."""
    pytest.importorskip("aiohttp")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            file = tmp_path / self.path.partition("?")[0].lstrip("/")
            if httpd.faults and httpd.spoils in self.path:
                status = httpd.faults.pop()
                return self.send_error(status) if status else None  # else, no reply at all
            if not file.is_file():
                return self.send_error(404)
            first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
            body = file.read_bytes()[int(first) : int(last) + 1 if last else None]
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.faults, httpd.spoils, httpd.at = [], "/c/", f"127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


def test_a_passing_fault_is_outlasted(server, pauses):
    zarr.create_array("cube", data=X)
    model = dt.tucker(X, 2)
    model.save("model")
    server.faults = [503, 500]
    assert_array_equal(dt.open(f"http://{server.at}/cube"), X)
    assert len(pauses) == 2
    assert pauses[0] < pauses[1]
    for server.spoils in ("/c/", "zarr.json"):
        server.faults = [503, 0, 0]
        assert_allclose(dt.load(f"http://{server.at}/model").to_numpy(), model.to_numpy())
        for status in (0, 503, 403):
            server.faults = [status] * 99
            with pytest.raises(OSError, match="Cannot read") as caught:
                dt.load(f"http://{server.at}/model")
            assert not isinstance(caught.value, FileNotFoundError)


def test_credentials_reach_nothing(server, capsys, caplog):
    def clean(error):
        assert "SECRET" not in "".join(traceback.format_exception(error))
        while error:
            assert "SECRET" not in repr(error)
            error = error.__cause__ or error.__context__

    caplog.set_level(logging.DEBUG)
    zarr.create_array("cube", data=X, dimension_names=list("abc"), chunks=(2, 5, 4))
    write("group", "group", X)
    shutil.make_archive("cube", "zip", "cube")
    shutil.make_archive("group", "zip", "group")
    host = f"http://me:SECRET@{server.at}"
    urls = [
        f"{host}/cube",
        f"zip::{host}/cube.zip?sig=SECRET",
        f"zip://x::{host}/group.zip?a=SECRET",
    ]
    for url in urls:
        x = dt.open(url).assign_attrs(source=url.replace("?a", "?token"), see="https://x.org/?id=1")
        model = dt.tucker(x, 2)
        model.save("model", overwrite=True)
        with open("model/zarr.json") as file:
            assert "SECRET" not in file.read() + repr(as_array(x)) + str(list(x.data.dask))
        assert model.labels.attrs["see"] == "https://x.org/?id=1"
    assert "a" in x.coords
    x, server.spoils = dt.open(urls[0]), "/"
    calls = [x.compute, *(lambda u=u, f=f: f(u) for u in urls for f in (dt.open, dt.load))]
    for status in (403, 404, 500):
        for call in calls:
            server.faults = [status] * 999
            fsspec.AbstractFileSystem.clear_instance_cache()
            with pytest.raises((OSError, ValueError)) as caught:
                call()
            clean(caught.value)
    assert main(["info", urls[1]]) == main(["cp", urls[0], "--rank=1", "-o", f"{urls[0]}/m"]) == 2
    assert "SECRET" not in str(capsys.readouterr()) + caplog.text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("s3://key:a/b+c@bucket/x", "s3://bucket/x"),
        ("https://me:p@ss@host:80/x?a=1&b=2: 403", "https://host:80/x: 403"),
        ("url='https://token@host/x?sig=a%2F='", "url='https://host/x'"),
        ("http://host:80/a@b/x.zarr", "http://host:80/a@b/x.zarr"),
        ("Is it there? No.", "Is it there? No."),
    ],
)
def test_redaction(text, shown):
    assert redacted(text) == shown
