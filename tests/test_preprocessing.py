"""Centring, scaling and never-observed places, against dense formulas."""

import warnings

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Counted, dense, low_rank, random_chunks

import dtensor as dt
from dtensor.blocked import as_blocked, coverage
from dtensor.cli import main
from dtensor.formats.canonical import from_form
from dtensor.kernels.forms import Kruskal, Tucker
from dtensor.run.preprocessing import prepare

SHAPE = (9, 7, 6)
CHOICES = [((0,), ()), ((), (1,)), ((0,), (1,)), ((0,), (1, 2)), ((0, 2), (0,)), ((0, 1, 2), (2,))]


def naive(x, center, scale):
    x = np.asarray(x, np.float64)
    with warnings.catch_warnings(action="ignore"):
        if center:
            x = x - np.nanmean(x, center, keepdims=True)
        if scale:
            others = tuple(m for m in range(x.ndim) if m not in scale)
            x = x / np.sqrt(np.nanmean(x**2, others, keepdims=True))
    return x


def values(tensor):
    return tensor.project([None] * tensor.ndim)


def sample(gaps=0.0, seed=0, shape=SHAPE):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(shape) < gaps, np.nan, 3 + rng.normal(size=shape))


@pytest.mark.parametrize("gaps", [0, 0.2])
@pytest.mark.parametrize(("center", "scale"), CHOICES)
def test_prepare_matches_the_definition_in_few_passes(center, scale, gaps):
    x = sample(gaps)
    source = Counted(x, random_chunks(SHAPE, np.random.default_rng(len(center + scale))))
    tensor, *_ = prepare(as_blocked(source.dask), center, scale)
    assert source.passes == tensor.meter.passes == 1 + bool(set(center) & set(scale))
    assert tensor.has_gaps == bool(gaps)
    assert_allclose(values(tensor), np.nan_to_num(naive(x, center, scale)), atol=1e-12)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_units_do_not_matter(unit):
    tensor, *_ = prepare(as_blocked(sample(0.1) * unit), (0,), (1,))
    assert_allclose(values(tensor), np.nan_to_num(naive(sample(0.1), (0,), (1,))), atol=1e-12)


@pytest.mark.parametrize(("dtype", "mean"), [("f4", 1e6), ("f8", 1e10)])
def test_a_large_mean_costs_no_accuracy(dtype, mean):
    x = (sample() + mean).astype(dtype)
    tensor, *_ = prepare(as_blocked(x), (0,), (1,))
    assert tensor.dtype == dtype
    assert_allclose(values(tensor), naive(x.astype("f8") - mean, (0,), (1,)), atol=1e-5)


def test_a_constant_slice_is_restored_by_any_factors():
    x = sample(shape=(3000, 4, 3))
    x[:, 2] = 0.1
    tensor, units, *_ = prepare(as_blocked(x), (0,), (1,))
    assert not values(tensor)[:, 2].any()
    model = dt.CPModel([1.0], [np.ones((n, 1)) for n in x.shape], preprocessing=units)
    assert_array_equal(model[:, 2], x[:, 2])


def test_sparse_tensors_are_scaled_and_only_observed_ones_centred():
    sparse = pytest.importorskip("sparse")
    x = sample(0.5)
    zeros, gaps = sparse.COO(np.nan_to_num(x)), sparse.COO.from_numpy(x, fill_value=np.nan)
    scaled, *_ = prepare(as_blocked(zeros), (), (1,))
    assert_allclose(values(scaled), naive(np.nan_to_num(x), (), (1,)))
    centred, *_ = prepare(as_blocked(gaps), (0, 2), (1,))
    assert_allclose(values(centred), np.nan_to_num(naive(x, (0, 2), (1,))))
    with pytest.raises(ValueError, match="would make this sparse tensor dense"):
        prepare(as_blocked(zeros), (0,), ())


def test_refusals():
    with pytest.raises(MemoryError, match="the offsets"):
        prepare(as_blocked(da.ones((2, 5000, 5000)), 2**24), (0,), ())
    x = sample(0.1)
    x[1, 2, 3] = np.inf
    with pytest.raises(ValueError, match=r"infinite value at index \(1, 2, 3\)"):
        prepare(as_blocked(x), (0,), ())


def marked(x):
    tensor = as_blocked(x)
    tensor.accept_gaps()
    masks = coverage.survey(tensor).unobserved
    assert tensor.meter.passes == 1
    return masks, np.any(
        [np.zeros(x.shape, bool), *(np.broadcast_to(m, x.shape) for m in masks)], 0
    )


@pytest.mark.parametrize("gaps", [0.3, 0.8])
@pytest.mark.parametrize("shape", [(30, 20, 3), (15, 14, 13), (12, 10, 2, 4)])
def test_scattered_gaps_are_all_filled(shape, gaps):
    assert all(marked(sample(gaps, seed, shape))[0] == () for seed in range(10))


def test_land_and_empty_slices_are_recorded_among_scattered_gaps():
    x = sample(0.5, shape=(60, 3, 12, 10))
    never = np.zeros(x.shape, bool)
    never[:, :, 2:6, 3:8] = never[7] = True
    x[never] = np.nan
    masks, found = marked(da.from_array(x, (25, 2, 5, 10)))
    assert_array_equal(found, never)
    assert (
        coverage.describe(masks, "tzyx") == "1 of 60 slices of 't' and 60 of 360 fibres along 't'"
    )


