"""The Tucker model."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

from numpy.typing import ArrayLike

from dtensor.formats.factored import Context, as_parameters, check_factor
from dtensor.kernels.forms import Tucker
from dtensor.models.base import Model
from dtensor.options import Rank, TensorLike


class TuckerModel(Model):
    """A core tensor multiplied by a factor along each mode. Unpacks as ``core, factors``.

    Parameters
    ----------
    core : array
        Of shape (R_1, ..., R_N).
    factors : sequence of array or None
        Factor n has shape (I_n, R_n). `None` leaves its mode uncompressed.
    error, report, labels, preprocessing, unobserved, nonnegative : optional
        See `Model`.

    Examples
    --------
    >>> model = TuckerModel([[1.0, 2.0]], [[[1.0], [3.0]], None])
    >>> model.shape, model.rank
    ((2, 2), (1, None))
    >>> model[1]
    array([3., 6.])
    """

    def __init__(
        self, core: ArrayLike, factors: Sequence[ArrayLike | None], **context: Unpack[Context]
    ) -> None:
        self.core, self.factors = as_parameters(core, factors)
        if self.core.ndim != len(self.factors):
            raise ValueError(
                f"A core of shape {self.core.shape} needs {self.core.ndim} factors, "
                f"got {len(self.factors)}."
            )
        for mode, factor in enumerate(self.factors):
            if factor is not None:
                check_factor(factor, mode, self.core.shape[mode])
        super().__init__(**context)

    @property
    def form(self) -> Tucker:
        """The core and the factors."""
        return Tucker(self.core, self.factors)

    @property
    def rank(self) -> tuple[int | None, ...]:
        """The core's size in each mode, and `None` for an uncompressed mode."""
        return tuple(None if f is None else f.shape[1] for f in self.factors)

    def spectra(self) -> list[Any]:
        """The singular values of each mode's unfolding of the model. No data is read.

        They approach the data's leading ones from below as the model's ranks grow. Places
        that were never observed, such as land, are left out, so that each mode's squares add up
        to the model's squared norm elsewhere.
        """
        from dtensor.analysis.truncation import spectra

        return spectra(self)

    def truncate(self, rank: Rank | None = None, *, max_error: float | None = None) -> Self:
        """A smaller model, from this one's core alone. No data is read.

        Land and weights count as they did in the fit. Its `error` is exact if this model is the
        projection of complete, unscaled data, as the default method's is. Otherwise it is `None`,
        and `report.error_estimate` stands in.

        Parameters
        ----------
        rank : int, sequence or mapping
            As for `dtensor.tucker`. `None`, or a name left out, keeps a mode as it is.
        max_error : float
            Instead of `rank`: a guaranteed bound, with the meaning it has in `dtensor.tucker`.

        Examples
        --------
        >>> import dtensor as dt
        >>> x, _ = dt.synthetic.tucker((60, 50, 40), (4, 3, 2), noise=0.1)
        >>> dt.tucker(x, 10).truncate(max_error=0.11).rank
        (4, 3, 2)
        """
        from dtensor.analysis.truncation import truncate

        return truncate(self, rank, max_error)

    def refit_core(self, x: TensorLike, *, nonnegative: bool = False) -> Self:
        """The model of `x` that has these factors and the least-squares core.

        It costs one pass, and another for the error if the fit is nearly exact, centred
        or scaled. Gaps cost a pass for each step of an iteration. The model's own weights,
        centring and scaling are applied to `x`.

        Parameters
        ----------
        x : array or path
            Any input that a fit accepts, with the model's shape.
        nonnegative : bool
            Whether the core must be non-negative.

        Examples
        --------
        >>> model = TuckerModel([[1.0]], [[[1.0], [2.0]], [[1.0], [0.0]]])
        >>> model.refit_core([[3.0, 0.0], [6.0, 0.0]]).core.round(9)
        array([[3.]])
        """
        from dtensor.analysis.refit import refit_core

        return refit_core(self, x, nonnegative)
