"""The loss for data of zeros and ones."""

import numpy as np

from dtensor.kernels.products import Array
from dtensor.objectives.losses import Fused, floored


class Bernoulli(Fused):
    """The deviance 2 (log(1 + m) − x log m), where m is the odds of a one."""

    name, nonnegative, domain, has_link = "bernoulli", True, "values of 0 or 1", True

    def terms(self, data: Array, model: Array) -> tuple[Array, Array, Array]:
        odds = floored(data, model)
        against, ratio = 1 / (1 + odds), data / odds
        likelihood = against * (data * odds + (1 - data))
        return -2 * np.log(likelihood), 2 * (against - ratio), 2 * against * ratio / odds

    def outside(self, data: Array) -> Array:
        return (data != 0) & (data != 1)

    def mean(self, model: Array) -> Array:
        return model / (1 + model)
