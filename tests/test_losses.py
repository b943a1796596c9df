"""Fits under other losses, against formulas that share no code with them, and against pyttb."""

import sys

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import Counted, congruence, dense, mttkrp, peak_bytes, random_chunks
from scipy import stats
from scipy.special import huber

import dtensor as dt
from benchmarks import datasets
from dtensor.blocked import as_blocked, nonzeros
from dtensor.formats.weights import weighting
from dtensor.kernels import slopes as kernels
from dtensor.kernels.forms import Kruskal, Tucker
from dtensor.kernels.sparse import SparseBlock
from dtensor.objectives import LOSSES, restored
from dtensor.solvers import generalized, likelihood, slopes

sparse = pytest.importorskip("sparse")
pytestmark = pytest.mark.filterwarnings("error::dtensor.ConvergenceWarning")
SHAPE = (14, 12, 10)


def deviance(log_density):
    return lambda x, m: 2 * (log_density(x, np.maximum(x, 1e-300)) - log_density(x, m))


ORACLES = {
    "poisson": deviance(stats.poisson.logpmf),
    "bernoulli": lambda x, m: -2 * stats.bernoulli.logpmf(x, m / (1 + m)),
    "gamma": deviance(lambda x, m: stats.expon.logpdf(x, scale=m)),
    "negative-binomial": deviance(lambda x, m: stats.nbinom.logpmf(x, 4, 4 / (4 + m))),
    "huber": lambda x, m: 2 * huber(0.3, m - x),
}
SET = {**LOSSES, "negative-binomial": dt.NegativeBinomial(0.25), "huber": dt.Huber(0.3)}
NAMES = pytest.mark.parametrize("name", ORACLES)
DRAWS = {
    "poisson": lambda rng, m: rng.poisson(m),
    "bernoulli": lambda rng, m: rng.random(m.shape) < m / (1 + m),
    "gamma": lambda rng, m: rng.gamma(10, m / 10),
    "negative-binomial": lambda rng, m: rng.negative_binomial(4, 4 / (4 + m)),
    "huber": lambda rng, m: m + 0.2 * rng.standard_t(2, m.shape),
}


def drawn(name, shape=SHAPE, rank=2, level=1.0):
    rng = np.random.default_rng(0)
    truth = Kruskal(np.full(rank, level), [rng.gamma(1, 1, (n, rank)) + 0.05 for n in shape])
    return DRAWS[name](rng, dense(truth)).astype(float), truth


def listed(x):
    """With the NaN absent."""
    return sparse.COO(np.argwhere(x == x).T, x[x == x], x.shape, fill_value=np.nan)


def holed(x):
    return np.where(np.random.default_rng(1).random(x.shape) < 0.3, np.nan, x)


@NAMES
def test_a_loss_is_its_deviance_and_its_gradient_matches_finite_differences(name):
    x, truth = drawn(name)
    loss, model = SET[name], dense(truth) + 0.1
    assert_allclose(loss.value(x, model), ORACLES[name](x, model), rtol=1e-6, atol=1e-6)
    differences = (loss.value(x, model + 1e-6) - loss.value(x, model - 1e-6)) / 2e-6
    assert_allclose(loss.gradient(x, model), differences, rtol=1e-5, atol=1e-5)
    assert loss.curvature(x, model).min() >= 0
    assert restored(loss.name, loss.settings()) == loss


