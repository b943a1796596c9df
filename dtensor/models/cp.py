"""The CP model."""

from collections.abc import Sequence

from numpy.typing import ArrayLike

from dtensor.kernels.forms import Kruskal
from dtensor.models.base import Model, as_parameters, check_factor
from dtensor.models.labels import Labels
from dtensor.models.report import Report
from dtensor.models.units import Preprocessing


class CPModel(Model):
    """A weighted sum of rank-one tensors. Unpacks as ``weights, factors``.

    Parameters
    ----------
    weights : array
        Of shape (R,).
    factors : sequence of array
        Factor n has shape (I_n, R).
    error, report, labels, preprocessing, unobserved, nonnegative : optional
        See `Model`.

    Examples
    --------
    >>> model = CPModel([2.0], [[[1.0], [3.0]], [[1.0], [0.5]]])
    >>> model[1]
    array([6., 3.])
    """

    def __init__(
        self,
        weights: ArrayLike,
        factors: Sequence[ArrayLike],
        *,
        error: float | None = None,
        report: Report | None = None,
        labels: Labels | None = None,
        preprocessing: Preprocessing | None = None,
        unobserved: Sequence[ArrayLike] = (),
        nonnegative: Sequence[int] = (),
    ) -> None:
        self.weights, self.factors = as_parameters(weights, factors)
        if self.weights.ndim != 1:
            raise ValueError(f"The weights must be a vector, got shape {self.weights.shape}.")
        for mode, factor in enumerate(self.factors):
            check_factor(factor, mode, len(self.weights))
        super().__init__(error, report, labels, preprocessing, unobserved, nonnegative)

    @property
    def form(self) -> Kruskal:
        """The weights and the factors."""
        return Kruskal(self.weights, self.factors)

    @property
    def rank(self) -> int:
        """The number of components."""
        return len(self.weights)
