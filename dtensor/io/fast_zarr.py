"""Reading Zarr through zarrs, which decodes chunks in Rust, where that extra is installed."""

import threading
from functools import cache
from importlib.util import find_spec
from typing import Any

_configuring = threading.Lock()  # Zarr's configuration is the whole process's
_SETTINGS = {
    "codec_pipeline.path": "zarrs.ZarrsCodecPipeline",
    "codec_pipeline.strict": True,
    "threading.max_workers": 1,  # Dask supplies the parallelism
}


@cache
def _installed() -> bool:
    return find_spec("zarrs") is not None


def accelerated(array: Any) -> Any:
    """The same array with zarrs as its reader, or `array` itself if zarrs cannot read it."""
    import zarr
    from zarr.storage import LocalStore

    plain = array.dtype.isnative and array.dtype.kind in "iuf" and array.order == "C"
    local = type(array.store) is LocalStore
    if not (_installed() and plain and local and array.fill_value is not None):
        return array
    from zarrs.pipeline import UnsupportedMetadataError

    try:
        with _configuring, zarr.config.set(_SETTINGS):
            return zarr.Array(zarr.AsyncArray(array.metadata, array.store_path))
    except UnsupportedMetadataError:
        return array
