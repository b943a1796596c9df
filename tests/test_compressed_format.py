"""The bytes of a compressed chunk: their parts against plain formulae, a fixture, and fuzzing."""

import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

pytest.importorskip("constriction")
pytest.importorskip("numba")

from dtensor.compression import bases, chunks, contexts, masks, wavelet
from dtensor.compression.wire import Damaged, Reader, Writer

FIXTURE = Path(__file__).parent / "fixtures" / "compressed-v1.zarr"


def originals():
    """What the fixture was made from: each variable's values and its pointwise bound."""
    i, j, k = np.ogrid[:20, :24, :32]

    def rough(n):
        return (n * n * 7919 + 13 * n) % 101 / 101 - 0.5

    waves = np.sin(i / 5 + j * k / 150)
    land = (j - 9) ** 2 + (k - 20) ** 2 < 30 + i // 10
    low_rank = rough(i) * rough(j) * rough(k) + rough(i + 50) * rough(j + 9) * rough(k + 70)
    return {
        "waves": (np.where(land, np.nan, waves + (i * j * k == 105)).astype("f4"), 0.02),
        "low_rank": (low_rank, 1e-4),
        "precise": (low_rank, 1e-11),
        "steps": ((100 * rough(j * j + k**3) + (i > k) * 9 + 100).astype("u1"), 0),
        "blocks": (
            rough(i // 5) * np.cos(j / 3) + rough(k // 8) * np.cos((k % 8 + 0.5) * 1.178),
            1e-3,
        ),
        "constant": (np.where(land, np.inf, 2.5), 0.1),
        "exact": ((i * j + k // 30 + 2**60), 0),
    }


def test_the_first_version_still_reads():
    methods = set()
    for name, (x, bound) in originals().items():
        y = zarr.load(FIXTURE / name)
        assert y.dtype == x.dtype
        assert_allclose(y, x, rtol=0, atol=bound * 1.0001) if bound else assert_array_equal(y, x)
        methods.add((FIXTURE / name / "c/0/0/0").read_bytes()[1])
    assert methods >= {chunks.Method.CONSTANT, chunks.Method.TUCKER, chunks.Method.GRID}


@pytest.mark.parametrize("name", originals())
def test_the_decoder_survives_fuzzing(name):
    """The checksum is made right again, so that the damage reaches the parser."""
    x, rng = originals()[name][0], np.random.default_rng(0)
    whole, refused = (FIXTURE / name / "c/0/0/0").read_bytes(), 0
    chunks.decode(whole, x.shape, x.dtype)
    tracemalloc.start()
    for _ in range(100):
        body, at = bytearray(whole[:-4]), int((len(whole) - 4) * rng.random() ** 3)
        noise = [rng.bytes(1), rng.bytes(9), b"\xff" * 9, b"\0", b""][rng.integers(5)]
        body[at : at + rng.choice([len(noise), len(noise), 1, 10**6])] = noise
        with pytest.raises(Damaged) if body != whole[:-4] else np.errstate():
            chunks.decode(bytes(body) + whole[-4:], x.shape, x.dtype)
        try:
            y = chunks.decode(
                bytes(body) + zlib.crc32(body).to_bytes(4, "little"), x.shape, x.dtype
            )
            assert y.dtype == x.dtype
            assert np.all(np.array(y.shape) <= x.shape)
        except Damaged:
            refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > 30
    assert peak < 100 * x.size + 2**20


@pytest.mark.parametrize("shape", [(1,), (300,), (1, 1, 1), (9, 1), (3, 4, 5, 6), (20, 30, 40)])
@pytest.mark.parametrize("density", [0, 0.01, 0.5, 1])
def test_integers_and_masks_come_back(shape, density):
    rng = np.random.default_rng(0)
    mask = rng.random(shape) < density
    x = (mask * np.clip(rng.standard_cauchy(shape) ** 3, 1 - 2**31, 2**31 - 1)).astype(np.int32)
    contexts.write(out := Writer(), x)
    masks.write(out, mask)
    source = Reader(bytes(out))
    assert_array_equal(contexts.read(source, shape), x)
    assert_array_equal(np.broadcast_to(masks.read(source, shape), shape), mask)
    source.finish()


@pytest.mark.parametrize("size", [8, 9, 14])
def test_the_wavelet_has_the_published_filters(size):
    low = np.array([0.852698679, 0.377402856, -0.110624404, -0.023849465, 0.037828456])
    high = np.array([0.788485616, -0.418092273, -0.040689418, 0.064538883, 0])
    x = np.random.default_rng(0).normal(size=size)
    even, odd = (
        np.convolve(np.pad(x, 4, "reflect"), [*f[:0:-1], *f], "valid") for f in (low, high)
    )
    expected = np.concatenate([even[::2], odd[1::2]])
    assert_allclose(wavelet.split(x, [0]), expected, atol=1e-7)
    assert_allclose(wavelet.split(np.c_[x, x], [0])[:, 1], expected, atol=1e-7)


@pytest.mark.parametrize("kind", bases.Kind)
def test_every_basis_is_inverted_however_coarse(kind):
    rng = np.random.default_rng(0)
    x, columns = rng.normal(size=(19, 21, 34)), np.linalg.qr(rng.normal(size=(21, 3)))[0]
    turned = bases.learnt(kind or bases.Kind.COSINE, columns, np.array([1e7, 4, 0]))
    factors = [bases.Basis(19, kind), turned, bases.Basis(34, bases.Kind.JOINT)]
    assert_allclose(bases.synthesise(bases.analyse(x, factors), factors), x, atol=1e-12)
    first = turned.synthesis(1)[0]
    assert abs(first @ columns[:, 0]) == pytest.approx(np.linalg.norm(first), abs=1e-9)
