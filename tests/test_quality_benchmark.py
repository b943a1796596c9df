"""The quality benchmark's own parts: its algebra, its references, its bars and its command."""

import json
import subprocess
import sys

import numpy as np
import oracles
import pytest

from benchmarks.quality import algebra, fits, references, summary, tensors
from benchmarks.quality.__main__ import main
from benchmarks.quality.algebra import Entries, Model
from benchmarks.quality.cases import HALVES, Case, Problem, cases

SHAPE = (12, 10, 9)


def planted(kind, shape=SHAPE):
    rng = np.random.default_rng(0)
    ranks = [3] * len(shape) if kind == "cp" else [3, 2, 3, 2][: len(shape)]
    factors = [rng.random((n, r)) ** 2 for n, r in zip(shape, ranks)]
    return Model(rng.random(3 if kind == "cp" else ranks) + 0.5, factors)


def entries(x, missing):
    stored = ~np.isnan(x) if missing else x != 0
    return Entries(np.array(stored.nonzero()), x[stored], x.shape, missing)


@pytest.mark.parametrize("kind", ["cp", "tucker"])
@pytest.mark.parametrize("shape", [SHAPE, (6, 5, 4, 7)])
@pytest.mark.parametrize("absent", [0, np.nan])
def test_the_error_matches_its_definition(kind, shape, absent):
    rng, model = np.random.default_rng(1), planted(kind, shape)
    x = np.where(rng.random(shape) < 0.5, absent, rng.random(shape))
    for given in x, entries(x, bool(absent)):
        assert algebra.error(given, model) == pytest.approx(oracles.true_error(x, model))


@pytest.mark.parametrize(
    ("kind", "nonnegative", "form"),
    [
        *(("cp", False, form) for form in ("dense", "gaps", "zeros", "observed")),
        *(("tucker", False, form) for form in ("dense", "gaps", "zeros")),
        ("cp", True, "dense"),
        ("cp", True, "gaps"),
        ("tucker", True, "dense"),
    ],
)
def test_a_reference_is_as_good_as_the_planted_model(kind, nonnegative, form):
    rng, truth = np.random.default_rng(1), planted(kind)
    x = truth.dense() + 1e-3 * rng.standard_normal(SHAPE)
    if form in ("gaps", "observed"):
        x[rng.random(SHAPE) < 0.3] = np.nan
    given = x if form in ("dense", "gaps") else entries(x, form == "observed")
    problem = Problem("", "", kind, nonnegative, 3 if kind == "cp" else truth.core.shape, 0)
    best = references.search(problem, given, None, starts=3)
    assert best.error == pytest.approx(oracles.true_error(x, best.model))
    assert best.error < oracles.true_error(x, truth)
    assert algebra.match(best.model, truth) > 0.99
    assert not best.degenerate
    assert not nonnegative or min(a.min() for a in [best.model.core, *best.model.factors]) >= 0


def test_a_tensor_with_no_best_model_is_degenerate():
    x = np.zeros((2, 2, 2))
    x[0, 0, 1] = x[0, 1, 0] = x[1, 0, 0] = 1
    assert references.search(Problem("", "", "cp", False, 2, 0), x, None, starts=2).degenerate


def test_references_use_no_dtensor():
    code = "import sys, benchmarks.quality.references; assert 'dtensor' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_halves_share_no_problem():
    tune, report = ({case.problem.name for case in cases(half)} for half in HALVES)
    assert not tune & report
    for case in cases("tune") + cases("report") + cases("quick"):
        assert case.variant in fits.VARIANTS
        assert case.problem.data in tensors.REAL | tensors.SYNTHETIC


@pytest.mark.parametrize("variant", fits.VARIANTS)
def test_every_variant_is_the_same_tensor(variant):
    sparse = pytest.importorskip("sparse")
    x = planted("tucker").dense()
    given = fits.call(Case(Problem("", "", "tucker", False, (3, 2, 1), 0), variant, 0), x)
    values = given.x.compute() if hasattr(given.x, "compute") else given.x
    values = values.todense() if isinstance(values, sparse.COO) else values
    np.testing.assert_allclose(given.restore(oracles.st_hosvd(values, [3] * 3)).dense(), x)
    assert dict(zip(values.shape, given.rank)) == dict(zip(SHAPE, (3, 2, 1)))


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        ({}, []),
        ({"ratio": 1.005}, ["error"]),
        ({"ratio": 1.005, "match": 0.5, "degenerate": True}, []),
        ({"ratio": 1.03}, ["error", "silent"]),
        ({"ratio": 1.03, "warned": True}, ["error"]),
        ({"match": 0.9, "continuation": 0.98}, ["continuation", "match"]),
        ({"match": 0.9, "ratio": 0.99}, []),
        ({"held_out": 1.06, "passes": 7}, ["held-out", "plan"]),
    ],
)
def test_the_bars(change, missed):
    row = {"model": "cp", "degenerate": False, "penalised": False, "warned": False, "gaps": False}
    row |= {"ratio": 1.001, "match": 0.99, "passes": 3, "planned": 3}
    assert summary.missed(row | change) == missed


def test_the_command(tmp_path, capsys, monkeypatch):
    common = ["--cache", str(tmp_path), "--data", str(tmp_path), "--only", "^tails.*tucker|^amino"]
    main([*common, "--json", str(tmp_path / "rows.json")])
    assert "amino cp 3: skipped" in capsys.readouterr().out
    (row,) = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert row["ratio"] == pytest.approx(1, abs=0.01)
    monkeypatch.delattr(references, "search")  # the reference is now in the cache
    main([*common, "--compare", str(tmp_path / "rows.json")])
    assert "error / before: geometric mean 1.000" in capsys.readouterr().out


def test_the_race(tmp_path, capsys):
    pytest.importorskip("tensorly")
    main(["--race", "--cache", str(tmp_path), "--only", "^covid tucker", "--cap", "0.05"])
    _, row, _, total = capsys.readouterr().out.splitlines()
    assert row.startswith("covid tucker")
    assert total.endswith("of 1")
