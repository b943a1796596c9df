"""Lazy test tensors of any size, with known factors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from numpy.typing import DTypeLike

from dtensor import options
from dtensor.kernels.forms import Form, Kruskal, Tucker
from dtensor.kernels.products import Array, Box, whole_box

__all__ = ["cp", "tucker"]

_CHUNK_BYTES = 2**24  # fixed, as the noise depends on the chunks and must not follow Dask's config
_PAGE = 512  # factor rows drawn from one seed
_PIECE = 2**15  # noise is added in pieces that stay in cache
_CORE, _FACTOR, _NOISE = range(3)  # independent random streams


def tucker(
    shape: Sequence[int],
    rank: int | Sequence[int],
    *,
    noise: float = 0.0,
    heteroscedastic: float = 0.0,
    seed: options.Seed = 0,
    chunks: Any = "auto",
    dtype: DTypeLike = np.float64,
) -> tuple[da.Array, Tucker]:
    """A Gaussian core times random orthonormal factors, plus noise.

    Parameters
    ----------
    shape : sequence of int
        Two or more sizes.
    rank : int or sequence of int
        One rank per mode, or one for all modes, capped at each mode's size.
    noise : float
        The norm of added Gaussian noise over the signal's norm, in expectation.
    heteroscedastic : float
        Each noisy entry is then multiplied by 1 + heteroscedastic * N(0, 1).
    seed : int, numpy.random.Generator or None
        The signal depends on the seed alone, the noise on the seed and the chunks.
    chunks
        As for `dask.array`. "auto" aims at 16 MiB.
    dtype : float64 or float32

    Returns
    -------
    x : dask.array.Array
        Its entries have mean square 1 before noise. Every read gives the same values.
    planted : Tucker
        The signal in float64; unpacks as `core, factors`.

    Examples
    --------
    >>> x, (core, factors) = tucker((300, 200, 100), (5, 4, 3), noise=0.1)
    >>> x.shape, core.shape
    ((300, 200, 100), (5, 4, 3))
    """
    shape, seed = _checked_shape(shape), options.seed(seed)
    ranks = [r or n for r, n in zip(options.tucker_ranks(rank, shape, None), shape)]
    core = _generator(seed, _CORE).standard_normal(ranks)
    core *= math.sqrt(math.prod(shape)) / np.linalg.norm(core)
    factors = [
        _shaped(partial(_gaussian_rows, seed, mode, n, r), n, np.eye(r))
        for mode, (n, r) in enumerate(zip(shape, ranks))
    ]
    recipe = _Recipe(Tucker, core, factors, shape, noise, heteroscedastic, seed, np.dtype(dtype))
    return _lazy(recipe, chunks, "synthetic_tucker"), Tucker(core, recipe.rows())


def cp(
    shape: Sequence[int],
    rank: int,
    *,
    noise: float = 0.0,
    heteroscedastic: float = 0.0,
    collinearity: float | None = None,
    bumps: float | None = None,
    seed: options.Seed = 0,
    chunks: Any = "auto",
    dtype: DTypeLike = np.float64,
) -> tuple[da.Array, Kruskal]:
    """A sum of rank-one terms of equal weight, plus noise. Factors are Gaussian by default.

    Parameters
    ----------
    rank : int
        The number of terms.
    collinearity : float, optional
        The exact cosine between any two columns of a factor, at least 0 and below 1.
    bumps : float, optional
        Makes each column a non-negative Gaussian bump, whose standard deviation is this
        fraction of the mode's size. The centres are evenly spaced, in random order.
    shape, noise, heteroscedastic, seed, chunks, dtype
        As for `tucker`.

    Returns
    -------
    x : dask.array.Array
        Its entries have mean square 1 before noise. Every read gives the same values.
    planted : Kruskal
        The signal in float64; unpacks as `weights, factors`, with unit columns.

    Examples
    --------
    >>> x, (weights, factors) = cp((300, 200, 100), 4, collinearity=0.9)
    >>> round(float(factors[0][:, 0] @ factors[0][:, 1]), 6)
    0.9
    """
    shape, rank, seed = _checked_shape(shape), options.integer(rank, "rank"), options.seed(seed)
    cosines = None
    if collinearity is not None:
        if bumps is not None:
            raise ValueError("Give collinearity or bumps, not both.")
        if not 0 <= collinearity < 1:
            raise ValueError(f"collinearity must be at least 0 and below 1, got {collinearity}.")
        if rank > min(shape):
            raise ValueError(f"collinearity needs every size in {shape} to be at least {rank=}.")
        cosines = (1 - collinearity) * np.eye(rank) + collinearity
    if bumps is not None and not 0 < bumps < math.inf:
        raise ValueError(f"bumps must be a positive fraction of a mode, got {bumps}.")

    factors = []
    for mode, n in enumerate(shape):
        if bumps is None:
            draw = partial(_gaussian_rows, seed, mode, n, rank)
        else:
            places = _generator(seed, _FACTOR, mode).permutation(rank) + 0.5
            draw = partial(_bump_rows, np.floor(places * n / rank), bumps * n)
        factors.append(_shaped(draw, n, cosines))
    ones = np.ones(rank)
    recipe = _Recipe(Kruskal, ones, factors, shape, noise, heteroscedastic, seed, np.dtype(dtype))
    whole = recipe.rows()
    weights = ones * math.sqrt(math.prod(shape) / np.sum(math.prod(f.T @ f for f in whole)))
    return _lazy(replace(recipe, core=weights), chunks, "synthetic_cp"), Kruskal(weights, whole)


_Rows = Callable[[slice], Array]
"""Makes a range of a factor's rows, so that no graph has to carry a long factor."""


