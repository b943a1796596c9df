import re
import signal
import subprocess
import sys
import tracemalloc
import warnings

import dask
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose

import dtensor as dt
from dtensor.cli import main
from dtensor.models import export
from dtensor.solvers.methods import named


def planted(shape=(12, 10, 8)):
    rng = np.random.default_rng(0)
    report = dt.Report("als", "converged", (0.125,), 2.0, 0.5)
    return dt.CPModel([2, 1], [rng.normal(size=(n, 2)) for n in shape], error=0.125, report=report)


def files(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.fixture(autouse=True)
def _workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    planted().save("model")
    zarr.create_array("x.zarr", data=planted().to_numpy(), chunks=(5, 5, 8))
    (tmp_path / "notes.npy").write_text("not an array")


@pytest.fixture
def calls(monkeypatch):
    """Stands in for the fits, and records their options."""
    seen = []

    def fit(x, **options):
        seen.append(options)
        warnings.warn("Not converged\nin 3 sweeps.", stacklevel=1)
        return planted()

    monkeypatch.setitem(vars(dt), "tucker", fit)
    monkeypatch.setitem(vars(dt), "cp", fit)
    return seen


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "dtensor", "tucker", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--max-error" in done.stdout
    assert "numpy" not in done.stderr


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("tucker --rank 3", {"rank": 3}),
        ("tucker --rank 3,None,2 -q", {"rank": (3, None, 2), "progress": False}),
        ("tucker --rank time=3,lat=none", {"rank": {"time": 3, "lat": None}}),
        ("tucker --max-error 1e-2 --memory 4GB", {"max_error": 0.01, "memory": "4GB"}),
        ("cp --rank 2 --starts 3 --seed 0 --tol 0", {"rank": 2, "starts": 3, "seed": 0, "tol": 0}),
        ("cp --rank 2 --max-passes 2.5", {"rank": 2, "max_passes": 2.5}),
        ("cp --rank 2 --nonnegative --ridge 1", {"rank": 2, "nonnegative": True, "ridge": 1}),
        ("cp --rank 2 --center 0,-1 --scale lat", {"rank": 2, "center": [0, -1], "scale": ["lat"]}),
        ("cp --rank 2 --loss poisson", {"rank": 2, "loss": "poisson"}),
        (
            "cp --rank 2 --constraints t=unimodal,0=simplex",
            {"rank": 2, "constraints": {"t": "unimodal", 0: "simplex"}},
        ),
        ("tucker --rank 2 --checkpoint c", {"rank": 2, "checkpoint": "c"}),
    ],
)
def test_only_given_options_are_passed_on(line, options, calls, capsys):
    assert main([*line.split(), "x.zarr", "-o", "out"]) == 0
    assert calls == [{"progress": True} | options]
    out, err = capsys.readouterr()
    assert err == "dtensor: warning: Not converged in 3 sweeps.\n"
    assert ("0.125" in out) == ("-q" not in line)
    assert dt.load("out").rank == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required"),
        ("tucker x.zarr -o out", "--rank --max-error"),
        ("tucker x.zarr --rank 2.5 -o out", "'2.5' is not like"),
        ("tucker x.zarr --rank a=2,3 -o out", "needs a name"),
        ("cp x.zarr --rank 2 --ranks 3 -o out", "unrecognized"),
        ("cp absent.zarr --rank 2 -o out", "absent.zarr"),
        ("cp model --rank 2 -o out", "is a model"),
        ("cp x.zarr --rank 2 -o model", "--overwrite"),
        ("cp x.zarr --rank 2 -o x.zarr --overwrite", "is the input"),
        ("cp x.zarr --rank 2 -o x.zarr/c/m", "inside it"),
        ("cp x.zarr --rank 2 -o . --overwrite", "never overwritten"),
        ("cp x.zarr --rank 2 -o notes.npy/m", "is a file"),
        ("cp x.zarr --rank 2 -o out --checkpoint out", "is the checkpoint"),
        ("cp x.zarr --rank 2 -o out --checkpoint x.zarr/fit", "inside it"),
        ("cp x.zarr --rank 2 -o out --workers 2", "needs --cluster"),
        ("cp x.zarr --rank 2 -o out --cluster local --queue long", "slurm or pbs"),
        ("cp x.zarr --rank 2 -o out --cluster local --workers 0", "workers must be at least 1"),
        ("cp x.zarr --rank 2 -o out --scheduler-file absent.json", "absent.json"),
        ("plan x.zarr --rank 2 --starts 2", "starts"),
        ("cp x.zarr --rank 2 -o out --value n", "needs --modes"),
        ("cp x.zarr --rank 2 -o out --factors out/tables", "inside it"),
        ("cp x.zarr --rank 2 -o out --factors model --overwrite", "never overwritten"),
        ("cp x*.npy --rank 2 -o out", "No file matches"),
        ("compress x.zarr -o out", "Give a bound"),
        ("compress x.zarr -o out --rmse 1 --rmse 2", "two bounds"),
        ("compress x.zarr -o x.zarr --rmse 1 --overwrite", "is the input"),
        ("reconstruct model -o out --dtype complex64", "float32"),
        ("reconstruct model -o out --region 12", "leaves nothing"),
        ("reconstruct model -o out --region time=0:2", "modes are 0 to 2"),
        ("reconstruct model -o out --region 0-2", "not like 5"),
        ("reconstruct model -o x.zarr --residual x.zarr --overwrite", "is the input"),
        ("info absent", "absent"),
        ("reconstruct x.zarr -o out", "not a dtensor model"),
        ("reconstruct model -o ./model/ --overwrite", "is the input"),
        ("reconstruct model -o x.zarr --overwrite", "never overwritten"),
        ("reconstruct model -o . --overwrite", "never overwritten"),
        ("reconstruct model -o notes.npy --overwrite", "never overwritten"),
    ],
)
def test_bad_input_gets_one_line_before_any_fit(line, message, calls, capsys, tmp_path):
    before = files(tmp_path)
    assert main(line.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), calls) == ("", 1, [])
    for extra in {"xarray", "pandas"} & set(err.replace(",", " ").split()):
        pytest.importorskip(extra)
    assert message in err
    assert files(tmp_path) == before


