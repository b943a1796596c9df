"""Checksums that add up over tiles, so that passes can be compared however they were tiled.

A checksum is the tensor contracted with fixed pseudo-random vectors. Unlike a hash, it tolerates
the round-off by which a computed array differs from one machine to another.
"""

import numpy as np

from dtensor.kernels.products import Array, Box, boxes, run_shape, storage_axes
from dtensor.kernels.sparse import Entries

_PIECE = 2**17  # entries, which stay in the cache
_MIXERS = 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 0xD6E8FEB86659FD93


def empty() -> Array:
    """A row for the values and one for the gaps, each with a norm and two contractions."""
    return np.zeros((2, 3))


def add(first: Array, second: Array) -> Array:
    total = first + second
    total[:, 0] = np.hypot(first[:, 0], second[:, 0])
    return total


def differ(first: Array, second: Array, tolerance: float) -> bool:
    """`tolerance` is relative to the norm of the values. Gaps are not subject to round-off."""
    allowed = np.array([[tolerance], [1e-11]]) * first[:, :1] + 1e-300
    with np.errstate(all="ignore"):
        return bool((abs(first - second)[:, 1:] > allowed).any())


def of_tile(values: Array | Entries, box: Box) -> Array:
    probes = [_probes(mode, rows) for mode, rows in enumerate(box)]
    if isinstance(values, Entries):
        return _of_entries(values, probes)
    axes, total = storage_axes(values.strides), empty()
    values = values.transpose(axes)
    for part in boxes(values.shape, run_shape(values.shape, _PIECE)):
        piece = np.ascontiguousarray(values[part], np.float64)
        vectors, own = [probes[mode][rows] for mode, rows in zip(axes, part)], empty()
        own[0] = _contract(piece, vectors)
        if not np.isfinite(own).all():
            gaps = ~np.isfinite(piece)
            own[:] = _contract(np.where(gaps, 0, piece), vectors), _contract(gaps * 1.0, vectors)
        total = add(total, own)
    return total


def _of_entries(entries: Entries, probes: list[Array]) -> Array:
    total = empty()
    for (part,) in boxes([len(entries.data)], [_PIECE]):
        weights = np.prod([p[index[part]] for p, index in zip(probes, entries.coords)], axis=0)
        terms = weights * np.nan_to_num(entries.data[part], posinf=0, neginf=0)[:, None]
        own = [[_norm(t), *t.sum(0)] for t in (terms, weights * entries.absent_missing)]
        total = add(total, np.array(own))
    return total


def _contract(piece: Array, vectors: list[Array]) -> list[float]:
    product = vectors[-1].T @ piece.reshape(-1, piece.shape[-1]).T
    norm = _norm(product)  # about the piece's own, for much less
    for vector in vectors[-2::-1]:
        product = product.reshape(2, -1, len(vector)) @ vector.T[:, :, None]
    return [norm, *product.ravel()]


def _norm(values: Array) -> float:
    top = float(abs(values).max())
    return top and top * float(np.linalg.norm(values / top))


def _probes(mode: int, rows: slice) -> Array:
    """Two columns of magnitudes from 0.5 to 1.5, which depend only on the mode and the row."""
    bits = np.arange(2 * rows.start, 2 * rows.stop, dtype=np.uint64) + np.uint64((mode + 1) << 48)
    for mixer in _MIXERS:
        bits *= np.uint64(mixer)
        bits ^= bits >> np.uint64(32)
    uniform = bits.view(np.int64).reshape(-1, 2) / 2.0**63
    return uniform + np.copysign(0.5, uniform)
