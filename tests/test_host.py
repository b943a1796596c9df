"""Fits in unusual host processes. Most need a process of their own."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest

import dtensor as dt

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and process groups")


def run(script, folder, **environment):
    """In a process group of its own, which ends with it."""
    (folder / "script.py").write_text(textwrap.dedent(script))
    root = os.path.dirname(os.path.dirname(dt.__file__))
    environment = os.environ | {"PYTHONPATH": root} | environment
    command = [sys.executable, "script.py"]
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as child:
        try:
            assert child.wait(100) == 0
        finally:
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)


@posix
def test_a_forked_pool_after_fits(tmp_path):
    script = """
        import multiprocessing
        import dask.array as da, numpy as np, zarr
        from distributed import Client
        import dtensor as dt

        values = np.random.default_rng(0).random((140, 130, 120))
        np.save("x.npy", values)
        inputs = [values, dt.open("x.npy"), da.from_array(values[:40], 40) + 1]
        for store in "x.zarr", zarr.storage.ZipStore("x.zip", mode="w"):
            zarr.create_array(store, data=values[:20], chunks=(10, 40, 40)).store.close()
        inputs += ["x.zarr", dt.open("x.zarr"), *[dt.open("x.zip")] * 3]

        def fit(number):
            return dt.tucker(inputs[number], 2, method="hosvd").error

        def check():
            with multiprocessing.get_context("fork").Pool(2) as pool:
                assert np.allclose(pool.map_async(fit, range(len(inputs))).get(60), errors)

        errors = [fit(number) for number in range(len(inputs))]
        check()
        ports = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
        with Client(processes=False, protocol="tcp://", host="127.0.0.1", **ports):
            check()
    """
    run(script, tmp_path)


@posix
def test_local_workers_outlive_the_stop_button(tmp_path):
    script = """
        import os, signal, time
        import dask.array as da
        import dtensor as dt

        def stop(block):
            os.killpg(os.getpgrp(), signal.SIGINT)
            time.sleep(0.3)
            return block

        if __name__ == "__main__":
            signal.signal(signal.SIGINT, signal.default_int_handler)
            x = da.ones((4, 3, 2))
            with dt.clusters.local(1) as client:
                before = client.run(os.getpid)
                try:
                    dt.tucker(x.map_blocks(stop, meta=x._meta), 1)
                except dt.Interrupted:
                    assert dt.tucker(x, 1).error < 1e-7
                    assert client.run(os.getpid) == before
                else:
                    raise AssertionError
    """
    run(script, tmp_path)


def test_to_dask_under_query_planning(tmp_path):
    script = """
        import numpy as np
        import dtensor as dt

        x = np.random.default_rng(0).random((6, 5, 4))
        for model in dt.tucker(x, (2, None, 2), center=0, scale=1), dt.cp(x, 1):
            assert np.allclose(model.to_dask((4, 2, 3)).compute(), model.to_numpy())
            assert model.score(model.to_dask(3)) < 1e-7
            assert np.allclose(model.residual(x).compute(), x - model.to_numpy())
    """
    run(script, tmp_path, DASK_ARRAY__QUERY_PLANNING="True")


@pytest.mark.parametrize("folders", ["none", "full"])
def test_kernels_compile_without_a_cache(folders, monkeypatch):
    caching = pytest.importorskip("numba.core.caching")
    from dtensor.kernels import compiled

    def refuse(*_):
        raise OSError

    if folders == "none":
        monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    else:
        monkeypatch.setattr(caching.IndexDataCacheFile, "_load_index", refuse)
    assert compiled.jit(lambda n: n + 1)(1) == 2


@pytest.mark.parametrize("setting", ["scheduler", "pool"])
def test_an_executor_reads_as_few_tiles_as_fit_in_memory(setting):
    alone = threading.Lock()

    def read(block):
        assert alone.acquire(blocking=False)
        time.sleep(0.01)
        alone.release()
        return block

    x = da.ones((120, 50, 50), chunks=(30, 50, 50)).map_blocks(read, meta=np.empty((0, 0, 0)))
    with ThreadPoolExecutor(3) as pool, dask.config.set({setting: pool}):
        assert dt.cp(x, 1, method="als", memory="3MB").error < 1e-7


def test_a_sigterm_handler_installed_during_a_fit_stays():
    def install(model):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    try:
        dt.cp(np.ones((3, 3, 3)), 1, callback=install)
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
