"""One standard order, scale and sign for a solver's result."""

from collections.abc import Callable, Collection
from typing import Unpack

import numpy as np
from numpy.typing import DTypeLike

from dtensor.formats.factored import Context, M
from dtensor.kernels.forms import Form, Kruskal, Tucker
from dtensor.kernels.products import Array, around, contract, gram_along, unfold

# Relative differences below this may be round-off, so they do not decide a sign.
_TIE = 1e-6
# A Gram matrix gives its eigenvectors to about eps / this, at worst.
_GRAM_REACH = 1e-7


def from_form(
    kind: Callable[..., M],
    form: Form,
    *,
    dtype: DTypeLike,
    orthonormal: bool = True,
    signed: Collection[int] = (),
    ordered: bool = True,
    **context: Unpack[Context],
) -> M:
    """The model of the same tensor as `form`, in standard order, scale and sign.

    Tucker factors, which must be orthonormal, are rotated so that the core's slices are
    orthogonal and descend in norm. With `orthonormal=False` their columns are only scaled to
    unit norm and permuted. CP factors get unit columns, and weights that descend to no less
    than 0. Signs make each column's largest entry positive; see `_standard_cp` for the exception.
    CP factors of the `signed` modes keep their signs, and unless `ordered`, components their order.
    """
    if isinstance(form, Kruskal):
        form = _standard_cp(form, signed, ordered)
    else:
        form = _rotated(form) if orthonormal else _scaled(form)
    # The norm of float32 data can exceed float32's range although no entry does.
    if _peak(form.head) > float(np.finfo(np.float32).max):
        dtype = np.float64
    factors = [f if f is None else np.ascontiguousarray(f, dtype) for f in form.factors]
    return kind(np.ascontiguousarray(form.head, dtype), factors, **context)


def _rotated(form: Tucker) -> Tucker:
    core, factors = form.core, list(form.factors)
    scale = _peak(core) or 1.0
    scale = 1.0 if 1e-8 < scale < 1e12 else scale  # squares must neither overflow nor vanish
    core = np.ascontiguousarray(core if scale == 1 else core / scale)
    for mode, factor in enumerate(factors):
        if factor is not None:
            rotation = _left_singular_vectors(core, mode)
            columns = rotation.T @ factor.T
            signs = largest_signs(columns)
            columns *= signs[:, None]
            factors[mode] = columns.T
            core = contract(core, (rotation * signs).astype(core.dtype), mode)
    return Tucker(core if scale == 1 else core * np.float64(scale), factors)


def _left_singular_vectors(core: Array, mode: int) -> Array:
    values, vectors = np.linalg.eigh(gram := gram_along(core, mode).astype(np.float64))
    if values[0] > _GRAM_REACH * values[-1]:
        return vectors[:, ::-1]
    # If the slices are nearly orthogonal, each entry is accurate beside its own two slices.
    norms = np.sqrt(gram.diagonal())
    if norms.all() and np.linalg.eigvalsh(cosines := gram / np.outer(norms, norms))[0] > 1e-3:
        return np.linalg.svd(norms[:, None] * np.linalg.cholesky(cosines))[0]
    triangle = np.asarray(np.linalg.qr(unfold(core, mode).T.astype(np.float64), mode="r"))
    return np.linalg.svd(triangle.T)[0]


def _scaled(form: Tucker) -> Tucker:
    core = form.core
    units = {mode: unit_columns(f) for mode, f in enumerate(form.factors) if f is not None}
    for mode, (_, norms) in units.items():
        core = (around(core, mode) * norms[:, None]).reshape(core.shape)
    squares = np.square(core / (_peak(core) or 1.0))
    factors = list(form.factors)
    for mode, (columns, _) in units.items():
        order = np.argsort(-around(squares, mode).sum(axis=(0, 2)), kind="stable")
        core, factors[mode] = core.take(order, mode), columns[order].T
    return Tucker(core, factors)


def _standard_cp(form: Kruskal, signed: Collection[int], ordered: bool) -> Kruskal:
    """A component that needs a minus sign carries it in its last column of mixed signs.

    If it has none, a column that was negative stays so: non-negative modes are never flipped.
    """
    columns, norms = zip(*map(unit_columns, form.factors))
    mantissas, exponents = np.frexp([np.abs(form.weights), *norms])
    weights = np.ldexp(mantissas.prod(axis=0), exponents.sum(axis=0))

    signs = np.array([largest_signs(c) for c in columns])
    mixed = np.array([np.minimum(c.max(axis=1), -c.min(axis=1)) > _TIE for c in columns])
    fitness = np.where(mixed, 2, signs < 0)
    signs[list(signed)], fitness[list(signed)] = 1, -1
    carrier = len(columns) - 1 - fitness[::-1].argmax(axis=0)
    negative = np.flatnonzero((signs.prod(axis=0) * form.weights < 0) & (weights > 0))
    signs[carrier[negative], negative] *= -1

    order = np.argsort(-weights * ordered, kind="stable")
    return Kruskal(weights[order], [(c * s[:, None])[order].T for c, s in zip(columns, signs)])


def unit_columns(factor: Array) -> tuple[Array, Array]:
    """The columns, as contiguous rows of unit norm, and their norms. Zero ones become constant."""
    columns = np.array(factor.T, np.float64, order="C")
    peaks = np.abs(columns).max(axis=1)
    columns[peaks == 0] = 1.0
    columns /= np.where(peaks == 0, 1.0, peaks)[:, None]
    norms = np.sqrt(np.vecdot(columns, columns))
    columns /= norms[:, None]
    return columns, norms * peaks


def largest_signs(rows: Array) -> Array:
    """The sign of each row's largest entry, and of the first among equally large ones."""
    sizes = np.abs(rows)
    largest = (sizes >= (1 - _TIE) * sizes.max(axis=1, keepdims=True)).argmax(axis=1)
    return np.copysign(1.0, rows[np.arange(len(rows)), largest])


def _peak(x: Array) -> float:
    return float(max(x.max(), -x.min()))
