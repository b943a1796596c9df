"""The CP model."""

from collections.abc import Sequence
from typing import Unpack

from numpy.typing import ArrayLike

from dtensor.formats.factored import Context, as_kruskal
from dtensor.kernels.forms import Kruskal
from dtensor.models.base import Model
from dtensor.options import TensorLike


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
        self, weights: ArrayLike, factors: Sequence[ArrayLike], **context: Unpack[Context]
    ) -> None:
        form = as_kruskal(weights, factors)
        self.weights, self.factors = form.weights, list(form.factors)
        super().__init__(**context)

    @property
    def form(self) -> Kruskal:
        """The weights and the factors."""
        return Kruskal(self.weights, self.factors)

    @property
    def rank(self) -> int:
        """The number of components."""
        return len(self.weights)

    def core_consistency(self, x: TensorLike, *, weight: TensorLike | None = None) -> float:
        """CORCONDIA (Bro and Kiers, 2003) in percent, from one pass over `x`.

        It is 100 (1 - ‖G - I‖² / rank), where G is the least-squares Tucker core for these
        factors, the weights in the first, and I is superdiagonal with ones. Near 100 the data
        is multilinear at this rank; too many components send it towards 0 or far below. Gaps
        are filled from the model.

        Parameters
        ----------
        x : array or path
            Any input that a fit accepts, with the model's shape.
        weight : array, optional
            As for `score`.
        """
        from dtensor.analysis.diagnostics import core_consistency

        return core_consistency(self, x, weight)
