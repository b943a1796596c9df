"""Checkpoints that version 0.1 wrote, in format 1, must carry on in every release.

`write` made the streamed ones. Fixtures are never rewritten: a new format gets a folder of its own.
"""

import shutil
from contextlib import suppress
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest

import dtensor as dt

FOLDER = Path(__file__).parent / "fixtures" / "checkpoints-v1"
FITS = {
    "tucker": (dt.tucker, {"rank": 2, "center": 0}),
    "bounded": (dt.tucker, {"max_error": 0.05}),
    "singleshot": (dt.tucker, {"rank": 2, "method": "singleshot-inexact"}),
    "als": (dt.cp, {"rank": 2, "method": "als"}),
    "mwu": (dt.cp, {"rank": 2, "method": "mwu"}),
}
"""Each was stopped after one sweep."""
FIXED = {"tol": 1e-9, "nonnegative": True, "fixed": {2: np.arange(24.0)[:, None] % [5, 3, 7] + 1}}
STREAMED = {
    "cp-sweep": (dt.cp, {"tol": 1e-9}),
    "cp-fixed-sweep": (dt.cp, FIXED),
    "cp-gaps-sweep": (dt.cp, {"tol": 1e-9}),
    "tucker-gaps-sweep": (dt.tucker, {}),
    **{
        f"{call.__name__}-{end}": (call, {})
        for call in (dt.cp, dt.tucker)
        for end in ("midpass", "finished", "onepass")
    },
}
"""Fits of a tensor that is too large for their memory. A name ends with how the fit did."""


class Walltime(Exception):
    pass


def data():
    """Integers, so that every machine hashes the same values."""
    i, j, k = np.indices((150, 4, 3))
    return 9 * (i % 7) * (j + 1) * (k + 2) + 20 * (i % 5 - 2) * (j - 1) * (k - 1) + i * j * k % 11


def streamed(name, passes=np.inf, shift=0, rank=3, **options):
    """The fit, and the passes that it has read. It fails if it reads more than `passes`."""
    i, j, k = np.indices((48, 40, 24))
    values = (i % 7) * (j % 4 + 1) * (k % 5 + 1) + 3 * (i % 5) * (j % 6) * (k % 3 + 1)
    values = (values + 2 * (i % 3) * (j % 9) * (k % 7) + (i * i + j * k) % 61).astype(float)
    values[-1, -1, -1] += shift
    if "gaps" in name:
        values[(i + 2 * j + 3 * k) % 13 == 0] = np.nan
    read = []

    def counted(block):
        read.append(block.size / values.size)
        if sum(read) > passes:
            raise Walltime
        return block

    x = da.from_array(values, (8, 10, 12)).map_blocks(counted, meta=np.empty((0, 0, 0)))
    call, own = STREAMED[name]
    with dask.config.set(scheduler="threads", num_workers=1):
        return call(x, rank, memory="1.1MB", **own, **options), sum(read)


def write(name):
    ends = {"sweep": {"callback": bool}, "midpass": {"passes": 2.15}, "onepass": {"max_passes": 1}}
    with suppress(Walltime):
        streamed(name, checkpoint=FOLDER / name, **ends.get(name.rpartition("-")[2], {}))


@pytest.mark.parametrize("name", FITS)
def test_it_carries_on_to_the_same_error(name, tmp_path):
    call, options = FITS[name]
    path = shutil.copytree(FOLDER / name, tmp_path / name)
    sweeps = []
    model = call(
        data(), checkpoint=path, callback=lambda m: sweeps.append(m.report.sweeps), **options
    )
    assert sweeps[0] == 2
    assert model.report.converged
    assert model.error == pytest.approx(call(data(), **options).error, rel=3e-3)


@pytest.mark.parametrize("name", STREAMED)
def test_a_streamed_fit_carries_on_to_the_same_error(name, tmp_path):
    path, sweeps = shutil.copytree(FOLDER / name, tmp_path / name), []
    model, read = streamed(name, checkpoint=path, callback=lambda m: sweeps.append(m.report.sweeps))
    assert model.report.converged
    assert model.error == pytest.approx(streamed(name)[0].error, rel=3e-3)
    if name.endswith("finished"):
        assert not sweeps
        assert read < 1.1
    elif not name.endswith("midpass"):
        assert sweeps[0] == 2
    if "fixed" in name:
        given = FIXED["fixed"][2]
        np.testing.assert_allclose(model.factors[2], given / np.linalg.norm(given, axis=0))
        assert min(factor.min() for factor in model.factors) >= 0
    again, read = streamed(name, checkpoint=path)
    assert again.error == pytest.approx(model.error)
    assert read < 1.1


@pytest.mark.parametrize("name", ["cp-sweep", "tucker-finished"])
def test_it_refuses_other_data(name, tmp_path):
    with pytest.raises(ValueError, match="other data"):
        streamed(name, shift=50, checkpoint=shutil.copytree(FOLDER / name, tmp_path / name))


@pytest.mark.parametrize("name", ["cp-onepass", "tucker-onepass"])
@pytest.mark.filterwarnings("ignore::dtensor.ConvergenceWarning")
@pytest.mark.parametrize("rank", [2, 3])
def test_raising_max_passes_from_1_carries_on(name, rank, tmp_path):
    first, _ = streamed(name, rank=rank, checkpoint=tmp_path / "c", max_passes=1)
    model, _ = streamed(name, rank=rank, checkpoint=tmp_path / "c", max_passes=30)
    assert model.report.history[: first.report.sweeps] == first.report.history
    assert model.report.sweeps > first.report.sweeps
    assert model.error == pytest.approx(streamed(name, rank=rank)[0].error, rel=3e-3)
