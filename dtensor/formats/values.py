"""A model's values in the data's units, computed only where they are asked for."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dtensor.formats.indexing import select
from dtensor.formats.labels import Labels
from dtensor.formats.units import Link, restore, rows_of
from dtensor.kernels.forms import Form, take
from dtensor.kernels.products import Array

if TYPE_CHECKING:
    import xarray


class Values:
    """Indexed like an array. `overlays` are an offset, a scale and masks, as for `restore`."""

    def __init__(self, form: Form, overlays: Sequence[Array | None], link: Link) -> None:
        self.form, self.overlays, self.link = form, overlays, link
        self.shape, self.ndim, self.dtype = form.shape, len(form.factors), form.head.dtype

    def __getitem__(self, key: Any) -> Any:
        values = select(self.form, key)
        offset, scale, *masks = (
            None if a is None else np.broadcast_to(a, self.shape)[key] for a in self.overlays
        )
        return restore(values, self.dtype, offset, scale, masks, self.link)

    def take(self, rows: Mapping[int, Array]) -> "Values":
        """Those of the given rows of some modes."""
        overlays = [None if a is None else rows_of(a, rows) for a in self.overlays]
        return Values(take(self.form, rows), overlays, self.link)

    def chosen(self, labels: Labels, choose: Callable[[Any], Any]) -> "xarray.DataArray":
        """What `choose`, a call of xarray's `sel` or `isel`, would give for the whole tensor.

        It is applied to each mode's row numbers instead, so all of xarray's rules hold.
        """
        # Tuples, which no coordinate is called. The blank gives the order of the dimensions.
        blank = labels.label_tensor(np.broadcast_to(np.int8(0), self.shape))
        numbers = {(m,): (dim, np.arange(self.shape[m])) for m, dim in enumerate(labels.dims)}
        found = choose(blank.to_dataset(name=()).assign(numbers))
        frame, picks = found[()], [found.variables[name] for name in numbers]

        uses = Counter(dim for pick in picks for dim in pick.dims)
        paired = [m for m, p in enumerate(picks) if sum(uses[dim] for dim in p.dims) > 1]
        part = self.take({m: p.values.ravel() for m, p in enumerate(picks) if m not in paired})
        points = {dim: n for m in paired for dim, n in picks[m].sizes.items()}
        key = [
            p.set_dims(points).values if m in paired else slice(None) for m, p in enumerate(picks)
        ]
        dims = [dim for m, p in enumerate(picks) if m not in paired for dim in p.dims]
        # NumPy puts the points' axes first, unless their modes are neighbours.
        neighbours = paired and paired[-1] - paired[0] < len(paired)
        before = sum(p.ndim for p in picks[: paired[0]]) if neighbours else 0
        dims[before:before] = points
        values = np.reshape(part[tuple(key)], [frame.sizes[dim] for dim in dims])
        result = frame.copy(deep=False, data=values.transpose([dims.index(d) for d in frame.dims]))
        result.name = labels.name
        return result