@pytest.mark.parametrize("name", ["poisson", "huber"])
@pytest.mark.parametrize("ranks", [3, (2, 3, 2), (None, 2, None)])
@pytest.mark.parametrize(
    "kind", ["numpy", "few", "dask", "coo", "dask-coo", "gaps", "listed", "weights"]
)
def test_a_pass_gives_the_loss_and_its_gradient(name, ranks, kind, monkeypatch):
    for limit, value in {"_SLAB": 150, "RUN": 100}.items():
        monkeypatch.setattr(kernels, limit, value)
    rng, loss, shape = np.random.default_rng(0), SET[name], (9, 8, 7)
    x, w = drawn("poisson", shape, level=0.02 if kind == "few" else 1)[0], np.ones(shape)
    x = holed(x) if kind in ("gaps", "listed") else x
    given = listed(x) if kind == "listed" else sparse.COO.from_numpy(x) if kind == "coo" else x
    if kind in ("dask", "dask-coo", "gaps", "weights"):
        given = da.from_array(given, random_chunks(shape, rng))
    tensor = as_blocked(given.map_blocks(sparse.COO.from_numpy) if kind == "dask-coo" else given)
    if kind == "weights":
        w = rng.random(shape) * (rng.random(shape) < 0.9)
        tensor = weighting(w := w / w.max(), tensor, None).apply(tensor)
    if ranks == 3:
        form = Kruskal(np.ones(3), [rng.random((n, 3)) + 0.1 for n in shape])
    else:
        core = rng.random([r or n for r, n in zip(ranks, shape)])
        form = Tucker(core, [r and rng.random((n, r)) + 0.1 for r, n in zip(ranks, shape)])

    def total(parts):
        return np.nansum(w * ORACLES[name](x, dense(kernels.with_parts(form, parts))))

    parts = kernels.parts(form)
    assert likelihood.total_loss(tensor, form, loss) == pytest.approx(total(parts), rel=1e-7)
    assert tensor.energy == pytest.approx(np.nansum(w * x**2))
    value, distance, found = slopes.measure(tensor, form, loss)
    assert value == pytest.approx(total(parts), rel=1e-7)
    assert distance == pytest.approx(np.nansum(w * (x - dense(form)) ** 2))
    moves = [rng.normal(size=part.shape) for part in parts]
    ahead, behind = ([p + h * move for p, move in zip(parts, moves)] for h in (1e-6, -1e-6))
    slope = sum(np.vdot(each[0], move) for each, move in zip(found, moves))
    assert slope == pytest.approx((total(ahead) - total(behind)) / 2e-6, rel=1e-5)
    if ranks == 3:
        curvature = np.nan_to_num(w * loss.curvature(x, dense(form)))
        assert_allclose(found[1][1], mttkrp(curvature, [p**2 for p in parts], [1]))


@NAMES
def test_a_fit_is_as_good_as_pyttbs(name):
    ttb = pytest.importorskip("pyttb")
    from pyttb.gcp import handles
    from pyttb.gcp.optimizers import LBFGSB

    stem, more = name.replace("-", "_").replace("bernoulli", "bernoulli_odds"), ()
    more = {"huber": (0.3,), "negative-binomial": (4,)}.get(name, ())
    value, gradient = getattr(handles, stem), getattr(handles, f"{stem}_grad")
    if name == "negative-binomial":  # pyttb 1.8's own has 1 for the data

        def gradient(x, m, trials):
            return (trials + x) / (1 + m) - x / (m + 1e-10)

    x, truth = drawn(name)
    pair = (lambda x, m: value(x, m, *more)), (lambda x, m: gradient(x, m, *more))
    objective, start = (*pair, -np.inf if name == "huber" else 0), ttb.ktensor(list(truth.factors))
    theirs = ttb.gcp_opt(ttb.tensor(x), 2, objective, LBFGSB(), init=start, printitn=0)[0]
    theirs = theirs.full().data * (4 if name == "negative-binomial" else 1) + 1e-10
    model = dt.cp(x, 2, loss=SET[name])
    ours = ORACLES[name](x, dense(model) + 1e-12).sum()
    assert ours <= ORACLES[name](x, theirs).sum() * (1 + 1e-5)
    assert model.report.objective == pytest.approx(ours)
    expected = SET[name].mean(dense(model))
    assert model.error == pytest.approx(np.linalg.norm(x - expected) / np.linalg.norm(x))


@NAMES
def test_every_container_gives_the_same_fit(name):
    x, options = drawn(name)[0], {"loss": SET[name], "starts": 1}
    for same in [x, da.from_array(x, 5), sparse.COO.from_numpy(x)], [holed(x), listed(holed(x))]:
        first, *others = (dt.cp(each, 2, **options).report.objective for each in same)
        assert_allclose(others, first, rtol=1e-4)


@pytest.mark.parametrize("call", [dt.cp, dt.tucker])
@pytest.mark.parametrize("name", ["poisson", "huber"])
def test_a_weight_of_two_counts_as_a_repeated_slice(call, name):
    x = holed(drawn(name, level=3)[0])
    weight = np.append(2.0, np.ones(len(x) - 1))[:, None, None]
    weighted = call(x, 2, loss=SET[name], weight=weight)
    repeated = call(np.concatenate([x[:1], x]), 2, loss=SET[name])
    assert weighted.report.objective == pytest.approx(repeated.report.objective, rel=1e-4)


