import pickle
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from oracles import peak_bytes

from dtensor import CPModel, Report, TuckerModel
from dtensor.formats.canonical import from_form
from dtensor.kernels.forms import Kruskal, Tucker

SHAPE = (6, 5, 4, 7)
RANKS = {
    "tucker": (3, 2, 4, 2),
    "partial": (3, None, 2, None),
    "uncompressed": (None,) * 4,
    "cp": 3,
}


def random_model(rank, shape=SHAPE, seed=0):
    rng = np.random.default_rng(seed)
    if isinstance(rank, int):
        return CPModel(rng.normal(size=rank), [rng.normal(size=(n, rank)) for n in shape])
    core = rng.normal(size=[r or n for n, r in zip(shape, rank)])
    return TuckerModel(core, [r and rng.normal(size=(n, r)) for n, r in zip(shape, rank)])


def dense(model):
    """The definition, sharing no code with the models."""
    first, factors = model
    order = len(factors)
    inner = [order] * order if first.ndim == 1 else list(range(order, 2 * order))
    operands = [first, sorted(set(inner))]
    for n, f in enumerate(factors):
        operands += [np.eye(first.shape[n]) if f is None else f, [n, inner[n]]]
    return np.einsum(*operands, list(range(order)), optimize=True)


def standard(form, dtype=np.float64, **options):
    kind = CPModel if isinstance(form, Kruskal) else TuckerModel
    return from_form(kind, form, dtype=dtype, **options)


@pytest.fixture(params=RANKS)
def model(request):
    return random_model(RANKS[request.param])


def test_describes_itself():
    tucker, cp = random_model(RANKS["partial"]), random_model(3)
    assert (tucker.shape, tucker.ndim, tucker.rank) == (SHAPE, 4, (3, None, 2, None))
    assert tucker.size == 3 * 5 * 2 * 7 + 6 * 3 + 4 * 2
    assert cp.size == 3 + 3 * sum(SHAPE)
    assert repr(cp) == "CPModel(shape=(6, 5, 4, 7), rank=3, dtype=float64, error=None)"
    report = Report("als", "max_sweeps", (0.5, 0.4), 4.0, 0.1)
    assert (report.sweeps, report.converged) == (2, False)
    assert_array_equal(pickle.loads(pickle.dumps(cp)).to_numpy(), cp.to_numpy())


