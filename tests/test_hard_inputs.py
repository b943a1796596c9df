"""Kinds of input that commonly break tensor libraries, each with its right result."""

import dask.array as da
import numpy as np
import oracles
import pytest
import zarr
from dask.callbacks import Callback
from numpy.testing import assert_allclose
from oracles import Counted, dense, low_rank, peak_bytes, true_error

import dtensor as dt

FITS = [
    *((dt.tucker, method) for method in ("auto", "hosvd", "hooi", "one-pass")),
    *((dt.cp, method) for method in ("auto", "als")),
]
STREAMED = (72, 66, 60)  # just too large to be read once and kept

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::UserWarning")


@pytest.fixture(params=FITS, ids=lambda fit: f"{fit[0].__name__}-{fit[1]}")
def fit(request):
    call, method = request.param
    return lambda x, rank, **options: call(x, rank, method=method, **options)


@pytest.fixture(scope="module")
def x():
    return dt.synthetic.cp(STREAMED, 3, noise=0.05)[0].compute()


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, bool, np.float16])
def test_narrow_dtypes_give_the_model_of_the_float_copy(fit, x, dtype):
    if dtype is bool:
        x = x > 0
    else:
        info = np.finfo(dtype) if dtype is np.float16 else np.iinfo(dtype)
        x = np.interp(x, (x.min(), x.max()), (float(info.min), float(info.max))).astype(dtype)
    model, expected = fit(x, 3, max_sweeps=9), fit(x.astype(float), 3, max_sweeps=9)
    assert model.dtype == np.float64
    assert_allclose(dense(model), dense(expected), atol=1e-7 * np.abs(dense(expected)).max())


def test_large_integer_input_has_a_true_error():
    x = np.clip(128 + 30 * low_rank((200, 160, 150), (4, 4, 4), 0.2), 0, 255).astype(np.uint8)
    model = dt.tucker(x, 5)
    assert model.error == pytest.approx(true_error(x, model), rel=1e-3)
    assert model.error == pytest.approx(dt.tucker(x.astype(float), 5).error, rel=1e-3)


@pytest.mark.parametrize(
    ("dtype", "unit"),
    [("f8", 1e200), ("f8", 1e-200), ("f8", 1e12), ("f8", 1e-11), ("f4", 1e30), ("f4", 1e-30)],
)
def test_units_do_not_matter(fit, x, dtype, unit):
    model, expected = fit((x * unit).astype(dtype), 3), fit(x.astype(dtype), 3)
    assert true_error(x * unit, model) == pytest.approx(true_error(x, expected), rel=1e-4)
    assert model.report.history[-1] == pytest.approx(expected.report.history[-1], rel=1e-4)
    if hasattr(model, "core"):
        assert_allclose(model.factors[0], expected.factors[0], atol=1e-4)
    else:
        assert oracles.congruence(model.factors, expected.factors) > 1 - 1e-5


@pytest.mark.parametrize("shape", [STREAMED, (200, 160, 150)])
def test_float32_with_a_large_mean(shape):
    x = (1e4 + low_rank(shape, (3, 3, 3), 0.1)).astype(np.float32)
    bounded = dt.tucker(x, max_error=2e-5)
    for model in (bounded, dt.tucker(x, 4), dt.cp(x, 2), dt.cp(x, 1, method="als")):
        assert model.dtype == np.float32
        assert model.error == pytest.approx(true_error(x, model), rel=0.01)
    assert true_error(x, bounded) <= 2e-5
    assert max(bounded.rank) <= 4


@pytest.mark.parametrize("method", ["auto", "hosvd", "hooi"])
@pytest.mark.parametrize("shape", [(30, 25, 20), STREAMED])
def test_components_down_to_1e_11(method, shape):
    rng = np.random.default_rng(0)
    factors = [np.linalg.qr(rng.normal(size=(n, 12)))[0] for n in shape]
    x = dense((10.0 ** -np.arange(12), factors))
    model = dt.tucker(da.from_array(x, 25), max_error=1e-10, method=method)
    assert true_error(x, model) <= 1e-10
    assert model.error == pytest.approx(true_error(x, model), rel=0.01, abs=2e-15)
    assert max(model.rank) <= 11
    with pytest.raises(ValueError, match="float32 model can guarantee"):
        dt.tucker(x.astype(np.float32), max_error=1e-10, method=method)


