"""What Tucker and CP models have in common."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dtensor.formats.indexing import select
from dtensor.formats.labels import Labels
from dtensor.formats.matching import aligned
from dtensor.formats.report import Report
from dtensor.formats.units import Preprocessing, restore
from dtensor.io import as_dask
from dtensor.kernels.forms import Form
from dtensor.kernels.products import Array
from dtensor.models.workflow import Workflow

if TYPE_CHECKING:
    import dask.array
    import xarray

    from dtensor.blocked import BlockedTensor


class Model(Workflow, ABC):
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
    """

    factors: list[Any]

    def __init__(
        self,
        error: float | None,
        report: Report | None,
        labels: Labels | None,
        preprocessing: Preprocessing | None = None,
        unobserved: Sequence[ArrayLike] = (),
        nonnegative: Sequence[int] = (),
    ) -> None:
        if self.ndim < 2:
            raise ValueError(f"A model needs at least 2 modes, got {self.ndim}.")
        if labels is not None and len(labels.dims) != self.ndim:
            raise ValueError(f"The labels name {labels.dims}, but there are {self.ndim} modes.")
        self.error = None if error is None else float(error)
        self.report = report
        self.labels = labels
        idle = preprocessing is None or (preprocessing.offset is preprocessing.scale is None)
        self.preprocessing = None if idle else preprocessing
        self.unobserved = tuple(np.asarray(mask, bool) for mask in unobserved)
        self.nonnegative = tuple(sorted(map(self._mode, nonnegative)))
        for array in self._overlays():
            if array is not None and (
                array.ndim != self.ndim
                or any(n not in (1, size) for n, size in zip(array.shape, self.shape))
            ):
                raise ValueError(
                    f"An offset, scale or mask of shape {array.shape} does not broadcast against "
                    f"the model's {self.shape}."
                )

    @property
    @abstractmethod
    def form(self) -> Form:
        """The model's bare arrays."""

    @property
    @abstractmethod
    def rank(self) -> Any:
        """The rank, as `dtensor.tucker` or `dtensor.cp` takes it."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor that the model stands for."""
        return self.form.shape

    @property
    def ndim(self) -> int:
        """The number of modes."""
        return len(self.factors)

    @property
    def dtype(self) -> np.dtype[Any]:
        """float32 or float64."""
        return self.form[0].dtype

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.form[0].size + sum(f.size for f in self.factors if f is not None)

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
        values = select(self.form, key)
        offset, scale, *masks = (
            None if a is None else np.broadcast_to(a, self.shape)[key] for a in self._overlays()
        )
        return restore(values, self.dtype, offset, scale, masks)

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

        if isinstance(chunks, Mapping):
            given = {self._mode(key): size for key, size in chunks.items()}
            chunks = tuple(given.get(mode, "auto") for mode in range(self.ndim))
        return reconstruct(self.form, chunks, self._overlays())

    def to_xarray(self, chunks: Any = "auto") -> "xarray.DataArray":
        """`to_dask(chunks)` with the input's dimensions, coordinates, name and attributes."""
        return self._labels_or_default().label_tensor(self.to_dask(chunks))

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

    def residual(self, x: Any) -> "dask.array.Array":
        """`x` minus the model, as a lazy array with the chunks of `x`. Nothing is read yet.

        Parameters
        ----------
        x : array or path
            Any input that a fit accepts, with the model's shape.
        """
        data = as_dask(aligned(x, self.labels))
        self._check_shape(data.shape)
        return data - self.to_dask(data.chunks)

    def score(self, x: Any) -> float:
        """The relative error ‖x - model‖ / ‖x‖, in the data's own units, from one pass over `x`.

        Entries that are missing in `x`, or NaN in the model, are left out.

        Parameters
        ----------
        x : array or path
            Any input that a fit accepts, with the model's shape.
        """
        from dtensor.formats.misfit import relative, squared_errors

        tensor = self._blocked(x)
        if self.preprocessing is None and not self.unobserved:
            return tensor.measure(self.form)
        (distance,), (energy,), _ = squared_errors(self, tensor, [()])
        return relative(distance, energy).item()

    def save(
        self,
        path: str | os.PathLike[str],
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
        from dtensor.models.storage import save

        save(self, path, overwrite, storage_options)

    def _overlays(self) -> list[Any]:
        """The offset and the scale, either of which may be `None`, and then the masks."""
        units = self.preprocessing or Preprocessing()
        return [units.offset, units.scale, *self.unobserved]

    def _blocked(self, x: Any) -> "BlockedTensor":
        from dtensor.blocked import as_blocked

        tensor = as_blocked(aligned(x, self.labels))
        self._check_shape(tensor.shape)
        return tensor

    def _labels_or_default(self) -> Labels:
        return self.labels or Labels(tuple(f"dim_{mode}" for mode in range(self.ndim)))

    def _mode(self, key: Hashable) -> int:
        dims = self._labels_or_default().dims
        if key in dims:
            return dims.index(key)
        if isinstance(key, int | np.integer) and -self.ndim <= key < self.ndim:
            return int(key) % self.ndim
        raise ValueError(f"There is no mode {key!r}; give 0 to {self.ndim - 1} or one of {dims}.")

    def _check_shape(self, shape: Sequence[int]) -> None:
        if tuple(shape) != self.shape:
            raise ValueError(f"The data has shape {tuple(shape)}, but the model has {self.shape}.")


def as_parameters(
    first: ArrayLike, factors: Sequence[ArrayLike | None]
) -> tuple[Array, list[Array | None]]:
    """A core or weights, and factors, as plain arrays of one floating-point type."""
    lead, matrices = np.asarray(first), [None if f is None else np.asarray(f) for f in factors]
    dtypes = {a.dtype for a in (lead, *matrices) if a is not None}
    for dtype in dtypes:
        if dtype.kind not in "biuf":
            raise TypeError(f"A model's arrays must hold real numbers, got {dtype}.")
    common = np.float32 if all(d.type is np.float32 for d in dtypes) else np.float64
    return np.asarray(lead, common), [f if f is None else np.asarray(f, common) for f in matrices]


def check_factor(factor: Array | None, mode: int, columns: int) -> None:
    """Refuse a factor that is not a matrix with the given number of columns."""
    if factor is None or factor.ndim != 2 or factor.shape[1] != columns:
        got = "None" if factor is None else f"shape {factor.shape}"
        raise ValueError(f"Factor {mode} must be a matrix with {columns} columns, got {got}.")
