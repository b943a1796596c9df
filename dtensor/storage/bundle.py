"""Named arrays and JSON metadata, written all or nothing and read back checked.

A bundle is a Zarr group. Each write puts its arrays in a new subgroup, a *generation*, and
publishes it by replacing the root's zarr.json, which holds the *manifest*. So no folder is ever
renamed, and no file that a manifest names is ever changed.
"""

import hashlib
import json
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from dtensor.io.faults import retried
from dtensor.kernels.products import Array, run_shape
from dtensor.storage.folder import Folder, check_writable

FORMAT_VERSION = 1

_ROOT = "zarr.json"
_CHUNK_BYTES = 2**24
_NAME = re.compile(r"\w+", re.ASCII)
_GENERATION = re.compile(r"arrays-[0-9a-f]{32}")
# What Zarr writes in a generation, finished or not. No other file is ever deleted.
_OWN_FILE = re.compile(
    rf"{_GENERATION.pattern}/((\w+/)?zarr|\w+/c(/\d+)*)(\.json)?(\.[0-9a-f]{{32}}\.partial)?"
)


class DamagedError(ValueError):
    """A bundle is not as it was written."""

    def __str__(self) -> str:
        return "{} is damaged: {}.".format(*self.args)


def write(
    folder: Folder,
    kind: str,
    arrays: Mapping[str, Array],
    metadata: Mapping[str, Any],
    *,
    overwrite: bool,
) -> None:
    """Write a bundle. Whenever this stops, the folder holds the old bundle or the new one."""
    assert all(map(_NAME.fullmatch, arrays))
    generation = f"arrays-{uuid.uuid4().hex}"
    manifest = {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "generation": generation,
        "arrays": {name: _describe(array) for name, array in arrays.items()},
        "metadata": metadata,
    }
    attributes = {"dtensor": {**manifest, "checksum": _checksum(manifest)}}
    check_destination(folder, kind, overwrite=overwrite)
    with folder.writing():
        check_destination(folder, kind, overwrite=overwrite)  # another writer may have been first
        _remove_unpublished(folder)  # what killed writes left may be filling the disk
        with suppress(DamagedError):
            attributes = _attributes(folder) | attributes
        root = {"zarr_format": 3, "node_type": "group", "attributes": attributes}

        def publish() -> None:
            group = zarr.create_group(folder.store(generation, read_only=False), zarr_format=3)
            for name, array in arrays.items():
                stored = group.create_array(
                    name,
                    shape=array.shape,
                    dtype=array.dtype,
                    chunks=_chunks(array),
                    config={"write_empty_chunks": True},
                )
                stored[...] = array
            folder.replace(_ROOT, json.dumps(root).encode(), scratch=generation)

        try:
            if folder.is_local:
                publish()
            else:
                retried(publish, f"Cannot write {folder}", pauses=())
        finally:
            _remove_unpublished(folder)


def read(folder: Folder, kind: str) -> tuple[dict[str, Array], dict[str, Any]]:
    """A bundle's arrays and metadata, both checked against its checksums."""
    manifest = _checked_manifest(folder, kind)
    while True:
        try:
            arrays = {name: _read_array(folder, manifest, name) for name in manifest["arrays"]}
            return arrays, manifest["metadata"]
        except DamagedError:
            # A writer may have replaced the generation meanwhile.
            previous, manifest = manifest, _checked_manifest(folder, kind)
            if manifest["generation"] == previous["generation"]:
                raise


def kind_of(folder: Folder) -> str | None:
    return _manifest(folder).get("kind")


def is_bundle(folder: Folder) -> bool:
    """Whether the folder holds a bundle of any kind, or the remains of one."""
    with suppress(DamagedError, OSError):
        if _manifest(folder):
            return True
    with suppress(OSError):  # data may be readable where listing is not allowed
        return bool(_generations(folder))
    return False


