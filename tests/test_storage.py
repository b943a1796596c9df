import errno
import hashlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from dtensor import CPModel, Report, TuckerModel, load
from dtensor.storage import bundle
from dtensor.storage.folder import Folder

FIXTURES = Path(__file__).parent / "fixtures"
REPORT = Report("als", "converged", (0.5, 0.25), 2.5, 0.125, None, {"rate": (0.1, 1.0)})


def cp(weight=1.0):
    rng = np.random.default_rng(0)
    return CPModel([weight, 0.5], [rng.random((n, 2)) for n in (40, 5)], error=0.25, report=REPORT)


def files(path):
    return {f.relative_to(path).as_posix(): f.read_bytes() for f in path.rglob("*") if f.is_file()}


def edit_manifest(path, edit):
    root = json.loads((path / "zarr.json").read_text())
    edit(root["attributes"]["dtensor"])
    (path / "zarr.json").write_text(json.dumps(root))


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "a [1]* ü" / "model.zarr"
    cp().save(path)
    return path


@pytest.mark.parametrize("url", ["{}/m", "file://{}/m/", "memory://{}/m"])
def test_round_trip_and_overwrite(url, tmp_path):
    path = url.format(tmp_path)
    core = np.asfortranarray(np.arange(24, dtype="f4").reshape(2, 3, 4))
    tucker = TuckerModel(core, [np.zeros((5, 2), "f4"), None, np.eye(4, dtype="f4")[::-1]])
    for model in tucker, cp():
        model.save(path, overwrite=True)
        loaded = load(path)
        assert (repr(loaded), loaded.report) == (repr(model), model.report)
        for ours, theirs in zip([loaded.form[0], *loaded.factors], [model.form[0], *model.factors]):
            assert_array_equal(ours, theirs, strict=True)
    assert len(Folder(path).entries()) == 2
    with pytest.raises(FileExistsError, match="overwrite=True"):
        tucker.save(path)


def test_the_layout_is_plain_zarr_with_the_documented_checksums(saved):
    group = zarr.open_group(saved, mode="r")
    manifest = dict(group.attrs["dtensor"])
    factor = group[manifest["generation"]]["factor_0"][...]
    assert_array_equal(factor, cp().factors[0])
    assert manifest["arrays"]["factor_0"]["sha256"] == hashlib.sha256(factor).hexdigest()
    checksum = manifest.pop("checksum")
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    assert checksum == hashlib.sha256(text.encode()).hexdigest()


def test_version_1_tucker_fixture():
    model = load(FIXTURES / "tucker-v1.zarr")
    assert (model.rank, model.dtype, model.error) == ((2, None, 1), np.float32, None)
    assert model.core.tolist() == [[[1], [2]], [[3], [4]]]
    assert model.factors[0].tolist() == [[1, 0], [0, 1], [0.5, -0.5]]
    assert model.factors[2].tolist() == [[i] for i in range(20)]
    assert model[2, :, 3].tolist() == [-3, -3]
    assert model.report == Report("one-pass", "max_passes", (0.5,), 1.0, 0.25, 0.5)
    labels = model.labels
    assert (labels.dims, labels.name) == (("time", "site", "depth"), "temperature")
    assert labels.attrs == {"units": "K", "range": (0, float("inf"))}
    days = np.array(["2020-01-01", "2020-01-02", "2020-01-03"], "M8[ns]")
    assert_array_equal(labels.coords["time"].values, days, strict=True)
    assert labels.coords["site"].values.tolist() == ["Tromsø", "Oslo"]
    assert labels.coords["depth"].values.tolist() == [i / 2 for i in range(20)]
    assert labels.coords["depth"].attrs == {"units": "m"}


def test_version_1_cp_fixture():
    model = load(FIXTURES / "cp-v1.zarr")
    assert (model.dtype, model.error, model.labels) == (np.float64, 0.25, None)
    assert model.report == REPORT
    assert model.weights.tolist() == [3, 0.5]
    assert [f.tolist() for f in model.factors] == [[[0.6, 0], [0.8, 1]], [[1, 0], [0, -1]]]


def test_version_1_preprocessed_fixture():
    model = load(FIXTURES / "preprocessed-v1.zarr")
    assert (model.preprocessing.centered, model.preprocessing.scaled) == ((0,), (1,))
    assert (model.nonnegative, model.report.norm, model.report.projection) == ((1,), 4.0, False)
    assert model.filled().to_numpy().tolist() == [[12, 20, 36], [8, 20, 24]]
    assert_array_equal(model[0], [12, 20, np.nan])


@pytest.mark.parametrize("harm", ["delete", "truncate", "flip"])
def test_harm_to_any_needed_file_is_reported(saved, harm):
    for name, content in files(saved).items():
        is_metadata = name.endswith("zarr.json")
        if is_metadata and (name.count("/") == 1 or harm == "flip"):
            continue  # the generation's own group holds nothing, and some JSON is optional
        (saved / name).unlink()
        if harm != "delete":
            flipped = content[:-2] + bytes([content[-2] ^ 1]) + content[-1:]
            (saved / name).write_bytes(flipped if harm == "flip" else content[:-3])
        with pytest.raises(ValueError, match="is damaged"):
            load(saved)
        (saved / name).write_bytes(content)