def test_tensorly_takes_the_models():
    tl = pytest.importorskip("tensorly")
    tucker, cp = random_model(RANKS["tucker"]), random_model(3)
    assert_allclose(tl.tucker_to_tensor(tucker), tucker.to_numpy(), atol=1e-12)
    assert_allclose(tl.cp_to_tensor(cp), np.asarray(cp), atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "first", "factors", "message"),
    [
        (TuckerModel, np.ones((2, 2)), [np.ones((3, 2))], "needs 2 factors"),
        (TuckerModel, np.ones((2, 2)), [None, np.ones((2, 3))], "Factor 1"),
        (CPModel, np.ones(2), [np.ones((3, 2)), None], "Factor 1"),
        (CPModel, np.ones((2, 2)), [np.ones((3, 2))] * 2, "vector"),
        (CPModel, np.ones(2), [np.ones((3, 2))], "at least 2 modes"),
        (CPModel, np.ones(2, complex), [np.ones((3, 2))] * 2, "real"),
    ],
)
def test_refuses_inconsistent_arrays(kind, first, factors, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kind(first, factors)


def random_key(rng):
    key, mode, ellipsis = [], 0, False
    while mode < 4 and rng.random() < 0.92:
        n, width = SHAPE[mode], 1
        match rng.integers(9):
            case 0:
                item = int(rng.integers(-n, n))
            case 1:
                item = slice(*rng.integers(-n - 1, n + 2, 2), rng.choice([-2, -1, 1, 3]))
            case 2:
                item = slice(None)
            case 3:
                item, width = [None, None, True][rng.integers(3)], 0
            case 4 if not ellipsis:
                item, width, ellipsis = ..., rng.integers(5 - mode), True
            case 5:
                width = min(rng.integers(1, 4), 4 - mode)
                item = rng.random(SHAPE[mode : mode + width]) < 0.4
            case 6:
                item = rng.integers(-n, n, [(2, 1), (2, 3), (1,), (0,)][rng.integers(4)])
            case _:
                item = rng.integers(-n, n, 3).tolist()
        key.append(item)
        mode += width
    return tuple(key)


def test_indexing_matches_numpy(model):
    full, rng, compared = dense(model), np.random.default_rng(1), 0
    keys = [2, -1, [], (1, 2, 3, 4), np.ix_([0, 5], [1], [3, 0], [2, 2]), full > 0, np.uint8(3)]
    for key in keys + [random_key(rng) for _ in range(700)]:
        try:
            expected = full[key]
        except IndexError:
            continue
        actual = model[key]
        assert type(actual) is type(expected), key
        assert_allclose(actual, expected, atol=1e-12, strict=True, err_msg=str(key))
        compared += 1
    assert compared > 400


@pytest.mark.parametrize(
    "key", [6, -7, [0, 6], 1.0, "a", (0,) * 5, (..., ...), np.ones(5, bool), ([0, 1], [0, 1, 2])]
)
def test_bad_indices(key):
    with pytest.raises(IndexError):
        random_model(3)[key]


def test_results_do_not_alias_the_model():
    model = random_model(RANKS["uncompressed"])
    assert not np.shares_memory(model.to_numpy(), model.core)


@pytest.mark.parametrize("rank", [2, (2, 2, 2)])
def test_huge_models_compute_only_what_is_asked(rank):
    model = random_model(rank, (100_000,) * 3)
    rows = np.arange(0, 100_000, 50)
    assert peak_bytes(lambda: (model[5, :100, -100:], model[rows, rows, rows])) < 2e6
    assert model[rows, rows, rows][3] == pytest.approx(model[150, 150, 150])
    corner = model.to_dask((50, 50_000, 50_000)).blocks[3, 1, 1]
    assert corner.shape == (50, 50_000, 50_000)
    with pytest.raises(MemoryError, match="PiB.*to_dask"):
        model.to_numpy()


@pytest.mark.parametrize(
    "chunks", ["auto", 3, {-1: 2}, ((1, 0, 5), (5,), (1, 3), (2, 0, 5)), (1, -1, 2, 4)]
)
def test_to_dask(model, chunks):
    assert_allclose(model.to_dask(chunks).compute(), dense(model), atol=1e-12, strict=True)


def test_to_dask_copies_nothing_and_tasks_get_only_their_rows():
    model = random_model((None, 4, 4), (50_000, 400_000, 4))
    random_model(2).to_dask()
    assert peak_bytes(lambda: model.to_dask((5000, 40_000, 4))) < 1e6
    graph = model.to_dask((5000, 40_000, 4)).dask
    sizes = [len(pickle.dumps(node)) for node in graph.values()]
    assert max(sizes) < 1.1 * 40_000 * 4 * 8


def test_to_dask_on_a_cluster(on_cluster):
    model = random_model(RANKS["partial"])
    with on_cluster():
        assert_allclose(model.to_dask(4).compute(), dense(model), atol=1e-12)


@pytest.mark.parametrize("kind", ["numpy", "dask", "zarr", "path", "memmap"])
def test_residual_and_score(kind, tmp_path):
    model = random_model(RANKS["partial"])
    values = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)
    np.save(tmp_path / "x.npy", values)
    x = {
        "numpy": values,
        "dask": da.from_array(values, 3),
        "zarr": zarr.create_array(tmp_path / "x.zarr", data=values, chunks=(4, 2, 4, 3)),
        "path": tmp_path / "x.zarr",
        "memmap": np.load(tmp_path / "x.npy", mmap_mode="r"),
    }[kind]
    expected = values - dense(model)
    assert_allclose(model.residual(x).compute(), expected, atol=1e-12)
    assert model.score(x) == pytest.approx(np.linalg.norm(expected) / np.linalg.norm(values * 1.0))


def test_residual_is_lazy_and_copies_nothing():
    model, x = random_model(2, (200, 200, 100)), np.zeros((200, 200, 100))
    random_model(2).residual(np.zeros(SHAPE))
    assert peak_bytes(lambda: model.residual(x)) < x.nbytes / 20


@pytest.mark.parametrize("method", ["residual", "score"])
def test_data_of_another_shape_is_refused(method):
    with pytest.raises(ValueError, match=r"shape \(6, 5, 4, 1\).*\(6, 5, 4, 7\)"):
        getattr(random_model(3), method)(np.ones((6, 5, 4, 1)))


