"""Reading Zarr through zarrs, which decodes chunks in Rust, where that extra is installed."""

import os
import sys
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
# These only move bytes. A codec that computes with the values may round otherwise than Zarr's.
_EXACT = {"blosc", "bytes", "crc32c", "gzip", "sharding_indexed", "transpose", "zlib", "zstd"}


_forked = False


def _after_fork() -> None:
    global _forked
    _forked = "zarrs" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def usable() -> bool:
    """A forked process lacks the threads of its parent's zarrs, and would wait for ever."""
    return not _forked


@cache
def _installed() -> bool:
    return find_spec("zarrs") is not None


def accelerated(array: Any, folder: str | None = None) -> Any:
    """The same array with zarrs as its reader, or `array` itself if zarrs might differ.

    `folder` holds the array, if its own store is not a plain local one.
    """
    import zarr
    from zarr.storage import LocalStore, StorePath

    plain = array.dtype.isnative and array.dtype.kind in "iuf" and array.order == "C"
    path = StorePath(LocalStore(folder, read_only=True)) if folder else array.store_path
    if not (_installed() and plain and type(path.store) is LocalStore):
        return array
    if array.fill_value is None or not _codecs(array.metadata.to_dict()) <= _EXACT:
        return array
    from zarrs.pipeline import UnsupportedMetadataError

    try:
        with _configuring, zarr.config.set(_SETTINGS):
            return zarr.Array(zarr.AsyncArray(array.metadata, path))
    except UnsupportedMetadataError:
        return array


def _codecs(metadata: dict[str, Any]) -> set[str]:
    """The names of all codecs, those inside shards included."""
    old = [*(metadata.get("filters") or ()), metadata.get("compressor")]
    names = {codec["id"] for codec in old if codec}
    for codec in metadata.get("codecs", ()):
        names |= {codec["name"], *_codecs(codec.get("configuration", {}))}
    return names
