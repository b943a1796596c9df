"""The loss for counts."""

import numpy as np

from dtensor.kernels.products import Array
from dtensor.objectives.losses import Fused, floored


class Poisson(Fused):
    """The deviance 2 (m − x + x log(x / m)) of a count x at the rate m."""

    name, nonnegative, domain, slope_at_zero = "poisson", True, "counts of 0 or more", 2.0

    def terms(self, data: Array, model: Array) -> tuple[Array, Array, Array]:
        rate = floored(data, model)
        ratio = data / rate
        value = rate - data + data * np.log(ratio + 1e-300)
        return 2 * value, 2 - 2 * ratio, 2 * ratio / rate

    def outside(self, data: Array) -> Array:
        return data < 0
