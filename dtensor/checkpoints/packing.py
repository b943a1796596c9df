"""A solver's state as JSON and one run of bytes, with no pickling.

Arrays keep their memory order, because BLAS rounds differently in another.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dtensor.blocked.journal import Tally
from dtensor.blocked.tensor import Gaps
from dtensor.formats.units import Preprocessing
from dtensor.kernels.forms import Kruskal, Tucker
from dtensor.kernels.products import Array, storage_axes
from dtensor.solvers.descent import Walk
from dtensor.solvers.driver import Run, State
from dtensor.solvers.pipeline import Tuning
from dtensor.storage.encoding import decode, encode

_RECORDS: dict[str, Any] = {
    "Tucker": Tucker,
    "Kruskal": Kruskal,
    "State": State,
    "Run": Run,
    "Tally": Tally,
    "Preprocessing": Preprocessing,
    "Gaps": Gaps,
    "Walk": Walk,
    "Tuning": Tuning,
}
"""The names are part of the format, and stay if a class is renamed."""
_NAMES = {kind: name for name, kind in _RECORDS.items()}
_TAG = "$record"


def pack(value: Any) -> tuple[dict[str, Array], Any]:
    """The arrays and the metadata for a bundle."""
    numbers: dict[int, int] = {}
    arrays: list[Array] = []

    def plain(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            if numbers.setdefault(id(item), len(arrays)) == len(arrays):
                arrays.append(item)
            return {_TAG: "array", "number": numbers[id(item)]}
        if type(item) in _NAMES:
            fields = item._asdict() if hasattr(item, "_asdict") else vars(item)
            return {_TAG: _NAMES[type(item)], **plain(fields)}
        if isinstance(item, Mapping):
            return {key: plain(entry) for key, entry in item.items()}
        if type(item) in (list, tuple):
            return type(item)(map(plain, item))
        if item is None or isinstance(item, str | int | float | np.generic):
            return item
        raise TypeError(f"A checkpoint cannot hold a {type(item).__name__}.")

    tree = encode(plain(value), {})
    layouts = [(a.dtype.name, storage_axes(a.strides), a.shape) for a in arrays]
    data = np.empty(sum(a.nbytes for a in arrays), np.uint8)
    for array, place in zip(arrays, _places(data, layouts)):
        place[...] = array
    return {"bytes": data} if data.size else {}, {"tree": tree, "arrays": layouts}


def unpack(stored: Mapping[str, Array], metadata: Mapping[str, Any]) -> Any:
    """The inverse of `pack`."""
    places = _places(stored.get("bytes", np.empty(0, np.uint8)), metadata["arrays"])
    arrays = [place.astype(place.dtype.newbyteorder("="), order="K") for place in places]

    def restored(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return type(item)(map(restored, item))
        if not isinstance(item, dict):
            return item
        fields = {key: restored(entry) for key, entry in item.items()}
        kind = fields.pop(_TAG, None)
        if kind == "array":
            return arrays[fields["number"]]
        return fields if kind is None else _RECORDS[kind](**fields)

    return restored(decode(metadata["tree"], {}))


def _places(data: Array, layouts: list[Any]) -> list[Array]:
    """Views of `data` as little-endian arrays, one after another."""
    places, start = [], 0
    for name, axes, shape in layouts:
        dtype = np.dtype(name).newbyteorder("<")
        stop = start + math.prod(shape) * dtype.itemsize
        stored = data[start:stop].view(dtype).reshape([shape[axis] for axis in axes])
        places.append(stored.transpose(np.argsort(axes)))
        start = stop
    return places
