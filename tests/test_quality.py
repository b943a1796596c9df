"""Default fits reach the best model that an independent solver finds, however the data comes."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks.quality import fits, summary
from benchmarks.quality.__main__ import run
from benchmarks.quality.cases import Case, Problem, cases
from benchmarks.quality.references import search

pytest.importorskip("sparse")

BARS = {name for name, bar in summary.BARS.items() if bar.share}
PROBLEMS = [
    Problem("covid", "", "cp", False, 4, 0),
    Problem("mean", "", "cp", False, 4, 0),
    Problem("mean", "land", "cp", False, 4, 0),
    Problem("mean", "land", "tucker", False, 4, 0),
    Problem("blocks", "", "cp", False, 6, 0),
    Problem("clusters", "", "cp", True, 8, 0),
    Problem("six", "", "cp", False, 5, 0),
    Problem("six", "", "tucker", False, 5, 0),
]


def failures(rows, bars):
    return "\n".join(summary.line(row) for row in rows if bars & set(summary.missed(row)))


def test_the_quick_part_meets_every_bar():
    rows = list(run(cases("quick"), None, None, partial(fits.measure, continued=True)))
    assert rows
    assert not failures(rows, BARS), failures(rows, BARS)


@pytest.mark.parametrize("draw", [3])
@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.name)
def test_quality_is_the_same_however_the_data_comes(problem, draw):
    """Each container, chunking, order of modes and idle limit; then the same with one NaN."""
    if problem.is_real:
        pytest.importorskip("tensorly")
    problem, rng = replace(problem, draw=draw), np.random.default_rng(draw)
    x, _ = problem.load(None)
    best = search(problem, x, None, starts=12)
    # A budget must be at least 1 MiB, and is below the data's size.
    variants = [name for name in fits.VARIANTS if name != "budget" or x.nbytes > 2**21]
    rows = [
        fits.measure(Case(problem, name, int(rng.integers(100))), x, None, best)
        for name in variants
    ]
    if not problem.gaps:
        problem = replace(problem, gaps="nan")
        x, held = problem.load(None)
        best = search(problem, x, held, starts=3)
        for name in rng.choice(variants, 2, replace=False):
            rows.append(fits.measure(Case(problem, name, int(rng.integers(100))), x, held, best))
    bars = BARS - {"plan"}
    assert not failures(rows, bars), failures(rows, bars)
