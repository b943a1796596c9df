"""Leaving a local minimum, by exchanging an idle component for one that the model lacks.

A sample of chunks can miss a localised component, and the column meant for it then settles on
noise. The residual's fibres through one of its large entries show what is lacking: for a residual
of rank one, their outer product is that residual (cross approximation).
"""

import math
from collections.abc import Sequence

import numpy as np

from dtensor.blocked import BlockedTensor, sketching
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array
from dtensor.kernels.rows import pseudo_inverse
from dtensor.kernels.sketches import terms
from dtensor.solvers.cp.als import normalized
from dtensor.solvers.cp.probe import Probe
from dtensor.solvers.cp.starts import by_idleness, random_start

_PIVOTS = 8
_CLEAR = 0.03  # of the squared residual, that a new component must explain


def exchanged(
    tensor: BlockedTensor, model: Kruskal, probe: Probe, blind: bool, rng: np.random.Generator
) -> Kruskal | None:
    """The model with its most idle component replaced, if the probe shows a clear lack.

    `blind` says that much of the residual lies outside the probe. Then a random component is the
    better offer, since an exact sweep will draw it there.
    """
    rank = len(model.weights)
    step = math.ceil(32 * len(probe.values) * (rank + _PIVOTS) / tensor.budget.room)
    probe = probe.cut(slice(None, None, step))
    positions, values, design = probe.positions, probe.values, probe.design(model.factors)
    residual = values - design @ model.weights
    squares = residual**2 if residual.any() else np.ones(len(values))
    pivots = rng.choice(len(values), _PIVOTS, p=squares / squares.sum())
    if blind:
        crosses = random_start(tensor.shape, _PIVOTS, rng).factors
    else:
        crosses = _crosses(tensor, model, [i[pivots] for i in positions])
    offers = probe.design(crosses)
    offers[pivots] = 0  # each fits its own pivot, whatever it is worth elsewhere
    gains = (residual @ offers) ** 2 / np.vecdot(offers.T, offers.T).clip(1e-300)
    best = np.argmax(gains)
    if gains[best] < _CLEAR * squares.sum() and not blind:
        return None

    kept = np.delete(np.arange(rank + 1), by_idleness(model)[0])
    design = np.column_stack([design, offers[:, best]])[:, kept]
    factors = [np.column_stack([f, c[:, best]])[:, kept] for f, c in zip(model.factors, crosses)]
    weights = pseudo_inverse(design.T @ design) @ (values @ design)
    return normalized([factors[0] * weights, *factors[1:]])


def _crosses(tensor: BlockedTensor, model: Kruskal, pivots: list[Array]) -> Sequence[Array]:
    """The residual's fibres through each pivot, with unit norm, as the columns of factors."""
    crosses = []
    for mode, factor in enumerate(model.factors):
        index = pivots[:mode] + pivots[mode + 1 :]
        if tensor.has_gaps:
            crosses.append(sketching.sampled_mttkrp(tensor, mode, index, np.eye(_PIVOTS), model))
            continue
        rows = terms([f for m, f in enumerate(model.factors) if m != mode], index)
        fibres = sketching.sampled_mttkrp(tensor, mode, index, np.eye(_PIVOTS))
        crosses.append(fibres - factor @ (rows * model.weights).T)
    return normalized(crosses).factors
