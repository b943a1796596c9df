"""With `memory`, every method stays within it, or refuses as its plan does, before any read."""

import dask.array as da
import numpy as np
import pytest
from oracles import Counted, low_rank, peak_bytes

import dtensor as dt
from dtensor.blocked import as_blocked, tiling
from dtensor.solvers.methods import named

sparse = pytest.importorskip("sparse")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FITS = [(model, {"method": name}) for model in ("tucker", "cp") for name in named(model)]
FITS += [("tucker", {"nonnegative": True}), ("cp", {"nonnegative": True})]
LENGTH = 60_000


def long_tensor(kind, length=LENGTH):
    if kind == "sparse":
        return sparse.random((length, 9, 8), nnz=500, random_state=0)
    return np.abs(low_rank((length, 4, 3), (2, 2, 2), noise=0.1))


@pytest.mark.parametrize(("model", "options"), FITS)
@pytest.mark.parametrize("kind", ["dense", "sparse", "uncompressed"])
def test_the_least_budget_that_is_accepted_is_kept(kind, model, options):
    if kind == "uncompressed" and model == "cp":
        pytest.skip("CP compresses every mode")
    x, fit = long_tensor(kind), getattr(dt, model)
    rank, options = (None, 2, 2) if kind == "uncompressed" else 2, {"max_sweeps": 3, **options}
    fit(long_tensor(kind, 5000), rank, **options)  # imports and compiles
    for memory in 2**22 * 1.25 ** np.arange(30):
        try:
            dt.plan(x, rank, model=model, memory=int(memory), **options)
            break
        except MemoryError:
            with pytest.raises(MemoryError, match="needs about .* the memory budget is"):
                fit(x, rank, memory=int(memory), **options)
    assert memory / 8 < peak_bytes(lambda: fit(x, rank, memory=int(memory), **options)) < memory


@pytest.mark.parametrize("fit", [dt.tucker, dt.cp])
def test_a_refusal_comes_before_the_pass_for_the_means(fit):
    source = Counted(long_tensor("dense", 100_000), (1000, 4, 3))
    with pytest.raises(MemoryError, match="Fitting a model of this rank needs about"):
        fit(source.dask, 2, center=0, memory="8MB")
    assert source.passes == 0


def test_gaps_that_would_break_the_budget_are_refused_when_they_show():
    x = long_tensor("dense")
    assert dt.cp(x, 2, memory="55MB").error < 0.5
    x[::3, 1, 1] = np.nan
    with pytest.raises(MemoryError, match="the memory budget is"):
        dt.cp(x, 2, memory="55MB")


@pytest.mark.parametrize("chunks", range(3, 40, 3))
@pytest.mark.parametrize("widths", [(0, 0, 0), (5, 5, 5)])
def test_uneven_cuts_keep_the_largest_tile_within_its_size(chunks, widths):
    source = as_blocked(da.zeros((200, 190, 170), chunks=chunks)).source
    grid = tiling.grid(source, tiling.plan_cuts(source, 2**20, widths))
    assert 8 * np.prod([np.diff(edges).max() for edges in grid]) <= 2**20
