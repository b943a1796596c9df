"""Storage that takes long to answer, which is read with many requests under way."""

import asyncio
from contextlib import suppress
from functools import cache
from pathlib import PurePath
from typing import Any

import numpy as np

from dtensor.io.plain_zarr import Part, PlainChunks, parts
from dtensor.io.stored import Region

REQUESTS = 128
"""For one region, at a time."""
_ZARRS_DEFAULT = 10  # of `async.concurrency`; any other value is the user's, and holds
_NETWORKS = "nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs", "fuse."


@cache
def _mounts() -> dict[PurePath, str]:
    with suppress(OSError), open("/proc/mounts", errors="replace") as table:
        return {PurePath(where): kind for _, where, kind, *_ in map(str.split, table)}
    return {}


def on_network(path: str) -> bool:
    """Whether a local path lies on a file system that other machines serve."""
    places = PurePath(path), *PurePath(path).parents
    return next(filter(None, map(_mounts().get, places)), "").startswith(_NETWORKS)


def fetch(array: Any, region: Region, plain: PlainChunks | None, tile: np.ndarray) -> None:
    """Fill `tile` with a region of a Zarr array. Plain chunks are decoded in this thread."""
    import zarr
    from zarr.core.sync import sync

    reader = zarr.AsyncArray(array.metadata, array.store_path)
    wanted = list(parts(region, array.shards or array.chunks))
    given = zarr.config.get("async.concurrency")
    most = REQUESTS if given in (_ZARRS_DEFAULT, None) else given

    async def through_zarr(part: Part) -> None:
        where = (slice(r.start + p.start, r.start + p.stop) for r, p in zip(region, part.place))
        tile[part.place] = await reader.getitem(tuple(where))

    async def raw(part: Part) -> Any:
        return await (array.store_path / array.metadata.encode_chunk_key(part.cell)).get()

    if plain is not None:
        irregular = []
        for part, data in zip(wanted, sync(_each(raw, wanted, most))):
            if data is None and array.fill_value is not None:  # the store has vouched for itself
                tile[part.place] = array.fill_value
                continue
            try:
                plain.decode(data.as_numpy_array(), part, tile)
            except (AttributeError, RuntimeError, ValueError):
                irregular.append(part)
        wanted = irregular
    if wanted:
        sync(_each(through_zarr, wanted, most))


async def _each(request: Any, wanted: list[Part], most: int) -> list[Any]:
    """Their results in order. After a failure, no more are begun."""
    results: list[Any] = [None] * len(wanted)
    queue, errors = enumerate(wanted), list[Exception]()

    async def serve() -> None:
        for number, part in queue:
            if errors:
                return
            try:
                results[number] = await request(part)
            except Exception as error:
                errors.append(error)

    await asyncio.gather(*(serve() for _ in range(min(most, len(wanted)))))
    if errors:
        raise errors[0]
    return results