def orthonormal(rng, rows, columns):
    return np.linalg.qr(rng.normal(size=(rows, columns)))[0]


@pytest.mark.parametrize("scale", [1.0, 1e200, 1e-200])
@pytest.mark.parametrize("smallest", [0.1, 1e-11])
def test_tucker_components_are_ordered_by_importance(scale, smallest):
    rng = np.random.default_rng(0)
    sizes = np.geomspace(1, smallest, 5)
    turns = [orthonormal(rng, 5, 5) for _ in range(3)]
    bases = [orthonormal(rng, n, 5) for n in (9, 8, 7)]
    model = standard(Tucker(np.einsum("r,ir,jr,kr->ijk", sizes * scale, *turns), bases))
    assert_allclose(np.abs(np.einsum("rrr->r", model.core)) / scale, sizes, rtol=1e-3)
    for factor, basis, turn in zip(model.factors, bases, turns):
        assert_allclose(np.abs(factor.T @ basis @ turn), np.eye(5), atol=1e-4)
        assert_allclose(factor.T @ factor, np.eye(5), atol=1e-14)
        assert_array_equal(factor.max(axis=0), np.abs(factor).max(axis=0))
    planted = CPModel(sizes, [basis @ turn for basis, turn in zip(bases, turns)])
    assert_allclose(dense(model) / scale, dense(planted), atol=1e-14)


@pytest.mark.parametrize("core", [np.zeros((2, 3, 2)), np.arange(5.0).reshape(5, 1, 1)])
def test_deficient_cores_keep_their_rank(core):
    rng = np.random.default_rng(0)
    form = Tucker(core, [orthonormal(rng, 6, core.shape[0]), None, np.eye(4, core.shape[2])])
    model = standard(form, np.float32)
    assert (model.core.shape, model.dtype) == (core.shape, np.float32)
    assert_allclose(dense(model), dense(form), atol=1e-5)


def test_nonnegative_tucker_is_only_scaled_and_permuted():
    rng = np.random.default_rng(0)
    form = Tucker(rng.random((3, 4, 2)), [rng.random((5, 3)) * [0, 1, 9], None, rng.random((6, 2))])
    core, factors = model = standard(form, orthonormal=False)
    assert_allclose(dense(model), dense(form))
    assert min(core.min(), factors[0].min(), factors[2].min()) >= 0
    assert_allclose(np.linalg.norm(factors[0], axis=0), 1)
    assert (np.diff(np.linalg.norm(core, axis=(1, 2))) < 0).all()


@pytest.mark.parametrize("scale", [1.0, 1e200, 1e-200])
def test_cp_has_one_standard_form(scale):
    weights, (a, b, c) = random_model(4, (6, 5, 7))
    b[:, 1] = 0
    model = standard(Kruskal(weights, [a * scale, b, c]))
    assert_allclose(dense(model) / scale, dense((weights, [a, b, c])), atol=1e-13)
    assert (np.diff(model.weights) < 0).all()
    assert model.weights[-1] == 0
    other = standard(Kruskal(-weights[::-1] * scale, [a[:, ::-1], -2 * b[:, ::-1], c[:, ::-1] / 2]))
    for ours, theirs in zip(model.factors, other.factors):
        assert_allclose(np.linalg.norm(ours, axis=0), 1)
        assert_allclose(ours, theirs)


@pytest.mark.parametrize("free", range(3))
def test_cp_signs_leave_nonnegative_modes_alone(free):
    rng = np.random.default_rng(0)
    factors = [rng.random((5, 3)) for _ in range(3)]
    factors[free] -= [0, 0.9, 2]
    form = Kruskal(np.ones(3), factors)
    model = standard(form)
    assert_allclose(dense(model), dense(form))
    assert [f.min() >= 0 for f in model.factors] == [mode != free for mode in range(3)]


def test_a_norm_beyond_float32_stays_finite():
    model = standard(Kruskal(np.array([1e38]), [np.ones((9, 1))] * 2), np.float32)
    assert_allclose(model.to_numpy(), 1e38)


def test_models_import_nothing_heavy():
    code = (
        "import sys, dtensor.models as m; m.CPModel([1], [[[1]], [[1]]])[0];"
        "from dtensor.formats.labels import labels_of; labels_of([]);"
        "assert not {'zarr', 'dask', 'xarray', 'fsspec'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
