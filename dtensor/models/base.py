"""What Tucker and CP models have in common."""

import copy
from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike

from dtensor.analysis import plot
from dtensor.formats import peers
from dtensor.formats.factored import Factored
from dtensor.formats.matching import aligned
from dtensor.formats.values import Values
from dtensor.kernels.forms import Form
from dtensor.kernels.products import Array
from dtensor.models.saving import KIND, pack
from dtensor.objectives import as_loss
from dtensor.objectives.losses import Loss
from dtensor.options import Location, TensorLike

if TYPE_CHECKING:
    import dask.array
    import xarray

    from dtensor.analysis.screening import Screening


class Model(Factored):
    """A tensor held in factored form; the base of `TuckerModel` and `CPModel`.

    Attributes
    ----------
    factors : list of ndarray
        One matrix per mode, with a row for each index of that mode.
    error : float or None
        ‖X - model‖ / ‖X‖ over the observed entries of the fitted data, in its own units.
        `None` where it was not measured.
    report : Report or None
        How the fit went.
    labels : Labels or None
        The dimension names, coordinates and attributes of a labelled input.
    preprocessing : Preprocessing or None
        The centring and scaling, which every reconstruction undoes.
    unobserved : tuple of ndarray
        Boolean arrays that broadcast against the tensor. Reconstructions are NaN where any is true.
    nonnegative : tuple of int
        The modes whose factors were kept non-negative.
    weighting : tuple of ndarray, or None
        Arrays that broadcast against the tensor, and whose product was the fit's `weight`.
        `None` if the weights were as large as the data, and so were not kept.
    loss : Loss or None
        What the fit minimised. `None` for least squares.
    """

    def __iter__(self) -> Iterator[Any]:
        return iter(self.form)

    def __repr__(self) -> str:
        dims = "" if self.labels is None else f"dims={self.labels.dims}, "
        error = "None" if self.error is None else f"{self.error:.4g}"
        return (
            f"{type(self).__name__}({dims}shape={self.shape}, rank={self.rank}, "
            f"dtype={self.dtype}, error={error})"
        )

    def __getitem__(self, key: Any) -> Any:
        """Compute only `model.to_numpy()[key]`, for any key that NumPy accepts."""
        return self._values()[key]

    def sel(
        self,
        indexers: Mapping[Any, Any] | None = None,
        method: str | None = None,
        tolerance: Any = None,
        drop: bool = False,
        **by_name: Any,
    ) -> "xarray.DataArray":
        """Compute only `to_xarray().sel(...)`, by xarray's rules, and return it in memory.

        Examples
        --------
        >>> from dtensor import CPModel
        >>> CPModel([2.0], [[[1.0], [3.0]], [[1.0], [0.5]]]).sel(dim_0=1).values
        array([6., 3.])
        """
        return self._values().chosen(
            self._labels_or_default(), lambda x: x.sel(indexers, method, tolerance, drop, **by_name)
        )

    def isel(
        self, indexers: Mapping[Any, Any] | None = None, drop: bool = False, **by_name: Any
    ) -> "xarray.DataArray":
        """As `sel`, by position."""
        return self._values().chosen(
            self._labels_or_default(), lambda x: x.isel(indexers, drop, **by_name)
        )

    def _values(self) -> Values:
        return Values(self.form, self._overlays(), self._link())

    def at(self, places: Any) -> Array:
        """The model's values at scattered places, such as the rows of a test set.

        Parameters
        ----------
        places : array, mapping or DataFrame
            Indices, of shape (n, ndim). Or a column of labels for each dimension name: then the
            value is NaN where the model does not know a label.

        Examples
        --------
        >>> from dtensor import CPModel
        >>> CPModel([2.0], [[[1.0], [3.0]], [[1.0], [0.5]]]).at([[0, 1], [1, 0]])
        array([1., 6.])
        """
        if hasattr(places, "keys"):
            labels = self._labels_or_default()
            if absent := [dim for dim in labels.dims if dim not in places]:
                raise ValueError(f"There is no column for the dimension {absent[0]!r}.")
            index = [labels.locate(m, places[d], self.shape[m]) for m, d in enumerate(labels.dims)]
            return np.where(np.min(index, axis=0) < 0, np.nan, self[tuple(index)])
        if isinstance(places, tuple):  # as likely to hold columns as rows
            raise TypeError("Give an array with one row per place, or index: model[i, j, k].")
        rows = np.asarray(places)
        if rows.ndim != 2 or rows.shape[1] != self.ndim:
            raise ValueError(f"The indices have shape {rows.shape}, but need (n, {self.ndim}).")
        return self[tuple(rows.T)]

    def filled(self) -> Self:
        """The same model, giving values instead of NaN in slices and fibres never observed.

        No data supports those values.
        """
        model = copy.copy(self)
        model.unobserved = ()
        return model

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A model holds no dense array to view; use to_numpy().")
        return np.asarray(self.to_numpy(), dtype)

    def to_numpy(self) -> Array:
        """Reconstruct the whole tensor in memory.

        Raises
        ------
        MemoryError
            Before allocating, if the tensor is larger than this machine's memory.
        """
        return self[...]

    def to_dask(self, chunks: Any = "auto") -> "dask.array.Array":
        """Reconstruct the tensor lazily, at any size.

        Parameters
        ----------
        chunks : int, tuple, str or mapping
            As for Dask. A mapping's keys are modes or dimension names, and the modes that it
            leaves out are chunked automatically.
        """
        from dtensor.formats.lazy import reconstruct

        return reconstruct(self._values(), self._chunks(chunks))

    def to_xarray(self, chunks: Any = "auto") -> "xarray.DataArray":
        """The lazy reconstruction with the input's dimensions, coordinates, name and attributes.

        A first selection of single labels and ranges computes only those, and a list the chunks
        that it meets. `chunks` is as for `to_dask`.
        """
        from dtensor.formats.lazy import sliceable

        data = sliceable(self._values(), self._chunks(chunks))
        return self._labels_or_default().label_tensor(data)

    def _chunks(self, chunks: Any) -> Any:
        if not isinstance(chunks, Mapping):
            return chunks
        given = {self._mode(key): size for key, size in chunks.items()}
        return tuple(given.get(mode, "auto") for mode in range(self.ndim))

    def factor(self, mode: Hashable) -> "xarray.DataArray":
        """One factor, with its mode's coordinates on the rows and "component" on the columns.

        Parameters
        ----------
        mode : int or str
            A mode, or its dimension name.
        """
        n = self._mode(mode)
        if self.factors[n] is None:
            raise ValueError(f"Mode {mode!r} is uncompressed, so it has no factor.")
        return self._labels_or_default().label_factor(self.factors[n], n)

    def patterns(
        self, mode: Hashable, *, standardized: bool = False, weight: TensorLike | None = None
    ) -> "xarray.DataArray":
        """What each component of one mode looks like over all the others. No data is read.

        For `"time"`, these are the maps that `series` multiplies to give the model, less its
        offsets. They are in the data's units, and NaN where nothing was observed. A Tucker
        model's are turned to their principal axes under its weights, which makes them its
        empirical orthogonal functions. CP and non-negative components stay as they are.

        Parameters
        ----------
        mode : int or str
        standardized : bool
            Whether each series has a mean square of 1, so that a pattern shows its typical
            size. By default its norm is 1, as for a factor.
        weight : array, optional
            Instead of the fit's weights.

        Returns
        -------
        DataArray
            Over "component" and the other modes. The coordinate "share" is each component's share
            of the weighted variance of the observed, centred and scaled data. For Tucker the
            shares add up to `explained_variance`; CP components overlap, so theirs need not.

        Examples
        --------
        >>> from dtensor import TuckerModel
        >>> model = TuckerModel([[3.0, 0.0], [0.0, 1.0]], [np.eye(2), None])
        >>> model.patterns(0).share.values.round(9)
        array([0.9, 0.1])
        """
        from dtensor.analysis.patterns import labelled

        return labelled(self, self._mode(mode), standardized, weight)[1]

    def series(
        self, mode: Hashable, *, standardized: bool = False, weight: TensorLike | None = None
    ) -> "xarray.DataArray":
        """How much of each of the `patterns` every slice holds. The arguments are the same."""
        from dtensor.analysis.patterns import labelled

        return labelled(self, self._mode(mode), standardized, weight)[0]

    def residual(self, x: TensorLike) -> "dask.array.Array":
        """`x` minus the model, as a lazy array with chunks like those of `x`. Nothing is read yet.

        Parameters
        ----------
        x : array or path
            Any input that a fit accepts, with the model's shape.
        """
        from dtensor.formats.lazy import in_modest_chunks

        data = in_modest_chunks(aligned(x, self.labels))
        self._check_shape(data.shape)
        return data - self.to_dask(data.chunks)

    def score(
        self, x: TensorLike, *, weight: TensorLike | None = None, loss: str | Loss | None = None
    ) -> float:
        """The relative error ‖x - model‖ / ‖x‖, in the data's own units, from one pass over `x`.

        Entries that are missing in `x`, or NaN in the model, are left out. The norms are
        weighted as in the fit.

        A model with another loss gives instead that loss's weighted mean over the observed
        entries, after any centring and scaling. With gaps or weights that takes a second pass.

        Parameters
        ----------
        x : array or path
            Any input that a fit accepts, with the model's shape.
        weight : array, optional
            Instead of the fit's weights, and as `dtensor.tucker` takes them. 1 means none.
        loss : str or Loss, optional
            Instead of the fit's. "squared" gives the relative error of any model.
        """
        from dtensor.analysis.deviance import mean_loss
        from dtensor.analysis.diagnostics import score

        chosen = self.loss if loss is None else as_loss(loss)
        if isinstance(loss, str) and loss == getattr(self.loss, "name", None):
            chosen = self.loss  # with the settings that the fit estimated
        return score(self, x, weight) if chosen is None else mean_loss(self, x, weight, chosen)

    def save(
        self,
        path: Location,
        overwrite: bool = False,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the model, with its labels and report, as a Zarr group for `dtensor.load`.

        If the save fails or is killed, a model that was at `path` is still whole.

        Parameters
        ----------
        path : str or path
            A folder, or an fsspec URL.
        overwrite : bool
            Whether to replace a model at `path`. Nothing but a model is ever replaced.
        storage_options : mapping, optional
            Passed to the URL's file system.
        """
        from dtensor.storage import bundle  # it imports Zarr, which is slow to load

        bundle.write(bundle.Folder(path, storage_options), KIND, *pack(self), overwrite=overwrite)

    def transform(
        self, new: TensorLike, mode: Hashable = 0, *, weight: TensorLike | None = None
    ) -> Any:
        """The rows of one factor that best fit new slices, from one pass over them.

        Gaps and the model's unobserved places are left out, a non-negative mode stays so, and
        the model's weights, centring and scaling are applied. Offsets and scales that belong to
        single slices of `mode` are measured on the new ones, which costs a further pass.
        Under another loss than least squares, the rows minimise that, at a pass for each step.

        Parameters
        ----------
        new : array or path
            Any input that a fit accepts, with the model's size in every other mode; or one
            slice. A `DataArray` is matched by names and labels, and may lack some labels.
        mode : int or str
        weight : array, optional
            For `new`, instead of the fit's. It is needed if those differed from slice to slice.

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

        return transform(self, new, self._mode(mode), weight)

    def screen(
        self, new: TensorLike, mode: Hashable = 0, *, weight: TensorLike | None = None
    ) -> "Screening":
        """How well new slices suit the model, from two passes. It is called like `transform`.

        Returns
        -------
        scores
            The rows that `transform` gives.
        residual
            Q, each slice's weighted sum of squared residuals, after any centring and scaling. It
            is large for a slice that holds something the model lacks.
        leverage
            s (AᵀA)⁻¹ sᵀ for scores s and the fitted factor A. It is large for a slice with
            unusual amounts of the model's components. The fitted slices' add up to the rank.

        Examples
        --------
        >>> from dtensor import CPModel
        >>> model = CPModel([1.0], [[[1.0], [1.0]], [[1.0], [0.0]]])
        >>> [part.round(9).tolist() for part in model.screen([[4.0, 3.0]], mode=0)]
        [[[4.0]], [9.0], [8.0]]
        """
        from dtensor.analysis.screening import screen

        return screen(self, new, self._mode(mode), weight)

    def slice_errors(
        self,
        x: TensorLike,
        mode: Hashable = None,
        *,
        relative: bool = True,
        weight: TensorLike | None = None,
    ) -> Any:
        """The error of each slice of `x`, from one pass. Outliers stand out in it.

        Parameters
        ----------
        x : array or path
            Any input that a fit accepts, with the model's shape.
        mode : int or str, optional
            By default, a list with the errors along every mode.
        relative : bool
            Whether to divide the norm of each slice's residual by the slice's own.
        weight : array, optional
            As for `score`.

        Returns
        -------
        ndarray or DataArray
            Labelled if the data or the model is. A slice with no observation has error 0.
        """
        from dtensor.analysis.diagnostics import slice_errors

        modes = range(self.ndim) if mode is None else [self._mode(mode)]
        errors = slice_errors(self, x, modes, relative, weight)
        return errors if mode is None else errors[0]

    def plot(self, **options: Any) -> Any:
        """Draw the factors against their labels. See `dtensor.plot.factors`."""
        return plot.factors(self, **options)

    def to_tensorly(self) -> Any:
        """A copy as TensorLy's `CPTensor` or `TuckerTensor`, without labels."""
        return peers.to_tensorly(_plain(self))

    def to_pyttb(self) -> Any:
        """A copy as pyttb's `ktensor` or `ttensor`, in float64 and without labels."""
        return peers.to_pyttb(_plain(self))

    @classmethod
    def from_tensorly(cls, model: Any) -> Self:
        """A copy of TensorLy's `CPTensor` or `TuckerTensor`, whichever this class matches."""
        return cls(*peers.as_pair(model))

    @classmethod
    def from_pyttb(cls, model: Any) -> Self:
        """A copy of pyttb's `ktensor` or `ttensor`, whichever this class matches."""
        return cls(*peers.as_pair(model))

    def _repr_html_(self) -> str:
        from dtensor.models.summary import summary  # it imports Dask, which is slow to load

        return summary(self)


def _plain(model: Model) -> Form:
    if model.preprocessing is not None:
        raise ValueError(
            "The other library has no place for this model's centring or scaling. To convert the "
            f"model of the preprocessed data, convert {type(model).__name__}(*model)."
        )
    if model._link() is not None:
        raise ValueError(
            "Under this model's loss the factors do not multiply out to the data, and the other "
            f"library would not know. To accept that, convert {type(model).__name__}(*model)."
        )
    if model.unobserved:
        raise ValueError(
            "The other library would give values where nothing was observed. To accept that, "
            "convert model.filled()."
        )
    return model.form
