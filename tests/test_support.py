"""Every cell of the documented grid either works or is refused by name."""

from pathlib import Path

import numpy as np
import pytest
from oracles import dense, true_error

import dtensor as dt

PAGE = Path(__file__).parents[1] / "docs" / "inputs.md"
HEAD, _, *ROWS = (
    [cell.strip() for cell in line.split("|")[1:-1]]
    for line in PAGE.read_text().splitlines()
    if line.startswith("|")
)
ONLY = {"max_error": "tucker", "l1": "cp", "fixed": "cp"}
CELLS = [
    (*row[:2], need, bool(cell))
    for row in ROWS
    for need, cell in zip(HEAD[2:], row[2:])
    if ONLY.get(need, row[0]) == row[0]
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("call", "method", "need", "supported"), CELLS)
def test_cell(call, method, need, supported):
    rng = np.random.default_rng(0)
    factors = [rng.random((n, 2)) * (rng.random((n, 2)) < 0.5) for n in (70, 66, 60)]
    x = source = dense((np.ones(2), factors))
    x += 0.01 * rng.random(x.shape) * (x > 0)
    options = {
        "nonnegative": {"nonnegative": True},
        "max_error": {"max_error": 0.05, "rank": None},
        "init": {"init": factors},
        "ridge": {"ridge": 1e-3},
        "l1": {"l1": 1e-3},
        "fixed": {"fixed": {0: factors[0]}},
    }.get(need, {})
    if need == "gaps":
        x[-1, -1, -1] = np.nan
    if need == "sparse input":
        source = pytest.importorskip("sparse").COO.from_numpy(x)

    def fit():
        return getattr(dt, call)(source, **{"rank": 2, **options}, method=method)

    if supported:
        assert true_error(x, fit()) < 0.05
    else:
        with pytest.raises(ValueError, match=f"does not support {need}"):
            fit()
