"""The loss for data with outliers."""

from typing import Any, Self

import numpy as np

from dtensor import options
from dtensor.kernels.products import Array
from dtensor.objectives.losses import Fused

_DEVIATIONS = 1.345  # keeps 95% of the efficiency of least squares under Gaussian noise
_MEDIAN = 0.6745  # of the magnitude of a standard normal variable


class Huber(Fused):
    """The square of a residual r up to `delta`, and 2 · delta · |r| − delta² beyond.

    Parameters
    ----------
    delta : float, optional
        In the data's units. By default it is 1.345 standard deviations of the noise, which the
        fit estimates from its median absolute residual.
    """

    name = "huber"

    def __init__(self, delta: float | None = None) -> None:
        if delta is not None and not options.number(delta, "delta"):
            raise ValueError("delta must be above 0.")
        self.delta = delta and float(delta)

    def terms(self, data: Array, model: Array) -> tuple[Array, Array, Array]:
        if self.delta is None:
            raise ValueError("The threshold delta is not known before a fit. Use model.loss.")
        residual = model - data
        clipped = np.clip(residual, -self.delta, self.delta)
        curvature = 2 * self.delta / np.clip(np.abs(residual), self.delta, np.inf)
        return clipped * (2 * residual - clipped), 2 * clipped, curvature

    def settings(self) -> dict[str, Any]:
        return {"delta": self.delta}

    def calibrated(self, data: Array, model: Array) -> Self:
        if self.delta is not None or not len(data):
            return type(self)(self.delta or 1.0)
        noise = max(np.median(np.abs(model - data)) / _MEDIAN, 1e-9 * np.median(np.abs(data)))
        return type(self)(float(_DEVIATIONS * noise))
