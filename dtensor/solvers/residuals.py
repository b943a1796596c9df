"""What a model leaves of the data, as a tensor that a pass can compress."""

import math
from typing import Any, NamedTuple

import numpy as np

from dtensor.blocked import BlockedTensor, coverage, totals
from dtensor.kernels.forms import Form
from dtensor.kernels.products import Array
from dtensor.objectives.losses import Loss


class Residual(NamedTuple):
    """Near the model, the loss is like ‖model + `step` · `tensor` − M‖² / `step`, for any M."""

    tensor: BlockedTensor
    """Minus half the loss's gradient, and zero in the gaps."""
    step: float
    sums: tuple[float, float] | None = None

    def measured(self) -> tuple[float, float]:
        """The loss and the squared distance. For least squares, a pass must have been made."""
        return self.sums or (self.tensor.energy, self.tensor.energy)


def of(tensor: BlockedTensor, model: Form, loss: Loss | None) -> Residual:
    """This costs a pass, unless the `loss` is `None`, which stands for least squares."""
    if loss is None:  # zeros in the gaps shrink the residual by the density
        return Residual(tensor.misfit(model), 1 / coverage.survey(tensor).densities[2])
    scale, model = tensor.scale, model.times(1 / tensor.scale)

    def cut(box: Any) -> tuple[Any, ...]:
        return model.cut(box), loss, scale

    value, distance, slope = (t.item() for t in totals.totals(tensor, _terms, [[()]] * 3, cut)[0])
    if not math.isfinite(value + slope) or slope < 0:
        raise ValueError(
            f"{loss!r} is not finite at some entry, or its gradient has the wrong sign."
        )
    residual = tensor.mapped(_descent, cut)
    residual.has_gaps = residual.checks_range = False
    return Residual(residual, 2 * tensor.size / slope if slope else 1.0, (value, distance))


def _descent(values: Array, model: Form, loss: Loss, scale: float) -> Array:
    values = values.astype(np.float64, copy=False)
    return np.where(values == values, loss.gradient(values, model.dense()) * (-scale / 2), 0)


def _terms(tile: totals.Tile, model: Form, loss: Loss, scale: float) -> list[Any]:
    """Each entry's loss, its squared difference, and its weight in reweighted least squares."""
    values, fitted = tile.values / tile.unit, model.dense()
    difference = fitted - values
    slope = np.where(difference != 0, loss.gradient(values, fitted) / difference, 0)
    terms = loss.value(values, fitted) * scale * scale, np.square(difference * scale), slope
    return [np.where(tile.seen, each, 0) for each in terms]
