"""What a fit tells its user: errors by name, warnings, and the report's record of its choices."""

import logging
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from oracles import low_rank

import dtensor as dt
from dtensor.cli import main

UNITS = [
    ({"center": 0}, "the centred data"),
    ({"scale": 1}, "the scaled data"),
    ({"center": 0, "scale": 1}, "the centred and scaled data"),
]
SEEDED = {
    "tucker": lambda x, seed: dt.tucker(x, 2, method="one-pass", seed=seed).core,
    "cp": lambda x, seed: dt.cp(x, 2, method="sketched", seed=seed).weights,
    "select_rank": lambda x, seed: dt.select_rank(x, 2, starts=2, seed=seed).held_out[0],
    "stream": lambda x, seed: (
        dt.OnlineTucker(2, method=dt.Singleshot(start="random"), seed=seed)
        .partial_fit(x)
        .model.core
    ),
    "synthetic.tucker": lambda x, seed: dt.synthetic.tucker(x.shape, 2, seed=seed)[0].compute(),
    "synthetic.cp": lambda x, seed: dt.synthetic.cp(x.shape, 2, seed=seed)[0].compute(),
}


@pytest.fixture(scope="module")
def x():
    return 20 + low_rank((30, 20, 12), (2, 2, 2), noise=0.3) * np.logspace(0, 1, 20)[:, None]


@pytest.mark.parametrize("name", SEEDED)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_seed_may_be_a_generator_or_none(name, x):
    call, rng = SEEDED[name], np.random.default_rng(1)
    first = call(x, rng)
    assert_array_equal(first, call(x, np.random.default_rng(1)))
    assert not np.array_equal(first, call(x, rng))
    assert not np.array_equal(call(x, None), call(x, None))


def test_a_plan_and_a_checkpoint_take_any_seed(x, tmp_path):
    for seed in None, np.random.default_rng(0):
        assert dt.plan(x, 2, seed=seed) == dt.plan(x, 2)
    dt.cp(x, 2, method="als", seed=None, checkpoint=tmp_path / "c", callback=bool)
    assert dt.cp(x, 2, method="als", seed=None, checkpoint=tmp_path / "c").report.sweeps > 1


@pytest.mark.parametrize(("units", "_"), UNITS)
@pytest.mark.parametrize(
    ("call", "method"), [(dt.tucker, "auto"), (dt.tucker, "hooi"), (dt.cp, "auto"), (dt.cp, "als")]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_callback_sees_errors_in_the_data_s_units(call, method, units, _, x):
    seen = []
    final = call(x, 2, method=method, max_sweeps=3, callback=seen.append, **units)
    assert seen
    for model in *seen, final:
        assert model.error == pytest.approx(np.linalg.norm(x - model) / np.linalg.norm(x))


@pytest.mark.parametrize(("units", "fitted"), UNITS)
def test_each_error_that_is_shown_is_named(units, fitted, x, tmp_path, capsys):
    model = dt.tucker(x, 2, progress=True, checkpoint=tmp_path / "c", **units)
    own, last = model.error, model.report.history[-1]
    assert f"error of {fitted} {last:.5g}" in capsys.readouterr().err
    assert f"{own:.4g} in the data&#x27;s units; {last:.4g} of {fitted}" in model._repr_html_()
    model.save(tmp_path / "m")
    assert main(["info", str(tmp_path / "m")]) == 0
    assert f"{own:.6g} in the data's units; {last:.6g} of {fitted}" in capsys.readouterr().out
    assert main(["info", str(tmp_path / "c")]) == 0
    assert f"{last:.6g} of {fitted}" in capsys.readouterr().out


@pytest.mark.parametrize(("call", "rank"), [(dt.tucker, 4), (dt.cp, 9)])
def test_a_model_larger_than_its_data_warns_the_caller(call, rank):
    x = np.random.default_rng(0).normal(size=(5, 4, 4))
    with warnings.catch_warnings(record=True, action="always") as caught:
        call(x, 1)
        assert not caught
        model = call(x, rank)
    (warning,) = (w for w in caught if w.category is dt.OverfitWarning)
    assert f"{model.size} numbers, and the data only 80" in str(warning.message)
    assert warning.filename == __file__


def test_the_report_survives_saving_and_its_decisions_are_logged(tmp_path, caplog):
    x = dt.synthetic.cp((30, 20, 12), 3, noise=0.2)[0].compute()
    with caplog.at_level(logging.INFO, "dtensor"):
        model = dt.cp(x, 3, starts=3)
    report = model.report
    assert len(report.starts) == 3
    assert report.objective == pytest.approx(np.sum((x - model) ** 2))
    assert min(report.starts).objective == pytest.approx(report.objective)
    assert report.decisions
    assert tuple(r.getMessage() for r in caplog.records if r.name == "dtensor") == report.decisions
    model.save(tmp_path / "m")
    loaded = dt.load(tmp_path / "m").report
    assert loaded == report
    assert loaded.starts[0].match == report.starts[0].match