def test_altered_metadata_is_reported(saved):
    edit_manifest(saved, lambda manifest: manifest["metadata"].update(error=0.01))
    with pytest.raises(ValueError, match="metadata does not match"):
        load(saved)


def test_a_damaged_model_can_be_overwritten(saved):
    (saved / "zarr.json").write_text("{")
    with pytest.raises(FileExistsError):
        cp(2).save(saved)
    cp(2).save(saved, overwrite=True)
    assert load(saved).weights[0] == 2


def test_a_newer_version_is_neither_read_nor_overwritten(saved):
    edit_manifest(saved, lambda manifest: manifest.update(format_version=2))
    for action in lambda: load(saved), lambda: cp().save(saved, overwrite=True):
        with pytest.raises(ValueError, match="format version 2.*newer dtensor"):
            action()


@pytest.mark.parametrize("name", ["folder", "file", "array", "group", "checkpoint"])
def test_other_things_are_neither_loaded_nor_overwritten(name, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "thesis.tex").write_text("years of work")
    (tmp_path / "file").write_text("notes")
    zarr.create_array(tmp_path / "array", data=np.ones(3))
    zarr.create_group(tmp_path / "group", zarr_format=2)
    bundle.write(Folder(tmp_path / "checkpoint"), "checkpoint", {}, {}, overwrite=False)
    before = files(tmp_path)
    with pytest.raises(ValueError, match="not a (dtensor )?model"):
        load(tmp_path / name)
    with pytest.raises(FileExistsError, match="never overwritten"):
        cp().save(tmp_path / name, overwrite=True)
    assert files(tmp_path) == before


def test_a_missing_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load(tmp_path / "absent")
    assert not any(tmp_path.iterdir())


def test_overwriting_keeps_what_the_user_added(saved):
    (old,) = saved.glob("arrays-*")
    added = [saved / "notes.txt", old / "plot.png", old / "weights" / "zarr.json.bak"]
    for path in added:
        path.write_text("mine")
    zarr.open_group(saved).attrs["project"] = "ocean"
    cp(2).save(saved, overwrite=True)
    assert [path.read_text() for path in added] == ["mine"] * 3
    assert len(files(old)) == 2
    assert zarr.open_group(saved).attrs["project"] == "ocean"
    assert load(saved).weights[0] == 2


@pytest.mark.parametrize("step", ["chunk", "flush"])
def test_a_full_disk_leaves_the_old_model(saved, monkeypatch, step):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def set_until_full(self, key, value, set=zarr.storage.LocalStore.set):
        await (full if key.startswith("factor_1/c") else set)(self, key, value)

    before = files(saved)
    if step == "chunk":
        monkeypatch.setattr(zarr.storage.LocalStore, "set", set_until_full)
    else:
        monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        cp(2).save(saved, overwrite=True)
    assert files(saved) == before


SNAPSHOTS = """
import shutil, sys, threading, zarr
from dtensor.storage import bundle
from dtensor.models import CPModel

zarr.config.set({"threading.max_workers": 1})  # no file changes during a copy
path, snapshots = sys.argv[1:]
lock, count, busy = threading.RLock(), 0, False

def snapshot(event, args):
    global count, busy
    if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir"):
        with lock:
            if not busy and str(args[0]).startswith(path):
                busy, count = True, count + 1
                shutil.copytree(path, f"{snapshots}/{count}")
                busy = False

sys.addaudithook(snapshot)
for weight in 1, 2:
    CPModel([weight], [[[1.0]], [[1.0]]]).save(path, overwrite=True)
"""


def test_a_kill_at_any_moment_leaves_a_whole_model(tmp_path):
    # A copy of the folder before each file operation is what a kill there would leave.
    path, snapshots = tmp_path / "model", tmp_path / "snapshots"
    path.mkdir()
    subprocess.run([sys.executable, "-c", SNAPSHOTS, path, snapshots], check=True)
    states = {frozenset(files(s).items()): s for s in sorted(snapshots.iterdir(), key=number)}
    seen = []
    for state in states.values():
        published = (state / "zarr.json").exists()
        seen.append(load(state).weights[0] if published else 0)
        cp(3).save(state, overwrite=published)
        assert len(list(state.iterdir())) == 2
    assert seen == sorted(seen)
    assert min(map(seen.count, (0, 1, 2))) > 3


def number(path):
    return int(path.name)


def test_saves_and_loads_at_the_same_time(saved):
    def work(weight):
        cp(weight).save(saved, overwrite=True)
        return load(saved).weights[0]

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(8))) <= set(range(8))


def test_a_moved_model_loads(saved, tmp_path):
    assert load(shutil.move(saved, tmp_path / "moved")).report == REPORT
