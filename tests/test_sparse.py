import tracemalloc

import dask.array as da
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from oracles import dense, true_error
from test_blocked import check_all_questions

import dtensor as dt

sparse = pytest.importorskip("sparse")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def random(shape, density, seed=0):
    return sparse.random(shape, density, random_state=seed)


def blocks(shape, rank, seed=0):
    """A CP tensor that is sparse because its factors are."""
    rng = np.random.default_rng(seed)
    factors = [rng.random((n, rank)) * (rng.random((n, rank)) < 0.3) for n in shape]
    return dense((np.arange(1.0, rank + 1), factors))


@pytest.mark.parametrize("shape", [(9, 8), (9, 8, 7), (6, 5, 4, 5), (5, 4, 4, 3, 4)])
def test_questions_match_the_dense_formulas(shape):
    x = random(shape, 0.2)
    chunks = oracles.random_chunks(shape, np.random.default_rng(1))
    for source in (x, da.from_array(x, chunks), x.asformat("gcxs"), x.asformat("dok")):
        check_all_questions(source, x.todense())


@pytest.mark.parametrize("shape", [(300, 90, 80), (6, 5, 70, 80)])
def test_many_nonzeros_in_a_row_or_a_task(shape):
    x = random(shape, 0.1)
    check_all_questions(x, x.todense())


@pytest.mark.parametrize(
    ("call", "method"),
    [(dt.cp, "als"), (dt.tucker, "hosvd"), (dt.tucker, "hooi"), (dt.tucker, "one-pass")],
)
def test_sparse_fits_equal_dense_ones(call, method):
    x = blocks((70, 66, 60), 6)
    expected = call(x, 3, method=method, max_sweeps=10)
    coo = sparse.COO.from_numpy(x)
    for source in (coo, da.from_array(coo, 35)):
        assert_allclose(
            dense(call(source, 3, method=method, max_sweeps=10)), dense(expected), atol=1e-8
        )


@pytest.mark.parametrize("call", [dt.cp, dt.tucker])
@pytest.mark.parametrize("memory", [None, "1MiB"])
def test_default_sparse_fits_are_as_good_as_dense_ones(call, memory):
    x = blocks((170, 166, 160), 6)
    model = call(sparse.COO.from_numpy(x), 4, memory=memory)
    assert model.error == pytest.approx(true_error(x, model))
    assert model.error < 1.005 * call(x, 4).error


def test_max_error_and_exact_fits():
    x = blocks((70, 66, 60), 3)
    model = dt.tucker(sparse.COO.from_numpy(x), max_error=1e-9)
    assert model.rank == (3, 3, 3)
    assert model.error == pytest.approx(true_error(x, model), abs=3e-15)