def check_destination(folder: Folder, kind: str, *, overwrite: bool) -> None:
    """Raise if `write` would refuse this folder. Nothing is changed."""
    foreign = FileExistsError(
        f"{folder} exists and is not a dtensor {kind}, so it is never overwritten. "
        "Choose another path."
    )
    if folder.kind() == "file":
        raise foreign
    if folder.is_local:
        check_writable(Path(folder.root))
    entries = folder.entries()
    if all(map(_GENERATION.fullmatch, entries)):  # empty, or a first write that never finished
        return
    try:
        manifest = _manifest(folder)
        ours = manifest.get("kind") == kind if manifest else _ROOT not in entries
    except DamagedError:
        manifest, ours = {}, True
    if not ours or not (manifest or _generations(folder)):
        raise foreign
    _check_version(folder, manifest)
    if not overwrite:
        raise FileExistsError(
            f"{folder} already holds a {kind}. To replace it, pass overwrite=True "
            "(--overwrite on the command line)."
        )


def _attributes(folder: Folder) -> dict[str, Any]:
    content = folder.read(_ROOT)
    try:
        return {} if content is None else dict(json.loads(content).get("attributes", {}))
    except (ValueError, TypeError, AttributeError) as error:
        raise DamagedError(folder, f"its {_ROOT} cannot be parsed") from error


def _manifest(folder: Folder) -> dict[str, Any]:
    manifest = _attributes(folder).get("dtensor")
    return manifest if isinstance(manifest, dict) else {}


def _check_version(folder: Folder, manifest: Mapping[str, Any]) -> None:
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {version}, and this dtensor knows versions up to "
            f"{FORMAT_VERSION}. Install a newer dtensor."
        )


def _checked_manifest(folder: Folder, kind: str) -> dict[str, Any]:
    manifest = _manifest(folder)
    if not manifest:
        if folder.kind() is None:
            raise FileNotFoundError(f"{folder} does not exist.")
        if _generations(folder):
            raise DamagedError(folder, "it has no manifest, as after a first save was cut short")
        raise ValueError(f"{folder} is not a dtensor {kind}. To open data, use dtensor.open.")
    _check_version(folder, manifest)
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise DamagedError(folder, "its metadata does not match its checksum")
    if manifest["kind"] != kind:
        stream = manifest["kind"] == "stream"
        hint = " Open it with OnlineTucker.load or OnlineCP.load." if stream else ""
        raise ValueError(f"{folder} is a dtensor {manifest['kind']}, not a {kind}.{hint}")
    return manifest


def _read_array(folder: Folder, manifest: Mapping[str, Any], name: str) -> Array:
    expected = manifest["arrays"][name]

    def fetch() -> Array:
        store = folder.store(manifest["generation"], read_only=True)
        stored = zarr.open_array(store, path=name, mode="r", zarr_format=3)
        if list(stored.shape) != expected["shape"]:
            raise ValueError(f"its shape is {stored.shape}")
        return np.asarray(stored[...])

    try:
        array = retried(fetch, f"Cannot read {folder}")
    except Exception as error:  # each codec has its own exceptions
        unreachable = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
        if unreachable or isinstance(error, MemoryError):
            raise
        raise DamagedError(folder, f"array {name!r} cannot be read ({error})") from error
    # Zarr reads a missing chunk as zeros, and a flipped bit as a number.
    if _describe(array) != expected:
        cause = f"array {name!r} does not match its checksum; a chunk is missing or altered"
        raise DamagedError(folder, cause)
    return array


def _describe(array: Array) -> dict[str, Any]:
    plain = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    digest = hashlib.sha256(plain.ravel().view(np.uint8).data).hexdigest()
    return {"shape": list(array.shape), "dtype": array.dtype.name, "sha256": digest}


def _checksum(manifest: Mapping[str, Any]) -> str:
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _chunks(array: Array) -> tuple[int, ...]:
    return run_shape(array.shape, _CHUNK_BYTES // array.itemsize)


def _generations(folder: Folder) -> list[str]:
    return [name for name in folder.entries() if _GENERATION.fullmatch(name)]


def _remove_unpublished(folder: Folder) -> None:
    # Leftovers harm nothing, and the next write tries again.
    with suppress(OSError, DamagedError):
        folder.fs.invalidate_cache()
        published = _manifest(folder).get("generation")
        for generation in set(_generations(folder)) - {published}:
            for file in filter(_OWN_FILE.fullmatch, folder.files(generation)):
                folder.remove(file)
            folder.prune(generation)
