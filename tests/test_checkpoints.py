"""A fit that is stopped anywhere, and run again, ends as an unbroken one does."""

import errno
import itertools
import json
import os
import shutil
import signal
import threading
import warnings

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import dtensor as dt
from benchmarks.cluster import survive
from dtensor.checkpoints import CheckpointWarning, packing, store
from dtensor.kernels.forms import Tucker
from dtensor.run.interrupts import Interrupted
from dtensor.solvers.driver import State
from dtensor.storage import folder

pytestmark = pytest.mark.filterwarnings("ignore::dtensor.ConvergenceWarning")
SHAPE, CHUNKS = (72, 64, 60), (12, 16, 30)  # too large for "auto" to keep in memory


class Walltime(Exception):
    pass


class Job:
    """A chunked tensor that fails after a number of reads."""

    def __init__(self, values, passes=np.inf, chunks=CHUNKS):
        self.values, self.shape, self.dtype, self.ndim = values, values.shape, values.dtype, 3
        self.limit, self.passes, self.lock = passes, 0.0, threading.Lock()
        self.x = da.from_array(self, chunks, name=False, meta=np.empty((0, 0, 0), self.dtype))

    def __getitem__(self, box):
        with self.lock:
            self.passes += self.values[box].size / self.values.size
            if self.passes > self.limit:
                raise Walltime
        return self.values[box]


@pytest.fixture(scope="module")
def values():
    return dt.synthetic.cp(SHAPE, 3, noise=0.2, collinearity=0.6)[0].compute()


@pytest.fixture(autouse=True)
def _two_threads():
    with dask.config.set(num_workers=2):
        yield


def same(first, second, tolerance=1e-9):
    assert_allclose(first.to_numpy(), second.to_numpy(), atol=tolerance * abs(first[0]).max())
    assert first.report.sweeps == second.report.sweeps
    assert first.report.stop_reason == second.report.stop_reason
    assert first.report.passes == pytest.approx(second.report.passes)
    assert first.error == pytest.approx(second.error)


