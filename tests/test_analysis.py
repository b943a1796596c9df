"""Diagnostics, truncation, conversions, plots and the HTML summary."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import Counted, dense, hooi, low_rank, true_error, unfolding

import dtensor as dt
from dtensor import factor_match_score, plot, select_rank

SHAPE = (12, 10, 8)


def random_cp(rank, seed, shape=SHAPE):
    rng = np.random.default_rng(seed)
    return dt.CPModel(rng.random(rank) + 0.5, [rng.normal(size=(n, rank)) for n in shape])


@pytest.mark.parametrize("weights", [True, False])
@pytest.mark.parametrize("ranks", [(3, 3), (2, 4)])
def test_match_score_agrees_with_tlviz(ranks, weights):
    tools = pytest.importorskip("tlviz.factor_tools")
    a, b = random_cp(ranks[0], 0), random_cp(ranks[1], 1)
    theirs = tools.factor_match_score(tuple(a), tuple(b), consider_weights=weights)
    assert factor_match_score(a, b, weights=weights) == pytest.approx(theirs)


def test_match_score_ignores_order_scale_and_sign():
    weights, (a, b, c) = model = random_cp(3, 0)
    order = [2, 0, 1]
    same = weights[order] / 2, [-2 * a[:, order], -b[:, order], c[:, order]]
    score, (_, matched) = factor_match_score(model, same, return_matching=True)
    assert (score, matched.tolist()) == (pytest.approx(1), [1, 2, 0])


@pytest.mark.parametrize(("shape", "rank"), [(SHAPE, 2), (SHAPE, 4), ((3, 9, 8), 4), ((5,) * 4, 3)])
def test_core_consistency_agrees_with_tlviz(shape, rank):
    evaluation = pytest.importorskip("tlviz.model_evaluation")
    model = random_cp(rank, 0, shape)
    x = dense(model) + np.random.default_rng(1).normal(size=shape)
    source = Counted(x, 4)
    assert model.core_consistency(source.dask) == pytest.approx(
        evaluation.core_consistency(tuple(model), x)
    )
    assert source.passes == 1


def test_core_consistency_with_gaps_and_sparse_zeros():
    model, x = random_cp(3, 0), low_rank(SHAPE, (3, 3, 3))
    holes = x < 0
    filled = model.core_consistency(np.where(holes, dense(model), x))
    assert model.core_consistency(np.where(holes, np.nan, x)) == pytest.approx(filled)
    stored = pytest.importorskip("sparse").COO(x * holes)
    assert model.core_consistency(stored) == pytest.approx(model.core_consistency(x * holes))


@pytest.mark.parametrize("kind", ["gaps", "sparse"])
@pytest.mark.parametrize("rank", [2, (3, None, 2)])
def test_slice_errors_from_one_pass(rank, kind):
    x = dense(random_cp(3, 0))
    model = (dt.cp if rank == 2 else dt.tucker)(x, rank)
    x[x > 1] = np.nan if kind == "gaps" else 0
    source = Counted(x, 5)
    given = source.dask if kind == "gaps" else pytest.importorskip("sparse").COO(x)
    errors = model.slice_errors(given)
    assert source.passes == (kind == "gaps")
    for mode in range(3):
        missed, size = (np.nansum(unfolding(a, mode) ** 2, 1) ** 0.5 for a in (x - dense(model), x))
        assert_allclose(errors[mode], missed / size)
        assert_allclose(model.slice_errors(given, mode, relative=False), missed)


def test_explained_variance_is_about_the_mean_once_centred():
    x = low_rank(SHAPE, (3, 3, 3), 0.3) + 100
    model = dt.tucker(x, 2, center=0)
    left = np.sum((x - model.to_numpy()) ** 2)
    assert model.explained_variance == pytest.approx(1 - left / np.sum((x - x.mean(0)) ** 2))
    assert model.compression_ratio == 960 / (8 + 2 * 30 + 80)


def test_spectra_are_the_unfoldings_singular_values():
    rng = np.random.default_rng(0)
    model = dt.TuckerModel(
        rng.normal(size=(3, 4, 2)), [rng.random((9, 3)), None, rng.random((7, 2))]
    )
    for mode, values in enumerate(model.spectra()):
        assert_allclose(values, np.linalg.svdvals(unfolding(dense(model), mode))[: len(values)])


@pytest.mark.parametrize("center", [None, 0])
def test_truncation_knows_its_error_without_a_read(center):
    x = low_rank((30, 25, 20), (6, 5, 4), 0.05) + 3 * (center is not None)
    source = Counted(x, 10)
    model = dt.tucker(source.dask, 10, center=center)
    read, fitted = source.passes, x if center is None else x - x.mean(0)
    small = model.truncate((4, 3, 3))
    assert small.error == pytest.approx(small.score(x))
    assert true_error(fitted, small) <= 1.005 * true_error(fitted, hooi(fitted, (4, 3, 3)))
    assert small.truncate(2).error == pytest.approx(small.truncate(2).score(x))
    assert model.truncate(max_error=0.06).rank == (6, 5, 4)
    assert true_error(fitted, model.truncate(max_error=0.5)) <= 0.5
    assert model.truncate((None, 2, None)).rank == (10, 2, 10)
    assert source.passes == read


def test_truncation_with_gaps_keeps_the_bound_and_claims_no_error():
    x = low_rank((20, 20, 20), (3, 3, 3), 0.02)
    x[np.random.default_rng(0).random(x.shape) < 0.2] = np.nan
    model = dt.tucker(x, 3)
    small = model.truncate(max_error=0.7)
    assert (small.error, small.size < model.size) == (None, True)
    assert small.score(x) <= 0.7
    assert small.report.error_estimate == pytest.approx(small.score(x), rel=0.05)


def test_truncation_refusals():
    model = dt.tucker(low_rank(SHAPE, (3, 3, 3), 0.1), (3, 3, None))
    for match, options in {
        "it has rank 3": {"rank": (4, 2, None)},
        "is uncompressed": {"rank": (2, 2, 2)},
        "below this model's own error": {"max_error": 0.001},
    }.items():
        with pytest.raises(ValueError, match=match):
            model.truncate(**options)
    with pytest.raises(ValueError, match="not known"):
        dt.TuckerModel(*model).truncate(max_error=0.5)


@pytest.mark.parametrize("rank", [3, (3, 2, 2), (3, None, 2)])
@pytest.mark.parametrize("peer", ["tensorly", "pyttb"])
def test_round_trip_through_a_peer(peer, rank):
    pytest.importorskip(peer)
    x, fit = dense(random_cp(3, 0)), dt.cp if rank == 3 else dt.tucker
    model = fit(x, rank)
    theirs = getattr(model, f"to_{peer}")()
    assert_allclose(theirs.to_tensor() if peer == "tensorly" else theirs.double(), dense(model))
    back = getattr(type(model), f"from_{peer}")(theirs)
    assert_allclose(back.to_numpy(), dense(model))
    assert not np.shares_memory(back.factors[0], model.factors[0])
    assert fit(x, back.rank, init=theirs).error <= model.error + 1e-9
    with pytest.raises(ValueError, match="no place for this model's centring"):
        getattr(fit(x, rank, center=0), f"to_{peer}")()


@pytest.fixture
def labelled():
    xr = pytest.importorskip("xarray")
    coords = {
        "time": np.datetime64("2020-01-01", "ns") + np.arange(12) * np.timedelta64(1, "D"),
        "<b>site</b>": ["<script>alert(1)</script>", r"$\nothing$", *"abcdefgh"],
        "depth": ("depth", np.arange(8.0)[::-1], {"units": "m"}),
    }
    return xr.DataArray(dense(random_cp(2, 0)), coords, list(coords), name="a & <i>b</i>")


def test_the_summary_escapes_labels_and_reads_nothing(labelled):
    source = Counted(labelled.values, 5)
    model = dt.cp(labelled.copy(data=source.dask), 2, center="time")
    read, page = source.passes, model._repr_html_()
    assert source.passes == read
    assert not any(tag in page for tag in ("<script", "<b>", "<i>"))
    for text in "&lt;script&gt;", "a &amp; &lt;i&gt;", "2020-01-01 … 2020-01-12", "centred across":
        assert text in page
    assert "not measured" in random_cp(2, 0)._repr_html_()


def test_values_at_labels(labelled):
    pd = pytest.importorskip("pandas")
    model = dt.cp(labelled, 2)
    rows = {"time": pd.to_datetime(["2020-01-03"] * 2), "<b>site</b>": ["a", "z"], "depth": [7, 0]}
    assert_allclose(model.at(pd.DataFrame(rows)), [model[2, 2, 0], np.nan])


@pytest.fixture
def pyplot():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    yield pyplot
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()
    pyplot.close("all")


def test_factors_are_drawn_against_their_labels(labelled, pyplot):
    model = dt.cp(labelled, 2)
    _, site, depth = model.plot()
    assert site.get_xticklabels()[1].get_text() == r"$\nothing$"
    assert depth.get_xlabel() == "depth (m)"
    assert_allclose(depth.lines[1].get_xydata(), np.c_[np.arange(8), model.factors[2][::-1, 1]])
    assert len(plot.factors(dt.tucker(labelled.values, (2, None, 1)))) == 2


@pytest.mark.parametrize("kind", ["zoned", "periods", "dates"])
def test_any_dates_get_a_time_axis(labelled, pyplot, kind):
    days = labelled.indexes["time"]
    given = {
        "zoned": days.tz_localize("Europe/Oslo"),
        "periods": days.to_period(),
        "dates": days.date,
    }
    (ax,) = dt.cp(labelled.assign_coords(time=given[kind]), 2).plot(modes="time")
    assert (ax.lines[0].get_xdata() == days.values).all()


def test_plots_of_a_fit(pyplot):
    x = dt.synthetic.cp((30, 25, 20), 2, noise=0.1)[0]
    als, mwu, tucker = dt.cp(x, 2, method="als"), dt.cp(x, 2, method="mwu"), dt.tucker(x, 4)
    assert tuple(plot.convergence(als, mwu).lines[1].get_ydata()) == mwu.report.history
    assert len(plot.mwu_weights(mwu).collections) == len(mwu.report.details["rates"][0])
    assert_allclose(plot.spectra(tucker).lines[2].get_ydata(), tucker.spectra()[2])
    found = select_rank(da.asarray(x), 3, starts=2)
    assert_allclose(found.plot()[0].lines[1].get_ydata(), found.held_out_error)
    with pytest.raises(ValueError, match='method="mwu"'):
        plot.mwu_weights(als)


def test_the_match_score_can_leave_modes_out():
    xr = pytest.importorskip("xarray")
    rng = np.random.default_rng(0)
    shared = [rng.normal(size=(n, 2)) for n in (5, 4)]
    a, b = ([rng.normal(size=(n, 2)), *shared] for n in (7, 9))
    assert dt.factor_match_score(([1, 1], a), ([1, 1], b), weights=False, skip=0) == pytest.approx(
        1
    )
    sizes = np.sort([np.linalg.norm(f[0], axis=0) for f in (a, b)], axis=0)
    score = dt.factor_match_score(([1, 1], a), ([1, 1], b), skip=[0])
    assert score == pytest.approx(np.mean(sizes[0] / sizes[1]))

    def labelled(factors, first):
        pairs = zip(("sample", "x", "y"), factors, (first, 0, 0))
        return [xr.DataArray(f, {d: s + np.arange(len(f)), "r": [0, 1]}) for d, f, s in pairs]

    first, second = ([1, 1], labelled(a, 0)), ([1, 1], labelled(b, 100)[::-1])
    assert dt.factor_match_score(first, second, skip="sample") == pytest.approx(score)
    with pytest.raises(ValueError, match="different shapes"):
        dt.factor_match_score(([1, 1], a), ([1, 1], b), skip=1)
    with pytest.raises(ValueError, match="nothing to compare"):
        dt.factor_match_score(([1, 1], a), ([1, 1], a), skip=True)