@pytest.mark.parametrize("shape", [(9, 8, 7), STREAMED])
@pytest.mark.parametrize("kind", ["zeros", "ones", "one slice", "mostly zeros"])
def test_degenerate_data_are_fitted_exactly(fit, shape, kind):
    x = np.full(shape, float(kind == "ones"))
    if kind == "one slice":
        x[5] = low_rank(shape[1:], (2, 2))
    if kind == "mostly zeros":
        x[1, 2, 3], x[4, 5, 6] = 2, -1
    model = fit(x, 2)
    assert_allclose(dense(model), x, atol=1e-7)
    assert (model.error or model.report.error_estimate or 0) < 1e-7
    if kind == "zeros":
        assert dt.tucker(x, max_error=0.1).error == 0


def test_rank_above_the_true_rank(fit):
    x = dt.synthetic.cp(STREAMED, 2)[0].compute()
    assert true_error(x, fit(x, 5)) < 1e-6


@pytest.mark.parametrize("method", ["auto", "als"])
def test_cp_rank_above_a_modes_size(method):
    x = dense(
        (np.ones(4), [np.random.default_rng(n).normal(size=(n, 4)) for n in (512, 3, 4, 511)])
    )
    models = []
    assert peak_bytes(lambda: models.append(dt.cp(x, 4, method=method, starts=2))) < x.nbytes
    assert true_error(x, models[0]) < 1e-5


@pytest.mark.parametrize(
    "shape",
    [(1, 9, 8), (9, 1, 8), (700, 600, 1), (1, 1), (9, 8), (7, 6, 5, 4, 3, 2), (11, 10, 9, 8, 7, 6)],
)
def test_unusual_shapes(fit, shape):
    rng = np.random.default_rng(1)
    x = dense((np.array([2.0, 1.0]), [rng.normal(size=(n, 2)) for n in shape]))
    assert true_error(x, fit(da.from_array(x, [max(n // 2, 1) for n in shape]), 2)) < 1e-6


@pytest.mark.parametrize("rank", [(5, 1, 1), (1, 1, 1), (72, 66, 2)])
@pytest.mark.parametrize("method", ["auto", "hosvd", "hooi", "one-pass"])
def test_lopsided_tucker_ranks(x, method, rank):
    model = dt.tucker(x, rank, method=method)
    assert model.core.shape == rank
    assert_allclose(model.factors[0].T @ model.factors[0], np.eye(rank[0]), atol=1e-10)
    assert true_error(x, model) < 0.95


@pytest.mark.parametrize("memory", [None, "1MiB"])
@pytest.mark.parametrize("noise", [0.0, 0.01])
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0), (2, 0, 1)])
@pytest.mark.parametrize("call", [dt.tucker, dt.cp])
def test_an_event_that_no_sample_sees(call, axes, noise, memory):
    rng = np.random.default_rng(0)
    x = dense((np.ones(3), [rng.normal(size=(n, 3)) for n in (160, 90, 80)]))
    x += noise * rng.normal(size=x.shape)
    x[:, :20] = x[:, :, :20] = 0
    event = np.einsum("i,j,k", [1, -0.5], rng.normal(size=20), rng.normal(size=20))
    x[77:79, :20, :20] = event * 0.3 * np.linalg.norm(x) / np.linalg.norm(event)
    lazy = da.from_array(x, (1, 90, 80)).transpose(axes)
    for source in (x.transpose(axes), lazy):
        assert call(source, 4, memory=memory).error < 0.007


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (3, 2, 1, 0), (1, 0, 3, 2)])
def test_an_unseen_event_at_order_4(axes):
    rng = np.random.default_rng(0)
    x = dense((np.ones(2), [rng.normal(size=(n, 2)) for n in (60, 50, 44, 40)]))
    x += 0.01 * rng.normal(size=x.shape)
    x[:4] = x[:, :4] = x[:, :, :4] = x[..., :4] = 0
    x[1, 2, 3, 1] = 0.3 * np.linalg.norm(x)
    assert dt.tucker(x.transpose(axes), 3).error < 0.01