@dataclass(frozen=True, eq=False)
class _Recipe:
    """All that a task needs to make any block."""

    form: Callable[[Array, list[Array]], Form]
    core: Array  # or the weights
    factors: Sequence[_Rows]
    shape: tuple[int, ...]
    noise: float
    heteroscedastic: float
    seed: int
    dtype: np.dtype[Any]

    def __post_init__(self) -> None:
        options.number(self.noise, "noise")
        options.number(self.heteroscedastic, "heteroscedastic")
        if self.dtype not in (np.float32, np.float64):
            raise TypeError(f"dtype must be float32 or float64, got {self.dtype}.")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def rows(self, box: Box | None = None) -> list[Array]:
        return [draw(rows) for draw, rows in zip(self.factors, box or whole_box(self.shape))]


def _lazy(recipe: _Recipe, chunks: Any, label: str) -> da.Array:
    chunks = da.core.normalize_chunks(chunks, recipe.shape, _CHUNK_BYTES, recipe.dtype)
    # With a getter of our own, Dask cannot fold later slices into the box, which seeds the noise.
    return da.from_array(
        recipe,
        chunks,
        name=f"{label}-{tokenize(recipe, chunks)}",
        getitem=_block,
        asarray=False,
        inline_array=True,
        meta=np.empty((0,) * recipe.ndim, recipe.dtype),
    )


def _block(recipe: _Recipe, box: Box) -> Array:
    rows = [f.astype(recipe.dtype, copy=False) for f in recipe.rows(box)]
    block = np.ascontiguousarray(recipe.form(recipe.core.astype(recipe.dtype), rows).dense())
    rng = _generator(recipe.seed, _NOISE, *(rows.start for rows in box))
    flat = block.reshape(-1)
    for start in range(0, flat.size, _PIECE):
        piece = flat[start : start + _PIECE]
        if recipe.noise:
            piece += _normal(rng, piece.size, recipe.noise)
        if recipe.heteroscedastic:
            piece += piece * _normal(rng, piece.size, recipe.heteroscedastic)
    return block


def _generator(seed: int, *key: int) -> np.random.Generator:
    sequence = np.random.SeedSequence(seed, spawn_key=key)
    return np.random.Generator(np.random.SFC64(sequence))


def _normal(rng: np.random.Generator, size: int, scale: float) -> Array:
    """Box-Muller in float32: it vectorises, unlike the ziggurat in `standard_normal`."""
    draws = rng.random((2, (size + 1) // 2), dtype=np.float32)
    radius = np.sqrt(-2 * np.log(1 - draws[0])) * float(scale)
    angle = draws[1] * (2 * math.pi)
    np.cos(angle, out=draws[0])
    np.sin(angle, out=draws[1])
    draws *= radius
    return draws.reshape(-1)[:size]


def _gaussian_rows(seed: int, mode: int, size: int, rank: int, rows: slice) -> Array:
    first = rows.start // _PAGE
    pages = [
        _generator(seed, _FACTOR, mode, page).standard_normal((min(_PAGE, size), rank))
        for page in range(first, max(first, (rows.stop - 1) // _PAGE) + 1)
    ]
    return np.concatenate(pages)[rows.start - first * _PAGE : rows.stop - first * _PAGE]


def _bump_rows(centres: Array, width: float, rows: slice) -> Array:
    distance = (np.arange(rows.start, rows.stop)[:, None] - centres) / width
    # Cut the tails, whose products would be slow subnormal numbers.
    return np.where(abs(distance) < 5, np.exp(-0.5 * distance**2), 0)


def _shaped(draw: _Rows, size: int, cosines: Array | None) -> _Rows:
    """`draw` with unit columns, and with the given cosines between them, if any."""
    raw = draw(slice(0, size))
    if cosines is None:
        mix = np.diag(1 / np.linalg.norm(raw, axis=0))
    else:
        mix = np.linalg.solve(np.linalg.qr(raw, mode="r"), np.linalg.cholesky(cosines).T)
    return partial(_mixed_rows, draw, mix)


def _mixed_rows(draw: _Rows, mix: Array, rows: slice) -> Array:
    return draw(rows) @ mix


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if np.ndim(shape) != 1 or len(shape) < 2:
        raise ValueError(f"shape needs two or more sizes, got {shape}.")
    return tuple(options.integer(n, f"The size of mode {mode}") for mode, n in enumerate(shape))
