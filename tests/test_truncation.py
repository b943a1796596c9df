"""Truncating models that were fitted with land or weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import dense

import dtensor as dt

pytestmark = pytest.mark.filterwarnings("ignore::dtensor.UnobservedWarning")
RNG = np.random.default_rng(0)
SHAPE = (24, 20, 16)
FACTORS = [RNG.normal(size=(n, 3)) for n in SHAPE]
X = dense(([1, 0.3, 0.1], FACTORS))
X += 0.02 * X.std() * RNG.normal(size=SHAPE)


def error(x, model, weight=1.0, center=None):
    about = x if center is None else x - np.mean(x, center, keepdims=True)
    return np.sqrt(np.nansum(weight * (x - model.to_numpy()) ** 2) / np.nansum(weight * about**2))


def test_what_a_model_does_on_land_has_no_say():
    """A large component lies wholly on land, so that only the other two matter."""
    land = np.zeros((1, *SHAPE[1:]), bool)
    land[:, :8, :7] = True
    factors = [f.copy() for f in FACTORS]
    factors[1][8:, 0] = factors[2][7:, 0] = 0
    core = np.einsum("r,ri,rj,rk->ijk", [100.0, 1, 1], *[np.eye(3)] * 3)
    model = dt.TuckerModel(core, factors, unobserved=[land])
    assert_allclose(model.truncate(2).to_numpy(), model.to_numpy(), atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "center"), [("land", 0), ("profile", None), ("profile", 0), ("map", None)]
)
def test_the_estimate_is_close_and_the_bound_holds(kind, center):
    rng, x = np.random.default_rng(1), X + 3 * (center is not None)
    weight = {"land": 1.0, "profile": 50 * rng.random((20, 1)) ** 4, "map": rng.random((20, 16))}
    weight = weight[kind] * np.ones(SHAPE[1:])
    if kind == "land":
        x[:, :8, :7] = np.nan
    model = dt.tucker(x, 3, weight=weight, center=center)
    small, direct = model.truncate(2), dt.tucker(x, 2, weight=weight, center=center)
    assert small.score(x) == pytest.approx(error(x, small, weight))
    assert small.score(x) <= 1.002 * direct.error
    assert small.report.history[-1] == pytest.approx(error(x, small, weight, center), rel=0.01)
    assert small.error == (pytest.approx(small.score(x)) if kind == "profile" else None)
    reached = error(x, small, weight, center)
    for bound, rank in (reached + 0.025, 2), (reached - 0.005, 3):
        bounded = model.truncate(max_error=bound)
        assert error(x, bounded, weight, center) <= bound
        assert max(bounded.rank) == rank


def test_no_bound_is_promised_without_the_weights():
    model = dt.tucker(X, 3)
    model.weighting = None
    with pytest.raises(ValueError, match="too many to keep"):
        model.truncate(max_error=0.5)
    assert model.truncate(2).weighting is None
