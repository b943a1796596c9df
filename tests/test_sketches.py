"""The six sketches and two-stage sampling, against dense formulas."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import Counted, mttkrp, random_chunks, unfolding
from scipy.linalg import eigh, hadamard, khatri_rao

from dtensor.blocked import as_blocked, sketching
from dtensor.solvers.cp import sketches
from dtensor.solvers.cp.rates import Size, default_rates, sketch_size
from dtensor.solvers.cp.sketched import SketchedALS
from dtensor.solvers.cp.sketches import SKETCHES


def uneven(shape, rank, rng):
    """Factors with unit columns, whose rows differ in leverage."""
    factors = [rng.normal(size=(n, rank)) * rng.uniform(0.3, 2, (n, 1)) for n in shape]
    return [f / np.linalg.norm(f, axis=0) for f in factors]


def equations(sketch, tensor, factors, mode, fibres, rng, pencils=1):
    return SKETCHES[sketch](tensor, factors, mode, Size(fibres, pencils, False, 1.0), rng)


def assert_mean_is(samples, expected):
    samples = np.array(samples)
    spread = samples.std(axis=0) / np.sqrt(len(samples))
    assert spread.max() < 0.1 * np.abs(expected).max()
    assert np.all(np.abs(samples.mean(axis=0) - expected) <= 4.5 * spread + 1e-12)


@pytest.mark.parametrize("sketch", SKETCHES)
@pytest.mark.parametrize(("shape", "mode"), [((6, 7, 9), 0), ((5, 4, 3, 6), 2), ((30, 4), 1)])
def test_sketches_are_unbiased(sketch, shape, mode):
    rng = np.random.default_rng(0)
    factors = uneven(shape, 2, rng)
    x = rng.normal(size=shape) * 0.05 + np.einsum(*interleaved(factors), range(len(shape)))
    tensor = as_blocked(x)
    grams, sides = zip(*(equations(sketch, tensor, factors, mode, 16, rng) for _ in range(600)))
    assert_mean_is(grams, np.prod([f.T @ f for m, f in enumerate(factors) if m != mode], axis=0))
    assert_mean_is(sides, mttkrp(x, factors, [mode]))


def interleaved(factors):
    return [a for n, f in enumerate(factors) for a in (f, [n, len(factors)])]


def test_two_stages_are_unbiased_on_ragged_chunks():
    rng = np.random.default_rng(0)
    edges = [np.array([0, 1, 5, 7]), np.array([0, 3, 4])]
    scores = [rng.uniform(0.2, 1, 7), np.array([1.0, 0.0, 2.0, 0.5])]
    totals = np.zeros((4000, 7, 4))
    for total in totals:
        positions, weights = sketching.draw(edges, scores, 2, 25, rng)
        cells = {
            tuple(c)
            for c in np.transpose([e.searchsorted(i, "right") for e, i in zip(edges, positions)])
        }
        assert len(cells) <= 2
        np.add.at(total, tuple(positions), weights)
    assert_mean_is(totals, np.ones((7, 1)) * (scores[1] > 0))


@pytest.mark.parametrize("sketch", SKETCHES)
def test_sketches_embed_the_subspace_better_as_they_grow(sketch):
    rng = np.random.default_rng(1)
    factors = uneven((2, 1000, 1000), 3, rng)
    tensor = as_blocked(np.broadcast_to(0.0, (2, 1000, 1000))[:, :, :])
    tensor.mttkrp = lambda *_: [None]  # only the Gram matrices matter here
    exact = (factors[1].T @ factors[1]) * (factors[2].T @ factors[2])

    def distortion(fibres):
        grams = [equations(sketch, tensor, factors, 0, fibres, rng)[0] for _ in range(3)]
        return np.median([np.abs(eigh(g, exact, eigvals_only=True) - 1).max() for g in grams])

    assert distortion(40_000) < min(0.3, distortion(100) / 2)


def test_leverage_finds_the_rows_that_uniform_sampling_misses():
    rng = np.random.default_rng(0)
    factors = uneven((2, 300, 300), 2, rng)
    for f in factors[1:]:
        f[:, 0] = np.arange(300) == 7
    tensor = as_blocked(np.ones((2, 300, 300)))
    seen = {s: equations(s, tensor, factors, 0, 2000, rng)[0][0, 0] for s in list(SKETCHES)[:3]}
    assert abs(seen.pop("uniform") - 1) > 0.99  # it has no such row, or one that counts 45 times
    assert list(seen.values()) == pytest.approx([1, 1], abs=0.25)


def test_the_fast_transform_is_hadamards():
    matrix = np.random.default_rng(0).normal(size=(16, 3))
    assert_allclose(sketches._hadamard(matrix), hadamard(16) @ matrix, atol=1e-12)


@pytest.mark.parametrize("sketch", SKETCHES)
def test_both_sides_come_from_one_sketch(sketch):
    """So a consistent system is solved exactly, however small the sketch."""
    rng = np.random.default_rng(2)
    shape = (9, 12, 8, 7)
    factors = uneven(shape, 3, rng)
    x = np.einsum(*interleaved(factors), range(4))
    for mode in range(4):
        tensor = as_blocked(da.from_array(x, random_chunks(shape, rng)))
        gram, rhs = equations(sketch, tensor, factors, mode, 60, rng, pencils=6)
        assert_allclose(rhs, factors[mode] @ gram, atol=1e-12)


@pytest.mark.parametrize("sketch", SKETCHES)
def test_a_step_gains_what_theorem_1_promises(sketch):
    rng = np.random.default_rng(3)
    factors = uneven((8, 200, 200), 3, rng)
    m = khatri_rao(*factors[1:])
    x = (factors[0] @ m.T + 1e-3 * rng.normal(size=(8, 40_000))).reshape(8, 200, 200)
    old = rng.normal(size=(8, 3))
    residual = unfolding(x, 0) - old @ m.T
    possible = np.sum((residual @ np.linalg.qr(m)[0]) ** 2)
    new = SketchedALS().solve(0, *equations(sketch, as_blocked(x), factors, 0, 5000, rng), old)
    fall = np.sum(residual**2) - np.sum((unfolding(x, 0) - new @ m.T) ** 2)
    assert 0.99 * possible < fall <= possible


@pytest.mark.parametrize("kind", ["memory", "fortran", "chunks", "sparse", "sparse chunks"])
def test_samples_match_indexing(kind):
    rng = np.random.default_rng(4)
    shape = (7, 9, 8)
    values = x = rng.integers(0, 256, shape, np.uint8) * (rng.random(shape) < 0.4)
    if "sparse" in kind:
        x = pytest.importorskip("sparse").COO(values)
    if "chunks" in kind:
        x = da.from_array(x, (3, 4, 5), asarray=False)
    tensor = as_blocked(np.asfortranarray(x) if kind == "fortran" else x)
    index, rows = [rng.integers(n, size=50) for n in shape], rng.normal(size=(50, 2))
    for sparing in (False, True):
        assert_allclose(sketching.entries(tensor, index, sparing), values[tuple(index)])
    for mode in range(3):
        across = index[:mode] + index[mode + 1 :]
        expected = np.moveaxis(values, mode, 0)[:, *across] @ rows
        assert_allclose(sketching.sampled_mttkrp(tensor, mode, across, rows), expected, atol=1e-9)
        sizes = shape[:mode] + shape[mode + 1 :]
        buckets = [rng.integers(50, size=n) for n in sizes]
        signs = [rng.choice([-1.0, 1.0], n) for n in sizes]
        hashed = rows[np.add.outer(*buckets).ravel() % 50] * np.kron(*signs)[:, None]
        actual = sketching.hashed_mttkrp(tensor, mode, buckets, signs, rows)
        assert_allclose(actual, unfolding(values, mode) @ hashed, atol=1e-9)


def test_a_large_sample_in_memory_is_shared_out():
    rng = np.random.default_rng(5)
    x = rng.normal(size=(20, 700, 30))
    index, rows = [rng.integers(n, size=2000) for n in (20, 30)], rng.normal(size=(2000, 2))
    actual = sketching.sampled_mttkrp(as_blocked(x), 1, index, rows)
    assert_allclose(actual, x[index[0], :, index[1]].T @ rows, atol=1e-10)


def test_only_sampled_pencils_are_read():
    rng = np.random.default_rng(6)
    x = Counted(rng.normal(size=(16, 16, 16)), 4)
    tensor = as_blocked(x.dask)
    _, rhs = equations("uniform", tensor, uneven(x.shape, 2, rng), 1, 20, rng, pencils=2)
    assert x.passes == tensor.meter.passes == 2 / 16
    assert rhs.all()  # every row of the factor had samples


def test_sizes_have_a_floor_and_a_ceiling():
    tensor = as_blocked(da.zeros((366, 366, 10**6), chunks=(37, 37, 10**5)))
    assert sketch_size(tensor, 2, 5, 1e-9)[:2] == (10, 1)
    assert sketch_size(tensor, 2, 5, 0.01).fibres == 1340
    assert sketch_size(tensor, 0, 5, 0.5).fibres < 10**5
    low, *_, high, exact = default_rates(tensor.shape, 5)
    assert (low, high, exact) == (0.0015, 0.04, 1)
    assert default_rates(tensor.shape, 10)[0] == 2 * low
