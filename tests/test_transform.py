"""New slices, against least squares on the explicit design matrix."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import Counted, dense, random_chunks, unfolding
from scipy.optimize import nnls

import dtensor as dt

SHAPE = (8, 7, 6)


def made(kind, shape=SHAPE, **context):
    rng = np.random.default_rng(0)
    if kind == "cp":
        return dt.CPModel([3.0, 2.0, 0.5], [rng.random((n, 3)) for n in shape], **context)
    factors = [rng.random((n, r)) for n, r in zip(shape, (3, 2, 4))]
    return dt.TuckerModel(rng.normal(size=(3, 2, 4)), factors, **context)


def expected(model, new, mode, solve=lambda a, b: np.linalg.lstsq(a, b)[0]):
    head, factors = model
    factors = [np.eye(f.shape[1]) if m == mode else f for m, f in enumerate(factors)]
    design = unfolding(dense((head, factors)), mode).T
    return np.array([solve(design[row == row], row[row == row]) for row in unfolding(new, mode)])


def slices(mode, gaps=0.0, shape=SHAPE, count=5):
    rng = np.random.default_rng(mode)
    x = rng.normal(size=(*shape[:mode], count, *shape[mode + 1 :]))
    return np.where(rng.random(x.shape) < gaps, np.nan, x)


@pytest.mark.parametrize("gaps", ["none", "scattered", "last"])
@pytest.mark.parametrize("mode", range(3))
@pytest.mark.parametrize("kind", ["cp", "tucker"])
def test_rows_are_least_squares_from_one_pass(kind, mode, gaps):
    model, new = made(kind), slices(mode, 0.3 * (gaps == "scattered"))
    new[-1, -1, -1] = np.nan if gaps == "last" else 1
    source = Counted(new, random_chunks(new.shape, np.random.default_rng(mode)))
    assert_allclose(model.transform(source.dask, mode), expected(model, new, mode), atol=1e-9)
    assert source.passes == 1


@pytest.mark.parametrize("kind", ["cp", "tucker"])
def test_many_tiles_of_which_one_has_a_gap(kind, on_cluster):
    shape = (70, 120, 110)
    model, new = made(kind, shape), slices(1, shape=shape, count=130)
    new[-1, -1, -1] = np.nan
    with on_cluster():
        rows = model.transform(da.from_array(new, (20, 50, 60)), 1)
    assert_allclose(rows, expected(model, new, 1), atol=1e-9)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_extreme_units(unit):
    model, new = made("cp"), slices(0, 0.1)
    scaled = dt.CPModel(model.weights * unit, model.factors)
    assert_allclose(scaled.transform(new * unit), expected(model, new, 0))


@pytest.mark.parametrize("gaps", [0, 0.3])
def test_a_nonnegative_mode_stays_so(gaps):
    model, new = made("cp", nonnegative=[1]), slices(1, gaps) + 0.5
    wanted = expected(model, new, 1, lambda a, b: nnls(a, b)[0])
    assert (wanted == 0).any()
    assert_allclose(model.transform(new, 1), wanted, atol=1e-9)
    assert (model.transform(slices(0), 0) < 0).any()


@pytest.mark.parametrize("kind", ["cp", "tucker"])
def test_sparse_slices(kind):
    sparse = pytest.importorskip("sparse")
    model, new = made(kind), slices(2, 0.5)
    observed = sparse.COO.from_numpy(new, fill_value=np.nan)
    assert_allclose(model.transform(observed, 2), expected(model, new, 2))
    new = np.nan_to_num(new)
    assert_allclose(model.transform(sparse.COO(new), 2), expected(model, new, 2))


def test_one_slice_an_empty_slice_and_an_unobserved_place():
    mask = np.zeros((1, 7, 6), bool)
    mask[0, 2, 3] = True
    model, new = made("cp", unobserved=[mask]), slices(0)
    wanted = expected(model, np.where(mask, np.nan, new), 0)
    assert_allclose(model.transform(new[1]), wanted[1:2])
    new[3] = wanted[3] = np.nan
    assert_allclose(model.transform(new), wanted)


def test_an_uncompressed_mode_gives_core_slices():
    x = slices(0, count=8)
    model = dt.tucker(x, (3, None, 2), tol=1e-10)
    assert_allclose(model.transform(x, 1), unfolding(model.core, 1), atol=1e-9)


@pytest.mark.parametrize(("center", "scale"), [(None, None), (0, 1), (0, (1, 2)), (2, 0)])
@pytest.mark.parametrize("fit", [dt.cp, dt.tucker])
def test_the_training_data_gives_the_fitted_factors(fit, center, scale):
    x = np.asarray(dt.synthetic.cp((12, 11, 10), 2, noise=0.05)[0])
    model = fit(x, 2, center=center, scale=scale, tol=1e-12)
    for mode in range(3):
        assert_allclose(model.transform(x, mode), model.factors[mode], atol=1e-5)
        assert_allclose(
            model.transform(x.take([4], mode), mode), model.factors[mode][4:5], atol=1e-5
        )


def test_labels_are_matched():
    xr = pytest.importorskip("xarray")
    coords = {"sample": range(8), "site": list("abcdefg"), "depth": np.arange(6.0)}
    x = xr.DataArray(slices(0, count=8), coords)
    model = dt.tucker(x, 3, center="sample", scale="site")
    new = (x[:2] + 1).assign_coords(sample=[20, 21])
    rows = model.transform(new, "sample")
    assert (rows.dims, rows["sample"].values.tolist()) == (("sample", "component"), [20, 21])
    assert_allclose(model.transform(new[:, ::-1].T, "sample"), rows)
    assert_allclose(model.transform(new[1].T, "sample"), rows[1:])
    holed = new.where(new.site != "c")
    assert_allclose(model.transform(new.drop_sel(site="c")), model.transform(holed))
    assert model.score(x[:, ::-1].T) == pytest.approx(model.error)
    with pytest.raises(ValueError, match="1 of the labels of 'site', such as z"):
        model.transform(new.assign_coords(site=list("abcdefz")))
    with pytest.raises(ValueError, match=r"needs \(any, 7, 6\)"):
        model.transform(new.values[:, 1:])
