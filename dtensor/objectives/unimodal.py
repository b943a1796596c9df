"""Columns with one peak."""

import math

from dtensor.kernels.products import Array
from dtensor.objectives.constraints import Signed, row_by_row, shapes


class Unimodal(Signed):
    """Each column rises and then falls. Either part may be empty."""

    weighs = True

    def project(self, columns: Array) -> Array:
        return self.nearest(columns, 0, 1.0)

    def nearest(self, column: Array, component: int, curvature: Array | float) -> Array:
        lowest = 0.0 if self.nonnegative else -math.inf
        return row_by_row(shapes().unimodal, column, curvature, lowest)
