import json
from functools import partial

import numpy as np
import pytest

from benchmarks import measure, out_of_core, race, sparse
from benchmarks.__main__ import main, verdict
from benchmarks.cases import CASES
from benchmarks.isolate import isolated
from benchmarks.peers import PEERS
from dtensor import synthetic


@pytest.mark.parametrize("make", [synthetic.tucker, synthetic.cp])
@pytest.mark.parametrize("shape", [(9, 8), (130, 100, 90), (6, 5, 4, 3)])
def test_error_and_difference_match_their_definitions(make, shape, tmp_path):
    x, model = make(shape, 3, noise=0.3)
    x = x.compute()
    np.save(tmp_path / "x.npy", x)
    other = type(model)(model[0], [f + 0.01 for f in model.factors])
    norm, a, b = np.linalg.norm, model.dense(), other.dense()
    assert measure.error(tmp_path / "x.npy", other) == pytest.approx(norm(x - b) / norm(x))
    gaps = np.random.default_rng(0).random(shape) < 0.4
    np.save(tmp_path / "x.npy", np.where(gaps, np.nan, x))
    seen = norm((x - b)[~gaps]) / norm(x[~gaps])
    assert measure.error(tmp_path / "x.npy", other) == pytest.approx(seen)
    assert out_of_core.difference(model, other) == pytest.approx(norm(a - b) / norm(a))


@pytest.mark.parametrize(
    ("job", "name"), [(job, name) for job in PEERS for name in PEERS[job] if "genten" not in name]
)
def test_a_peer_gets_the_fewest_sweeps_that_reach_the_error(job, name, tmp_path):
    pytest.importorskip(name.partition(":")[0])
    x = np.random.default_rng(0).standard_normal((14, 13, 12))
    if job == "masked-cp":
        x[x.round(2) * 100 % 4 == 0] = np.nan
    np.save(tmp_path / "x.npy", x)
    setting = PEERS[job][name]
    fit = partial(setting.fit, setting.convert(x), 3 if job.endswith("cp") else (3, 3, 3))

    def score(result):
        return measure.error(tmp_path / "x.npy", setting.form(result))

    target = (score(fit(10, 0)) + score(fit(11, 0))) / 2
    assert race.fewest_sweeps(setting, fit, score, 0, target, cap=60)["sweeps"] == 11
    hopeless = race.fewest_sweeps(setting, fit, score, 0, 0.1, cap=0.01)
    assert not hopeless["reached"]
    assert hopeless["error"] > 0.5


def test_cases_name_known_settings():
    for case in CASES.values():
        assert case.job in race.JOBS
        assert set(case.peers.split()) <= set(PEERS[case.job])


def test_a_capped_peer_gives_a_lower_bound():
    peer = {"library": "slow", "seconds": 10.0, "sweeps": 9, "reached": False}
    assert "slow, >20.0x" in verdict([{"seconds": 0.5}, peer | {"seeds": [peer]}])


def test_a_failure_in_a_subprocess_is_reported():
    with pytest.raises(RuntimeError, match="FileNotFoundError"):
        isolated(measure.error, "absent.npy", None)


def test_the_command(tmp_path, capsys):
    pytest.importorskip("tensorly")
    main(["tucker-order4", "cp-amino", "--quick", "--json", str(tmp_path / "rows.json")])
    printed = capsys.readouterr().out
    assert "fastest peer" in printed
    assert "cp-amino: skipped, needs amino/amino.npy" in printed
    record = json.loads((tmp_path / "rows.json").read_text())
    ours, tensorly, *_ = record["cases"]["tucker-order4"]["rows"]
    assert ours["error"] < 0.1
    assert tensorly["error"] == pytest.approx(ours["error"], rel=1e-3)
    assert record["machine"]["versions"]["numpy"] == np.__version__
    with pytest.raises(SystemExit):
        main(["--json", str(tmp_path / "rows.json")])


@pytest.mark.parametrize("name", out_of_core.INPUTS)
def test_large_inputs_have_the_size_asked_for(name):
    x = out_of_core.lazy(name, 30)
    assert x.nbytes == pytest.approx(30e9, rel=0.1)
    assert (x.ndim == 6) == (name == "order6")
    assert (max(x.shape) > 900_000) == (name == "long")


def test_out_of_core_passes(tmp_path, capsys):
    out_of_core.main(["passes", str(tmp_path), "--gigabytes", "0.001"])
    rows = capsys.readouterr().out.splitlines()[2:]
    assert len(rows) == 3
    assert all(float(row.split()[-3]) >= 1 for row in rows)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("make", [synthetic.tucker, synthetic.cp])
def test_the_skewed_tensor_and_its_error(make):
    pytest.importorskip("sparse")
    x = sparse.skewed((90, 80, 70, 6), 5000)
    assert x.nnz == np.count_nonzero(x.todense()) == 5000
    counts = np.bincount(x.coords[0])
    assert counts.max() > 3 * np.median(counts)
    model = make(x.shape, 3)[1].times(0.1)
    distance = np.linalg.norm(x.todense() - model.dense())
    assert measure.sparse_error(x, model) == pytest.approx(distance / np.linalg.norm(x.data))


def test_sparse_tucker_beside_pyttb(capsys):
    pytest.importorskip("sparse")
    pytest.importorskip("pyttb")
    sparse.main(["tucker", "--shape", "40", "30", "20", "--nonzeros", "900", "--cap", "2"])
    ours, theirs = (float(part[:8]) for part in capsys.readouterr().out.split("error ")[1:])
    assert ours <= 1.002 * theirs < 1  # pyttb has one start, which can end in a higher minimum


def test_survey_prints_a_row_for_each_fit_and_feature(capsys):
    pytest.importorskip("tensorly")
    from benchmarks.survey.__main__ import main

    main(["hooi", "mapped", "--size", "small", "--peers", "tensorly"])
    rows = [row.split() for row in capsys.readouterr().out.splitlines()[1:4]]
    assert [" ".join(row[:2]) for row in rows] == ["tucker hooi", "tucker .npy", "cp .npy"]
    assert all(float(row[2]) > 0 and row[-1].startswith("tensorly") for row in rows)