def snapshot(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def in_jobs(fit, values, passes):
    """The model, from as many jobs as it takes."""
    for jobs in range(1, 60):
        try:
            return fit(Job(values, passes).x), jobs
        except Walltime:
            continue
    raise AssertionError("The fit does not advance.")


@pytest.mark.parametrize(
    ("call", "options"),
    [
        ("tucker", {"rank": 3}),
        ("tucker", {"max_error": 0.21}),
        ("tucker", {"rank": 3, "method": "hosvd"}),
        ("tucker", {"rank": (None, 3, 3), "method": "hooi"}),
        ("tucker", {"rank": 3, "method": "one-pass"}),
        ("tucker", {"rank": 3, "method": "singleshot"}),
        ("tucker", {"rank": 3, "method": "singleshot-inexact"}),
        ("tucker", {"rank": 3, "nonnegative": 0}),
        ("tucker", {"rank": 3, "center": 0, "scale": 1}),
        ("tucker", {"rank": 3, "gaps": True}),
        ("cp", {"rank": 3}),
        ("cp", {"rank": 3, "nonnegative": True}),
        ("cp", {"rank": 3, "method": "als", "starts": 2}),
        ("cp", {"rank": 3, "method": "als", "gaps": True, "center": 1}),
        ("cp", {"rank": 3, "method": "als", "unit": 1e-200}),
        ("cp", {"rank": 3, "method": "sketched"}),
        ("cp", {"rank": 3, "method": "mwu"}),
    ],
    ids=str,
)
def test_jobs_add_up_to_an_unbroken_run(call, options, values, tmp_path):
    options = {"max_sweeps": 3, "memory": "4MB", **options}
    values = values * options.pop("unit", 1)
    if options.pop("gaps", False):
        values[-1, -1] = np.nan
    with warnings.catch_warnings(action="ignore"):
        whole = getattr(dt, call)(Job(values).x, **options)
        model, jobs = in_jobs(
            lambda x: getattr(dt, call)(x, checkpoint=tmp_path / "c", **options),
            values,
            max(whole.report.passes / 3.3, 0.7),
        )
    assert jobs > 1
    same(whole, model, 1e-7)  # sums in another order, which a long descent magnifies
    assert model.report.details.keys() == whole.report.details.keys()
    for name in {"rate", "weights"} & model.report.details.keys():
        assert_allclose(model.report.details[name], whole.report.details[name])


def test_jobs_much_shorter_than_a_pass_advance(values, tmp_path):
    options = {"rank": 3, "memory": "2MB", "max_sweeps": 1}
    whole = dt.cp(Job(values).x, **options)
    model, jobs = in_jobs(lambda x: dt.cp(x, checkpoint=tmp_path / "c", **options), values, 0.4)
    assert jobs > whole.report.passes / 0.4
    same(whole, model)


@pytest.mark.parametrize("kind", ["array", "small", "sparse"])
def test_a_raised_limit_carries_on(kind, values, tmp_path):
    x = {"array": values, "small": da.from_array(values[:20], 16)}.get(kind)
    if x is None:
        x = pytest.importorskip("sparse").COO(values * (values > 1.5))
    dt.cp(x, 3, tol=0, max_sweeps=2, checkpoint=tmp_path / "c")
    seen = []
    model = dt.cp(x, 3, tol=0, max_sweeps=5, checkpoint=tmp_path / "c", callback=seen.append)
    assert [m.report.sweeps for m in seen] == [3, 4, 5]
    same(dt.cp(x, 3, tol=0, max_sweeps=5), model)


def test_a_finished_fit_only_checks_the_data(values, tmp_path):
    first = dt.cp(Job(values).x, 3, method="als", checkpoint=tmp_path / "c")
    before, again = snapshot(tmp_path), Job(values)
    same(first, dt.cp(again.x, 3, method="als", checkpoint=tmp_path / "c"), 0)
    assert 1 < again.passes < 1.1 < first.report.sweeps
    assert snapshot(tmp_path) == before


@pytest.fixture
def begun(values, tmp_path):
    """A checkpoint with a state, an answer and part of a pass."""
    with pytest.raises(Walltime):
        als(Job(values, 3.7).x, tmp_path / "c")
    return tmp_path / "c"


def als(x, path, **options):
    options = {"rank": 3, "method": "als", "max_sweeps": 3, "memory": "2MB", **options}
    return dt.cp(x, checkpoint=path, **options)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"rank": 4}, "it has rank=3, and this call has rank=4"),
        ({"seed": 1}, "seed=0"),
        ({"method": "auto"}, "method='als'"),
        ({"tol": 0.1}, "tol=0.1"),
        ({"nonnegative": 1}, r"nonnegative=\(1\)"),
        ({"center": 0}, "center"),
        ({"memory": "1GB"}, "memory"),
        ({"init": [np.eye(n, 3) for n in SHAPE]}, "init=None"),
    ],
)
def test_other_settings_are_refused_by_name(options, named, values, begun):
    before = snapshot(begun)
    with pytest.raises(ValueError, match=f"other settings.*{named}"):
        als(Job(values, 0).x, begun, **options)
    assert snapshot(begun) == before


def test_a_method_s_own_settings_are_refused_by_name(values, tmp_path):
    dt.tucker(values, 3, method=dt.Singleshot(inner_steps=2), checkpoint=tmp_path / "c")
    with pytest.raises(ValueError, match="inner_steps=2"):
        dt.tucker(values, 3, method=dt.Singleshot(inner_steps=3), checkpoint=tmp_path / "c")
    with pytest.raises(ValueError, match="model='tucker'"):
        dt.cp(values, 3, checkpoint=tmp_path / "c")


def test_other_data_is_refused(values, begun):
    for x, named in [
        (Job(values[1:]).x, "shape"),
        (Job(values.astype("f4")).x, "dtype"),
        (Job(values, chunks=24).x, "chunks"),
        (Job(values[::-1]).x, "values"),
        (values, "chunks"),
    ]:
        with pytest.raises(ValueError, match=f"other data.*{named}"):
            als(x, begun)


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("in_memory", [False, True])
def test_one_changed_value_is_noticed(finished, in_memory, values, tmp_path):
    x = values.copy() if in_memory else zarr.create_array({}, data=values, chunks=CHUNKS)
    als(x, tmp_path / "c", max_sweeps=3 if finished else 1)
    x[-1, -1, -1] += 0.01
    with pytest.raises(ValueError, match="other data"):
        als(x, tmp_path / "c")
    x[-1, -1, -1] = values[-1, -1, -1]
    same(als(x, None), als(x, tmp_path / "c"))


