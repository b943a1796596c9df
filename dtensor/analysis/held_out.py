"""Judging CP models by a loss, over all entries and over held-out ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor
from dtensor.blocked.holdout import Holdout, held_in
from dtensor.blocked.questions import Output
from dtensor.blocked.totals import Tile, survey
from dtensor.formats.misfit import relative
from dtensor.kernels import cells
from dtensor.kernels.forms import Kruskal
from dtensor.kernels.products import Array, Box, energy
from dtensor.objectives.losses import Loss
from dtensor.solvers import slopes


class Losses(NamedTuple):
    """One entry per model. Losses are means per entry, and errors are relative."""

    loss: Array
    held_out_loss: Array
    doubt: Array
    """For each pair, the standard error of the difference in held-out loss."""
    error: Array
    held_out_error: Array


def losses(tensor: BlockedTensor, models: Sequence[Kruskal], loss: Loss, held: Holdout) -> Losses:
    """From one pass; and one more for each model, if the tensor has zeros that are not stored."""

    def cut(box: Box) -> tuple[Any, ...]:
        return [model.cut(box) for model in models], loss, held.cut(box)

    shapes = [(2, 2), (2, 2, len(models)), (len(models), len(models))]
    outputs = [Output(shape, (None,) * len(shape)) for shape in shapes]
    ((masses, squares), (values, distances), spread), unit = survey(tensor, _sums, outputs, cut)
    if tensor.is_sparse and not tensor.has_gaps:
        shares = np.array([1, held.share])
        whole = np.array([slopes.measure(tensor, slopes.unweighted(m), loss)[:2] for m in models])
        values += np.outer(shares, whole[:, 0] - values[0])
        distances += np.outer(shares, whole[:, 1] * (unit / tensor.scale) ** 2 - distances[0])
        masses = tensor.size * shares
    masses[masses == 0] = np.nan
    errors = relative(distances.clip(0), squares[:, None])
    means = values / masses[:, None]
    return Losses(means[0], means[1], np.sqrt(spread) / masses[1], errors[0], errors[1])


def _sums(tile: Tile, models: Sequence[Kruskal], loss: Loss, held: Any) -> list[Array]:
    """Each pair of sums is over all observed entries, and over the held-out ones."""
    places, weights = held_in(tile.block, held), tile.weighted(tile.seen) * 1.0
    data = tile.values / tile.unit

    def both(terms: Array) -> list[float]:
        return [terms.sum(), terms[places].sum()]

    values, distances, costs = [], [], []
    for model in models:
        fitted = cells.evaluate(model, tile.block)
        each = weights * np.where(tile.seen, loss.value(data, fitted), 0)
        values.append(both(each))
        distances.append(both(weights * np.square(loss.mean(fitted) * tile.unit - tile.values)))
        costs.append(each[places])
    spread = [[energy(a - b) for b in costs] for a in costs]
    sizes = [both(weights), both(weights * np.square(tile.values))]
    return [np.array(sizes), np.array([values, distances]).mT, np.array(spread)]
