"""A factored tensor with all that is known of it, which is what analysis works on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, TypedDict, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from dtensor.formats.labels import Labels
from dtensor.formats.report import Report
from dtensor.formats.units import Link, Preprocessing
from dtensor.kernels.forms import Form, Kruskal
from dtensor.kernels.products import Array

M = TypeVar("M", bound="Factored")


class Context(TypedDict, total=False):
    """What a model holds beside its arrays. `Model` describes each."""

    error: float | None
    report: Report | None
    labels: Labels | None
    preprocessing: Preprocessing | None
    unobserved: Sequence[ArrayLike]
    nonnegative: Sequence[int]
    weighting: Sequence[ArrayLike] | None
    loss: Any


class Factored(ABC):
    """The data of a `Model`, without the methods that work on it."""

    factors: list[Any]

    def __init__(
        self,
        *,
        error: float | None = None,
        report: Report | None = None,
        labels: Labels | None = None,
        preprocessing: Preprocessing | None = None,
        unobserved: Sequence[ArrayLike] = (),
        nonnegative: Sequence[int] = (),
        weighting: Sequence[ArrayLike] | None = (),
        loss: Any = None,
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
        self.weighting = None if weighting is None else tuple(map(np.asarray, weighting))
        self.loss = loss
        for array in *self._overlays(), *(self.weighting or ()):
            if array is not None and (
                array.ndim != self.ndim
                or any(n not in (1, size) for n, size in zip(array.shape, self.shape))
            ):
                raise ValueError(
                    f"An offset, scale, mask or weight of shape {array.shape} does not broadcast "
                    f"against the model's {self.shape}."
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
        return self.form.head.dtype

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.form.head.size + sum(f.size for f in self.factors if f is not None)

    @property
    def explained_variance(self) -> float | None:
        """1 - ‖X - model‖² / ‖X‖² for the data as fitted: after any centring and scaling."""
        error = self.error
        if self.preprocessing is not None:
            error = self.report.history[-1] if self.report and self.report.history else None
        return None if error is None or self.error is None else 1 - error**2

    @property
    def compression_ratio(self) -> float:
        """The tensor's entries per number in the model, offsets and scales included."""
        extra = sum(a.size for a in self._overlays()[:2] if a is not None)
        return math.prod(self.shape) / (self.size + extra)

    def _context(self) -> dict[str, Any]:
        """The keyword arguments that make another model like this one."""
        return {name: getattr(self, name) for name in Context.__annotations__}

    def _overlays(self) -> list[Any]:
        """The offset and the scale, either of which may be `None`, and then the masks."""
        units = self.preprocessing or Preprocessing()
        return [units.offset, units.scale, *self.unobserved]

    def _link(self) -> Link:
        """From the product of the factors to the expected data, if the loss tells them apart."""
        return self.loss.mean if self.loss is not None and self.loss.has_link else None

    def _observed_factor(self, mode: int) -> Array:
        """A copy, with NaN in the rows of slices that were never observed."""
        factor = np.array(self.factors[mode])
        for mask in self.unobserved:
            if mask.size == mask.shape[mode] > 1:
                factor[mask.ravel()] = np.nan
        return factor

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


def as_parameters(head: ArrayLike, factors: Sequence[ArrayLike | None]) -> tuple[Array, list[Any]]:
    """A core or weights, and factors, as plain arrays of one floating-point type."""
    lead, matrices = np.asarray(head), [None if f is None else np.asarray(f) for f in factors]
    dtypes = {a.dtype for a in (lead, *matrices) if a is not None}
    for dtype in dtypes:
        if dtype.kind not in "biuf":
            raise TypeError(f"A model's arrays must hold real numbers, got {dtype}.")
    common = np.float32 if all(d.type is np.float32 for d in dtypes) else np.float64
    return np.asarray(lead, common), [f if f is None else np.asarray(f, common) for f in matrices]


def as_kruskal(weights: ArrayLike, factors: Sequence[ArrayLike]) -> Kruskal:
    """`as_parameters` of a CP model, whose shapes must agree."""
    form = Kruskal(*as_parameters(weights, factors))
    if form.weights.ndim != 1:
        raise ValueError(f"The weights must be a vector, got shape {form.weights.shape}.")
    for mode, factor in enumerate(form.factors):
        check_factor(factor, mode, len(form.weights))
    return form


def check_factor(factor: Array | None, mode: int, columns: int) -> None:
    """Refuse a factor that is not a matrix with the given number of columns."""
    if factor is None or factor.ndim != 2 or factor.shape[1] != columns:
        got = "None" if factor is None else f"shape {factor.shape}"
        raise ValueError(f"Factor {mode} must be a matrix with {columns} columns, got {got}.")
