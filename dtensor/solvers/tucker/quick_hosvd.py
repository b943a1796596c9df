"""For an error bound on an array in memory: one pass of ST-HOSVD, with columns to spare.

The first Gram matrix comes from a sample of fibres. What each truncation loses is measured, so a
poor sample costs columns, and never the bound.
"""

import math

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.forms import Tucker
from dtensor.kernels.products import Array, contract, energy, gram_along, unfold
from dtensor.kernels.subspaces import orthonormal
from dtensor.solvers import costs
from dtensor.solvers.tucker.truncation import Ranks, compressed

_FIBRES = 200  # for each direction that is kept; truncation then loses about 1% more
_GLANCE = 96  # fibres, which show how well a mode compresses
_EIGENVECTORS = 10  # multiply-adds for each n³
_FINE = 0.15  # of what is still allowed; a mode that drops so little leaves the choice open


def pays(tensor: BlockedTensor, ranks: Ranks, max_error: float) -> bool:
    """Whether its eigenvectors cost less than the passes that would search for the ranks."""
    if tensor.is_sparse or not tensor.source.local or max_error < 1e-5:
        return False  # squares hide smaller errors
    sizes = [tensor.shape[mode] for mode in compressed(ranks)]
    cubes = sum(min(n, tensor.size // n) ** 3 for n in sizes)
    short = [n for n in sizes if 4 * n * n <= tensor.size]
    return bool(short) and _EIGENVECTORS * cubes <= 4 * costs.reading(tensor, costs.FETCH)


def wide_model(
    tensor: BlockedTensor, ranks: Ranks, max_error: float, rng: np.random.Generator
) -> Tucker:
    """Its core is in the tensor's precision, and its directions are ordered."""
    modes = compressed(ranks)
    short = [m for m in modes if 4 * tensor.shape[m] ** 2 <= tensor.size and tensor.can_sample(m)]
    kept = {m: _share_kept(tensor, m, max_error, rng) for m in short}
    first, *others = sorted(modes, key=lambda mode: kept.get(mode, math.inf))
    size = tensor.shape[first]
    count = size * max(_FIBRES * kept.get(first, math.inf), 8)
    if 5 * count * size < tensor.size:
        fibres = tensor.fibres(first, round(count), rng, apart=True)
        gram = fibres @ fibres.T
    else:
        gram = tensor.gram(first)
    factors: list[Array | None] = [None] * tensor.ndim
    factors[first] = basis = _basis(gram, max_error**2 * float(gram.trace()))
    entries = tensor.size // size * basis.shape[1]
    tensor.budget.require(2 * entries * tensor.precision.itemsize, "the truncated tensor")
    core = tensor.project(factors)
    for mode in others:
        allowed = max(energy(core) - (1 - max_error**2) * tensor.energy, 0)
        if core.shape[mode] ** 2 > core.size:
            span = orthonormal(matrix := unfold(core, mode).astype(np.float64))
            basis = span @ _basis((inner := span.T @ matrix) @ inner.T, allowed)
        else:
            basis = _basis(gram_along(core, mode), allowed)
        core, factors[mode] = contract(core, basis.astype(core.dtype), mode), basis
    return Tucker(core, factors)


def _share_kept(
    tensor: BlockedTensor, mode: int, max_error: float, rng: np.random.Generator
) -> float:
    """Roughly, of a mode's directions. Few fibres span fewer than all do."""
    length = tensor.shape[mode]
    for count in sorted({_GLANCE, max(4 * length, _GLANCE)}):
        fibres = tensor.fibres(mode, count, rng, apart=True).astype(np.float64)
        energies = np.linalg.eigvalsh(fibres.T @ fibres if length > count else fibres @ fibres.T)
        allowed = max_error**2 * energies.sum()
        rank = min(_rank(energies, allowed / 3), _width(energies, allowed))
        if 4 * rank < count or 256 * length**2 > tensor.size:  # more would not pay
            break
    return rank / length / (1 - rank / (count + 1))


def _rank(ascending: Array, allowed: float) -> int:
    return max(int(np.count_nonzero(np.cumsum(ascending.clip(0)) > allowed)), 1)


def _basis(gram: Array, allowed: float) -> Array:
    energies, vectors = np.linalg.eigh(gram.astype(np.float64))
    return np.ascontiguousarray(vectors[:, : -_width(energies, allowed) - 1 : -1])


def _width(energies: Array, allowed: float) -> int:
    """More directions than the mode will keep, but not those of a flat tail.

    That is noise, and the same noise in each mode, so the first mode may drop it for all.
    """
    least = _rank(energies, allowed)
    beyond = energies[max(-least - 4, -len(energies))]
    flat = beyond < min(energies[-least] / 4, 3 * np.median(energies))
    return min(_rank(energies, _FINE * allowed) + 1, (1 if flat else 3) * least + 8)