def test_info(capsys, tmp_path):
    for chunk in (tmp_path / "x.zarr" / "c").glob("*/*/*"):
        chunk.write_text("unreadable")
    assert main(["info", "x.zarr"]) == 0
    assert "12 x 10 x 8" in capsys.readouterr().out
    assert main(["info", "model"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert (rows["model"], rows["rank"], rows["error"]) == ("CP", "2", "0.125")


@pytest.mark.parametrize("block_bytes", [40, 200, 2000, 2**24])
@pytest.mark.parametrize(("name", "read"), [("out.npy", np.load), ("out.zarr", zarr.load)])
def test_reconstruct(name, read, block_bytes, monkeypatch, tmp_path):
    monkeypatch.setattr(export, "_BLOCK_BYTES", block_bytes * (20 if "zarr" in name else 1))
    command = ["reconstruct", "model", "-o", f"new/{name}"]
    assert [main(command), main(command), main([*command, "--overwrite"])] == [0, 2, 0]
    assert_allclose(read(f"new/{name}"), planted().to_numpy(), atol=1e-14, strict=True)
    assert [path.name for path in (tmp_path / "new").iterdir()] == [name]


@pytest.mark.parametrize("name", ["out.npy", "out.zarr"])
def test_reconstruct_is_out_of_core(name, monkeypatch):
    monkeypatch.setattr(export, "_BLOCK_BYTES", 2**20)
    planted((2, 2000, 1000)).save("large")
    tracemalloc.start()
    with dask.config.set(num_workers=2):
        status = main(["reconstruct", "large", "-o", name])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert status == 0
    assert peak < 12e6  # of 32 MB


@pytest.mark.parametrize("name", ["out.npy", "out.zarr"])
def test_a_failed_reconstruction_leaves_the_old_one(name, monkeypatch, tmp_path):
    def fail(form):
        raise OSError("No space left on device")

    command = ["reconstruct", "model", "-o", name, "--overwrite"]
    main(command)
    before = files(tmp_path)
    monkeypatch.setattr("dtensor.kernels.forms.Kruskal.dense", fail)
    assert main(command) == 2
    assert files(tmp_path) == before


def test_a_reconstruction_with_added_files_is_kept(tmp_path):
    command = ["reconstruct", "model", "-o", "out.zarr", "--overwrite"]
    main(command)
    (tmp_path / "out.zarr" / "notes.txt").write_text("mine")
    assert main(command) == 2
    assert (tmp_path / "out.zarr" / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "line", ["tucker --rank 2,none,2", "tucker --max-error 1e-5", "cp --rank 2"]
)
def test_fit_then_reconstruct(line, capsys):
    assert main([*line.split(), "x.zarr", "-o", "model", "--overwrite"]) == 0
    assert "passes" in capsys.readouterr().out
    assert main(["reconstruct", "model", "-o", "out.npy"]) == 0
    assert_allclose(np.load("out.npy"), planted().to_numpy(), atol=1e-3)


def test_fit_refuses_a_rank_above_the_size(capsys, tmp_path):
    assert main(["tucker", "x.zarr", "--rank", "2,11,2", "-o", "out"]) == 2
    assert capsys.readouterr().err.count("\n") == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("command", "methods"), [("tucker", named("tucker")), ("cp", named("cp"))])
def test_help_names_every_method(command, methods, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(methods) <= set(re.findall(r"[\w-]+", capsys.readouterr().out))


def test_plan(capsys):
    assert main(["plan", "x.zarr", "--rank", "2", "--method", "als", "--workers", "16"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert rows["fit"] == "cp, als"
    assert rows["workers"].startswith("16 with 1 thread")


def test_sigterm_keeps_the_model_so_far_beside_the_output(monkeypatch, capsys):
    def terminate(model):
        signal.raise_signal(signal.SIGTERM)

    fit = dt.cp
    line = ["cp", "x.zarr", "--rank=1", "--method=als", "-qo", "model", "--overwrite"]
    with monkeypatch.context() as patch:
        patch.setitem(vars(dt), "cp", lambda x, **options: fit(x, callback=terminate, **options))
        assert main([*line, "--checkpoint", "fit"]) == 143
    assert "model.interrupted" in capsys.readouterr().err
    assert dt.load("model").rank == 2
    assert dt.load("model.interrupted").report.stop_reason == "interrupted"
    assert main(["info", "fit"]) == 0
    assert "under way" in capsys.readouterr().out
    assert main([*line, "--checkpoint", "fit"]) == 0
    assert dt.load("model").report.converged


def test_a_local_cluster(capsys):
    assert main(["cp", "x.zarr", "--rank=2", "-o", "out", "--cluster=local", "--workers=1"]) == 0
    assert "http://127.0.0.1:" in capsys.readouterr().out
    assert dt.load("out").error < 1e-6


def labelled():
    xr = pytest.importorskip("xarray")
    pytest.importorskip("netCDF4")
    days = np.datetime64("2020-01-01", "ns") + np.arange(12) * np.timedelta64(1, "D")
    values = 100 * planted().to_numpy() + np.random.default_rng(1).normal(size=(12, 10, 8))
    attrs = {"units": "K", "valid_range": [values.min(), values.max()]}
    coords = {"time": days, "lat": np.arange(10.0), "lon": np.arange(8.0)}
    x = xr.DataArray(values, coords, name="t", attrs=attrs)
    x.to_netcdf("x.nc")
    return xr, x


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_reconstruct_writes_what_its_name_says(name, tmp_path):
    xr, x = labelled()
    assert main(["tucker", "x.nc", "--rank=2", "-o", "fit"]) == 0
    expected = dt.load("fit").to_numpy()
    command = ["reconstruct", "fit", "-o", name, "--overwrite"]
    part = ["--region", "lon=-1,time=2:9:3"]
    cases = [
        ([], x.copy(data=expected)),
        (["--dtype=uint8"], x.copy(data=expected.round().clip(0, 255).astype("u1"))),
        ([*part, "--dtype=float32"], x.copy(data=expected.astype("f4"))[2:9:3, :, -1:]),
        ([*part, "--residual", "x.nc"], (x - expected)[2:9:3, :, -1:]),
    ]
    for options, wanted in cases:
        assert main([*command, *options]) == 0
        assert (tmp_path / name).is_file() == name.endswith(".nc")
        with xr.open_dataset(name) as found:
            xr.testing.assert_allclose(found.t, wanted, atol=1e-9)
            assert (found.t.dtype, found.t.attrs) == (wanted.dtype, {"units": "K"})
    assert main(["reconstruct", "fit", "-o", "x.nc", "--overwrite"]) == 2


def test_gaps_never_become_integers(capsys, tmp_path):
    x = planted().to_numpy()
    x[:, 0, 0] = np.nan
    with pytest.warns(dt.UnobservedWarning):
        dt.cp(x, 2).save("gappy")
    assert main(["reconstruct", "gappy", "-o", "out.npy", "--dtype=int16"]) == 2
    assert "--fill" in capsys.readouterr().err
    assert not (tmp_path / "out.npy").exists()


def test_a_summary_compares_bytes_on_disk(capsys, tmp_path):
    np.save("small.npy", planted().to_numpy().astype("i1"))
    assert main(["cp", "small.npy", "--rank=2", "-o", "out"]) == 0
    ratio = sum(map(len, files(tmp_path / "out").values())) / (128 + 960)
    assert f"{ratio:.2f}x larger than the input's files" in capsys.readouterr().out


def test_weights_come_from_a_file():
    xr, x = labelled()
    weight = np.cos(x.lat / 7)
    xr.Dataset({"t": x, "area": weight}).to_netcdf("both.nc")
    weight.rename("area").to_netcdf("w.nc")
    expected = dt.tucker(x, 1, weight=weight).error
    assert expected != pytest.approx(dt.tucker(x, 1).error, rel=1e-3)
    line = ["tucker", "both.nc", "--rank=1", "-o", "out", "--overwrite", "--weight-variable=area"]
    for options in [], ["--weight=w.nc"]:
        assert main([*line, *options]) == 0
        assert dt.load("out").error == pytest.approx(expected)


def test_compress_and_back(capsys):
    pytest.importorskip("constriction")
    xr, x = labelled()
    xr.Dataset({"t": x, "u": x / 2, "v": x / 3}).drop_attrs().to_netcdf("all.nc")
    bounds = ["--max-abs-error=0.5,u=2", "--rmse=v=0.1"]
    assert main(["compress", "all.nc", "-o", "small.zarr", *bounds]) == 0
    assert "than the input's files" in capsys.readouterr().out
    assert main(["info", "small.zarr"]) == 0
    assert "12 x 10 x 8, float64, rmse 0.1\non disk" in capsys.readouterr().out
    assert main(["reconstruct", "small.zarr", "-o", "back.nc"]) == 0
    line = ["reconstruct", "small.zarr", "--variable=u", "--residual=all.nc", "-o", "left.npy"]
    assert main(line) == 0
    with xr.open_dataset("back.nc") as back:
        assert 0.4 < abs(back.t - x).max() <= 0.5 < abs(back.u - x / 2).max() <= 2
        assert 0.09 < np.sqrt(np.square(back.v - x / 3).mean()) <= 0.1
        assert_allclose(np.load("left.npy"), x / 2 - back.u)