def test_damage_is_reported_and_left_alone(values, begun, tmp_path):
    files = [f.relative_to(begun) for f in snapshot(begun) if f.name == "0"]
    assert len(files) == 2
    for file, harm in itertools.product([*files, "zarr.json"], ["delete", "cut", "flip"]):
        copy = shutil.copytree(begun, tmp_path / "copy")
        content = (copy / file).read_bytes()
        middle = len(content) // 2
        flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        (copy / file).write_bytes(content[:middle] if harm == "cut" else flipped)
        if harm == "delete":
            (copy / file).unlink()
        before = snapshot(copy)
        with pytest.raises(ValueError, match="damaged"):
            als(Job(values, 0.1).x, copy)
        assert snapshot(copy) == before
        shutil.rmtree(copy)


def test_other_folders_are_never_used(values, tmp_path):
    dt.cp(values, 1).save(tmp_path / "model")
    (tmp_path / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    for path in tmp_path, tmp_path / "model", tmp_path / "notes.txt":
        with pytest.raises(FileExistsError, match="not a dtensor checkpoint"):
            als(Job(values, 0).x, path)
    with pytest.raises(TypeError, match="checkpoint must be a path"):
        als(values, True)
    assert snapshot(tmp_path) == before


def test_two_fits_cannot_share_one(values, tmp_path):
    def second(model):
        with pytest.raises(ValueError, match="in use"):
            als(values, tmp_path / "c")
        return True

    assert als(values, tmp_path / "c", callback=second).report.stop_reason == "callback"


def test_a_full_disk_loses_nothing(values, begun, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before, whole = snapshot(begun), als(Job(values).x, None)
    with monkeypatch.context() as patch:
        patch.setattr(folder.Folder, "replace", full)
        with pytest.warns(CheckpointWarning, match="No space"):
            same(whole, als(Job(values).x, begun))
    assert snapshot(begun) == before
    same(whole, als(Job(values, 3).x, begun))


def test_old_parts_are_removed(values, begun):
    als(Job(values).x, begun)
    assert sorted(file.name[:6] for file in begun.iterdir()) == ["arrays", "lock", "zarr.j"]
    assert store.describe(begun)["sweeps"] == 3


def test_packing_keeps_types_and_memory_order():
    core = np.arange(24, dtype="f4").reshape(2, 3, 4).transpose(1, 2, 0)
    carry = {"flags": np.array([True]), "n": np.int64(3), "pair": (np.inf, [None, np.array(2.0)])}
    arrays, metadata = packing.pack(State(Tucker(core, [None] * 3), 0.1, carry=carry))
    state = packing.unpack(arrays, json.loads(json.dumps(metadata, allow_nan=False)))
    assert_array_equal(state.form.core, core, strict=True)
    assert state.form.core.strides == core.strides
    assert repr(state.carry) == repr(carry)
    with pytest.raises(TypeError, match="cannot hold a set"):
        packing.pack({1})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_best_model(number, values, tmp_path, ctrl_c):
    def send(model):
        if model.report.sweeps == 2:
            signal.raise_signal(number)

    with pytest.raises(KeyboardInterrupt, match="after 2 sweeps") as caught:
        als(values, tmp_path / "c", callback=send)
    stop = caught.value
    assert isinstance(stop, Interrupted)
    assert (stop.signal, stop.model.report.stop_reason) == (number, "interrupted")
    assert stop.model.error == pytest.approx(stop.model.score(values))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert store.describe(tmp_path / "c")["sweeps"] == 2
    same(als(values, None), als(values, tmp_path / "c"))


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("name", ["cp", "mwu"])
def test_a_client_killed_at_random_moments(name, tmp_path):
    assert survive(name, 3, 70, tmp_path)[1] < 1e-9
