"""Errors on real data, against TensorLy 0.10 and pyttb 1.8.6 run to tight tolerances."""

import numpy as np
import pytest
from oracles import true_error

import dtensor as dt
from benchmarks import datasets

pytestmark = pytest.mark.filterwarnings("ignore::dtensor.DegeneracyWarning")


def check(call, x, rank, reference, most_passes=np.inf):
    model = call(x, rank)
    assert model.error <= 1.005 * reference
    assert model.score(x) == pytest.approx(model.error, rel=1e-3)
    assert model.report.passes <= most_passes
    assert call(x, rank, tol=1e-6).error <= reference * (1 + 5e-5)
    return model


def test_amino(data):
    x = datasets.amino(data)
    assert true_error(x, check(dt.cp, x, 3, 0.025049)) == pytest.approx(0.025049, rel=1e-3)


@pytest.mark.parametrize(
    ("call", "rank", "reference", "passes"),
    [
        (dt.tucker, (30, 30, 10), 0.048319, 4.25),
        (dt.tucker, (10, 10, 10), 0.074711, 4.25),
        (dt.cp, 20, 0.060828, np.inf),
    ],
)
def test_indian_pines(call, rank, reference, passes):
    pytest.importorskip("tensorly")
    check(call, datasets.indian_pines(), rank, reference, passes)


def test_video(data):
    pytest.importorskip("av")
    check(dt.tucker, datasets.video(data), (20, 40, 40), 0.137785, 4.25)
