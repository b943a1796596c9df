"""Columns with one peak."""

import math

from dtensor.kernels.products import Array
from dtensor.objectives.constraints import Signed, row_by_row


class Unimodal(Signed):
    """Each column rises and then falls. Either part may be empty."""

    weighs = True

    def project(self, columns: Array) -> Array:
        return self.nearest(columns, 0, 1.0)

    def nearest(self, column: Array, component: int, curvature: Array | float) -> Array:
        from dtensor.kernels.shapes import unimodal  # Numba is slow to import

        return row_by_row(unimodal, column, curvature, 0.0 if self.nonnegative else -math.inf)