@pytest.mark.parametrize("name", ["poisson", "huber"])
@pytest.mark.parametrize("ranks", [(2, 2, 2), (2, None, 3)])
def test_tucker_does_better_than_the_planted_model(name, ranks):
    x, truth = drawn(name, level=3)
    model = dt.tucker(x, ranks, loss=SET[name], tol=1e-5)
    assert model.report.objective == pytest.approx(ORACLES[name](x, dense(model) + 1e-12).sum())
    assert model.report.objective < ORACLES[name](x, dense(truth)).sum()
    if name == "poisson":
        assert min(part.min() for part in kernels.parts(model.form)) >= 0
    else:
        assert_allclose(model.factors[0].T @ model.factors[0], np.eye(2), atol=1e-12)
    again = dt.tucker(x, ranks, loss=SET[name], init=model, tol=1e-3)
    assert again.report.objective <= model.report.objective * (1 + 1e-6)


@pytest.mark.parametrize("signs", [(-1, 1), (0, 1)])
@pytest.mark.parametrize("units", [1, 1e-30])
def test_huber_finds_the_factors_and_the_noise_under_spikes(signs, units):
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=(n, 4)) for n in (40, 35, 30)]
    x = dense((np.ones(4), factors))
    size, spiked = x.std(), rng.random(x.shape) < 0.05
    x = x + size * (0.1 * rng.normal(size=x.shape) + 100 * spiked * rng.uniform(*signs, x.shape))
    model = dt.cp(x * units, 4, loss="huber")
    assert dt.factor_match_score(model, dt.CPModel(np.full(4, units), factors)) > 0.99
    assert model.loss.delta == pytest.approx(1.345 * 0.1 * size * units, rel=0.15)
    assert congruence(dt.cp(x, 4, starts=1).factors, factors) < 0.9


def test_the_dispersion_is_estimated():
    x, truth = drawn("negative-binomial", (30, 25, 20), level=3)
    model = dt.cp(x, 2, loss="negative-binomial")
    assert model.loss.dispersion == pytest.approx(0.25, rel=0.15)
    assert dt.factor_match_score(model, dt.CPModel(*truth)) > 0.95


