"""The tensors that are fitted: real ones, awkward synthetic ones, and gaps cut into them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray as Array

from benchmarks import datasets
from benchmarks.quality.algebra import Entries, Model, Tensor

Folder = Path | None


def _anomalies(x: Array) -> Array:
    return x - x.mean(axis=0)


def _heat_budget(folder: Folder) -> Array:
    """Six fluxes, all in W/m², by month, latitude and longitude."""
    return datasets.climate(folder, "esku", "FSR", "FUL", "FDR", "FLH", "FSH", "FDH")


def _entries(folder: Folder, name: str) -> Entries:
    indices, values = datasets.coordinates(folder, name)
    return Entries(indices, values, tuple(int(n) + 1 for n in indices.max(axis=1)))


def _ratings(folder: Folder) -> Entries:
    """The ratings of the 1,000 most rated movies, by user, movie and year. The rest is missing."""
    (user, movie, month), stars = datasets.coordinates(folder, "movielens")
    kept = np.isin(movie, np.argsort(-np.bincount(movie), kind="stable")[:1000])
    indices = np.stack(
        [np.unique(i[kept], return_inverse=True)[1] for i in (user, movie, month // 12)]
    )
    return Entries(indices, stars[kept], tuple(int(n) + 1 for n in indices.max(axis=1)), True)


def _every(name: str, *steps: int) -> Callable[[Folder], Array]:
    picks = tuple(slice(None, None, step) for step in steps)
    return lambda folder: np.ascontiguousarray(real(name, folder)[picks])


# A name that ends in a number is subsampled by about that much along each mode.
REAL: dict[str, Callable[[Folder], Tensor]] = {
    "amino": datasets.amino,
    "covid": lambda _: datasets.serology(),
    "il2": lambda _: datasets.il2(),
    "pines": lambda _: datasets.indian_pines(),
    "pines2": _every("pines", 2, 2, 2),
    "pines4": _every("pines", 4, 4, 4),
    "video": datasets.video,
    "video8": lambda folder: real("video", folder)[::8, ::8, ::8].astype(np.float32),
    "video16": _every("video", 16, 16, 16),
    "mri": datasets.mri,
    "mri2": _every("mri", 2, 2, 2),
    "mri4": _every("mri", 4, 4, 4),
    "sst": lambda folder: datasets.climate(folder, "sst", "sst"),
    "sst2": _every("sst", 1, 2, 2),
    "sst4": _every("sst", 2, 4, 4),
    "anomalies4": lambda folder: _anomalies(real("sst4", folder)),
    "kelvin": lambda folder: datasets.climate(folder, "packed", "sst") + np.float32(273.15),
    "kelvin4": _every("kelvin", 2, 4, 4),
    "levitus": lambda folder: datasets.climate(folder, "levitus", "TEMP"),
    "levitus4": _every("levitus", 1, 4, 4),
    "salinity": lambda folder: datasets.climate(folder, "levitus", "SALT"),
    "salinity4": _every("salinity", 1, 4, 4),
    "heat": _heat_budget,
    "heat2": _every("heat", 1, 1, 2, 2),
    "enron-month": lambda folder: _entries(folder, "enron-month"),
    "enron-days": lambda folder: _entries(folder, "enron-days"),
    "enron-words": lambda folder: _entries(folder, "enron-words"),
    "movielens": lambda folder: _entries(folder, "movielens"),
    "ratings": _ratings,
}


@cache
def real(name: str, folder: Folder) -> Tensor:
    return REAL[name](folder)


def _planted(factors: list[Array], weights: Array | None = None) -> Array:
    """With unit standard deviation."""
    x = Model(np.ones(factors[0].shape[1]) if weights is None else weights, factors).dense()
    return x / x.std()


def _gaussian(rng: Generator, shape: tuple[int, ...], rank: int) -> Array:
    return _planted([rng.standard_normal((n, rank)) for n in shape])


def _noisy(rng: Generator, x: Array, level: float) -> Array:
    return x + level * rng.standard_normal(x.shape)


def _mean(rng: Generator, shape: tuple[int, ...]) -> Array:
    """Rank 4: a mean of 280, and three components that vary by 5."""
    return _noisy(rng, 280 + 5 * _gaussian(rng, shape, 3), 0.25)


def _uneven(rng: Generator) -> Array:
    """Rank 5, with slices whose sizes span several decades."""
    factors = [rng.standard_normal((n, 5)) * rng.lognormal(0, 1.5, (n, 1)) for n in (50, 40, 30)]
    return _noisy(rng, _planted(factors), 0.05)


def _tails(rng: Generator) -> Array:
    """Rank 5, with heavy tails in the factors and in the noise."""
    x = _planted([rng.standard_t(2, (n, 5)) for n in (50, 40, 30)])
    return x + 0.1 * rng.standard_t(3, x.shape)


def _spikes(rng: Generator) -> Array:
    """Rank 4, and five entries that each rival a component."""
    x = _noisy(rng, _gaussian(rng, (40, 35, 30), 4), 0.05)
    x.flat[rng.choice(x.size, 5, replace=False)] += rng.uniform(40, 120, 5)
    return x


def _disjoint(draw: Callable[..., Array], shape: tuple[int, ...], rank: int) -> list[Array]:
    return [draw((n, rank)) * (np.arange(n)[:, None] * rank // n == range(rank)) for n in shape]


def _blocks(rng: Generator) -> Array:
    """Six disjoint blocks, at order 4."""
    return _noisy(rng, _planted(_disjoint(rng.standard_normal, (13, 14, 12, 19), 6)), 0.003)


def _clusters(rng: Generator) -> Array:
    """Eight disjoint positive blocks, and exact zeros between them."""
    x = _planted(_disjoint(rng.random, (72, 64, 60), 8), rng.uniform(1, 3, 8))
    return x * _noisy(rng, np.ones(x.shape), 0.05)


def _fading(rng: Generator) -> Array:
    """Five non-negative components, each 0.3 of the one before."""
    factors = [rng.random((n, 5)) ** 3 for n in (40, 35, 30)]
    return _noisy(rng, _planted(factors, 0.3 ** np.arange(5)), 0.003)


def _collinear(rng: Generator) -> Array:
    """Rank 4, with cosines of about 0.9 between columns."""
    factors = [rng.standard_normal((n, 4)) + 3 * rng.standard_normal((n, 1)) for n in (80, 70, 60)]
    return _noisy(rng, _planted(factors), 0.02)


SYNTHETIC: dict[str, Callable[[Generator], Array]] = {
    "mean": lambda rng: _mean(rng, (40, 30, 25)),
    "mean-large": lambda rng: _mean(rng, (120, 60, 50)),
    "uneven": _uneven,
    "tails": _tails,
    "spikes": _spikes,
    "blocks": _blocks,
    "clusters": _clusters,
    "fading": _fading,
    "collinear": _collinear,
    "three": lambda rng: _noisy(rng, _gaussian(rng, (60, 50, 40), 3), 0.1),
    "six": lambda rng: _noisy(rng, _gaussian(rng, (68, 94, 47), 6), 0.01),
}


def _land(shape: tuple[int, ...]) -> Array:
    """A corner of the last two modes, the same in every slice."""
    land = np.zeros(shape, bool)
    land[..., : 2 * shape[-2] // 5, : shape[-1] // 2] = True
    return land


def _box(rng: Generator, shape: tuple[int, ...], parts: int) -> Array:
    """A box whose sides are the modes' sizes over `parts`, and at least 1."""
    box, sides = np.zeros(shape, bool), [max(n // parts, 1) for n in shape]
    starts = [rng.integers(n - side + 1) for n, side in zip(shape, sides)]
    box[tuple(slice(start, start + side) for start, side in zip(starts, sides))] = True
    return box


def _clouds(rng: Generator, shape: tuple[int, ...]) -> Array:
    return np.stack([_box(rng, shape[1:], 3) | _box(rng, shape[1:], 4) for _ in range(shape[0])])


def with_gaps(x: Tensor, kind: str, rng: Generator) -> tuple[Tensor, Entries | None]:
    """The data with gaps, and the entries that were hidden. Land is not to be predicted.

    `kind` is "nan" (one), "patch", "land", "clouds" (over land), or a percentage to scatter.
    """
    if isinstance(x, Entries):
        hidden = rng.random(len(x.values)) < float(kind) / 100
        kept, held = (
            replace(x, indices=x.indices[:, m], values=x.values[m]) for m in (~hidden, hidden)
        )
        return kept, held
    x = x.astype(np.result_type(x, np.float32))
    if kind in ("land", "clouds") and not np.isnan(x).any():
        x[_land(x.shape)] = np.nan
    if kind == "land":
        return x, None
    if kind == "clouds":
        hidden = _clouds(rng, x.shape)
    elif kind in ("nan", "patch"):
        hidden = _box(rng, x.shape, 3 if kind == "patch" else x.size)
    else:
        hidden = rng.random(x.shape) < float(kind) / 100
    hidden &= ~np.isnan(x)
    held = Entries(np.array(hidden.nonzero()), x[hidden].astype(np.float64), x.shape, True)
    x[hidden] = np.nan
    return x, held
