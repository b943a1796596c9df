"""The factors of a chunk's Tucker form: a fixed basis for each mode, turned towards the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, lru_cache

import numpy as np

from dtensor.compression import contexts, wavelet
from dtensor.compression.wire import Damaged, Reader, Writer
from dtensor.kernels.compiled import jit
from dtensor.kernels.products import Array, around, contract

LONGEST = 512  # a longer mode has no matrix
MOST_RANK = 256


class Kind(IntEnum):
    JOINT = 0  # a wavelet, split in step with the other modes of this kind
    WAVELET = 1
    IDENTITY = 2
    COSINE = 3
    HAAR = 4
    BLOCKS = 5  # cosines in blocks of 8, which suit pictures that have been JPEG or MPEG


@dataclass(frozen=True, eq=False)
class Basis:
    """One mode's factor.

    Each row of `directions` is a learnt column of the factor, as integers, in terms of the columns
    that earlier rows have left. It enters by a reflection, so the factor stays orthogonal however
    coarse the integers are. Coarse ones cost bits in the core, and never accuracy.
    """

    size: int
    kind: Kind
    directions: Array | None = None

    @property
    def is_matrix(self) -> bool:
        return self.directions is not None or self.kind > Kind.IDENTITY

    @cached_property
    def _turn(self) -> Array:
        turn = np.eye(self.size)
        for column, direction in enumerate(() if self.directions is None else self.directions):
            _reflect(turn, column, direction)
        return turn

    @cached_property
    def analysis(self) -> Array:
        matrix = fixed(self.kind, self.size)[0]
        return matrix if self.directions is None else matrix @ self._turn.T

    def synthesis(self, columns: int) -> Array:
        matrix = fixed(self.kind, self.size)[1]
        return matrix[:columns] if self.directions is None else self._turn[:columns] @ matrix

    def write(self, out: Writer) -> None:
        out.integers(self.kind, 0 if self.directions is None else len(self.directions))
        if self.directions is not None:
            contexts.write(out, self.directions)

    @classmethod
    def read(cls, source: Reader, size: int) -> "Basis":
        kind, rank = Kind(source.integer(max(Kind))), source.integer(min(size, MOST_RANK))
        if (rank and kind == Kind.JOINT) or (size > LONGEST and (rank or kind > Kind.IDENTITY)):
            raise Damaged("a mode has an impossible basis")
        return cls(size, kind, contexts.read(source, (rank, size)) if rank else None)


def analyse(x: Array, bases: Sequence[Basis]) -> Array:
    """The core. It may be `x` itself."""
    for mode, basis in enumerate(bases):
        x = analyse_mode(x, basis, mode)
    return wavelet.split(x, _joint(bases))


def analyse_mode(x: Array, basis: Basis, mode: int) -> Array:
    if basis.is_matrix:
        return _product(x, basis.analysis, mode)
    return wavelet.split(x, [mode] if basis.kind == Kind.WAVELET else [])


def synthesise(core: Array, bases: Sequence[Basis]) -> Array:
    """The inverse of `analyse`. It may overwrite the core, which may stop early along a matrix."""
    x = wavelet.merge(core, _joint(bases))
    for mode in sorted(range(x.ndim), key=lambda m: bases[m].size / core.shape[m]):
        if bases[mode].is_matrix:
            x = _product(x, bases[mode].synthesis(x.shape[mode]), mode)
        elif bases[mode].kind == Kind.WAVELET:
            x = wavelet.merge(x, [mode])
    return x


def _product(x: Array, matrix: Array, mode: int) -> Array:
    matrix, folded = matrix.astype(x.dtype), around(np.ascontiguousarray(x), mode)
    if folded.shape[2] < 64 or 10 * np.count_nonzero(matrix) > matrix.size:
        return contract(x, matrix, mode)
    out = np.empty((*x.shape[:mode], matrix.shape[1], *x.shape[mode + 1 :]), x.dtype)
    _sparse_product(folded, matrix, around(out, mode))
    return out


@jit
def _sparse_product(x: Array, matrix: Array, out: Array) -> None:
    for b in range(len(x)):
        for new in range(matrix.shape[1]):
            for k in range(x.shape[2]):
                out[b, new, k] = 0
            for old in range(len(matrix)):
                weight = matrix[old, new]
                if weight != 0:
                    for k in range(x.shape[2]):
                        out[b, new, k] += weight * x[b, old, k]


def _joint(bases: Sequence[Basis]) -> list[int]:
    return [mode for mode, basis in enumerate(bases) if basis.kind == Kind.JOINT]


def learnt(kind: Kind, columns: Array, precisions: Array) -> Basis:
    """The basis that begins with these orthonormal columns, each to within 1 / precision."""
    size = len(columns)
    wanted, turn = columns.T @ fixed(kind, size)[0], np.eye(size)
    directions = np.zeros(wanted.shape, np.int32)
    for column, precision in enumerate(np.minimum(precisions, 2**29)):
        scaled = precision * (turn[column:] @ wanted[column])
        directions[column, : size - column] = np.trunc(scaled + np.copysign(0.4, scaled))
        _reflect(turn, column, directions[column])
    return Basis(size, kind, directions)


def _reflect(turn: Array, first: int, direction: Array) -> None:
    """Make row `first` this combination of the rows from there on, and keep all orthonormal.

    It replaces the row with the largest share, so that the others change least.
    """
    rest = turn[first:]
    v = direction[: len(rest)].astype(np.float64)
    pivot = int(np.argmax(np.abs(v)))
    if v[pivot]:
        v /= math.sqrt(v @ v)
        v[pivot] += math.copysign(1, v[pivot])
        _subtract_outer(rest, v, v @ rest / abs(v[pivot]))
        rest[0], rest[1 : pivot + 1] = rest[pivot].copy(), rest[:pivot].copy()


@jit
def _subtract_outer(matrix: Array, left: Array, right: Array) -> None:
    for row in range(len(left)):
        if left[row]:
            for k in range(len(right)):
                matrix[row, k] -= left[row] * right[k]


@lru_cache(maxsize=16)
def fixed(kind: Kind, size: int) -> tuple[Array, Array]:
    """The matrices that take rows of values to rows of coefficients, and back."""
    eye = np.eye(size)
    if kind in (Kind.JOINT, Kind.WAVELET):
        return wavelet.split(eye.copy(), [1]), wavelet.merge(eye, [1])
    rows = {Kind.COSINE: _cosines, Kind.HAAR: _haar, Kind.BLOCKS: _blocks}.get(kind, np.eye)(size)
    return rows.T, rows


def _cosines(size: int) -> Array:
    from scipy.fft import dct

    return dct(np.eye(size), axis=0, norm="ortho")


def _haar(size: int) -> Array:
    """The mean, and then the contrast between the halves of ever shorter stretches."""
    rows, stretches = np.zeros((size, size)), [(0, size)] * (size > 1)
    rows[0] = 1 / math.sqrt(size)
    for row, (start, stop) in enumerate(stretches, 1):
        middle = (start + stop + 1) // 2
        rows[row, start:middle], rows[row, middle:stop] = stop - middle, start - middle
        rows[row] /= np.linalg.norm(rows[row])
        stretches += [(a, b) for a, b in ((start, middle), (middle, stop)) if b - a > 1]
    return rows


def _blocks(size: int) -> Array:
    """By frequency and then by block. The blocks' means pass through the cosines again."""
    from scipy.linalg import block_diag

    starts = range(0, size, 8)
    rows = block_diag(*(_cosines(min(8, size - start)) for start in starts))
    rows = rows[np.argsort(np.arange(size) % 8, kind="stable")]
    rows[: len(starts)] = _cosines(len(starts)) @ rows[: len(starts)]
    return rows
