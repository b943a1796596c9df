"""The methods of a model that judge it, show it, apply it to new data, or convert it."""

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Self

from dtensor.formats import peers
from dtensor.kernels.forms import Form

if TYPE_CHECKING:
    from dtensor.models.base import Model


class Workflow:
    """Part of `Model`. Work that needs solvers or matplotlib is done by `dtensor.analysis`."""

    @property
    def explained_variance(self: Any) -> float | None:
        """1 - ‖X - model‖² / ‖X‖² for the data as fitted: after any centring and scaling."""
        error = self.error
        if self.preprocessing is not None:
            error = self.report.history[-1] if self.report and self.report.history else None
        return None if error is None or self.error is None else 1 - error**2

    @property
    def compression_ratio(self: Any) -> float:
        """The tensor's entries per number in the model, offsets and scales included."""
        extra = sum(a.size for a in self._overlays()[:2] if a is not None)
        return math.prod(self.shape) / (self.size + extra)

    def transform(self: Any, new: Any, mode: Hashable = 0) -> Any:
        """The rows of one factor that best fit new slices, from one pass over them.

        Gaps and the model's unobserved places are left out, a non-negative mode stays so, and
        the model's centring and scaling are applied. Offsets and scales that belong to single
        slices of `mode` are measured on the new ones, which costs a further pass.

        Parameters
        ----------
        new : array or path
            Any input that a fit accepts, with the model's size in every other mode; or one
            slice. A `DataArray` is matched by names and labels, and may lack some labels.
        mode : int or str

        Returns
        -------
        ndarray or DataArray
            Of shape (new slices, rank of that mode); labelled if `new` is. A slice with no
            observation gives NaN. For an uncompressed mode, rows are flattened core slices.

        Examples
        --------
        >>> from dtensor import CPModel
        >>> model = CPModel([2.0], [[[1.0], [3.0]], [[1.0], [0.5]]])
        >>> model.transform([[8.0, 4.0], [float("nan"), 5.0]], mode=0).round(9).tolist()
        [[4.0], [5.0]]
        """
        from dtensor.analysis.transform import transform

        return transform(self, new, self._mode(mode))

    def slice_errors(self: Any, x: Any, mode: Hashable = None, *, relative: bool = True) -> Any:
        """The error of each slice of `x`, from one pass. Outliers stand out in it.

        Parameters
        ----------
        x : array or path
            Any input that a fit accepts, with the model's shape.
        mode : int or str, optional
            By default, a list with the errors along every mode.
        relative : bool
            Whether to divide the norm of each slice's residual by the slice's own.

        Returns
        -------
        ndarray or DataArray
            Labelled if the data or the model is. A slice with no observation has error 0.
        """
        from dtensor.analysis.diagnostics import slice_errors

        modes = range(self.ndim) if mode is None else [self._mode(mode)]
        errors = slice_errors(self, x, modes, relative)
        return errors if mode is None else errors[0]

    def plot(self: Any, **options: Any) -> Any:
        """Draw the factors against their labels. See `dtensor.plot.factors`."""
        from dtensor.analysis.plot import factors

        return factors(self, **options)

    def to_tensorly(self: Any) -> Any:
        """A copy as TensorLy's `CPTensor` or `TuckerTensor`, without labels."""
        return peers.to_tensorly(_plain(self))

    def to_pyttb(self: Any) -> Any:
        """A copy as pyttb's `ktensor` or `ttensor`, in float64 and without labels."""
        return peers.to_pyttb(_plain(self))

    @classmethod
    def from_tensorly(cls, model: Any) -> Self:
        """A copy of TensorLy's `CPTensor` or `TuckerTensor`, whichever this class matches."""
        return _adopted(cls, model)

    @classmethod
    def from_pyttb(cls, model: Any) -> Self:
        """A copy of pyttb's `ktensor` or `ttensor`, whichever this class matches."""
        return _adopted(cls, model)

    def _repr_html_(self: Any) -> str:
        from dtensor.models.summary import summary

        return summary(self)


def _plain(model: "Model") -> Form:
    if model.preprocessing is not None:
        raise ValueError(
            "The other library has no place for this model's centring or scaling. To convert the "
            f"model of the preprocessed data, convert {type(model).__name__}(*model)."
        )
    if model.unobserved:
        raise ValueError(
            "The other library would give values where nothing was observed. To accept that, "
            "convert model.filled()."
        )
    return model.form


def _adopted(kind: Any, model: Any) -> Any:
    pair = peers.unwrap(model)
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"Expected a CP or Tucker model, not {type(model).__name__}.")
    return kind(*peers.weighted(pair))
