"""Checkpoints in format 1, each stopped after one sweep, must carry on in every release."""

import shutil
from pathlib import Path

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


def data():
    """Integers, so that every machine hashes the same values."""
    i, j, k = np.indices((150, 4, 3))
    return 9 * (i % 7) * (j + 1) * (k + 2) + 20 * (i % 5 - 2) * (j - 1) * (k - 1) + i * j * k % 11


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