@pytest.mark.parametrize(
    ("name", "value"), [("poisson", -1), ("bernoulli", 2), ("gamma", 0), ("negative-binomial", -3)]
)
@pytest.mark.parametrize("kind", ["dask", "gaps", "coo"])
def test_data_outside_the_domain_is_named(name, value, kind):
    x = np.ones((70, 66, 60)) if kind == "dask" else np.ones(SHAPE)
    x[0, 0, 0], x[11, 3, 8] = np.nan if kind == "gaps" else 1, value
    x = sparse.COO.from_numpy(x) if kind == "coo" else da.from_array(x, (10, 30, 30))
    message = rf"{name}.* has {value} at index \(11, 3, 8\)"
    with pytest.raises(ValueError, match=message):
        dt.cp(x, 2, loss=name, memory="4MB" if kind == "dask" else None)
    form = Kruskal(np.ones(1), [np.ones((n, 1)) for n in x.shape])
    with pytest.raises(ValueError, match=message):
        likelihood.total_loss(as_blocked(x), form, SET[name])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "poison"}, "'poisson'"),
        ({"loss": "poisson", "center": 0}, "center or scale"),
        ({"loss": "poisson", "method": "mwu"}, "does not support loss"),
        ({"loss": "gamma", "fixed": {0: -np.ones((6, 2))}}, "negative entries"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        dt.cp(np.ones((6, 5, 4)), 2, **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_poisson_never_visits_the_zeros_and_other_losses_say_that_they_would():
    rng, shape = np.random.default_rng(0), (20_000, 10_000, 30_000)
    topic = rng.integers(2, size=3000)
    x = sparse.COO(rng.integers(8, size=(3, 3000)) + 5000 * topic, np.ones(3000), shape)
    found = []
    assert peak_bytes(lambda: found.append(dt.cp(x, 2, loss="poisson"))) < 2e8
    assert found[0][:8, :8, :8].sum() == pytest.approx(np.sum(topic == 0), rel=1e-3)
    with pytest.raises(ValueError, match="6,000,000,000,000 entries"):
        dt.cp(x, 2, loss="bernoulli")


@pytest.mark.parametrize(("name", "best"), [("enron-month", 107_349), ("enron-words", -37_305)])
def test_enron_topics_reach_the_best_known_likelihood(data, name, best):
    coords, counts = datasets.coordinates(data, name)
    x = sparse.COO(coords, counts, tuple((coords.max(axis=1) + 1).tolist()))
    weights, factors = dt.cp(x, 10, loss="poisson")
    rates = np.prod([f[index] for f, index in zip(factors, coords)], axis=0) @ weights
    total = np.prod([f.sum(axis=0) for f in factors], axis=0) @ weights
    assert counts @ np.log(np.maximum(rates, 1e-10)) - total > best


def test_a_sample_of_nonzeros_is_the_same_for_any_chunks():
    x = drawn("poisson")[0]
    first = nonzeros.sample(as_blocked(x), 0.3, 0)
    assert len(first.data) == pytest.approx(0.3 * np.count_nonzero(x), rel=0.15)
    assert (x[tuple(first.coords)] == first.data).all()
    for each in (lazy := da.from_array(x, 6)), lazy.map_blocks(sparse.COO.from_numpy):
        other = nonzeros.sample(as_blocked(each), 0.3, 0)
        assert np.array_equal(other.coords, first.coords)


def test_a_stored_fit_counts_its_reads_and_resumes_from_a_checkpoint(tmp_path):
    x = drawn("huber", (70, 66, 60))[0].astype(np.float32)
    store = Counted(x, 35)
    whole = dt.cp(store.dask, 2, loss="huber")
    assert whole.report.passes == pytest.approx(store.passes)
    assert store.passes < 40

    options = {"loss": "huber", "checkpoint": tmp_path}
    with pytest.warns(dt.ConvergenceWarning):
        dt.cp(store.dask, 2, max_sweeps=2, **options)
    resumed = dt.cp(store.dask, 2, **options)
    assert np.array_equal(resumed.weights, whole.weights)
    assert resumed.loss == whole.loss
    with pytest.raises(ValueError, match="other settings"):
        dt.cp(store.dask, 2, loss="gamma", checkpoint=tmp_path)
    with pytest.warns(dt.ConvergenceWarning, match="max_passes"):
        assert dt.cp(store.dask, 2, loss="huber", max_passes=9).report.passes <= 9


@NAMES
def test_one_factor_is_solved_for_the_others(name):
    x = holed(drawn(name)[0])
    model = dt.cp(x, 2, loss=SET[name], tol=1e-12, starts=1)
    rows = likelihood.solve_mode(as_blocked(x), model.form, 1, SET[name], False)
    assert_allclose(rows, model.factors[1], atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("call", [dt.cp, dt.tucker])
@pytest.mark.parametrize("name", ["poisson", "negative-binomial", "huber"])
def test_hard_inputs_are_fitted_exactly(call, name):
    one_slice = np.zeros((6, 5, 4))
    one_slice[2] = 3
    for x in np.zeros((6, 5, 4)), np.full((6, 5), 255, np.uint8), np.ones((6, 1, 4)), one_slice:
        assert call(x, 2, loss=name).error < 1e-4


def test_workers_in_other_processes_give_the_same_fit(on_cluster):
    x = da.from_array(drawn("huber", (70, 66, 60))[0], 35)
    with on_cluster():
        there = dt.cp(x, 2, loss="huber", tol=1e-2)
    assert there.report.objective == pytest.approx(
        dt.cp(x, 2, loss="huber", tol=1e-2).report.objective
    )


def test_dense_counts_need_no_numba(monkeypatch):
    for module in kernels, generalized:
        monkeypatch.setattr(module, "CAN_LIST", False)
    monkeypatch.setitem(sys.modules, "dtensor.kernels.mixtures", None)
    monkeypatch.delattr(SparseBlock, "evaluate")
    x, truth = drawn("poisson", level=0.02)
    assert dt.cp(x, 2, loss="poisson").report.objective < ORACLES["poisson"](x, dense(truth)).sum()