@pytest.mark.parametrize("call", [dt.cp, dt.tucker])
def test_a_huge_shape_stays_sparse(call):
    rng = np.random.default_rng(0)
    x = sparse.COO(rng.integers(0, 50000, (3, 1000)), rng.random(1000), (50000,) * 3)
    x.data[:2] = 30, 20
    tracemalloc.start()
    model = call(x, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e8
    assert model.error == pytest.approx(np.linalg.norm(x.data[2:]) / np.linalg.norm(x.data), 1e-3)


def test_what_cannot_stay_sparse_is_refused_with_its_size():
    x = sparse.COO([[0], [0], [0]], [1.0], (10**6,) * 3)
    with pytest.raises(MemoryError, match="TiB"):
        dt.tucker(x, (None, None, 2))
    with pytest.raises(MemoryError, match="iB"):
        dt.tucker(x, 2, method="hosvd")


@pytest.mark.parametrize("call", [dt.cp, dt.tucker])
def test_no_nonzeros(call):
    assert call(sparse.zeros((80, 70, 60)), 2).error == 0


@pytest.mark.parametrize(
    ("value", "fill", "message"),
    [
        (np.inf, 0, r"infinite value at index \(70, 1, 2\)"),
        (np.nan, 0, "stores NaN"),
        (1, 5, "fill_value is 5"),
    ],
)
def test_bad_values(value, fill, message):
    x = sparse.COO([[0, 70], [0, 1], [0, 2]], [1.0, value], (80, 70, 60), fill_value=fill)
    for source in (x, da.from_array(x, 40)):
        with pytest.raises(ValueError, match=message):
            dt.cp(source, 2)


def test_same_model_on_a_cluster(on_cluster):
    x = da.from_array(sparse.COO.from_numpy(blocks((70, 66, 60), 6)), 35)
    expected = dense(dt.tucker(x, 3))
    with on_cluster():
        assert_allclose(dense(dt.tucker(x, 3)), expected, atol=1e-8)


@pytest.mark.parametrize(("call", "reference"), [(dt.cp, 0.452965), (dt.tucker, 0.451661)])
def test_enron(data, call, reference):
    path = data / "enron/sender_recipient_month.tns"
    assert call(path, 5).error < 1.001 * reference
    assert true_error(dt.open(path).todense(), call(path, 5, tol=1e-8)) < reference + 1e-6


def test_an_error_near_1_is_not_mistaken_for_convergence():
    rng = np.random.default_rng(0)
    x = sparse.COO(rng.integers(0, 3000, (3, 200000)), 1.0, (3000,) * 3)
    block = sparse.COO(np.indices((10, 10, 10)).reshape(3, -1), 1.0, x.shape)
    assert 1 - dt.tucker(x + block, 2).error ** 2 > 0.99 * 1000 / 201000


def _planted_boxes(sides, noise, dtype, size=20000):
    """Disjoint rank-one boxes scattered over a huge tensor, their model, and its true error."""
    rng = np.random.default_rng(0)
    factors = [np.zeros((size, len(sides)), dtype) for _ in sides[0]]
    rows = [np.array_split(rng.permutation(size), len(sides)) for _ in factors]
    coords, exact = [], []
    for r, box in enumerate(sides):
        picks = [own[r][:n] for own, n in zip(rows, box)]
        for factor, pick in zip(factors, picks):
            factor[pick, r] = rng.uniform(0.5, 1.5, len(pick))
        coords.append(np.reshape(np.meshgrid(*picks), (len(box), -1)))
        exact.append(np.prod([f[i, r].astype(float) for f, i in zip(factors, coords[-1])], axis=0))
    exact = np.concatenate(exact)
    data = (exact * (1 + noise * rng.standard_normal(len(exact)))).astype(dtype)
    x = sparse.COO(np.hstack(coords), data, (size,) * len(factors))
    return x, factors, np.linalg.norm(data - exact) / np.linalg.norm(data.astype(float))


def _promised(error, dtype=np.float64):
    return pytest.approx(error, rel=0.01, abs=10 * float(np.finfo(dtype).eps))


@pytest.mark.parametrize(
    "sides", [[(40, 30, 35)] * 3, [(3000, 2, 1), (1, 3000, 2), (2, 1, 3000)], [(9, 8, 7, 9)] * 3]
)
@pytest.mark.parametrize(
    ("dtype", "noise"),
    [(np.float32, 0), (np.float32, 1e-4), *((float, n) for n in (0, 1e-9, 1e-4))],
)
def test_scores_keep_their_digits_on_a_huge_shape(sides, dtype, noise):
    x, factors, error = _planted_boxes(sides, noise, dtype)
    core = np.zeros((3,) * x.ndim, dtype)
    np.fill_diagonal(core, 1)
    for model in dt.CPModel(np.ones(3, dtype), factors), dt.TuckerModel(core, factors):
        for source in x, da.from_array(x, 10000):
            assert model.score(source) == _promised(error, dtype)


@pytest.mark.parametrize("rotated", [False, True])
def test_a_score_counts_a_faint_model_at_the_absent_entries(rotated):
    x, factors, _ = _planted_boxes([(50, 40, 45)] * 3, 0, float)
    core = np.zeros((3, 3, 3))
    np.fill_diagonal(core, 1)
    core[0, 1, 2] = 1e-10
    stray = 1e-10 * np.prod([np.linalg.norm(f[:, r]) for r, f in enumerate(factors)])
    if rotated:
        q = np.linalg.qr(np.random.default_rng(1).standard_normal((3, 3))).Q
        core, factors = dense((core, [q.T] * 3)), [f @ q for f in factors]
    assert dt.TuckerModel(core, factors).score(x) == _promised(stray / np.linalg.norm(x.data))


@pytest.mark.parametrize("call", [dt.cp, dt.tucker])
@pytest.mark.parametrize("scale", [None, 0])
def test_the_error_of_a_close_fit_is_true(call, scale):
    x, factors, _ = _planted_boxes([(12, 10, 9)] * 2, 1e-9, float, size=170)
    model = call(x, 2, scale=scale, init=factors)
    error = np.linalg.norm(x.todense() - model.to_numpy()) / np.linalg.norm(x.data)
    assert error < 1e-7
    assert model.error == _promised(error)
    assert model.score(x) == _promised(error)


def test_a_long_uncompressed_mode_takes_memory_in_step_with_the_core():
    n, rng = 20_000, np.random.default_rng(0)
    rows = [np.sort(rng.choice(n, 6, replace=False)) for _ in range(3)]
    block = oracles.low_rank((6, 6, 6), (6, 2, 2), noise=0.1)
    coords = [index.ravel() for index in np.meshgrid(*rows, indexing="ij")]
    x, models = sparse.COO(coords, block.ravel(), (n, n, n)), []
    dt.tucker(x[:99, :99], (2, 2, 2))  # compiles
    assert oracles.peak_bytes(lambda: models.append(dt.tucker(x, (None, 2, 2)))) < 2e8
    assert models[0].error == pytest.approx(dt.tucker(block, (None, 2, 2)).error, rel=2e-3)
