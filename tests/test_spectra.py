"""A Tucker model's spectra leave out the places that were never observed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import unfolding

import dtensor as dt

SHAPE = (12, 400, 300)


def masks(*shapes):
    rng = np.random.default_rng(1)
    return [rng.random(shape) < 0.3 for shape in shapes]


@pytest.mark.parametrize(
    "unobserved", [masks((1, 400, 300)), masks((12, 1, 1)), masks((1, 400, 300), (12, 1, 300))]
)
@pytest.mark.parametrize("ranks", [(3, 4, 5), (None, 4, 5)])
def test_each_modes_squares_add_up_to_the_observed_part(unobserved, ranks):
    rng = np.random.default_rng(0)
    factors = [r and rng.normal(size=(n, r)) for n, r in zip(SHAPE, ranks)]
    core = rng.normal(size=[r or n for n, r in zip(SHAPE, ranks)])
    model = dt.TuckerModel(core, factors, unobserved=unobserved)
    seen = np.nan_to_num(model.to_numpy())
    for mode, (values, filled) in enumerate(zip(model.spectra(), model.filled().spectra())):
        assert len(values) == len(filled)
        assert values @ values == pytest.approx(np.sum(seen**2))
        if all(mask.shape[mode] == 1 for mask in unobserved):
            assert_allclose(values, np.linalg.svdvals(unfolding(seen, mode))[: len(values)])


def test_what_the_model_holds_over_land_does_not_count():
    rng = np.random.default_rng(0)
    land = np.zeros((1, 6, 5), bool)
    land[:, :3, :2] = True
    calm = rng.normal(size=(3, 6, 5))
    factors = [rng.normal(size=(9, 3)), None, None]
    a, b = (dt.TuckerModel(c, factors, unobserved=[land]) for c in (calm, calm + 1e3 * land))
    for first, second in zip(a.spectra(), b.spectra()):
        assert_allclose(first, second)


@pytest.mark.filterwarnings("ignore::dtensor.UnobservedWarning")
def test_a_fits_shares_add_up_to_what_it_explains():
    x = np.array(dt.synthetic.tucker((40, 30, 25), 4, noise=0.2)[0])
    x[:, :12, :14] = np.nan
    model = dt.tucker(x, 5)
    for values in model.spectra():
        shares = values**2 / model.report.norm**2
        assert shares.sum() == pytest.approx(model.explained_variance, abs=0.005)
