"""What a model leaves of the data under a loss, as a tensor that a pass can compress."""

import math
from typing import Any

import numpy as np

from dtensor.blocked import BlockedTensor, totals
from dtensor.kernels.forms import Form
from dtensor.kernels.products import Array
from dtensor.objectives.losses import Loss


def of(tensor: BlockedTensor, model: Form, loss: Loss | None) -> BlockedTensor | None:
    """Minus half the loss's gradient, and zero in the gaps. `None` stands for X − model."""
    if loss is None:
        return tensor.misfit(model) if tensor.has_gaps else None
    scale, model = tensor.scale, model.times(1 / tensor.scale)
    residual = tensor.mapped(_descent, lambda box: (model.cut(box), loss, scale))
    residual.has_gaps = residual.checks_range = False
    return residual


def _descent(values: Array, model: Form, loss: Loss, scale: float) -> Array:
    values = values.astype(np.float64, copy=False)
    return np.where(values == values, loss.gradient(values, model.dense()) * (-scale / 2), 0)


def measured(tensor: BlockedTensor, model: Form, loss: Loss) -> tuple[float, float]:
    """The loss and the relative error, from one pass."""
    scale, model = tensor.scale, model.times(1 / tensor.scale)
    sums, _ = totals.totals(tensor, _terms, [[()], [()]], lambda box: (model.cut(box), loss, scale))
    value, distance = (total.item() for total in sums)
    return value, math.sqrt(distance / (tensor.energy or 1))


def _terms(tile: totals.Tile, model: Form, loss: Loss, scale: float) -> list[Any]:
    values, fitted = tile.values / tile.unit, model.dense()
    terms = loss.value(values, fitted) * scale * scale, np.square((values - fitted) * scale)
    return [np.where(tile.seen, each, 0) for each in terms]