def test_only_slices_of_a_sparse_tensor_are_recorded():
    sparse = pytest.importorskip("sparse")
    x = sample()
    x[:, 1, 1] = x[:, :, 4] = np.nan
    masks, _ = marked(sparse.COO.from_numpy(x, fill_value=np.nan))
    assert [m.ravel().nonzero()[0].tolist() for m in masks] == [[4]]


@pytest.fixture(params=["cp", "tucker", "uncompressed"])
def dressed(request):
    """A model with an offset, a scale and masks, and its tensor without the masks and with them."""
    rng = np.random.default_rng(1)
    factors = [rng.normal(size=(n, 2)) for n in SHAPE]
    form = {
        "cp": Kruskal(np.ones(2), factors),
        "tucker": Tucker(rng.normal(size=(2, 2, 2)), factors),
        "uncompressed": Tucker(rng.normal(size=(2, 7, 2)), [factors[0], None, factors[2]]),
    }[request.param]
    _, units, *_ = prepare(as_blocked(sample()), (0,), (1,))
    masks = rng.random((1, 7, 6)) < 0.2, (np.arange(9) == 4).reshape(9, 1, 1)
    context = {"preprocessing": units, "unobserved": masks, "nonnegative": (2,)}
    model = from_form(
        dt.CPModel if isinstance(form, Kruskal) else dt.TuckerModel,
        form,
        dtype="f8",
        error=0.5,
        report=None,
        labels=None,
        orthonormal=False,
        **context,
    )
    full = dense(form) * units.scale + units.offset
    return model, full, np.where(masks[0] | masks[1], np.nan, full)


def test_every_reconstruction_is_in_the_datas_units(dressed):
    model, full, holed = dressed
    for key in ..., 4, (1, 2, 3), (slice(None, None, -2), None, [0, 3]), ([0, 8], [1, 2], [5, 0]):
        assert_allclose(model[key], holed[key])
    assert_allclose(model.at([[0, 1, 5], [4, 0, 0]]), [holed[0, 1, 5], np.nan])
    assert_allclose(model.filled().to_numpy(), full)
    for chunks in -1, (4, 3, 1), ((0, 9), (7,), (5, 1)):
        lazy = model.to_dask(chunks)
        assert lazy.shape == SHAPE
        assert_allclose(lazy, holed)
    x = sample(0.2, 5)
    assert_allclose(model.residual(x), x - holed)
    seen = np.isfinite(x - holed)
    expected = np.linalg.norm((x - holed)[seen]) / np.linalg.norm(x[seen])
    assert model.score(da.from_array(x, 4)) == pytest.approx(expected)


def test_scores_on_sparse_tensors(dressed):
    sparse = pytest.importorskip("sparse")
    model, x = dressed[0], sample(0.6)
    assert model.score(sparse.COO.from_numpy(x, fill_value=np.nan)) == pytest.approx(model.score(x))
    x = np.nan_to_num(x)
    for scale in (1, 2), (1,), (0,):
        model = type(model)(*model, preprocessing=prepare(as_blocked(x), (), scale)[1])
        missed = x - model.to_numpy()
        assert model.score(sparse.COO(x)) == pytest.approx(
            np.linalg.norm(missed) / np.linalg.norm(x)
        )
        errors = model.slice_errors(sparse.COO(x), 2, relative=False)
        assert_allclose(errors, np.linalg.norm(missed, axis=(0, 1)))


def test_all_of_it_is_saved_and_reconstructed_by_the_command(dressed, tmp_path):
    model, full, holed = dressed
    model.save(tmp_path / "m")
    loaded = dt.load(tmp_path / "m")
    assert (loaded.nonnegative, repr(loaded.preprocessing)) == ((2,), repr(model.preprocessing))
    assert main(["reconstruct", f"{tmp_path}/m", "-qo", f"{tmp_path}/holed.zarr"]) == 0
    assert main(["reconstruct", f"{tmp_path}/m", "--fill", "-qo", f"{tmp_path}/full.npy"]) == 0
    assert_allclose(dt.open(tmp_path / "holed.zarr"), holed)
    assert_allclose(np.load(tmp_path / "full.npy"), full)


@pytest.mark.parametrize("gaps", [0.0, 0.2])
@pytest.mark.parametrize("call", [dt.tucker, dt.cp])
def test_centring_alone_needs_no_pass_for_the_error(call, gaps):
    x = 5 + low_rank((72, 66, 60), (2, 2, 2), noise=0.1)
    x[np.random.default_rng(0).random(x.shape) < gaps] = np.nan
    source, seen = Counted(x, 24), []
    model = call(source.dask, 2, center=0, callback=lambda _: seen.append(source.passes))
    assert source.passes == seen[-1] == pytest.approx(model.report.passes)
    norm = np.sqrt(np.nansum(x**2))
    assert model.error == pytest.approx(np.sqrt(np.nansum((x - model.to_numpy()) ** 2)) / norm)
    assert model.report.norm == pytest.approx(norm)
