"""The loss for positive data whose noise grows with its size."""

import numpy as np

from dtensor.kernels.products import Array
from dtensor.objectives.losses import Fused, floored


class Gamma(Fused):
    """The deviance 2 (x / m − 1 − log(x / m)) of x at the mean m."""

    name, nonnegative, domain = "gamma", True, "values above 0"

    def terms(self, data: Array, model: Array) -> tuple[Array, Array, Array]:
        inverse = 1 / floored(data, model)
        ratio = data * inverse
        excess, slope = ratio - 1, -2 * inverse
        return 2 * (excess - np.log(ratio)), slope * excess, -slope * inverse

    def outside(self, data: Array) -> Array:
        return data <= 0
