"""An xarray Dataset, made fit to be written for others to open."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dtensor.formats.labels import labels_of
from dtensor.io.extras import require
from dtensor.io.urls import is_signed, redacted

_REFERENCES = ("grid_mapping", "bounds")  # xarray may keep these attributes in the encoding


def portable(dataset: Any) -> Any:
    """A copy without the old file's encoding, credentials, or units that would stop xarray."""
    xr = require("xarray", "files")
    dataset = dataset.copy()
    for name, coordinate in list(dataset.coords.items()):
        if coordinate.dtype.kind in "OU" and is_signed(next(iter(coordinate.values.flat), None)):
            shown = np.vectorize(redacted)(coordinate.values)
            dataset.coords[name] = coordinate.dims, shown, coordinate.attrs
    for name, variable in dataset.variables.items():
        variable.encoding = {k: v for k, v in variable.encoding.items() if k in _REFERENCES}
        variable.attrs = _cleaned(xr, variable.attrs)
        if " since " in str(variable.attrs.get("units")) and not _decodes(xr, variable):
            variable.attrs["time_units"] = units = variable.attrs.pop("units")
            warnings.warn(
                f"xarray cannot turn {units!r} into dates, and would refuse the output. So the "
                f"units of {name!r} are kept in the attribute time_units.",
                stacklevel=2,
            )
    dataset.attrs, dataset.encoding = _cleaned(xr, dataset.attrs), {}
    return dataset


@contextmanager
def quiet_zarr() -> Iterator[None]:
    """Zarr warns that consolidated metadata and strings are not yet in its specification."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Zarr (format 3|V3) specification")
        yield


def _cleaned(xr: Any, attrs: Any) -> dict[Any, Any]:
    labels = labels_of(xr.DataArray(0, attrs=attrs))
    assert labels is not None
    return dict(labels.attrs)


def _decodes(xr: Any, variable: Any) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            xr.decode_cf(xr.Dataset({"times": variable.to_base_variable()}))
    except (ValueError, OverflowError):
        return False
    return True
