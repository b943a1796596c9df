"""Between a model's factored tensor and the data's own units."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from dtensor.kernels import cells
from dtensor.kernels.forms import Form
from dtensor.kernels.products import Array

if TYPE_CHECKING:
    from dtensor.blocked import BlockedTensor

Link = Callable[[Array], Array] | None


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """How data was centred and scaled: the factors describe ``(x - offset) / scale``.

    Attributes
    ----------
    centered : tuple of int
        The modes that the mean was taken across.
    scaled : tuple of int
        The modes whose slices were given unit root mean square.
    offset, scale : ndarray or None
        These broadcast against the tensor. The scale of a slice that does not vary is 0.
    """

    centered: tuple[int, ...] = ()
    scaled: tuple[int, ...] = ()
    offset: Array | None = None
    scale: Array | None = None

    def __repr__(self) -> str:
        return f"Preprocessing(centered={self.centered}, scaled={self.scaled})"

    def apply(self, tensor: "BlockedTensor") -> "BlockedTensor":
        """The centred and scaled tensor. Nothing is read."""
        offset, scale = self.offset, self.scale
        if offset is not None:
            refuse_filling_zeros(tensor)
        return tensor.mapped(
            cells.standardize, lambda box: (cells.cut(offset, box), cells.cut(scale, box))
        )


def fitted_data(units: Preprocessing) -> str:
    """In words, what the errors of a fit's sweeps are of."""
    done = ["centred"] * (units.offset is not None) + ["scaled"] * (units.scale is not None)
    return f"the {' and '.join(done)} data"


def refuse_filling_zeros(tensor: "BlockedTensor") -> None:
    if tensor.is_sparse and not tensor.has_gaps:
        raise ValueError(
            "Centring would make this sparse tensor dense, because its absent entries are zeros. "
            "Do without center, or give it fill_value=nan if those entries are missing."
        )


def hide(tensor: "BlockedTensor", masks: Sequence[Any]) -> "BlockedTensor":
    """The tensor with gaps at a model's unobserved places. Nothing is read."""
    if not masks:
        return tensor
    if tensor.is_sparse and not tensor.has_gaps:
        raise ValueError(
            "The model has unobserved places, and this sparse tensor has zeros there. Use "
            "model.filled(), or give the tensor fill_value=nan if its absent entries are missing."
        )
    hidden = tensor.mapped(cells.hide, lambda box: tuple(cells.cut(mask, box) for mask in masks))
    hidden.accept_gaps()
    return hidden


def rows_of(array: Any, rows: Mapping[int, Array]) -> Array:
    """The part of a broadcasting array that meets the given rows of some modes."""
    for mode, wanted in rows.items():
        array = array.take(wanted, mode) if array.shape[mode] > 1 else array
    return array


def times_rows(form: Form, rows: Mapping[int, Array]) -> Form:
    """The form times broadcasting arrays that each run along one mode."""
    head, factors = form.head, list[Any](form.factors)
    for mode, each in rows.items():
        if factors[mode] is None:
            head = head * each
        else:
            factors[mode] = factors[mode] * each.reshape(-1, 1)
    return type(form)(head, factors)


def restore(
    values: Any, dtype: DTypeLike, offset: Any, scale: Any, masks: Sequence[Any], link: Link = None
) -> Any:
    """A model's `values`, which this may overwrite, in the data's units and with NaN in `masks`."""
    if link is not None:
        values = np.asarray(link(values), dtype)[()]
    if offset is None and scale is None and not masks:
        return values
    values = np.asarray(values, None if offset is None else np.float64)
    if scale is not None:
        values *= scale
    if offset is not None:
        values += offset
    for mask in masks:
        np.copyto(values, np.nan, where=mask)
    return values.astype(dtype, copy=False)[()]
