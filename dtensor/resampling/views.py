"""A compression that is valid for the bootstrap.

A Tucker core is not: replicates would be confined to its bases, and it is the noise outside them
that moves a factor. So each view keeps the resampled mode and one other whole. Together the views
lack only what lies outside the bases in two modes at once, which moves factors at second order.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.kernels.dense import Modes
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array, Factors, contract, unfold, without
from dtensor.kernels.subspaces import orthonormal, outside, power_step

_SPARE = 4  # directions beside the model's, at least
_FAR = 0.1  # a unit column this far outside its basis narrows other modes' intervals by about 3%


class Views:
    """Stands in for a tensor, as the sum of its views, each expanded in the bases that it has."""

    def __init__(self, tensor: BlockedTensor, bases: Factors) -> None:
        self.shape, self.budget = tensor.shape, tensor.budget
        self.modes = [mode for mode, basis in enumerate(bases) if basis is not None]
        self.bases = bases
        self.arrays = tensor.views(bases, [(mode,) for mode in self.modes])
        for i, mode in list(enumerate(self.modes))[1:]:  # the first view already has what is inside
            self.arrays[i] = self.beyond(i, mode)
        self._held = [tensor.holding(np.ascontiguousarray(a, np.float64)) for a in self.arrays]

    def beyond(self, number: int, mode: int) -> Array:
        """The part of a view that is outside the basis of its whole mode."""
        view, basis = self.arrays[number], np.asarray(self.bases[mode])
        return view - contract(contract(view, basis, mode), basis.T, mode)

    def stand_for(self, stack: Kruskal) -> bool:
        """Whether stacked models lie near enough to the bases for the second order to be slight."""
        parts = (outside(stack.factors[m], np.asarray(self.bases[m])) for m in self.modes)
        distances = (np.median(np.linalg.norm(part, axis=-2), axis=0) for part in parts)
        return len(self.modes) == 1 or all(each.max() < _FAR for each in distances)

    def mttkrp(self, factors: Sequence[Array], keeps: Sequence[Modes]) -> list[Array]:
        sums: list[Any] = [0] * len(keeps)
        for view, whole in zip(self._held, self.modes):
            bases = without(self.bases, whole)
            inner = [f if q is None else q.T @ f for f, q in zip(factors, bases)]
            for i, ((mode,), part) in enumerate(zip(keeps, view.mttkrp(inner, keeps))):
                sums[i] += part if (basis := bases[mode]) is None else basis @ part
        return sums


def compressed(tensor: BlockedTensor, model: Kruskal, mode: int) -> Views | None:
    """From two passes. `None` if that would save little, or need too much memory."""
    rank = len(model.weights)
    width = rank + max(rank, _SPARE)
    modes = [m for m, n in enumerate(tensor.shape) if m != mode and n > width]
    core = math.prod(width if m in modes else n for m, n in enumerate(tensor.shape))
    entries = sum(core // width * tensor.shape[m] for m in modes)
    if tensor.is_sparse or tensor.is_small or not 0 < entries <= tensor.size // 2:
        return None
    if not tensor.budget.allows(8 * entries):
        return None
    bases = [orthonormal(f) if m in modes else None for m, f in enumerate(model.factors)]
    first = Views(tensor, bases)
    # Structure that the model lacks is not second order, so the bases take in its main directions.
    for i, m in enumerate(modes):
        spare = _leading(unfold(first.beyond(i, m), m), width - rank)
        bases[m] = orthonormal(np.hstack([model.factors[m], spare]))
    del first
    return Views(tensor, bases)


def _leading(matrix: Array, count: int) -> Array:
    """Roughly the leading left singular vectors, by a few power steps from its longest columns."""
    basis = matrix[:, np.argsort(-np.einsum("ij,ij->j", matrix, matrix))[:count]]
    for _ in range(3):
        basis = power_step(matrix, orthonormal(basis))
    return orthonormal(basis)