@pytest.mark.parametrize("rank", [(3, 3, 3), (None, 3, 3), 3])
def test_memory_is_linear_in_a_long_mode(rank):
    call = dt.cp if rank == 3 else dt.tucker

    def peak(length):
        x, _ = dt.synthetic.cp((length, 20, 16), 3, noise=0.1, chunks=(1000, 20, 16))
        return peak_bytes(lambda: call(x, rank, memory="32MB"))

    assert peak(40000) < 32e6 + 40000 * 7 * 8 * 10


def test_memory_is_flat_in_the_number_of_chunks():
    def peak(size):
        x, _ = dt.synthetic.tucker((size,) * 3, 3, noise=0.1, chunks=40, dtype=np.float32)
        return peak_bytes(lambda: dt.tucker(x, 3, memory="8MB"))

    assert peak(360) < 1.5 * max(peak(160), 8e6)


def test_awkward_chunks(fit, x, tmp_path):
    best = true_error(x, fit(x, 3))
    sharded = zarr.create_array(tmp_path / "x", data=x, chunks=(9, 11, 10), shards=(36, 33, 30))
    ragged = da.from_array(x, ((1, 0, 40, 31), (65, 1), (0, 7, 53, 0)))
    for source in (sharded, ragged):
        assert true_error(x, fit(source, 3)) < 1.005 * best


def test_thousands_of_tiny_chunks_are_few_tasks(x):
    tasks = []

    class Count(Callback):
        def _pretask(self, key, *_):
            tasks.append(key)

    with Count():
        model = dt.tucker(Counted(x, 5).dask, 3)
    assert true_error(x, model) < 0.051
    assert 0 < len(tasks) < 200


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x[x[:, 0, 0] > 0], "compute_chunk_sizes"),
        (lambda x: x[:, :0], "Mode 1 has size 0"),
        (lambda x: x[0, 0], "at least 2 modes"),
        (lambda x: x[0, 0, 0], "at least 2 modes"),
    ],
)
def test_no_tensor_is_refused_before_any_read(fit, make, message):
    source = Counted(np.ones((6, 5, 4)), 2)
    with pytest.raises(ValueError, match=message):
        fit(make(source.dask), 1)
    assert source.passes == 0


def test_layout_does_not_matter(fit, x, tmp_path, capfd):
    expected = dense(fit(x, 3))
    frozen = x.copy()
    frozen.flags.writeable = False
    for source in (np.asfortranarray(x), np.repeat(x, 2, 1)[:, ::2], frozen, x.astype(">f8")):
        assert_allclose(dense(fit(source, 3)), expected, atol=1e-7)
    np.save(tmp_path / "x.npy", np.asfortranarray(x).astype(">f8"))
    assert true_error(x, fit(tmp_path / "x.npy", 3)) < 1.005 * true_error(x, fit(x, 3))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "layout", [np.asfortranarray, lambda x: x[:, ::2], lambda x: x.astype("i2")]
)
@pytest.mark.parametrize("call", [dt.tucker, dt.cp])
def test_input_is_not_copied_whole(call, layout):
    x = layout(100 * low_rank((240, 220, 200), (2, 2, 2), 0.1))
    assert peak_bytes(lambda: call(x, 2, max_sweeps=2)) < 0.5 * 8 * x.size


def test_infinity_is_located(fit, x):
    x = x.copy()
    x[70, 3, 59] = -np.inf
    for source in (x, da.from_array(x, 20)):
        with pytest.raises(ValueError, match=r"infinite value at index \(70, 3, 59\)"):
            fit(source, 2)


@pytest.mark.parametrize("dtype", [complex, object, "U3", "datetime64[s]"])
def test_only_real_numbers(fit, dtype):
    with pytest.raises(TypeError, match="real numbers"):
        fit(np.zeros((3, 3), dtype), 1)
