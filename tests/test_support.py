"""Every cell of the documented grid either has its effect or is refused by name."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
from oracles import congruence, dense, true_error

import dtensor as dt

PAGE = Path(__file__).parents[1] / "docs" / "inputs.md"
HEAD, _, *ROWS = (
    [cell.strip() for cell in line.split("|")[1:-1]]
    for line in PAGE.read_text().splitlines()
    if line.startswith("|")
)
ONLY = {"max_error": "tucker", "l1": "cp", "fixed": "cp", "constraints": "cp"}
CELLS = [
    (*row[:2], need, bool(cell))
    for row in ROWS
    for need, cell in zip(HEAD[2:], row[2:])
    if ONLY.get(need, row[0]) == row[0]
]


SHAPE = (70, 66, 60)
RNG = np.random.default_rng(0)
FACTORS = [RNG.random((n, 2)) * (RNG.random((n, 2)) < 0.5) for n in SHAPE]
X = dense((np.ones(2), FACTORS))
X += 0.01 * RNG.random(SHAPE) * (X > 0)
HOLED = np.where(RNG.random(SHAPE) < 0.3, np.nan, X)


def gaps(fit):
    assert true_error(X, fit(HOLED, 2)) < 0.05


def weight(fit):
    x, spoiled = X[:30, :24, :20], np.isnan(HOLED[:30, :24, :20])
    model = fit(x + spoiled, 2, weight=np.where(spoiled, 1e-6, 1 + x))
    assert true_error(x, model) < 0.05


def sparse_input(fit):
    assert true_error(X, fit(pytest.importorskip("sparse").COO.from_numpy(X), 2)) < 0.05


def nonnegative(fit):
    model = fit(X, 2, nonnegative=True)
    assert true_error(X, model) < 0.05
    assert min(f.min() for f in model.factors) >= 0 > min(f.min() for f in fit(X, 2).factors)


def max_error(fit):
    for bound, rank in (0.05, 2), (0.9, 1):
        model = fit(X, max_error=bound)
        assert true_error(X, model) <= bound
        assert model.rank == (rank,) * 3


def init(fit):
    """Thirty disjoint components tie at rank 1, so only the start can choose among them."""
    factors = [np.eye(n)[:, :30] for n in SHAPE]
    for r in 3, 17:
        weights = np.ones(30)
        if fit.func is dt.tucker and fit.keywords["method"] == "auto":
            weights[r] += 1e-4  # it looks beside its start, and may move on a tie
        chosen = [f[:, [r]] for f in factors]
        model = fit(dense((weights, factors)), 1, init=[f + 0.001 for f in chosen])
        assert congruence(model.factors, chosen) > 0.99


def ridge(fit):
    x = HOLED if fit.func is dt.tucker else X  # Tucker uses it only with gaps
    assert true_error(X, fit(x, 2, ridge=1e-6)) < 0.05 < true_error(X, fit(x, 2, ridge=10.0))


def l1(fit):
    assert true_error(X, fit(X, 2, l1=1e-6)) < 0.05 < true_error(X, fit(X, 2, l1=1.0))


def fixed(fit):
    assert true_error(X, fit(X, 2, fixed={0: FACTORS[0]})) < 0.05
    other = FACTORS[0] + 0.3
    assert congruence(fit(X, 2, fixed={0: other}).factors[:1], [other]) == pytest.approx(1)


def constraints(fit):
    factor = fit(X[:20, :20, :20], 2, constraints={0: "orthogonal"}).factors[0]
    assert abs(factor[:, 0] @ factor[:, 1]) < 1e-9


def loss(fit):
    x = X[:20, :20, :20]
    spikes = 5 * (np.random.default_rng(0).random(x.shape) < 0.01)
    assert true_error(x, fit(x + spikes, 2, loss=dt.Huber(0.01), tol=1e-3)) < 0.05


CHECKS = {name: globals()[name.replace(" ", "_")] for name in HEAD[2:]}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("call", "method", "need", "supported"), CELLS)
def test_cell(call, method, need, supported):
    check, fit = CHECKS[need], partial(getattr(dt, call), method=method)
    if supported:
        check(fit)
    else:
        refused = "(gaps|weight)" if need == "weight" else need  # one mechanism serves both
        with pytest.raises(ValueError, match=f"does not support {refused}"):
            check(fit)


@pytest.mark.parametrize(("call", "method"), [row[:2] for row in ROWS])
def test_every_method_takes_weights_that_are_a_product(call, method):
    spoiled = np.arange(20)[:, None, None] < 3
    x, weight = X[:20, :20, :20], np.where(spoiled, 1e-9, 1)
    model = getattr(dt, call)(x + spoiled, 2, method=method, weight=weight)
    assert true_error(x[3:], (model.to_numpy()[3:], [None] * 3)) < 0.05


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "option", ["weight", "nonnegative", "init", "ridge", "l1", "fixed", "constraints", "loss"]
)
def test_a_check_fails_if_its_option_is_ignored(option):
    def ignoring(x, rank, **options):
        options.pop(option, None)
        return dt.cp(x, rank, **options)

    with pytest.raises(AssertionError):
        CHECKS[option](partial(ignoring))
