"""The files in deploy/. Those for Slurm run under .ci/with-slurm, and never in a real queue."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
import zarr
from numpy.testing import assert_allclose

import dtensor as dt
from dtensor import checkpoints, clusters
from dtensor.clusters import jobs

DEPLOY = Path(__file__).parents[1] / "deploy"
needs_slurm = pytest.mark.skipif(
    "DTENSOR_TEST_SLURM" not in os.environ, reason="needs the Slurm of .ci/with-slurm"
)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    values = dt.synthetic.tucker((120, 100, 90), 8, noise=0.5)[0].compute()
    zarr.create_array("x.zarr", data=values, chunks=(20, 20, 30))
    return "x.zarr"


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def running():
    return run("squeue", "-h", "-t", "running", "-o", "%i").split()


@needs_slurm
def test_the_slurm_example_survives_scancel(store):
    """One chunk is a pipe, so that a job is surely in mid-pass when it is cancelled."""
    pytest.importorskip("dask_jobqueue")
    # zarrs, which does not wait on a pipe, leaves Fortran order to Zarr's own reader.
    array, store = zarr.open_array(store), "fortran.zarr"
    zarr.create_array(store, data=array[:], chunks=array.chunks, zarr_format=2, order="F")
    expected = dt.tucker(store, 4)
    chunk = Path(store, "5.4.1")
    chunk.rename("kept")
    os.mkfifo(chunk)
    command = [sys.executable, DEPLOY / "batch_jobs.py", "slurm", store, "model", "--rank=4"]

    def writer():
        try:
            return os.open(chunk, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:  # no reader yet
            assert fit.poll() is None

    def reader():
        for pid in run("scontrol", "listpids").splitlines()[1:]:
            number, job = pid.split()[:2]
            opened = Path("/proc", number, "fd")
            if any(os.path.realpath(file) == str(chunk.resolve()) for file in opened.glob("*")):
                return job

    with subprocess.Popen([*command, "--jobs=2", "--interface=lo"]) as fit:
        try:
            pipe = until(writer)
            job = until(reader)
            until(lambda: len(running()) == 2)
            os.replace("kept", chunk)
            run("scancel", job)
            assert fit.wait(60) == 0
            os.close(pipe)
        finally:
            fit.terminate()
    assert "CANCELLED" in run("scontrol", "show", "job", job)
    assert_allclose(dt.load("model").to_numpy(), expected.to_numpy(), atol=1e-9)
    until(lambda: not running())
    assert not list(Path().glob(".dask-jobqueue*"))


@needs_slurm
def test_the_batch_script_requeues_and_carries_on(store):
    options = ["--rank=4", "--method=hooi", "--tol=0", "--max-sweeps=15"]
    script = ["sbatch", "--parsable", "--mem=1G", DEPLOY / "requeue.sbatch", "tucker", store]
    job = run(*script, *options, "-o", "model", "--checkpoint", "saved").strip()
    until(lambda: checkpoints.is_checkpoint("saved") and checkpoints.describe("saved")["sweeps"])
    run("scancel", "--batch", "--signal=USR1", job)
    until(lambda: "Restarts=1" in run("scontrol", "show", "job", job))
    assert dt.load("model.interrupted").report.sweeps < 15
    with pytest.warns(dt.ConvergenceWarning):
        expected = dt.tucker(store, 4, method="hooi", tol=0, max_sweeps=15)
    until(lambda: "JobState=COMPLETED" in run("scontrol", "show", "job", job))
    assert_allclose(dt.load("model").to_numpy(), expected.to_numpy(), atol=1e-9)


@needs_slurm
def test_a_wrong_queue_is_reported(store):
    pytest.importorskip("dask_jobqueue")
    wrong = clusters.batch("slurm", queue="absent", interface="lo")
    with pytest.raises(OSError, match="Cannot submit.*partition"), wrong:
        pass


@needs_slurm
def test_jobs_that_die_before_they_connect_end_the_fit(store):
    pytest.importorskip("dask_jobqueue")
    broken = clusters.batch("slurm", memory="1GB", interface="lo", python="/no/such/python")
    with broken, pytest.raises(OSError, match="(?s)No worker has started.*no/such/python"):
        dt.tucker(store, 4)


@needs_slurm
def test_dead_and_lost_jobs_are_replaced(store):
    pytest.importorskip("dask_jobqueue")
    once = ["[ -e tried ] || { touch tried; exit 1; }"]
    with clusters.batch("slurm", memory="1GB", interface="lo", job_script_prologue=once) as client:
        client.wait_for_workers(1, 60)
        first = running()
        run("scancel", *first)
        until(lambda: set(running()) - set(first))
        assert dt.tucker(store, 4, method="hosvd").error < 1


@pytest.mark.parametrize(
    ("reply", "ended"),
    [
        ("echo '7.server dask me 0 Q main'; echo '8.server dask me 0 C main'", {"8", "9"}),
        ("echo 'qstat: 9.server Job has finished' >&2; exit 35", {"7", "8", "9"}),
        ("echo 'qstat: cannot connect to server' >&2; exit 1", set()),
    ],
)
def test_what_pbs_says_of_jobs(reply, ended, tmp_path, monkeypatch):
    (tmp_path / "qstat").write_text(f"#!/bin/sh\n{reply}\n")
    (tmp_path / "qstat").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert jobs._ended("pbs", {"7", "8", "9", None}) == ended


@pytest.mark.parametrize(
    ("system", "limit"), [("slurm", "#SBATCH -t 01:00:00"), ("pbs", "#PBS -l walltime=01:00:00")]
)
def test_job_scripts(system, limit, tmp_path):
    pytest.importorskip("dask_jobqueue")
    settings = {"scheduler_options": {"host": "127.0.0.1"}, "shared_temp_directory": str(tmp_path)}
    with clusters._job_cluster(system, 2, "2GB", 0, "01:00:00", settings) as cluster:
        script = cluster.job_script()
    assert limit in script
    assert "--lifetime 3240s --lifetime-stagger 240s" in script
    assert "tls://127.0.0.1" in script
    assert "--tls-key" in script


@pytest.mark.parametrize("settings", [{"walltime": "60"}, {"queue": "a\nb"}, {"account": "a b"}])
def test_bad_job_settings_are_refused(settings, tmp_path):
    batch = clusters.batch("slurm", interface="lo", shared_temp_directory=tmp_path, **settings)
    with pytest.raises(ValueError, match=next(iter(settings))), batch:
        pass


def test_the_kubernetes_manifest():
    validator = pytest.importorskip("kubernetes_validate")
    resources = list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
    for resource in resources:
        validator.validate(resource, "1.33", strict=True)
    assert [r["spec"]["type"] for r in resources if r["kind"] == "Service"] == ["ClusterIP"]
    assert "NetworkPolicy" in [r["kind"] for r in resources]
