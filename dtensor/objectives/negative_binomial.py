"""The loss for counts that vary more than Poisson's."""

from typing import Any, Self

import numpy as np
from scipy.special import gammaln

from dtensor import options
from dtensor.kernels.products import Array
from dtensor.objectives.losses import Fused, floored

_LOGS = -7.0, 5.0  # the range in which the logarithm of a dispersion is sought


class NegativeBinomial(Fused):
    """The deviance of counts with mean m and variance m + dispersion · m².

    Parameters
    ----------
    dispersion : float, optional
        One over the distribution's shape, or number of failures. By default it is estimated by
        maximum likelihood as the fit goes on.
    """

    name, nonnegative, domain = "negative-binomial", True, "counts of 0 or more"

    def __init__(self, dispersion: float | None = None) -> None:
        if dispersion is not None and not options.number(dispersion, "dispersion"):
            raise ValueError('dispersion must be above 0. For none, use loss="poisson".')
        self.dispersion = dispersion and float(dispersion)

    def terms(self, data: Array, model: Array) -> tuple[Array, Array, Array]:
        if self.dispersion is None:
            raise ValueError("The dispersion is not known before a fit. Use model.loss.")
        shape, mean = 1 / self.dispersion, floored(data, model)
        ratio, trials, inverse = data / mean, data + shape, 1 / (mean + shape)
        both = trials * inverse
        value = data * np.log(ratio + 1e-300) - trials * np.log(both)
        return 2 * value, 2 * (both - ratio), 2 * shape * inverse * ratio / mean

    def outside(self, data: Array) -> Array:
        return data < 0

    def settings(self) -> dict[str, Any]:
        return {"dispersion": self.dispersion}

    def calibrated(self, data: Array, model: Array) -> Self:
        """The sample has no zeros, so its likelihood is that of counts known to be positive."""
        if self.dispersion is not None or not len(data):
            return type(self)(self.dispersion or 1.0)
        mean, (counts, repeats) = floored(data, model), np.unique(data, return_counts=True)

        def likelihood(log: float) -> float:
            shape = np.exp(-log)
            failing = np.log1p(mean / shape)
            each = (data + shape) * failing + np.log(-np.expm1(-shape * failing))
            return repeats @ (gammaln(counts + shape) - gammaln(shape) + counts * log) - each.sum()

        low, high = _LOGS
        for _ in range(5):  # on ever finer grids
            logs = np.linspace(low, high, 7)
            best = int(np.argmax([likelihood(log) for log in logs]))
            low, high = logs[max(best - 1, 0)], logs[min(best + 1, 6)]
        return type(self)(float(np.exp(logs[best])))
